"""Affine and perspective transforms, with Pillow's float64 arithmetic.

The source is first packed into four bytes a pixel, with its edges repeated, so that one load gives
a row of taps for all channels. Below it lies a patch of the fill, where outside pixels are sent.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.kernels import layout as at
from stoker.kernels.loops.intrinsics import copy, fill_bytes, helper, pointer
from stoker.kernels.loops.photos import view as v
from stoker.kernels.loops.photos.dots import HAS_DOTS, MOST_DOT_SCALE, pick_row
from stoker.kernels.loops.photos.strips import BLOCK
from stoker.kernels.loops.vectors import (
    F64,
    I8,
    I32,
    I64,
    LANES,
    Value,
    cases,
    either,
    joined,
    loop,
    procedure,
    zipped,
)

_MARGIN = 2
_COEFFICIENTS, _WINDOW = 4, 12


@procedure
def _pack(target: Value, source: Value, apart: Value, last: Value, width: Value) -> None:
    with loop(width, LANES) as x:
        planes = [(source + x + apart * last.at_most(n)).load(I8, LANES) for n in range(4)]
        (target + 4 * x).save(zipped(planes))


@procedure
def _locate(
    places: Value,
    fields: Value,
    y: Value,
    height: Value,
    width: Value,
    origin: Value,
    pitch: Value,
    patch: Value,
) -> None:
    """For each vector of a row, write where its taps lie, and the fractions along x and y.

    Lanes past the row's end repeat its last pixel, as only what the window reads has been packed.
    """
    kind, form, fused = ((fields + 8 * n).load(I64) for n in range(3))
    a = [(fields + 8 * (_COEFFICIENTS + n)).load(F64) for n in range(8)]
    left, count = ((fields + 8 * (_WINDOW + n)).load(I64) for n in (1, 3))
    down = y.to(F64) + 0.5
    shift = y.constant(F64, 0.5).where(kind.differs(at.NEAREST), 0)
    for is_fused in either(fused & at.FUSED_PLACES):
        for divides in either(form.equals(at.PERSPECTIVE)):
            with loop(count, LANES) as x:
                across = (left + x).to(F64) + x.constant(F64, (n + 0.5 for n in range(LANES)))
                across = across.at_most((left + count).to(F64) - 0.5)
                xs, ys, depth = (
                    across.times_plus(first, second * down, is_fused) + third
                    for first, second, third in (a[:3], a[3:6], (*a[6:], 1))
                )
                if divides:
                    xs, ys = xs / depth, ys / depth
                inside = (xs >= 0) & (xs < width.to(F64)) & (ys >= 0) & (ys < height.to(F64))
                xs, ys = (xs - shift).where(inside, 0), (ys - shift).where(inside, 0)
                columns, rows = xs.math("floor"), ys.math("floor")
                place = rows.to(I32) * pitch.to(I32) + columns.to(I32) + origin.to(I32)
                (places + 20 * x).save(place.where(inside, patch.to(I32)))
                (places + 20 * x + 4 * LANES).save(xs - columns)
                (places + 20 * x + 12 * LANES).save(ys - rows)


@procedure
def _locate_in_fixed_point(
    places: Value,
    fields: Value,
    y: Value,
    height: Value,
    width: Value,
    origin: Value,
    pitch: Value,
    patch: Value,
) -> None:
    a = [(fields + 8 * (_COEFFICIENTS + n)).load(F64) * 65536 for n in range(6)]
    left, count = ((fields + 8 * (_WINDOW + n)).load(I64) for n in (1, 3))
    starts = [(a[n] * 0.5 + a[n + 1] * (y.to(F64) + 0.5) + a[n + 2]).to(I32) for n in (0, 3)]
    with loop(count, LANES) as x:
        across = (left + x).to(I32) + x.constant(I32, range(LANES))
        across = across.at_most((left + count - 1).to(I32))
        xs, ys = ((across * a[3 * n].to(I32) + starts[n]) >> 16 for n in range(2))
        inside = ((xs | ys) >= 0) & (xs < width.to(I32)) & (ys < height.to(I32))
        place = ys * pitch.to(I32) + xs + origin.to(I32)
        (places + 20 * x).save(place.where(inside, patch.to(I32)))


def _taps(starts: Sequence[Value], offset: Any, count: int) -> list[Value]:
    """`count` neighbouring pixels from each start, as a vector for each neighbour."""
    loads = [(start + offset).load(I32, count) for start in starts]
    if count < 4:
        return [joined(loads).pick(range(n, count * LANES, count)) for n in range(count)]
    # This order lets the transposition stay within 128-bit lanes, where shuffles are cheap.
    rows = [joined(loads[n::4]) for n in range(4)]
    quads = range(0, LANES, 4)
    for pattern in ((0, LANES, 1, LANES + 1),) * 2:
        halves = [[quad + half + n for quad in quads for n in pattern] for half in (0, 2)]
        rows = [rows[n].pick(half, rows[n + 2]) for n in (0, 1) for half in halves]
    return rows


def _between(taps: Sequence[Value], fraction: Value, is_fused: bool) -> Value:
    """The line through two taps, or Pillow's cubic through four. They are int32 or float64."""
    if len(taps) == 2:
        terms = [taps[1] - taps[0], taps[0]]
    else:
        a, b, c, d = taps
        terms = [b - a - c + d, (a - b) * 2 + c - d, c - a, b]
    total, *rest = (term.to(F64) for term in terms)
    for term in rest:
        total = fraction.times_plus(total, term, is_fused)
    return total


