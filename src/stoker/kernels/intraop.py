"""Runs unknown code on one intra-op thread, so that its float sums are the same everywhere."""

import ctypes
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from stoker.kernels.symbols import int_variable

# Sets a library's thread count, and returns the count that it had.
Swap = Callable[[int], int]

_OPENBLAS_ACCESSORS = [
    f"{prefix}openblas_{verb}_num_threads{suffix}"
    for verb in ("get", "set")
    for prefix in ("", "scipy_")
    for suffix in ("", "64_")
]

_active = threading.local()


class OneThread:
    """A context in which torch, OpenMP and the BLAS libraries each use one thread."""

    def __init__(self) -> None:
        self._swaps = _swaps(len(sys.modules))

    def __enter__(self) -> None:
        # torch sets a thread's count at its first use there, which would undo ours.
        torch.get_num_threads()
        before = [(swap, swap(1)) for swap in self._swaps]
        vars(_active).setdefault("stack", []).append(before)

    def __exit__(self, *_: object) -> None:
        for swap, count in reversed(_active.stack.pop()):
            swap(count)


@contextmanager
def all_threads() -> Iterator[None]:
    """Lift `OneThread` for a plain copy, whose result cannot depend on the count."""
    stack = getattr(_active, "stack", None)
    limited = [(swap, swap(count)) for swap, count in reversed(stack[-1])] if stack else []
    try:
        yield
    finally:
        for swap, count in reversed(limited):
            swap(count)


def stay_on_one_thread() -> None:
    """Like `OneThread`, but for good, as in a worker."""
    torch.get_num_threads()
    for swap in _swaps(len(sys.modules)):
        swap(1)


def keep_this_thread_single() -> None:
    """For a pool thread. Counts that the whole process shares are left alone."""
    torch.get_num_threads()
    for swap in _swaps(len(sys.modules)):
        if not getattr(swap, "shared", False):
            swap(1)


def forget_limits() -> None:
    """For a process that was forked inside `OneThread`, and has one thread for good."""
    _active.stack = []


@lru_cache(maxsize=1)
def _swaps(modules_loaded: int) -> list[Swap]:
    """They are searched for again only after an import that has loaded a native library."""
    with suppress(OSError):
        if size := re.search(rb"VmLib:\s*([1-9]\d*)", Path("/proc/self/status").read_bytes()):
            return _find_swaps(size[1])
    return _find_swaps(modules_loaded)


@lru_cache(maxsize=1)
def _find_swaps(libraries_loaded: object) -> list[Swap]:
    """A `Swap` for each native thread pool. The search takes milliseconds.

    `torch.set_num_threads` is the last resort: it also drops oneDNN's cache and turns off MKL's
    dynamic threading, and so could change the model's speed and its results.
    """
    libraries = ThreadpoolController().lib_controllers
    swaps = [_swap(*_accessors(each), shared=each.user_api != "openmp") for each in libraries]
    complete = any(each.user_api == "openmp" for each in libraries)
    if torch.backends.mkl.is_available():
        try:
            swaps.append(_torch_library().MKL_Set_Num_Threads_Local)
        except (OSError, AttributeError):
            complete = False
    if not (complete and torch.backends.openmp.is_available()):
        swaps.append(_swap(torch.get_num_threads, torch.set_num_threads, shared=True))
    return swaps


def _accessors(library: Any) -> tuple[Callable[[], int], Callable[[int], object]]:
    """How to read a library's thread count, and how to lower it and put it back.

    OpenBLAS ends its threads at a fork, and its setter starts them again: they spin for tens of
    milliseconds, and it raises SIGINT if one is refused. Its variable can be set without that.
    """
    if library.internal_api == "openblas" and library.threading_layer == "pthreads":
        # NumPy 2.5's build does not export the variable.
        exported = [name for name in _OPENBLAS_ACCESSORS if hasattr(library.dynlib, name)]
        count = int_variable(library.dynlib, "blas_cpu_number", exported)
        if count is not None and count.value == library.get_num_threads():
            return partial(getattr, count, "value"), partial(setattr, count, "value")
    return library.get_num_threads, library.set_num_threads


def _swap(get: Callable[[], int], put: Callable[[int], object], shared: bool) -> Swap:
    def swap(count: int) -> int:
        before = get() or 1
        if before != count:
            put(count)
        return before

    vars(swap)["shared"] = shared
    return swap


def _torch_library() -> ctypes.CDLL:
    for path in Path(torch.__file__).with_name("lib").glob("*torch_cpu.*"):
        with suppress(OSError):
            return ctypes.CDLL(str(path))
    raise OSError("torch's CPU library was not found")
