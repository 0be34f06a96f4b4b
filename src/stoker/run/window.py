"""The one ordered window of tasks in flight."""

from collections import deque
from time import perf_counter

from stoker.order.tasks import Cursor, Task
from stoker.run.executors.jobs import Job, Status
from stoker.run.executors.pool import WorkerPool, timed_out
from stoker.run.options import Options

# How far the window may stretch while one slow sample holds up its head.
_STRETCH = 8
# A shorter batch is not worth splitting: the parts take two more hand-overs.
_SPLIT_SECONDS = 3e-3


class Tasks:
    """A cursor, with room to put tasks back."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.returned: deque[Task] = deque()

    @property
    def finished(self) -> bool:
        return self.cursor.finished and not self.returned

    def take(self) -> Task | None:
        while self.returned and self.returned[-1].withdrawn:
            self.returned.pop()
        return self.returned.popleft() if self.returned else self.cursor.take()


class Window:
    def __init__(
        self, pool: WorkerPool, tasks: Tasks, options: Options, batch_seconds: float | None
    ) -> None:
        self.pool = pool
        self.jobs: deque[Job] = deque()
        self.adopted = self.peak_bytes = 0
        self._pool, self._tasks, self._options = pool.pool, tasks, options
        self._batch_seconds = batch_seconds
        self._fresh = True
        self._guess: Cursor | None = None
        self._turns = 0
        self._pool.restart_turns(after=len(pool.ahead))
        tasks.cursor.may_withdraw = options.in_order

    def fill(self, stretch: int = 1) -> None:
        pool, ahead = self._pool, self.pool.ahead
        while not pool.exhausted and (
            len(self.jobs) < self._capacity(stretch) or (ahead and not self._guess)
        ):
            if len(self.jobs) >= self._capacity(1) and not (pool.idle or ahead):
                break
            if (task := self._tasks.take()) is None:
                break
            if ahead and ahead[0].task.same_as(task):
                self.jobs.append(ahead.popleft())
                self.adopted += 1
            else:
                if ahead:
                    self._drop_wrong_guess()
                self.jobs.append(Job(task))
                pool.submit(self.jobs[-1], self._ways())
            self._fresh, self._turns = False, self._turns + 1
        while self._guess and len(self.jobs) + len(ahead) < self._capacity(1):
            if (task := self._guess.take()) is None:
                break
            ahead.append(Job(task))
            pool.submit(ahead[-1], 1)
        self.peak_bytes = max(
            self.peak_bytes, (len(self.jobs) + len(ahead)) * (pool.batch_bytes or 0)
        )

    def fill_unawaited(self) -> None:
        """Fill it with whole batches, as the calling thread is busy with the one before them."""
        self._fresh = False
        self.fill()

    def look_ahead(self, guess: Cursor | None) -> None:
        """Go on into the next epoch, as far as `guess` knows it, in place of any earlier guess."""
        ahead = self.pool.ahead
        first = guess and guess.take()
        if first and ahead and ahead[0].task.same_as(first):
            return
        if ahead:
            self._drop_wrong_guess()
        self._guess = guess
        if first:
            self._pool.restart_turns()
            ahead.append(Job(first))
            self._pool.submit(ahead[0], 1)
            self.fill()

    def next_job(self) -> Job | None:
        """Wait for the next finished job. None if the window is empty."""
        self._drop_withdrawn()
        self.fill()
        began, timeout = perf_counter(), self._options.timeout
        self._pool.poll(0)
        while self.jobs:
            if (job := self._take_finished()) is not None:
                if job.status is not Status.ENDED:
                    return job
                # Another worker's stream takes the turn of the one that has run out.
                self._tasks.cursor.pull()
                self.fill()
                continue
            waited = perf_counter() - began
            if timeout and waited >= timeout:
                return self._time_out()
            # Only a batch that is overdue stretches the window, so prefetch_factor holds otherwise.
            overdue = self._batch_seconds is not None and waited > 2 * self._batch_seconds
            self.fill(_STRETCH if overdue else 1)
            limits = [timeout - waited] if timeout else []
            if self._batch_seconds is not None and not overdue:
                limits.append(2 * self._batch_seconds - waited + 1e-3)
            self._pool.poll(min(limits, default=None))
            self._learn()
        return None

    def recall(self) -> None:
        """Take every task back, to run somewhere else."""
        while self.jobs:
            job = self.jobs.pop()
            self._pool.cancel(job)
            self._tasks.returned.appendleft(job.task)

    def submit_the_rest(self) -> list[Job]:
        """Every job that has been asked of the sampler and not handed over. They stay running."""
        while not self._pool.exhausted and (task := self._tasks.take()):
            self.jobs.append(Job(task))
            self._pool.submit(self.jobs[-1], 1)
        return list(self.jobs)

    def _drop_withdrawn(self) -> None:
        while self.jobs and self.jobs[-1].task.withdrawn:
            self._pool.cancel(self.jobs.pop())
            self._turns -= 1
            self._pool.restart_turns(after=self._turns)
            if not (self.jobs or self.pool.ahead):
                self._pool.abandon()

    def _take_finished(self) -> Job | None:
        self._learn()
        for job in self.jobs:
            if job.status:
                self.jobs.remove(job)
                return job
            if self._options.in_order:
                break
        return None

    def _learn(self) -> None:
        for job in self.jobs:
            if job.status is Status.DONE and not job.timed:
                job.timed, seconds = True, sum(job.cost)
                usual = self._batch_seconds or seconds
                self._batch_seconds = usual + (min(seconds, 2 * usual) - usual) / 4

    def _time_out(self) -> Job:
        job = self.jobs.popleft()
        where = self._pool.describe(job)
        self._pool.cancel(job)
        job.status, job.value = Status.HUNG, RuntimeError(timed_out(self._options.timeout, where))
        return job

    def _drop_wrong_guess(self) -> None:
        while self.pool.ahead:
            self._pool.cancel(self.pool.ahead.pop())
        if not self.jobs:
            self._pool.abandon()
        self._pool.restart_turns(after=len(self.jobs))

    def _capacity(self, stretch: int) -> int:
        pool = self._pool
        if pool.batch_bytes is None:
            # Nothing says yet how large a batch is; its first part will.
            return 1 if self.jobs and len(self.jobs[0].parts) > 1 else pool.count
        by_memory = max(self.pool.budget // max(pool.batch_bytes, 1), 1)
        return min(self._options.prefetch * pool.count * stretch, by_memory)

    def _ways(self) -> int:
        """A batch that the user is about to wait for is split over all workers."""
        awaited = self._fresh or (len(self.jobs) == 1 and not self._tasks.cursor.reads_ahead)
        worth_it = self._batch_seconds is None or self._batch_seconds > _SPLIT_SECONDS
        return self._pool.count if awaited and worth_it else 1
