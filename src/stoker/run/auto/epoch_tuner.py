"""`num_workers="auto"` in one epoch: times the work, and sees that workers change nothing."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from time import perf_counter, thread_time
from typing import Any

import psutil

from stoker.memory.limits import cores
from stoker.order.tasks import Task
from stoker.plan.plan import Plan
from stoker.run.auto.first_batch import can_forecast, run_with_forecast
from stoker.run.auto.tuner import Conditions, Interval, Tuner
from stoker.run.changes import Probe, objection_to_workers
from stoker.run.executors.pool import forks, most_workers
from stoker.run.options import Options
from stoker.run.timing import Cost, Stopwatch
from stoker.state.bulk import count_entries

_RETUNE_SECONDS = 0.1
# Timing a batch and its step takes 30 µs, so the calling thread does it at most this often.
_TIMING_SECONDS = 3e-3
# A first batch that takes this long is reason enough for workers: timed whole, or without its
# first sample, which pays for setting up.
_SURE_SECONDS, _SURE_WARM_SECONDS = 0.04, 0.01
_TELLING_BYTES = 1 << 20
# Guesses at the cost of starting workers: each one, and the first on top of that.
_THREAD_START, _FORK_START, _SPAWN_START = (1e-3, 2e-3), (0.012, 0.02), (0.1, 3.0)
_FORK_SECONDS_A_GB = 0.12
# Workers that are kept serve many epochs.
_EPOCHS_KEPT = 10


class EpochTuner:
    def __init__(
        self, tuner: Tuner, options: Options, batches: int | None, reads_ahead: bool
    ) -> None:
        self.blocked: str | None = None  # why the rest of the epoch stays in the calling thread
        self.batch_size = 1
        self._tuner, self._options = tuner, options
        self._batches, self._reads_ahead = batches, reads_ahead
        self._done = self._changes = 0
        self._stopwatch = Stopwatch()
        self._step_watch = Stopwatch()
        self._in_step, self.is_timed, self._timing_due, self._steps_counted = False, True, 0.0, 0
        self._tuned_at = self._held_until = 0.0
        # The pace is timed from when workers have started.
        self._paced_from: Interval | None = None
        self._paced_workers, self._settled_at, self._steps = 0, 1, Cost()
        self._limits: tuple[int, int] | None = None
        self._scanned = self._has_probed = False
        self._sure_seconds = _SURE_SECONDS

    def arrive(self, now: float) -> None:
        if self._in_step:
            step = self._step_watch.stop()
            self._tuner.saw_step(step.busy + step.blocked, step.busy)
            self._steps = self._steps.plus(step.times(self._done - self._steps_counted))
            self._in_step, self._steps_counted = False, self._done
        self.is_timed = now >= self._timing_due or self._done < 3 or self._paced_workers > 0
        if self.is_timed:
            self._timing_due = now + _TIMING_SECONDS

    def leave(self, task: Task) -> None:
        self._done += 1
        self.batch_size = max(self.batch_size, len(task.positions))
        if self._done == self._settled_at:
            self._paced_from = self._pace_so_far()
        if self.is_timed:
            self._in_step = True
            self._step_watch.start()

    def run_here(self, plan: Plan, task: Task, start_workers: Callable[[], None]) -> Any:
        """`start_workers` is called in mid-batch, if the first samples show a need for them."""
        tuner = self._tuner
        if tuner.trusted and not self.is_timed:
            return plan.run(task)
        is_settled = tuner.trusted or self.blocked or self._options.threads
        probe = None if is_settled else Probe(plan, may_set_up=not self._has_probed)
        self._has_probed |= probe is not None

        def check() -> None:
            if probe and (objection := probe.objection()):
                self.block(objection)
            elif probe and not self.blocked:
                tuner.trusted = not probe.saw_set_up

        return self._run_timed(plan, task, check, start_workers)

    def _run_timed(
        self, plan: Plan, task: Task, check: Callable[[], None], start_workers: Callable[[], None]
    ) -> Any:
        """`check` looks at what the samples so far have done, and trusts or blocks."""
        tuner, size = self._tuner, len(task.positions)

        def forecast(cost: Cost, batch_bytes: int) -> None:
            self._sure_seconds = _SURE_WARM_SECONDS if size >= 4 else _SURE_SECONDS
            if self._reads_ahead and sum(cost) >= self._sure_seconds:
                tuner.saw_load(cost, size, 0, provisional=True)
                # Samples that look small may be objects that collate into a large batch.
                tuner.batch_bytes = batch_bytes if batch_bytes > _TELLING_BYTES else None
                check()
                start_workers()

        try:
            if not tuner.has_measured and can_forecast(plan, task):
                batch, cost = run_with_forecast(plan, task, forecast)
            else:
                self._stopwatch.start()
                batch, cost = plan.run(task), self._stopwatch.stop()
        except Exception:
            if tuner.trusted:
                check()
            raise
        tuner.saw_load(cost, size, 0, provisional=not self._done)
        check()
        return batch

    def block(self, reason: str) -> None:
        self.blocked = reason
        self._tuner.trusted = False

    def hold_off(self, now: float) -> None:
        """After the loop changes the Dataset. Restarts get ever rarer, in case it always does."""
        self._held_until = now + self._start_costs()[1] * (4**self._changes - 1)
        self._changes += 1
        self._tuned_at = 0.0

    def wanted(self, plan: Plan, current: int, now: float) -> int:
        """How many workers there should be."""
        tuner, options = self._tuner, self._options
        if self.blocked or now < self._held_until:
            return 0
        if now < self._tuned_at + _RETUNE_SECONDS and self._done > 2:
            return current
        # At an epoch's start, and after a change to the Dataset, its containers may be shorter.
        if not self._tuned_at and tuner.scan_entries:
            tuner.scale_scan(count_entries(plan.reach))
        self._tuned_at = now
        count = 0
        if tuner.has_measured and (tuner.trusted or options.threads or current):
            self.batch_size = max(self.batch_size, tuner.batch_size)
            count = self._choose(plan, current)
        count = max(count, self._least(plan))
        if not count == current == self._paced_workers:
            self._paced_from, self._paced_workers = None, count
            self._settled_at = self._done + max(count, 1)
        if count and not (current or options.threads):
            began = thread_time()  # A pause of the process says nothing of the next search.
            objection = objection_to_workers(plan, scan_bulk=not self._scanned)
            if not self._scanned:
                self._scanned = True
                tuner.saw_scan(thread_time() - began, count_entries(plan.reach))
            if objection:
                self.block(objection)
                return 0
        return count

    def finish(self, current: int, complete: bool) -> None:
        self._tuner.had_workers, self._tuner.was_completed = current > 0, complete
        self._tuner.usual_batches = None if complete else self._done
        if complete:
            self._report_pace(current)

    def _choose(self, plan: Plan, current: int) -> int:
        left = 1000 if self._batches is None else max(self._batches - self._done, 1)
        if (usual := self._tuner.usual_batches) is not None:
            # The last epoch was cut short, as by `next(iter(loader))`.
            left = min(left, max(usual - self._done, self._done))
        # A new worker cannot take over what the others have queued.
        left = max(left - current * self._options.prefetch, 1)
        # Reading the machine's limits takes longer than a small epoch.
        load = self._tuner.sample_seconds * self.batch_size
        if not current and left * load < self._start_costs()[1]:
            return 0
        # An epoch's first batch pays for setting up, so a short one is no reason to start workers.
        if (
            not (current or self._tuner.had_workers)
            and self._done < 2
            and load < self._sure_seconds
        ):
            return 0
        conditions = replace(self._situation(current, left), least=self._least(plan))
        if not (self._reads_ahead or not plan.plain.whole):
            conditions = replace(conditions, most=0)
        self._report_pace(current)
        count = self._tuner.choose(conditions)
        if self._options.threads or not forks(self._options):
            return count
        # Forks come one after another. In bursts, the first workers are fed between them, and
        # what a fork really costs is known before the rest.
        burst = max(load, _RETUNE_SECONDS) / max(_FORK_START[0], self._tuner.start_seconds)
        return min(count, current + max(int(burst), 2))

    def _least(self, plan: Plan) -> int:
        options = self._options
        # Only a worker can be timed out, and work can only go ahead in one.
        needed = options.timeout or (options.overlap and self._tuner.has_measured)
        # Only a worker can seed its samples when another thread is using the generators.
        return int(bool(needed or (plan.in_background and not options.threads)))

    def _pace_so_far(self) -> Interval:
        return Interval(
            perf_counter(), self._done, sum(self._steps), thread_time() - self._steps.busy
        )

    def _report_pace(self, current: int) -> None:
        if self._paced_from and current == self._paced_workers:
            before, self._paced_from = self._paced_from, self._pace_so_far()
            pace = Interval(*map(operator.sub, self._paced_from, before))
            self._tuner.saw_pace(pace, current, self.batch_size)

    def _situation(self, current: int, left: int) -> Conditions:
        if self._limits is None:
            self._limits = (cores(), max(most_workers(self._options), current))
        costs = self._start_costs()
        return Conditions(*self._limits, current, left, self.batch_size, *costs, self._reads_ahead)

    def _start_costs(self) -> tuple[float, float]:
        options = self._options
        each, first = (
            _THREAD_START if options.threads else _FORK_START if forks(options) else _SPAWN_START
        )
        if forks(options) and not options.threads:
            # A fork copies the page tables, and both sides then fault on every page they write.
            first += _gigabytes(int(perf_counter())) * _FORK_SECONDS_A_GB
        each, first = max(each, self._tuner.start_seconds), first + self._tuner.scan_seconds
        # Many runs have one epoch, and workers outlive only one that is run to its end.
        outlive = self._tuner.keeps_workers and self._tuner.was_completed
        kept = options.keeps_workers or outlive
        return (each / _EPOCHS_KEPT, first / _EPOCHS_KEPT) if kept else (each, first)


@lru_cache(maxsize=1)
def _gigabytes(second: int) -> float:
    """The process's size. It is read once a second, as that takes as long as a small epoch."""
    return psutil.Process().memory_info().rss / 1e9
