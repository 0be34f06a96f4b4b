"""Loads some batches again, on one thread and apart from the watched loop, and times each stage."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from torch.utils import data

from stoker.doctor.measure import gpu
from stoker.doctor.measure.copies import as_torch, is_stream
from stoker.doctor.measure.sizes import bytes_in
from stoker.doctor.measure.stages import StageCost, StageLabel, StageTimer
from stoker.doctor.measurements import Breakdown, SlowSample, Stage
from stoker.doctor.source_lines import SourceLine, is_users_file, only_call_of
from stoker.kernels.intraop import OneThread
from stoker.loader import DataLoader
from stoker.plan.plain import takes_batches
from stoker.run.timing import Cost, Stopwatch

_MOST_BATCHES = 64
_MOST_TRACED = 256
_SLOWEST = 5
_PATH_LISTS = ("samples", "paths", "files", "filenames", "image_paths", "images", "imgs")


class _SampleFetcher:
    """Calls the Dataset as torch's fetcher does, but one sample at a time."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self.dataset, self._batched = loader.dataset, loader._auto_collation
        self._collate, self._sampler = loader.collate_fn, loader._index_sampler
        self._stream = iter(self.dataset) if is_stream(loader) else None
        self._in_bulk = self._batched and not self._stream and takes_batches(self.dataset)
        self._position = 0
        method = "__iter__" if self._stream else "__getitems__" if self._in_bulk else "__getitem__"
        self.root = StageLabel("dataset", f"{type(self.dataset).__name__}.{method}")

    def batches(self) -> Iterator[list[Any]]:
        """The keys to `fetch` for each batch."""
        for indices in self._sampler:
            keys = list(indices) if self._batched else [indices]
            if self._stream is not None:
                keys = list(range(self._position, self._position + len(keys)))
                self._position += len(keys)
            yield [keys] if self._in_bulk else keys

    @property
    def fetch(self) -> Callable[[Any], Any]:
        if self._stream is not None:
            return lambda _: next(self._stream)  # type: ignore[arg-type]
        return self.dataset.__getitems__ if self._in_bulk else self.dataset.__getitem__  # type: ignore[attr-defined, no-any-return]

    def collate(self, fetched: list[Any]) -> Any:
        return self._collate(fetched if self._batched and not self._in_bulk else fetched[0])

    def count(self, keys: list[Any]) -> int:
        return len(keys[0]) if self._in_bulk else len(keys)


def break_down(loader: Any, place: SourceLine | None, seconds: float) -> Breakdown | None:
    """Untraced batches give the total times, and traced samples give each stage's share."""
    fetcher = _SampleFetcher(as_torch(loader))
    fetching, collating, finishing, transfers = [], [], [], []
    finish = _batch_transform(loader)
    timings: list[tuple[float, Any]] = []
    counts, batch, fetch = [], None, fetcher.fetch
    with OneThread():
        spent = _trace(_SampleFetcher(as_torch(loader)), seconds / 2)
        deadline = perf_counter() + seconds
        with suppress(StopIteration):
            for keys in islice(fetcher.batches(), _MOST_BATCHES):
                fetched, stamps, stopwatch = [], [perf_counter()], Stopwatch()
                for key in keys:
                    fetched.append(fetch(key))
                    stamps.append(perf_counter())
                fetching.append(stopwatch.stop())
                stopwatch = Stopwatch()
                batch = fetcher.collate(fetched)
                collating.append(stopwatch.stop())
                if finish:
                    stopwatch = Stopwatch()
                    batch = finish(batch)
                    finishing.append(stopwatch.stop())
                transfers.append(gpu.transfer(batch))
                timings += zip(np.diff(stamps).tolist(), keys, strict=True)
                counts.append(fetcher.count(keys))
                if perf_counter() > deadline:
                    break
    if not counts:
        return None
    stages = _split_into_stages(_mean(fetching), spent or {fetcher.root: StageCost(1, 1)}, place)
    name = getattr(loader.collate_fn, "__name__", type(loader.collate_fn).__name__)
    stages.append(
        Stage(
            f"Collating ({name})", "collating", *_mean(collating), _definition_of(loader.collate_fn)
        )
    )
    if finish:
        stages.append(
            Stage("batch_transform", "transform", *_mean(finishing), _definition_of(finish))
        )
    if gpu.in_use():
        stages.append(Stage("Copy to the GPU", "transfer", 0.0, median(transfers), None))
    slowest = sorted(timings, key=lambda timing: -timing[0])[:_SLOWEST]
    return Breakdown(
        stages=stages,
        samples=sum(counts),
        batch_samples=sum(counts) / len(counts),
        median_sample_seconds=median(seconds for seconds, _ in timings),
        slowest=[
            SlowSample(f"{key!s:.40}", _file_of(fetcher.dataset, key), seconds)
            for seconds, key in slowest
        ],
        batch_bytes=bytes_in(batch),
    )


