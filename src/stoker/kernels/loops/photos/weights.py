"""The weights of a resize along one axis, worked out for a block of outputs at a time.

A block's record is an int32 vector of each output's first input, and then one for each tap.
"""

import math
from typing import Any

import numpy as np

from stoker.kernels import layout as at
from stoker.kernels.loops.intrinsics import helper, pointer
from stoker.kernels.loops.photos.strips import BLOCK, PRECISION
from stoker.kernels.loops.vectors import (
    F64,
    I32,
    MutableValue,
    Value,
    cases,
    either,
    loop,
    procedure,
)

_SUPPORTS = (0.0, 3.0, 1.0, 2.0, 0.5, 1.0, 2.5, 4.5)
_HAMMING = (float(np.float32(0.46)), float(np.float32(0.54)))


def _pieces(x: Value, *pieces: tuple[float, Value]) -> Any:
    """Each piece holds up to its bound, and beyond the last the filter is 0."""
    value: Any = 0
    for bound, piece in reversed(pieces):
        value = piece.where(x < bound, value)
    return value


def _sinc(x: Value) -> Value:
    return ((x * math.pi).math("sin") / (x * math.pi)).where(x.differs(0), 1)


def _filter(kind: int, distance: Value, is_fused: bool) -> Any:
    """The order of each product is Pillow's, since that decides how it rounds."""
    x = distance.math("fabs")
    if kind == at.BOX:
        return x.constant(F64, 1).where((distance > -0.5) & (distance <= 0.5), 0)
    if kind == at.BILINEAR:
        return _pieces(x, (1, 1 - x))
    if kind == at.BICUBIC:
        near = (x.times_plus(1.5, -2.5, is_fused) * x).times_plus(x, 1, is_fused)
        far = (x - 5).times_plus(x, 8, is_fused).times_plus(x, -4, is_fused) * -0.5
        return _pieces(x, (1, near), (2, far))
    if kind == at.HAMMING:
        window = (x * math.pi).math("cos").times_plus(*_HAMMING, is_fused)
        return _pieces(x, (1, (_sinc(x) * window).where(x.differs(0), 1)))
    if kind == at.LANCZOS:
        return (_sinc(distance) * _sinc(distance / 3)).where((distance >= -3) & (distance < 3), 0)
    if kind == at.MKS2013:
        middle = (x * x).times_plus(-7 / 4, 17 / 16, is_fused)
        tail = (x - 2.5) * (x - 2.5) * (-1 / 8)
        return _pieces(x, (0.5, middle), (1.5, (1 - x) * (7 / 4 - x)), (2.5, tail))
    return _pieces(
        x,
        (0.5, (x * x).times_plus(-239 / 144, 577 / 576, is_fused)),
        (1.5, (x - 1) * (35 / 36) * (x - 239 / 140)),
        (2.5, (x - 2) * (1 / 6) * (65 / 24 - x)),
        (3.5, (x - 3) * (1 / 36) * (x - 15 / 4)),
        (4.5, (x - 4.5) * (x - 4.5) * (-1 / 288)),
    )


@procedure
def _find_inputs(
    record: Value,
    centres: Value,
    first: Value,
    last: Value,
    begin: Value,
    scale: Value,
    reach: Value,
    old: Value,
    fused: Value,
) -> None:
    """Write where each output's inputs start and stop. Lanes past `last` repeat it."""
    outputs = (first.to(I32) + first.constant(I32, range(BLOCK))).at_most(last.to(I32))
    for is_fused in either(fused):
        centre = (outputs.to(F64) + 0.5).times_plus(scale, begin, is_fused)
        centres.save(centre)
        record.save((centre - reach + 0.5).to(I32).at_least(0))
        (record + 4 * BLOCK).save((centre + reach + 0.5).to(I32).at_most(old.to(I32)))


