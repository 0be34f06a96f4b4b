"""Runs a variant of the user's loader against a simulated step, and scales the time to an epoch."""

import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import psutil
import torch

from stoker.cache.cache import Cache
from stoker.doctor.measure.copies import (
    as_stoker,
    as_torch,
    generators_kept,
    iterating,
    keeps_iterator,
    shut_down,
    wait_for_kernels,
)
from stoker.doctor.measure.simulated import SimulatedStep, delayed
from stoker.doctor.measurements import Loop, Trial
from stoker.loader import DataLoader
from stoker.memory.limits import available_bytes, ranks_on_host

_LEAST_BATCHES = 6
# Workers deliver in bursts, so a pass may run this many times over its time to see a few.
_OVERTIME = 5
_MOST_EPOCHS = 6
_MOST_FILLS = 3
# The trial that becomes the first advice is run again, for this many times as long.
_CONFIRMING = 4


class Change(NamedTuple):
    library: str
    arguments: dict[str, Any]
    without_init: bool = False  # the way in which the change is made drops `worker_init_fn`


@dataclass
class _TimedPass:
    ends: list[float] = field(default_factory=list)  # of each step, since `iter()`
    seconds: float = 0.0
    workers: int = 0
    is_whole: bool = False
    cache_bytes: int = 0

    @property
    def period(self) -> float:
        """Seconds a batch in the second half, after the workers' start and their first burst."""
        burst, count = max(self.workers, 1), len(self.ends)
        tail = count // 2 // burst * burst
        return (self.ends[-1] - self.ends[-1 - tail]) / tail if tail else self.ends[-1] / count

    def scaled_to(self, batches: int) -> float:
        if self.is_whole:
            return self.seconds
        return self.ends[-1] + (batches - len(self.ends)) * self.period


class TrialRunner:
    """Times copies of a loader with other settings. One pass takes about `seconds`."""

    def __init__(self, loader: Any, loop: Loop, step: SimulatedStep, seconds: float) -> None:
        self._loader, self._batches, self._usual_seconds = loader, loop.span, seconds
        self._step = step
        self._keeps_iterator = keeps_iterator(loader)
        self._runs = 0

    def run(self, change: Change, latency: float = 0.0, confirming: bool = False) -> Trial:
        library, changes = change.library, dict(change.arguments)
        if latency:
            changes["dataset"] = delayed(self._loader.dataset, latency)
        if change.without_init:
            changes["worker_init_fn"] = None
        twin = (as_stoker if library == "stoker" else as_torch)(self._loader, **changes)
        self._seconds = self._usual_seconds * (_CONFIRMING if confirming else 1)
        # The children that are not this trial's workers.
        self._others = {child.pid for child in psutil.Process().children(recursive=True)}
        self._worker_bytes = 0
        self._kept: Any = None  # the iterator of a loader that takes all its epochs from one
        # Another order for each, so that none finds its files cached by the one before.
        self._runs += 1
        torch.default_generator.manual_seed(self._runs)
        try:
            times = self._stoker_epochs(twin) if library == "stoker" else self._epochs(twin)
        finally:
            self._kept = None
            shut_down(twin)
        return Trial(library, change.arguments, *times, self._worker_bytes)

    def _stoker_epochs(self, twin: Any) -> tuple[float, float]:
        room = available_bytes() // 4 // ranks_on_host()
        if twin.cache:
            # A cache of its own, so that it neither gains from another trial's nor fills the
            # user's.
            given = twin.cache.memory if isinstance(twin.cache, Cache) else twin.cache
            on_device = getattr(twin.cache, "on_device", False)
            twin.cache = Cache(room if given in ("auto", True) else given, None, on_device)
            room = twin.cache.limit
        wait_for_kernels(twin)
        epoch = twin._schedule.next_epoch
        with generators_kept(twin):
            first = self._pass(twin)
        used = first.cache_bytes
        if first.is_whole or not used:
            return self._epochs(twin, first)
        # Later epochs would find the samples cached. Loading the same batches again imitates that.
        for _ in range(_MOST_FILLS):
            twin._iterator = self._kept = None
            twin.set_epoch(epoch)
            with generators_kept(twin):
                again = self._pass(twin, len(first.ends))
            # Where caching is costly, part of it is left for the second epoch.
            before, used = used, max(used, again.cache_bytes)
            stats = twin.stats()
            if stats.cache_hits >= 9 * stats.cache_misses or used == before:
                break
        cold, warm = first.scaled_to(self._batches), again.scaled_to(self._batches)
        fits = min(room / (used * self._batches / len(first.ends)), 1)
        return cold, fits * warm + (1 - fits) * cold

    def _epochs(self, twin: Any, first: _TimedPass | None = None) -> tuple[float, float]:
        """The time of the first epoch, and of a later one."""
        first = first or self._pass(twin)
        later: list[float] = []
        deadline = perf_counter() + self._seconds
        if not first.is_whole:
            if not first.workers or self._keeps_iterator:
                return (first.scaled_to(self._batches),) * 2
            # Persistent workers go on with the batches that they were given. A whole epoch would
            # leave none, so wait for them.
            time.sleep(min(2 * first.workers * first.period, self._seconds))
        passes = [first]
        while not later or (perf_counter() < deadline and len(later) < _MOST_EPOCHS):
            done = self._pass(twin)
            later.append(done.scaled_to(self._batches))
            before, passes = passes[-1], [*passes, done]
            # "auto" may add workers over several short epochs, which pay for starting them, and
            # the cache may begin to fill only in the second.
            fills = done.is_whole and done.cache_bytes > 1.1 * before.cache_bytes
            if (done.workers > before.workers or fills) and len(passes) < _MOST_EPOCHS:
                later.clear()
                deadline = perf_counter() + self._seconds
        return first.scaled_to(self._batches), median(later[len(later) // 3 :])

    def _pass(self, twin: Any, most: int | None = None) -> _TimedPass:
        done, step, most = _TimedPass(), self._step, most or self._batches
        ends, began = done.ends, perf_counter()
        with iterating(twin) if self._kept is None else nullcontext(self._kept) as batches:
            for batch in batches:
                step(batch)
                ends.append(perf_counter() - began)
                if len(ends) >= most or (ends[-1] > self._seconds and self._has_enough(twin, ends)):
                    break
        if not ends:
            raise RuntimeError("a copy of the loader gave no batch")
        done.workers = _workers(twin)
        done.cache_bytes = twin.stats().cache_bytes if isinstance(twin, DataLoader) else 0
        self._kept = batches if self._keeps_iterator else None
        if done.workers and not self._worker_bytes:
            self._worker_bytes = self._memory_of_workers()
        if len(ends) == self._batches:
            closing = perf_counter()
            if not self._keeps_iterator:
                next(batches, None)
            done.seconds, done.is_whole = ends[-1] + perf_counter() - closing, True
        return done

    def _has_enough(self, twin: Any, ends: list[float]) -> bool:
        steady = ends[-1] - ends[0]
        # An epoch that is half done is finished, as a whole one need not be scaled.
        if 2 * len(ends) >= self._batches and ends[-1] < 2 * self._seconds:
            return False
        enough = len(ends) >= max(_LEAST_BATCHES, 4 * _workers(twin)) and steady > self._seconds / 2
        return enough or (steady > _OVERTIME * self._seconds and len(ends) > _workers(twin))

    def _memory_of_workers(self) -> int:
        total = 0
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                total += 0 if child.pid in self._others else child.memory_full_info().uss
        return total


def _workers(twin: Any) -> int:
    return int(twin.stats().workers if isinstance(twin, DataLoader) else twin.num_workers)
