"""The iterator that the user holds, and the last steps of each batch: transfer and transform."""

import os
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn, Protocol

from stoker.adapters.torch import may_be_profiling
from stoker.memory.finalizers import Finalizer
from stoker.notices import warn
from stoker.order.progress import Progress
from stoker.order.schedule import Schedule
from stoker.ranges import stage
from stoker.run.device.prefetcher import DevicePrefetcher
from stoker.run.executors.protocol import Peek
from stoker.run.options import Options
from stoker.run.resources import LoaderResources
from stoker.run.stats import ProgressBar


class BatchSource(Protocol):
    samples: int  # in the batches so far, with those that were skipped

    def next(self) -> Any: ...

    def peek(self) -> Peek | None:
        """A way to wait for what `next` will likely give, if workers are making it."""

    def close(self) -> None: ...


class EpochRun:
    """One pass over a loader. It is apart from the iterator, whose finalizer closes it."""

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
        self.began, self.resources = perf_counter(), weakref.ref(resources)
        self.stats, self.promised, self._process = resources.stats, promised, os.getpid()
        self.prefetcher = resources.delivery and DevicePrefetcher(resources.delivery)
        self._transform = options.batch_transform
        self.has_last_steps = bool(self.prefetcher) or self._transform is not None
        self.source: BatchSource | None = None
        self.finalizer: Finalizer | None = None
        self.schedule, self._before = schedule, schedule.progress
        with stage("start"):
            self.source, self.progress = open_source()
        self.stats.epoch = self.progress.number
        self.bar = ProgressBar(self.stats.epoch, length) if options.progress else None
        self.stats.wait_seconds = self.stats.seconds = perf_counter() - self.began
        resources.runs.add(self)

    def next_in_stages(self, source: BatchSource) -> Any:
        """The next batch, on its device and transformed, with each stage named for a profiler."""
        last = self.progress.last
        with stage("next"):
            if self.prefetcher:
                self.prefetcher.stop_looking()
            batch = source.next()
        try:
            if self.prefetcher:
                with stage("transfer"):
                    batch = self.prefetcher.deliver(batch, source.peek)
            if self._transform is not None:
                with stage("batch_transform"):
                    batch = self._transform(batch)
        except BaseException:
            self.progress.take_back(last)
            raise
        return batch

    def length_warning(self) -> str:
        """torch's words exactly, with its missing space, as programs match on them."""
        message = (
            f"Length of IterableDataset {self._dataset} was reported to be {self.promised}"
            f"(when accessing len(dataloader)), but {self.stats.batches} samples have been "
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

    def close(self) -> None:
        source, self.source, self._dataset = self.source, None, None
        # A forked child may collect its copy of an iterator.
        if source is None or os.getpid() != self._process:
            return
        try:
            self.schedule.let_go(self.progress, self._before)
            self.stats.seconds = perf_counter() - self.began
            self.stats.samples = source.samples - self.stats.skipped
            # Otherwise the set's own callback would run later, and swallow a Ctrl-C.
            if resources := self.resources():
                resources.runs.discard(self)
            if self.bar:
                self.bar.show(self.stats, last=True)
        finally:
            if self.prefetcher:
                self.prefetcher.close()
            source.close()
        if self.finalizer:
            self.finalizer.cancel()


class LoaderIterator:
    """When the last reference to it goes, its workers end."""

    def __init__(self, run: EpochRun, length: Callable[[], int]) -> None:
        self._length = length
        self.follow(run)

    def follow(self, run: EpochRun) -> None:
        self._run = run
        self.close = run.finalizer = Finalizer(self, run.close, at_exit=True)

    def __iter__(self) -> "LoaderIterator":
        return self

    def __next__(self) -> Any:
        run = self._run
        # So that an exception's traceback, which a notebook keeps, does not keep the workers.
        del self
        if run.prefetcher:
            # Before the clock starts: the loop waits for the device here, and not for data.
            run.prefetcher.wait_for_room()
        source, stats, progress, began = run.source, run.stats, run.progress, perf_counter()
        if source is None:
            if progress.complete:
                raise StopIteration
            raise RuntimeError("This iterator was closed before its end. Call iter(loader) again.")
        run.schedule.progress, progress.asked = progress, True
        if progress.keeps_last_place:
            progress.last_place = progress.place()
        try:
            if run.has_last_steps or may_be_profiling():
                batch = run.next_in_stages(source)
            else:
                batch = source.next()
        except StopIteration:
            progress.complete = True
            run.close()
            progress.on_complete()
            raise
        now = perf_counter()
        waited = now - began
        stats.seconds = now - run.began
        stats.wait_seconds += waited
        stats.batches += 1
        stats.samples = source.samples - stats.skipped
        if stats.batches == 1:
            stats.first_wait_seconds = stats.wait_seconds
        if waited > stats.longest_wait_seconds:
            stats.longest_wait_seconds = waited
        if run.bar:
            run.bar.show(stats)
        if run.promised is not None and stats.batches > run.promised:
            warn(run.length_warning(), UserWarning)
        return batch

    def __len__(self) -> int:
        return self._length()

    def _shutdown_workers(self) -> None:
        """torch's private name, which scripts call."""
        self._run.close()
        if resources := self._run.resources():
            resources.keep(None)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError(
            "A DataLoader's iterator cannot be pickled. For its place, save loader.state_dict()."
        )
