"""Turns a sampler into tasks, touching it at the same moments as torch's loader does."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch


@dataclass(slots=True)
class Task:
    """One batch's indices, and all that their seeds depend on."""

    indices: Any  # what the sampler gave, or an int64 array that stands for a list of ints
    positions: range
    key: int
    is_array: bool = False

    def index_list(self) -> Any:
        return self.indices.tolist() if self.is_array else self.indices

    def part(self, start: int, stop: int) -> "Task":
        indices = self.indices if self.is_array else list(self.indices)
        return Task(indices[start:stop], self.positions[start:stop], self.key, self.is_array)

    def same_as(self, other: "Task") -> bool:
        if (self.key, self.positions) != (other.key, other.positions):
            return False
        return bool(np.array_equal(self.indices, other.indices))


class Cursor(Protocol):
    """A place in an epoch.

    `pull` does to the sampler and its generator what one step of torch's loader does. `take`
    gives the next task that is known without any further effect that the user could see.
    """

    reads_ahead: bool

    @property
    def finished(self) -> bool:
        """Whether `take` has given the last task."""

    def pull(self) -> None: ...

    def take(self) -> Task | None: ...


class SamplerCursor:
    """Follows any sampler's iterator."""

    def __init__(self, source: Iterator[Any], key: int, batched: bool, reads_ahead: bool) -> None:
        self.reads_ahead = reads_ahead
        self._source: Iterator[Any] | None = source
        self._key = key
        self._batched = batched
        self._ready: deque[Task] = deque()
        self._position = self._pulls = self._reads = 0

    @property
    def finished(self) -> bool:
        return self._source is None and not self._ready

    def pull(self) -> None:
        self._pulls += 1
        if self._reads < self._pulls:
            self._read()

    def take(self) -> Task | None:
        if not self._ready and self.reads_ahead and self._pulls:
            self._read()
        return self._ready.popleft() if self._ready else None

    def _read(self) -> None:
        if self._source is None:
            return
        try:
            indices = next(self._source)
        except StopIteration:
            self._source = None
            return
        if not self._batched:
            indices = [indices]
        elif type(indices) is list or not hasattr(indices, "__len__"):
            # A copy, as some samplers refill one list.
            indices = list(indices)
        start = self._position
        self._position += len(indices)
        self._reads += 1
        self._ready.append(Task(indices, range(start, self._position), self._key))


class ArrayCursor:
    """Slices torch's sequential or shuffled order out of one array, without Python ints."""

    reads_ahead = True

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool, key: int) -> None:
        self.finished = False
        self._sampler = sampler
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._key = key
        self._order: np.ndarray[Any, Any] | None = None
        self._position = self._stop = self._pulls = 0
        self._last_pull = -1

    def pull(self) -> None:
        self._pulls += 1
        if self._pulls == 1:
            self._begin()
        if self._pulls == self._last_pull:
            # On running out, torch's sampler draws a second permutation and uses none of it.
            torch.randperm(len(self._sampler), generator=self._sampler.generator)

    def take(self) -> Task | None:
        start = self._position
        if start >= self._stop:
            return None
        stop = self._position = min(start + self._batch_size, self._stop)
        self.finished = stop == self._stop
        order = self._order
        indices = np.arange(start, stop, dtype=np.int64) if order is None else order[start:stop]
        return Task(indices, range(start, stop), self._key, True)

    def _begin(self) -> None:
        sampler = self._sampler
        count, size = len(sampler), len(sampler.data_source)
        if type(sampler) is torch.utils.data.RandomSampler:
            generator = sampler.generator
            if generator is None:
                generator = torch.Generator().manual_seed(draw_seed(None))
            elif count == size:
                self._last_pull = count // self._batch_size + 1
            self._order = torch.randperm(size, generator=generator).numpy()
        self._stop = count - count % self._batch_size if self._drop_last else count
        self.finished = self._stop == 0


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw one int64 as torch's loader and samplers do."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())
