"""The executor that has no workers: it runs each job in the calling thread."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from stoker.kernels.intraop import OneThread
from stoker.order.tasks import Task
from stoker.plan.plan import Plan
from stoker.run.executors.perform import between
from stoker.run.executors.protocol import Executor, Job, Status


class InlineExecutor(Executor):
    """`run` makes a task's batch at once. A job is finished when `submit` returns."""

    count = idle = 1

    def __init__(
        self, plan: Plan, one_thread: bool, run: Callable[[Task], Any] | None = None
    ) -> None:
        """`one_thread` limits libraries as in a worker. `run` stands in for `plan.run`."""
        self._plan, self._run = plan, run or plan.run
        self._limit = OneThread() if one_thread else nullcontext()
        self._outcomes: dict[Job, Any] = {}

    def run(self, task: Task) -> Any:
        with self._limit:
            return self._run(task)

    def submit(self, job: Job, ways: int) -> None:
        try:
            self._outcomes[job], job.status = self.run(job.task), Status.DONE
        except Exception as error:
            self._outcomes[job], job.status = error, Status.RAISED
        else:
            job.skipped = self._plan.take_skipped()

    def poll(self, timeout: float | None) -> None:
        """There is never anything to wait for."""

    def result(self, job: Job) -> Any:
        if job.status is Status.RAISED:
            raise self._outcomes.pop(job)
        return self._outcomes.pop(job)

    def cancel(self, job: Job) -> None:
        job.status = Status.CANCELLED
        self._outcomes.pop(job, None)

    def describe(self, job: Job) -> str:
        return ""

    def close(self) -> None:
        self._outcomes.clear()


def loads_inline(plan: Plan, task: Task, position: int) -> bool:
    """Whether a sample that failed in a worker loads here, so that the worker is to blame."""
    try:
        with OneThread():
            plan.plain.load(between(task, [position]))
    except Exception:
        return False
    return not plan.take_skipped()