@procedure
def _sample(
    target: Value,
    apart: Value,
    channels: Value,
    places: Value,
    count: Value,
    packed: Value,
    row_bytes: Value,
    kind: Value,
    fused: Value,
) -> None:
    def save(lines: list[list[Value]], along: Value, down: Value) -> None:
        for is_fused in either(fused & at.FUSED_VALUES):
            with loop(channels) as channel:
                shift = (8 * channel).to(I32)
                taps = ([(tap >> shift) & 255 for tap in line] for line in lines)
                values = [_between(line, along, is_fused) for line in taps]
                value = _between(values, down, is_fused) if len(values) > 1 else values[0]
                (target + x + channel * apart).save(value.to(I32).clipped())

    def starts_at(x: Value) -> list[Value]:
        return [packed + 4 * (places + 20 * x + 4 * n).load(I32).to(I64) for n in range(LANES)]

    def save_unchanged(x: Value) -> None:
        (pixels,) = _taps(starts_at(x), 0, 1)
        with loop(channels) as channel:
            (target + x + channel * apart).save((pixels >> (8 * channel).to(I32)).to(I8))

    with loop(count.where(kind.equals(at.NEAREST), 0), LANES) as x:
        save_unchanged(x)
    with loop(count.where(kind.differs(at.NEAREST), 0), LANES) as x:
        dx, dy = ((places + 20 * x + n * LANES).load(F64, LANES) for n in (4, 12))
        # With no fraction along an axis, as in a shear or a shift, its taps change nothing.
        has_dx, has_dy = (kind.constant(I64, 1).where(d.differs(0).any(), 0) for d in (dx, dy))
        for axes in cases(has_dx + 2 * has_dy, range(4)):
            if not axes:
                save_unchanged(x)
                continue
            for choice in cases(kind, (at.BILINEAR, at.BICUBIC)):
                starts = starts_at(x)
                reach = range(2) if choice == at.BILINEAR else range(-1, 3)
                if axes == 2:
                    save([[_taps(starts, n * row_bytes, 1)[0] for n in reach]], dy, dy)
                else:
                    offsets = (n * row_bytes + 4 * reach[0] for n in (reach if axes == 3 else [0]))
                    save([_taps(starts, offset, len(reach)) for offset in offsets], dx, dy)


@helper
def _reach(a: Any, fields: Any, length: int) -> Any:
    """The first of the rows or columns that an affine window reads, and their number."""
    top, left, height, width = v.window_at(fields, _WINDOW)
    corner, across, down = a[0] * left + a[1] * top + a[2], a[0] * width, a[1] * height
    low = corner + min(across, 0.0) + min(down, 0.0) - 2 * _MARGIN
    high = corner + max(across, 0.0) + max(down, 0.0) + 2 * _MARGIN
    first = int(min(max(low, 0.0), length - 1.0))
    return first, int(min(max(high, first + 1.0), float(length))) - first


