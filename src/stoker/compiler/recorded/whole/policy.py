"""Decides, sample by sample, whether to look one up, to record it, or to leave it to handles."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from time import monotonic, perf_counter
from typing import Any

from stoker.cache.cache import CacheClient
from stoker.cache.codec import Encoded
from stoker.compiler.recorded import pacing
from stoker.compiler.recorded.lazy.policy import LazyPolicy
from stoker.compiler.recorded.pacing import NOT_WHOLE, SampleRace
from stoker.compiler.recorded.samples import Samples, call_as_it_is
from stoker.compiler.recorded.whole.memo import Kept, SampleMemo
from stoker.compiler.recorded.whole.recorder import NotKept, Recorder
from stoker.compiler.spot_check import SpotCheck
from stoker.errors import Unsupported
from stoker.state.compare import difference

# Watching ends when this many more samples have failed than succeeded. Some may only set up.
_PATIENCE, _PASSING_PATIENCE = 1, 6
# Samples that take more than this in all are kept as their ancestors, if those are far smaller.
_AMPLE_BYTES, _LARGE_SAMPLE = 256 << 20, 32 << 10
# Recording must be repaid within this many epochs, by hits that take about this long.
_PAYBACK_EPOCHS, _HIT_SECONDS = 4, 2e-5
_COSTS = 15
_SIGNATURE = 2
# A sample that takes less than this is checked at a loader's first hit.
_QUICK_CHECK = 0.005


class WholePolicy:
    def __init__(
        self,
        samples: Samples,
        client: CacheClient,
        recorder: Recorder,
        lazy: LazyPolicy,
        spot_check: SpotCheck,
    ) -> None:
        self._samples, self._client = samples, client
        self._recorder, self._lazy = recorder, lazy
        self._spot_check, self._report = spot_check, spot_check.recording
        self._memo = SampleMemo(samples.leaf, client, recorder.purpose)
        self._race = SampleRace()
        self._recorded, self._wasted, self.setup_seconds = 0, 0.0, 0.0
        # The latest samples' overhead: as epochs to repay it, and in seconds.
        self._costs: deque[tuple[float, float]] = deque(maxlen=_COSTS)
        self.is_on = False

    def begin_epoch(self) -> None:
        if self._memo.dataset is not self._samples.leaf:
            self._memo = SampleMemo(self._samples.leaf, self._client, self._recorder.purpose)
        self._balance, self._successes, self._passing = _PATIENCE, 0, _PASSING_PATIENCE
        self.is_on = monotonic() >= self._report.watch_at

    def forget_checks(self) -> None:
        """Code that is not watched may change what samples share."""
        self._recorder.is_unchecked = True
        self._memo.forget_checks()

    def stop(self, why: str, seconds: float = inf) -> None:
        self._report.set(watch_at=monotonic() + seconds, why_not_whole=why, whole_bytes=0)
        self.is_on = False

    # Whole batches

    def kept_samples(self, indices: Sequence[Any]) -> list[Kept] | None:
        """None unless all of them are kept, and none is due to be checked."""
        if not self.is_on or self._race.wants_plain:
            return None
        samples = self._samples
        try:
            found = self._memo.find_all(map(samples.inner, indices) if samples.subsets else indices)
        except (LookupError, TypeError):
            return None
        return None if not found or self._is_check_due(found[0], 0) else found

    def count_batch(self, kept: list[Kept], seconds: float) -> None:
        """The samples have been used."""
        self._client.count(len(kept), 0)
        self._count_whole(kept[0].entry.size + len(kept[0].entry.meta), len(kept))
        self._race.saw_fast(seconds, kept[0].seconds * len(kept), len(kept))
        self._spot_check.is_due(seconds)

    @property
    def wants_plain_batch(self) -> bool:
        return self.is_on and self._race.wants_plain

    def count_plain_batch(self, size: int, seconds: float) -> None:
        self._race.saw_plain(seconds, size)
        if self._race.is_lost:
            self.stop("to look a sample up measured slower than to load it")
            self._lazy.stop()

    # One sample

    def load(self, index: Any) -> Any:
        """It raises `NotKept` for a sample that is yet to be loaded."""
        if kept := self._memo.find(index):
            with suppress(Unsupported):
                return self._checked(kept, index)
        samples, began = self._samples, perf_counter()
        has_failures = self._balance < self._successes
        if has_failures and samples.mark(index, 0) & NOT_WHOLE:
            raise NotKept("")
        if not samples.is_cache_full and samples.is_affordable(index):
            return self._record(index)
        self.forget_checks()
        sample = samples.load(call_as_it_is, index)
        self._client.count(0, 1)
        samples.allowance.account(perf_counter() - began)
        return sample

    def _is_check_due(self, kept: Kept, seconds: float) -> bool:
        is_first = kept.seconds < _QUICK_CHECK and self._spot_check.is_new(_SIGNATURE)
        return is_first or self._spot_check.is_due(seconds, kept.seconds)

    def _checked(self, kept: Kept, index: Any) -> Any:
        began = perf_counter()
        outcomes = [kept.build()]
        self._client.count(1, 0)
        self._count_whole(kept.entry.size + len(kept.entry.meta), 1)
        if self._is_check_due(kept, perf_counter() - began):

            def compare() -> str | None:
                outcomes.append(self._samples.load(call_as_it_is, index))
                return difference(outcomes[0], outcomes[1], "sample")

            if found := self._spot_check.check(_SIGNATURE, compare):
                self._spot_check.fail(found)
                self.is_on = self._lazy.is_on = False
        return outcomes[-1]

    def _count_whole(self, size: int, count: int) -> None:
        self._successes += count
        self._balance += count
        if not self._report.whole_bytes:
            self._report.set(whole_bytes=size, why_not_whole="", watch_at=0.0)

    def _record(self, index: Any) -> Any:
        samples, recorder, began = self._samples, self._recorder, perf_counter()
        try:
            if self._memo.keeps_changing(index):
                raise NotKept("what it reads changes before each use")
            sample, encoded = recorder.run(samples.leaf, index, samples.load, samples.generators)
        except NotKept as failure:
            self._count_failure(failure, index, perf_counter() - began - recorder.rewriting_seconds)
            if failure.outcome:
                return failure.outcome[0]
            raise
        finally:
            self.setup_seconds += recorder.rewriting_seconds
            if recorder.may_have_written:
                self.forget_checks()
        # It takes two more loads to decide, so workers and later epochs go by the first decision.
        if not self._report.whole_bytes and self._prefers_ancestors(index, encoded):
            self.stop("a smaller value is kept, from which each sample is quickly made", 3600)
            return sample
        self._client.count(0, 1)
        if self._memo.keep(index, encoded, recorder.reads, recorder.useful_seconds):
            self._count_whole(encoded.size or 64, 1)
        else:
            samples.is_cache_full = True
        seconds = perf_counter() - began - recorder.rewriting_seconds
        self._count_cost(recorder.useful_seconds, seconds - recorder.useful_seconds)
        return sample

    def _count_cost(self, useful: float, overhead: float) -> None:
        self._recorded += 1
        self.setup_seconds += overhead * (self._recorded <= _COSTS + 1)
        # The first sample takes the shared steps for all.
        if self._recorded == 1:
            return
        allowance = self._samples.allowance
        allowance.account(useful, overhead)
        self._costs.append((overhead / max(useful - _HIT_SECONDS, 1e-9), overhead))
        if self._recorded % _COSTS == 1:
            # The lower quartile, as a busy host holds up many samples, and this is for good.
            epochs, usual = (sorted(each)[_COSTS // 4] for each in zip(*self._costs, strict=True))
            left = self._samples.count - self._recorded
            if epochs > _PAYBACK_EPOCHS and usual * left > allowance.seconds:
                self.stop("to record a sample takes far longer than to load it")

    def _count_failure(self, failure: NotKept, index: Any, seconds: float) -> None:
        self._wasted += seconds
        self.setup_seconds += 0 if failure.outcome else seconds
        if failure.is_passing and self._passing:
            self._passing -= 1
        else:
            self._balance -= 1
            if self._successes and not failure.is_passing:
                self._samples.mark(index, NOT_WHOLE)
        self._report.set(why_not_whole=failure.why)
        if self._balance <= 0:
            self.stop(failure.why, 0 if failure.is_passing else pacing.BACK_OFF * self._wasted)
            self._wasted = 0.0

    def _prefers_ancestors(self, index: Any, sample: Encoded) -> bool:
        """Whether to keep bytes from which the sample is quickly made, in place of its floats."""
        total, room = sample.size * self._samples.count, self._samples.room()
        is_crowding = sample.size >= _LARGE_SAMPLE and total >= min(_AMPLE_BYTES, room / 2)
        if not (is_crowding and self._lazy.is_on):
            return False
        self.forget_checks()
        cold, (size, warm) = self._recorder.useful_seconds, self._lazy.try_warm(index)
        if total < room:
            is_quick = warm < cold / 5
        else:
            # Not all fit, so what counts is the time that each byte saves.
            is_quick = (cold - warm) / (size or inf) > cold / sample.size
        if 0 < size <= sample.size / 2 and is_quick:
            return True
        self._report.set(steps={})
        return False
