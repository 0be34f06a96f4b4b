"""The process executor: hands parts to workers, takes their replies, and replaces the dead.

It has no thread of its own. Each worker holds a short queue, so all stay busy during the step.
"""

import os
import pickle
import sys
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from stoker.errors import add_note
from stoker.memory.arena import Arena
from stoker.notices import Notices
from stoker.plan.errors import Skipped, sample_name
from stoker.run.executors.environment import Environment
from stoker.run.executors.jobs import Job, Mode, Part, Status, split
from stoker.run.executors.messages import ABANDONED, IDLE, Order, Reply, Setup, rebuild_error
from stoker.run.executors.processes import launch
from stoker.run.executors.processes.child import Child, Death
from stoker.run.executors.transport import Parcel, unpack

_MAX_CRASHES = 3
_SMALL_FIELD_BYTES = 1 << 20


class Processes:
    def __init__(
        self,
        context: Any,
        setup: Setup,
        arena: Arena,
        pinned: bool,
        ambient: Callable[[], Environment],
    ) -> None:
        """With `pinned`, batches go round the workers whole and in turn, as in torch.

        `ambient` is called if workers that were to be forked have to start another way.
        """
        self._ambient = ambient
        self.count = setup.count
        self.restarts = 0
        self.start_seconds = 0.0
        self.batch_bytes: int | None = None
        self.splits = not (pinned or setup.stream)
        self._context, self._setup, self._arena, self._pinned = context, setup, arena, pinned
        self._owner = os.getpid()
        self._board = setup.mapping.view(setup.board).view(np.int64)
        self._children: dict[int, Child] = {}
        self._backlog: deque[Part] = deque()
        self._crashes: Counter[tuple[Job, int]] = Counter()
        self._faulted: set[Job] = set()
        self._ended: set[int] = set()
        self._turn = self._passes = self._serial = 0
        self._board[ABANDONED] = 0
        self._stream = (0, setup.base_seed)
        self._closed = False
        self._places: dict[int, Any] = {}
        self._draws: dict[int, Any] = {}  # each worker's generators, after its latest batch
        self.notices = Notices()

    def begin_epoch(self, base_seed: int) -> None:
        self._passes += 1
        self._stream = (self._passes, base_seed)
        self._ended.clear()

    def resume(self, places: list[Any], turn: int) -> None:
        """Have each worker's stream go on from its place, where it has one."""
        self._places, self._turn = dict(enumerate(places)), turn
        self._draws = {} if self._setup.stream else dict(self._places)

    def restart_turns(self, after: int = 0) -> None:
        self._turn = after

    def abandon(self) -> None:
        """Have the workers break off all that they have been given, at the next sample."""
        if not self._closed:
            self._board[ABANDONED] = self._serial

    @property
    def exhausted(self) -> bool:
        """Whether every worker's stream has run out."""
        return len(self._ended) == self.count

    @property
    def idle(self) -> int:
        busy = sum(1 for child in self._children.values() if not child.is_idle)
        return 0 if self._backlog else max(self.count - busy, 0)

    def submit(self, job: Job, ways: int) -> None:
        job.parts = split(job, ways if self.splits else 1)
        if self._setup.stream:
            job.parts[0].mode = Mode.STREAM
        if self._pinned:
            while self._turn % self.count in self._ended:
                self._turn += 1
            job.parts[0].worker, self._turn = self._turn % self.count, self._turn + 1
        self._backlog.extend(job.parts)
        self._dispatch()

    def start_all(self) -> None:
        for number in range(self.count):
            if number not in self._children:
                self._start(number)

    def poll(self, timeout: float | None) -> None:
        """Take the replies that are there, waiting up to `timeout` for the first."""
        for child in Child.with_messages(self._children.values(), timeout):
            try:
                reply = child.receive()
            except (EOFError, OSError):
                self._bury(child)
            else:
                if reply:
                    self._accept(child, child.answered(), reply)
        for child in list(self._children.values()):
            if child.hung_at_start():
                self._replace_hung(child)
            elif child.number >= self.count and child.is_idle:
                self._stop([child])
        self._dispatch()

    def open(self, job: Job) -> Any:
        """The batch or the exception of a job that is DONE or RAISED."""
        parcel: Parcel = job.value
        arena = self._arena
        lease: list[NDArray[np.uint8]] = []
        job.value, copies = None, arena.is_crowded

        def fetch(place: slice) -> "NDArray[np.uint8]":
            assert parcel.block
            # A small field, such as the labels, is often kept, and must not hold the whole block.
            if copies or place.stop - place.start < min(parcel.size // 8, _SMALL_FIELD_BYTES):
                return arena.mapping.view(parcel.block)[place].copy()
            if not lease:
                lease.append(arena.lease(parcel.block, parcel.size))
            return lease[0][place]

        try:
            value = unpack(parcel, arena.mapping, self._setup.classes, fetch)
        finally:
            if parcel.block and not lease:
                arena.give_back(parcel.block)
        return rebuild_error(*value) if job.status is Status.RAISED else value

    def cancel(self, job: Job) -> None:
        job.status = Status.FAILED
        if isinstance(job.value, Parcel) and job.value.block:
            self._arena.give_back(job.value.block)
        job.value = None
        self._retire(job)

    def describe(self, job: Job) -> str:
        """Say which sample keeps a job waiting, and where. The worker is of no use afterwards."""
        for child in self._children.values():
            if any(part.job is job for part in child.parts):
                what = _what(child.parts[0], int(self._board[child.number]))
                return f"Worker {child.number} is in {what}.\n{child.stack()}".rstrip()
        return ""

    def close(self) -> None:
        if self._closed or os.getpid() != self._owner:
            return
        self._closed = True
        children = list(self._children.values())
        self._stop(children)
        unfinished = [*self._backlog, *(part for child in children for part in child.parts)]
        for part in unfinished:
            self._release(part)
            self.cancel(part.job)
        self._arena.boards.append(self._setup.board)
        self._arena.trim(keep=2 * self.count + 4)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        # By then the modules that closing needs may be gone, and workers end with their parent.
        if not is_finalizing():
            self.close()

    def _dispatch(self) -> None:
        while self._backlog:
            part = self._backlog[0]
            child = self._choose(part)
            if child is None:
                return
            if part.block is None:
                part.block = self._arena.take(self.batch_bytes)
            message = self._order(part, self._places.get(child.number))
            if not child.has_room_for(message):
                return
            self._backlog.popleft()
            child.send(part, message)
            if part.mode is Mode.JOIN:
                self._free_worker(part.job)
            elif part.mode is Mode.LOAD and part is part.job.parts[0]:
                child.kept_for = child.kept_for or part.job

    def _choose(self, part: Part) -> Child | None:
        children = self._children
        if part.worker is not None:
            return children.get(part.worker) or self._start(part.worker)
        if self.exhausted:
            return next(iter(children.values()))
        usable = [
            child
            for number, child in children.items()
            if number < self.count
            and number not in self._ended
            and child.kept_for in (None, part.job)
            and (child.kept_for is None or part.mode is Mode.JOIN or not child.parts)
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
        self.start_seconds = time.perf_counter() - began
        return child

    def _order(self, part: Part, place: dict[str, Any] | None) -> bytes:
        job = part.job
        loaded = tuple(p.result for p in job.parts[:-1]) if part.mode is Mode.JOIN else ()
        omit = frozenset(each.position for each in job.skipped if each.crashed)
        faulted = job in self._faulted
        self._serial += 1
        order = Order(
            self._serial,
            part.mode,
            part.task,
            part.block,
            loaded,
            omit,
            faulted,
            self._stream,
            place,
        )
        try:
            return pickle.dumps(order, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError):
            return bytes(cloudpickle.dumps(order))

    def _accept(self, child: Child, part: Part, reply: Reply) -> None:
        job = part.job
        for notice in reply.notices:
            self.notices.give(*notice)
        if reply.reseeded and child.number == 0:
            self.notices.compare_reseeded(self._setup.base_seed, reply.reseeded)
        if reply.place and not self._setup.stream:
            job.place = (child.number, reply.place)
            self._draws[child.number] = reply.place
        if part not in job.parts:
            return self._release(part)
        self._places.pop(child.number, None)
        job.add_cost(reply.cost)
        if cache_client := self._setup.work.cache_client:
            cache_client.count(*reply.lookups)
        if reply.status is Status.DONE:
            share = len(job.task.positions) / max(len(part.task.positions), 1)
            self.batch_bytes = max(self.batch_bytes or 0, int(reply.content.size * share))
            job.skipped += reply.skipped
            job.place = (child.number, reply.place) if reply.place else None
        elif reply.status is Status.ENDED:
            self._ended.add(child.number)
        if part.mode is Mode.LOAD and reply.status is Status.DONE:
            part.result = reply.content
            if all(each.result for each in job.parts):
                job.parts.append(Part(job, Mode.JOIN, job.task))
                self._backlog.appendleft(job.parts[-1])
        elif part.mode is Mode.LOAD and reply.status is Status.UNFIT:
            # Samples that cannot be sent may still collate into a batch that can.
            self.splits = False
            self._redo_whole(job)
        elif part.mode is Mode.LOAD and any(
            not p.result for p in job.parts[: job.parts.index(part)]
        ):
            # An earlier sample may fail too, and its error is the one to raise.
            self._redo_whole(job)
        else:
            if isinstance(reply.content, Parcel):
                part.block = None
            self._finish(job, reply.status, reply.content)

    def _redo_whole(self, job: Job) -> None:
        self._retire(job)
        job.skipped = [each for each in job.skipped if each.crashed]
        job.parts = split(job, 1)
        self._backlog.appendleft(job.parts[0])

    def _finish(self, job: Job, status: Status, value: Any) -> None:
        job.status, job.value = status, value
        self._retire(job)

    def _retire(self, job: Job) -> None:
        """Drop a job's parts. One that a worker still has keeps its block until the reply."""
        parts, job.parts = job.parts, []
        running = [part for child in self._children.values() for part in child.parts]
        joining = any(part.mode is Mode.JOIN and part in running for part in parts)
        for part in parts:
            if part in self._backlog:
                self._backlog.remove(part)
            if joining:
                parts[-1].result = parts[:-1]
            elif part not in running:
                self._release(part)
        self._free_worker(job)
        self._faulted.discard(job)
        for key in [key for key in self._crashes if key[0] is job]:
            del self._crashes[key]

    def _release(self, part: Part) -> None:
        if part.block:
            self._arena.give_back(part.block)
        if part.mode is Mode.JOIN:
            for loaded in part.result or ():
                self._release(loaded)
        part.block = part.result = None

    def _free_worker(self, job: Job) -> None:
        for child in self._children.values():
            if child.kept_for is job:
                child.kept_for = None

    def _replace_hung(self, child: Child) -> None:
        """It has run nothing, so even a stream loses nothing."""
        child.kill()
        self._take_back(child)
        is_news = child.method not in launch.hung_methods
        launch.hung_methods.add(child.method)
        self._context = launch.context_for(self._context)
        message = (
            f"A DataLoader worker hung as it was started by {child.method}, usually because a "
            "library's threads or locks do not survive that. Workers now start by "
            f"{self._context.get_start_method()}."
        )
        try:
            if self._setup.ambient is None:
                self._setup = replace(self._setup, proxies=None, ambient=self._ambient())
            self._start(child.number)
        except Exception as error:
            # Perhaps only a fork can carry this Dataset, and the next one may not hang.
            launch.hung_methods.discard(child.method)
            add_note(error, message)
            raise
        if is_news:
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _take_back(self, child: Child) -> list[Part]:
        """Let go of a worker that has ended, and queue its parts again."""
        self._stop([child])
        self.restarts += 1
        if draws := self._draws.get(child.number):
            self._places[child.number] = draws
        parts = list(child.parts)
        for part in reversed(parts):
            if part in part.job.parts:
                self._backlog.appendleft(part)
            else:
                self._release(part)
        return parts

    def _bury(self, child: Child) -> None:
        position, death = int(self._board[child.number]), child.death()
        parts = self._take_back(child)
        if death.faulted:
            self._faulted.update(part.job for part in parts[:1] if part in part.job.parts)
        if self._setup.stream and child.number not in self._ended:
            raise RuntimeError(
                f"{death.summary} Worker {child.number}'s place in the IterableDataset is lost. "
                "It cannot be replayed safely: start the epoch again."
            )
        if parts and parts[0] in parts[0].job.parts:
            self._count_crash(parts[0], position, death)

    def _count_crash(self, part: Part, position: int, death: Death) -> None:
        job, how = part.job, death.cause
        self._crashes[job, position] += 1
        # Deaths outside any sample are the machine's doing, unless they never stop.
        if self._crashes[job, position] < _MAX_CRASHES * (4 if position == IDLE else 1):
            return
        if self._setup.work.skip_errors and position in part.task.positions:
            index = _index_at(part, position)
            job.skipped.append(
                Skipped(index, f"it crashed its worker ({how})", None, position, True)
            )
            self._faulted.discard(job)
        else:
            error = RuntimeError(
                f"{death.summary} A worker died {self._crashes[job, position]} times ({how}) in "
                f"{_what(part, position)}. SIGKILL usually means too little memory. To debug it, "
                'load it with num_workers=0; to drop such samples, pass on_error="skip".'
            )
            self._finish(job, Status.FAILED, error)

    def _stop(self, children: list[Child]) -> None:
        for child in children:
            del self._children[child.number]
        Child.stop_all(children)


def _index_at(part: Part, position: int) -> Any:
    return list(part.task.index_list())[part.task.positions.index(position)]


def _what(part: Part, position: int) -> str:
    if position == IDLE:
        return "its start-up"
    if part.mode is Mode.STREAM:
        return "the IterableDataset"
    if position in part.task.positions:
        return sample_name(_index_at(part, position))
    return f"the batch of samples {part.task.index_list()!r:.200}"
