"""Times one epoch's batches and steps for the tuner, and asks it how many workers to have."""

import operator
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import psutil

from stoker.memory.limits import available_bytes, cores, spare_descriptors
from stoker.order.tasks import Task
from stoker.plan.plan import Plan
from stoker.ranges import stage
from stoker.run.auto.tuner import Conditions, Interval, Tuner
from stoker.run.executors.messages import Mode
from stoker.run.executors.perform import bytes_in, perform
from stoker.run.executors.processes.launch import forks
from stoker.run.options import Options
from stoker.run.timing import Cost, Stopwatch
from stoker.state.bulk import count_entries

_RETUNE_SECONDS = 0.1
_FIRST_BATCHES = 3
# An epoch's pace is not judged from less than this.
_TELLING_SECONDS, _TELLING_BATCHES = 0.2, 8
# Timing a batch and its step takes 30 µs, so the calling thread does it at most this often.
_TIMING_SECONDS = 3e-3
# A first batch that takes this long is reason enough for workers: timed whole, or without its
# first sample, which pays for setting up.
_SURE_SECONDS, _SURE_WARM_SECONDS = 0.04, 0.01
# The share of a loader's first batch from which the rest is forecast.
_FORECAST_SHARE = 16
# Samples below this size may be objects that collate into a large batch, so they tell nothing.
_TELLING_BYTES = 1 << 20
# Guesses at the cost of starting workers: each one, and the first on top of that.
_THREAD_START, _FORK_START, _SPAWN_START = (1e-3, 2e-3), (0.012, 0.02), (0.1, 3.0)
_FORK_SECONDS_A_GB = 0.12
# Workers that are kept serve many epochs.
_EPOCHS_KEPT = 10
_DESCRIPTORS_A_WORKER, _DESCRIPTORS_LEFT_FREE = 4, 48
_FORKED_BYTES, _SPAWNED_BYTES = 64 << 20, 512 << 20
_READS_IN_FLIGHT = 64


