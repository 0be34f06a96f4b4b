"""Copies the chosen rows of an array with any strides into a contiguous batch."""

import numpy as np

from stoker.kernels.loops.intrinsics import copy, helper, pointer, prefetch

# Shuffled rows miss the cache, so their loads are started this many rows early.
_AHEAD = 12
_PREFETCH_BYTES = 512


@helper
def wrapped(index: int, count: int) -> int:
    return index + count if index < 0 else index


@helper
def _copy_pieces(target: int, row: int, offsets_at: int, pieces: int, size: int) -> None:
    offsets = pointer(offsets_at, np.int64)
    for piece in range(pieces):
        copy(target + piece * size, row + offsets[piece], size)


def gather(
    source: int,
    count: int,
    step: int,
    offsets_at: int,
    pieces: int,
    size: int,
    indices_at: int,
    rows_at: int,
    out: int,
    start: int,
    stop: int,
) -> int:
    """A row is `pieces` runs of `size` bytes. Returns 1 if an index is out of range."""
    indices, rows = pointer(indices_at, np.int64), pointer(rows_at, np.int64)
    for item in range(start, stop):
        if item + _AHEAD < stop:
            later = source + wrapped(indices[item + _AHEAD], count) * step
            for offset in range(0, min(size, _PREFETCH_BYTES), 64):
                prefetch(later + offset)
            prefetch(later + min(size, _PREFETCH_BYTES) - 1)
        index = wrapped(indices[item], count)
        if not 0 <= index < count:
            return 1
        row = source + index * step
        target = out + (rows[item] if rows_at else item) * pieces * size
        # A constant size turns the copy into one load and one store.
        if size == 8:
            _copy_pieces(target, row, offsets_at, pieces, 8)
        elif size == 4:
            _copy_pieces(target, row, offsets_at, pieces, 4)
        elif size == 2:
            _copy_pieces(target, row, offsets_at, pieces, 2)
        elif size == 1:
            _copy_pieces(target, row, offsets_at, pieces, 1)
        else:
            _copy_pieces(target, row, offsets_at, pieces, size)
    return 0
