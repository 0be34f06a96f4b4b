"""Sources that have no tasks to hand out: a stream in the calling thread, and DataPipes."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any

from stoker.compiler.collation.default import Collator, why_not_stock
from stoker.memory.leases import Allocator
from stoker.order.progress import Progress
from stoker.order.snapshots import SamplerSnapshot, SamplerSources
from stoker.order.streams import Stream, StreamPlaces
from stoker.plan.plain import Workload
from stoker.run.options import Options


class InlineStream:
    """An `IterableDataset` in the calling thread, exactly as torch reads it."""

    def __init__(
        self, work: Workload, options: Options, progress: Progress, pinned: Allocator | None
    ) -> None:
        """With `pinned`, tensors are stacked straight into that memory."""
        is_stock = pinned and work.compile and work.batched and not why_not_stock(work.collate_fn)
        collator = Collator(pinned) if pinned and is_stock else None
        self.samples, self._size = 0, progress.layout["batch_size"]
        self._progress, size = progress, self._size if work.batched else None
        place = StreamPlaces(1, progress.resumed.get("streams")).readers[0] or progress.carried
        stream = self._stream = Stream(
            work.dataset, size, work.collate_fn, options.drop_last, place, in_worker=False
        )
        stream.fetcher.collate_fn = collator or stream.fetcher.collate_fn
        progress.streams = lambda: {"readers": [stream.place()], "turn": 0}

    def next(self) -> Any:
        batch = self._stream.fetch()
        self.samples += self._size
        return batch

    def peek(self) -> None:
        return None

    def close(self) -> None:
        # Letting go of the stream ends its generator, so the place is taken first.
        state = self._progress.streams()
        self._progress.streams = lambda: state
        del self._stream


class DataPipeSource:
    """One of torch's own iterators, which resumes by a replay."""

    samples = 0  # not known

    def __init__(self, begin: Callable[[], Iterator[Any]], progress: Progress) -> None:
        place = StreamPlaces(1, progress.resumed.get("streams")).readers[0]
        saved = place and place["saved"]
        snapshot = SamplerSnapshot(SamplerSources(None, shared=3), saved and saved["generators"])
        snapshot.note()
        saved = {"batches": 0, "own": {}, "generators": snapshot.state}
        place = self._place = {"batches": place["batches"] if place else 0, "ended": False}
        with snapshot.rewound() if place["batches"] else nullcontext():
            self._iterator = begin()
            for _ in islice(self._iterator, place["batches"]):
                pass
        progress.streams = lambda: {"readers": [{**place, "saved": saved}], "turn": 0}

    def next(self) -> Any:
        batch = next(self._iterator)
        self._place["batches"] += 1
        return batch

    def peek(self) -> None:
        return None

    def close(self) -> None:
        del self._iterator
