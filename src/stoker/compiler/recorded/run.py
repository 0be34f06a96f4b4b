"""Loads each sample in the cheapest way that is right: kept whole, by handles, or as it is."""

import operator
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from statistics import median
from time import monotonic, perf_counter
from typing import Any

from torch.utils.data import Subset

from stoker.cache.cache import CacheClient
from stoker.cache.codec import Encoded
from stoker.compiler.collation.choice import kind_of_collation
from stoker.compiler.recorded.lazy.deferrer import Deferrer
from stoker.compiler.recorded.pacing import DEFERRED, NOT_WHOLE, SEEN, Allowance, Marks, SampleRace
from stoker.compiler.recorded.whole.memo import Kept, SampleMemo, name_of_dataset
from stoker.compiler.recorded.whole.recorder import NotKept, Recorder
from stoker.compiler.spot_check import SpotCheck
from stoker.errors import Unsupported
from stoker.ops.records import Records
from stoker.order.generators import Generators
from stoker.patches import patch_on
from stoker.state.compare import difference

# Watching ends when this many more samples have failed than succeeded. Some may only set up.
_PATIENCE, _PASSING_PATIENCE = 1, 6
# Handles end when they have gained nothing in this many samples.
_FRUITLESS = 24
# Either is tried again once this many times the time that it wasted has passed.
_BACK_OFF = 100
# Generators are compared for the first samples, and then for one in so many.
_FIRST_SAMPLES, _EVERY = 24, 16
_MOST_GENERATORS = 32
# Samples that take more than this in all are kept as their ancestors, if those are far smaller.
_AMPLE_BYTES, _LARGE_SAMPLE = 256 << 20, 32 << 10
# Recording must be repaid within this many epochs, by hits that take about this long.
_PAYBACK_EPOCHS, _HIT_SECONDS = 4, 2e-5
_SIGNATURE = 2
# A sample that takes less than this is checked at a loader's first hit.
_QUICK_CHECK = 0.005


