"""Spreads a kernel's items over threads, when they are worth the hand-over.

torch's own OpenMP threads take work in microseconds, and do not compete with the model's. They do
not survive a fork, so a forked process, and a system where that cannot be told, uses a pool.
"""

import ctypes
import os
import struct
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from stoker.kernels import layout
from stoker.kernels.native import kernels

# The least work that repays one more thread.
_TEAM_SECONDS, _POOL_SECONDS = 20e-6, 200e-6
_MAX_THREADS = 16
_CHUNKS_A_THREAD = 2
_FORKED_WITHOUT_EXEC = 0x40

_ORDER = struct.Struct(f"{layout.TEAM_ARGUMENTS + layout.ARGUMENTS}q")
_Order = ctypes.c_int64 * (_ORDER.size // 8)


class Spreader:
    """Calls one kernel batch after batch, with as many threads as its measured cost repays."""

    def __init__(self, kernel: str, bytes_an_item: int) -> None:
        self._name = kernel
        self._seconds_an_item = bytes_an_item / 10e9

    def run(self, arguments: tuple[int, ...], count: int, most: int) -> int:
        """Run items 0 to `count` on at most `most` threads. Returns 0 if every part did."""
        kernel, began = getattr(kernels, self._name), perf_counter()
        seconds, threads = count * self._seconds_an_item, 1
        if most == 1 or seconds < 2 * _TEAM_SECONDS:
            status: int = kernel(*arguments, 0, count)
        elif (start_team := _openmp(os.getpid())) and (size := torch.get_num_threads()) > 1:
            threads = min(int(seconds / _TEAM_SECONDS), most, count, size, _MAX_THREADS)
            chunk = -(-count // (threads * _CHUNKS_A_THREAD))
            order = _Order()
            _ORDER.pack_into(
                order, 0, kernels.addresses[self._name], count, chunk, 0, 0, *arguments
            )
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
            start_team(kernels.addresses["team"], order, size, 0)
            status = order[layout.TEAM_STATUS]
        else:
            threads = max(min(int(seconds / _POOL_SECONDS), most, count, _MAX_THREADS), 1)
            status = _on_pool(kernel, arguments, count, threads)
        # Capped, so that one page fault or context switch does not change the choice.
        took = min((perf_counter() - began) * threads, 3 * seconds)
        self._seconds_an_item += (took - seconds) / (4 * count)
        return status


@cache
def _openmp(process: int) -> Any:
    try:
        flags = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[6])
        start = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so")).GOMP_parallel
    except (OSError, AttributeError):
        return None
    start.argtypes, start.restype = (ctypes.c_void_p,) * 2 + (ctypes.c_uint,) * 2, None
    return None if flags & _FORKED_WITHOUT_EXEC else start


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS - 1, "stoker-kernel")


def _on_pool(kernel: Callable[..., int], arguments: tuple[int, ...], count: int, parts: int) -> int:
    spans = [(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
    futures: list[Future[int]] = []
    try:
        for span in spans[1:]:
            futures.append(_pool(os.getpid()).submit(kernel, *arguments, *span))
        status = kernel(*arguments, *spans[0])
        for span, future in zip(spans[1:], futures, strict=True):
            # A part that no thread has begun is quicker done here.
            status |= kernel(*arguments, *span) if future.cancel() else future.result()
        return status
    except BaseException:
        # The buffers must outlive the threads that write to them, also on Ctrl-C.
        wait([future for future in futures if not future.cancel()])
        raise
