"""Chooses the fewest workers that hide the wait, from the measured load and step."""

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

from stoker.run.auto.worker_kind import WorkerKind
from stoker.run.executors.protocol import Estimates
from stoker.run.timing import Clock, Cost

# Each side's cost of handing one batch between a worker and the calling thread.
_HANDOVER = 150e-6
# Workers beyond the exact need, as costs vary from batch to batch.
_HEADROOM = 1.25
# Fewer workers win unless more are faster by this much.
_TOLERANCE = 1.03
_SMOOTHING_SECONDS = 0.4
# The real pace is judged once it has been timed for this long.
_PACE_SECONDS = 0.3
# A shorter search of the Dataset is not worth naming in explain().
_TELLING_SCAN_SECONDS = 0.05
# Workers are dismissed if they are slower than the calling thread by this share.
_NOTICEABLE = 0.05
# How many times the cost of a useless start must be forgone before the next. It doubles each time.
_PATIENCE, _MAX_DOUBLINGS = 5, 6


@dataclass(frozen=True)
class Conditions:
    """What a choice depends on, beyond the tuner's own measurements."""

    cores: int
    most: int  # workers that the machine has room for
    current: int  # workers that are running
    batches_left: int
    batch_size: int
    start_seconds: float  # for one more worker
    first_start_seconds: float  # on top of that, for going from none to some
    reads_ahead: bool
    least: int = 0  # workers that are needed whatever their speed


class Interval(NamedTuple):
    """How long some batches really took, with their steps."""

    seconds: float = 0.0
    batches: int = 0
    step_seconds: float = 0.0  # the steps' part, without their wait for a core
    handover_seconds: float = 0.0  # the calling thread's time on a core, outside the steps


class _Average:
    """A mean that forgets by the second of measured work, not by the observation."""

    def __init__(self) -> None:
        self.value = self._weight = 0.0

    def add(self, value: float, seconds: float) -> None:
        self._weight = self._weight * math.exp(-seconds / _SMOOTHING_SECONDS) + 1
        self.value += (value - self.value) / min(self._weight, 32)


