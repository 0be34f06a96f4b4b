"""One epoch's batches: moves each task through the window, or the calling thread, in order."""

from collections.abc import Callable
from threading import get_ident
from typing import Any

from stoker.order.tasks import Task
from stoker.plan.plain import EmptyBatch
from stoker.ranges import stage
from stoker.run.auto.scaler import AutoScaler
from stoker.run.executors.inline import InlineExecutor
from stoker.run.executors.protocol import Executor, Job, Peek, Status
from stoker.run.stats import SkipLog
from stoker.run.workers import EpochWorkers


class Batches:
    def __init__(self, workers: EpochWorkers, skip_log: SkipLog) -> None:
        self.samples = 0
        self._workers, self._skip_log = workers, skip_log
        self._cursor, self._progress = workers.epoch.cursor, workers.epoch.progress
        self._thread = workers.resources.home.ident
        self._scaler: AutoScaler | None = None
        self._direct: Callable[[Task], Any] | None = None
        self._started = self._complete = False
        # torch starts workers at iter(), and without them reads nothing before the first next().
        if workers.options.workers:
            self._start()

    def next(self) -> Any:
        if not self._started:
            self._start()
        if get_ident() != self._thread:
            self._thread = get_ident()
            self._workers.follow_thread()
        if self._direct:
            # No job is made, as a compiled batch takes only microseconds.
            self._cursor.pull()
            if (task := self._cursor.take()) is None:
                raise StopIteration
            batch = self._direct(task)
            self.samples += len(task.positions)
            self._progress.last = task
            return batch
        scaler, options = self._scaler, self._workers.options
        while True:
            if scaler:
                scaler.epoch_tuner.end_step()
            self._cursor.pull()
            if scaler and (scaler.epoch_tuner.is_timed or self._workers.count):
                scaler.adjust()
            task, batch = self._following()
            if task is None:
                if scaler:
                    scaler.follow_dataset(last=True)
                self._complete = True
                raise StopIteration
            self.samples += len(task.positions)
            if options.in_order:
                self._progress.last = task
            elif not options.stream:
                self._progress.note_out_of_turn(task)
            if batch is not EmptyBatch:
                if scaler:
                    scaler.epoch_tuner.begin_step(task)
                return batch
            if self._progress.layout["even"]:
                raise RuntimeError(
                    f"All of the samples {task.index_list()!r:.200} were skipped, so this rank "
                    'would have a batch fewer than the others under shard="even", and they would '
                    "wait for it. Fix or remove those samples, or pass drop_last=True."
                )

    def peek(self) -> Peek | None:
        window = self._workers.window
        return window.peek() if window else None

    def close(self) -> None:
        if self._scaler:
            self._scaler.finish(self._complete)
        if self._started:
            self._workers.close(self._complete)

    def _start(self) -> None:
        workers = self._workers
        self._direct = workers.place()
        self._scaler = scaler = AutoScaler(workers) if workers.is_tuned else None
        run = scaler.run_inline if scaler else None
        self._inline = InlineExecutor(workers.plan, workers.limits_threads, run)
        self._started = True
        workers.start()

    def _following(self) -> tuple[Task | None, Any]:
        if self._workers.count:
            return self._from_window()
        task = self._workers.tasks.take()
        return task, task and self._run_inline(task)

    def _run_inline(self, task: Task) -> Any:
        if not self._workers.plan.work.skip_errors:
            # There is nothing to report but the batch, and a job would cost microseconds.
            return self._inline.run(task)
        self._inline.submit(job := Job(task), 1)
        return self._result(self._inline, job)

    def _from_window(self) -> tuple[Task | None, Any]:
        workers, scaler, job = self._workers, self._scaler, None
        try:
            window = workers.window or workers.open_window()
            with stage("wait"):
                job = window.next_job()
            if job and job.status is not Status.TIMED_OUT:
                workers.refill(window)
        except BaseException as error:
            if job:
                window.jobs.appendleft(job)
            if not (scaler and scaler.recovers_from(error)):
                # Ctrl-C may have cut a message in half, so these workers are of no more use.
                workers.dismiss()
                raise
            return self._following()
        if job is None:
            return None, None
        if scaler and scaler.rejects(job):
            window.pool.executor.cancel(job)
            batch = self._run_inline(job.task)
            scaler.count_disagreement()
            return job.task, batch
        workers.note(job)
        if job.status is Status.UNFIT:
            raise RuntimeError(f'DataLoader: {job.reason}. Try num_workers=0 or "auto".')
        if job.status is Status.TIMED_OUT:
            workers.dismiss()
        if job.status in (Status.TIMED_OUT, Status.FAILED):
            raise RuntimeError(job.reason)
        return job.task, self._result(window.pool.executor, job)

    def _result(self, executor: Executor, job: Job) -> Any:
        batch = executor.result(job)
        if job.skipped:
            self._skip_log.add(job.skipped)
        return batch
