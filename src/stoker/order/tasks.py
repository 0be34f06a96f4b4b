"""Turns a sampler into tasks, touching it at the same moments as torch's loader does."""

import math
import operator
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.order.ranks import ALL, Shard


class GlobalBatch(NamedTuple):
    """The positions that the ranks take between them, one batch each."""

    start: int
    stop: int
    last: Any  # the last of its indices that is not padding


@dataclass(slots=True)
class Task:
    """One batch's indices, and all that their seeds depend on."""

    indices: Any  # what the sampler gave, or an int64 array that stands for a list of ints
    positions: range
    key: int  # the epoch's seed, mixed with the rank
    is_array: bool = False
    step: GlobalBatch | None = None  # None if the task is all of it, as without sharding
    withdrawn: bool = False  # it was read ahead, and the batch size has changed since

    @property
    def span(self) -> GlobalBatch:
        if self.step:
            return self.step
        last = self.indices[-1] if self.is_array else last_of(self.indices)
        return GlobalBatch(self.positions.start, self.positions.stop, last)

    def index_list(self) -> Any:
        return self.indices.tolist() if self.is_array else self.indices

    def part(self, start: int, stop: int) -> "Task":
        indices = self.indices if self.is_array else list(self.indices)
        return Task(indices[start:stop], self.positions[start:stop], self.key, self.is_array)

    def same_as(self, other: "Task") -> bool:
        if (self.key, self.positions) != (other.key, other.positions):
            return False
        return bool(np.array_equal(self.indices, other.indices))


class Cursor:
    """Reads an epoch's tasks, and withdraws those read ahead if the batch size changes.

    `pull` does to the sampler and its generator what one step of torch's loader does. `take`
    gives the next task that is known without any further effect that the user could see.
    """

    def __init__(self, reads_ahead: bool, batch_sampler: Any) -> None:
        """`batch_sampler`, unless it is None, has the `batch_size` to follow."""
        self.reads_ahead = reads_ahead
        self.may_withdraw = True  # no task that was taken early has reached the user
        self.batches_before = 0  # in a resumed epoch, those that this rank has had already
        self.early_limit: float = math.inf  # only this many of the first tasks may be read early
        self._reads = 0
        self._batch_sampler = batch_sampler
        self._batch_size: int = getattr(batch_sampler, "batch_size", 0)
        self._ready: deque[Task] = deque()  # read, and not yet taken
        self._early: deque[Task] = deque()  # read, and not yet pulled
        self._begun = self._ended = False

    @property
    def finished(self) -> bool:
        """Whether `take` has given the last task."""
        return self._ended and not self._ready

    def pull(self) -> None:
        self._pull()

    def take(self) -> Task | None:
        if not self._ready and self._may_read_early():
            self._read_early()
        return self._ready.popleft() if self._ready else None

    def upcoming(self, samples: int) -> list[Task]:
        """The tasks that `take` will give next, for about this many samples, if they are known."""
        count = sum(len(task.positions) for task in self._ready)
        while count < samples and self._may_read_early() and not self._ended:
            self._read_early()
            count += len(self._ready[-1].positions) if self._ready else 0
        return list(self._ready)

    def peek(self) -> Task | None:
        """The first task, if the sampler could draw it differently on each rank."""
        return None

    def draw_within(self, context: AbstractContextManager[Any]) -> None:
        """Have all of the sampler's draws from the global generators happen in this context."""
        raise NotImplementedError

    def _may_read_early(self) -> bool:
        return self.reads_ahead and self._begun and self._reads < self.early_limit

    def _pull(self) -> Task | None:
        sampler = self._batch_sampler
        # With drop_last, torch's BatchSampler reads the size only for its first batch.
        changed = sampler is not None and sampler.batch_size != self._batch_size
        if changed and not (self._begun and sampler.drop_last):
            self._resize(sampler.batch_size)
        self._begun = True
        if self._early:
            return self._early.popleft()
        if task := None if self._ended else self._read():
            self._ready.append(task)
        return task

    def _read_early(self) -> None:
        if task := None if self._ended else self._read():
            self._ready.append(task)
            self._early.append(task)

    def _resize(self, batch_size: int) -> None:
        self._batch_size = operator.index(batch_size)
        if batch_size < 0:
            raise ValueError(f"batch_size should be a positive integer, but is {batch_size}")
        if self._early and self.may_withdraw:
            for task in self._early:
                task.withdrawn = True
            self._put_back(self._early)
            self._ready = deque(task for task in self._ready if not task.withdrawn)
            self._early, self._ended = deque(), False

    def _read(self) -> Task | None:
        raise NotImplementedError

    def _put_back(self, tasks: deque[Task]) -> None:
        raise NotImplementedError


