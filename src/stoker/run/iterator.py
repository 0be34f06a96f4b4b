"""The iterator that the user holds, and the last steps of each batch: transfer and transform."""

import os
import warnings
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn, Protocol

from stoker.adapters.torch import may_be_profiling
from stoker.memory.finalizers import Finalizer
from stoker.order.progress import Progress
from stoker.order.schedule import Schedule
from stoker.ranges import stage
from stoker.run.device.delivery import DevicePrefetcher
from stoker.run.options import Options
from stoker.run.resources import LoaderResources
from stoker.run.stats import ProgressBar


class BatchSource(Protocol):
    def next(self) -> Any: ...

    def peek(self) -> tuple[Any] | None:
        """What `next` will give, if that is ready."""

    def close(self) -> None: ...


class Run:
    """One pass over a loader."""

    def __init__(
        self,
        resources: LoaderResources,
        schedule: Schedule,
        options: Options,
        open_source: Callable[[], tuple[BatchSource, Progress]],
        length: int | None,
        promised: int | None,
        dataset: Any,
    ) -> None:
        """`promised` is the length that `dataset` has reported, if it is a stream and has."""
        self._dataset, self._has_workers = dataset, bool(options.workers)
        self._began, self.resources = perf_counter(), weakref.ref(resources)
        self._stats, self._promised, self._process = resources.stats, promised, os.getpid()
        self._prefetcher, self._transform = (
            resources.delivery and DevicePrefetcher(resources.delivery),
            options.batch_transform,
        )
        self._source: BatchSource | None = None
        self.finalizer: Finalizer | None = None
        self._schedule, self._before = schedule, schedule.progress
        with stage("start"):
            self._source, self._progress = open_source()
        self._stats.epoch = self._progress.number
        self._bar = ProgressBar(resources.stats.epoch, length) if options.progress else None
        self._stats.wait_seconds = self._stats.seconds = perf_counter() - self._began
        resources.runs.add(self)

    def next(self) -> Any:
        if self._prefetcher:
            # Before the clock starts: the loop waits for the device here, and not for data.
            self._prefetcher.wait_for_room()
        source, stats, began = self._source, self._stats, perf_counter()
        if source is None:
            if self._progress.complete:
                raise StopIteration
            raise RuntimeError("This iterator was closed before its end. Call iter(loader) again.")
        progress = self._schedule.progress = self._progress
        progress.asked = True
        if progress.keeps_last_place:
            progress.last_place = progress.place()
        try:
            if self._prefetcher or self._transform is not None or may_be_profiling():
                batch = self._in_stages(source)
            else:
                batch = source.next()
        except StopIteration:
            progress.complete = True
            self.close()
            progress.on_complete()
            raise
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
            warnings.warn(self._too_long(), stacklevel=3)
        return batch

    def _too_long(self) -> str:
        """torch's words exactly, with its missing space, as programs match on them."""
        message = (
            f"Length of IterableDataset {self._dataset} was reported to be {self._promised}"
            f"(when accessing len(dataloader)), but {self._stats.batches} samples have been "
            "fetched. "
        )
        if self._has_workers:
            message += (
                "For multiprocessing data-loading, this could be caused by not properly "
                "configuring the IterableDataset replica at each worker. Please see "
                "https://pytorch.org/docs/stable/data.html#torch.utils.data.IterableDataset "
                "for examples."
            )
        return message

    def _in_stages(self, source: BatchSource) -> Any:
        last = self._progress.last
        with stage("next"):
            batch = source.next()
        try:
            if self._prefetcher:
                with stage("transfer"):
                    batch = self._prefetcher.deliver(batch, source.peek)
            if self._transform is not None:
                with stage("batch_transform"):
                    batch = self._transform(batch)
        except BaseException:
            self._progress.take_back(last)
            raise
        return batch

    def close(self) -> None:
        source, self._source, self._dataset = self._source, None, None
        # A forked child may collect its copy of an iterator.
        if source is None or os.getpid() != self._process:
            return
        try:
            self._schedule.let_go(self._progress, self._before)
            self._stats.seconds = perf_counter() - self._began
            # Or the set's own callback would run later, where a Ctrl-C is lost.
            if resources := self.resources():
                resources.runs.discard(self)
            if self._bar:
                self._bar.show(self._stats, last=True)
            if self._prefetcher:
                self._prefetcher.close()
        finally:
            source.close()
        if self.finalizer:
            self.finalizer.cancel()


class LoaderIterator:
    """When the last reference to it goes, its workers end."""

    def __init__(self, run: Run, length: Callable[[], int]) -> None:
        self._length = length
        self.follow(run)

    def follow(self, run: Run) -> None:
        self._run = run
        self.close = run.finalizer = Finalizer(self, run.close, at_exit=True)

    def __iter__(self) -> "LoaderIterator":
        return self

    def __next__(self) -> Any:
        run = self._run
        # So that an exception's traceback, which a notebook keeps, does not keep the workers.
        del self
        return run.next()

    def __len__(self) -> int:
        return self._length()

    def _shutdown_workers(self) -> None:
        """torch's private name, which scripts call."""
        self._run.close()
        if resources := self._run.resources():
            resources.keep(None)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled")