def warp(view_at: int, fields_at: int) -> int:
    """Fields: the filter, the kind of transform, what is fused, the fill, eight float64
    coefficients, and the part of the result that is wanted: top, left, height, width."""
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    old_height, old_width, channels = view[v.HEIGHT], view[v.WIDTH], view[v.CHANNELS]
    first_row, _, height, width = v.window_at(fields, _WINDOW)
    top, left, rows, columns = 0, 0, old_height, old_width
    if fields[1] != at.PERSPECTIVE:
        left, columns = _reach(pointer(fields_at + 8 * _COEFFICIENTS, np.float64), fields, columns)
        top, rows = _reach(pointer(fields_at + 8 * (_COEFFICIENTS + 3), np.float64), fields, rows)
    v.narrow(view, top, left, rows, columns)
    pitch, place_bytes = columns + 2 * _MARGIN, (20 * (width + LANES) + 63) // 64 * 64
    places = v.reserve(view, v.SCRATCH, place_bytes + 4 * pitch * (rows + 4 * _MARGIN) + 64)
    if not places or v.make_readable(view_at):
        return 1
    source, stride_c, stride_y, _ = v.layout_of(view)
    packed = places + place_bytes
    pixels = pointer(packed, np.uint32)
    for y in range(rows + 2 * _MARGIN):
        start, row = y * pitch + _MARGIN, source + min(max(y - _MARGIN, 0), rows - 1) * stride_y
        _pack((packed + 4 * start, row, stride_c, channels - 1, columns))
        for n in range(_MARGIN):
            pixels[start - 1 - n] = pixels[start]
            pixels[start + columns + n] = pixels[start + columns - 1]
    patch = (rows + 2 * _MARGIN) * pitch
    for n in range(16):
        copy(packed + 4 * (patch + n // 4 * pitch + n % 4), fields_at + 24, 4)
    origin, patch = (_MARGIN - top) * pitch + _MARGIN - left, patch + pitch + 1
    target = v.renew(view, height, width, channels)
    for y in range(height if target else 0):
        where = (places, fields_at, first_row + y, old_height, old_width, origin, pitch, patch)
        if fields[1] == at.FIXED_POINT:
            _locate_in_fixed_point(where)
        else:
            _locate(where)
        out, apart = target + y * view[v.STRIDE_Y], view[v.STRIDE_C]
        _sample((out, apart, channels, places, width, packed, 4 * pitch, fields[0], fields[2]))
    return 0 if target else 1


@helper
def _step_through(places: Any, steps: Any, first: int, count: int, length: int) -> Any:
    """Pillow adds the step up one by one, so its rounding errors count.

    Returns where the places that lie inside the image start and stop.
    """
    place, start, stop = steps[0], count, 0
    for number in range(-first, count):
        if number >= 0 and 0 <= place < length:
            places[number], start, stop = int(place), min(start, number), number + 1
        place += steps[1]
    return min(start, stop), stop


def nearest(view_at: int, fields_at: int) -> int:
    """Scales and shifts. Fields: the fill, a float64 start and step for y and for x, a window."""
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    first_row, first_column, height, width = v.window_at(fields, 5)
    scratch = v.reserve(view, v.SCRATCH, 4 * (height + width + BLOCK))
    if not scratch:
        return 1
    ys, xs = pointer(scratch, np.int32), pointer(scratch + 4 * height, np.int32)
    down, across = pointer(fields_at + 8, np.float64), pointer(fields_at + 24, np.float64)
    top, bottom = _step_through(ys, down, first_row, height, view[v.HEIGHT])
    left, right = _step_through(xs, across, first_column, width, view[v.WIDTH])
    if left == right:
        bottom = top
    is_run = across[1] == 1 and left < right and xs[right - 1] - xs[left] == right - 1 - left
    picks = HAS_DOTS and 0 < across[1] <= MOST_DOT_SCALE and not is_run and left < right
    if (picks or (is_run and view[v.STRIDE_X] != 1)) and v.make_readable(view_at):
        return 1
    for x in range(right, right + BLOCK if picks else 0):
        xs[x] = xs[right - 1]
    source, stride_c, stride_y, stride_x = v.layout_of(view)
    target = v.renew(view, height, width, view[v.CHANNELS])
    for channel in range(view[v.CHANNELS] if target else 0):
        for y in range(height):
            start, fill = v.row_at(view, channel, y), fields[0] >> 8 * channel
            if not top <= y < bottom:
                fill_bytes(start, fill, width)
                continue
            row = source + channel * stride_c + ys[y] * stride_y
            if is_run:
                copy(start + left, row + xs[left], right - left)
            elif picks:
                pick_row((start + left, row, scratch + 4 * (height + left), right - left))
            else:
                out, values = pointer(start, np.uint8), pointer(row, np.uint8)
                for x in range(left, right):
                    out[x] = values[xs[x] * stride_x]
            if right - left < width:
                fill_bytes(start, fill, left)
                fill_bytes(start + right, fill, width - right)
    return 0 if target else 1