class Tuner:
    """One for each loader, so that later epochs start at the right count."""

    def __init__(self, clock: Clock | None = None) -> None:
        """`clock` times all that the calling thread does for it."""
        self.clock, self.estimates = clock or Clock(), Estimates()
        self.kind = WorkerKind()
        self.has_measured = False
        self.trusted = False  # a batch in the calling thread changed no state
        self.keeps_workers = False
        self.batch_size = 1
        self.scan_seconds = 0.0  # to search the Dataset for what a worker must not copy
        self.scan_entries = 0  # how many entries its long containers had then
        self.usual_batches: int | None = None  # how many the last epoch took, if it was cut short
        self._busy, self._blocked = _Average(), _Average()  # for one sample
        self._step, self._step_busy = _Average(), _Average()
        self._interval, self._interval_workers = Interval(), 0
        self._congestion = 1.0  # the calling thread's real time over its cost: more on a busy host
        self._lost = 0.0  # the seconds by which workers were just slower than the calling thread
        self._debt = 0.0  # the saving to forgo before workers are tried again
        self._failures = self._batches_seen = 0
        self._inline_load = 0.0
        self._was_low = self._provisional = False
        self.was_completed = False  # the last epoch was run to its end
        self.had_workers = False  # at the end of the last epoch

    @property
    def sample_seconds(self) -> float:
        return self._busy.value + self._blocked.value

    def saw_load(self, cost: Cost, samples: int, workers: int, provisional: bool = False) -> None:
        """The next measurement replaces a `provisional` one."""
        self.has_measured = True
        self._batches_seen += 1
        self.batch_size = max(samples, self.batch_size - 1)
        seconds = (cost.busy + cost.blocked) / max(workers, 1)
        # Two batches far below the mean, as when a cache has filled, make the old ones worthless.
        is_low = 3 * (cost.busy + cost.blocked) < self.sample_seconds * samples
        if (is_low and self._was_low) or self._provisional:
            self._busy, self._blocked = _Average(), _Average()
        self._was_low, self._provisional = is_low, provisional
        self._busy.add(cost.busy / max(samples, 1), seconds)
        self._blocked.add(cost.blocked / max(samples, 1), seconds)
        if not workers:
            self._inline_load = self.sample_seconds

    def forget_if_outdated(self) -> bool:
        """Whether samples have become far quicker since the calling thread last timed them.

        It must then time them again: for such samples, most of a new worker's time is setting up.
        """
        is_outdated = 3 * self.sample_seconds < self._inline_load
        if is_outdated:
            self._provisional, self.had_workers, self._inline_load = True, False, 0.0
        return is_outdated

    def saw_step(self, seconds: float, busy: float) -> None:
        """Like a load's cost, `seconds` leaves out the wait for a core."""
        self._step.add(seconds, seconds)
        self._step_busy.add(busy, seconds)

    def saw_scan(self, seconds: float, entries: int) -> None:
        self.scan_seconds, self.scan_entries = seconds, entries

    def scale_scan(self, entries: int) -> None:
        """A costly search keeps workers off, so no later search would show that it got shorter."""
        if entries < self.scan_entries:
            self.scan_seconds *= entries / self.scan_entries
            self.scan_entries = entries

    def saw_pace(self, interval: Interval, workers: int, batch_size: int) -> None:
        """Take in how long batches have really taken, which shows what the model misses."""
        if workers == self._interval_workers:
            interval = Interval(*map(operator.add, self._interval, interval))
        self._interval, self._interval_workers = interval, workers
        if interval.seconds < _PACE_SECONDS or interval.batches < 4 * max(workers, 1):
            return
        self._interval = Interval()
        # Workers that get in each other's way make each sample look more expensive than it is here.
        crowding = min(max(self.sample_seconds / (self._inline_load or math.inf), 1), 4)
        load = interval.batches * batch_size * self.sample_seconds
        inline = interval.step_seconds + load / crowding
        if not workers:
            self._congestion = max(interval.seconds / (inline or math.inf), 1)
            return
        # Workers get no less of the cores than the calling thread would. What they lose beyond the
        # work that they add is the doing of other programs.
        added = interval.handover_seconds + load - load / crowding
        lost = min(interval.seconds / self._congestion - inline, added)
        if lost < 0:
            self._failures = 0
        elif lost > inline * _NOTICEABLE and self._busy.value > self._blocked.value:
            self._lost = lost

    def saw_epoch(self, pace: float, batch_size: int, cores: int) -> None:
        """Of a plan that either kind of worker could run. `pace` is the seconds a batch."""
        self.kind.saw_epoch(pace, self._step_busy.value, self._busy.value * batch_size, cores)

    def choose(self, conditions: Conditions) -> int:
        """After workers have proved useless, others start only once they would have saved more."""
        best, batches, lost = self._best(conditions), self._batches_seen, self._lost
        self._batches_seen, self._lost = 0, 0.0
        if conditions.current > conditions.least:
            if lost or not best:
                wasted = lost + conditions.first_start_seconds + conditions.start_seconds
                self._debt = wasted * _PATIENCE * 2 ** min(self._failures, _MAX_DOUBLINGS)
                self._failures += 1
                return 0
        elif self._debt > 0:
            self._debt -= batches * (self._period(0, conditions) - self._period(best, conditions))
            return 0 if self._debt > 0 else best
        return best

    def _best(self, conditions: Conditions) -> int:
        busy, blocked = max(self._busy.value, 1e-9), self._blocked.value
        # Beyond this many, workers would only queue for a core.
        useful = round(conditions.cores * (1 + _HEADROOM * blocked / busy))
        counts = range(min(conditions.most, max(useful, 1)) + 1)
        totals = [self._total(count, conditions) for count in counts]
        good_enough = min(totals) * _TOLERANCE
        chosen = next(count for count in counts if totals[count] <= good_enough)
        # Ending a worker saves little, and may have to be undone.
        slightly_fewer = 0.75 * conditions.current <= chosen < conditions.current
        return conditions.current if slightly_fewer else chosen

    def reason(self, workers: int) -> str:
        if not self.has_measured:
            return "the first batch will be timed, and workers start if they would help"
        load = self.sample_seconds * self.batch_size
        share = self._busy.value / (self.sample_seconds or 1)
        measured = (
            f"a batch takes {load * 1e3:.3g} ms to load, {share:.0%} of it on a core, and your "
            f"loop's step takes {self._step.value * 1e3:.3g} ms"
        )
        if not workers and self.scan_seconds > max(load, _TELLING_SCAN_SECONDS):
            measured += (
                f"; checking the Dataset's long lists and dicts before workers start takes "
                f"{self.scan_seconds:.2g} s"
            )
        verdict = "more would not be faster" if workers else "workers would not be faster"
        if not workers and self._debt > 0:
            return f"{measured}; workers were tried, and were not faster"
        return f"{measured}, so {verdict}"

    def _total(self, count: int, conditions: Conditions) -> float:
        """The seconds that the rest of the epoch would take with this many workers."""
        period = self._period(count, conditions)
        starting = max(count - conditions.current, 0) * conditions.start_seconds
        if count and not conditions.current:
            starting += conditions.first_start_seconds
        return conditions.batches_left * period + starting

    def _period(self, count: int, conditions: Conditions) -> float:
        """The seconds from one batch to the next with this many workers."""
        step, size = self._step.value, conditions.batch_size
        load, busy = self.sample_seconds * size, self._busy.value * size
        if count == 0:
            return step + load
        if not conditions.reads_ahead:
            ways = min(count, size)
            return step + max(load / ways, busy / conditions.cores) + (4 + ways) * _HANDOVER
        spare = _HEADROOM if count < conditions.cores or busy < load / 2 else 1
        by_workers = (load * spare + _HANDOVER) / count
        by_cores = (busy + 2 * _HANDOVER + self._step_busy.value) / conditions.cores
        return max(step + _HANDOVER, by_workers, by_cores)
