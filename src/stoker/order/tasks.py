"""Turns a sampler into tasks, touching it at the same moments as torch's loader does."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from stoker.order.shards import ALL, Share


class Step(NamedTuple):
    """The positions that the ranks take between them, one batch each."""

    start: int
    stop: int
    last: Any  # the last of its indices that is not padding


@dataclass(slots=True)
class Task:
    """One batch's indices, and all that their seeds depend on."""

    indices: Any  # what the sampler gave, or an int64 array that stands for a list of ints
    positions: range
    key: int
    is_array: bool = False
    step: Step | None = None  # None where the task is the whole step

    @property
    def span(self) -> Step:
        if self.step:
            return self.step
        last = self.indices[-1] if self.is_array else last_of(self.indices)
        return Step(self.positions.start, self.positions.stop, last)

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

    def peek(self) -> Task | None:
        """The first task, of a sampler that could draw differently on each rank."""


class SamplerCursor:
    """Follows the tasks that any sampler's iterator gives."""

    def __init__(self, source: Iterator[Task], reads_ahead: bool) -> None:
        self.reads_ahead = reads_ahead
        self._source: Iterator[Task] | None = source
        self._ready: deque[Task] = deque()
        self._pulls = self._reads = 0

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

    def peek(self) -> Task | None:
        self._read()
        return self._ready[0] if self._ready else None

    def _read(self) -> None:
        if self._source is None:
            return
        if (task := next(self._source, None)) is None:
            self._source = None
            return
        self._reads += 1
        self._ready.append(task)


class ArrayCursor:
    """Slices torch's sequential or shuffled order out of one array, without Python ints."""

    reads_ahead = True

    def __init__(
        self,
        sampler: Any,
        batch_size: int,
        drop_last: bool,
        key: int,
        before_drawing: Callable[[], None],
        share: Share = ALL,
    ) -> None:
        self.finished = False
        self._sampler, self._before_drawing = sampler, before_drawing
        self._batch_size, self._drop_last = batch_size, drop_last
        self._key, self._share = key, share
        self._order: np.ndarray[Any, Any] | None = None
        self._position = self._stop = self._pulls = 0
        self._count = self._last_pull = -1

    def pull(self) -> None:
        self._pulls += 1
        if self._count < 0:
            self.begin(0)
        if self._pulls == self._last_pull:
            self._run_out()

    def take(self) -> Task | None:
        start = self._position
        if self.finished or start >= self._stop:
            return None
        if self._share.ranks > 1:
            return self._take_share(start)
        stop = self._position = min(start + self._batch_size, self._stop)
        self.finished = stop == self._stop
        order = self._order
        indices = np.arange(start, stop, dtype=np.int64) if order is None else order[start:stop]
        return Task(indices, range(start, stop), self._key, True)

    def peek(self) -> None:
        return None

    def begin(self, start: int) -> Any:
        """Draw the order, go to `start`, and return the index before it."""
        sampler = self._sampler
        count, size = len(sampler), len(sampler.data_source)
        if type(sampler) is torch.utils.data.RandomSampler:
            self._before_drawing()
            generator = sampler.generator
            if generator is None:
                generator = torch.Generator().manual_seed(draw_seed(None))
            elif count == size and self._share is ALL:
                self._last_pull = (count - min(start, count)) // self._batch_size + 1
            self._order = torch.randperm(size, generator=generator).numpy()
        self._count, self._position = count, start
        self._stop = self._share.end(start, count, self._batch_size, self._drop_last)
        self.finished = start + self._share.rank >= self._stop
        return self._before(start) if start else None

    def _run_out(self) -> None:
        """On running out, torch's sampler draws a second permutation and uses none of it."""
        torch.randperm(self._count, generator=self._sampler.generator)

    def _take_share(self, start: int) -> Task:
        rank, ranks = self._share.rank, self._share.ranks
        stop = self._position = min(start + self._batch_size * ranks, self._stop)
        self.finished = stop + rank >= self._stop
        indices = np.arange(start + rank, stop, ranks, dtype=np.int64)
        # Past the end, it pads with the epoch's first samples.
        indices[-1] %= self._count
        indices = indices if self._order is None else self._order[indices]
        step = Step(start, stop, self._before(stop))
        return Task(indices, range(start + rank, stop, ranks), self._key, True, step)

    def _before(self, position: int) -> int:
        position = min(position, self._count) - 1
        return position if self._order is None else int(self._order[position])


def last_of(indices: Any) -> Any:
    return next(iter(deque(indices, 1)), None)


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw one int64 as torch's loader and samplers do."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())
