"""Write-protects a worker's arrays, so that a sample that writes to one is caught by the fault.

A large array is too slow to compare after each batch. A write to shared memory must not happen at
all, because the batch is then loaded again in the calling thread.
"""

import mmap
import sys
from functools import cache
from typing import Any

import numpy as np
import torch

from stoker.memory.pages import extent, set_writable
from stoker.state.bulk import levels, long_containers, views_of
from stoker.state.reach import Reach
from stoker.state.snapshot import Snapshot, is_shared


class Protection:
    def __init__(self, reach: Reach, snapshot: Snapshot) -> None:
        self._private = snapshot.large_regions
        self._shared = [_pages_under(array) for _, array in reach.arrays if _others_see(array)]

    def apply(self) -> bool:
        """Returns whether every array is covered."""
        done = [set_writable(*pages, writable=False) for pages in self._private + self._shared]
        return all(done)

    def lift(self) -> None:
        """Make private arrays writable again. Shared memory stays protected."""
        for pages in self._private:
            set_writable(*pages, writable=True)
        for pages in self._shared:
            set_writable(*pages, writable=False)


def shares_memory(reach: Reach) -> bool:
    """Whether the Dataset holds a writable array in shared memory, even in a long container."""
    arrays = [array for _, array in reach.arrays]
    for _, container in long_containers(reach):
        for level, _ in levels(list(views_of(container)[0])):
            arrays += (each for each in level if isinstance(each, (np.ndarray, torch.Tensor)))
    return any(map(_others_see, arrays))


def _others_see(array: Any) -> bool:
    """Whether a write to it would show in other processes."""
    if isinstance(array, np.ndarray) and (array.flags.owndata or not array.flags.writeable):
        return False
    address, size = extent(array)
    if is_shared(array) or not size:
        return bool(size)
    if isinstance(array, torch.Tensor) and array.untyped_storage().resizable():
        return False
    return any(start <= address < stop for start, stop in _shared_mappings())


@cache
def _shared_mappings() -> list[tuple[int, int]]:
    """Only workers ask, and the Dataset's memory was mapped before they began."""
    if sys.platform != "linux":
        return []
    with open("/proc/self/maps", "rb") as maps:
        spans = [line.partition(b" ")[0].split(b"-") for line in maps if b" rw-s " in line]
    return [(int(start, 16), int(stop, 16)) for start, stop in spans]


def _pages_under(array: Any) -> tuple[int, int]:
    address, size = extent(array)
    start = address - address % mmap.PAGESIZE
    return start, address + size - start
