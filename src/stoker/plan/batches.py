"""Runs a plan's graph on whole batches, and compares rows of them with the plain path."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod
from time import perf_counter
from typing import Any, NamedTuple

import torch

from stoker.compiler.batch.context import BatchContext, first_words
from stoker.compiler.dataset_plan import TEXT, DatasetPlan, Fill, assemble, columns_of
from stoker.compiler.datasets.rows import index_type_of, int_array
from stoker.errors import FallBack, Unsupported
from stoker.kernels.native import address_of
from stoker.kernels.threads import KernelRunner
from stoker.memory.leases import Allocator
from stoker.ops.image.lookup import Coded, LookupTable
from stoker.order.seeds import SAMPLE, TORCH, SeedTable
from stoker.order.tasks import Task
from stoker.plan.plain import PlainPath, Work
from stoker.state.compare import difference

# A check that has taken this long stops at the rows that it has.
_CHECK_SECONDS = 0.05
EVERY_ROW = -1
_NO_SEEDS = SeedTable(0, SAMPLE, [])


class Draft(NamedTuple):
    """A batch that is yet to be checked and handed over."""

    batch: Any
    outs: list[torch.Tensor]
    root: DatasetPlan
    context: BatchContext
    seconds: float


class BatchWriter:
    """For one thread."""

    def __init__(
        self,
        root: DatasetPlan,
        allocator: Allocator,
        threads: int,
        work: Work,
        tables: Sequence[LookupTable | None] = (),
        finish: Callable[[Any], Any] | None = None,
        without: Sequence[bool] = (),
    ) -> None:
        """Columns with one of `tables` are written as its codes, those `without` not at all."""
        self._root, self._threads, self._work = root, threads, work
        # The user's code may treat a NumPy integer or a tensor otherwise than an int.
        self.index_type = work.index_type if root.users else None
        self._tables, self._finish, self._without = tables if any(tables) else (), finish, without
        self._columns = [(column.shape, column.dtype) for column in columns_of(root.outline)]
        for number, table in enumerate(self._tables):
            if table:
                self._columns[number] = (self._columns[number][0], torch.uint8)
        self._texts = [column is TEXT for column in columns_of(root.outline)]
        flat = root.outline == columns_of(root.outline)
        self._flat = flat and not (any(self._texts) or self._tables)
        self._allocator = allocator
        sample_bytes = sum(prod(shape) * dtype.itemsize for shape, dtype in self._columns)
        self._runner = KernelRunner(sample_bytes, threads)
        self._seeds = _NO_SEEDS
        self._size = 0
        self._makers: list[Callable[[], Any]] = []

    def on(self, threads: int) -> "BatchWriter":
        """The same work, for another thread to do with this many."""
        basis = (self._root, self._allocator, threads, self._work)
        return BatchWriter(*basis, self._tables, self._finish, self._without)

    @cached_property
    def signature(self) -> int:
        return hash(self._root.signature())

    def run(self, task: Task, context: BatchContext | None = None, outs: Any = None) -> Any:
        indices = indices_of(task, self.index_type)
        root, size = self._root, len(indices)
        outs = outs or self._allocate(size)
        words = first_words(self._table(task), task.positions, root.words) if root.words else None
        fill = Fill(indices, None, size, [], context)
        root.fill(fill, outs, 0 if words is None else address_of(words))
        if fill.calls and self._runner.run(fill.calls, size):
            raise FallBack
        if self._flat:
            return outs[:]
        if self._tables:
            outs = [Coded(o, t) if t else o for o, t in zip(outs, self._tables, strict=True)]
        batch = assemble(root.outline, iter(outs))
        return self._finish(batch) if self._finish else batch

    def draft(self, task: Task, earlier: Draft | None = None) -> Draft:
        """With `earlier`, what it has made of files is kept if nothing about them has changed."""
        began, context = (
            perf_counter(),
            BatchContext(task, self._table(task), self._work.cache_client, self._threads),
        )
        forms = earlier and [getattr(out, "dtype", torch.uint8) for out in earlier.outs]
        fits = earlier and earlier.root.outline == self._root.outline and not earlier.context.unread
        if earlier and fits and forms == [dtype for _, dtype in self._columns]:
            outs, context.earlier = earlier.outs, earlier.context.receipts
        else:
            outs = self._allocate(len(task.positions))
        batch = self.run(task, context, outs)
        if earlier and not context.hits + context.misses:
            context.hits, context.misses = earlier.context.hits, earlier.context.misses
        return Draft(batch, outs, self._root, context, perf_counter() - began)

    def _allocate(self, size: int) -> list[torch.Tensor]:
        if size != self._size:
            self._size, maker = size, self._allocator.maker
            self._makers = [
                ([""] * size).copy if is_text else maker((size, *shape), dtype)
                for is_text, (shape, dtype) in zip(self._texts, self._columns, strict=True)
            ]
            for number in (number for number, passed in enumerate(self._without) if passed):
                self._makers[number] = lambda: None
        return [make() for make in self._makers]

    def _table(self, task: Task) -> SeedTable:
        if self._seeds is _NO_SEEDS or self._seeds.key != task.key:
            self._seeds = SeedTable(task.key, SAMPLE, [TORCH])
        return self._seeds


def indices_of(task: Task, index_type: type | None) -> Any:
    """As an int64 array. With `index_type`, the sampler must have given that type."""
    if index_type and index_type is not (int if task.is_array else index_type_of(task.indices)):
        raise FallBack
    if task.is_array:
        return task.indices
    try:
        array = int_array(task.indices)
    except Unsupported:
        raise FallBack from None
    if not len(array):
        raise FallBack
    return array


def compare_rows(plain: PlainPath, task: Task, batch: Any, count: int, turn: int) -> str | None:
    """Compare `count` rows, which differ from one turn to the next, with the plain path's."""
    size = len(task.positions)
    spread = {(turn * 37 + step * (size - 1) // max(count - 1, 1)) % size for step in range(count)}
    rows = sorted(range(size) if count == EVERY_ROW else spread)
    samples, deadline = [], perf_counter() + _CHECK_SECONDS
    try:
        for row in rows:
            samples.append(plain.load(task.part(row, row + 1))[0][0])
            if count != EVERY_ROW and perf_counter() > deadline:
                break
        rows = rows[: len(samples)]
        want = plain.collate(task, samples, rows)
    except Exception as error:
        return f"the library raised {error!r}"
    return difference(rows_of(batch, rows), want)


def rows_of(batch: Any, rows: list[int]) -> Any:
    if isinstance(batch, torch.Tensor):
        return torch.stack([batch[row] for row in rows]).cpu()
    if type(batch) is Coded:
        return batch.table.apply(rows_of(batch.codes, rows))
    if isinstance(batch, dict):
        return {name: rows_of(part, rows) for name, part in batch.items()}
    if isinstance(batch[0], str):
        return type(batch)(batch[row] for row in rows)
    return [rows_of(part, rows) for part in batch]
