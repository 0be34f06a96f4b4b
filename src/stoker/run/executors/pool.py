"""An executor with workers, and what is needed to tell whether they may serve another epoch."""

import os
from collections import deque
from operator import attrgetter
from time import perf_counter
from typing import Any

from stoker.memory.limits import available_bytes
from stoker.order.torch_draws import warn_inexact
from stoker.plan.plan import Plan
from stoker.run.changes import WorkersCopy
from stoker.run.executors.base import ExecutorArguments
from stoker.run.executors.processes.executor import ProcessExecutor
from stoker.run.executors.protocol import Executor, Job, Status, WorkerState
from stoker.run.executors.ray.connection import own_store_bytes
from stoker.run.executors.ray.executor import RayExecutor
from stoker.run.executors.threads import DraftExecutor, ThreadExecutor
from stoker.run.options import Options

# The share of the available memory that batches in flight may take.
_MEMORY_SHARE = 4

_worker_options = attrgetter(
    "workers", "threads", "ray", "drafts", "drop_last", "in_order", "init", "context"
)


def timed_out(timeout: float, where: str) -> str:
    return f"DataLoader timed out after {timeout} seconds. {where}".rstrip()


class WorkerPool:
    def __init__(self, arguments: ExecutorArguments) -> None:
        plan, options, self.estimates = arguments.plan, arguments.options, arguments.estimates
        self.ahead: deque[Job] = deque()  # begun for the next epoch
        self.owed: list[Job] = []  # what torch's workers would finish after a `break`
        # Between epochs: what each worker's copy of the Dataset takes into the next one.
        self.carried: list[Any] | None = None
        self.base_seed = arguments.base_seed
        self.most_bytes = available_bytes() // _MEMORY_SHARE
        self._process, self._renewals = os.getpid(), _renewals(plan)
        self._work, self._options, self._twins = plan.work, options, plan.twins
        # Actors outlive their pool, and a new one finds out by itself whether to send the Dataset.
        copies = ((options.auto and not options.ray) or options.keeps_workers) and not (
            options.drafts or options.has_torchs_workers
        )
        plan.state.refresh()
        self.copy = WorkersCopy(plan.reach, options.keeps_workers) if copies else None
        # The user did not ask to keep these workers, but their copy can be proved current.
        self.is_kept_by_auto = bool(self.copy and self.copy.can_be_proved and not options.threads)
        self.executor: Executor
        if options.threads:
            self.executor = (DraftExecutor if options.drafts else ThreadExecutor)(arguments)
        elif options.ray:
            self.executor = RayExecutor(arguments)
            self.most_bytes = min(self.most_bytes, own_store_bytes() // 2)
        else:
            self.executor = ProcessExecutor(arguments)

    def fits(self, plan: Plan, options: Options) -> bool:
        """Whether the workers still have what the loader has."""
        old, new, executor = self._work, plan.work, self.executor
        is_alike = _worker_options(options) == _worker_options(self._options)
        if self._process != os.getpid() or not is_alike:
            return False
        if options.drafts:
            # They copy nothing, and what they did ahead is checked as it is handed over.
            return True
        if isinstance(executor, RayExecutor) and not executor.is_current():
            return False
        return (
            (old.dataset is new.dataset and old.collate_fn is new.collate_fn)
            and (old.compile, old.skip_errors, old.cache_client, old.torch_rng)
            == (new.compile, new.skip_errors, new.cache_client, new.torch_rng)
            and old.is_sent == new.is_sent
            and (options.keeps_workers or self.is_kept_by_auto)
            and (options.has_torchs_workers or self._is_current(plan))
        )

    def _is_current(self, plan: Plan) -> bool:
        is_alike = (self._renewals, self._twins) == (_renewals(plan), plan.twins)
        return is_alike and self.copy is not None and self.copy.is_current()

    def carried_if_current(self) -> list[Any] | None:
        """None if the Dataset has changed, so that these workers will be replaced."""
        return self.carried if self.carried and (not self.copy or self.copy.is_current()) else None

    def finish_owed(self, timeout: float) -> list[tuple[int, WorkerState]]:
        """Wait for those batches. Returns each one's worker, and its generators' states."""
        for job in self.owed:
            deadline = perf_counter() + timeout
            while not job.status:
                if timeout and perf_counter() >= deadline:
                    message = timed_out(timeout, self.executor.describe(job))
                    self.close()
                    raise RuntimeError(message)
                self.executor.poll(max(deadline - perf_counter(), 0) if timeout else None)
        owed, self.owed = self.owed, []
        if self._options.torch_rng and {Status.ENDED, Status.DONE} <= {job.status for job in owed}:
            # How far torch's other workers would have read depends on when it learnt of that end.
            warn_inexact("the generators after a break, as one worker had run out of samples")
        for job in owed:
            self.executor.cancel(job)
        return [job.worker_state for job in owed if job.worker_state]

    def drop_ahead(self) -> None:
        while self.ahead:
            self.executor.cancel(self.ahead.pop())

    def close(self) -> None:
        self.carried = None
        self.ahead.extend(self.owed)
        self.drop_ahead()
        self.executor.close()


def _renewals(plan: Plan) -> int:
    return plan.work.cache_client.renewals if plan.work.cache_client else 0