@procedure
def _find_weights(
    record: Value,
    centres: Value,
    exact: Value,
    kind: Value,
    taps: Value,
    lowest: Value,
    highest: Value,
    inverse: Value,
    bits: Value,
    fused: Value,
) -> None:
    """Rounds them to `bits` after the point. `centres` is left with each output's largest."""
    start, stop = record.load(I32, BLOCK), (record + 4 * BLOCK).load(I32, BLOCK)
    centre, earliest = centres.load(F64, BLOCK), start.at_most((highest - taps).to(I32))
    total, largest = (MutableValue(kind.constant(F64, [0] * BLOCK)) for _ in range(2))
    with loop(taps) as tap:
        place = earliest + tap.to(I32)
        distance, weight = (place.to(F64) - centre + 0.5) * inverse, MutableValue(centre)
        for choice in cases(kind, range(1, len(_SUPPORTS))):
            can_fuse = choice not in (at.BOX, at.BILINEAR, at.LANCZOS)
            for is_fused in either(fused) if can_fuse else [False]:
                weight.set(_filter(choice, distance, is_fused))
        value = weight.get().where((place >= start) & (place < stop), 0)
        (exact + 8 * BLOCK * tap).save(value)
        total.set(total.get() + value)
    record.save(earliest - lowest.to(I32))
    divisor = total.get().where(total.get().differs(0), 1)
    with loop(taps) as tap:
        value = (exact + 8 * BLOCK * tap).load(F64, BLOCK) / divisor
        largest.set(largest.get().at_least(value))
        value *= (bits.constant(bits.kind, 1) << bits).to(F64)
        whole = (value - 0.5).where(value < 0, value + 0.5).to(I32)
        (record + 4 * BLOCK * (tap + 1)).save(whole << (PRECISION - bits).to(I32))
    centres.save(largest.get())


@helper
def _reach(kind: int, scale: float) -> Any:
    support = 0.0
    for number, each in enumerate(_SUPPORTS):
        support = each if number == kind else support
    return support * max(scale, 1.0)


@helper
def record_bytes(kind: int, scale: float) -> Any:
    """It has room to make the number of taps a multiple of four."""
    return 4 * BLOCK * (2 * int(_reach(kind, scale)) + 7)


@helper
def find_weights(records: int, scratch: int, flags: int, axis: Any, first: int, count: int) -> Any:
    """Returns the first input that is needed, which the records count from, how many are, and taps.

    All outputs get the same number of taps, some with no weight, to keep branches predictable.
    """
    (old, new, begin, scale), kind, fused = axis, flags & at.FILTER, flags & at.FUSED_WEIGHTS
    reach, size = _reach(kind, scale), record_bytes(kind, scale)
    bits, lowest, highest, taps = PRECISION, 0, 0, 0
    # torch takes as many bits as let the whole axis's largest weight fit an int16.
    for turn in range(0 if flags & at.AS_TORCH else 1, 2):
        start, outputs = (first, count) if turn else (0, new)
        blocks, last, largest = (outputs + BLOCK - 1) // BLOCK, start + outputs - 1, 0.0
        taps = 1
        for block in range(blocks):
            record, centres = records + block * size, scratch + 8 * BLOCK * block
            output = start + BLOCK * block
            _find_inputs((record, centres, output, last, begin, scale, reach, old, fused))
            bounds = pointer(record, np.int32)
            for n in range(BLOCK):
                taps = max(taps, bounds[BLOCK + n] - bounds[n])
            highest = bounds[2 * BLOCK - 1]
        lowest = min(pointer(records, np.int32)[0], highest - taps)
        exact, inverse = scratch + 8 * BLOCK * blocks, 1.0 / max(scale, 1.0)
        for block in range(blocks):
            record, centres = records + block * size, scratch + 8 * BLOCK * block
            _find_weights(
                (record, centres, exact, kind, taps, lowest, highest, inverse, bits, fused)
            )
        for n in range(0 if turn else outputs):
            largest = max(largest, pointer(scratch, np.float64)[n])
        while int(0.5 + largest * (1 << bits)) >= 1 << 15:
            bits -= 1
    return lowest, highest - lowest, taps
