"""What every executor does: take jobs, finish them in any order, and give their batches."""

import enum
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from stoker.order.tasks import Task
from stoker.plan.errors import Skipped
from stoker.plan.plan import Plan
from stoker.run.timing import Cost

if TYPE_CHECKING:
    from stoker.run.executors.base import Part

# How far one worker has come: in its IterableDataset, in torch's random draws, or in the state of a
# map-style Dataset.
WorkerState = dict[str, Any]
# Where an epoch resumes: each worker's state, and the number of the worker whose turn is next.
Resume = tuple[Sequence[WorkerState | None], int]
# Waits up to so many seconds for a job's batch. It returns that, NOT_YET or NO_BATCH.
Peek = Callable[[float], Any]
NOT_YET, NO_BATCH = object(), object()


def settle(
    future: Future[Any], call: Callable[[], Any], errors: type[BaseException] = Exception
) -> Future[Any]:
    """Keep what the call returns or raises, for another thread or a later turn."""
    try:
        future.set_result(call())
    except errors as error:
        future.set_exception(error)
    return future


class Status(enum.IntEnum):
    """How a job, or a part of one, has ended."""

    DONE = enum.auto()
    RAISED = enum.auto()  # the user's code raised an error
    CANCELLED = enum.auto()  # nobody wants it, or the samples to join went with their worker
    FAILED = enum.auto()  # workers crashed on it, or cannot run it
    TIMED_OUT = enum.auto()
    UNFIT = enum.auto()  # a worker would not give what the calling thread gives
    ENDED = enum.auto()  # this worker's stream has run out
    UNSENDABLE = enum.auto()  # for a part only: its result cannot be pickled
    OUTDATED = enum.auto()  # for a part only: its actor imported the user's code too long ago


@dataclass(eq=False, slots=True)
class Job:
    """A task that has been given to an executor."""

    task: Task
    turn: int = 0  # its number in the epoch, for workers that take batches in turn
    status: Status | None = None  # None until it is finished
    reason: str = ""  # why it is FAILED, TIMED_OUT or UNFIT
    cost: Cost = Cost()  # noqa: RUF009
    skipped: list[Skipped] = field(default_factory=list)
    worker_state: tuple[int, WorkerState] | None = None  # its worker, and that one's state after it
    is_timed: bool = False  # the window has taken in its cost
    parts: Sequence["Part"] = ()
    faulted: bool = False  # it killed a worker, perhaps by writing to a protected array


@dataclass
class Estimates:
    """What a loader's executors have learnt of its work. It outlives them."""

    batch_bytes: int | None = None  # the largest so far
    start_seconds: float = 0.0  # to start one worker
    sends_samples: bool = True  # False once a sample could not be sent to another worker


class Executor(Protocol):
    """Runs the plan for jobs. Only the loader's thread calls it.

    Whatever runs a job, and however it is split, the batch is the same bit for bit.
    """

    count: int  # how many workers there should be; "auto" changes it at any time
    restarts: int = 0  # how many workers were lost and replaced

    @property
    def idle(self) -> int:
        """How many workers would begin a new job at once."""

    @property
    def exhausted(self) -> bool:
        """Whether every worker's stream has run out."""
        return False

    def begin_epoch(self, plan: Plan, base_seed: int, resume: Resume | None = None) -> None:
        """Before each epoch's first job."""
        return

    def start(self) -> None:
        """Start every worker now. Otherwise each may start only when there is a job for it."""
        return

    def submit(self, job: Job, ways: int) -> None:
        """Begin a job, on up to `ways` workers."""

    def poll(self, timeout: float | None) -> None:
        """Wait up to `timeout` for news from a worker, and set the status of finished jobs."""

    def result(self, job: Job) -> Any:
        """Return the batch of a job that is DONE, or raise the error of one that is RAISED.

        Call it once. The job's `skipped` is complete only afterwards.
        """

    def peek(self, job: Job) -> Peek | None:
        """A way to get the very object that `result` will return, which finishes nothing.

        One other thread may use it, until the loader's thread calls any method again.
        """
        return None

    def cancel(self, job: Job) -> None:
        """Give up a job, finished or not. Once no job is left, workers stop what they can."""

    def describe(self, job: Job) -> str:
        """Say which sample keeps a job waiting, and where. It may end that sample's worker."""

    def close(self) -> None:
        """Cancel the unfinished jobs, and let the workers go."""
