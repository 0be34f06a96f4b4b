"""Copies the chosen rows of an array with any strides into a contiguous batch."""

from typing import Any

import numpy as np

from stoker.kernels.loops.intrinsics import copy, helper, pointer, prefetch

# Shuffled rows miss the cache, so their loads are started this many rows early.
_AHEAD = 24
_PREFETCH_BYTES = 512


@helper
def wrapped(index: int, count: int) -> int:
    return index + count if index < 0 else index


@helper
def _copy_rows(task: Any, size: int, start: int, stop: int) -> Any:
    source, count, stride, offsets, pieces, indices, rows_at, out = task
    rows = pointer(rows_at, np.int64)
    for item in range(start, stop):
        if item + _AHEAD < stop:
            later = source + wrapped(indices[item + _AHEAD], count) * stride
            for offset in range(0, min(size, _PREFETCH_BYTES), 64):
                prefetch(later + offset)
        index = wrapped(indices[item], count)
        if not 0 <= index < count:
            return 1
        row = source + index * stride
        target = out + (rows[item] if rows_at else item) * pieces * size
        copy(target, row, size)
        for piece in range(1, pieces):
            copy(target + piece * size, row + offsets[piece], size)
    return 0


def gather(
    source: int,
    count: int,
    stride: int,
    offsets_at: int,
    pieces: int,
    size: int,
    indices_at: int,
    rows_at: int,
    out: int,
    start: int,
    stop: int,
) -> Any:
    """A row is `pieces` runs of `size` bytes. Returns 1 if an index is out of range."""
    offsets, indices = pointer(offsets_at, np.int64), pointer(indices_at, np.int64)
    task = (source, count, stride, offsets, pieces, indices, rows_at, out)
    # A constant size turns each copy into one load and one store.
    if size == 8:
        return _copy_rows(task, 8, start, stop)
    if size == 4:
        return _copy_rows(task, 4, start, stop)
    if size == 2:
        return _copy_rows(task, 2, start, stop)
    if size == 1:
        return _copy_rows(task, 1, start, stop)
    return _copy_rows(task, size, start, stop)