class SamplerCursor(Cursor):
    """Follows the tasks that any sampler's iterator gives."""

    def __init__(
        self, source: Iterator[Task], reads_ahead: bool, batch_sampler: Any = None
    ) -> None:
        super().__init__(reads_ahead, batch_sampler)
        self._source = source
        self._rebatches = False
        self._leftover: deque[Task] = deque()  # read with an earlier batch size

    def peek(self) -> Task | None:
        self._read_early()
        return self._ready[0] if self._ready else None

    def draw_within(self, context: AbstractContextManager[Any]) -> None:
        self._source = each_within(context, self._source)

    def _resize(self, batch_size: int) -> None:
        super()._resize(batch_size)
        self._rebatches = True
        if self.early_limit < math.inf:
            # It was counted in batches of the old size.
            self.early_limit = 0

    def _put_back(self, tasks: deque[Task]) -> None:
        self._leftover = tasks + self._leftover

    def _read(self) -> Task | None:
        task = self._rebatch() if self._rebatches else next(self._source, None)
        self._ended, self._reads = task is None, self._reads + 1
        return task

    def _rebatch(self) -> Task | None:
        leftover, indices = self._leftover, list[Any]()
        while (missing := self._batch_size - len(indices)) and (
            task := leftover.popleft() if leftover else next(self._source, None)
        ):
            indices += task.indices[:missing]
            key, stop = task.key, task.positions[:missing].stop
            if len(task.positions) > missing:
                leftover.appendleft(task.part(missing, len(task.positions)))
        return Task(indices, range(stop - len(indices), stop), key) if indices else None


class ArrayCursor(Cursor):
    """Slices torch's sequential or shuffled order out of one array, without Python ints."""

    def __init__(
        self,
        sampler: Any,
        batch_size: int,
        drop_last: bool,
        key: int,
        before_drawing: Callable[[], None],
        shard: Shard = ALL,
        batch_sampler: Any = None,
    ) -> None:
        super().__init__(True, batch_sampler)
        self._sampler, self._before_drawing = sampler, before_drawing
        self._batch_size, self._drop_last = batch_size, drop_last
        self._key, self._shard = key, shard
        self._order: np.ndarray[Any, Any] | None = None
        self._position = self._stop = 0
        self._count = -1
        self._draws_again = False

    def pull(self) -> None:
        if self._count < 0:
            self.begin(0)
        task = self._pull()
        if self._draws_again and (task is None or len(task.positions) < self._batch_size):
            # On running out, torch's sampler draws a second permutation and uses none of it.
            self._draws_again = False
            generator = self._sampler.generator
            torch.randperm(self._count, generator=generator, device=generator.device)

    def draw_within(self, context: AbstractContextManager[Any]) -> None:
        if self._count < 0 and getattr(self._sampler, "generator", None) is None:
            with context:
                self.begin(0)

    def begin(self, start: int) -> Any:
        """Draw the order, go to `start`, and return the index before it."""
        sampler = self._sampler
        count, size = len(sampler), len(sampler.data_source)
        if type(sampler) is torch.utils.data.RandomSampler:
            self._before_drawing()
            generator = sampler.generator
            if generator is None:
                generator = torch.Generator().manual_seed(draw_seed(None))
            else:
                self._draws_again = count == size and self._shard is ALL
            order = torch.randperm(size, generator=generator, device=generator.device)
            self._order = order.numpy(force=True)
        self._count, self._position = count, start
        self._find_end()
        return self._before(start) if start else None

    def _find_end(self) -> None:
        start, size = self._position, self._batch_size
        self._stop = self._shard.end(start, self._count, size, self._drop_last) if size else start
        self._ended = start + self._shard.rank >= self._stop

    def _resize(self, batch_size: int) -> None:
        super()._resize(batch_size)
        self._find_end()

    def _put_back(self, tasks: deque[Task]) -> None:
        self._position = tasks[0].positions.start

    def _read(self) -> Task:
        start = self._position
        if self._shard.ranks > 1:
            return self._read_shard(start)
        stop = self._position = min(start + self._batch_size, self._stop)
        self._ended = stop == self._stop
        order = self._order
        indices = np.arange(start, stop, dtype=np.int64) if order is None else order[start:stop]
        return Task(indices, range(start, stop), self._key, True)

    def _read_shard(self, start: int) -> Task:
        rank, ranks = self._shard.rank, self._shard.ranks
        stop = self._position = min(start + self._batch_size * ranks, self._stop)
        self._ended = stop + rank >= self._stop
        indices = np.arange(start + rank, stop, ranks, dtype=np.int64)
        # Past the end, it pads with the epoch's first samples.
        indices[-1] %= self._count
        indices = indices if self._order is None else self._order[indices]
        step = GlobalBatch(start, stop, self._before(stop))
        return Task(indices, range(start + rank, stop, ranks), self._key, True, step)

    def _before(self, position: int) -> int:
        position = min(position, self._count) - 1
        return position if self._order is None else int(self._order[position])


def each_within(context: AbstractContextManager[Any], source: Iterator[Any]) -> Iterator[Any]:
    """Make each of the iterator's steps inside the context."""
    end = object()
    while True:
        with context:
            item = next(source, end)
        if item is end:
            return
        yield item


def last_of(indices: Any) -> Any:
    return next(iter(deque(indices, 1)), None)


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw one int64 as torch's loader and samplers do."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())
