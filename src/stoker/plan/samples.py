"""The path that takes one sample at a time: the plain path, recorded where that gains."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

from stoker.cache.scope import current
from stoker.compiler.collation.choice import PADDING, UNKNOWN, Collation
from stoker.compiler.collation.rows import BatchRows
from stoker.compiler.recorded.run import RecordedRun
from stoker.compiler.spot_check import SpotCheck
from stoker.errors import FallBack, Unsupported
from stoker.memory.leases import Allocator
from stoker.order.tasks import Task
from stoker.plan.choice import Choice
from stoker.plan.plain import PlainPath, Workload, takes_batches
from stoker.plan.reads import EpochReads
from stoker.plan.reseeding import shared_with_threads
from stoker.plan.seeding import Seeding, warn_of_repeat
from stoker.state.dataset import DatasetState
from stoker.state.draws import EVERY_GLOBAL

# A check of the Dataset's state that takes less than this is made before every batch.
QUICK_SECONDS = 2e-5


class SamplePath(PlainPath):
    """The plain path, made faster: it records samples, and seeds only generators in use."""

    def __init__(
        self,
        work: Workload,
        choice: Choice,
        state: DatasetState,
        spot_check: SpotCheck,
        allocator: Allocator,
        threads: int,
        twins: Mapping[str, str],
        recorded: RecordedRun | None,
        reads: EpochReads,
    ) -> None:
        self._choice, self._state, self._notices = choice, state, spot_check.notices
        self._threads_seen, self._recorded = 1, recorded
        self._reads = reads if choice.traits.may_fetch and not choice.veto else None
        self._collation = None
        if work.batched and not choice.veto:
            rows = BatchRows(allocator, threads, work.is_sent)
            self._collation = Collation(work.collate_fn, allocator, spot_check, rows)
        collate = self._collation.function if self._collation else None
        samples = batches = None
        if work.seeded and not work.torch_rng:
            held_by = state.generators_of_sample
            samples = Seeding(
                choice.rng_ids, choice.held, twins, self._notices, held_by, work.compile
            )
            samples.on_stray_draw = partial(warn_of_repeat, state, self._notices)
            if not choice.collates_plainly:
                batches = Seeding(state.rng_ids | EVERY_GLOBAL, choice.generators, twins)
        super().__init__(work, collate, samples, batches)

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self._mixes_samples = self.takes_batches and takes_batches(self._work.dataset)
        if self._recorded:
            self._recorded.begin_epoch(self._choice.held)

    def run(self, task: Task) -> Any:
        recorded = self._recorded
        whole = recorded.whole if recorded and not (self._mixes_samples or self.omit) else None
        if not (recorded and whole and self._begin_batch(recorded)):
            return self._run_samples(task)
        began, indices = perf_counter(), task.index_list()
        if whole.wants_plain_batch and len(task.positions):
            self._recorded = None
            try:
                batch = super().run(task)
            finally:
                self._recorded = recorded
            whole.count_plain_batch(len(task.positions), perf_counter() - began)
            return batch
        # Kept samples draw nothing, so no generator is seeded for them.
        outer, current.scope = current.scope, self._scope
        try:
            kept = whole.kept_samples(indices)
        finally:
            current.scope = outer
        if not kept:
            return self._run_samples(task)
        try:
            batch = self._collate_kept(task, kept, indices)
        except Unsupported:
            return super().run(task)
        whole.count_batch(kept, perf_counter() - began)
        return batch

    def _run_samples(self, task: Task) -> Any:
        """Only torch's own collation will see them, so they may lie in the batch already."""
        recorded, rows = self._recorded, self._collation and self._collation.rows
        if not (recorded and rows) or recorded.is_idle:
            return super().run(task)
        rows.begin(len(task.positions))
        recorded.rows = rows
        try:
            return super().run(task)
        finally:
            recorded.rows = None
            rows.begin(0)

    @property
    def skips_collate_fn(self) -> bool:
        """Whether kept samples become a batch with no code of the user's."""
        recorded = self._recorded
        return bool(recorded and not recorded.is_idle and recorded.collation != UNKNOWN)

    def _collate_kept(self, task: Task, kept: Any, indices: Any) -> Any:
        if self._collation:
            with suppress(FallBack):
                return self._collation.of_kept(kept)
        return self.collate(task, [each.build() for each in kept], indices)

    def _begin_batch(self, recorded: RecordedRun) -> bool:
        """Whether its samples are to be recorded."""
        if not (recorded.is_idle or recorded.is_current()):
            recorded.begin_epoch(self._choice.held)
        # While the kernels of a whole-batch plan are built, the same data is not kept twice.
        is_used = not recorded.is_idle and (self._choice.writer is None or self._choice.ready)
        if is_used:
            recorded.begin_batch()
        return is_used

    def load(self, task: Task) -> tuple[Any, Any]:
        is_recorded = self._recorded and self._begin_batch(self._recorded)
        self.dataset = self._recorded if is_recorded else self._work.dataset
        reads = self._reads.of(task) if self._reads else None
        if self._reads and reads:
            self._scope = self._scope._replace(reads=reads)
            reads.begin_batch(task, self._reads.tasks_ahead, partial(self.current.__getitem__, 0))
        try:
            loaded = super().load(task)
        finally:
            if reads:
                reads.end_batch()
        if self._recorded and self._recorded.rows:
            self._recorded.rows.finish()
        return loaded

    def _load_batch(self, indices: Any) -> Any:
        if self._recorded and self.dataset is self._recorded:
            return self._recorded.load_batch(indices)
        return super()._load_batch(indices)

    def collate(self, task: Task, samples: Any, indices: Any) -> Any:
        if self._collation and self._collation.kind == PADDING:
            with suppress(FallBack):
                return self._collation.of_samples(samples)
        return super().collate(task, samples, indices)

    def follow_draws(self, planned_version: Any) -> None:
        """A change to the Dataset may bring code that draws, and another thread may draw too."""
        if (seeding := self.seeding) is None:
            return
        state = self._state
        # If only collate_fn is unknown, the plan's own guard watches the Dataset.
        is_watched = seeding.unseeded and self._choice.traits.unknown
        is_watched = is_watched and state.snapshot.seconds < QUICK_SECONDS
        if is_watched and (state.version != planned_version or state.snapshot.rebound()):
            seeding.widen()
        if (count := threading.active_count()) != self._threads_seen:
            self._threads_seen = count
            seedings = [seeding, *filter(None, [self.for_collate])]
            rng_ids = frozenset().union(*(each.rng_ids for each in seedings))
            shared = shared_with_threads(rng_ids, self._notices)
            for each in seedings:
                each.share(*shared)

    def warn_if_unseeded(self) -> None:
        """For a loader that has moved to another thread."""
        if self._choice.unknown or self._choice.traits.random:
            self._notices.give(
                "unseeded",
                "This DataLoader is loading on another thread than the one that made it, so its "
                "samples are unseeded: as in torch, they share the global random generators with "
                "the rest of the program. For repeatable samples, give it workers, or make it on "
                "the thread that iterates it.",
            )
