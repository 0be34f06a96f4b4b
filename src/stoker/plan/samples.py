"""The path that takes one sample at a time: the plain path, recorded where that gains."""

import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from time import monotonic, perf_counter
from typing import Any

from stoker.cache.locations.reads import RemoteReads
from stoker.cache.locations.upcoming import Upcoming
from stoker.cache.scope import current
from stoker.compiler.collation.choice import PADDING, UNKNOWN, Collation
from stoker.compiler.collation.rows import BatchRows
from stoker.compiler.recorded.run import RecordedRun
from stoker.compiler.recorded.samples import len_or_zero
from stoker.compiler.recorded.whole.memo import name_of_dataset
from stoker.compiler.spot_check import SpotCheck
from stoker.errors import FallBack, Unsupported
from stoker.memory.leases import Allocator
from stoker.order.tasks import Task
from stoker.plan.choice import Choice
from stoker.plan.plain import PlainPath, Workload, takes_batches
from stoker.plan.reseeding import shared_with_threads
from stoker.plan.seeding import Seeding, warn_of_repeat
from stoker.state.dataset import DatasetState
from stoker.state.draws import EVERY_GLOBAL

# A check of the Dataset's state that takes less than this is made before every batch.
_QUICK_SECONDS = 2e-5
_SHORTEST_PASS = 1024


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
    ) -> None:
        self._choice, self._state, self._notices = choice, state, spot_check.notices
        self._threads_seen, self._recorded = 1, recorded
        self._report = spot_check.recording
        self.tasks_ahead: Callable[[int], list[Task]] | None = None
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

    def end_reads(self) -> None:
        if reads := self._scope.reads:
            reads.close()
            self._scope = self._scope._replace(reads=None)

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self._reads_pass: tuple[Any, ...] = ()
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
        reads = self._begin_reads(task)
        try:
            loaded = super().load(task)
        finally:
            if reads:
                reads.end_batch()
        if self._recorded and self._recorded.rows:
            self._recorded.rows.finish()
        return loaded

    @cached_property
    def _length(self) -> int:
        return len_or_zero(self._work.dataset)

    def _begin_reads(self, task: Task) -> RemoteReads | None:
        work, reads, positions = self._work, self._scope.reads, task.positions
        if self._choice.veto or not self._choice.traits.unknown:
            return None
        client = work.cache_client
        # A sampler that never ends gets an epoch's checks after each pass over the Dataset.
        passes = positions.start // max(self._length, _SHORTEST_PASS)
        this_pass = (client and client.epoch_began, task.key, passes)
        if reads is None or self._reads_pass != this_pass:
            self.end_reads()
            since = client.epoch_began if client and not passes else monotonic()
            upcoming = Upcoming(work.dataset, client, name_of_dataset)
            reads = RemoteReads(upcoming, client, since, self._length, self._report.add_read)
            self._scope, self._reads_pass = self._scope._replace(reads=reads), this_pass
        reads.begin_batch(task, self.tasks_ahead, partial(self.current.__getitem__, 0))
        return reads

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
        is_watched = is_watched and state.snapshot.seconds < _QUICK_SECONDS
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
            warnings.warn(
                "This DataLoader is loading on another thread than the one that made it, so its "
                "samples draw from the global generators unseeded, as in torch. For repeatable "
                "samples, give it workers, or make it on the thread that iterates it.",
                RuntimeWarning,
                stacklevel=1,
            )
