"""Makes a task's batch by the path that was chosen, and chooses again when that is out of date."""

import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import torch

from stoker import patches
from stoker.adapters.torch import dispatch_modes, function_modes
from stoker.compiler.collation.choice import kind_of_collation
from stoker.compiler.dataset_plan import guard_for
from stoker.compiler.recorded.run import RecordedRun
from stoker.compiler.spot_check import SpotCheck
from stoker.kernels.native import kernels, photo_kernels
from stoker.memory.leases import Allocator
from stoker.order.tasks import Task
from stoker.plan.batches import Draft
from stoker.plan.budget import Budget
from stoker.plan.choice import Choice
from stoker.plan.errors import Skipped
from stoker.plan.plain import EmptyBatch, Workload
from stoker.plan.race import Race
from stoker.plan.reads import EpochReads
from stoker.plan.reference import EVERY_ROW, FIRST_ROWS, LATER_ROWS, Reference, rows_of
from stoker.plan.samples import QUICK_SECONDS, SamplePath
from stoker.plan.seeding import twins_in
from stoker.ranges import stage
from stoker.state.dataset import DatasetState
from stoker.state.reach import Reach
from stoker.state.settings import library_settings
from stoker.state.snapshot import Snapshot

# However short the Dataset, everything is checked at most once in this many batches.
_MIN_BATCHES_A_PASS = 8
# A Dataset this long repays its first plan, whatever the budget says.
_LONG = 5000


