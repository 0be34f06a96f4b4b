"""What the window and the executors say to each other."""

import enum
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker.order.tasks import Task
from stoker.plan.errors import Skipped
from stoker.plan.plain import Nothing
from stoker.plan.plan import Plan


class Mode(enum.IntEnum):
    BATCH = enum.auto()
    LOAD = enum.auto()  # some samples of a batch that is split over workers
    JOIN = enum.auto()  # collate what the LOAD parts gave
    STREAM = enum.auto()


class Status(enum.IntEnum):
    DONE = enum.auto()
    RAISED = enum.auto()  # the user's code raised the value
    FAILED = enum.auto()  # workers crashed; the value is the error to raise
    HUNG = enum.auto()  # it timed out; the value is the error to raise
    UNFIT = enum.auto()  # the work does not belong in a worker; the value says why
    ENDED = enum.auto()  # this worker's stream has run out


class Cost(NamedTuple):
    """Seconds on a core, and seconds blocked. Time spent waiting for a free core is neither."""

    busy: float = 0.0
    blocked: float = 0.0


@dataclass(eq=False)
class Job:
    """A task in the window."""

    task: Task
    status: Status | None = None
    value: Any = None
    cost: Cost = field(default_factory=Cost)
    skipped: list[Skipped] = field(default_factory=list)
    parts: list["Part"] = field(default_factory=list)
    timed: bool = False
    place: tuple[int, dict[str, Any]] | None = None  # a stream's worker, and how far it has come

    def add_cost(self, cost: Cost) -> None:
        self.cost = Cost(self.cost.busy + cost.busy, self.cost.blocked + cost.blocked)


@dataclass(eq=False)
class Part:
    """What one worker does for a job."""

    job: Job
    mode: Mode
    task: Task
    worker: int | None = None  # set if only that one may take it
    result: Any = None
    block: Any = None
    call: Callable[[], Any] | None = None  # for a draft, in place of the thread's own plan


def split(job: Job, ways: int) -> list[Part]:
    size = len(job.task.positions)
    ways = min(ways, size)
    if ways < 2:
        return [Part(job, Mode.BATCH, job.task)]
    edges = [size * way // ways for way in range(ways + 1)]
    return [Part(job, Mode.LOAD, job.task.part(*edges[n : n + 2])) for n in range(ways)]


def perform(plan: Plan, mode: Mode, task: Task, loaded: Sequence[Any] = ()) -> Any:
    if mode is Mode.BATCH:
        return plan.run(task)
    with plan.plain.isolation:
        if mode is Mode.LOAD:
            samples, indices = plan.plain.load(task)
            return ([] if samples is Nothing else samples), indices
        samples = [sample for part in loaded for sample in part[0]]
        indices = [index for part in loaded for index in part[1]]
        return plan.plain.collate(task, samples or Nothing, indices)


class Stopwatch:
    """Measures the cost of work on the thread that made it."""

    def __init__(self) -> None:
        self._path = f"/proc/self/task/{threading.get_native_id()}/schedstat"
        self._last = 1.0
        self.start()

    def start(self) -> None:
        # Reading the scheduler's figure takes 10 µs, which short work should not pay.
        self._queued = self._read_queued() if self._last > 1e-3 else None
        self._wall, self._busy = time.perf_counter(), time.thread_time()

    def stop(self) -> Cost:
        busy = time.thread_time() - self._busy
        self._last = time.perf_counter() - self._wall
        queued = 0.0 if self._queued is None else self._read_queued() - self._queued
        return Cost(busy, max(self._last - busy - queued, 0.0))

    def _read_queued(self) -> float:
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
        except OSError:
            return 0.0
        try:
            return int(os.read(descriptor, 80).split()[1]) / 1e9
        finally:
            os.close(descriptor)
