"""Resizes with Pillow's arithmetic: fixed-point weights, and rounding to bytes after each pass.

Without `dots`, the pass along x turns strips of 32 rows on their side, so both sum whole vectors.
"""

from typing import Any

import numpy as np

from stoker.kernels import layout as at
from stoker.kernels.loops.intrinsics import helper, pointer, prefetch
from stoker.kernels.loops.photos import view as v
from stoker.kernels.loops.photos.dots import (
    HAS_DOTS,
    MOST_DOT_SCALE,
    dot_columns,
    dot_row,
    split_weights,
)
from stoker.kernels.loops.photos.strips import BLOCK, HALF, STRIP, transpose, weigh
from stoker.kernels.loops.photos.weights import find_weights, record_bytes


@helper
def _record_of(records: int, size: int, output: int) -> Any:
    return records + (output >> 4) * size + 4 * (output & BLOCK - 1)


@helper
def _row_bytes(view: Any) -> Any:
    """How many planes there are, where a row's lowest byte lies, and the bytes up to its last."""
    across, between = (view[v.WIDTH] - 1) * view[v.STRIDE_X], 0
    planes = view[v.CHANNELS]
    if abs(view[v.STRIDE_X]) > 1:
        planes, between = 1, (planes - 1) * view[v.STRIDE_C]
    return planes, min(across, 0) + min(between, 0), abs(across) + abs(between) + 1


@helper
def _along_y(view: Any, records: int, size: int, taps: int, height: int, dots: bool) -> Any:
    source, stride_c, stride_y, stride_x = v.layout_of(view)
    planes, lowest, span = _row_bytes(view)
    width, last = view[v.WIDTH], max(span - STRIP, 0)
    target = v.renew(view, height, span, planes)
    for plane in range(planes if target else 0):
        for y in range(height):
            record = _record_of(records, size, y)
            row = source + lowest + plane * stride_c + pointer(record, np.int32)[0] * stride_y
            out = target + plane * view[v.STRIDE_C] + y * view[v.STRIDE_Y]
            if HAS_DOTS and dots:
                dot_row((out, row, stride_y, span, record, taps))
                continue
            for strip in range(0, span, STRIP):
                x = min(strip, last)
                weigh((out + x, row + x, stride_y, record + 4 * BLOCK, taps))
    view[v.ADDRESS], view[v.WIDTH], view[v.STRIDE_X] = target - lowest, width, stride_x
    if planes < view[v.CHANNELS]:
        view[v.STRIDE_C] = stride_c
    return target


@helper
def _along_x(
    view: Any, records: int, size: int, taps: int, width: int, dots: bool, scratch: int
) -> Any:
    source, stride_c, stride_y, stride_x = v.layout_of(view)
    planes, lowest, span = _row_bytes(view)
    height, channels = view[v.HEIGHT], view[v.CHANNELS]
    target = v.renew(view, height, width, channels)
    out_y, columns, sums = view[v.STRIDE_Y], scratch, scratch + STRIP * (span + HALF)
    if HAS_DOTS and dots:
        for channel in range(channels if target else 0):
            out, plane = target + channel * view[v.STRIDE_C], source + channel * stride_c
            dot_columns((out, out_y, plane, stride_y, height, width, records, size, taps))
        return target
    for strip in range(0, height if target else 0, STRIP):
        y = min(strip, max(height - STRIP, 0))
        for channel in range(channels):
            if channel < planes:
                row = source + lowest + channel * stride_c + y * stride_y
                for block in range(0, span, HALF):
                    x = min(block, max(span - HALF, 0))
                    transpose(
                        (columns + STRIP * x, STRIP, HALF, row + x, stride_y, HALF * stride_y)
                    )
            origin = columns + STRIP * ((channel * stride_c if planes == 1 else 0) - lowest)
            # Prefetch the next strip's rows while this one is summed.
            for later in range(y + STRIP, min(y + 2 * STRIP, height) if channel < planes else 0):
                for x in range(0, span, 64):
                    prefetch(source + lowest + channel * stride_c + later * stride_y + x)
            for x in range(width):
                record = _record_of(records, size, x)
                first = origin + STRIP * stride_x * pointer(record, np.int32)[0]
                weigh((sums + STRIP * x, first, STRIP * stride_x, record + 4 * BLOCK, taps))
            out = target + channel * view[v.STRIDE_C] + y * out_y
            for x in range(0, width, HALF):
                transpose((out + x, out_y, HALF * out_y, sums + STRIP * x, STRIP, HALF))
    return target


@helper
def _axis(view: Any, fields_at: int, axis: int) -> Any:
    """The old and the new length, where the box begins, and the scale."""
    fields, box = pointer(fields_at, np.int64), pointer(fields_at + 32, np.float32)
    old, new = view[v.HEIGHT + axis], fields[axis]
    if fields[2] & at.HAS_BOX:
        return old, new, np.float64(box[1 - axis]), np.float64(box[3 - axis] - box[1 - axis]) / new
    return old, new, 0.0, old / new


def resize(view_at: int, fields_at: int) -> Any:
    """Fields: the new height and width, the filter with its flags, whether y goes first, perhaps a
    float32 box, and the part of the result that is wanted: top, left, height, width."""
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    flags = fields[2]
    top, left, height, width = v.window_at(fields, 6 if flags & at.HAS_BOX else 4)
    down, across = _axis(view, fields_at, at.Y), _axis(view, fields_at, at.X)
    size_y = record_bytes(flags & at.FILTER, down[3])
    size_x = record_bytes(flags & at.FILTER, across[3])
    bytes_y, bytes_x = (fields[0] // BLOCK + 1) * size_y, (fields[1] // BLOCK + 1) * size_x
    for_weights = 2 * max(size_y, size_x) + 8 * (max(fields[0], fields[1]) + BLOCK)
    for_strips = STRIP * (4 * across[0] + width + 3 * HALF)
    ys = v.reserve(view, v.SCRATCH, bytes_y + bytes_x + max(for_weights, for_strips))
    if not ys:
        return 1
    xs, scratch = ys + bytes_y, ys + bytes_y + bytes_x
    dots = HAS_DOTS and across[3] <= MOST_DOT_SCALE and not flags & at.PORTABLE
    taps_y = taps_x = 0
    for is_x in range(2):
        axis, records, size = (across, xs, size_x) if is_x else (down, ys, size_y)
        first, outputs = (left, width) if is_x else (top, height)
        count, taps = outputs, 0
        if axis[0] != axis[1] or axis[2] != 0 or axis[3] != 1:
            first, count, taps = find_weights(records, scratch, flags, axis, first, outputs)
        for block in range(0, outputs if dots else 0, BLOCK):
            split_weights((_record_of(records, size, block), taps))
        view[v.ADDRESS] += first * view[v.STRIDE_Y + is_x]
        view[v.HEIGHT + is_x] = count
        taps_y, taps_x = taps_x, taps
    stride_x = abs(view[v.STRIDE_X])
    usable = stride_x == 1 or (stride_x <= 4 and stride_x != 0 and abs(view[v.STRIDE_C]) == 1)
    # Only the program's own buffers may be read a little past an image's edges.
    if dots:
        if v.make_readable(view_at):
            return 1
    elif (not usable or min(view[v.HEIGHT], view[v.WIDTH]) < STRIP) and v.make_planes(view_at):
        return 1
    for turn in range(2):
        if turn != fields[3]:
            if taps_y and not _along_y(view, ys, size_y, taps_y, height, dots):
                return 1
        elif taps_x and not _along_x(view, xs, size_x, taps_x, width, dots, scratch):
            return 1
    return 0
