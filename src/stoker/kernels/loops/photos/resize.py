"""Resizes with Pillow's arithmetic: fixed-point weights, and rounding to bytes after each pass.

The pass along x turns strips of 32 rows on their side, so both passes sum whole vectors.
Fields: the new height and width, the filter, whether y goes first, and then the part of the result
that is wanted: top, left, height, width.
"""

from typing import Any

import numpy as np

from stoker.kernels import layout as at
from stoker.kernels.loops.intrinsics import helper, pointer, prefetch
from stoker.kernels.loops.photos import view as v
from stoker.kernels.loops.photos.strips import HALF, PRECISION, STRIP, transpose, weigh


@helper
def _filter(kind: int, distance: float) -> Any:
    x = abs(distance)
    if kind == at.BILINEAR:
        return 1.0 - x if x < 1.0 else 0.0
    if x < 1.0:
        return (1.5 * x - 2.5) * x * x + 1.0
    return (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5 if x < 2.0 else 0.0


@helper
def _record_size(kind: int, old: int, new: int) -> Any:
    """An output's record, in int32: its first input, its number of inputs, and their weights."""
    return 2 + 2 * (kind - 1) * (old // new + 1) + 1


@helper
def _inputs_of(output: int, kind: int, old: int, scale: float) -> Any:
    centre, reach = (output + 0.5) * scale, (kind - 1) * max(scale, 1.0)
    return max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), old)


@helper
def _find_weights(
    records_at: int, kind: int, old: int, new: int, first: int, count: int, scratch: int
) -> Any:
    """Returns the first input that is needed, which the records count from, and how many are.

    All outputs get the same number of inputs, some with no weight, to keep branches predictable.
    """
    if old == new:
        return first, count
    records, size = pointer(records_at, np.int32), _record_size(kind, old, new)
    exact, scale, taps = pointer(scratch, np.float64), old / new, 1
    inverse = 1.0 / max(scale, 1.0)
    lowest = _inputs_of(first, kind, old, scale)[0]
    highest = _inputs_of(first + count - 1, kind, old, scale)[1]
    for number in range(count):
        start, stop = _inputs_of(first + number, kind, old, scale)
        taps = max(taps, stop - start)
    for number in range(count):
        start, stop = _inputs_of(first + number, kind, old, scale)
        centre, earliest, total = (first + number + 0.5) * scale, min(start, highest - taps), 0.0
        for tap in range(taps):
            place = earliest + tap
            weight = _filter(kind, (place - centre + 0.5) * inverse)
            exact[tap] = weight if start <= place < stop else 0.0
            total += exact[tap]
        record, total = number * size, total if total != 0.0 else 1.0
        records[record], records[record + 1] = earliest - lowest, taps
        for tap in range(taps):
            weight = exact[tap] / total * (1 << PRECISION)
            records[record + 2 + tap] = int(weight - 0.5 if weight < 0 else weight + 0.5)
    return lowest, highest - lowest


@helper
def _sum(target: int, source: int, stride: int, weights: int, taps: int) -> None:
    # A constant count is unrolled.
    if taps == 2:
        weigh(target, source, stride, weights, 2)
    elif taps == 3:
        weigh(target, source, stride, weights, 3)
    elif taps == 4:
        weigh(target, source, stride, weights, 4)
    else:
        weigh(target, source, stride, weights, taps)


@helper
def _row_bytes(view: Any) -> Any:
    """How many planes there are, where a row's lowest byte lies, and the bytes up to its last."""
    across, between = (view[v.WIDTH] - 1) * view[v.STRIDE_X], 0
    planes = view[v.CHANNELS]
    if abs(view[v.STRIDE_X]) > 1:
        planes, between = 1, (planes - 1) * view[v.STRIDE_C]
    return planes, min(across, 0) + min(between, 0), abs(across) + abs(between) + 1


@helper
def _along_y(view: Any, records_at: int, size: int, height: int) -> Any:
    source, stride_c, stride_y, stride_x = v.layout_of(view)
    planes, lowest, span = _row_bytes(view)
    width, records = view[v.WIDTH], pointer(records_at, np.int32)
    target = v.renew(view, height, span, planes)
    last, taps = max(span - STRIP, 0), records[1]
    for plane in range(planes if target else 0):
        for y in range(height):
            row = source + lowest + plane * stride_c + records[y * size] * stride_y
            out = target + plane * view[v.STRIDE_C] + y * view[v.STRIDE_Y]
            weights = records_at + 4 * (y * size + 2)
            for x in range(0, span, STRIP):
                _sum(out + min(x, last), row + min(x, last), stride_y, weights, taps)
    view[v.ADDRESS], view[v.WIDTH], view[v.STRIDE_X] = target - lowest, width, stride_x
    if planes < view[v.CHANNELS]:
        view[v.STRIDE_C] = stride_c
    return target


