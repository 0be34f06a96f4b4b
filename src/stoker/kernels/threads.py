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

from stoker.kernels.layout import CALL_FIELDS, TEAM_PARTS, TEAM_STATUS
from stoker.kernels.native import kernels
from stoker.kernels.pool import HelperPool, has_room_for_threads

# The least work that repays one more thread.
_TEAM_SECONDS, _POOL_SECONDS = 20e-6, 200e-6
_MAX_THREADS = 16
_FORKED_WITHOUT_EXEC = 0x40

# OpenMP keeps a team for each thread that starts one.
_team = threading.local()


class KernelRunner:
    """Runs batch after batch, with as many threads as the measured cost repays."""

    def __init__(self, bytes_a_sample: int, most_threads: int) -> None:
        self._seconds_a_sample = bytes_a_sample / 10e9
        self._most = min(most_threads, _MAX_THREADS)

    def run(self, calls: list[int], samples: int) -> int:
        """Make the calls, each `CALL_FIELDS` numbers. Returns 0 if every one of them did."""
        order = array("q", [len(calls) // CALL_FIELDS, 1, 0, 0, *calls])
        address, began = order.buffer_info()[0], perf_counter()
        seconds, threads = samples * self._seconds_a_sample, 1
        if seconds < 2 * _TEAM_SECONDS or self._most == 1:
            kernels.team(address)
        elif (start_team := _openmp(os.getpid())) and (size := _team_size()) > 1:
            threads = order[TEAM_PARTS] = min(int(seconds / _TEAM_SECONDS), self._most, size)
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
            start_team(kernels.addresses["team"], address, size, 0)
        else:
            threads = order[TEAM_PARTS] = min(int(seconds / _POOL_SECONDS) or 1, self._most)
            _run_on_pool(address, threads)
        # Capped, so that one page fault or context switch does not change the choice.
        took = (perf_counter() - began) * threads
        self._seconds_a_sample += ((took if took < 3 * seconds else 3 * seconds) - seconds) / (
            4 * samples
        )
        return order[TEAM_STATUS]


@cache
def _openmp(process: int) -> Any:
    try:
        flags = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[6])
        start = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so")).GOMP_parallel
    except (OSError, AttributeError):
        return None
    start.argtypes, start.restype = (ctypes.c_void_p,) * 2 + (ctypes.c_uint,) * 2, None
    return None if flags & _FORKED_WITHOUT_EXEC else start


def _team_size() -> int:
    """1 if there is no room for torch's team: OpenMP ends the process if it is refused a thread."""
    size = torch.get_num_threads()
    if size > getattr(_team, "tried", 1):
        _team.tried, _team.fits = size, has_room_for_threads(size - 1)
    return size if size > 1 and _team.fits else 1


@cache
def _pool(process: int) -> HelperPool:
    return HelperPool(_MAX_THREADS - 1, "stoker-kernel")


def _run_on_pool(order: int, threads: int) -> None:
    helpers: list[Future[int]] = []
    try:
        for _ in range(threads - 1):
            helpers.append(_pool(os.getpid()).submit(kernels.team, order))
        kernels.team(order)
    finally:
        running = [helper for helper in helpers if not helper.cancel()]
        try:
            wait(running)
        except KeyboardInterrupt:
            # The buffers must outlive the threads that write to them.
            wait(running)
            raise
