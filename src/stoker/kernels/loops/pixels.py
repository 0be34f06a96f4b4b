"""Pads, crops, flips and converts uint8 images in one pass.

Every move acts on one axis, so a sample's geometry is two maps from output to input coordinates.
A negative entry -1 - n stands for fill number n, and the lowest one is the outermost padding.
"""

from typing import Any

import numpy as np

from stoker.kernels import layout as at
from stoker.kernels.loops.gather import wrapped
from stoker.kernels.loops.intrinsics import (
    LANES,
    allocate,
    copy,
    helper,
    pointer,
    prefetch,
    release,
    store_vector,
    vector_converter,
)
from stoker.kernels.loops.photos.copies import outside

_AHEAD = 4
_PREFETCH_BYTES = 1024


@helper
def _locate(axis: int, size: int, header: Any, words: Any, count: int, found: Any) -> None:
    for place in range(size):
        found[place] = place
    for move in range(header[at.MOVES] - 1, -1, -1):
        field = at.HEADER_FIELDS + move * at.MOVE_FIELDS
        if header[field + 1] != axis:
            continue
        kind, a, b, c = header[field], header[field + 2], header[field + 3], header[field + 4]
        if kind <= at.RANDOM_FLIP:
            sign, shift = 1, a
            if kind == at.RANDOM_SHIFT:
                shift = np.int64(np.uint32(words[a * count] % np.uint32(b)))
            elif kind == at.RANDOM_FLIP:
                sign, shift = (-1, c - 1) if (words[a * count] & 0xFFFFFF) < b else (1, 0)
            for place in range(size):
                value = found[place]
                found[place] = value if value < 0 else shift + sign * value
            continue
        for place in range(size):
            if found[place] >= 0:
                value = outside(kind, found[place] - a, b)
                found[place] = -1 - c if value < 0 else value


@helper
def _find_runs(xs: Any, width: int, runs: Any) -> int:
    """Cut the x map into runs of (first output x, length, first input x, direction)."""
    count = x = 0
    while x < width:
        first, end, direction = xs[x], x + 1, 0
        if end < width and first >= 0 and xs[end] >= 0 and abs(xs[end] - first) == 1:
            direction = xs[end] - first
        while end < width and xs[end] == xs[end - 1] + direction and (xs[end] < 0) == (first < 0):
            end += 1
        runs[4 * count], runs[4 * count + 1] = x, end - x
        runs[4 * count + 2], runs[4 * count + 3] = first, direction
        count, x = count + 1, end
    return count


def _row_converter(stride: int) -> Any:
    convert = vector_converter(stride)

    @helper
    def convert_rows(
        target: int, source: int, length: int, ys: Any, header: Any, constants: Any
    ) -> None:
        stride_y, out_y, last = header[at.STRIDE_Y], header[at.OUT_Y], length - LANES
        for y in range(header[at.HEIGHT]):
            if ys[y] >= 0:
                row, out = source + ys[y] * stride_y, target + y * out_y
                x = 0
                while x < last:
                    convert(out + 4 * x, row + stride * x, constants)
                    x += LANES
                convert(out + 4 * last, row + stride * last, constants)

    return convert_rows


_planar, _planar_flipped, _packed, _packed_flipped = map(_row_converter, (1, -1, 3, -3))


@helper
def _look_up(
    target: int,
    source: int,
    stride: int,
    length: int,
    fill: int,
    only_padding: bool,
    ys: Any,
    header: Any,
    table: int,
    size: int,
) -> None:
    """Write one run of every row from the table, whose entries past 255 are the fills."""
    stride_y, out_y, out_x = header[at.STRIDE_Y], header[at.OUT_Y], header[at.OUT_X]
    for y in range(header[at.HEIGHT]):
        out, outermost = target + y * out_y, min(ys[y], fill)
        if outermost < 0:
            for x in range(length):
                copy(out + x * out_x, table + (255 - outermost) * size, size)
        elif not only_padding:
            row = pointer(source + ys[y] * stride_y, np.uint8)
            for x in range(length):
                copy(out + x * out_x, table + row[x * stride] * size, size)


