"""One epoch's workers: starts them or takes the last epoch's, and ends or keeps them."""

from collections.abc import Callable
from dataclasses import replace
from threading import get_ident
from typing import Any

from stoker.notices import warn
from stoker.order.schedule import Epoch
from stoker.order.stateful.datasets import IN_REPORT, dataset_state, has_map_state
from stoker.order.streams import StreamPlaces
from stoker.order.tasks import Cursor, Task
from stoker.order.torch_draws import WorkerDraws
from stoker.plan.plain import Workload
from stoker.run.executors.pool import WorkerPool
from stoker.run.executors.protocol import Job, Resume, Status, WorkerState
from stoker.run.options import Options
from stoker.run.placement import place
from stoker.run.resources import LoaderResources
from stoker.run.window import TaskQueue, Window


class EpochWorkers:
    def __init__(
        self,
        resources: LoaderResources,
        work: Workload,
        options: Options,
        epoch: Epoch,
        length: int | None,
        guess_next: Callable[[], Cursor | None],
    ) -> None:
        """`guess_next` gives the next epoch's tasks, as far as they can be known."""
        self.resources, self.options, self.epoch, self.length = resources, options, epoch, length
        self.tasks = TaskQueue(epoch.cursor)
        self.window: Window | None = None
        self.count = 0  # how many workers there should be; with none, the calling thread works
        self.is_tuned = False  # "auto" chooses the count
        self.limits_threads = False  # the calling thread runs samples on one thread, as workers do
        self._work, self._guess_next, self._stats = work, guess_next, resources.stats
        self._has_guessed = self._lost_streams = False
        self._restarts = 0
        self._places: StreamPlaces | None = None
        self._copies: WorkerDraws | None = None  # a map-style Dataset's state in each worker
        if options.stream:
            if epoch.progress.carried:
                message = (
                    "The IterableDataset's saved state is not used, as it was saved without "
                    "workers. To go on from it, pass num_workers=0."
                )
                warn(message)
            self._places = StreamPlaces(options.workers or 1, epoch.progress.resumed.get("streams"))
            epoch.progress.streams = self._places.state

    def place(self) -> Callable[[Task], Any] | None:
        """Plan, and decide where the work runs.

        If each batch is just one call in the calling thread, it returns the function to call.
        """
        resources, options = self.resources, self.options
        self.plan = plan = resources.plan(self._work, budgeted=True)
        choice, resources.tuned, plan.reads.tasks_ahead = plan.choice, None, self._tasks_ahead
        plan.reads.share_among(options.workers)
        if not (options.torch_rng or options.stream):
            resources.reseeding.begin_epoch(self.epoch.progress.seed, choice.rng_ids, choice.held)
        if not options.stream and (resident := resources.resident(plan)):
            return resident
        placement = place(plan, options, resources.tuner)
        if placement.drafts:
            # A batch is begun in the epoch before only from files, as their stamps show a change.
            is_stamped = choice.traits.caches and not choice.traits.fetches
            options = replace(options, overlap_files=options.overlap_files and is_stamped)
            options = self.options = options.for_drafts()
        self.count, self.is_tuned = placement.workers or 0, placement.workers is None
        is_as_torch = options.workers == 0 or options.torch_rng
        may_use_threads = choice.unknown or choice.traits.threaded or not choice.compiled
        self.limits_threads = may_use_threads and not is_as_torch
        if placement.workers != 0:
            return None
        if options.timeout and choice.unknown:
            message = (
                f"timeout cannot stop work in the calling thread: {placement.reason}. To have it "
                "apply, load in worker processes by giving num_workers a number above 0."
            )
            warn(message)
        return None if self.limits_threads or self._work.skip_errors else plan.run

    def _tasks_ahead(self, samples: int) -> list[Task]:
        """With workers, the later tasks are theirs."""
        return [] if self.count else [*self.tasks.returned, *self.epoch.cursor.upcoming(samples)]

    def start(self) -> None:
        pool = None
        if self.count or self.is_tuned:
            pool = self.resources.take_pool(self.plan, self.options)
        else:
            self.resources.keep(None)
        self.count = pool.executor.count if pool else self.count
        self._follow_copies(pool)
        if pool:
            finished = pool.finish_owed(self.options.timeout)
            if self.epoch.worker_draws:
                self.epoch.worker_draws.catch_up([(n, _draws_in(each)) for n, each in finished])
            if self._copies:
                self._copies.catch_up([(n, each[IN_REPORT]) for n, each in finished])
        if pool or self.count:
            self.open_window(pool, self.epoch.pulls_due)

    def _follow_copies(self, pool: WorkerPool | None) -> None:
        """Find the state that each worker's copy of the Dataset begins with, for checkpoints."""
        options, progress, dataset = self.options, self.epoch.progress, self._work.dataset
        count = 0 if options.auto or options.threads or options.ray else self.count
        states = None
        if pool:
            states, pool.carried = pool.carried, None
        elif loaded := self.epoch.loaded_copies:
            is_kept = options.keeps_workers and (
                options.has_torchs_workers or not loaded.is_outdated(dataset)
            )
            if is_kept or self.epoch.is_resumed:
                states = loaded.for_workers(count, dataset)
        if self._places and states:
            self._places.begin_with(states, with_generators=self.epoch.reuses_workers)
        elif count and has_map_state(dataset):
            copies = self._copies = WorkerDraws(states or [None] * count)
            copies.begin_epoch(progress.done)
            # A worker that has given no batch yet has what the Dataset holds now, not later.
            at_start, in_order = dataset_state(dataset), options.in_order
            progress.copies = lambda done: [
                each or at_start for each in (copies.at(done) if in_order else copies.states)
            ]

    def _resume_for_new_workers(self) -> Resume | None:
        draws, copies = self.epoch.worker_draws, self._copies
        if self._places:
            return self._places.readers, self._places.turn
        if not copies:
            return (draws.states, draws.turn) if draws else None
        drawn = draws.states if draws else [None] * len(copies.states)
        pairs = zip(drawn, copies.states, strict=True)
        states = [{**(each or {}), IN_REPORT: copy} if copy else each for each, copy in pairs]
        return states, draws.turn if draws else 0

    def open_window(self, pool: WorkerPool | None = None, pulls_due: int = 0) -> Window:
        """Without a `pool`, it starts new workers."""
        if self._lost_streams:
            raise RuntimeError(
                "The workers were ended, and their places in the IterableDataset are lost. Call "
                "iter(loader) to start the epoch again."
            )
        resources, options, tuner = self.resources, self.options, self.resources.tuner
        if options.keeps_streams and self.epoch.reuses_workers:
            self._choose_streams_seed(pool)
        base_seed = self.epoch.progress.base_seed
        resume = self._resume_for_new_workers() if pool is None else None
        if pool and self._places:
            # They have their own state, and must not be sent what an earlier resume left over.
            resume = ([None] * self.count, 0)
        pool = pool or resources.new_pool(self.plan, options, self.count, base_seed)
        tuner.keeps_workers = options.keeps_workers or pool.is_kept_by_auto
        pool.executor.begin_epoch(self.plan, base_seed, resume)
        self._restarts, self._has_guessed = pool.executor.restarts, False
        batch_seconds = tuner.sample_seconds * tuner.batch_size if tuner.has_measured else None
        window = self.window = Window(pool, self.tasks, options, batch_seconds)
        self._stats.workers = self.count
        if not options.auto:
            try:
                window.fill()
                pool.executor.start()
                for _ in range(pulls_due):
                    self.epoch.cursor.pull()
                window.fill()
            except BaseException:
                self.dismiss()
                raise
        return window

    def _choose_streams_seed(self, pool: WorkerPool | None) -> None:
        """Persistent workers draw on. Any that replace them must not repeat their draws."""
        progress, readers = self.epoch.progress, self._places.readers if self._places else ()
        if pool:
            progress.base_seed = pool.base_seed
            return
        if progress.number and not (progress.resumed.get("streams") or any(readers)):
            progress.base_seed = progress.seed
        # A checkpoint has the generators only of workers that have not run out in mid-epoch.
        is_lost = any(place["ended"] if place else progress.number for place in readers)
        if is_lost and self.plan.state.rng_ids:
            warn(
                "A resume or a change to the IterableDataset has restarted its persistent workers, "
                "without the random generators that they carry between epochs. If it draws random "
                "numbers, they differ from an unbroken run's. Leave out persistent_workers for the "
                "same numbers either way."
            )

    def resize(self, count: int) -> None:
        self.count = self._stats.workers = count
        if self.window and count:
            self.window.pool.executor.count = count
        elif self.window:
            self.dismiss()

    def refill(self, window: Window) -> None:
        """After a job has left the window."""
        window.fill()
        options, stats, restarts = self.options, self._stats, window.pool.executor.restarts
        if options.overlap and self.tasks.finished and not (self._has_guessed or options.stream):
            self._has_guessed = True
            window.look_ahead(self._guess_next())
        stats.batches_ahead = max(stats.batches_ahead, window.adopted)
        stats.peak_bytes_in_flight = max(stats.peak_bytes_in_flight, window.peak_bytes)
        stats.restarts, self._restarts = stats.restarts + restarts - self._restarts, restarts

    def note(self, job: Job) -> None:
        """Take in what a job cost, and how far its worker has come, as it is handed over."""
        if job.worker_state and not self._places:
            (worker, state), position = job.worker_state, job.task.span.stop
            if self.epoch.worker_draws:
                self.epoch.worker_draws.note(worker, _draws_in(state), position)
            if self._copies:
                self._copies.note(worker, state[IN_REPORT], position)
        if job.status is Status.DONE:
            self.resources.tuner.saw_load(job.cost, len(job.task.positions), self.count)
            if self._places and job.worker_state:
                self._places.note(*job.worker_state)

    def follow_thread(self) -> None:
        """The iterator is now used on another thread than before."""
        home = self.resources.home
        if home.is_alive() and home.ident != get_ident():
            self.plan.move_to_background()

    def dismiss(self) -> None:
        """End the workers. Their tasks run again, in the calling thread or on new workers."""
        window, self.window = self.window, None
        if window:
            self._lost_streams = self.options.stream
            window.recall()
            window.pool.close()
        if self.is_tuned:
            self.count = self._stats.workers = 0

    def close(self, complete: bool) -> None:
        """Keep the plan for the next epoch, and the workers if they may serve it."""
        window, self.window, options = self.window, None, self.options
        self.plan.end_epoch()
        self.resources.keep_plan(self.plan)
        if window is None:
            return
        if not (options.keeps_workers or (complete and window.pool.is_kept_by_auto)):
            window.recall()
            window.pool.close()
            return
        if options.has_torchs_workers or options.keeps_streams:
            window.pool.owed = window.submit_the_rest()
        elif not complete:
            window.recall()
            window.pool.drop_ahead()
        elif options.overlap and not options.stream:
            # Without a seed, the guess is better now than it was before the last steps.
            window.look_ahead(self._guess_next())
        if self._copies:
            window.pool.carried = self._copies.states
        elif options.keeps_streams and complete:
            # The jobs that gave no batch are those that found a worker at its end.
            ends = dict(job.worker_state for job in window.pool.owed if job.worker_state)
            window.pool.carried = [ends.get(worker) for worker in range(self.count)]
        self.epoch.kept.follow(window.pool.carried_if_current)
        self.resources.keep(window.pool)


def _draws_in(report: WorkerState) -> WorkerState:
    return {name: state for name, state in report.items() if name != IN_REPORT}
