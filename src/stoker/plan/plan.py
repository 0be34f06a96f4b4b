"""One epoch's plan: whole batches where that is proven, else the plain path with what fuses."""

import warnings
from dataclasses import replace
from functools import cached_property
from math import prod
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import default_collate, default_convert

from stoker.kernels.layout import MAX_WORDS
from stoker.kernels.native import kernels, photo_kernels
from stoker.memory.leases import Allocator, Buffers
from stoker.order.tasks import Task
from stoker.plan.batches import EVERY_ROW, Batches, Draft, rows_of, spot_check
from stoker.plan.coded import Table
from stoker.plan.collate import Collator, added_types, why_not_stock
from stoker.plan.datasets import recognise
from stoker.plan.errors import Skipped
from stoker.plan.guard import Guard
from stoker.plan.huggingface import finisher_for, why_not_stacked
from stoker.plan.nodes import Aids, Basis, GiveUp, Node, columns_of
from stoker.plan.plain import Nothing, PlainPath, Work
from stoker.plan.reach import Reach, reach
from stoker.plan.steps import AS_IS, CACHED, COMPILED, FUSED, Step
from stoker.ranges import stage

_FIRST_CHECK_ROWS, _LATER_CHECK_ROWS = 8, 1
_MIN_BATCHES_A_PLAN = 8
# A batch for a device that takes this much is worth writing while the step before it runs.
_AHEAD_BYTES = 4 << 20


