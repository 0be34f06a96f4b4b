"""Packs a loader's work for other machines: the Dataset, and the surroundings that it relies on."""

import ctypes
import importlib
import io
import linecache
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from stoker.adapters.cloudpickle import forget_classes
from stoker.errors import add_note
from stoker.memory.pages import extent
from stoker.plan.plain import Work
from stoker.run.executors.environment import Environment
from stoker.run.executors.processes.launch import SetupPickler
from stoker.run.executors.ray.versions import Versions
from stoker.state.reach import Reach

# Variables that describe a machine, which each node has its own values of.
_OF_THE_MACHINE = ("RAY_", "CUDA_", "LD_", "DYLD_", "PYTHON", "PATH", "OMP_", "MKL_", "KMP_")


class Cargo(NamedTuple):
    work: Work
    init: Callable[[int], None] | None
    ambient: Environment


@dataclass(frozen=True)
class Bundle:
    """It can be unpickled anywhere. `open` runs the imports that may fail."""

    pickled: bytes
    versions: Versions
    folder: str
    import_paths: list[str]
    sources: dict[str, list[str]]  # a plan is read from these, and a node may not have the files

    def prepare(self) -> None:
        with suppress(OSError):
            os.chdir(self.folder)
        sys.path += [path for path in self.import_paths if path not in sys.path]
        importlib.invalidate_caches()
        for name, lines in self.sources.items():
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)

    def open(self) -> tuple[Cargo, list[type]]:
        """Also returns the classes that came by value, in the order that `pack` gave them."""
        forget_classes()
        unpickler = pickle.Unpickler(io.BytesIO(self.pickled))
        return unpickler.load(), unpickler.load()


def pack(work: Work, init: Any, found: Reach) -> tuple[Bundle, list[type]]:
    file, functions = io.BytesIO(), found.functions
    pickler = _ClusterPickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.classes = []
    try:
        ambient = Environment(found, _variables(functions))
        pickler.dump(Cargo(replace(work, cache_client=None), init, ambient))
    except Exception as error:
        suspect = f" {found.hazards[0]}." if found.hazards else ""
        add_note(
            error,
            'With executor="ray", Stoker sends the Dataset, collate_fn and the globals that their '
            f"code names to other processes.{suspect} Open what cannot be pickled in __getitem__ "
            "or in worker_init_fn.",
        )
        raise
    pickler.dump(list(pickler.classes))
    names = sorted({function.__code__.co_filename for function in functions})
    sources = {name: lines for name in names if (lines := linecache.getlines(name))}
    paths = [os.path.abspath(path) for path in sys.path]
    return Bundle(file.getvalue(), Versions(found), os.getcwd(), paths, sources), pickler.classes


def _variables(functions: list[types.FunctionType]) -> dict[str, str | None]:
    """Those that the program has set, or that the code may name. The rest may hold secrets."""
    at_start = psutil.Process().environ()
    names = {name for name, value in os.environ.items() if at_start.get(name) != value}
    for function in functions:
        names.update(filter(str.isidentifier, _strings(function.__code__)))
    return {n: os.environ.get(n) for n in sorted(names) if not n.startswith(_OF_THE_MACHINE)}


def _strings(code: types.CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, types.CodeType):
            yield from _strings(constant)


class _ClusterPickler(SetupPickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)):
            # Shared memory does not reach another machine.
            return NotImplemented
        if type(value) is np.ndarray and value.dtype.kind in "biufc" and not value.flags.forc:
            # NumPy would send it dense, and the samples would have other strides.
            address, size = extent(value)
            memory = bytearray((ctypes.c_char * size).from_address(address))
            offset = value.ctypes.data - address
            return np.ndarray, (value.shape, value.dtype, memory, offset, value.strides)
        if type(value).__module__.startswith(("multiprocessing", "socket")):
            raise TypeError(f"a {type(value).__name__} cannot be sent to another machine")
        return super().reducer_override(value)