def _trace(fetcher: _SampleFetcher, seconds: float) -> dict[StageLabel, StageCost]:
    tracer, fetch = StageTimer(fetcher.root), fetcher.fetch
    keys = (key for batch in fetcher.batches() for key in batch)
    with suppress(StopIteration):
        # The first sample pays for imports and for opening files.
        fetch(next(keys))
        deadline = perf_counter() + seconds
        for number, key in enumerate(islice(keys, _MOST_TRACED)):
            tracer.run(partial(fetch, key))
            if number > 2 and perf_counter() > deadline:
                break
    return tracer.spent()


def _mean(costs: list[Cost]) -> Cost:
    return Cost(*np.mean(costs[1:] or costs, axis=0).tolist())


def _split_into_stages(
    total: Cost, spent: dict[StageLabel, StageCost], loader: SourceLine | None
) -> list[Stage]:
    busy = total.busy / (sum(each.busy for each in spent.values()) or 1)
    traced_blocked = sum(each.blocked for each in spent.values())
    reading = StageLabel("reading", "Reading")
    blocked: dict[StageLabel, float] = defaultdict(float)
    for label, each in spent.items():
        # Outside a transform, a thread that is neither running nor ready to is waiting for input.
        blocked[label if label.kind == "transform" else reading] += each.blocked
    if not traced_blocked:
        blocked[reading] = traced_blocked = 1.0
    stages = []
    for label in {**spent, reading: None}:
        each = spent.get(label, StageCost())
        place = each.place
        if label.kind == "transform" and loader and not (place and "def " in place.source):
            place = only_call_of(label.name, (place or loader).file) or place
        waited = total.blocked * blocked[label] / traced_blocked
        stages.append(Stage(label.name, label.kind, each.busy * busy, waited, place))
    order = ("reading", "decoding", "dataset", "transform")
    stages.sort(key=lambda stage: order.index(stage.kind))
    return [stage for stage in stages if stage.seconds > sum(total) / 1000]


def _batch_transform(loader: data.DataLoader[Any]) -> Callable[[Any], Any] | None:
    """A Stoker loader's `batch_transform`, unless it expects its batch on a device."""
    extras = loader._extras if isinstance(loader, DataLoader) else None
    return extras.batch_transform if extras and getattr(extras, "device", None) is None else None


def _definition_of(function: Any) -> SourceLine | None:
    code = getattr(function, "__code__", None)
    if code is None or not is_users_file(code.co_filename):
        return None
    return SourceLine.at(code.co_filename, code.co_firstlineno)


def _file_of(dataset: Any, index: Any) -> str | None:
    """A sample's file, where the Dataset lists them as `ImageFolder` does."""
    with suppress(LookupError, TypeError):
        while isinstance(dataset, data.Subset):
            dataset, index = dataset.dataset, dataset.indices[index]
        for name in _PATH_LISTS:
            entries = vars(dataset).get(name)
            if isinstance(entries, (list, tuple)) and len(entries) == len(dataset):
                entry = entries[index]
                entry = entry[0] if isinstance(entry, (list, tuple)) else entry
                if isinstance(entry, (str, os.PathLike)):
                    return os.fsdecode(entry)
    return None
