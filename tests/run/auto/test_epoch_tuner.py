"""How "auto" times an epoch, on a clock that only the test moves."""

import pytest
from support import Samples

from stoker import DataLoader
from stoker.order.tasks import Task
from stoker.run.auto import epoch_tuner
from stoker.run.auto.epoch_tuner import EpochTuner
from stoker.run.auto.tuner import Tuner
from stoker.run.timing import Clock, Cost, Stopwatch

SIZE = 8


class ManualClock(Clock):
    def __init__(self):
        self.busy = self.blocked = self.queued = 0.0

    def advance(self, busy=0.0, blocked=0.0, queued=0.0):
        self.busy += busy
        self.blocked += blocked
        self.queued += queued

    def now(self):
        return self.busy + self.blocked + self.queued

    def thread_time(self):
        return self.busy

    def times_slept(self):
        return 0

    def seconds_queued(self):
        return self.queued


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch):
    monkeypatch.setattr(epoch_tuner, "cores", lambda: 8)


class Loop:
    """An epoch in the calling thread, of a loader that may use threads. `cost` is a sample's."""

    def __init__(self, cost, batches=10_000):
        clock = self.clock = ManualClock()
        self.loaded, self.slow_at = [], []
        dataset = Samples(lambda i: self.loaded.append(i) or clock.advance(**cost(i)) or i)
        loader = DataLoader(dataset, SIZE, executor="threads")
        self.plan, self.tuner = loader._resources.plan(loader._work()), Tuner(clock)
        self.epoch = EpochTuner(self.tuner, loader._options(), batches, reads_ahead=True)

    def run(self, batches, step=0.0):
        for _ in range(batches):
            positions = range(len(self.loaded), len(self.loaded) + SIZE)
            task = Task(list(positions), positions, 0)
            self.epoch.end_step()
            self.epoch.run(self.plan, task, lambda: self.slow_at.append(len(self.loaded)))
            self.epoch.begin_step(task)
            self.clock.advance(blocked=step)
        self.epoch.end_step()
        return self.epoch.wanted(self.plan, 0)


def test_a_stopwatch_counts_neither_kind_of_cost_for_the_wait_for_a_core():
    stopwatch = Stopwatch(clock := ManualClock())
    clock.advance(busy=1, blocked=2, queued=4)
    assert stopwatch.stop() == Cost(1, 2)


@pytest.mark.parametrize(
    ("cost", "step", "workers"),
    [
        ({"busy": 1e-6}, 0.1, 0),
        ({"busy": 0.3 / SIZE}, 0.1, 4),
        ({"busy": 3 / SIZE}, 0.1, 8),
        ({"busy": 0.01 / SIZE, "blocked": 1.99 / SIZE}, 0.1, 25),
        ({"busy": 0.3 / SIZE, "queued": 2 / SIZE}, 0.1, 4),
    ],
)
def test_the_count_follows_from_the_timed_loads_and_steps(cost, step, workers):
    assert Loop(lambda _: cost).run(3, step) == workers


@pytest.mark.parametrize(("in_workers", "is_timed_again"), [(1e-3, True), (0.02, False)])
def test_samples_that_have_become_quick_are_timed_again(in_workers, is_timed_again):
    loop = Loop(lambda _: {"busy": 0.02})
    assert loop.run(3)
    for _ in range(3):
        loop.tuner.saw_load(Cost(in_workers * SIZE), SIZE, 8)
    loop.epoch.finish(8, complete=True)
    loop.epoch = EpochTuner(loop.tuner, loop.epoch._options, 10_000, reads_ahead=True)
    assert (loop.epoch.wanted(loop.plan, 0) == 0) == is_timed_again
    assert loop.run(3)


def test_an_epoch_that_is_nearly_over_starts_no_workers():
    assert Loop(lambda _: {"busy": 1e-4}, batches=16).run(15) == 0
    assert Loop(lambda _: {"busy": 1e-4}).run(15) > 0


def test_a_few_quick_batches_are_no_reason_for_workers():
    assert Loop(lambda _: {"busy": 1e-4}).run(3) == 0


def test_what_is_only_done_once_is_not_counted(monkeypatch):
    loop = Loop(lambda index: {"busy": 1 if index < 2 * SIZE else 1e-6})
    spent = property(lambda _: min(len(loop.loaded), 2 * SIZE))
    monkeypatch.setattr(type(loop.plan), "setup_seconds", spent)
    assert (loop.run(3), loop.slow_at) == (0, [])


def test_a_slow_first_batch_is_reported_after_two_samples_and_only_once():
    loop = Loop(lambda _: {"blocked": 0.01})
    loop.run(3)
    assert loop.slow_at == [2]


def test_the_first_sample_pays_for_setting_up_and_is_not_counted():
    loop = Loop(lambda index: {"busy": 5 if index == 0 else 1e-6})
    assert (loop.run(1), loop.slow_at) == (0, [])
    assert loop.tuner.sample_seconds == pytest.approx(1e-6)


def test_after_each_change_to_the_dataset_workers_wait_longer():
    loop, waits = Loop(lambda _: {"blocked": 0.1}), []
    assert loop.run(2)
    for _ in range(4):
        began = loop.clock.now()
        loop.epoch.hold_off()
        while not loop.epoch.wanted(loop.plan, 0):
            loop.clock.advance(blocked=1e-4)
        waits.append(loop.clock.now() - began)
    assert waits == pytest.approx([0, 0.006, 0.03, 0.126], abs=2e-4)
