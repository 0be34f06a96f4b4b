"""Changes colours in place, with Pillow's results down to how its float32 steps round."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stoker.kernels import layout as at
from stoker.kernels.loops.intrinsics import helper, pointer
from stoker.kernels.loops.photos import view as v
from stoker.kernels.loops.photos.tables import HAS_SHUFFLES, map_bytes
from stoker.kernels.loops.vectors import (
    F32,
    F64,
    I8,
    I32,
    I64,
    LANES,
    MutableValue,
    Value,
    either,
    loop,
    procedure,
)


def _is_inside(x: Value, width: Value) -> Any:
    return x.constant(I32, range(LANES)) < (width - x).to(I32)


def _recolour(
    row: Value, apart: Value, width: Value, planes: int, change: Callable[..., Sequence[Value]]
) -> None:
    """`change` takes an int32 vector for each plane, and gives bytes for the first planes."""
    with loop(width, LANES) as x:
        starts = [row + x + n * apart for n in range(planes)]
        old = [start.load(I8, LANES) for start in starts]
        new = change(*(each.to(I32) for each in old))
        for start, before, after in zip(starts, old, new, strict=False):
            # What lies past the row's end may be the start of another.
            start.save(after.where(_is_inside(x, width), before))


def _luma(red: Any, green: Any, blue: Any) -> Any:
    return (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16


@procedure
def _grey_row(row: Value, apart: Value, width: Value) -> None:
    _recolour(row, apart, width, 3, lambda *colour: [_luma(*colour).to(I8)])


def grey(view_at: int, fields_at: int) -> int:
    """Fields: the number of channels that the result has."""
    view = pointer(view_at, np.int64)
    if view[v.CHANNELS] == 3:
        if v.make_writable(view_at):
            return 1
        for y in range(view[v.HEIGHT]):
            _grey_row((v.row_at(view, 0, y), view[v.STRIDE_C], view[v.WIDTH]))
    view[v.CHANNELS], view[v.STRIDE_C] = pointer(fields_at, np.int64)[0], 0
    return 0


def mixed(base: Value, value: Value, factor: Value, is_fused: bool) -> Value:
    """Pillow's blend of float32 values, as bytes."""
    return (value - base).times_plus(factor, base, is_fused).clipped()


@procedure
def _mix_row(row: Value, width: Value, base: Value, factor: Value, fused: Value) -> None:
    def change(value: Value) -> list[Value]:
        return [mixed(base.to(F32), value.to(F32), factor, is_fused)]

    for is_fused in either(fused):  # noqa: B007
        _recolour(row, row, width, 1, change)


@procedure
def _saturate_row(row: Value, apart: Value, width: Value, factor: Value, fused: Value) -> None:
    def change(*colour: Value) -> list[Value]:
        luma = _luma(*colour).to(F32)
        return [mixed(luma, value.to(F32), factor, is_fused) for value in colour]

    for is_fused in either(fused):  # noqa: B007
        _recolour(row, apart, width, 3, change)


@procedure
def _add_lumas(total: Value, row: Value, apart: Value, width: Value) -> None:
    sums = MutableValue(row.constant(I32, [0] * LANES))
    with loop(width, LANES) as x:
        luma = _luma(*((row + x + n * apart).load(I8, LANES).to(I32) for n in range(3)))
        sums.set(sums.get() + luma.where(_is_inside(x, width), 0))
    added = sums.get().to(I64).call(f"vector.reduce.add.v{LANES}i64", returns=I64)
    total.save(total.load(I64) + added)


@helper
def _mean_luma(view: Any, scratch: int) -> Any:
    total, apart = pointer(scratch, np.int64), view[v.STRIDE_C] if view[v.CHANNELS] == 3 else 0
    total[0] = 0
    for y in range(view[v.HEIGHT]):
        _add_lumas((scratch, v.row_at(view, 0, y), apart, view[v.WIDTH]))
    return int(total[0] / (view[v.HEIGHT] * view[v.WIDTH]) + 0.5)


def blend(view_at: int, fields_at: int) -> int:
    """Fields: the kind, the factor's bits as a float32, and whether it is fused."""
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    kind, factor, fused = fields[0], pointer(fields_at + 8, np.float32)[0], fields[2]
    scratch = v.reserve(view, v.SCRATCH, 256)
    if not scratch or v.make_writable(view_at):
        return 1
    base, width = _mean_luma(view, scratch) if kind == at.CONTRAST else 0, view[v.WIDTH]
    if HAS_SHUFFLES and kind != at.SATURATION:
        # A table is then quicker than the arithmetic.
        for n in range(256):
            pointer(scratch, np.uint8)[n] = n
        _mix_row((scratch, 256, base, factor, fused))
    for y in range(view[v.HEIGHT]):
        if kind != at.SATURATION:
            for channel in range(view[v.CHANNELS]):
                row = v.row_at(view, channel, y)
                if HAS_SHUFFLES:
                    map_bytes(row, row, width, scratch)
                else:
                    _mix_row((row, width, base, factor, fused))
        elif view[v.CHANNELS] == 3:
            _saturate_row((v.row_at(view, 0, y), view[v.STRIDE_C], width, factor, fused))
    return 0


def _hue_of(red: Value, green: Value, blue: Value, most: Value, spread: Value) -> Value:
    """A byte. Where the exact hue is a whole number, Pillow's roundings decide which."""
    on_red, on_green = red.equals(most), green.equals(most)
    ahead = green.where(on_red, blue.where(on_green, red))
    behind = blue.where(on_red, red.where(on_green, green))
    sector = most.constant(F32, 0).where(on_red, most.constant(F32, 2).where(on_green, 4))
    # Pillow divides for both, but the lower one's quotient is 1.
    part = (most - ahead.at_least(behind)) / spread.at_least(1)
    angle = (sector + 1 - part).where(ahead > behind, sector - 1 + part)
    turns = angle.to(F64) * (1 / 6)
    turns = (turns + 1).where(angle < 0, turns).to(F32)
    return (turns * 255).to(I32).where(spread > 0, 0)


@procedure
def _hue_row(row: Value, apart: Value, width: Value, shift: Value) -> None:
    """These are shorter sums than Pillow's. A test shows that they agree on every colour."""

    def change(*colour: Value) -> list[Value]:
        red, green, blue = (each.to(F32) for each in colour)
        most = red.at_least(green).at_least(blue)
        spread = most - red.at_most(green).at_most(blue)
        saturation = (spread * 255 / most.at_least(1)).math("trunc")
        sixths = ((_hue_of(red, green, blue, most, spread) + shift.to(I32)) & 255).to(F32) * 6
        depth, results = most * saturation * (1 / 255**2), []
        # Each channel falls from the top over the second sixth of the circle away from its own hue.
        for own in (0, 510, 1020):
            away = (sixths - own).math("fabs")
            fall = (away.at_most(1530 - away) - 255).at_least(0).at_most(255)
            results.append((most - (depth * fall + 0.5).math("trunc")).to(I32).to(I8))
        return results

    _recolour(row, apart, width, 3, change)


def hue(view_at: int, fields_at: int) -> int:
    """Fields: what to add to the hue, which is a byte. Three channels only."""
    view, shift = pointer(view_at, np.int64), pointer(fields_at, np.int64)[0]
    if v.make_writable(view_at):
        return 1
    for y in range(view[v.HEIGHT]):
        _hue_row((v.row_at(view, 0, y), view[v.STRIDE_C], view[v.WIDTH], shift))
    return 0
