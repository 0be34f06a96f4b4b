"""The thread executor, for code that the user has declared thread-safe and not random."""

import atexit
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import torch

from stoker.kernels.intraop import keep_this_thread_single
from stoker.memory.limits import cores
from stoker.plan.errors import sample_name
from stoker.plan.plan import Plan
from stoker.run.executors.jobs import Job, Mode, Part, Status, bytes_in, perform, split
from stoker.run.timing import Stopwatch

_EXIT_SECONDS = 2.0

_threads: "weakref.WeakKeyDictionary[threading.Thread, Any]" = weakref.WeakKeyDictionary()


@atexit.register
def _end_threads() -> None:
    """A daemon thread that is inside torch when Python ends aborts the process."""
    threads, deadline = list(_threads.items()), time.monotonic() + _EXIT_SECONDS
    for _, (pool, inbox) in threads:
        if pool():
            pool().close()
        inbox.put(None)
    for thread, _ in threads:
        thread.join(max(deadline - time.monotonic(), 0))


class Threads:
    restarts = 0
    start_seconds = 1e-3
    exhausted = False
    splits = True

    def __init__(self, make_plan: Callable[[], Plan | None], count: int) -> None:
        self.count = count
        self.batch_bytes: int | None = None
        self._make_plan = make_plan
        self._inbox: SimpleQueue[Part | None] = SimpleQueue()
        self._outbox: SimpleQueue[tuple[Part, Status, Any, Any, Any]] = SimpleQueue()
        self._running: dict[int, tuple[Part, Plan | None]] = {}
        self._jobs: set[Job] = set()
        self._started = self._pending = 0
        self._most = sys.maxsize

    def begin_epoch(self, base_seed: int) -> None:
        """Threads keep nothing from one epoch to the next."""

    def restart_turns(self, after: int = 0) -> None:
        """Any thread takes any part."""

    def abandon(self) -> None:
        """Threads pass over the parts of a cancelled job as they come to them."""

    @property
    def idle(self) -> int:
        return max(min(self.count, self._most) - self._pending, 0)

    def start_all(self) -> None:
        """At the limit on threads, those that did start do the work. Raises if there is none."""
        while self._started < min(self.count, self._most):
            arguments = (self._make_plan(), self._inbox, self._outbox, self._running)
            # Daemons, so that a sample that hangs cannot keep the program from ending.
            name, grad = "stoker-worker", torch.is_grad_enabled()
            thread = threading.Thread(None, _serve, name, (*arguments, grad), daemon=True)
            try:
                thread.start()
            except RuntimeError:
                if not self._started:
                    raise
                self._most = self._started
            else:
                _threads[thread] = (weakref.ref(self), self._inbox)
                self._started += 1
        while self._started > self.count:
            self._inbox.put(None)
            self._started -= 1

    def submit(self, job: Job, ways: int) -> None:
        self.start_all()
        self._jobs.add(job)
        job.parts = self._parts_of(job, ways)
        self._pending += len(job.parts)
        for part in job.parts:
            self._inbox.put(part)

    def _parts_of(self, job: Job, ways: int) -> list[Part]:
        return split(job, ways)

    def poll(self, timeout: float | None) -> None:
        try:
            self._accept(*self._outbox.get(timeout != 0, timeout))
            while True:
                self._accept(*self._outbox.get_nowait())
        except Empty:
            pass

    def open(self, job: Job) -> Any:
        value, job.value = job.value, None
        return value

    def cancel(self, job: Job) -> None:
        job.status, job.value = Status.FAILED, None
        self._jobs.discard(job)

    def describe(self, job: Job) -> str:
        for thread, (part, plan) in list(self._running.items()):
            if plan is None and part.job is job:
                return f"A thread is reading the files of {sample_name(part.task.index_list())}."
            position = plan.plain.current[0] if plan else -1
            if part.job is job and position in part.task.positions:
                index = list(part.task.index_list())[part.task.positions.index(position)]
                stack = "".join(traceback.format_stack(sys._current_frames().get(thread)))
                return f"A thread is in {sample_name(index)}.\n{stack}".rstrip()
        return ""

    def close(self) -> None:
        for job in list(self._jobs):
            self.cancel(job)
        self.count = 0
        self.start_all()

    def __del__(self) -> None:
        self.close()

    def _accept(self, part: Part, status: Status, value: Any, cost: Any, skipped: Any) -> None:
        self._pending -= part.mode is not Mode.JOIN
        job = part.job
        if job.status:
            return
        job.add_cost(cost)
        job.skipped += skipped
        if status is Status.DONE:
            share = len(job.task.positions) / max(len(part.task.positions), 1)
            self.batch_bytes = max(self.batch_bytes or 0, int(bytes_in(value) * share))
        if part.mode is not Mode.LOAD:
            job.status, job.value, job.parts = status, value, []
            self._jobs.discard(job)


class Drafters(Threads):
    """Threads that write whole batches of the current plan."""

    def __init__(self, plan: Plan, count: int) -> None:
        super().__init__(lambda: None, count)
        self.plan = plan
        if plan.work.cache_client:
            plan.work.cache_client.open()

    def _parts_of(self, job: Job, ways: int) -> list[Part]:
        call = partial(self.plan.draft, job.task, ways if ways == 1 else min(ways, cores()))
        return [Part(job, Mode.BATCH, job.task, call=call)]


def _serve(plan: Plan | None, inbox: Any, outbox: Any, running: dict[int, Any], grad: bool) -> None:
    keep_this_thread_single()
    torch.set_grad_enabled(grad)
    stopwatch, thread = Stopwatch(), threading.get_ident()
    while (part := inbox.get()) is not None:
        while part is not None:
            running[thread] = (part, plan)
            stopwatch.start()
            status, value = _attempt(plan, part)
            del running[thread]
            outbox.put((part, status, value, stopwatch.stop(), plan.take_skipped() if plan else []))
            # The thread that loads a batch's last part collates it, ahead of the queue.
            part, value = _join_after(part, status, value), None


_joining = threading.Lock()


def _join_after(part: Part, status: Status, value: Any) -> Part | None:
    if part.mode is not Mode.LOAD:
        return None
    with _joining:
        part.result = (status, value)
        complete = all(each.result for each in part.job.parts)
    return Part(part.job, Mode.JOIN, part.job.task) if complete else None


def _attempt(plan: Any, part: Part) -> tuple[Status, Any]:
    if part.job.status:
        return Status.FAILED, None
    results = [each.result for each in part.job.parts] if part.mode is Mode.JOIN else []
    for status, value in results:
        if status is not Status.DONE:
            return status, value
    try:
        if part.call:
            return Status.DONE, part.call()
        return Status.DONE, perform(plan, part.mode, part.task, [value for _, value in results])
    except BaseException as error:
        return Status.RAISED, error
