"""Pillow's box and Gaussian blurs, and its 3x3 convolution."""

import math
from typing import Any

import numpy as np

from stoker.kernels import layout as at
from stoker.kernels.loops.intrinsics import copy, helper, pointer
from stoker.kernels.loops.photos import view as v
from stoker.kernels.loops.photos.colour import mixed
from stoker.kernels.loops.photos.strips import STRIP
from stoker.kernels.loops.vectors import (
    F32,
    I8,
    I16,
    I32,
    LANES,
    MutableValue,
    Value,
    cases,
    either,
    loop,
    procedure,
)

f32: Any = np.float32


@helper
def _box_radius(sigma: float, is_fused: bool) -> Any:
    """Three box blurs of this radius have the Gaussian's variance. Each step is float32."""
    variance = sigma * sigma / f32(3)
    whole = f32(int((f32(math.sqrt(12.0 * variance + 1.0)) - 1.0) / 2.0))
    after = whole + f32(1)
    # In float64 the product is exact, as it is in a fused multiply-add.
    excess = f32(whole * after - (3.0 * variance if is_fused else f32(3) * variance))
    return whole + (whole + after) * excess / (f32(6) * (variance - after * after))


@procedure
def _box_pass(
    target: Value,
    out_y: Value,
    source: Value,
    stride_y: Value,
    height: Value,
    width: Value,
    step: Value,
    radius: Value,
    weight: Value,
    edge_weight: Value,
) -> None:
    """Taps are `step` bytes apart. The two that lie just past the radius have their own weight."""

    def tap(number: Any) -> Any:
        return (source + y * stride_y + x + number * step).load(I8, STRIP).to(I16)

    for known in cases(radius, (0, 1, 2)):
        with loop(height) as y, loop(width, STRIP) as x:
            total = MutableValue(tap(-1) + tap(0) + tap(1) if known else tap(0))
            if known == 2:
                with loop(radius - 1) as n:
                    total.set(total.get() + tap(n + 2) + tap(-2 - n))
            edges = (tap(radius + 1) + tap(-1 - radius)).to(I32) * edge_weight.to(I32)
            value = total.get().to(I32) * weight.to(I32) + edges + (1 << 23)
            (target + y * out_y + x).save((value >> 24).to(I8))


@procedure
def _repeat_sides(source: Value, stride_y: Value, height: Value, width: Value) -> None:
    with loop(height) as y:
        row = source + y * stride_y
        (row - STRIP).save(row.load(I8).splat(STRIP))
        (row + width).save((row + width - 1).load(I8).splat(STRIP))


def blur(view_at: int, fields_at: int) -> int:
    """Fields: float32 radii for x and y, 1 pass or a Gaussian's 3, and whether it is fused."""
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    height, width, passes = view[v.HEIGHT], view[v.WIDTH], fields[1]
    # Each plane goes back and forth between two copies that have a margin on all sides.
    pitch = (width + 3 * STRIP - 1) // STRIP * STRIP
    size = pitch * (height + 2 * STRIP)
    scratch = v.reserve(view, v.SCRATCH, 2 * size)
    if not scratch or (view[v.STRIDE_X] != 1 and v.make_planes(view_at)):
        return 1
    source, stride_c, stride_y, _ = v.layout_of(view)
    target = v.renew(view, height, width, view[v.CHANNELS])
    for channel in range(view[v.CHANNELS] if target else 0):
        old = scratch + STRIP * (pitch + 1)
        new, out_y = old + size, pitch
        for y in range(height):
            copy(old + y * pitch, source + channel * stride_c + y * stride_y, width)
        for number in range(2 * passes):
            is_vertical = number >= passes
            exact = pointer(fields_at, f32)[np.int64(is_vertical)]
            exact = _box_radius(exact, fields[2] != 0) if passes > 1 else exact
            radius, weight = int(exact), int(f32(1 << 24) / (exact * f32(2) + f32(1)))
            edge_weight = (((1 << 24) - (2 * radius + 1) * weight) & 0xFFFFFFFF) >> 1
            if is_vertical:
                for n in range(1, radius + 2):
                    copy(old - n * pitch, old, width)
                    copy(old + (height - 1 + n) * pitch, old + (height - 1) * pitch, width)
            else:
                _repeat_sides((old, pitch, height, width))
            if number == 2 * passes - 1:
                new, out_y = target + channel * view[v.STRIDE_C], view[v.STRIDE_Y]
            step = pitch if is_vertical else 1
            _box_pass((new, out_y, old, pitch, height, width, step, radius, weight, edge_weight))
            old, new = new, old
    return 0 if target else 1


@procedure
def _convolve_row(
    target: Value,
    source: Value,
    stride_y: Value,
    count: Value,
    numbers: Value,
    fused: Value,
    blends: Value,
) -> None:
    *weights, scale, offset, factor = ((numbers + 4 * n).load(F32) for n in range(12))
    weights = [weight / scale for weight in weights]
    for order in cases(fused, range(3)):
        with loop(count, LANES) as x:
            total = offset + 0.5
            # The first weights belong to the row below.
            for row in range(3):
                start = source + x + (1 - row) * stride_y
                taps = [(start + n).load(I8, LANES).to(F32) for n in (-1, 0, 1)]
                pairs = list(zip(taps, weights[3 * row : 3 * row + 3], strict=True))
                (a, i), (b, j) = pairs[1::-1] if order == at.FUSED_SECOND else pairs[:2]
                (c, k), fuses = pairs[2], order != 0
                total += c.times_plus(k, a.times_plus(i, b * j, fuses), fuses)
            result = MutableValue(total.clipped())
            for mixes in either(blends):
                for is_fused in either(blends - 1) if mixes else ():
                    given = (source + x).load(I8, LANES)
                    result.set(mixed(result.get().to(F32), given.to(F32), factor, is_fused))
            (target + x).save(result.get())


def convolve(view_at: int, fields_at: int) -> int:
    """Fields: what is fused; 0, or to blend the result with the image 1, or 2 if that is fused;
    and as float32: nine weights, their divisor, an offset, and the blend's factor."""
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    if v.make_readable(view_at):
        return 1
    source, stride_c, stride_y, _ = v.layout_of(view)
    height, width, numbers = view[v.HEIGHT], view[v.WIDTH], fields_at + 16
    target = v.renew(view, height, width, view[v.CHANNELS])
    for channel in range(view[v.CHANNELS] if target else 0):
        for y in range(height):
            out, row = v.row_at(view, channel, y), source + channel * stride_c + y * stride_y
            # The outermost pixels stay as they are.
            if 0 < y < height - 1:
                _convolve_row(
                    (out + 1, row + 1, stride_y, width - 2, numbers, fields[0], fields[1])
                )
                copy(out, row, 1)
                copy(out + width - 1, row + width - 1, 1)
            else:
                copy(out, row, width)
    return 0 if target else 1
