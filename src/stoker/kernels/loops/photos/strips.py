"""Vector operations on strips of 32 bytes, which any processor runs well."""

from typing import Any

from stoker.kernels.loops.vectors import (
    I8,
    I32,
    MutableValue,
    Value,
    cases,
    joined,
    loop,
    procedure,
)

STRIP, HALF = 32, 16
# Pillow's weights are fixed-point numbers with this many bits after the point.
PRECISION = 22
# Weights are kept for this many outputs side by side, so an output's own are 64 bytes apart.
BLOCK = 16


@procedure
def transpose(
    target: Value, out_y: Value, out_apart: Value, source: Value, stride_y: Value, apart: Value
) -> None:
    """Turn two 16-by-16 blocks. Each side is an address, a row stride, and the second's offset."""
    starts = [source + n * stride_y for n in range(HALF)]
    rows = [joined([start.load(I8, HALF), (start + apart).load(I8, HALF)]) for start in starts]
    # Four perfect shuffles are a transposition.
    zips = [
        [block + part + n + other for block in (0, 16) for n in range(8) for other in (0, 32)]
        for part in (0, 8)
    ]
    for _ in range(4):
        rows = [rows[n].pick(each, rows[n + 8]) for n in range(8) for each in zips]
    for number, row in enumerate(rows):
        (target + number * out_y).save(row.pick(range(HALF)))
        (target + number * out_y + out_apart).save(row.pick(range(HALF, STRIP)))


@procedure
def weigh(target: Value, source: Value, stride: Value, weights: Value, taps: Value) -> None:
    """Write the rounded, clipped sum of `taps` strips, `stride` apart, times int32 weights."""

    def product(tap: Any) -> Any:
        strip = (source + tap * stride).load(I8, STRIP).to(I32)
        return strip * (weights + 4 * BLOCK * tap).load(I32)

    # A constant count is unrolled.
    for known in cases(taps, (2, 3, 4, 0)):
        total = MutableValue(
            sum(map(product, range(known or 1)), taps.constant(I32, 1 << PRECISION - 1))
        )
        if not known:
            with loop(taps - 1) as tap:
                total.set(total.get() + product(tap + 1))
        target.save((total.get() >> PRECISION).clipped())
