"""The process executor: carries parts to worker processes, and replaces those that die.

It has no thread of its own. Each worker holds a short queue, so all stay busy during the step.
"""

import pickle
import time
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from stoker.errors import add_note
from stoker.memory.arena import Arena, Block
from stoker.notices import warn
from stoker.order.stateful.datasets import has_map_state
from stoker.plan.plan import Plan
from stoker.run.executors.base import BaseExecutor, Crash, ExecutorArguments, Part, Share
from stoker.run.executors.environment import Environment
from stoker.run.executors.messages import IDLE, Reply
from stoker.run.executors.perform import name_at
from stoker.run.executors.processes import launch
from stoker.run.executors.processes.child import Child
from stoker.run.executors.processes.serve import CANCELLED_UP_TO, ProcessSetup
from stoker.run.executors.protocol import Job, Resume, Status, WorkerState
from stoker.run.executors.transport import rebuild_error, unpack
from stoker.state.proxies import ContainerProxies

_SMALL_FIELD_BYTES = 1 << 20


class ProcessExecutor(BaseExecutor):
    def __init__(self, arguments: ExecutorArguments) -> None:
        options, self._reach = arguments.options, arguments.plan.reach
        self._arena, self._context = arguments.arena(), launch.context_for(options.context)
        self._setup = _setup_for(arguments, self._arena)
        # Code that knows which worker it is in gets the same batches there as under torch.
        knows_worker = options.stream or options.custom_init or options.draws_in_workers
        knows_worker = knows_worker or has_map_state(arguments.plan.work.dataset)
        knows_worker = (knows_worker or "get_worker_info" in self._reach.names) and not options.auto
        self._takes_turns = knows_worker and options.in_order
        self._board = self._arena.mapping.view(self._setup.board).view(np.int64)
        self._board[CANCELLED_UP_TO] = self._turn_offset = 0
        self._children: dict[int, Child] = {}
        self._ended: set[int] = set()  # the workers whose streams have run out
        self._resume_from: dict[int, WorkerState | None] = {}
        self._draws: dict[int, WorkerState | None] = {}  # the latest, for a worker's replacement
        super().__init__(arguments, may_split=not knows_worker)

    @property
    def idle(self) -> int:
        busy = sum(not child.is_idle for child in self._children.values())
        return 0 if self._backlog else max(self.count - busy, 0)

    @property
    def exhausted(self) -> bool:
        return len(self._ended) == self.count

    def begin_epoch(self, plan: Plan, base_seed: int, resume: Resume | None = None) -> None:
        super().begin_epoch(plan, base_seed)
        states, self._turn_offset = resume or ((), 0)
        self._ended.clear()
        if states:
            self._resume_from = dict(enumerate(states))
            self._draws = {} if self._setup.stream else dict(self._resume_from)

    def start(self) -> None:
        for number in range(self.count):
            if number not in self._children:
                self._start(number)

    def submit(self, job: Job, ways: int) -> None:
        worker = None
        if self._takes_turns:
            while (worker := (job.turn + self._turn_offset) % self.count) in self._ended:
                self._turn_offset += 1
        self._add(job, Share(job.task.positions, ways, worker))
        self._dispatch()

    def poll(self, timeout: float | None) -> None:
        for child in Child.with_messages(self._children.values(), timeout):
            try:
                reply = child.receive()
            except (EOFError, OSError):
                self._replace_dead(child)
            else:
                if reply:
                    self._receive(child.number, child.parts.popleft(), reply)
        for child in list(self._children.values()):
            if child.hung_at_start():
                self._replace_hung(child)
            elif child.number >= self.count and child.is_idle:
                self._stop([child])
        self._dispatch()

    def describe(self, job: Job) -> str:
        for child in self._children.values():
            if any(part.job is job for part in child.parts):
                position = int(self._board[child.number])
                what = name_at(child.parts[0].job.task, position)
                what = "the IterableDataset" if self._setup.stream and position != IDLE else what
                return f"Worker {child.number} is in {what}.\n{child.stack()}".rstrip()
        return ""

    def _await_reply(self, part: Part, seconds: float) -> Reply | None:
        (child,) = (child for child in self._children.values() if part in child.parts)
        try:
            return child.read_ahead_to(part, seconds)
        except (EOFError, OSError):
            # The next `poll` finds that it has died, and replaces it.
            return Reply(Status.FAILED)

    def _open(self, part: Part, reply: Reply) -> Any:
        arena, content = self._arena, reply.content
        memory, copies = content.memory_in(arena.mapping), arena.is_crowded
        lease: list[NDArray[np.uint8]] = []

        def fetch(span: slice) -> "NDArray[np.uint8]":
            # A small field, such as the labels, is often kept, and must not hold the whole block.
            if copies or span.stop - span.start < min(content.size // 8, _SMALL_FIELD_BYTES):
                return memory[span].copy()  # type: ignore[no-any-return]
            if not lease:
                lease.append(arena.lease(content.memory, content.size))
                part.block = None  # the lease gives it back
            return lease[0][span]

        value = unpack(content, memory, self._setup.classes, fetch)
        return rebuild_error(*value) if reply.status is Status.RAISED else value

    def _interrupt(self) -> None:
        self._board[CANCELLED_UP_TO] = self._serial

    def _free_block(self, block: Block) -> None:
        self._arena.give_back(block)

    def _shut_down(self) -> None:
        children = list(self._children.values())
        self._stop(children)
        for part in (part for child in children for part in child.parts):
            self._take_back(part)
        self._arena.boards.append(self._setup.board)
        self._arena.trim(keep=2 * self.count + 4)

    def _dispatch(self) -> None:
        while self._backlog and (child := self._choose(part := self._backlog[0])):
            part.block = part.block or self._arena.take(self._estimates.batch_bytes)
            request = self._request(part, self._resume_from.get(child.number))
            try:
                message = pickle.dumps(request, pickle.HIGHEST_PROTOCOL)
            except (pickle.PicklingError, AttributeError):
                message = cloudpickle.dumps(request)
            child.send(self._take(), message)

    def _choose(self, part: Part) -> Child | None:
        children = self._children
        if isinstance(part.affinity, int):
            return children.get(part.affinity) or self._start(part.affinity)
        if self.exhausted:
            return next(iter(children.values()))
        usable = [
            child
            for number, child in children.items()
            if number < self.count and number not in self._ended and child.may_take(part)
        ]
        best = min(usable, key=lambda child: len(child.parts), default=None)
        if best is None or best.parts:
            unused = next((n for n in range(self.count) if n not in children), None)
            if unused is not None:
                return self._start(unused)
        return best

    def _start(self, number: int) -> Child:
        began = time.perf_counter()
        self._board[number] = IDLE
        child = self._children[number] = Child(self._context, number, self._setup)
        self._estimates.start_seconds = time.perf_counter() - began
        return child

    def _receive(self, worker: int, part: Part, reply: Reply) -> None:
        if reply.reseeded and worker == 0:
            self._notices.compare_reseeded(self._setup.base_seed, reply.reseeded)
        if reply.state:
            part.job.worker_state = (worker, reply.state)
            if not self._setup.stream:
                self._draws[worker] = reply.state
        if part in part.job.parts:
            self._resume_from.pop(worker, None)
            if reply.status is Status.ENDED:
                self._ended.add(worker)
        self._accept(part, reply)

    def _replace_dead(self, child: Child) -> None:
        """Its successor starts when there is a part for it."""
        crash = child.crash(int(self._board[child.number]))
        self._remove(child, crash)
        if self._setup.stream and child.number not in self._ended:
            raise RuntimeError(
                f"{crash.summary} Worker {child.number}'s place in the IterableDataset is lost. "
                "It cannot be replayed safely: start the epoch again."
            )

    def _replace_hung(self, child: Child) -> None:
        """It has run nothing, so even a stream loses nothing."""
        child.kill()
        self._remove(child, None)
        is_news = child.method not in launch.hung_methods
        launch.hung_methods.add(child.method)
        self._context = launch.context_for(self._context)
        message = (
            f"A DataLoader worker hung as it was started by {child.method}, usually because a "
            "library's threads or locks do not survive that. Workers now start by "
            f"{self._context.get_start_method()}."
        )
        try:
            if self._setup.environment is None:
                environment = Environment(self._reach)
                self._setup = replace(self._setup, proxies=None, environment=environment)
            self._start(child.number)
        except Exception as error:
            # Perhaps only a fork can carry this Dataset, and the next one may not hang.
            launch.hung_methods.discard(child.method)
            add_note(error, message)
            raise
        if is_news:
            warn(message)

    def _remove(self, child: Child, crash: Crash | None) -> None:
        """Let go of a worker that has ended. Only the part that it was at can have killed it."""
        self._stop([child])
        self.restarts += 1
        if draws := self._draws.get(child.number):
            self._resume_from[child.number] = draws
        # That is its first, unless its last replies were lost with it, as they can be on Windows.
        suspects = [part for part in child.parts if crash and crash.position in part.positions]
        for part in reversed(child.parts):
            self._retry(part, crash if part is (suspects or child.parts)[0] else None)

    def _stop(self, children: list[Child]) -> None:
        for child in children:
            del self._children[child.number]
        Child.stop_all(children)


def _setup_for(arguments: ExecutorArguments, arena: Arena) -> ProcessSetup:
    plan, options, count, base_seed, spot_check, *_ = arguments
    found, auto = plan.reach, options.auto
    if plan.work.cache_client:
        plan.work.cache_client.open()
    as_it_is = plan.choice.traits.unknown and plan.choice.writer is None
    setup = ProcessSetup(
        work=replace(plan.work, as_it_is=as_it_is and not plan.in_background, twins=plan.twins),
        count=count,
        base_seed=base_seed,
        init=None if auto else options.init,
        auto=auto,
        spot_check=spot_check.for_worker(),
        mapping=arena.mapping,
        board=arena.take_board(),
        stream=options.stream,
        drop_last=options.drop_last,
        keeps_streams=options.keeps_streams,
    )
    if not launch.forks(options.context):
        return replace(setup, environment=Environment(found))
    shared = next((hazard for hazard in found.hazards if hazard.shares_offset), None)
    if shared and not options.custom_init and (count > 1 or not options.persistent):
        warn(
            f"{shared}. Forked workers share its file offset, so they can read each other's "
            'data. Open it in __getitem__ or in worker_init_fn, or use num_workers="auto".'
        )
    # A Dataset's `state_dict` must find its own containers.
    may_pack = not (options.stream or (has_map_state(plan.work.dataset) and not auto))
    proxies = ContainerProxies(found, watching=auto, packing=may_pack)
    return replace(setup, classes=found.classes, proxies=proxies)
