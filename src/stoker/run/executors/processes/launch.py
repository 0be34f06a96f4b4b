"""Starts worker processes by any method, without running the user's script again."""

import functools
import io
import multiprocessing
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np
import torch

from stoker.adapters.cpython import add_to_fork_server, registered_reducer
from stoker.errors import add_note
from stoker.order.generators import GLOBALS
from stoker.run.executors.environment import is_imported
from stoker.run.executors.messages import Setup
from stoker.run.executors.processes import entry, thread_locals
from stoker.run.executors.processes.descriptors import programs_descriptors
from stoker.state.handles import handle_for
from stoker.state.kinds import LRU_CACHE

_SAFER = {"fork": "forkserver", "forkserver": "spawn"}
_CHUNK_BYTES = 32 << 20

# Start methods that have given this process a worker that hung before it could do anything.
hung_methods: set[str] = set()

# A worker must see its pipes close when the parent dies, so no child may keep the parent's ends.
# They are held here until closed, or the garbage collector could close them before their pool does.
_parent_ends: set[Any] = set()


def close_ends(*ends: Any) -> None:
    for end in ends:
        _parent_ends.discard(end)
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: close_ends(*_parent_ends))


def context_for(chosen: Any) -> Any:
    method = multiprocessing.get_start_method(allow_none=True)
    context = chosen or multiprocessing.get_context(
        method or multiprocessing.get_all_start_methods()[0]
    )
    while context.get_start_method() in hung_methods:
        context = multiprocessing.get_context(_SAFER[context.get_start_method()])
    return context


def has_safer(method: str) -> bool:
    return method in _SAFER


def start(context: Any, number: int, setup: Setup) -> tuple[Any, Any, Any]:
    """Returns the process, the connection to it, and a lifeline: it dies when that closes."""
    forks = context.get_start_method() == "fork"
    setup.foreign = programs_descriptors() if forks and setup.auto else {}
    ours, theirs = context.Pipe()
    their_lifeline, lifeline = context.Pipe(duplex=False)
    _parent_ends.update((ours, lifeline))
    arguments = (number, theirs, their_lifeline, setup if forks else _Pickled(setup))
    process = context.Process(
        target=entry.main, args=arguments, name=f"stoker-{number}", daemon=True
    )
    with theirs, their_lifeline, ExitStack() as on_failure:
        on_failure.callback(close_ends, ours, lifeline)
        if forks:
            with thread_locals.kept_alive():
                process.start()
        else:
            _preload(context)
            with _script_hidden():
                process.start()
        on_failure.pop_all()
    return process, ours, lifeline


def _preload(context: Any) -> None:
    """Have a fork server that is not yet running import torch once, for all workers."""
    if context.get_start_method() == "forkserver":
        add_to_fork_server(["stoker.run.executors.worker", *({"torchvision"} & sys.modules.keys())])


@contextmanager
def _script_hidden() -> Iterator[None]:
    """multiprocessing has a new process run the script that `__main__` names."""
    main = vars(sys.modules["__main__"])
    hidden: dict[str, Any] = {name: main[name] for name in ("__file__", "__spec__") if name in main}
    main.update(__file__=None, __spec__=None)
    try:
        yield
    finally:
        del main["__file__"]
        main.update(hidden)


class _Pickled:
    """Becomes the set-up's bytes, in chunks that the worker frees as it unpickles them.

    Pickling waits until here, where locks and pipes may be sent.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        pickler = SetupPickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.classes = self._setup.classes
        try:
            pickler.dump(self._setup)
        except Exception as error:
            add_note(
                error,
                "Stoker sends a worker that is not forked the Dataset and the globals that its "
                "code names. Open what cannot be pickled in worker_init_fn or in __getitem__.",
            )
            raise
        pickler.dump(list(pickler.classes))
        file.seek(0)
        return list, (list(iter(functools.partial(file.read, _CHUNK_BYTES), b"")),)


class SetupPickler(cloudpickle.Pickler):  # type: ignore[misc]
    classes: list[type]

    def reducer_override(self, value: Any) -> Any:
        for number, generator in enumerate(GLOBALS):
            if value is generator:
                return _global_generator, (number,)
        if isinstance(value, type) and not is_imported(value) and value not in self.classes:
            self.classes.append(value)
        if type(value) is CodeType:
            # cloudpickle drops the file's name, which plans and tracebacks find the source by.
            return _code, (*self.dispatch_table[CodeType](value), value.co_filename)
        handle = handle_for(type(value))
        if (
            handle
            and handle.reduce
            and (type(value).__module__ == "_thread" or not handle.unsafe_as(value))
        ):
            return handle.reduce(value)
        if isinstance(value, threading.local):
            return _thread_local, (type(value), dict(vars(value)))
        if type(value) is LRU_CACHE and (
            value.__module__ == "__main__" or "<" in value.__qualname__
        ):
            return _memoised, (value.__wrapped__, value.cache_parameters())
        if type(value) is torch.Generator:
            return _generator, (value.get_state(),)
        if type(value) is np.memmap and type(value.base).__name__ == "mmap" and value.mode != "c":
            mode, order = (
                "r" if value.mode == "r" else "r+",
                "C" if value.flags.c_contiguous else "F",
            )
            return np.memmap, (value.filename, value.dtype, mode, value.offset, value.shape, order)
        # torch's own reducers would move every tensor into /dev/shm.
        reducer = registered_reducer(type(value))
        if isinstance(value, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)):
            return reducer(value) if reducer and value.is_shared() else NotImplemented
        if reducer and type(value).__module__.startswith(("multiprocessing", "socket", "ctypes")):
            return reducer(value)
        return super().reducer_override(value)


def _global_generator(number: int) -> Any:
    return GLOBALS[number]


def _code(make: Any, arguments: tuple[Any, ...], filename: str) -> Any:
    return make(*arguments).replace(co_filename=filename)


def _thread_local(cls: Any, attributes: dict[str, Any]) -> Any:
    local = cls()
    vars(local).update(attributes)
    return local


def _generator(state: torch.Tensor) -> torch.Generator:
    return torch.Generator().set_state(state)


def _memoised(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