class Plan:
    """Made anew for each epoch, so it holds nothing stale."""

    def __init__(
        self, work: Work, guard: Guard, allocator: Allocator, threads: int, sent_rows: int = 0
    ) -> None:
        """`sent_rows` is the batch size if batches go to a device, where they may be decoded."""
        self.work, self._sent_rows = work, sent_rows
        self._guard = guard
        self._allocator = allocator
        self._threads = threads
        self.follows_changes = True
        self.in_background = False
        self.recognise()

    def recognise(self) -> None:
        work = self.work
        self._veto = None if work.compile else "compile is off"
        self.ambient = _ambient_change()
        self._veto = self._veto or self._guard.failure or self.ambient
        if self._veto or work.as_it_is:
            self.root = Node(work.dataset, self._veto or "no step of it can be compiled")
        else:
            self.root = recognise(work.dataset, work.index_type)
        self._collate_why = why_not_stock(work.collate_fn) if work.batched else "batch_size is None"
        self._finish = None
        if self._collate_why and work.batched:
            self._finish = finisher_for(work.collate_fn, self.root.outline)
        self._why: str | None = self._veto or self.root.why
        if not (self._why or self._finish):
            self._why = self._collate_why or why_not_stacked(self.root.outline)
        if not self._why and self.root.words > MAX_WORDS:
            self._why = "a sample draws too many numbers"
        if not self._why and self._guard.is_fruitless(self.root.signature):
            self._why = "most batches proved unlike the first sample"
        self.tables: list[Table | None] = []
        if self._sent_rows and not self._why:
            self.tables = self.root.tables()
        self._batches = None if self._why else self._batches_for(self._threads)
        self._sheets = self.root.sketched or self.root.caches
        self._basis = Basis(self.root)
        self._may_change = bool(self.root.attributes() or self.root.taken)
        self._batches_run = self._samples_run = 0
        for stale in ("plain", "reach", "_reference"):
            vars(self).pop(stale, None)

    def move_to_background(self) -> None:
        """Another thread may be drawing, so from now on the global generators are left alone."""
        self.in_background = True
        vars(self).pop("plain", None)

    @property
    def compiled(self) -> bool:
        """Whether whole batches are written by kernels, now or once those are built."""
        return self._batches is not None and not self._failure

    @property
    def ready(self) -> bool:
        return kernels.ready() & (not self._sheets or photo_kernels.ready())

    @property
    def drafts(self) -> bool:
        """Whether Stoker's own threads are to load its batches: of files, or large and sent."""
        if not self.compiled or self.root.gil_bound:
            return False
        row_bytes = sum(prod(c.shape) * c.dtype.itemsize for c in columns_of(self.root.outline))
        return (self.root.caches or self._sent_rows * row_bytes >= _AHEAD_BYTES) and self.ready

    def wait_until_compiled(self) -> str | None:
        """Why whole batches cannot be written; None once they can."""
        if self._batches and not self.ready and kernels.wait() and self._sheets:
            photo_kernels.wait()
        return self._why or self._failure

    def finish(self, batch: Any) -> Any:
        return self._finish(batch) if self._finish else batch

    def difference_from_plain(self, task: Task, batch: Any) -> str | None:
        return spot_check(self._reference, task, batch, _FIRST_CHECK_ROWS, 0)

    @property
    def _failure(self) -> str | None:
        return kernels.failure or (photo_kernels.failure if self._sheets else None)

    @property
    def unknown(self) -> bool:
        """Whether it runs code that Stoker knows nothing of."""
        converts = not self.work.batched and self.work.collate_fn is default_convert
        collates = self._collate_why is None and not (added_types() and self._batches is None)
        return self.root.unknown or not (converts or collates or self._finish)

    @cached_property
    def reach(self) -> Reach:
        return reach(dataset=self.work.dataset, collate_fn=self.work.collate_fn)

    @cached_property
    def plain(self) -> PlainPath:
        """The per-sample path. It leaves out only seeding that nothing could see."""
        work, root = self.work, self.root
        if self.in_background and work.seeded:
            work = replace(work, seeded=False)
        if (self._batches is None or root.caches) and work.seeded and not self._veto:
            work = replace(work, dataset=root.stand_in(Aids(self._guard, work.shelf)))
        return PlainPath(
            work,
            self.reach.generators if self.unknown or root.users else {},
            collate=None if self._veto or self._collate_why else Collator(self._allocator),
            samples_draw=root.unknown or root.random or root.users,
            collate_draws=self.unknown,
        )

    def run(self, task: Task) -> Any:
        if self._may_change and self.follows_changes:
            self._follow_changes(len(task.positions))
        batches = self._batches
        if batches is None or not ((kernels.loaded and not self._sheets) or self.ready):
            return self._run_plain(task)
        if self._sheets:
            return self._hand_over(task, self.draft(task, self._threads))
        guard, began = self._guard, perf_counter()
        try:
            batch = batches.run(task)
        except GiveUp:
            return self._give_up(batches, task)
        guard.successes += 1
        return self._checked_if_due(batches, task, batch, perf_counter() - began)

    def draft(self, task: Task, threads: int, earlier: Draft | None = None) -> Draft | None:
        """Any thread may call this: it touches no generator, and runs none of the user's code."""
        try:
            if (batches := self._batches) is None:
                return None
            return batches.on(threads).draft(task, earlier)
        except GiveUp:
            return None

    def accept(self, task: Task, draft: Draft | None) -> Any:
        """The batch that another thread has drafted, perhaps during the epoch before."""
        self._follow_changes(len(task.positions))
        if draft and draft.root is not self.root:
            draft = self.draft(task, self._threads, draft)
        return self._hand_over(task, draft)

    def _hand_over(self, task: Task, draft: Draft | None) -> Any:
        guard, batches, shelf = self._guard, self._batches, self.work.shelf
        if draft is None or batches is None:
            return self._give_up(batches, task)
        guard.successes += 1
        if shelf:
            shelf.count(draft.sheet.hits, draft.sheet.misses)
        if draft.sheet.unread:
            return self._without_unread(task, draft)
        return self._checked_if_due(batches, task, draft.batch, draft.seconds)

    def _checked_if_due(self, batches: Batches, task: Task, batch: Any, seconds: float) -> Any:
        due = self._guard.is_new(batches.signature) or self._guard.is_due(seconds)
        if due and not (self.in_background and self.root.random):
            return self._checked(batches, task, batch)
        return batch

    def _give_up(self, batches: Batches | None, task: Task) -> Any:
        if batches:
            self._guard.note_give_up(batches.signature)
        return self._run_plain(task)

    def _without_unread(self, task: Task, draft: Draft) -> Any:
        """Drop the rows whose files are bad, if the plain path would drop exactly those."""
        plain, unread = self.plain, draft.sheet.unread
        if self.work.skip_errors:
            before = len(plain.skipped)
            with plain.isolation:
                loaded = [plain.load(task.part(row, row + 1))[0] for row in sorted(unread)]
            if all(samples is Nothing for samples in loaded):
                rows = [row for row in range(len(task.positions)) if row not in unread]
                return rows_of(draft.batch, rows) if rows else Nothing
            del plain.skipped[before:]
        return self._run_plain(task)

    def _batches_for(self, threads: int) -> Batches:
        return Batches(self.root, self._allocator, threads, self.work, self.tables, self._finish)

    def _follow_changes(self, samples: int) -> None:
        """Plan again after an assignment, and after each pass of an iterator that never ends."""
        passed = self._batches_run >= _MIN_BATCHES_A_PLAN and self._samples_run >= self._length
        if passed or not self._basis.holds():
            self.recognise()
        self._batches_run += 1
        self._samples_run += samples

    @cached_property
    def _length(self) -> int:
        return len(self.work.dataset)

    def _run_plain(self, task: Task) -> Any:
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

    def take_skipped(self) -> list[Skipped]:
        if "plain" not in vars(self) or not self.plain.skipped:
            return []
        skipped, self.plain.skipped = self.plain.skipped, []
        return skipped

    def _checked(self, batches: Batches, task: Task, batch: Any, again: bool = False) -> Any:
        guard = self._guard
        rows = _FIRST_CHECK_ROWS if guard.is_new(batches.signature) else _LATER_CHECK_ROWS
        if again:
            rows = EVERY_ROW
        reference = self._reference
        with stage("guard"):
            found = guard.check(
                batches.signature, lambda: spot_check(reference, task, batch, rows, guard.checks)
            )
        if found is None:
            return batch
        if again:
            guard.fail(found)
        # The user may have changed the Dataset in mid-epoch: only a fresh plan can be at fault.
        self.recognise()
        draft = self.draft(task, self._threads)
        if draft and self._batches and not draft.sheet.unread:
            return self._checked(self._batches, task, draft.batch, again=True)
        return self.plain.run(task)

    @cached_property
    def _reference(self) -> PlainPath:
        work = replace(self.work, skip_errors=False, seeded=True, shelf=None)
        collate = None if self._finish else Collator(Buffers())
        return PlainPath(
            work, {}, collate, samples_draw=self.root.random or self.root.users, collate_draws=False
        )

    def steps(self, fuses: bool) -> list[Step]:
        failure = self._failure and f"the kernels could not be built ({self._failure})"
        why = self._why or failure
        steps = self.root.steps(why)
        if failure or not fuses:
            status = failure or "threads run the library's own code"
            steps = [
                replace(s, how=AS_IS, why=status) if s.how in (FUSED, CACHED) else s for s in steps
            ]
        if self.work.shelf is None:
            off = {"how": "every epoch", "why": "the cache is off"}
            steps = [replace(s, **off) if s.how == CACHED else s for s in steps]  # type: ignore[arg-type]
        name = getattr(self.work.collate_fn, "__name__", type(self.work.collate_fn).__name__)
        if why is None:
            return [*steps, Step(name, "pure", COMPILED)]
        if self._collate_why is None and not self._veto:
            return [*steps, Step(name, "pure", "stacked into reused memory")]
        stock = self.work.collate_fn in (default_collate, default_convert)
        return [*steps, Step(name, "pure" if stock else "opaque", "as it is, per batch")]


def _ambient_change() -> str | None:
    """A setting of this thread that changes what torch's functions do."""
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
        return "a default device or another torch mode is active"
    return "CPU autocast is on" if torch.is_autocast_enabled("cpu") else None
