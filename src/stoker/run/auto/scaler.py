"""Starts and ends the workers of "auto", and sees that they give what the calling thread would."""

from functools import partial
from typing import Any

from stoker.order.tasks import Task
from stoker.run.auto.epoch_tuner import EpochTuner
from stoker.run.changes import SideEffectProbe, objection_to_workers
from stoker.run.executors.inline import loads_inline
from stoker.run.executors.protocol import Job, Status
from stoker.run.placement import Placement
from stoker.run.workers import EpochWorkers
from stoker.state.bulk import count_entries

# After this many samples that fail in a worker and not here, it is no passing fault.
_MAX_DISAGREEMENTS = 3
_SMALL_SAMPLE_BYTES = 32 << 10


class AutoScaler:
    """One for each epoch."""

    def __init__(self, workers: EpochWorkers) -> None:
        self._workers, self._plan, self._resources = workers, workers.plan, workers.resources
        self._tuner, self._on_threads = workers.resources.tuner, workers.options.threads
        reads_ahead = workers.epoch.cursor.reads_ahead
        self.epoch_tuner = EpochTuner(self._tuner, workers.options, workers.length, reads_ahead)
        self._blocked: str | None = None  # why the rest of the epoch stays in the calling thread
        self._has_scanned = self._has_probed = False
        self._disagreements = 0

    def adjust(self) -> None:
        """Before a batch: have as many workers as the tuner wants, if any may be used."""
        workers = self._workers
        self.follow_dataset()
        if self._blocked or workers.tasks.finished:
            return
        if self._is_all_kept():
            self._resources.tuned = Placement(
                0, "the samples are cached, so workers would not help"
            )
            return
        wanted = self.epoch_tuner.wanted(self._plan, workers.count)
        if wanted and not (workers.count or self._on_threads) and (objection := self._objection()):
            self._block(objection)
        elif wanted != workers.count or self._resources.tuned is None:
            workers.resize(wanted)
            self._resources.tuned = Placement(wanted)

    def finish(self, complete: bool) -> None:
        self.epoch_tuner.finish(self._workers.count, complete)
        if complete and self._plan.choice.wants_threads:
            self.epoch_tuner.report_epoch()

    def _is_all_kept(self) -> bool:
        """New workers would each have to learn again where small samples lie in the cache.

        Larger ones are left to the tuner, once it has timed them as they now are.
        """
        client, options = self._plan.work.cache_client, self._workers.options
        if not client or client.misses or self._workers.count:
            return False
        size = self._resources.spot_check.recording.whole_bytes
        return (
            size > 0
            and (size < _SMALL_SAMPLE_BYTES or self.epoch_tuner.is_beginning)
            and not (options.timeout or self._plan.in_background)
            and self._plan.plain.skips_collate_fn
        )

    def follow_dataset(self, last: bool = False) -> None:
        """End the workers if the loop has changed the Dataset since they took their copy."""
        window = self._workers.window
        copy = window.pool.copy if window and not self._on_threads else None
        if not (copy and (change := copy.change(last))):
            return
        path, is_late = change
        self._workers.dismiss()
        self.epoch_tuner.hold_off()
        if is_late:
            self._resources.spot_check.notices.give(
                "missed",
                f'The loop changed {path} while the workers of num_workers="auto" had their own '
                "copy, so some batches may have had its old values. To have every batch show such "
                "a change, pass num_workers=0.",
            )

    def run_inline(self, task: Task) -> Any:
        """Run a task in the calling thread, timed, and watched until its samples are trusted."""
        tuner, plan = self._tuner, self._plan
        if tuner.trusted and not self.epoch_tuner.is_timed:
            return plan.run(task)
        is_settled = tuner.trusted or self._blocked or self._on_threads
        probe = None if is_settled else SideEffectProbe(plan, may_set_up=not self._has_probed)
        self._has_probed |= probe is not None
        try:
            batch = self.epoch_tuner.run(plan, task, partial(self._start_early, probe))
        except Exception:
            # If the first samples were trusted in mid-batch, the later ones have yet to be checked.
            if tuner.trusted:
                self._check(probe)
            raise
        self._check(probe)
        return batch

    def rejects(self, job: Job) -> bool:
        """Whether a finished job must run again in the calling thread.

        An error is the calling thread's to raise, and a sample is dropped only if it fails there.
        """
        if self._on_threads:
            return False
        if job.status is Status.UNFIT:
            first, *rest = job.reason.strip().splitlines()
            self._block(" ".join([first, *rest[-1:]]))
        failed = (each.position for each in job.skipped if not each.crashed)
        return job.status in (Status.UNFIT, Status.RAISED) or (
            bool(job.skipped) and any(loads_inline(self._plan, job.task, each) for each in failed)
        )

    def count_disagreement(self) -> None:
        """A job that was rejected has succeeded in the calling thread."""
        self._disagreements += 1
        if self._disagreements >= _MAX_DISAGREEMENTS and not self._blocked:
            self._block("samples fail in workers but load without them")

    def recovers_from(self, error: BaseException) -> bool:
        """Go on without workers, which nobody asked for, unless the program is being ended."""
        if isinstance(error, Exception):
            self._block(f"workers could not be started ({error!r})")
        return isinstance(error, Exception)

    def _start_early(self, probe: SideEffectProbe | None) -> None:
        """Workers take the next batches while the calling thread finishes the first."""
        self._check(probe)
        if self._workers.window:
            return
        self.adjust()
        try:
            if self._workers.count:
                self._workers.open_window().fill_unawaited()
        except BaseException as error:
            if not self.recovers_from(error):
                self._workers.dismiss()
                raise

    def _check(self, probe: SideEffectProbe | None) -> None:
        if probe and (objection := probe.objection()):
            self._block(objection)
        elif probe and not self._blocked:
            self._tuner.trusted = not probe.saw_set_up

    def _objection(self) -> str | None:
        """Long containers are searched once an epoch, and the tuner is told what that costs."""
        # Time on a core, as a pause of the process says nothing of the next search.
        clock = self._tuner.clock
        began, scans, self._has_scanned = clock.thread_time(), not self._has_scanned, True
        objection = objection_to_workers(self._plan, scan_bulk=scans)
        if scans:
            self._tuner.saw_scan(clock.thread_time() - began, count_entries(self._plan.reach))
        return objection

    def _block(self, reason: str) -> None:
        self._blocked, self._tuner.trusted = reason, False
        self._workers.dismiss()
        self._resources.tuned = Placement(0, reason)
