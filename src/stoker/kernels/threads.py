"""Spreads a kernel's items over a pool of threads, when they are worth the hand-over."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any

# Waking a thread and taking the GIL twice costs up to half of this.
_MIN_SECONDS_A_THREAD = 150e-6
_MAX_THREADS = 16

_pools: dict[int, ThreadPoolExecutor] = {}


def _pool() -> ThreadPoolExecutor:
    # Threads do not survive a fork, so each process has its own.
    process = os.getpid()
    if process not in _pools:
        _pools.setdefault(process, ThreadPoolExecutor(_MAX_THREADS - 1, "stoker-kernel"))
    return _pools[process]


class Spreader:
    """Calls one kernel batch after batch, with as many threads as its measured cost repays."""

    def __init__(self, bytes_an_item: int) -> None:
        self._seconds_an_item = bytes_an_item / 20e9

    def run(
        self, kernel: Callable[..., int], arguments: tuple[Any, ...], count: int, most: int
    ) -> int:
        """Run items 0 to `count` on at most `most` threads. Returns 0 if every part did."""
        parts = min(int(count * self._seconds_an_item / _MIN_SECONDS_A_THREAD), most, count)
        if parts < 2:
            began = perf_counter()
            status = kernel(*arguments, 0, count)
            self._observe((perf_counter() - began) / count)
            return status
        parts = min(parts, _MAX_THREADS)
        edges = [count * part // parts for part in range(parts + 1)]
        futures: list[Future[int]] = []
        try:
            for part in range(1, parts):
                futures.append(_pool().submit(_call, kernel, arguments, *edges[part : part + 2]))
            began = perf_counter()
            status = kernel(*arguments, 0, edges[1])
            self._observe((perf_counter() - began) / edges[1])
            for part, future in enumerate(futures, 1):
                # A part that no thread has begun is quicker done here.
                taken = future.cancel()
                status |= kernel(*arguments, *edges[part : part + 2]) if taken else future.result()
            return status
        except BaseException:
            # The buffers must outlive the threads that write to them, also on Ctrl-C.
            wait([future for future in futures if not future.cancel()])
            raise

    def _observe(self, seconds: float) -> None:
        # Capped, so that one page fault or context switch does not change the choice.
        usual = self._seconds_an_item
        self._seconds_an_item += (min(seconds, 3 * usual + 1e-9) - usual) / 4


def _call(kernel: Callable[..., int], arguments: tuple[Any, ...], start: int, stop: int) -> int:
    return kernel(*arguments, start, stop)
