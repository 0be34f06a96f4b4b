"""What the columns of one batch share while it is being written."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.cache.cache import CacheClient
from stoker.cache.keys import Key
from stoker.kernels.wrappers import torch_words
from stoker.order.seeds import SeedTable
from stoker.order.tasks import Task


def first_words(table: SeedTable, positions: range, count: int) -> NDArray[np.uint32]:
    return torch_words(table.at(positions), count)


class BatchContext:
    def __init__(
        self, task: Task, seeds: SeedTable, cache_client: CacheClient | None, threads: int
    ) -> None:
        self.cache_client, self.threads = cache_client, threads
        self.hits = self.misses = 0
        self.unread: set[int] = set()  # rows whose files could not be read
        self.earlier: set[Hashable] = set()  # the receipts of work that was done ahead
        self.receipts: set[Hashable] = set()
        self._task, self._seeds = task, seeds

    def words(self, count: int) -> NDArray[np.uint32]:
        return first_words(self._seeds, self._task.positions, count)

    def seed(self, row: int) -> int:
        return int(self._seeds.at(self._task.positions)[0, row])

    def has(self, node: Any, fill: Any, out: torch.Tensor, keys: Sequence[Key | None]) -> bool:
        """Whether `out` already holds what these steps make of these files, as they are now."""
        if None in keys:
            return False
        rows = None if fill.rows is None else fill.rows.tobytes()
        receipt = (node.signature(), out.data_ptr(), rows, *(key and key.digest for key in keys))
        self.receipts.add(receipt)
        return receipt in self.earlier

    def note(self, fill: Any, hits: int, unread: list[int]) -> None:
        self.hits, self.misses = self.hits + hits, self.misses + fill.count - hits
        self.unread.update(unread if fill.rows is None else fill.rows[unread].tolist())
