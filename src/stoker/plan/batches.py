"""Runs a plan's graph on whole batches, and compares rows of them with the plain path."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map

from stoker.kernels.native import address_of, kernels
from stoker.kernels.threads import Spreader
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
        self._flat = root.outline == columns_of(root.outline)
        self._allocator = allocator
        sample_bytes = sum(prod(shape) * dtype.itemsize for shape, dtype in self._columns)
        self._spreader = Spreader(sample_bytes, threads)
        self._seeds: SeedTable | None = None
        self._size = 0
        self._makers: list[Callable[[], torch.Tensor]] = []

    def run(self, task: Task) -> Any:
        indices = task.indices if task.is_array else _as_array(task.indices)
        root, size = self._root, len(indices)
        if size != self._size:
            self._size, maker = size, self._allocator.maker
            self._makers = [maker((size, *shape), dtype) for shape, dtype in self._columns]
        outs = [make() for make in self._makers]
        words = self._draw(task) if root.words else None
        fill = Fill(indices, None, size, [])
        root.fill(fill, outs, 0 if words is None else address_of(words))
        if self._spreader.run(fill.calls, size):
            raise GiveUp
        return outs if self._flat else assemble(root.outline, iter(outs))

    def _draw(self, task: Task) -> NDArray[np.uint32]:
        """The words that torch's generator would give each sample after seeding."""
        if self._seeds is None or self._seeds.key != task.key:
            self._seeds = SeedTable(task.key, SAMPLE, [TORCH])
        seeds, size, count = self._seeds.at(task.positions), len(task.positions), self._root.words
        words = np.empty((count, size), np.uint32)
        if kernels.draws(seeds.tobytes(), size, count, address_of(words), 0, size):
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