@helper
def _paint_padding(target: int, runs: Any, count: int, ys: Any, header: Any, fill: Any) -> None:
    """Write the only fill a vector at a time. What spills onto pixels is written over later."""
    out_y, last = header[at.OUT_Y], header[at.WIDTH] - LANES
    for r in range(0, 4 * count, 4):
        if runs[r + 2] < 0:
            for x in range(runs[r], runs[r] + runs[r + 1], LANES):
                for y in range(header[at.HEIGHT]):
                    store_vector(target + y * out_y + 4 * min(x, last), fill)
    for y in range(header[at.HEIGHT]):
        if ys[y] < 0:
            for x in range(0, header[at.WIDTH], LANES):
                store_vector(target + y * out_y + 4 * min(x, last), fill)


@helper
def _write_run(
    target: int,
    plane: int,
    run: Any,
    ys: Any,
    header: Any,
    table: int,
    constants: Any,
    painted: bool,
) -> None:
    x, length, first, direction = run
    target += x * header[at.OUT_X]
    source, stride = plane + first * header[at.STRIDE_X], direction * header[at.STRIDE_X]
    done = header[at.USE_FORMULA] != 0 and length >= LANES
    if done and stride == 1:
        _planar(target, source, length, ys, header, constants)
    elif done and stride == -1:
        _planar_flipped(target, source, length, ys, header, constants)
    elif done and stride == 3:
        _packed(target, source, length, ys, header, constants)
    elif done and stride == -3:
        _packed_flipped(target, source, length, ys, header, constants)
    else:
        done = False
    if painted and (done or first < 0):
        return
    size = header[at.ITEM_BYTES]
    if size == 4:
        _look_up(target, source, stride, length, first, done, ys, header, table, 4)
    elif size == 1:
        _look_up(target, source, stride, length, first, done, ys, header, table, 1)
    elif size == 2:
        _look_up(target, source, stride, length, first, done, ys, header, table, 2)
    else:
        _look_up(target, source, stride, length, first, done, ys, header, table, 8)


def pixels(
    header_at: int,
    table: int,
    formula_at: int,
    source: int,
    indices_at: int,
    rows_at: int,
    words_at: int,
    batch: int,
    out: int,
    start: int,
    stop: int,
) -> int:
    """Write the images `indices[start:stop]`. Returns 1 if an index is out of range."""
    header, formula = pointer(header_at, np.int64), pointer(formula_at, np.float32)
    indices, rows = pointer(indices_at, np.int64), pointer(rows_at, np.int64)
    channels, height, width = header[at.CHANNELS], header[at.HEIGHT], header[at.WIDTH]
    count, stride, size = header[at.COUNT], header[at.STRIDE_IMAGE], header[at.ITEM_BYTES]
    mapped = width if header[at.MOVES] else 1
    scratch = allocate(8 * (height + 5 * mapped))
    if not scratch:
        return 1
    ys, xs = pointer(scratch, np.int64), pointer(scratch + 8 * height, np.int64)
    runs = pointer(scratch + 8 * (height + mapped), np.int64)
    runs[0], runs[1], runs[2], runs[3], run_count = 0, width, 0, 1, 1
    fills = header[at.TABLE_WIDTH] - 256
    painted = header[at.USE_FORMULA] != 0 and width >= LANES and fills <= 1
    status = 0
    for item in range(start, stop):
        index = wrapped(indices[item], count)
        if not 0 <= index < count:
            status = 1
            break
        if item + _AHEAD < stop:
            later = source + wrapped(indices[item + _AHEAD], count) * stride
            for offset in range(0, min(stride, _PREFETCH_BYTES), 64):
                prefetch(later + offset)
        row = rows[item] if rows_at else item
        words = pointer(words_at + 4 * row, np.uint32)
        _locate(at.Y, height, header, words, batch, ys)
        if header[at.MOVES]:
            _locate(at.X, width, header, words, batch, xs)
            run_count = _find_runs(xs, width, runs)
        for channel in range(channels):
            plane = source + index * stride + channel * header[at.STRIDE_C]
            target = out + row * channels * height * width * size + channel * header[at.OUT_CHANNEL]
            entries = table + channel * header[at.TABLE_WIDTH] * size
            k = channel * at.FORMULA_FIELDS
            constants = (formula[k], formula[k + 1], formula[k + 2], formula[k + 3], formula[k + 4])
            if painted and fills:
                fill = pointer(entries, np.float32)[256]
                _paint_padding(target, runs, run_count, ys, header, fill)
            for r in range(0, 4 * run_count, 4):
                run = (runs[r], runs[r + 1], runs[r + 2], runs[r + 3])
                _write_run(target, plane, run, ys, header, entries, constants, painted)
    release(scratch)
    return status