class Plan:
    """It is kept from epoch to epoch."""

    choice: Choice
    _guard: Snapshot | None  # what the choice rests on in the Dataset
    _plain: SamplePath | None
    _reference: Reference | None
    _race: Race | None

    def __init__(
        self,
        work: Workload,
        spot_check: SpotCheck,
        allocator: Allocator,
        threads: int,
        sent_rows: int = 0,
        budgeted: bool = False,
    ) -> None:
        """`sent_rows` is the batch size if batches are sent to a device, and otherwise 0.

        If `budgeted`, it puts off planning where that has been taking too much of the time.
        """
        self.work, self.allocator, self.sent_rows = work, allocator, sent_rows
        self._spot_check, self._threads, self.budgeted = spot_check, threads, budgeted
        self.follows_changes = True  # False in a worker, whose loader tells it of changes
        self.in_background = False
        self.notices = spot_check.notices
        self.reads = EpochReads(work, spot_check.recording)
        self._recorded: RecordedRun | None = None  # it outlives a choice, with what it has learnt
        self.state = DatasetState.of(work.dataset, work.collate_fn)
        self.twins: Mapping[str, str] = {}
        self._budget = Budget.of(type(work.dataset))
        self._choose(put_off=self._is_over_budget() and self._length() < _LONG)
        self._begin_pass()

    @property
    def reach(self) -> Reach:
        return self.state.reach

    @property
    def setup_seconds(self) -> float:
        return self._recorded.setup_seconds if self._recorded else 0.0

    @property
    def plain(self) -> SamplePath:
        if self._plain is None:
            work = replace(self.work, seeded=False) if self.in_background else self.work
            with self._budget.spending():
                shared = (self.state, self._spot_check, self.allocator, self._threads, self.twins)
                self._plain = SamplePath(
                    work, self.choice, *shared, self._recorded_run(work), self.reads
                )
            if self.choice.writer is None and (self.choice.traits.unknown or self._is_burden()):
                # The Dataset's own code runs, and a recorded run checks what it keeps.
                self._guard = None
        return self._plain

    def _is_burden(self) -> bool:
        """Whether the guard is slow, and is that of traced code whose plan has been dropped."""
        choice, guard = self.choice, self._guard
        is_slow = guard is not None and guard.seconds >= QUICK_SECONDS and choice.traits.traced
        return is_slow and self._spot_check.why_dropped(choice.root.signature) is not None

    def _recorded_run(self, work: Workload) -> RecordedRun | None:
        choice, traits = self.choice, self.choice.traits
        if not work.seeded or choice.veto or choice.is_put_off:
            return None
        if not (traits.caches or (choice.writer is None and (traits.unknown or traits.expensive))):
            return None
        collation = kind_of_collation(work.collate_fn, work.batched)
        if self._recorded is None or self._recorded.collation != collation:
            parts = (work.cache_client, self._spot_check, work.batched, work.collate_fn)
            self._recorded = RecordedRun(work.dataset, *parts, work.torch_rng)
        return self._recorded

    def run(self, task: Task) -> Any:
        began = perf_counter() if self._race else 0
        if self.follows_changes:
            self._follow_changes(len(task.positions))
        choice = self.choice
        is_loaded = kernels.loaded and (photo_kernels.loaded or not choice.uses_photo_kernels)
        if choice.writer is None or not (is_loaded or choice.ready):
            return self._run_plain(task)
        if choice.traits.fetches:
            with self.reads.in_scope(task, may_look_ahead=True):
                draft = choice.writer.write(task, self._threads)
        else:
            draft = choice.writer.write(task, self._threads)
        if self._race and draft and self._race.is_over(task, perf_counter() - began):
            self._end_race(self._race, draft, task)
        return self._hand_over(task, draft)

    def draft(self, task: Task, threads: int, earlier: Draft | None = None) -> Draft | None:
        """For another thread to call. None if the batch must take the plain path."""
        writer = self.choice.writer
        with self.reads.in_scope(task) if self.choice.traits.fetches else nullcontext():
            return writer.write(task, threads, earlier) if writer else None

    def accept(self, task: Task, draft: Draft | None) -> Any:
        """The batch that another thread has drafted, perhaps during the epoch before.

        Its files are looked at again, and its fields from memory written again.
        """
        self._follow_changes(len(task.positions))
        if draft and (draft.writer is not self.choice.writer or draft.is_written_again):
            draft = self.draft(task, self._threads, draft if draft.is_written_again else None)
        return self._hand_over(task, draft)

    def take_skipped(self) -> list[Skipped]:
        if self._plain is None or not self._plain.skipped:
            return []
        skipped, self._plain.skipped = self._plain.skipped, []
        return skipped

    def begin_epoch(self) -> None:
        if self.in_background:
            self.in_background, self._plain = False, None
        self._check_everything()

    def end_epoch(self) -> None:
        self.reads.tasks_ahead = None
        self.reads.end()

    def move_to_background(self) -> None:
        """Another thread may be drawing, so from now on the global generators are left alone."""
        self.in_background, self._plain = not self.work.torch_rng, None

    def has_new_generators(self) -> bool:
        """Whether the Dataset holds one that is not seeded before the next epoch."""
        self.state.refresh()
        known = self.choice.generators
        return any(known.get(path) is not each for path, each in self.reach.generators.items())

    def choose_again(self) -> None:
        self.state.refresh()
        self._choose(self._is_over_budget())
        self._begin_pass()

    def _choose(self, put_off: bool) -> None:
        self._modes = _read_modes()
        with self._budget.spending(), self.reads.in_scope(None):
            self.choice = Choice(
                self.work, self.state, self._spot_check, self.allocator, self.sent_rows, put_off
            )
            self._guard = guard_for(self.choice.root)
        self._facts = self._read_facts()
        self._plain = self._reference = self._race = None

    def _is_over_budget(self) -> bool:
        return self.budgeted and not self._budget.allows()

    def _read_facts(self) -> tuple[Any, ...]:
        return self.state.version, patches.revision(), library_settings(), self._spot_check.failure

    def _is_outdated(self) -> bool:
        """The check that is quick enough to make before each batch."""
        if self.choice.is_put_off:
            return not self._is_over_budget()
        if self._modes != _read_modes():
            return True
        return self._guard is not None and self._guard.change() is not None

    def _check_everything(self) -> None:
        """Add what is too slow to check before each batch: libraries, and all of the Dataset."""
        self.state.refresh()
        if self._facts != self._read_facts() or self._is_outdated():
            self._choose(self._is_over_budget())
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._batches_run = self._samples_run = 0
        self._pass_length: int | None = None
        twins = twins_in(self.reach) if self.work.twins is None else self.work.twins
        if twins != self.twins:
            self.twins, self._plain = twins, None
        if self._plain:
            self._plain.begin_epoch()

    def _follow_changes(self, samples: int) -> None:
        """An iterator that never ends gets an epoch's checks after each pass over the Dataset."""
        if self._batches_run == _MIN_BATCHES_A_PASS:
            self._pass_length = self._length()
        if self._pass_length is not None and self._samples_run >= self._pass_length:
            self._check_everything()
        elif self._is_outdated():
            self.choose_again()
        self._batches_run += 1
        self._samples_run += samples

    def _length(self) -> int:
        try:
            return len(self.work.dataset)
        except (TypeError, NotImplementedError, OverflowError):
            return sys.maxsize

    def _run_plain(self, task: Task) -> Any:
        plain = self.plain
        if self.in_background:
            plain.warn_if_unseeded()
        elif self.follows_changes:
            plain.follow_draws(planned_version=self._facts[0])
        with stage("samples"):
            return plain.run(task)

    def _hand_over(self, task: Task, draft: Draft | None) -> Any:
        if not self.choice.traits.downloads:
            return self._checked_or_plain(task, draft)
        with self.reads.replaying(task, draft.context.fetched if draft else {}):
            return self._checked_or_plain(task, draft)

    def _checked_or_plain(self, task: Task, draft: Draft | None) -> Any:
        spot_check, choice = self._spot_check, self.choice
        if draft is None:
            return self._fall_back(task)
        spot_check.lead += 1
        if choice.traits.caches and self.work.cache_client:
            self.work.cache_client.count(draft.context.hits, draft.context.misses)
        if draft.context.unread:
            return self._without_unread(task, draft)
        is_due = spot_check.is_new(draft.writer.signature) or spot_check.is_due(draft.seconds)
        if is_due and not (self.in_background and choice.traits.random):
            return self._checked(task, draft)
        return draft.batch

    def _fall_back(self, task: Task) -> Any:
        if writer := self.choice.writer:
            self._spot_check.note_fallback(writer.signature)
            # A failed attempt costs little beside a batch of photos.
            if self.choice.traits.fetches or not self.choice.uses_photo_kernels:
                self._give_up_if_dropped()
        return self._run_plain(task)

    def _give_up_if_dropped(self) -> None:
        if why := self._spot_check.why_dropped(self.choice.root.signature):
            self.choice.why, self.choice.writer, self._plain = why, None, None

    def _without_unread(self, task: Task, draft: Draft) -> Any:
        """Drop the rows whose files are bad, if the plain path would drop exactly those."""
        plain, unread = self.plain, draft.context.unread
        if self.work.skip_errors:
            before = len(plain.skipped)
            loaded = [plain.load(task.part(row, row + 1))[0] for row in sorted(unread)]
            if all(samples is EmptyBatch for samples in loaded):
                rows = [row for row in range(len(task.positions)) if row not in unread]
                return rows_of(draft.batch, rows) if rows else EmptyBatch
            del plain.skipped[before:]
        return self._run_plain(task)

    @property
    def reference(self) -> Reference:
        self._reference = self._reference or Reference(self.work, self.choice, self.reads)
        return self._reference

    def _checked(self, task: Task, draft: Draft) -> Any:
        is_new = self._spot_check.is_new(draft.writer.signature)
        if is_new and not self.choice.uses_photo_kernels:
            self._race = Race()
        if self._difference(task, draft, FIRST_ROWS if is_new else LATER_ROWS) is None:
            return draft.batch
        # A library may have been patched in mid-epoch: only a fresh plan can be at fault.
        self._choose(put_off=False)
        if (fresh := self.draft(task, self._threads)) and not fresh.context.unread:
            if (found := self._difference(task, fresh, EVERY_ROW)) is None:
                return fresh.batch
            self._spot_check.fail(found)
            self._choose(put_off=False)
        return self.plain.run(task)

    def _difference(self, task: Task, draft: Draft, rows: int) -> str | None:
        compare = partial(self.reference.compare, task, draft.batch, rows, self._spot_check.checks)
        with stage("guard"):
            return self._spot_check.check(draft.writer.signature, compare)

    def _end_race(self, race: Race, draft: Draft, task: Task) -> None:
        def write(task: Task) -> None:
            self._is_outdated()  # a compiled batch cannot do without this check
            # One thread, as the plain path has: on a busy host, threads wait for each other.
            draft.writer.write(task, threads=1)

        self._race = None
        with self.allocator.scratch():
            lost = not self.in_background and race.plain_wins(write, self.reference, task)
        if lost:
            why = "whole batches measured slower than the plain path"
            self._spot_check.drop(draft.writer.signature, why)
            self._give_up_if_dropped()


def _read_modes() -> tuple[Any, ...]:
    """The settings of this thread that a plan rests on."""
    autocast = torch.is_autocast_enabled("cpu")
    return function_modes(), dispatch_modes(), autocast, torch.get_default_dtype()