@helper
def _along_x(view: Any, records_at: int, size: int, width: int, scratch: int) -> Any:
    source, stride_c, stride_y, stride_x = v.layout_of(view)
    planes, lowest, span = _row_bytes(view)
    height, records = view[v.HEIGHT], pointer(records_at, np.int32)
    target = v.renew(view, height, width, view[v.CHANNELS])
    out_y, columns, sums = view[v.STRIDE_Y], scratch, scratch + STRIP * (span + HALF)
    taps, channels = records[1], view[v.CHANNELS]
    for strip in range(0, height if target else 0, STRIP):
        y = min(strip, max(height - STRIP, 0))
        for channel in range(channels):
            if channel < planes:
                row = source + lowest + channel * stride_c + y * stride_y
                for block in range(0, span, HALF):
                    x = min(block, max(span - HALF, 0))
                    transpose(
                        (columns + STRIP * x, STRIP, HALF), (row + x, stride_y, HALF * stride_y)
                    )
            origin = columns + STRIP * ((channel * stride_c if planes == 1 else 0) - lowest)
            # Prefetch the next strip's rows while this one is summed.
            for later in range(y + STRIP, min(y + 2 * STRIP, height) if channel < planes else 0):
                for x in range(0, span, 64):
                    prefetch(source + lowest + channel * stride_c + later * stride_y + x)
            for x in range(width):
                first = origin + STRIP * stride_x * records[x * size]
                _sum(
                    sums + STRIP * x, first, STRIP * stride_x, records_at + 4 * (x * size + 2), taps
                )
            out = target + channel * view[v.STRIDE_C] + y * out_y
            for x in range(0, width, HALF):
                transpose((out + x, out_y, HALF * out_y), (sums + STRIP * x, STRIP, HALF))
    return target


def resize(view_at: int, fields_at: int) -> Any:
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    old_height, old_width, kind = view[v.HEIGHT], view[v.WIDTH], fields[2]
    height, width = fields[6], fields[7]
    size_y = _record_size(kind, old_height, fields[0])
    size_x = _record_size(kind, old_width, fields[1])
    record_bytes = (4 * (height * size_y + width * size_x) + 63) // 64 * 64
    scratch_bytes = max(8 * max(size_y, size_x), STRIP * (4 * old_width + width + 3 * HALF))
    ys = v.reserve(view, v.SCRATCH, record_bytes + scratch_bytes)
    if not ys:
        return 1
    xs, scratch = ys + 4 * height * size_y, ys + record_bytes
    top, rows = _find_weights(ys, kind, old_height, fields[0], fields[4], height, scratch)
    left, columns = _find_weights(xs, kind, old_width, fields[1], fields[5], width, scratch)
    v.narrow(view, top, left, rows, columns)
    stride_x = abs(view[v.STRIDE_X])
    usable = stride_x == 1 or (stride_x <= 4 and stride_x != 0 and abs(view[v.STRIDE_C]) == 1)
    # Only the program's own buffers may be read a little past a small image's edges.
    if (not usable or rows < STRIP or columns < STRIP) and v.make_planes(view_at):
        return 1
    for turn in range(2):
        if turn != fields[3]:
            if old_height != fields[0] and not _along_y(view, ys, size_y, height):
                return 1
        elif old_width != fields[1] and not _along_x(view, xs, size_x, width, scratch):
            return 1
    return 0


@helper
def _nearest_places(places: Any, old: int, new: int, first: int, count: int, stride: int) -> Any:
    """Pillow adds the scale up step by step, so its rounding errors count. True if all fit."""
    scale = old / new
    place = scale * 0.5
    for number in range(first + count):
        if number >= first:
            places[number - first] = int(place) * stride
        if int(place) >= old:
            return False
        place += scale
    return True


def nearest(view_at: int, fields_at: int) -> Any:
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    source, stride_c, stride_y, stride_x = v.layout_of(view)
    height, width = fields[6], fields[7]
    scratch = v.reserve(view, v.SCRATCH, 8 * (height + width))
    ys, xs = pointer(scratch, np.int64), pointer(scratch + 8 * height, np.int64)
    if not (
        scratch
        and _nearest_places(ys, view[v.HEIGHT], fields[0], fields[4], height, stride_y)
        and _nearest_places(xs, view[v.WIDTH], fields[1], fields[5], width, stride_x)
        and v.renew(view, height, width, view[v.CHANNELS])
    ):
        return 1
    for y in range(height):
        for channel in range(view[v.CHANNELS]):
            row = pointer(source + channel * stride_c + ys[y], np.uint8)
            out = v.row_of(view, channel, y)
            for x in range(width):
                out[x] = row[xs[x]]
    return 0
