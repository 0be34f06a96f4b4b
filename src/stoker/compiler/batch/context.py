"""What is passed down a Dataset's plan while one batch is being written."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.cache.cache import CacheClient
from stoker.cache.keys import Key
from stoker.kernels.wrappers import Selection, address_of

Indices = NDArray[np.int64]
Seeds = NDArray[np.uint32]
NO_SEEDS: Seeds = np.empty(0, np.uint32)
T = TypeVar("T")


class BatchContext:
    """What the columns of one batch share, and what they report about its files."""

    def __init__(
        self, seeds: Seeds = NO_SEEDS, cache_client: CacheClient | None = None, threads: int = 1
    ) -> None:
        self.seeds = seeds  # of torch's generator, for each row
        self.cache_client, self.threads = cache_client, threads
        self.hits = self.misses = 0
        self.unread: set[int] = set()  # rows whose files could not be read
        # What this writing of the batch, and an earlier one, made of which files.
        self.written: set[Hashable] = set()
        self.written_earlier: set[Hashable] = set()
        self.fetched: dict[Any, Any] = {}  # what either has downloaded, or read from archives
        self.hashes: dict[int, Any] = {}  # of the files in memory


class SubBatch(Selection):
    """The samples of a batch that one Dataset gives, and the rows that they go to."""

    __slots__ = ("_kept", "calls", "context", "size")

    def __init__(
        self,
        indices: Indices,
        rows: Indices | None,
        size: int,
        calls: list[int],
        context: BatchContext,
    ) -> None:
        # `Selection`'s fields are set here, as calling its `__init__` slows small batches.
        self.indices, self.indices_at, self.count = indices, address_of(indices), len(indices)
        self.rows, self.rows_at = rows, 0 if rows is None else address_of(rows)
        self.size = size  # of the whole batch
        self.calls = calls  # the kernel calls that will write the whole batch
        self.context = context
        self._kept: tuple[object, ...] = ()

    @staticmethod
    def of(indices: Indices) -> "SubBatch":
        """For samples that are only looked at, and not written."""
        return SubBatch(indices, None, len(indices), [], BatchContext())

    def keep(self, value: T) -> T:
        """Keep it alive until the calls have been made."""
        self._kept += (value,)
        return value

    def part(self, indices: Indices, rows: Indices | None) -> "SubBatch":
        """For an inner Dataset. Its arrays, which must be contiguous, live as long as this does."""
        return self.keep(SubBatch(indices, rows, self.size, self.calls, self.context))

    def row_list(self) -> Sequence[int]:
        return range(self.count) if self.rows is None else self.rows.tolist()

    def put(self, out: torch.Tensor, values: torch.Tensor) -> None:
        """Write one value for each sample now, with no kernel."""
        if self.rows is None:
            out.copy_(values)
        else:
            out[torch.from_numpy(self.rows)] = values.to(out.dtype)

    def is_written(
        self, signature: Hashable, out: torch.Tensor, keys: Sequence[Key | None]
    ) -> bool:
        """Whether `out` already holds what this plan makes of these files, as they are now."""
        if None in keys:
            return False
        rows = None if self.rows is None else self.rows.tobytes()
        content = (signature, out.data_ptr(), rows, *[key and key.digest for key in keys])
        self.context.written.add(content)
        return content in self.context.written_earlier

    def report(self, hits: int, unread_rows: Sequence[int] = ()) -> None:
        """Say how many samples came from the cache, and which could not be read."""
        self.context.hits += hits
        self.context.misses += self.count - hits
        self.context.unread.update(unread_rows)
