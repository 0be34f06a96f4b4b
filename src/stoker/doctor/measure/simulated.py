"""Simulates the model's step, as a trial must not train, and slow storage."""

import time
from collections.abc import Iterator
from hashlib import sha256
from time import perf_counter, thread_time
from typing import Any

import torch
from torch.utils import data

from stoker.doctor.measure import gpu
from stoker.doctor.measurements import Loop

# hashlib releases the GIL from 2 kB up, as torch's operations do.
_WORK = bytes(8192)
# Sleeping overshoots by about this much.
_LEAST_SLEEP = 2e-4


class SimulatedStep:
    """Takes as long as the measured step and as much of the cores, so workers compete with it."""

    def __init__(self, loop: Loop, transfer_seconds: float) -> None:
        # The real step made the copy to the GPU, and so does this one, pinned or not.
        seconds = max(loop.sprint_step_seconds - transfer_seconds, 0)
        self._threads = torch.get_num_threads() if loop.step_cores > 1.25 else 1
        self._busy = seconds * min(loop.step_cores / self._threads, 1)
        self._idle = seconds - self._busy
        self._array = torch.ones(self._threads << 15)

    def __call__(self, batch: Any) -> None:
        gpu.transfer(batch)
        if self._busy < _LEAST_SLEEP:
            _spin_until(perf_counter() + self._busy)
        else:
            done = thread_time() + self._busy
            while thread_time() < done:
                self._array.mul_(1) if self._threads > 1 else sha256(_WORK)
        end = perf_counter() + self._idle
        if self._idle > _LEAST_SLEEP:
            time.sleep(self._idle - _LEAST_SLEEP / 2)
        _spin_until(end)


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
