"""Loads each sample in the cheapest way that is right: kept whole, by handles, or as it is."""

from contextlib import suppress
from typing import Any

from stoker.cache.cache import CacheClient
from stoker.compiler.collation.choice import kind_of_collation
from stoker.compiler.collation.rows import BatchRows
from stoker.compiler.recorded.lazy.policy import LazyPolicy
from stoker.compiler.recorded.samples import Samples
from stoker.compiler.recorded.whole.policy import WholePolicy
from stoker.compiler.recorded.whole.recorder import NotKept, Recorder
from stoker.compiler.spot_check import SpotCheck
from stoker.ops.records import Records


class RecordedRun:
    """Stands in for the Dataset. It lasts from epoch to epoch, and serves one thread at a time."""

    def __init__(
        self,
        dataset: Any,
        client: CacheClient | None,
        spot_check: SpotCheck,
        batched: bool,
        collate_fn: Any,
        torch_rng: bool,
    ) -> None:
        self._torch_rng = torch_rng
        self._samples, self._batched = Samples(dataset, client, batched), batched
        self._spot_check, self._records = spot_check, Records()
        self.collation = kind_of_collation(collate_fn, batched)
        self._lazy = LazyPolicy(self._samples, self._records, spot_check)
        self.whole: WholePolicy | None = None  # it needs a cache
        self.rows: BatchRows | None = None  # where the samples of this batch may be written

    def begin_epoch(self, held: dict[str, Any]) -> None:
        """`held` are the Dataset's own generators."""
        samples = self._samples
        samples.begin_epoch(held)
        self._records.forget()
        self._lazy.begin_epoch()
        if samples.client and not self.whole:
            recorder = Recorder(self._records, self.collation, self._torch_rng)
            self.whole = WholePolicy(
                samples, samples.client, recorder, self._lazy, self._spot_check
            )
        if self.whole:
            self.whole.begin_epoch()

    def is_current(self) -> bool:
        return self._samples.is_current()

    @property
    def is_idle(self) -> bool:
        is_on = self._lazy.is_on or bool(self.whole and self.whole.is_on)
        return not is_on or bool(self._spot_check.failure)

    @property
    def setup_seconds(self) -> float:
        """Spent so far on rewriting and on trials, which tell nothing of later samples' time."""
        return self._lazy.rewriting_seconds + (self.whole.setup_seconds if self.whole else 0)

    def begin_batch(self) -> None:
        if not (report := self._spot_check.recording).has_run:
            report.set(has_run=True)
        self._samples.begin_batch()
        self._lazy.begin_batch()
        if self.whole:
            self.whole.forget_checks()

    def __getitem__(self, index: Any) -> Any:
        try:
            return self._load(index)
        finally:
            # After an error too, as a kernel may yet write to this row.
            if self.rows:
                self.rows.row += 1

    def _load(self, index: Any) -> Any:
        samples, whole = self._samples, self.whole
        if samples.subsets and not self._batched and isinstance(index, list):
            return samples.dataset[index]
        index = samples.inner(index)
        if whole and whole.is_on:
            with suppress(NotKept):
                return whole.load(index)
        if whole:
            whole.forget_checks()
        return self._lazy.load(index, self.rows)

    def load_batch(self, indices: Any) -> Any:
        """For `__getitems__`."""
        samples = self._samples
        if not samples.come_in_batches:
            return [self[index] for index in indices]
        if self.whole and self.whole.is_on:
            self.whole.stop("its __getitems__ may mix the samples of a batch", seconds=0)
        return self._lazy.load_batch([*map(samples.inner, indices)] if samples.subsets else indices)
