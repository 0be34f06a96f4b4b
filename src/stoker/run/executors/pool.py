"""A pool of workers, with what is needed to tell whether it may serve another epoch."""

import os
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from time import perf_counter
from typing import Any

from stoker.compiler.spot_check import SpotCheck
from stoker.memory.arena import Arena
from stoker.memory.leases import Buffers
from stoker.memory.limits import available_bytes, cores, spare_descriptors
from stoker.plan.plan import Plan
from stoker.run.changes import WorkersCopy
from stoker.run.executors.environment import Environment
from stoker.run.executors.jobs import Job
from stoker.run.executors.messages import Setup
from stoker.run.executors.processes.executor import Processes
from stoker.run.executors.processes.launch import context_for
from stoker.run.executors.ray.connection import own_store_bytes
from stoker.run.executors.ray.executor import Actors
from stoker.run.executors.threads import Drafters, Threads
from stoker.run.options import Options
from stoker.state.proxies import ContainerProxies

# The share of the available memory that batches in flight may take.
_MEMORY_SHARE = 4
_DESCRIPTORS_A_WORKER, _DESCRIPTORS_LEFT_FREE = 4, 48
_FORKED_BYTES, _SPAWNED_BYTES = 64 << 20, 512 << 20

_worker_options = attrgetter(
    "workers", "threads", "ray", "drafts", "drop_last", "in_order", "init", "context"
)


def most_workers(options: Options) -> int:
    """The tuner's upper bound."""
    most = min(max(32, 4 * cores()), 128)
    if options.threads:
        return most
    each = _FORKED_BYTES if forks(options) else _SPAWNED_BYTES
    by_descriptors = (spare_descriptors() - _DESCRIPTORS_LEFT_FREE) // _DESCRIPTORS_A_WORKER
    return max(min(most, by_descriptors, available_bytes() // 2 // each), 0)


def forks(options: Options) -> bool:
    return bool(context_for(options.context).get_start_method() == "fork")


def timed_out(timeout: float, where: str) -> str:
    return f"DataLoader timed out after {timeout} seconds. {where}".rstrip()


class WorkerPool:
    def __init__(
        self,
        plan: Plan,
        options: Options,
        count: int,
        base_seed: int,
        arena: Callable[[], Arena],
        spot_check: SpotCheck,
    ) -> None:
        self.ahead: deque[Job] = deque()  # begun for the next epoch
        self.budget = available_bytes() // _MEMORY_SHARE
        self._process, self._renewals = os.getpid(), _renewals(plan)
        self._work, self._options = plan.work, options
        # Actors outlive their pool, and a new one finds out by itself whether to send the Dataset.
        copies = ((options.auto and not options.ray) or options.keeps_workers) and not (
            options.drafts or options.has_torchs_workers
        )
        plan.state.refresh()
        self.copy = WorkersCopy(plan.reach, options.keeps_workers) if copies else None
        # Workers that the user did not ask to keep, and that may outlive the epoch all the same.
        self.is_unasked = bool(self.copy and self.copy.can_be_proved and not options.threads)
        self.owed: list[Job] = []  # what torch's workers would finish after a `break`
        self._twins = plan.twins
        self.pool: Processes | Threads | Actors
        if options.drafts:
            self.pool = Drafters(plan, count)
        elif options.ray:
            self.pool = Actors(plan, options, count, base_seed, spot_check)
            self.budget = min(self.budget, own_store_bytes() // 2)
        elif options.threads:
            work, buffers = replace(plan.work, seeded=False, compile=False), Buffers()
            self.pool = Threads(lambda: Plan(work, spot_check, buffers, threads=1), count)
        else:
            self.pool = _processes(plan, options, count, base_seed, arena(), spot_check)

    def fits(self, plan: Plan, options: Options) -> bool:
        """Whether the workers still have what the loader has."""
        old, new = self._work, plan.work
        if self._process != os.getpid():
            return False
        if isinstance(self.pool, Drafters):
            # They copy nothing, and what they did ahead is checked as it is handed over.
            self.pool.plan = plan
            return _worker_options(options) == _worker_options(self._options)
        if isinstance(self.pool, Actors):
            self.pool.plan = plan
            if not (options.keeps_workers and self.pool.is_current()):
                return False
        return (
            (old.dataset is new.dataset and old.collate_fn is new.collate_fn)
            and (old.compile, old.skip_errors, old.cache_client, old.torch_rng)
            == (new.compile, new.skip_errors, new.cache_client, new.torch_rng)
            and _worker_options(options) == _worker_options(self._options)
            and (options.keeps_workers or self.is_unasked)
            and (options.has_torchs_workers or self._is_current(plan))
        )

    def _is_current(self, plan: Plan) -> bool:
        is_alike = (self._renewals, self._twins) == (_renewals(plan), plan.twins)
        return is_alike and self.copy is not None and self.copy.is_current()

    def finish_owed(self, timeout: float) -> list[tuple[int, Any]]:
        """Wait for those batches. Returns each one's worker, and its generators' states."""
        for job in self.owed:
            deadline = perf_counter() + timeout
            while not job.status:
                if timeout and perf_counter() >= deadline:
                    message = timed_out(timeout, self.pool.describe(job))
                    self.close()
                    raise RuntimeError(message)
                self.pool.poll(max(deadline - perf_counter(), 0) if timeout else None)
        owed, self.owed = self.owed, []
        for job in owed:
            self.pool.cancel(job)
        return [job.place for job in owed if job.place]

    def drop_ahead(self) -> None:
        while self.ahead:
            self.pool.cancel(self.ahead.pop())
        self.pool.abandon()

    def close(self) -> None:
        self.ahead.extend(self.owed)
        self.drop_ahead()
        self.pool.close()


def _renewals(plan: Plan) -> int:
    return plan.work.cache_client.renewals if plan.work.cache_client else 0


def _processes(
    plan: Plan, options: Options, count: int, base_seed: int, arena: Arena, spot_check: SpotCheck
) -> Processes:
    found, auto = plan.reach, options.auto
    if plan.work.cache_client:
        plan.work.cache_client.open()
    as_it_is = plan.choice.traits.unknown and plan.plain.dataset is plan.work.dataset
    setup = Setup(
        work=replace(plan.work, as_it_is=as_it_is and not plan.in_background, twins=plan.twins),
        mapping=arena.mapping,
        board=arena.take_board(),
        count=count,
        base_seed=base_seed,
        init=None if auto else options.init,
        auto=auto,
        stream=options.stream,
        drop_last=options.drop_last,
        spot_check=spot_check.for_worker(),
    )
    if forks(options):
        setup.classes = found.classes
        setup.proxies = ContainerProxies(found, watching=auto, packing=not options.stream)
        shared = next((hazard for hazard in found.hazards if hazard.shares_offset), None)
        if shared and not options.custom_init and (count > 1 or not options.persistent):
            warnings.warn(
                f"{shared}. Forked workers share its file offset, so they can read each other's "
                'data. Open it in __getitem__ or in worker_init_fn, or use num_workers="auto".',
                RuntimeWarning,
                stacklevel=2,
            )
    else:
        setup.ambient = Environment(found)
    # Code that knows which worker it is in gets the same batches there as under torch.
    personal = options.stream or options.custom_init or "get_worker_info" in found.names
    personal |= options.draws_in_workers
    pinned = personal and not auto and options.in_order
    pool = Processes(context_for(options.context), setup, arena, pinned, lambda: Environment(found))
    pool.notices = spot_check.notices
    pool.splits &= not plan.plain.whole and (auto or not personal)
    return pool
