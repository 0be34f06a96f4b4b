"""The passes of a resize for processors with VNNI, whose one instruction sums four taps of bytes.

A weight is split into three signed bytes, each with its own sum, so the result is the same.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from stoker.kernels.loops.photos.strips import BLOCK, PRECISION
from stoker.kernels.loops.vectors import (
    I8,
    I16,
    I32,
    I64,
    MutableValue,
    Value,
    either,
    has_features,
    joined,
    loop,
    procedure,
)

HAS_DOTS = has_features("avx512vnni", "avx512vbmi")
VECTOR = 4 * BLOCK
# Beyond this scale, a block's inputs do not fit the two vectors that they are picked from.
MOST_DOT_SCALE = 8


def _only_with_dots(emit: Callable[..., None]) -> Any:
    """Other processors never get to these, and LLVM could not compile them there."""
    return procedure(emit if HAS_DOTS else lambda *_: None)


@_only_with_dots
def split_weights(record: Value, taps: Value) -> None:
    """Turn each four taps' vectors into three, which hold one byte of each of the four weights."""
    with loop(taps, 4) as tap:
        start = record + VECTOR * (tap + 1)
        weights = [(start + VECTOR * n).load(I32, BLOCK).where(tap + n < taps, 0) for n in range(4)]
        digits = [(weight + 0x808080) ^ 0x808080 for weight in weights]
        for place in range(3):
            a, b, c, d = (((each >> 8 * place) & 255) << 8 * n for n, each in enumerate(digits))
            (start + VECTOR * place).save(a | b | c | d)


def _sums(
    taps: Value, inputs: Callable[[Value], list[Value]], weight: Callable[[Value], Value]
) -> Value:
    """Four vectors of results, as bytes. Each 128 bits hold four from each vector in turn."""
    firsts = (1 << PRECISION - 1, 0, 0)
    totals = [[MutableValue(taps.constant(I32, [n] * BLOCK)) for n in firsts] for _ in range(4)]
    with loop(taps, 4) as tap:
        digits = [weight(VECTOR * (tap + 1 + place)) for place in range(3)]
        for values, sums in zip(inputs(tap), totals, strict=True):
            for total, digit in zip(sums, digits, strict=True):
                name = "x86.avx512.vpdpbusd.512"
                total.set(total.get().call(name, values.bits_as(I32, BLOCK), digit))
    a, b, c, d = (
        (low.get() + (middle.get() << 8) + (high.get() << 16)) >> PRECISION
        for low, middle, high in totals
    )
    name, words = "x86.avx512.packssdw.512", ir.VectorType(I16, 2 * BLOCK)
    first, second = a.call(name, b, returns=words), c.call(name, d, returns=words)
    return first.call("x86.avx512.packuswb.512", second, returns=ir.VectorType(I8, VECTOR))


def _unpacked(first: Value, second: Value) -> list[Value]:
    """The low and the high halves of each 128 bits, interleaved."""
    lanes, half = first.lanes, first.lanes // 8
    starts = [range(part, lanes, 2 * half) for part in (0, half)]
    orders = (
        [s + n + side for s in each for n in range(half) for side in (0, lanes)] for each in starts
    )
    return [first.pick(order, second) for order in orders]


@_only_with_dots
def dot_row(
    target: Value, source: Value, stride_y: Value, width: Value, record: Value, taps: Value
) -> None:
    """One row of the pass along y. `record` is moved along to this output's lane."""

    def inputs(tap: Value) -> list[Value]:
        starts = (source + x + (tap + n).at_most(taps - 1) * stride_y for n in range(4))
        a, b, c, d = (start.load(I8, VECTOR) for start in starts)
        pairs = zip(_unpacked(a, b), _unpacked(c, d), strict=True)
        return [v for pair in pairs for v in _unpacked(*(p.bits_as(I16, 2 * BLOCK) for p in pair))]

    with loop(width, VECTOR) as x:
        (target + x).save(_sums(taps, inputs, lambda at: (record + at).load(I32).splat(BLOCK)))


@_only_with_dots
def dot_columns(
    target: Value,
    out_y: Value,
    source: Value,
    stride_y: Value,
    height: Value,
    width: Value,
    records: Value,
    size: Value,
    taps: Value,
) -> None:
    """One plane of the pass along x, four rows at a time. A block's taps lie within two vectors."""

    def inputs(tap: Value) -> list[Value]:
        starts = [source + row * stride_y + first.to(I64) + tap for row in rows]
        if not is_far:
            return [s.load(I8, VECTOR).call("x86.avx512.permvar.qi.512", picks) for s in starts]
        name = "x86.avx512.vpermi2var.qi.512"
        return [s.load(I8, VECTOR).call(name, picks, (s + VECTOR).load(I8, VECTOR)) for s in starts]

    with loop(height, 4) as y, loop(width, BLOCK) as x:
        rows, record = [(y + n).at_most(height - 1) for n in range(4)], records + (x >> 4) * size
        first, last = record.load(I32), (record + VECTOR - 4).load(I32)
        picks = ((record.load(I32, BLOCK) - first) * 0x01010101 + 0x03020100).bits_as(I8, VECTOR)
        for is_far in either(last - first > VECTOR - 4):  # noqa: B007
            quads = _sums(taps, inputs, lambda at: (record + at).load(I32, BLOCK))
            quads = quads.bits_as(I32, BLOCK).pick(n % 4 * 4 + n // 4 for n in range(BLOCK))
            for n, row in enumerate(rows):
                (target + row * out_y + x).save(quads.pick(range(4 * n, 4 * n + 4)))


@_only_with_dots
def pick_row(target: Value, source: Value, places: Value, count: Value) -> None:
    """Copy the bytes at ascending int32 places."""
    with loop(count, BLOCK) as x:
        first = (places + 4 * x).load(I32)
        picks = ((places + 4 * x).load(I32, BLOCK) - first).to(I8)
        low, high = ((source + first.to(I64) + n).load(I8, VECTOR) for n in (0, VECTOR))
        found = low.call("x86.avx512.vpermi2var.qi.512", joined([picks] * 4), high)
        (target + x).save(found.pick(range(BLOCK)))
