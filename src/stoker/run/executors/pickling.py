"""Pickles a Dataset, its code and its globals for a worker that is not forked."""

import functools
import io
import linecache
import pickle
import sys
import threading
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from stoker.adapters.cpython import registered_reducer
from stoker.adapters.torch import untyped_storage
from stoker.order.generators import GLOBALS
from stoker.run.executors.definitions import SCRIPT
from stoker.run.executors.environment import is_imported
from stoker.state.handles import handle_for
from stoker.state.kinds import LRU_CACHE


class SetupPickler(cloudpickle.Pickler):  # type: ignore[misc]
    imports_globals = True  # whether the worker can import any module that this process can

    def __init__(self, classes: list[type]) -> None:
        """It adds to `classes` those that go by value, which both sides then know by number."""
        self.file, self.classes = io.BytesIO(), classes
        # cloudpickle does this by itself only where the script is called `__main__`.
        cloudpickle.register_pickle_by_value(sys.modules["__main__"])
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        for number, generator in enumerate(GLOBALS):
            if value is generator:
                return _global_generator, (number,)
        if isinstance(value, type) and not is_imported(value) and value not in self.classes:
            self.classes.append(value)
        if type(value) is CodeType:
            # cloudpickle drops the file's name, which plans and tracebacks find the source by.
            name = value.co_filename
            return _code, (*self.dispatch_table[CodeType](value), name, _cell_source(name))
        if type(value) is FunctionType and self.imports_globals:
            return _with_module_globals(value, super().reducer_override(value))
        handle = handle_for(type(value))
        if (
            handle
            and handle.reduce
            and (type(value).__module__ == "_thread" or not handle.unsafe_as(value))
        ):
            return handle.reduce(value)
        if isinstance(value, threading.local):
            return _thread_local, (type(value), dict(vars(value)))
        if type(value) is LRU_CACHE and (value.__module__ in SCRIPT or "<" in value.__qualname__):
            return _memoised, (value.__wrapped__, value.cache_parameters())
        if type(value) is torch.Generator:
            return _generator, (value.device, value.get_state())
        if type(value) is np.memmap and type(value.base).__name__ == "mmap" and value.mode != "c":
            mode, order = (
                "r" if value.mode == "r" else "r+",
                "C" if value.flags.c_contiguous else "F",
            )
            return np.memmap, (value.filename, value.dtype, mode, value.offset, value.shape, order)
        # torch's own reducers would move every tensor into /dev/shm.
        reducer = registered_reducer(type(value))
        if isinstance(value, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)):
            memory = untyped_storage(value) if isinstance(value, torch.TypedStorage) else value
            return reducer(value) if reducer and memory.is_shared() else NotImplemented
        if reducer and type(value).__module__.startswith(("multiprocessing", "socket", "ctypes")):
            return reducer(value)
        return super().reducer_override(value)


def _with_module_globals(function: FunctionType, reduced: Any) -> Any:
    """cloudpickle gives a lambda a copy of its globals, unseen by the module's other code."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    is_own = module and vars(module) is function.__globals__ and hasattr(module, "__file__")
    if reduced is NotImplemented or not (module and is_own and is_imported(module)):
        return reduced
    make, (code, _, *others), *state = reduced
    return make, (code, _GlobalsOf(module), *others), *state


class _GlobalsOf:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return vars, (self._module,)


def _global_generator(number: int) -> Any:
    return GLOBALS[number]


def _cell_source(filename: str) -> Any:
    """A notebook's cell is in no file. It is an entry of `linecache` with no time of change."""
    entry: Any = linecache.cache.get(filename, ())
    return entry if entry[1:2] == (None,) else None


def _code(make: Any, arguments: tuple[Any, ...], filename: str, source: Any) -> Any:
    if source:
        linecache.cache[filename] = source
    return make(*arguments).replace(co_filename=filename)


def _thread_local(cls: Any, attributes: dict[str, Any]) -> Any:
    local = cls()
    vars(local).update(attributes)
    return local


def _generator(device: torch.device, state: torch.Tensor) -> torch.Generator:
    return torch.Generator(device).set_state(state)


def _memoised(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
