"""Patches torch's `DataLoader` so that Stoker runs its epochs, for `stoker run`.

The class stays torch's and only its iterator changes. Replacing the class would show frameworks
another signature and more methods, and they would rebuild and checkpoint the loader differently.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from importlib import import_module
from typing import Any

from torch.utils import data

from stoker.adapters.accelerate import inner_loader
from stoker.adapters.selftest import Private
from stoker.cli.launch import RunOptions

_WORKERS_POSITION = 5
# Not in the adapter for torch, which may be what is importing torch.
_BASE_ITERATOR = Private("torch", "torch.utils.data.dataloader:_BaseDataLoaderIter")


def install(options: RunOptions | None = None) -> Callable[[], None]:
    """Returns a function that undoes it, and prints the report that is otherwise left for exit."""
    options = options or RunOptions.inherited()
    cls: Any = data.DataLoader
    iterator_class: Any = _BASE_ITERATOR.get()
    torch_init, torch_get, torch_start = cls.__init__, cls._get_iterator, iterator_class.__init__

    @cache
    def takeover(process: int) -> Any:
        # Not at the top, as `import stoker.loader` may be what is importing torch.
        return import_module("stoker.cli.takeover").Takeover(options)

    @wraps(torch_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        torch_init(self, *args, **kwargs)
        omitted = len(args) <= _WORKERS_POSITION and "num_workers" not in kwargs
        takeover(os.getpid()).note_made(self, omitted)

    @wraps(torch_get)
    def _get_iterator(self: Any) -> Any:
        batches = takeover(os.getpid()).iterator(self)
        return torch_get(self) if batches is None else batches

    @wraps(torch_start)
    def start(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        takeover(os.getpid()).note_torchs_iterator(loader)
        torch_start(self, loader, *args, **kwargs)

    def _stoker_rebuild(self: Any, given: Any, build: Callable[[Any], Any]) -> Any:
        """Accelerate passes `num_workers=0` where the script passed nothing."""
        built = build(given)
        takeover(os.getpid()).note_rebuilt(self, inner_loader(built))
        return built

    undo = ExitStack()
    undo.callback(lambda: takeover(os.getpid()).report.show())
    for owner, name, patch in (
        (cls, "__init__", __init__),
        (cls, "_get_iterator", _get_iterator),
        (iterator_class, "__init__", start),
    ):
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, patch)
    cls._stoker_rebuild = _stoker_rebuild
    undo.callback(delattr, cls, "_stoker_rebuild")
    return undo.close
