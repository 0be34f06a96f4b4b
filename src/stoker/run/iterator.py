"""The iterator that the user holds, and the last steps of each batch: pinning and transforming."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NoReturn, Protocol

from torch.utils.data import _DatasetKind
from torch.utils.data._utils.pin_memory import pin_memory

from stoker.order.schedule import Epoch
from stoker.plan.plain import Work
from stoker.run.engine import Engine
from stoker.run.options import Options
from stoker.run.stats import Bar


class Source(Protocol):
    def next(self) -> Any: ...

    def close(self) -> None: ...


class TorchSource:
    """One of torch's own iterators."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.next = iterator.__next__

    def close(self) -> None:
        del self.next


class StreamHere:
    """An `IterableDataset` in the calling thread, exactly as torch reads it."""

    def __init__(self, engine: Engine, work: Work, options: Options, epoch: Epoch) -> None:
        self._stats, self._cursor = engine.stats, epoch.cursor
        self._fetcher = _DatasetKind.create_fetcher(
            _DatasetKind.Iterable, work.dataset, work.batched, work.collate_fn, options.drop_last
        )

    def next(self) -> Any:
        self._cursor.pull()
        task = self._cursor.take()
        assert task is not None
        batch = self._fetcher.fetch(task.indices if self._fetcher.auto_collation else None)
        self._stats.samples += len(task.positions)
        return batch

    def close(self) -> None:
        del self._fetcher


class Run:
    """One pass over a loader."""

    def __init__(
        self,
        engine: Engine,
        options: Options,
        open_source: Callable[[], Source],
        length: int | None,
        promised: int | None,
    ) -> None:
        """`promised` is the length that an `IterableDataset` has reported, if it has."""
        self._began = perf_counter()
        self._stats, self._promised, self._process = engine.stats, promised, os.getpid()
        self._pin, self._transform = options.pin, options.batch_transform
        self._source: Source | None = None
        self._source = open_source()
        self._complete = False
        self._bar = Bar(engine.stats.epoch, length) if options.progress else None
        self._stats.wait_seconds = self._stats.seconds = perf_counter() - self._began
        engine.runs.add(self)

    def next(self) -> Any:
        source, stats, began = self._source, self._stats, perf_counter()
        if source is None:
            if self._complete:
                raise StopIteration
            raise RuntimeError("This iterator was closed before its end. Call iter(loader) again.")
        try:
            batch = source.next()
        except StopIteration:
            self._complete = True
            self.close()
            raise
        if self._pin:
            batch = pin_memory(batch)
        if self._transform is not None:
            batch = self._transform(batch)
        now = perf_counter()
        waited = now - began
        stats.seconds = now - self._began
        stats.wait_seconds += waited
        stats.batches += 1
        if stats.batches == 1:
            stats.first_wait_seconds = stats.wait_seconds
        if waited > stats.longest_wait_seconds:
            stats.longest_wait_seconds = waited
        if self._bar:
            self._bar.show(stats)
        if self._promised is not None and stats.batches > self._promised:
            warnings.warn(
                f"Length of IterableDataset was reported to be {self._promised}, but "
                f"{stats.batches} batches have been fetched. Each worker reads all of a stream "
                "that does not split itself by get_worker_info().",
                stacklevel=3,
            )
        return batch

    def close(self) -> None:
        source, self._source = self._source, None
        # A forked child may collect its copy of an iterator.
        if source is not None and os.getpid() == self._process:
            self._stats.seconds = perf_counter() - self._began
            if self._bar:
                self._bar.show(self._stats, last=True)
            source.close()


class LoaderIterator:
    """When the last reference to it goes, its workers end."""

    def __init__(self, run: Run, sampler: Any) -> None:
        self._sampler = sampler
        self.follow(run)

    def follow(self, run: Run) -> None:
        self._run = run
        self.close = weakref.finalize(self, run.close)

    def __iter__(self) -> "LoaderIterator":
        return self

    def __next__(self) -> Any:
        run = self._run
        # So that an exception's traceback, which a notebook keeps, does not keep the workers.
        del self
        return run.next()

    def __len__(self) -> int:
        return len(self._sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled")
