"""A loader's plan: whole batches where that is proven, else the plain path with what fuses."""

import sys
import threading
import warnings
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import default_collate, default_convert

from stoker import patches
from stoker.adapters.torch import dispatch_modes, function_modes, modes_test, module_test
from stoker.compiler.collate import Collator, added_types, why_not_stock
from stoker.compiler.dataset_plan import DatasetPlan, Runtime, columns_of, guard_for
from stoker.compiler.datasets.recognise import recognise
from stoker.compiler.spot_check import SpotCheck
from stoker.compiler.steps import AS_IS, CACHED, COMPILED, FUSED, Step
from stoker.compiler.trainer_collate import finisher_for, why_not_stacked
from stoker.errors import FallBack
from stoker.kernels.layout import MAX_WORDS
from stoker.kernels.native import kernels, photo_kernels
from stoker.memory.leases import Allocator, Buffers
from stoker.ops.image.lookup import LookupTable
from stoker.order.seeds import TORCH
from stoker.order.tasks import Task
from stoker.plan.batches import EVERY_ROW, BatchWriter, Draft, compare_rows, rows_of
from stoker.plan.budget import Budget
from stoker.plan.errors import Skipped
from stoker.plan.plain import Nothing, PlainPath, Work
from stoker.plan.race import Race
from stoker.plan.reseeding import shared_with_threads
from stoker.plan.seeding import Seeding, twins_in, warn_of_repeat
from stoker.ranges import stage
from stoker.state.dataset import DatasetState
from stoker.state.draws import EVERY_GLOBAL
from stoker.state.reach import Reach
from stoker.state.settings import library_settings
from stoker.state.snapshot import Snapshot

_FIRST_CHECK_ROWS, _LATER_CHECK_ROWS = 8, 1
_MIN_BATCHES_A_PLAN = 8
# A batch for a device that takes this much is worth writing while the step before it runs.
_AHEAD_BYTES = 4 << 20


# A Dataset this long repays its first plan, whatever the budget says.
_LONG = 5000
# A check of the Dataset's state that takes less than this is made before every batch.
_QUICK_SECONDS = 2e-5
_NOT_YET = "it changes so often, or is so short, that planning would cost more than it saves"


