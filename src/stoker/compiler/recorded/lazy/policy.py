"""Decides, sample by sample, whether handles are worth their cost."""

from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic, perf_counter
from typing import Any

from stoker.compiler.collation.rows import BatchRows
from stoker.compiler.recorded import pacing
from stoker.compiler.recorded.lazy.deferrer import Deferrer
from stoker.compiler.recorded.pacing import DEFERRED, GAINED, SampleRace
from stoker.compiler.recorded.samples import Samples, call_as_it_is
from stoker.compiler.spot_check import SpotCheck
from stoker.ops.records import Records

# Handles end when they have gained nothing in this many samples.
_FRUITLESS = 24
# Generators are compared for the first samples, and then for one in so many.
_FIRST_SAMPLES, _EVERY = 24, 16
# With a full cache, the samples that have never gained go without handles, unless this share of
# those that are tried finds something, as when they share files.
_LUCKY_SHARE = 0.25


class LazyPolicy:
    def __init__(self, samples: Samples, records: Records, spot_check: SpotCheck) -> None:
        self._samples, self._report = samples, spot_check.recording
        self._deferrer = Deferrer(records, samples.client, spot_check)
        self._graph, self._gains = self._deferrer.graph, self._deferrer.gains
        self._race = SampleRace()
        self._deferred = self._fruitless = 0
        self._left_out = self._tried = self._lucky = 0  # of samples that found no room
        self.is_on = False

    def __del__(self) -> None:
        self._deferrer.close()

    @property
    def rewriting_seconds(self) -> float:
        return self._deferrer.rewriting_seconds

    def begin_epoch(self) -> None:
        self._deferrer.begin_epoch()
        self._race.is_over |= self._report.is_raced
        self.is_on = monotonic() >= self._report.defer_at

    def begin_batch(self) -> None:
        self._deferrer.begin_batch()

    def stop(self, seconds: float = inf) -> None:
        self.is_on = False
        self._report.set(defer_at=monotonic() + seconds)

    def load(self, index: Any, rows: BatchRows | None = None) -> Any:
        # The result of `__getitems__` is a list of samples, and not one.
        rows = None if self._samples.come_in_batches else rows
        return self._load(index, self._samples.load, is_batch=False, rows=rows)

    def load_batch(self, indices: Any) -> Any:
        """A batch's indices are as good as a draw."""
        getitems = self._samples.leaf.__getitems__
        return self._load(indices, lambda call, each: call(getitems, each), is_batch=True)

    def try_warm(self, index: Any) -> tuple[int, float]:
        """Load a pure sample twice: the bytes that the second load found, and its time."""
        self.load(index)
        began, rewriting = perf_counter(), self.rewriting_seconds
        self.load(index)
        rewriting = self.rewriting_seconds - rewriting
        return self._graph.found_bytes, perf_counter() - began - rewriting

    def _load(
        self, index: Any, load: Callable[..., Any], is_batch: bool, rows: BatchRows | None = None
    ) -> Any:
        samples, graph, began = self._samples, self._graph, perf_counter()
        if not self.is_on or self._race.wants_plain:
            sample = load(call_as_it_is, index)
            if self.is_on:
                self._count_plain(perf_counter() - began)
            return sample
        is_too_dear = bool(graph.kept_bytes) and not (is_batch or samples.is_affordable(index))
        lacks_room = samples.is_cache_full and not (is_batch or samples.mark(index, 0) & GAINED)
        if not self._gains.count and (is_too_dear or (lacks_room and not self._is_worth_a_try())):
            sample = load(call_as_it_is, index)
            samples.allowance.account(perf_counter() - began)
            return sample
        graph.room = graph.room or max(samples.room() / max(samples.count, 1), 1)
        graph.may_keep = not (samples.is_cache_full or is_too_dear)
        has_kept = samples.client and graph.may_keep and (graph.kept_bytes or self._report.steps)
        is_marked = has_kept and not is_batch and samples.mark(index, DEFERRED) & DEFERRED
        graph.is_repeat = bool(is_marked)
        gains, kept, keeping = self._gain_count, graph.kept_bytes, graph.keeping_seconds
        misses = samples.client and samples.client.misses
        sample = load(partial(self._deferrer.run, self._draw_test(is_batch), rows), index)
        seconds, overhead = perf_counter() - began, graph.keeping_seconds - keeping
        samples.allowance.account(seconds - overhead, overhead)
        samples.is_cache_full |= graph.was_refused
        has_gained = self._gain_count > gains
        if samples.client and has_gained and not is_batch:
            samples.mark(index, GAINED)
            self._lucky += lacks_room
        self._fruitless = 0 if has_gained or not graph.may_keep else self._fruitless + 1
        # A sample may also fill the cache through a Dataset's own cached read.
        has_missed = samples.client and samples.client.misses != misses
        if self._fruitless >= _FRUITLESS:
            self._fruitless = 0
            self.stop(pacing.BACK_OFF * _FRUITLESS * min(seconds, 1e-3))
        elif self._gains.has_downloads:
            # A race would download the samples that it times on the plain path.
            self._race.is_over = True
        elif graph.may_keep and has_gained and graph.kept_bytes == kept and not has_missed:
            self._race.saw_fast(seconds, graph.saved_seconds)
        return sample

    @property
    def _gain_count(self) -> int:
        """Values that were kept or found, and operations that were fused."""
        return self._graph.gains + self._gains.count

    def _is_worth_a_try(self) -> bool:
        self._left_out += 1
        is_tried = self._lucky >= self._tried * _LUCKY_SHARE or self._left_out % _EVERY == 0
        self._tried += is_tried
        return is_tried

    def _draw_test(self, is_batch: bool) -> Callable[[], bool] | None:
        """It tells whether the sample has drawn yet. Most samples go without, as it takes time."""
        self._deferred += 1
        if self._deferred > _FIRST_SAMPLES and self._deferred % _EVERY:
            return None
        generators = self._samples.generators
        states = generators.states()
        return lambda: is_batch or generators.states() != states

    def _count_plain(self, seconds: float) -> None:
        self._race.saw_plain(seconds)
        self._report.set(is_raced=self._race.is_over)
        if self._race.is_lost:
            self.stop()
            self._report.set(steps={})
