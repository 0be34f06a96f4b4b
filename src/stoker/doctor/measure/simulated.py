"""Simulates the model's step, because a trial must not train, and slow storage."""

import time
import timeit
from collections.abc import Iterator
from hashlib import sha256
from statistics import median
from time import perf_counter, thread_time
from typing import Any

import torch
from torch.utils import data

from stoker.doctor.measure import gpu
from stoker.doctor.measure.sizes import LARGE_BYTES, bytes_in, touch_pages
from stoker.doctor.measurements import Loop

# hashlib releases the GIL from 2 kB up, as torch's operations do.
_WORK = bytes(8192)
# Sleeping overshoots by about this much.
_LEAST_SLEEP = 2e-4
# For each thread. An operation then takes about as long as a small layer.
_ELEMENTS = 1 << 18
_CALIBRATIONS = 200


class SimulatedStep:
    """Takes as long as the measured step and as much of the cores, so workers compete with it.

    It does a fixed amount of work. With several threads, each operation waits for the slowest,
    as the model's do when a worker has taken a core from one of them.
    """

    def __init__(self, loop: Loop, transfer_seconds: float) -> None:
        # The real step made the copy to the GPU, and so does this one, pinned or not.
        seconds = max(loop.sprint_step_seconds - transfer_seconds, 0)
        threads, self._operations, parallel = torch.get_num_threads(), 0, 0.0
        if threads > 1 and loop.step_cores > 1.25:
            self._array = torch.ones(threads * _ELEMENTS, device="cpu")
            each = median(timeit.repeat(self._operate, number=1, repeat=_CALIBRATIONS))
            share = min((loop.step_cores - 1) / (threads - 1), 1)
            self._operations = int(seconds * share / each)
            parallel = self._operations * each
        self._is_large: bool | None = None
        self._busy = (seconds - parallel) * min(loop.step_cores, 1)
        self._idle = seconds - parallel - self._busy

    def __call__(self, batch: Any) -> None:
        if self._is_large is None:
            self._is_large = bytes_in(batch) >= LARGE_BYTES
        if self._is_large:
            touch_pages(batch)
        gpu.transfer(batch)
        for _ in range(self._operations):
            self._operate()
        if self._busy < _LEAST_SLEEP:
            _spin_until(perf_counter() + self._busy)
        else:
            done = thread_time() + self._busy
            while thread_time() < done:
                sha256(_WORK)
        end = perf_counter() + self._idle
        if self._idle > _LEAST_SLEEP:
            time.sleep(self._idle - _LEAST_SLEEP / 2)
        _spin_until(end)

    def _operate(self) -> None:
        self._array.cos_()


def _spin_until(end: float) -> None:
    while perf_counter() < end:
        pass


def delayed(dataset: Any, seconds: float) -> Any:
    kind = _DelayedStream if isinstance(dataset, data.IterableDataset) else _DelayedSamples
    return kind(dataset, seconds)


class _DelayedSamples(data.Dataset[Any]):
    def __init__(self, dataset: Any, seconds: float) -> None:
        self.dataset, self._seconds = dataset, seconds

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        time.sleep(self._seconds)
        return self.dataset[index]


class _DelayedStream(data.IterableDataset[Any]):
    def __init__(self, dataset: Any, seconds: float) -> None:
        self.dataset, self._seconds = dataset, seconds

    def __iter__(self) -> Iterator[Any]:
        for sample in self.dataset:
            time.sleep(self._seconds)
            yield sample
