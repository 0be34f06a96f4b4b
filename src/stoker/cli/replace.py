"""Patches torch's `DataLoader` so that Stoker runs its epochs, for `stoker run`.

The class stays torch's and only its iterator changes. Replacing the class would show frameworks
another signature and more methods, and they would rebuild and checkpoint the loader differently.
"""

import os
import sys
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch.utils import data

from stoker.cli.launch import QUIET
from stoker.doctor.source_lines import maker_of_loader

_WORKERS_POSITION = 5
# A subclass that overrides one of these has taken over torch's internals.
_INTERNALS = ("_get_iterator", "_index_sampler", "_auto_collation")


class _PersistentIterator:
    """Its workers end with it, as Lightning expects when it sets `loader._iterator` to None."""

    batches: Any

    def __init__(self, twin: data.DataLoader[Any]) -> None:
        self._end = partial(setattr, twin, "_iterator", None)
        weakref.finalize(self, self._end).atexit = False

    def __iter__(self) -> "_PersistentIterator":
        return self

    def __next__(self) -> Any:
        return next(self.batches)

    def __len__(self) -> int:
        return len(self.batches)

    def _shutdown_workers(self) -> None:
        self._end()


def install() -> Callable[[], None]:
    """Returns a function that undoes it."""
    cls: Any = data.DataLoader
    torch_init, torch_iter = cls.__init__, cls.__iter__
    told: set[str] = set()

    def tell(loader: Any, what: str) -> None:
        from stoker.compiler.steps import printable

        place, name = loader._stoker_place, type(loader.dataset).__name__
        message = f"stoker: the loader of {name}{f' at {place}' if place else ''} {what}."
        rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "0")
        if message not in told and QUIET not in os.environ and rank == "0":
            told.add(message)
            print(printable(message), file=sys.stderr)

    @wraps(torch_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        # Not at the top: `import stoker.loader` may be what is importing torch.
        from stoker.loader import DataLoader

        torch_init(self, *args, **kwargs)
        if not isinstance(self, DataLoader):
            # The attribute stays torch's 0: scripts print it, and save it in checkpoints.
            omitted = len(args) <= _WORKERS_POSITION and "num_workers" not in kwargs
            vars(self).update(
                _stoker_place=maker_of_loader(), _stoker_twin=None, _stoker_auto=omitted
            )

    @wraps(torch_iter)
    def __iter__(self: Any) -> Any:
        from stoker.arguments import is_pipe
        from stoker.doctor.measure.copies import settings_of
        from stoker.loader import Auto, DataLoader
        from stoker.run.disabled import is_disabled

        # The doctor's copies of torch's loader skip `__init__`, and so stay torch's.
        if "_stoker_twin" not in vars(self):
            return torch_iter(self)
        own = [name for name in _INTERNALS if getattr(type(self), name) is not getattr(cls, name)]
        if own or is_pipe(self.dataset) or is_disabled():
            why = f"its class has its own {own[0]}" if own else "that is a DataPipe"
            why = "STOKER_DISABLE is set" if is_disabled() else why
            tell(self, f"stays torch's, as {why}")
            return torch_iter(self)
        tell(self, "runs on Stoker")
        if self._stoker_twin is None:
            vars(self)["_stoker_twin"] = DataLoader(self.dataset)
        twin = self._stoker_twin
        vars(twin).update(settings_of(self))
        if self._stoker_auto and not self.num_workers:
            twin.num_workers = Auto()
        if not (self.persistent_workers and self.num_workers):
            return iter(twin)
        if not isinstance(self._iterator, _PersistentIterator):
            self._iterator = _PersistentIterator(twin)
        self._iterator.batches = iter(twin)
        return self._iterator

    def undo() -> None:
        cls.__init__, cls.__iter__ = torch_init, torch_iter

    cls.__init__, cls.__iter__ = __init__, __iter__
    return undo
