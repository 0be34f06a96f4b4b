"""Cuts any sampler's output into one rank's tasks, from any position on."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

from stoker.order.ranks import Shard
from stoker.order.tasks import GlobalBatch, Task, last_of


class Entrance(NamedTuple):
    """Where in the epoch a sampler's iterator begins."""

    position: int = 0
    steps: int = 0  # the batches before that
    head: Sequence[Any] = ()  # the epoch's first batches, if it does not begin with them
    is_checked: bool = True  # the index before the checkpoint's place is known, and must match


def as_batches(source: Iterator[Any], batched: bool) -> Iterator[Any]:
    for indices in source:
        if not batched:
            yield [indices]
        elif type(indices) is list or not hasattr(indices, "__len__"):
            # A copy, as some samplers refill one list.
            yield list(indices)
        else:
            yield indices


def as_tasks(batches: Iterable[Any], key: int) -> Iterator[Task]:
    stop = 0
    for indices in batches:
        start, stop = stop, stop + len(indices)
        yield Task(indices, range(start, stop), key)


class ShardedTasks:
    """`samples` and `batches` skip to position `start` at once, and return the tasks from there."""

    def __init__(
        self, key: int, shard: Shard, start: int, drop_last: bool, entrance: Entrance
    ) -> None:
        self.passed: Any = None  # the last index before `start`
        self.batches_passed = entrance.steps  # by `batches`, over all ranks
        self._entrance = entrance
        self._key, self._shard, self._start, self._drop_last = key, shard, start, drop_last

    def samples(self, batches: Iterator[Any], batch_size: int) -> Iterator[Task]:
        indices: Iterator[Any] = chain.from_iterable(batches)
        head = list(islice(indices, self._shard.ranks))
        indices = chain(head, indices)
        self.passed = last_of(islice(indices, self._start - self._entrance.position))
        head = list(islice(chain.from_iterable(self._entrance.head), self._shard.ranks)) or head
        return self._by_sample(indices, head, batch_size)

    def batches(self, batches: Iterator[Any]) -> Iterator[Task]:
        """For a batch sampler of the user's own, whose batches stay whole."""
        head = list(islice(batches, self._shard.ranks))
        batches, position = chain(head, batches), self._entrance.position
        while position < self._start and (indices := next(batches, None)) is not None:
            position += len(indices)
            self.passed, self.batches_passed = last_of(indices), self.batches_passed + 1
        return self._by_batch(batches, list(self._entrance.head) or head)

    def _by_sample(self, indices: Iterator[Any], head: list[Any], size: int) -> Iterator[Task]:
        shard, start = self._shard, self._start
        while block := list(islice(indices, size * shard.ranks)):
            stop = shard.end(start, start + len(block), size, self._drop_last)
            step = GlobalBatch(start, stop, block[-1])
            block += islice(cycle(head), max(stop - start - len(block), 0))
            if positions := range(start + shard.rank, stop, shard.ranks):
                yield Task(block[shard.rank :: shard.ranks], positions, self._key, step=step)
            start = stop

    def _by_batch(self, batches: Iterator[Any], head: list[Any]) -> Iterator[Task]:
        shard, start = self._shard, self._start
        while block := list(islice(batches, shard.ranks)):
            missing, last = shard.ranks - len(block), last_of(block[-1])
            if missing and self._drop_last:
                return
            if not shard.exact:
                block += islice(cycle(head), missing)
            step = GlobalBatch(start, start + sum(map(len, block)), last)
            if shard.rank < len(block):
                first, own = start + sum(map(len, block[: shard.rank])), block[shard.rank]
                yield Task(own, range(first, first + len(own)), self._key, step=step)
            start = step.stop