class Plan:
    """It is kept from epoch to epoch, and made anew when anything that it rests on changes."""

    def __init__(
        self,
        work: Work,
        spot_check: SpotCheck,
        allocator: Allocator,
        threads: int,
        sent_rows: int = 0,
        thrifty: bool = False,
    ) -> None:
        """`sent_rows` is the batch size if batches go to a device, where they may be decoded.

        If `thrifty`, it puts off planning where that has been taking too much of the time.
        """
        self.work, self.allocator, self.sent_rows = work, allocator, sent_rows
        self._spot_check, self._threads, self.thrifty = spot_check, threads, thrifty
        self.follows_changes = True
        self.in_background = False
        self.state = DatasetState.of(work.dataset, work.collate_fn)
        self._budget = Budget.of(type(work.dataset))
        self._recognise(thrifty and not self._budget.allows() and self._length() < _LONG)
        self._begin_pass()

    def begin_epoch(self) -> None:
        """Check what is too slow to check before each batch: libraries, and all of the Dataset."""
        if self.in_background:
            self.in_background = False
            vars(self).pop("plain", None)
        self._check_everything()

    def _check_everything(self) -> None:
        self.state.refresh()
        if self._facts != self._read_facts() or self._is_outdated():
            self._recognise(self.thrifty and not self._budget.allows())
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._batches_run = self._samples_run = 0
        self._pass_length: int | None = None
        twins = twins_in(self.reach) if self.work.twins is None else self.work.twins
        if twins != vars(self).get("twins"):
            self.twins = twins
            vars(self).pop("plain", None)
        if "plain" in vars(self):
            self.plain.begin_epoch()

    def _read_facts(self) -> tuple[Any, ...]:
        failure = self._spot_check.failure
        return self.state.version, patches.revision(), library_settings(), failure

    def _is_outdated(self) -> bool:
        if self._is_put_off:
            return not self.thrifty or self._budget.allows()
        if self._modes != _read_modes():
            return True
        return self._guard is not None and self._guard.change() is not None

    def recognise(self) -> None:
        self.state.refresh()
        self._recognise(self.thrifty and not self._budget.allows())
        self._begin_pass()

    def _recognise(self, put_off: bool) -> None:
        work, self._modes = self.work, _read_modes()
        self._veto = None if work.compile else "compile is off"
        self.ambient = _ambient_change()
        self._veto = self._veto or self._spot_check.failure or self.ambient
        self._veto = self._veto or modes_test.failure or module_test.failure
        self._is_put_off = put_off and not self._veto
        self._held = dict(self.reach.generators)
        self._race: Race | None = None
        with self._budget.spending():
            if self._veto or work.as_it_is or put_off:
                why = self._veto or (_NOT_YET if put_off else "no step of it can be compiled")
                self.root = DatasetPlan(work.dataset, why)
            else:
                self.root = recognise(work.dataset, work.index_type)
            self._choose_path()
            self._guard: Snapshot | None = guard_for(self.root)
        self._facts = self._read_facts()

    def _choose_path(self) -> None:
        work = self.work
        self._collate_why = why_not_stock(work.collate_fn) if work.batched else "batch_size is None"
        self._finish = None
        if self._collate_why and work.batched:
            self._finish = finisher_for(work.collate_fn, self.root.outline)
        self._why: str | None = self._veto or self.root.why
        if not (self._why or self._finish):
            self._why = self._collate_why or why_not_stacked(self.root.outline)
        if not self._why and self.root.random and work.torch_rng:
            self._why = 'with rng="torch", samples draw one after another'
        if not self._why and self.root.words > MAX_WORDS:
            self._why = "a sample draws too many numbers"
        self._why = self._why or self._spot_check.why_dropped(self.root.signature)
        self.tables: list[LookupTable | None] = []
        if self.sent_rows and not self._why:
            self.tables = self.root.tables()
        self._batches = None if self._why else self._batches_for(self._threads)
        self._needs_context = self.root.renders or self.root.caches
        for stale in ("plain", "_reference"):
            vars(self).pop(stale, None)

    def has_new_generators(self) -> bool:
        """Whether the Dataset holds one that is not seeded before the next epoch."""
        self.state.refresh()
        return any(self._held.get(path) is not each for path, each in self.reach.generators.items())

    def move_to_background(self) -> None:
        """Another thread may be drawing, so from now on the global generators are left alone."""
        self.in_background = not self.work.torch_rng
        vars(self).pop("plain", None)

    @property
    def compiled(self) -> bool:
        """Whether whole batches are written by kernels, now or once those are built."""
        return self._batches is not None and not self._failure

    @property
    def ready(self) -> bool:
        return kernels.ready() & (not self._needs_context or photo_kernels.ready())

    @property
    def drafts(self) -> bool:
        """Whether Stoker's own threads are to load its batches: of files, or large and sent."""
        if not self.compiled or self.root.gil_bound:
            return False
        row_bytes = sum(prod(c.shape) * c.dtype.itemsize for c in columns_of(self.root.outline))
        return (self.root.caches or self.sent_rows * row_bytes >= _AHEAD_BYTES) and self.ready

    def wait_until_compiled(self) -> str | None:
        """Why whole batches cannot be written; None once they can."""
        if self._batches and not self.ready and kernels.wait() and self._needs_context:
            photo_kernels.wait()
        return self._why or self._failure

    def finish(self, batch: Any) -> Any:
        return self._finish(batch) if self._finish else batch

    def difference_from_plain(self, task: Task, batch: Any) -> str | None:
        return compare_rows(self._reference, task, batch, _FIRST_CHECK_ROWS, 0)

    @property
    def _failure(self) -> str | None:
        return kernels.failure or (photo_kernels.failure if self._needs_context else None)

    @property
    def unknown(self) -> bool:
        """Whether it runs code that Stoker knows nothing of."""
        return self.root.unknown or not (self._collates_plainly or self._finish)

    @property
    def _collates_plainly(self) -> bool:
        converts = not self.work.batched and self.work.collate_fn is default_convert
        return converts or (
            self._collate_why is None and not (added_types() and self._batches is None)
        )

    @property
    def reach(self) -> Reach:
        return self.state.reach

    @property
    def rng_ids(self) -> frozenset[int]:
        """The global generators that a sample can draw from."""
        if not (self.root.unknown or self.root.users):
            return frozenset({TORCH} if self.root.random else ())
        return self.state.sample_rng_ids | (EVERY_GLOBAL if not self.work.compile else frozenset())

    @property
    def held(self) -> dict[str, Any]:
        """The other generators that a sample can draw from."""
        paths = self.state.sample_generators if self.root.unknown or self.root.users else ()
        return {path: self._held[path] for path in paths if path in self._held}

    @cached_property
    def plain(self) -> PlainPath:
        """The per-sample path. It leaves out only seeding that nothing could see."""
        work, root = self.work, self.root
        is_seeded = work.seeded and not self.in_background
        if (self._batches is None or root.caches) and is_seeded and not self._veto:
            with self._budget.spending():
                work = replace(
                    work, dataset=root.stand_in(Runtime(self._spot_check, work.cache_client))
                )
        if self._batches is None and work.dataset is self.work.dataset:
            # The Dataset itself is called, so nothing can be stale.
            self._guard = None
        collate = None if self._veto or self._collate_why else Collator(self.allocator)
        if work.torch_rng or not is_seeded:
            return PlainPath(work, collate)
        state, notices, for_collate = self.state, self._spot_check.notices, None
        for_samples = Seeding(
            self.rng_ids, self.held, self.twins, notices, state.generators_of_sample, work.compile
        )
        for_samples.on_stray_draw = partial(warn_of_repeat, state, notices)
        if not self._collates_plainly:
            for_collate = Seeding(state.rng_ids | EVERY_GLOBAL, self._held, self.twins)
        return PlainPath(work, collate, for_samples, for_collate)

    def run(self, task: Task) -> Any:
        began = perf_counter()
        if self.follows_changes:
            self._follow_changes(len(task.positions))
        batches = self._batches
        if batches is None or not ((kernels.loaded and not self._needs_context) or self.ready):
            return self._run_plain(task)
        if self._needs_context:
            return self._hand_over(task, self.draft(task, self._threads))
        try:
            batch = batches.run(task)
        except FallBack:
            return self._fall_back(batches, task)
        self._spot_check.successes += 1
        seconds = perf_counter() - began
        if self._race and self._race.is_over(task, seconds):
            self._end_race(self._race, batches, task)
        return self._checked_if_due(batches, task, batch, seconds)

    def _end_race(self, race: Race, batches: BatchWriter, task: Task) -> None:
        self._race = None
        with self.allocator.scratch():
            lost = not self.in_background and race.plain_wins(batches.run, self._reference, task)
        if lost:
            self._spot_check.drop(
                batches.signature, "whole batches measured slower than the plain path"
            )
            self._choose_path()

    def draft(self, task: Task, threads: int, earlier: Draft | None = None) -> Draft | None:
        """Any thread may call this: it touches no generator, and runs none of the user's code."""
        try:
            if (batches := self._batches) is None:
                return None
            return batches.on(threads).draft(task, earlier)
        except FallBack:
            return None

    def accept(self, task: Task, draft: Draft | None) -> Any:
        """The batch that another thread has drafted, perhaps during the epoch before.

        Its files are looked at again, and its fields from memory written again.
        """
        self._follow_changes(len(task.positions))
        if draft and (draft.root is not self.root or self.root.caches):
            draft = self.draft(task, self._threads, draft)
        return self._hand_over(task, draft)

    def _hand_over(self, task: Task, draft: Draft | None) -> Any:
        spot_check, batches, cache_client = self._spot_check, self._batches, self.work.cache_client
        if draft is None or batches is None:
            return self._fall_back(batches, task)
        spot_check.successes += 1
        if cache_client:
            cache_client.count(draft.context.hits, draft.context.misses)
        if draft.context.unread:
            return self._without_unread(task, draft)
        return self._checked_if_due(batches, task, draft.batch, draft.seconds)

    def _checked_if_due(self, batches: BatchWriter, task: Task, batch: Any, seconds: float) -> Any:
        due = self._spot_check.is_new(batches.signature) or self._spot_check.is_due(seconds)
        if due and not (self.in_background and self.root.random):
            return self._checked(batches, task, batch)
        return batch

    def _fall_back(self, batches: BatchWriter | None, task: Task) -> Any:
        if batches:
            self._spot_check.note_fallback(batches.signature)
            if self._spot_check.why_dropped(self.root.signature) and not self._needs_context:
                self._choose_path()
        return self._run_plain(task)

    def _without_unread(self, task: Task, draft: Draft) -> Any:
        """Drop the rows whose files are bad, if the plain path would drop exactly those."""
        plain, unread = self.plain, draft.context.unread
        if self.work.skip_errors:
            before = len(plain.skipped)
            loaded = [plain.load(task.part(row, row + 1))[0] for row in sorted(unread)]
            if all(samples is Nothing for samples in loaded):
                rows = [row for row in range(len(task.positions)) if row not in unread]
                return rows_of(draft.batch, rows) if rows else Nothing
            del plain.skipped[before:]
        return self._run_plain(task)

    def _batches_for(self, threads: int) -> BatchWriter:
        return BatchWriter(self.root, self.allocator, threads, self.work, self.tables, self._finish)

    def _follow_changes(self, samples: int) -> None:
        """Plan again after a change. An iterator that never ends is treated as epochs."""
        if self._batches_run == _MIN_BATCHES_A_PLAN:
            self._pass_length = self._length()
        if self._pass_length is not None and self._samples_run >= self._pass_length:
            self._check_everything()
        elif self._is_outdated():
            self.recognise()
        self._batches_run += 1
        self._samples_run += samples

    def _length(self) -> int:
        try:
            return len(self.work.dataset)
        except (TypeError, NotImplementedError, OverflowError):
            return sys.maxsize

    def _run_plain(self, task: Task) -> Any:
        if (seeding := self.plain.seeding) and self.follows_changes:
            self._follow_draws(seeding)
        if self.in_background and (self.unknown or self.root.random):
            warnings.warn(
                "This DataLoader is loading on another thread than the one that made it, so its "
                "samples draw from the global generators unseeded, as in torch. For repeatable "
                "samples, give it workers, or make it on the thread that iterates it.",
                RuntimeWarning,
                stacklevel=1,
            )
        with stage("samples"):
            return self.plain.run(task)

    def _follow_draws(self, seeding: Seeding) -> None:
        """A change to the Dataset may bring code that draws, and another thread may draw too."""
        state = self.state
        is_watched = seeding.unseeded and self.unknown and state.snapshot.seconds < _QUICK_SECONDS
        if is_watched and (state.version != self._facts[0] or state.snapshot.rebound()):
            seeding.widen()
        if (count := threading.active_count()) != seeding.threads_seen:
            seeding.threads_seen = count
            seedings = [seeding, *filter(None, [self.plain.for_collate])]
            rng_ids = frozenset().union(*(each.rng_ids for each in seedings))
            shared = shared_with_threads(rng_ids, self._spot_check.notices)
            for each in seedings:
                each.share(*shared)

    def take_skipped(self) -> list[Skipped]:
        if "plain" not in vars(self) or not self.plain.skipped:
            return []
        skipped, self.plain.skipped = self.plain.skipped, []
        return skipped

    def _checked(self, batches: BatchWriter, task: Task, batch: Any, again: bool = False) -> Any:
        spot_check = self._spot_check
        rows = _LATER_CHECK_ROWS
        if spot_check.is_new(batches.signature):
            rows, self._race = _FIRST_CHECK_ROWS, Race()
        if again:
            rows = EVERY_ROW
        reference = self._reference
        with stage("guard"):
            found = spot_check.check(
                batches.signature,
                lambda: compare_rows(reference, task, batch, rows, spot_check.checks),
            )
        if found is None:
            return batch
        if again:
            spot_check.fail(found)
        # A library may have been patched in mid-epoch: only a fresh plan can be at fault.
        self._recognise(put_off=False)
        draft = self.draft(task, self._threads)
        if draft and self._batches and not draft.context.unread:
            return self._checked(self._batches, task, draft.batch, again=True)
        return self.plain.run(task)

    @cached_property
    def _reference(self) -> PlainPath:
        work = replace(self.work, skip_errors=False, cache_client=None)
        collate = None if self._finish else Collator(Buffers())
        return PlainPath(work, collate, Seeding(self.rng_ids))

    def steps(self, fuses: bool) -> list[Step]:
        failure = self._failure and f"the kernels could not be built ({self._failure})"
        why = self._why or failure
        steps = self.root.steps(why)
        if failure or not fuses:
            status = failure or "threads run the library's own code"
            steps = [
                replace(s, how=AS_IS, why=status) if s.how in (FUSED, CACHED) else s for s in steps
            ]
        if self.work.cache_client is None:
            off = {"how": "every epoch", "why": "the cache is off"}
            steps = [replace(s, **off) if s.how == CACHED else s for s in steps]  # type: ignore[arg-type]
        name = getattr(self.work.collate_fn, "__name__", type(self.work.collate_fn).__name__)
        if why is None:
            return [*steps, Step(name, "pure", COMPILED)]
        if self._collate_why is None and not self._veto:
            return [*steps, Step(name, "pure", "stacked into reused memory")]
        stock = self.work.collate_fn in (default_collate, default_convert)
        return [*steps, Step(name, "pure" if stock else "opaque", "as it is, per batch")]


def _read_modes() -> tuple[Any, ...]:
    """The settings of this thread that a plan rests on."""
    modes = function_modes() + dispatch_modes()
    return modes, torch.is_autocast_enabled("cpu"), torch.get_default_dtype()


def _ambient_change() -> str | None:
    """A setting of this thread that changes what torch's functions do."""
    if function_modes() or dispatch_modes():
        return "a default device or another torch mode is active"
    return "CPU autocast is on" if torch.is_autocast_enabled("cpu") else None
