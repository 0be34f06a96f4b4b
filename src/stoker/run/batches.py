"""One epoch's batches, from the calling thread or from workers, in order."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from threading import get_ident
from time import perf_counter
from typing import Any

from stoker.kernels.intraop import OneThread
from stoker.order.schedule import Epoch
from stoker.order.streams import StreamPlaces
from stoker.order.tasks import Cursor, Task
from stoker.plan.errors import Skipped
from stoker.plan.plain import Nothing, Work
from stoker.ranges import stage
from stoker.run.auto.epoch_tuner import EpochTuner
from stoker.run.executors.jobs import Job, Status
from stoker.run.executors.pool import WorkerPool
from stoker.run.executors.processes.executor import Processes
from stoker.run.options import Options
from stoker.run.placement import Placement, place
from stoker.run.resources import LoaderResources
from stoker.run.window import Tasks, Window

# After this many samples that fail in a worker and not here, it is no passing fault.
_MAX_DISAGREEMENTS = 3


class Batches:
    def __init__(
        self,
        resources: LoaderResources,
        work: Work,
        options: Options,
        epoch: Epoch,
        length: int | None,
        guess_next: Callable[[], Cursor | None],
    ) -> None:
        self._resources, self._work, self._options = resources, work, options
        self._progress = epoch.progress
        self._stats, self._skipped = resources.stats, resources.skipped
        self._length, self._guess_next = length, guess_next
        self._cursor, self._tasks = epoch.cursor, Tasks(epoch.cursor)
        self._home = resources.home.ident
        self._window: Window | None = None
        self._autopilot: EpochTuner | None = None
        self._limit: AbstractContextManager[None] | None = None
        self._direct: Callable[[Task], Any] | None = None
        self._peeked: tuple[Task | None, Any] | Exception | None = None
        self._places: StreamPlaces | None = None
        self._draws = epoch.worker_draws
        if options.stream:
            if self._progress.carried:
                message = "The stream's saved state is not used: it was read without workers."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._places = StreamPlaces(options.workers or 1, self._progress.resumed.get("streams"))
            self._progress.streams = self._places.state
        self._started = self._guessed = self._complete = self._lost = False
        self._workers = self._disagreements = self._restarts = 0
        # torch starts workers at iter(), and without them reads nothing before the first next().
        if options.workers:
            self._start()
        if epoch.pulls_due and self._window:
            with self._dismissing_on_error():
                for _ in range(epoch.pulls_due):
                    self._cursor.pull()
                self._window.fill()

    def next(self) -> Any:
        if not self._started:
            self._start()
        if get_ident() != self._home:
            self._home = get_ident()
            if self._resources.home.is_alive() and self._resources.home.ident != self._home:
                self._plan.move_to_background()
        if self._direct:
            # The short way round, as a compiled batch takes only microseconds.
            self._cursor.pull()
            if (task := self._cursor.take()) is None:
                raise StopIteration
            batch = self._direct(task)
            self._stats.samples += len(task.positions)
            self._progress.last = task
            return batch
        autopilot = self._autopilot
        if autopilot:
            autopilot.arrive(perf_counter())
        while True:
            self._cursor.pull()
            if autopilot and (autopilot.is_timed or self._workers):
                self._steer(autopilot)
            task, batch = self._following()
            if task is None:
                if autopilot:
                    self._follow_dataset(autopilot, last=True)
                self._complete = True
                raise StopIteration
            self._stats.samples += len(task.positions)
            if self._options.in_order:
                self._progress.last = task
            elif not self._options.stream:
                self._progress.note_out_of_turn(task)
            if batch is not Nothing:
                if autopilot:
                    autopilot.leave(task)
                return batch
            if self._progress.layout["even"]:
                raise RuntimeError(
                    f"All of the samples {task.index_list()!r:.200} were skipped, so this rank "
                    'would have a batch fewer than the others under shard="even", and they would '
                    "wait for it. Mend or remove those samples, or pass drop_last=True."
                )

    def peek(self) -> tuple[Any] | None:
        window = self._window
        if self._peeked is None and window and window.jobs and not self._options.stream:
            if window.jobs[0].status is not Status.DONE or window.jobs[0].skipped:
                return None
            try:
                self._peeked = self._from_workers()
            except Exception as error:
                # It is raised at that batch's turn.
                self._peeked = error
        return (self._peeked[1],) if isinstance(self._peeked, tuple) else None

    def _following(self) -> tuple[Task | None, Any]:
        peeked, self._peeked = self._peeked, None
        if isinstance(peeked, Exception):
            raise peeked
        if peeked and not (peeked[0] and peeked[0].withdrawn):
            return peeked
        return self._from_workers() if self._window or self._workers else self._here()

    def close(self) -> None:
        window, self._window, self._peeked = self._window, None, None
        if self._autopilot:
            self._autopilot.finish(self._workers, self._complete)
        if self._started:
            self._resources.keep_plan(self._plan)
        if window is None:
            return
        if not (self._options.keeps_workers or (self._complete and window.pool.is_unasked)):
            window.recall()
            window.pool.close()
            return
        if self._options.has_torchs_workers:
            window.pool.owed = window.submit_the_rest()
        elif not self._complete:
            window.recall()
            window.pool.drop_ahead()
        elif self._options.overlap and not self._options.stream:
            # Without a seed, the guess is better now than it was before the last steps.
            window.look_ahead(self._guess_next())
        self._resources.keep(window.pool)

    def _start(self) -> None:
        resources, options = self._resources, self._options
        self._plan = plan = resources.plan(self._work, thrifty=True)
        self._started, resources.tuned = True, None
        if not (options.torch_rng or options.stream):
            resources.reseeding.begin_epoch(
                self._progress.seed, plan.choice.rng_ids, plan.choice.held
            )
        if not options.stream and (resident := resources.resident(plan)):
            resources.keep(None)
            self._direct = resident
            return
        placement = place(plan, options)
        if placement.drafts:
            # Nothing could check what was read from memory during the epoch before.
            options = replace(
                options, overlap_files=options.overlap_files and plan.choice.traits.caches
            )
            options = self._options = options.for_drafts()
        if (plan.choice.unknown or not plan.choice.compiled) and not (
            options.workers == 0 or options.torch_rng
        ):
            self._limit = OneThread()
        if placement.workers is None:
            self._autopilot = EpochTuner(
                resources.tuner, options, self._length, self._cursor.reads_ahead
            )
        self._workers = placement.workers or 0
        if placement.workers == 0:
            resources.keep(None)
            if options.timeout and plan.choice.unknown:
                message = f"timeout cannot stop work in the calling thread: {placement.reason}."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            if self._limit is None and not self._work.skip_errors:
                self._direct = plan.run
        elif pool := resources.take_pool(plan, options):
            self._workers = pool.pool.count
            finished = pool.finish_owed(options.timeout)
            if self._draws:
                self._draws.catch_up(finished)
            self._open_window(pool)
        elif self._workers:
            self._open_window()

    def _open_window(self, pool: WorkerPool | None = None) -> Window:
        resources, options, base_seed = self._resources, self._options, self._progress.base_seed
        if self._lost:
            raise RuntimeError("The workers' streams were lost. Start the epoch again.")
        is_new = pool is None
        pool = pool or WorkerPool(
            self._plan, options, self._workers, base_seed, resources.arena, resources.spot_check
        )
        tuner = resources.tuner
        tuner.keeps_workers = options.keeps_workers or pool.is_unasked
        pool.pool.begin_epoch(base_seed)
        pool.pool.splits &= tuner.splits
        pool.pool.batch_bytes = pool.pool.batch_bytes or tuner.batch_bytes
        self._restarts, self._guessed = pool.pool.restarts, False
        batch_seconds = tuner.sample_seconds * tuner.batch_size if tuner.has_measured else None
        window = self._window = Window(pool, self._tasks, options, batch_seconds)
        self._stats.workers = self._workers
        if self._places and isinstance(pool.pool, Processes):
            pool.pool.resume(self._places.readers, self._places.turn)
        if self._draws and is_new and isinstance(pool.pool, Processes):
            pool.pool.resume(self._draws.states, self._draws.turn)
        if not options.auto:
            with self._dismissing_on_error():
                window.fill()
                pool.pool.start_all()
        return window

    @contextmanager
    def _dismissing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._dismiss()
            raise

    def _dismiss(self) -> None:
        """End the workers. What they had is run again, here or by new ones."""
        window, self._window = self._window, None
        if window:
            self._lost = self._options.stream
            window.recall()
            window.pool.close()
        if self._autopilot:
            self._workers = self._stats.workers = 0

    def _fall_back(self, autopilot: EpochTuner, reason: str) -> None:
        autopilot.block(reason)
        self._dismiss()
        self._resources.tuned = Placement(0, reason)

    def _follow_dataset(self, autopilot: EpochTuner, last: bool = False) -> None:
        """End the workers if the loop has changed the Dataset since they took their copy."""
        copy = self._window.pool.copy if self._window and not self._options.threads else None
        if not (copy and (change := copy.change(last))):
            return
        path, is_late = change
        self._dismiss()
        autopilot.hold_off(perf_counter())
        if is_late:
            self._resources.spot_check.notices.give(
                "missed",
                f'The loop changed {path} while the workers of num_workers="auto" had their own '
                "copy, so some batches may have had its old values. To have every batch show such "
                "a change, pass num_workers=0.",
            )

    def _steer(self, autopilot: EpochTuner) -> None:
        self._follow_dataset(autopilot)
        if self._tasks.finished:
            return
        wanted = autopilot.wanted(self._plan, self._workers, perf_counter())
        if wanted != self._workers:
            self._workers = self._stats.workers = wanted
            if self._window and wanted:
                self._window.pool.pool.count = wanted
            elif self._window:
                self._dismiss()
            self._resources.tuned = None
        if self._resources.tuned is None or autopilot.blocked:
            self._resources.tuned = Placement(wanted, autopilot.blocked or "")

    def _here(self) -> tuple[Task | None, Any]:
        task = self._tasks.take()
        return task, None if task is None else self._run_here(task)

    def _run_here(self, task: Task) -> Any:
        plan, autopilot = self._plan, self._autopilot
        if autopilot is None and self._limit is None:
            batch = plan.run(task)
        else:
            try:
                with self._limit or nullcontext():
                    early = self._start_workers_early
                    batch = autopilot.run_here(plan, task, early) if autopilot else plan.run(task)
            finally:
                if autopilot and autopilot.blocked:
                    self._fall_back(autopilot, autopilot.blocked)
        if self._work.skip_errors:
            self._note_skipped(plan.take_skipped())
        return batch

    def _start_workers_early(self) -> None:
        """They take the next batches while the calling thread finishes the first."""
        if (autopilot := self._autopilot) and not self._window:
            self._steer(autopilot)
            try:
                if self._workers:
                    self._open_window().fill_unawaited()
            except BaseException as error:
                self._dismiss()
                if not isinstance(error, Exception):
                    raise
                self._fall_back(autopilot, f"workers could not be started ({error!r})")

    def _from_workers(self) -> tuple[Task | None, Any]:
        autopilot, job = self._autopilot, None
        try:
            window = self._window or self._open_window()
            with stage("wait"):
                job = window.next_job()
            if job and job.status is not Status.HUNG:
                self._refill(window)
        except BaseException as error:
            if job:
                window.jobs.appendleft(job)
            # Ctrl-C may have cut a message in half, so these workers are of no more use.
            self._dismiss()
            if autopilot is None or not isinstance(error, Exception):
                raise
            self._fall_back(autopilot, f"workers could not be started ({error!r})")
            return self._here()
        if job is None:
            return None, None
        return job.task, self._receive(window, job)

    def _refill(self, window: Window) -> None:
        window.fill()
        options, stats, pool = self._options, self._stats, window.pool.pool
        if options.overlap and self._tasks.finished and not (self._guessed or options.stream):
            self._guessed = True
            window.look_ahead(self._guess_next())
        stats.batches_ahead = max(stats.batches_ahead, window.adopted)
        stats.peak_bytes_in_flight = max(stats.peak_bytes_in_flight, window.peak_bytes)
        stats.restarts += pool.restarts - self._restarts
        self._restarts = pool.restarts
        self._resources.tuner.batch_bytes = pool.batch_bytes
        self._resources.tuner.splits = pool.splits
        self._resources.tuner.start_seconds = pool.start_seconds

    def _receive(self, window: Window, job: Job) -> Any:
        pool, autopilot = window.pool.pool, self._autopilot
        in_process = autopilot if not self._options.threads else None
        if self._draws and job.place:
            self._draws.note(*job.place, job.task.span.stop)
        if job.status in (Status.HUNG, Status.FAILED):
            error = job.value
            if job.status is Status.HUNG:
                self._dismiss()
            raise error
        if self._options.drafts:
            return self._accept(job, pool.open(job))
        if job.status is Status.UNFIT:
            if in_process is None:
                raise RuntimeError(f'DataLoader: {job.value}. Try num_workers=0 or "auto".')
            self._fall_back(in_process, job.value.splitlines()[0] + _last_line(job.value))
            return self._run_here(job.task)
        if in_process and (job.status is Status.RAISED or not self._fail_here_too(job)):
            # The error is the calling thread's to raise, if it happens there too.
            pool.cancel(job)
            batch = self._run_here(job.task)
            self._disagreements += 1
            if self._disagreements >= _MAX_DISAGREEMENTS:
                self._fall_back(in_process, "samples fail in workers but not in the calling thread")
            return batch
        if job.status is Status.RAISED:
            raise pool.open(job)
        self._resources.tuner.saw_load(job.cost, len(job.task.positions), pool.count)
        self._note_skipped(job.skipped)
        if self._places and job.place:
            self._places.note(*job.place)
        return pool.open(job)

    def _accept(self, job: Job, draft: Any) -> Any:
        self._resources.tuner.saw_load(job.cost, len(job.task.positions), self._workers)
        batch = self._plan.accept(job.task, draft if job.status is Status.DONE else None)
        self._note_skipped(self._plan.take_skipped())
        return batch

    def _fail_here_too(self, job: Job) -> bool:
        """Under "auto", no sample may be dropped for a fault that only a worker has."""
        plain = self._plan.plain
        for skipped in job.skipped:
            if not skipped.crashed:
                row = job.task.positions.index(skipped.position)
                plain.load(job.task.part(row, row + 1))
                if not self._plan.take_skipped():
                    return False
        return True

    def _note_skipped(self, skipped: list[Skipped]) -> None:
        for each in sorted(skipped, key=lambda each: each.position):
            self._skipped.append(each)
            self._stats.skipped += 1
            self._stats.samples -= 1
            self._resources.warn_of(each)


def _last_line(text: str) -> str:
    lines = text.strip().splitlines()
    return f" {lines[-1]}" if len(lines) > 1 else ""
