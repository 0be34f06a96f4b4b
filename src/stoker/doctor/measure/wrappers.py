"""Objects that hold a loader and hand on its batches, such as a prefetcher."""

import sys
from time import perf_counter
from types import FrameType
from typing import Any

from torch.utils import data

from stoker.doctor.source_lines import is_stokers_file

_MOST_LAYERS = 4


def loader_in(value: object, layers: int = _MOST_LAYERS) -> data.DataLoader[Any] | None:
    """The value if it is a loader, or else the only loader that it wraps."""
    # Not `isinstance`: Accelerate's wrapper claims the class of the loader inside it.
    if issubclass(type(value), data.DataLoader):
        return value  # type: ignore[return-value]
    if not layers or not hasattr(type(value), "__iter__"):
        return None
    inside = (loader_in(each, layers - 1) for each in getattr(value, "__dict__", {}).values())
    found = {id(each): each for each in inside if each is not None}
    return found.popitem()[1] if len(found) == 1 else None


def with_loader(wrapper: Any, loader: object) -> Any:
    """A shallow copy of the wrapper, around another loader."""
    if loader_in(wrapper) is wrapper:
        return loader
    twin = object.__new__(type(wrapper))
    for name, each in vars(wrapper).items():
        vars(twin)[name] = each if loader_in(each) is None else with_loader(each, loader)
    return twin


class WrapperClock:
    """Times what a wrapper's `__iter__` does between getting a batch and yielding one."""

    def __init__(self, frame: FrameType, name: str) -> None:
        self.name, self._code = name, frame.f_code
        self.seconds: list[float] = []
        self._began: float | None = None

    @classmethod
    def around(cls, loader: object) -> "WrapperClock | None":
        """Call it from the loader's `__iter__`."""
        frame: FrameType | None = sys._getframe()
        while frame and is_stokers_file(frame.f_code.co_filename):
            frame = frame.f_back
        if frame is None or frame.f_code.co_name != "__iter__":
            return None
        owner = frame.f_locals.get("self")
        is_wrapper = any(each is loader for each in getattr(owner, "__dict__", {}).values())
        return cls(frame, type(owner).__name__) if is_wrapper else None

    def start(self) -> None:
        # The wrapper is already running when it is found, so it cannot be patched.
        if sys.getprofile() is None:
            self._began = perf_counter()
            sys.setprofile(self._event)

    def cancel(self) -> None:
        if self._began is not None:
            self._began = None
            sys.setprofile(None)

    def _event(self, frame: FrameType, event: str, _: object) -> None:
        if event == "return" and frame.f_code is self._code and self._began is not None:
            self.seconds.append(perf_counter() - self._began)
            self.cancel()
