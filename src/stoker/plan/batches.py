"""Runs a plan's graph on whole batches, and compares rows of them with the plain path."""

from typing import Any

import torch
from torch.utils._pytree import tree_map

from stoker.kernels.native import kernels
from stoker.memory.leases import Allocator
from stoker.order.seeds import SAMPLE, TORCH, SeedTable
from stoker.order.tasks import Task
from stoker.plan.compare import difference
from stoker.plan.nodes import Fill, GiveUp, Node, assemble, columns_of
from stoker.plan.plain import PlainPath
from stoker.plan.rows import int_array
from stoker.plan.steps import Unsupported


class Batches:
    def __init__(self, root: Node, allocator: Allocator, threads: int) -> None:
        self.signature = hash(root.signature())
        self._root = root
        self._columns = [(column.shape, column.dtype) for column in columns_of(root.outline)]
        self._empty = allocator.empty
        self._threads = threads
        self._seeds: SeedTable | None = None

    def run(self, task: Task) -> Any:
        indices = task.indices if task.is_array else _as_array(task.indices)
        size, empty = len(indices), self._empty
        outs = [empty((size, *shape), dtype) for shape, dtype in self._columns]
        words = self._draw(task) if self._root.words else None
        address = 0 if words is None else words.data_ptr()
        self._root.fill(Fill(indices, None, outs, address, size, self._threads))
        return assemble(self._root.outline, iter(outs))

    def _draw(self, task: Task) -> torch.Tensor:
        """The words that torch's generator would give each sample after seeding."""
        if self._seeds is None or self._seeds.key != task.key:
            self._seeds = SeedTable(task.key, SAMPLE, [TORCH])
        seeds, size, count = self._seeds.at(task.positions), len(task.positions), self._root.words
        words = torch.empty((count, size), dtype=torch.uint32, device="cpu")
        if kernels.draws(seeds.tobytes(), size, count, words.data_ptr(), 0, size):
            raise GiveUp
        return words


def _as_array(indices: Any) -> Any:
    try:
        array = int_array(indices)
    except Unsupported:
        raise GiveUp from None
    if not len(array):
        raise GiveUp
    return array


def spot_check(plain: PlainPath, task: Task, batch: Any, count: int, turn: int) -> str | None:
    """Compare `count` rows, which differ from one turn to the next, with the plain path's."""
    size = len(task.positions)
    rows = sorted(
        {(turn * 37 + step * (size - 1) // max(count - 1, 1)) % size for step in range(count)}
    )
    try:
        with plain.isolation:
            samples = [plain.load(task.part(row, row + 1))[0][0] for row in rows]
            want = plain.collate(task, samples, rows)
    except Exception as error:
        return f"the library raised {error!r}"
    got = tree_map(lambda tensor: torch.stack([tensor[row] for row in rows]), batch)
    return difference(got, want)
