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
# Counted in five models, from an MLP to a ResNet and a ViT, a step has 4 to 6 operations on all
# threads for each tensor of parameters.
_OPERATIONS_PER_TENSOR = 5
# For each thread. torch does not split fewer elements.
_LEAST_ELEMENTS, _USUAL_ELEMENTS, _MOST_ELEMENTS = 1 << 12, 1 << 18, 1 << 22
_CALIBRATIONS = 30


class SimulatedStep:
    """Takes as long as the measured step and as much of the cores, so workers compete with it.

    It does a fixed amount of work. With several threads, every operation waits for the one that
    has lost its core to a worker, so the step also has about as many operations as the model's.
    """

    def __init__(self, loop: Loop, transfer_seconds: float, parameter_tensors: int) -> None:
        # The real step made the copy to the GPU, and so does this one, pinned or not.
        seconds = max(loop.sprint_step_seconds - transfer_seconds, 0)
        threads, self._operations, parallel = torch.get_num_threads(), 0, 0.0
        if threads > 1 and loop.step_cores > 1.25:
            parallel = seconds * min((loop.step_cores - 1) / (threads - 1), 1)
            each = self._resize(threads * _USUAL_ELEMENTS)
            if parameter_tensors:
                wanted = parallel / (parameter_tensors * _OPERATIONS_PER_TENSOR)
                elements = int(_USUAL_ELEMENTS * wanted / each)
                each = self._resize(threads * min(max(elements, _LEAST_ELEMENTS), _MOST_ELEMENTS))
            self._operations = int(parallel / each)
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

    def _resize(self, elements: int) -> float:
        """Returns how long an operation then takes."""
        self._array = torch.ones(elements, dtype=torch.float32, device="cpu")
        return median(timeit.repeat(self._operate, number=1, repeat=_CALIBRATIONS))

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