class RecordedRun:
    """Stands in for the Dataset. It is kept from epoch to epoch, and serves one thread at a time."""

    def __init__(
        self,
        dataset: Any,
        client: CacheClient | None,
        spot_check: SpotCheck,
        batched: bool,
        collate_fn: Any,
    ) -> None:
        self._dataset, self._client, self._spot_check = dataset, client, spot_check
        self._batched, self.report = batched, spot_check.recording
        self.collation = kind_of_collation(collate_fn, batched)
        self._records = Records()
        self._recorder = Recorder(self._records, self.collation)
        self._deferrer = Deferrer(self._records, client, spot_check, self.report)
        self._memo: SampleMemo | None = None
        self._whole_race, self._lazy_race = SampleRace(), SampleRace()
        self._recorded = self._deferred = self._fruitless = 0
        # The latest samples' overhead: as epochs to repay it, and in seconds.
        self._costs: deque[tuple[float, float]] = deque(maxlen=15)
        self._wasted = 0.0
        self._marks: Marks | None = None

    def begin_epoch(self, held: dict[str, Any]) -> None:
        """`held` are the Dataset's own generators."""
        self._generators = Generators(held if len(held) <= _MOST_GENERATORS else {})
        self._records.forget()
        self._deferrer.fusion.forget()
        self._subsets = []
        leaf = self._dataset
        while type(leaf) is Subset and not patch_on(leaf, Subset):
            self._subsets.append(leaf)
            leaf = leaf.dataset
        self._leaf, self._allowance = leaf, Allowance.of(type(leaf))
        self._forwards = self._batched and bool(getattr(leaf, "__getitems__", None))
        if self._client and (self._memo is None or self._memo.dataset is not leaf):
            self._memo, self._marks = SampleMemo(leaf, self._client, self.collation), None
        self._balance, self._successes, self._passing = _PATIENCE, 0, _PASSING_PATIENCE
        self._is_full = False
        self._lazy_race.is_over |= self.report.is_raced
        self._watches = self._memo is not None and monotonic() >= self.report.watch_at
        self._defers = monotonic() >= self.report.defer_at

    def is_current(self) -> bool:
        """Whether each `Subset` still holds the Dataset that it did."""
        inner = [*self._subsets[1:], self._leaf]
        return all(each.dataset is held for each, held in zip(self._subsets, inner, strict=False))

    @property
    def is_idle(self) -> bool:
        return not (self._watches or self._defers) or bool(self._spot_check.failure)

    def begin_batch(self) -> None:
        if not self.report.has_run:
            self.report.set(has_run=True)
        self._deferrer.graph.begin_batch()
        self._forget_checks()
        if self._marks:
            self._marks.look_again()

    def _forget_checks(self) -> None:
        """Code that is not watched may change what samples share."""
        self._recorder.is_unchecked = True
        if self._memo:
            self._memo.forget_checks()

    # Whole batches

    def kept_samples(self, indices: Sequence[Any]) -> list[Kept] | None:
        """None unless all of them are kept, and none is due to be checked."""
        if not (self._watches and self._memo) or self._whole_race.wants_plain:
            return None
        try:
            found = self._memo.find_all(map(self._inner, indices) if self._subsets else indices)
        except (LookupError, TypeError):
            return None
        return None if not found or self._is_check_due(found[0], 0) else found

    def count_batch(self, kept: list[Kept], seconds: float) -> None:
        """The samples have been used."""
        assert self._client
        self._client.count(len(kept), 0)
        self._note_whole(kept[0].entry.size + len(kept[0].entry.meta), len(kept))
        self._whole_race.saw_fast(seconds, kept[0].seconds * len(kept), len(kept))
        self._spot_check.is_due(seconds)

    @property
    def wants_plain_batch(self) -> bool:
        return self._watches and self._whole_race.wants_plain

    def count_plain_batch(self, size: int, seconds: float) -> None:
        self._whole_race.saw_plain(seconds, size)
        if self._whole_race.is_lost:
            self._stop("to look a sample up measured slower than to load it")
            self.report.set(defer_at=inf)
            self._defers = False

    def _stop(self, why: str) -> None:
        self.report.set(watch_at=inf, why_not_whole=why, whole_bytes=0)
        self._watches = False

    # One sample

    def _inner(self, index: Any) -> Any:
        for subset in self._subsets:
            index = subset.indices[index]
        return index

    def __getitem__(self, index: Any) -> Any:
        if self._subsets and not self._batched and isinstance(index, list):
            return self._dataset[index]
        index = self._inner(index)
        if self._watches and self._memo:
            if kept := self._memo.find(index):
                with suppress(Unsupported):
                    return self._checked(kept, index)
            with suppress(NotKept):
                return self._watched(self._memo, index)
        return self._by_handles(index, self._load)

    def load_batch(self, indices: Any) -> Any:
        """For `__getitems__`."""
        if not self._forwards:
            return [self[index] for index in indices]
        self._watches = False
        self.report.set(why_not_whole="its __getitems__ may mix the samples of a batch")
        inner = [self._inner(index) for index in indices] if self._subsets else indices
        return self._by_handles(inner, lambda call, each: call(self._leaf.__getitems__, each), True)

    def _load(self, call: Callable[..., Any], index: Any) -> Any:
        """`call` is a runtime's."""
        if self._forwards:
            return call(self._leaf.__getitems__, [index])[0]
        return call(operator.getitem, self._leaf, index)

    def _as_it_is(self, index: Any) -> Any:
        return self._load(_call, index)

    def _is_check_due(self, kept: Kept, seconds: float) -> bool:
        is_first = kept.seconds < _QUICK_CHECK and self._spot_check.is_new(_SIGNATURE)
        return is_first or self._spot_check.is_due(seconds, kept.seconds)

    def _checked(self, kept: Kept, index: Any) -> Any:
        assert self._client
        began = perf_counter()
        samples = [kept.build()]
        self._client.count(1, 0)
        self._note_whole(kept.entry.size + len(kept.entry.meta), 1)
        if self._is_check_due(kept, perf_counter() - began):

            def compare() -> str | None:
                samples.append(self._as_it_is(index))
                return difference(*samples, "sample")  # type: ignore[call-arg]

            if found := self._spot_check.check(_SIGNATURE, compare):
                self._spot_check.fail(found)
                self._watches = self._defers = False
        return samples[-1]

    def _note_whole(self, size: int, count: int) -> None:
        self._successes += count
        self._balance += count
        if not self.report.whole_bytes:
            self.report.set(whole_bytes=size, why_not_whole="", watch_at=0.0)

    def _mark(self, index: Any, mark: int) -> int:
        assert self._client
        if self._marks is None:
            self._marks = Marks(self._client, name_of_dataset(self._leaf), len_or_zero(self._leaf))
        return self._marks.swap(index, mark)

    def _is_affordable(self, index: Any) -> bool:
        """With a directory, the user has asked for this run to prepare the next."""
        if self._allowance.seconds > 0 or not self._client or self._client.disk:
            return True
        return bool(self._mark(index, SEEN) & SEEN)

    def _watched(self, memo: SampleMemo, index: Any) -> Any:
        """It raises `NotKept` for a sample that is yet to be loaded."""
        assert self._client
        if self._successes and self._balance < self._successes and self._mark(index, 0) & NOT_WHOLE:
            raise NotKept("")
        began, recorder = perf_counter(), self._recorder
        if self._is_full or not self._is_affordable(index):
            sample = self._as_it_is(index)
            self._client.count(0, 1)
            self._forget_checks()
            self._allowance.account(perf_counter() - began)
            return sample
        try:
            if memo.keeps_changing(index):
                raise NotKept("what it reads changes before each use")
            sample, encoded = recorder.run(self._leaf, index, self._load, self._generators)
        except NotKept as failure:
            self._fail(failure, index, perf_counter() - began - recorder.rewriting_seconds)
            if failure.outcome:
                return failure.outcome[0]
            raise
        finally:
            if recorder.may_have_written:
                self._forget_checks()
        if not self._successes and self._prefers_ancestors(index, encoded):
            return sample
        self._is_full = not memo.keep(index, encoded, recorder.reads, recorder.useful_seconds)
        self._client.count(0, 1)
        if not self._is_full:
            self._note_whole(encoded.size or 64, 1)
        seconds = perf_counter() - began - recorder.rewriting_seconds
        self._recorded += 1
        if self._recorded > 1:
            useful = recorder.useful_seconds
            self._allowance.account(useful, seconds - useful)
            self._costs.append(
                ((seconds - useful) / max(useful - _HIT_SECONDS, 1e-9), seconds - useful)
            )
        if self._recorded % self._costs.maxlen == 1 < self._recorded:  # type: ignore[operator]
            epochs, overhead = map(median, zip(*self._costs, strict=True))
            left = len_or_zero(self._dataset) - self._recorded
            if epochs > _PAYBACK_EPOCHS and overhead * left > self._allowance.seconds:
                self._stop("to record a sample takes far longer than to load it")
        return sample

    def _fail(self, failure: NotKept, index: Any, seconds: float) -> None:
        self._wasted += seconds
        if failure.is_passing and self._passing:
            self._passing -= 1
        else:
            self._balance -= 1
            if self._successes and not failure.is_passing:
                self._mark(index, NOT_WHOLE)
        if self._balance <= 0:
            wait = 0 if failure.is_passing else _BACK_OFF * self._wasted
            self._watches, self._wasted = False, 0.0
            self.report.set(watch_at=monotonic() + wait, whole_bytes=0)
        self.report.set(why_not_whole=failure.why)

    def _prefers_ancestors(self, index: Any, sample: Encoded) -> bool:
        """Whether to keep bytes from which the sample is quickly made, in place of its floats.

        The sample is pure, so it can be loaded again to see.
        """
        total, room = sample.size * len_or_zero(self._dataset), self._room()
        if sample.size < _LARGE_SAMPLE or total < min(_AMPLE_BYTES, room / 2) or not self._defers:
            return False
        graph, seconds = self._deferrer.graph, []
        for _ in range(2):
            began, rewriting = perf_counter(), self._deferrer.rewriting_seconds
            self._by_handles(index, self._load)
            seconds.append(perf_counter() - began - self._deferrer.rewriting_seconds + rewriting)
        size, cold, warm = graph.found_bytes, self._recorder.useful_seconds, seconds[1]
        is_quick = (
            warm < cold / 5 if total < room else (cold - warm) / (size or inf) > cold / sample.size
        )
        if not (0 < size <= sample.size / 2 and is_quick):
            self.report.set(steps={})
            return False
        self._watches = False
        why = "a smaller value is kept, from which each sample is quickly made"
        self.report.set(watch_at=monotonic() + 3600, why_not_whole=why, whole_bytes=0)
        return True

    def _room(self) -> float:
        client = self._client
        return client.store.budget() if client and client.store and not client.disk else inf

    def _by_handles(self, index: Any, load: Callable[..., Any], mixed: bool = False) -> Any:
        """With `mixed`, the index is a batch's, which is as good as a draw."""
        deferrer, graph, race = self._deferrer, self._deferrer.graph, self._lazy_race
        self._forget_checks()
        began = perf_counter()
        if not self._defers or race.wants_plain:
            sample = load(_call, index)
            if self._defers:
                race.saw_plain(perf_counter() - began)
                self.report.set(is_raced=race.is_over)
                if race.is_lost:
                    self._defers = False
                    self.report.set(defer_at=inf, steps={})
            return sample
        is_new = bool(graph.kept_bytes) and not mixed and not self._is_affordable(index)
        if is_new and not graph.fusions:
            sample = load(_call, index)
            self._allowance.account(perf_counter() - began)
            return sample
        graph.may_keep = not (self._is_full or is_new)
        self._deferred += 1
        has_drawn = None
        if self._deferred <= _FIRST_SAMPLES or self._deferred % _EVERY == 0:
            states = self._generators.states()
            has_drawn = lambda: mixed or self._generators.states() != states  # noqa: E731
        graph.find_room = lambda: self._room() / max(len_or_zero(self._dataset), 1)
        has_kept = self._client and graph.may_keep and (graph.kept_bytes or self.report.steps)
        graph.is_repeat = bool(has_kept and not mixed and self._mark(index, DEFERRED) & DEFERRED)
        gains, kept, keeping = graph.gains, graph.kept_bytes, graph.keeping_seconds
        sample = deferrer.run(lambda: load(deferrer.call, index), has_drawn)
        seconds, overhead = perf_counter() - began, graph.keeping_seconds - keeping
        self._allowance.account(seconds - overhead, overhead)
        self._is_full |= graph.was_refused
        if graph.gains > gains or not graph.may_keep:
            self._fruitless = 0
            if graph.kept_bytes == kept and graph.may_keep:
                race.saw_fast(seconds, graph.saved_seconds)
        else:
            self._fruitless += 1
            if self._fruitless >= _FRUITLESS:
                self._defers, self._fruitless = False, 0
                self.report.set(defer_at=monotonic() + _BACK_OFF * _FRUITLESS * min(seconds, 1e-3))
        return sample


def _call(function: Any, *args: Any) -> Any:
    return function(*args)


def len_or_zero(dataset: Any) -> int:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError, OverflowError):
        return 0