class EpochTuner:
    def __init__(
        self, tuner: Tuner, options: Options, batches: int | None, reads_ahead: bool
    ) -> None:
        self.is_timed = True  # whether the present batch and its step are
        self._tuner, self._clock, self._options = tuner, tuner.clock, options
        self._batches, self._reads_ahead = batches, reads_ahead
        self._batch_size, self._done, self._changes = 1, 0, 0
        self._load_watch, self._step_watch = Stopwatch(tuner.clock), Stopwatch(tuner.clock)
        self._in_step, self._timing_due = False, 0.0
        self._steps, self._steps_counted = Cost(), 0  # the untimed ones are estimated
        self._tuned_at: float | None = None
        self._held_until = 0.0
        # The real pace is timed from the batch at which the latest workers should have started.
        self._paced_from: Interval | None = None
        self._paced_workers, self._settled_at = 0, 1
        self._sure_seconds = _SURE_SECONDS
        self._under_way_at = 0.0

    @property
    def is_beginning(self) -> bool:
        """The first batch sets things up, and the next two show whether the load has changed."""
        return self._done < _FIRST_BATCHES

    def begin_step(self, task: Task) -> None:
        """The task's batch is being handed to the user."""
        self._done += 1
        self._batch_size = max(self._batch_size, len(task.positions))
        if self._done == _FIRST_BATCHES:
            self._under_way_at = self._clock.now()
        if self._done == self._settled_at:
            self._paced_from = self._interval_so_far()
        if self.is_timed:
            self._in_step = True
            self._step_watch.start()

    def end_step(self) -> None:
        """The user is asking for the next batch."""
        now = self._clock.now()
        if self._in_step:
            step = self._step_watch.stop()
            self._tuner.saw_step(step.busy + step.blocked, step.busy)
            self._steps = self._steps.plus(step.times(self._done - self._steps_counted))
            self._in_step, self._steps_counted = False, self._done
        self.is_timed = now >= self._timing_due or self.is_beginning or self._paced_workers > 0
        if self.is_timed:
            self._timing_due = now + _TIMING_SECONDS

    def run(self, plan: Plan, task: Task, on_slow: Callable[[], None]) -> Any:
        """Time a batch in the calling thread. `on_slow` is called early in a slow first batch."""
        # Only a batch that is loaded sample by sample is the same if it is cut.
        is_whole = plan.choice.compiled or plan.in_background or len(task.positions) < 2
        if self._tuner.has_measured or is_whole or plan.plain.takes_batches:
            batch, cost = self._timed(plan, plan.run, task)
        else:
            with stage("samples"):
                batch, cost = self._run_with_forecast(plan, task, on_slow)
        self._tuner.saw_load(cost, len(task.positions), 0, provisional=not self._done)
        return batch

    def hold_off(self) -> None:
        """After the loop changes the Dataset. Restarts get ever rarer, in case it always does."""
        self._held_until = self._clock.now() + self._start_costs()[1] * (4**self._changes - 1)
        self._changes += 1
        self._tuned_at = None

    def wanted(self, plan: Plan, current: int) -> int:
        """How many workers there should be."""
        tuner, now = self._tuner, self._clock.now()
        if now < self._held_until:
            return 0
        if not (current or self._done) and tuner.forget_if_outdated():
            return self._least(plan)
        if self._tuned_at is None:
            # At an epoch's start, and after a change to the Dataset, its containers may be shorter.
            if tuner.scan_entries:
                tuner.scale_scan(count_entries(plan.reach))
        elif now < self._tuned_at + _RETUNE_SECONDS and self._done > 2:
            return current
        self._tuned_at, count = now, self._least(plan)
        if tuner.has_measured and (tuner.trusted or self._options.threads or current):
            self._batch_size = max(self._batch_size, tuner.batch_size)
            count = max(count, self._choose(plan, current))
        if not count == current == self._paced_workers:
            self._paced_from, self._paced_workers = None, count
            self._settled_at = self._done + max(count, 1)
        return count

    def finish(self, current: int, complete: bool) -> None:
        self._tuner.had_workers, self._tuner.was_completed = current > 0, complete
        self._tuner.usual_batches = None if complete else self._done
        if complete:
            self._report_pace(current)

    def report_epoch(self) -> None:
        """At the end of a whole one, for the choice between threads and processes."""
        seconds, batches = self._clock.now() - self._under_way_at, self._done - _FIRST_BATCHES + 1
        if seconds >= _TELLING_SECONDS and batches >= _TELLING_BATCHES:
            self._tuner.saw_epoch(seconds / batches, self._batch_size, self._limits[0])

    def _timed(self, plan: Plan, work: Callable[..., Any], *args: Any) -> tuple[Any, Cost]:
        """What is only done once is left out."""
        before = plan.setup_seconds
        self._load_watch.start()
        result, (busy, blocked) = work(*args), self._load_watch.stop()
        return result, Cost(max(busy - max(plan.setup_seconds - before, 0), 0), blocked)

    def _run_with_forecast(
        self, plan: Plan, task: Task, on_slow: Callable[[], None]
    ) -> tuple[Any, Cost]:
        """The first sample pays for imports and the like, so it is left out of the costs."""
        size = len(task.positions)
        known = 1 if size < 4 else 1 + max(size // _FORECAST_SHARE, 1)
        self._sure_seconds = _SURE_SECONDS if size < 4 else _SURE_WARM_SECONDS
        loaded, total = [], Cost()
        for start, stop in pairwise(sorted({0, 1, known, size})):
            part, cost = self._timed(plan, perform, plan, Mode.LOAD, task.part(start, stop))
            loaded.append(part)
            scale = size / (stop - start)
            if stop == known and self._reads_ahead and sum(cost) * scale >= self._sure_seconds:
                self._tuner.saw_load(cost.times(scale), size, 0, provisional=True)
                size_bytes = int(bytes_in(loaded[-1]) * scale)
                self._tuner.estimates.batch_bytes = (
                    size_bytes if size_bytes > _TELLING_BYTES else None
                )
                on_slow()
            if start:
                total = total.plus(cost.times(size / (size - 1)))
        with stage("collate"):
            batch, cost = self._timed(plan, perform, plan, Mode.JOIN, task, loaded)
        return batch, total.plus(cost)

    def _choose(self, plan: Plan, current: int) -> int:
        tuner = self._tuner
        left = 1000 if self._batches is None else max(self._batches - self._done, 1)
        if tuner.usual_batches is not None:
            # The last epoch was cut short, as by `next(iter(loader))`.
            left = min(left, max(tuner.usual_batches - self._done, self._done))
        # A new worker cannot take over what the others have queued.
        left = max(left - current * self._options.prefetch, 1)
        load, costs = tuner.sample_seconds * self._batch_size, self._start_costs()
        # This is decided first, as reading the machine's limits takes longer than a small epoch.
        if not current and left * load < costs[1]:
            return 0
        # An epoch's first batches pay for setting up, so short ones are no reason to start workers.
        is_early = self._done < 2 or self._done * load < _SURE_WARM_SECONDS
        if not (current or tuner.had_workers) and is_early and load < self._sure_seconds:
            return 0
        usable_cores, most = self._limits
        if self._options.drafts and plan.choice.traits.fetches:
            # Other threads wait for the server, so these only have to keep enough reads in flight.
            most = min(most, max(usable_cores + 1, _READS_IN_FLIGHT // self._batch_size))
        # Workers can do nothing for a batch that is neither known ahead nor can be split.
        most = max(most, current) if self._reads_ahead or not plan.plain.takes_batches else 0
        self._report_pace(current)
        work = (left, self._batch_size, *costs, self._reads_ahead)
        count = tuner.choose(Conditions(usable_cores, most, current, *work, self._least(plan)))
        if not self._forks:
            return count
        # Forks come one after another. In bursts, the first workers are fed between them, and
        # what a fork really costs is known before the rest.
        burst = max(load, _RETUNE_SECONDS) / max(_FORK_START[0], tuner.estimates.start_seconds)
        return min(count, current + max(int(burst), 2))

    def _least(self, plan: Plan) -> int:
        options = self._options
        # Only a worker can be timed out, and work can only go ahead in one.
        needed = options.timeout or (options.overlap and self._tuner.has_measured)
        # Only a worker can seed its samples when another thread is using the generators.
        return int(bool(needed or (plan.in_background and not options.threads)))

    def _interval_so_far(self) -> Interval:
        outside_steps = self._clock.thread_time() - self._steps.busy
        return Interval(self._clock.now(), self._done, sum(self._steps), outside_steps)

    def _report_pace(self, current: int) -> None:
        if self._paced_from and current == self._paced_workers:
            before, self._paced_from = self._paced_from, self._interval_so_far()
            interval = Interval(*map(operator.sub, self._paced_from, before))
            self._tuner.saw_pace(interval, current, self._batch_size)

    @property
    def _forks(self) -> bool:
        return not self._options.threads and forks(self._options.context)

    @cached_property
    def _limits(self) -> tuple[int, int]:
        """The cores, and the most workers that the machine has room for."""
        usable_cores = cores()
        most = min(max(32, 4 * usable_cores), 128)
        if self._options.threads:
            return usable_cores, most
        by_memory = available_bytes() // 2 // (_FORKED_BYTES if self._forks else _SPAWNED_BYTES)
        by_descriptors = (spare_descriptors() - _DESCRIPTORS_LEFT_FREE) // _DESCRIPTORS_A_WORKER
        return usable_cores, max(min(most, by_memory, by_descriptors), 0)

    def _start_costs(self) -> tuple[float, float]:
        """The seconds to start each worker, and those on top to start the first."""
        options, tuner = self._options, self._tuner
        each, first = _THREAD_START if options.threads else _SPAWN_START
        if self._forks:
            # A fork copies the page tables, and both sides then fault on every page they write.
            each, first = _FORK_START
            first += _gigabytes(int(self._clock.now())) * _FORK_SECONDS_A_GB
        each, first = max(each, tuner.estimates.start_seconds), first + tuner.scan_seconds
        # Many runs have one epoch, and workers outlive only one that is run to its end.
        kept = options.keeps_workers or (tuner.keeps_workers and tuner.was_completed)
        return (each / _EPOCHS_KEPT, first / _EPOCHS_KEPT) if kept else (each, first)


@lru_cache(maxsize=1)
def _gigabytes(second: int) -> float:
    """The process's size. It is read once a second, as that takes as long as a small epoch."""
    return psutil.Process().memory_info().rss / 1e9
