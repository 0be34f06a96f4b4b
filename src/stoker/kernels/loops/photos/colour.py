"""Changes colours in place, with Pillow's arithmetic down to which steps are float32."""

from typing import Any

import numpy as np

from stoker.kernels import layout as at
from stoker.kernels.loops.intrinsics import helper, pointer
from stoker.kernels.loops.photos import view as v

f32: Any = np.float32
i32: Any = np.int32


@helper
def _luma(red: int, green: int, blue: int) -> Any:
    return i32(red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16


def grey(view_at: int, fields_at: int) -> int:
    """Fields: the number of channels that the result has."""
    view = pointer(view_at, np.int64)
    if view[v.CHANNELS] == 3:
        if v.make_writable(view_at):
            return 1
        for y in range(view[v.HEIGHT]):
            red, green, blue = v.row_of(view, 0, y), v.row_of(view, 1, y), v.row_of(view, 2, y)
            for x in range(view[v.WIDTH]):
                red[x] = _luma(red[x], green[x], blue[x])
    view[v.CHANNELS], view[v.STRIDE_C] = pointer(fields_at, np.int64)[0], 0
    return 0


@helper
def _mix(base: int, value: int, factor: float) -> Any:
    mixed = f32(i32(base)) + factor * f32(i32(value - base))
    return i32(min(max(mixed, f32(0)), f32(255)))


@helper
def _mean_luma(view: Any) -> Any:
    total, last = 0, view[v.CHANNELS] - 1
    for y in range(view[v.HEIGHT]):
        red, green = v.row_of(view, 0, y), v.row_of(view, last // 2, y)
        blue = v.row_of(view, last, y)
        for x in range(view[v.WIDTH]):
            total += _luma(red[x], green[x], blue[x])
    return int(total / (view[v.HEIGHT] * view[v.WIDTH]) + 0.5)


def blend(view_at: int, fields_at: int) -> int:
    """Fields: the kind, and the factor's bits as a float32."""
    view, kind = pointer(view_at, np.int64), pointer(fields_at, np.int64)[0]
    factor = pointer(fields_at + 8, f32)[0]
    if v.make_writable(view_at):
        return 1
    base = _mean_luma(view) if kind == at.CONTRAST else 0
    for y in range(view[v.HEIGHT]):
        if kind != at.SATURATION:
            for channel in range(view[v.CHANNELS]):
                row = v.row_of(view, channel, y)
                for x in range(view[v.WIDTH]):
                    row[x] = _mix(base, row[x], factor)
        elif view[v.CHANNELS] == 3:
            reds, greens, blues = v.row_of(view, 0, y), v.row_of(view, 1, y), v.row_of(view, 2, y)
            for x in range(view[v.WIDTH]):
                red, green, blue = reds[x], greens[x], blues[x]
                luma = _luma(red, green, blue)
                reds[x], greens[x] = _mix(luma, red, factor), _mix(luma, green, factor)
                blues[x] = _mix(luma, blue, factor)
    return 0


@helper
def _hue_and_saturation(red: float, green: float, blue: float, most: float) -> Any:
    spread = most - min(red, min(green, blue))
    on_red, on_green = red == most, green == most
    plus = blue if on_red else red if on_green else green
    minus = green if on_red else blue if on_green else red
    divisor = max(spread, f32(1))
    plus, minus = (most - plus) / divisor, (most - minus) / divisor
    sector = 2.0 if on_green else 4.0
    angle = plus - minus if on_red else f32(sector + plus - minus)
    turns = angle / 6.0 + 1.0
    turns = f32(turns - 1.0 if turns >= 1.0 else turns)
    return i32(turns * 255.0), i32(spread / max(most, f32(1)) * 255.0)


@helper
def _rounded(value: float) -> Any:
    return f32(i32(value + 0.5))


def hue(view_at: int, fields_at: int) -> int:
    """Fields: what to add to the hue, which is a byte. Three channels only."""
    view, shift = pointer(view_at, np.int64), pointer(fields_at, np.int64)[0]
    if v.make_writable(view_at):
        return 1
    for y in range(view[v.HEIGHT]):
        reds, greens, blues = v.row_of(view, 0, y), v.row_of(view, 1, y), v.row_of(view, 2, y)
        for x in range(view[v.WIDTH]):
            red, green, blue = f32(reds[x]), f32(greens[x]), f32(blues[x])
            most = max(red, max(green, blue))
            angle, saturation = _hue_and_saturation(red, green, blue, most)
            # The sixth of the circle, and the 255ths of the way through it.
            sixths = i32((angle + shift) & 255) * 6
            sector = i32(i32(sixths) * 32897) >> 23
            part = f32(i32(sixths) / 255.0 - i32(sector))
            share = f32(saturation) / f32(255)
            least = _rounded(most * (1.0 - share))
            falling = _rounded(most * (1.0 - share * part))
            rising = _rounded(most * (1.0 - share * (1.0 - part)))
            between = falling if sector & 1 else rising
            sector = 0 if sector == 6 else sector
            reds[x] = i32(_by_sector(sector, 5, 0, 2, most, least, between))
            greens[x] = i32(_by_sector(sector, 1, 2, 4, most, least, between))
            blues[x] = i32(_by_sector(sector, 3, 4, 0, most, least, between))
    return 0


@helper
def _by_sector(
    sector: int, high: int, also_high: int, low: int, most: float, least: float, between: float
) -> Any:
    """A channel is the highest in two sectors, the lowest in `low` and the next, else between."""
    value = least if (sector & 6) == low else between
    return most if (sector == high) | (sector == also_high) else value
