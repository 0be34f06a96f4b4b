"""What the window and the executors say to each other."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from stoker.order.tasks import Task
from stoker.plan.batches import Draft
from stoker.plan.errors import Skipped
from stoker.plan.plain import Nothing
from stoker.plan.plan import Plan
from stoker.run.timing import Cost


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
        self.cost = self.cost.plus(cost)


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
    if mode is Mode.LOAD:
        samples, indices = plan.plain.load(task)
        return ([] if samples is Nothing else samples), indices
    samples = [sample for part in loaded for sample in part[0]]
    indices = [index for part in loaded for index in part[1]]
    return plan.plain.collate(task, samples or Nothing, indices)


def bytes_in(value: Any) -> int:
    if isinstance(value, Draft):
        return bytes_in(value.outs)
    if isinstance(value, (list, tuple, dict)):
        return sum(map(bytes_in, value.values() if isinstance(value, dict) else value))
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    size = value.nbytes if hasattr(type(value), "nbytes") else 0
    return size if isinstance(size, int) else 0
