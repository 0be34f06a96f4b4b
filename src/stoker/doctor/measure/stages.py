"""Splits the time of a Dataset's code into stages by following its calls. It patches nothing."""

import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from types import FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils import data

from stoker.doctor.source_lines import SourceLine, is_users_file
from stoker.run.timing import Stopwatch

T = TypeVar("T")

_TRANSFORMERS = (
    *("torchvision.transforms", "torchaudio.transforms", "albumentations", "kornia", "monai"),
    *("timm.data", "transformers", "torchio"),
)
_DECODERS = (
    *("PIL.ImageFile", "torchvision.io", "torchcodec", "pydicom", "soundfile", "imageio", "json"),
    *("skimage.io", "tifffile", "nibabel", "decord", "stoker.sources", "torchaudio._backend"),
)
_READERS = (
    *("numpy.lib._npyio_impl", "numpy.lib.npyio", "torch.serialization", "h5py", "zarr", "fsspec"),
    *("socket", "http", "urllib", "urllib3", "requests", "botocore", "tarfile", "zipfile"),
)
_NATIVE = {
    **dict.fromkeys(("imread", "imdecode", "decompress", "loads"), "decoding"),
    **dict.fromkeys(("open", "read", "readinto", "readline", "pread", "fromfile"), "reading"),
    **dict.fromkeys(("recv", "recv_into", "sleep", "stat"), "reading"),
}
_CALLED = ("__call__", "forward")
_FETCHING = ("__getitem__", "__getitems__", "__iter__", "__next__")
_SOUNDS_LIKE_TRANSFORM = re.compile("transform|augment", re.IGNORECASE)


class StageLabel(NamedTuple):
    kind: str
    name: str
    is_users: bool = False  # a transform that the user wrote, and that may hold others


@dataclass
class StageCost:
    busy: float = 0.0
    blocked: float = 0.0
    events: int = 0
    visits: int = 0
    place: SourceLine | None = None


class StageTimer:
    """Each moment goes to the innermost stage. Call `run` as often as needed, then `spent`."""

    def __init__(self, root: StageLabel) -> None:
        self._spent: dict[StageLabel, StageCost] = defaultdict(StageCost)
        self._stack: list[tuple[StageLabel, Any, Any]] = [(root, None, None)]
        self._events = 0

    def run(self, function: Callable[[], T]) -> T:
        outer = sys.getprofile()
        self._stopwatch = Stopwatch()
        sys.setprofile(self._event)
        try:
            return function()
        finally:
            # cProfile's hook is not a Python callable.
            sys.setprofile(outer if callable(outer) else None)
            self._charge()
            del self._stack[1:]

    def spent(self) -> dict[StageLabel, StageCost]:
        """Without what the tracing itself cost."""
        event, visit = _overheads()
        for each in self._spent.values():
            each.busy = max(each.busy - each.events * event - each.visits * visit, each.busy / 20)
        return self._spent

    def _event(self, frame: FrameType, event: str, native: Any) -> None:
        self._events += 1
        top, top_frame, top_native = self._stack[-1]
        if event in ("call", "c_call"):
            if top.kind in ("reading", "decoding"):
                return
            label = _label(frame, top) if event == "call" else _native_label(native)
            if label is None:
                return
            self._charge()
            self._stack.append((label, frame, native))
            spent = self._spent[label]
            spent.place = spent.place or _place(frame, entering=event == "call")
        elif frame is top_frame and (top_native is None) == (event == "return"):
            self._charge()
            self._stack.pop()
        else:
            return
        self._stopwatch = Stopwatch()

    def _charge(self) -> None:
        cost, spent = self._stopwatch.stop(), self._spent[self._stack[-1][0]]
        spent.busy += cost.busy
        spent.blocked += cost.blocked
        spent.events += self._events
        spent.visits += 1
        self._events = 0


def _native_label(function: Any) -> StageLabel | None:
    kind = _NATIVE.get(function.__name__)
    if kind is None:
        return None
    return StageLabel(kind, "Reading" if kind == "reading" else f"Decoding ({function.__name__})")


