"""Spreads a batch's kernel calls over threads, when they are worth the hand-over.

torch's own OpenMP threads take work in microseconds, and do not compete with the model's. They do
not survive a fork, so a forked process, and a system where that cannot be told, uses a pool.
"""

import ctypes
import os
import threading
from array import array
from concurrent.futures import Future, wait
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from stoker.kernels.layout import CALL_FIELDS, JOB_PARTS, JOB_STATUS
from stoker.kernels.native import kernels
from stoker.kernels.pool import HelperPool, has_room_for_threads

# The least work for which one more thread is worth its start, with OpenMP and with the pool.
_OPENMP_SECONDS, _POOL_SECONDS = 20e-6, 200e-6
_MAX_THREADS = 16
_FORKED_WITHOUT_EXEC = 0x40

# Each calling thread gets OpenMP threads of its own, so each checks that there is room for them.
_checked = threading.local()


class KernelRunner:
    """Makes kernel calls on as many threads as their measured cost is worth."""

    def __init__(self, sample_bytes: int, most_threads: int) -> None:
        self._sample_seconds = sample_bytes / 10e9
        self._most = min(most_threads, _MAX_THREADS)

    def run(self, calls: list[int], samples: int) -> int:
        """Make the calls, each `CALL_FIELDS` numbers. Returns 0 if every one of them did."""
        job = array("q", [len(calls) // CALL_FIELDS, 1, 0, 0, *calls])
        address, began = job.buffer_info()[0], perf_counter()
        seconds, threads = samples * self._sample_seconds, 1
        if seconds < 2 * _OPENMP_SECONDS or self._most == 1:
            kernels.dispatch(address)
        elif (start_parallel := _openmp(os.getpid())) and (size := _openmp_threads()) > 1:
            threads = job[JOB_PARTS] = min(int(seconds / _OPENMP_SECONDS), self._most, size)
            # Always ask for all threads: OpenMP would end those that a smaller request leaves out.
            start_parallel(kernels.addresses["dispatch"], address, size, 0)
        else:
            threads = job[JOB_PARTS] = min(int(seconds / _POOL_SECONDS) or 1, self._most)
            _run_on_pool(address, threads)
        # A running mean. The cap keeps one page fault or context switch from changing the choice.
        took = min((perf_counter() - began) * threads, 3 * seconds)
        self._sample_seconds += (took - seconds) / (4 * samples)
        return job[JOB_STATUS]


@cache
def _openmp(process: int) -> Any:
    """The `GOMP_parallel` that torch uses; None in a forked process, or if it is not found."""
    try:
        flags = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[6])
        start = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so")).GOMP_parallel
    except (OSError, AttributeError):
        return None
    start.argtypes, start.restype = (ctypes.c_void_p,) * 2 + (ctypes.c_uint,) * 2, None
    return None if flags & _FORKED_WITHOUT_EXEC else start


def _openmp_threads() -> int:
    """torch's count, or 1 if the system may refuse them, which OpenMP answers by exiting."""
    size = torch.get_num_threads()
    if size > getattr(_checked, "tried", 1):
        _checked.tried, _checked.fits = size, has_room_for_threads(size - 1)
    return size if size > 1 and _checked.fits else 1


@cache
def helper_pool(process: int, size: int = _MAX_THREADS) -> HelperPool:
    """Threads for kernels, which take no part in a fork. They start when they are first needed."""
    return HelperPool(min(size, _MAX_THREADS - 1), "stoker-kernel")


def _run_on_pool(job: int, threads: int) -> None:
    helpers: list[Future[int]] = []
    try:
        for _ in range(threads - 1):
            helpers.append(helper_pool(os.getpid()).submit(kernels.dispatch, job))
        kernels.dispatch(job)
    finally:
        running = [helper for helper in helpers if not helper.cancel()]
        try:
            wait(running)
        except KeyboardInterrupt:
            # The buffers must outlive the threads that write to them.
            wait(running)
            raise
