"""What else keeps the cores busy: other programs, and this process's own workers."""

import os
import time
from contextlib import suppress

import psutil

from stoker.memory.limits import cores

_POLL_SECONDS = 0.05
# The system counts in ticks of 10 ms, which say little about a shorter time than this.
_LEAST_SECONDS = 0.5


class OtherPrograms:
    """Measures, from now on, how much of this rank's cores other programs take."""

    def __init__(self) -> None:
        self._began, self._idle, self._own = time.perf_counter(), _idle_seconds(), _own_seconds()

    def share(self) -> float | None:
        elapsed = time.perf_counter() - self._began
        idle, own = _idle_seconds() - self._idle, _own_seconds() - self._own
        # Some sandboxes report no times at all.
        if elapsed < _LEAST_SECONDS or not any(psutil.cpu_times()):
            return None
        return min(max(1 - (idle + own) / elapsed / cores(), 0.0), 1.0)


def wait_for_idle_workers(most_seconds: float) -> bool:
    """Workers go on until their queues are full, and would slow what is timed next."""
    process, deadline = psutil.Process(), time.perf_counter() + most_seconds
    family = [process, *process.children(True)]
    used = _cpu_seconds(family)
    while time.perf_counter() < deadline:
        time.sleep(_POLL_SECONDS)
        before, used = used, _cpu_seconds(family)
        if used - before < _POLL_SECONDS / 4:
            return True
    return False


def _idle_seconds() -> float:
    every = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(every))
    # A container may list only its own cores, under other numbers.
    own = [every[core] for core in allowed] if max(allowed) < len(every) else every
    return float(sum(times.idle + getattr(times, "iowait", 0) for times in own))


def _own_seconds() -> float:
    process = psutil.Process()
    return _cpu_seconds([process, *process.children(True)])


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    """With that of their children that have ended."""
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total