def _label(frame: FrameType, top: StageLabel) -> StageLabel | None:
    code = frame.f_code
    role, name = _role(code.co_filename, frame.f_globals.get("__name__")), code.co_name
    if role == "decoder":
        package = frame.f_globals["__name__"].partition(".")[0]
        return StageLabel("decoding", f"Decoding ({package})") if name != "__init__" else None
    in_pillow = frame.f_globals.get("__name__") == "PIL.Image"
    if role == "reader" or (in_pillow and name == "open"):
        return StageLabel("reading", "Reading")
    # `Image.open(path).convert("RGB")` is how a file is decoded, the copy included.
    if in_pillow and name == "convert" and getattr(frame.f_locals["self"], "tile", None):
        return StageLabel("decoding", "Decoding (PIL)")
    # A library's transform is one step, under the name that the user knows it by.
    if top.kind == "transform" and not top.is_users:
        return None
    if name in _FETCHING and top.kind != "transform":
        owner = _owner(frame)
        is_dataset = role == "user" or issubclass(type(owner), data.Dataset)
        return StageLabel("dataset", f"{type(owner).__name__}.{name}") if is_dataset else None
    if role is None:
        return None
    if name in _CALLED:
        owner = _owner(frame)
        if _only_calls_others(owner):
            return None
        return StageLabel("transform", type(owner).__name__, role == "user")
    if top.kind == "transform" and not (role == "user" and _is_held_by_caller(frame)):
        return None
    if role == "transformer":
        is_function = "functional" in frame.f_globals["__name__"] and name[0] not in "_<"
        return StageLabel("transform", name) if is_function else None
    if name.startswith("__") or name.endswith(("comp>", "expr>")):
        return None
    caller = frame.f_back
    line = linecache.getline(caller.f_code.co_filename, caller.f_lineno) if caller else ""
    by_library = caller and _role("", caller.f_globals.get("__name__")) == "transformer"
    name = f"lambda, line {code.co_firstlineno}" if name == "<lambda>" else name
    if by_library or top.kind == "transform" or _SOUNDS_LIKE_TRANSFORM.search(line):
        return StageLabel("transform", name, is_users=True)
    return StageLabel("dataset", name)


def _owner(frame: FrameType) -> object:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def _is_held_by_caller(frame: FrameType) -> bool:
    """Whether a function is one of a transform's steps, and not merely its helper."""
    caller = frame.f_back
    if caller is None:
        return False
    held = (*caller.f_locals.values(), *getattr(_owner(caller), "__dict__", {}).values())
    return any(type(each) is FunctionType and each.__code__ is frame.f_code for each in held)


@lru_cache(maxsize=4096)
def _role(file: str, module: object) -> str | None:
    roles = {"transformer": _TRANSFORMERS, "decoder": _DECODERS, "reader": _READERS}
    for role, packages in roles.items():
        if any(f"{module}.".startswith(f"{package}.") for package in packages):
            return role
    return "user" if module == "__main__" or (is_users_file(file) and file != "<string>") else None


def _only_calls_others(transform: object) -> bool:
    if isinstance(transform, torch.nn.Sequential) or type(transform).__name__ == "Lambda":
        return True
    return isinstance(getattr(transform, "transforms", None), (list, tuple, torch.nn.ModuleList))


def _place(frame: FrameType | None, entering: bool) -> SourceLine | None:
    """The user's function itself, or else the user's line that led here."""
    while frame and frame.f_code is not StageTimer.run.__code__:
        code = frame.f_code
        if _role(code.co_filename, frame.f_globals.get("__name__")) == "user":
            return SourceLine.at(
                code.co_filename, code.co_firstlineno if entering else frame.f_lineno
            )
        frame, entering = frame.f_back, False
    return None


@cache
def _overheads() -> tuple[float, float]:
    """What tracing adds for a call or return that it passes over, and for a change of stage."""

    def passed_over() -> None:
        for _ in range(500):
            abs(0)
            _nothing()

    def cost(function: Callable[[], None], runs: int) -> StageCost:
        tracer = StageTimer(StageLabel("dataset", ""))
        for _ in range(runs):
            tracer.run(function)
        return next(iter(tracer._spent.values()))

    events, visits = cost(passed_over, 4), cost(_nothing, 50)
    event = events.busy / events.events
    return event, max(visits.busy - visits.events * event, 0) / visits.visits


def _nothing() -> None:
    pass
