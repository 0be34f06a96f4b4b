"""Vector operations on strips of 32 bytes, for resizing."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

STRIP, HALF = 32, 16
# Pillow's weights are fixed-point numbers with this many bits after the point.
PRECISION = 22
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_BYTES, _HALF_BYTES, _SUMS = (ir.VectorType(*each) for each in ((_I8, 32), (_I8, 16), (_I32, 32)))


def _at(builder: Any, kind: Any, base: Any, stride: Any, times: Any) -> Any:
    return builder.inttoptr(builder.add(base, builder.mul(stride, times)), kind.as_pointer())


def _pick(builder: Any, first: Any, second: Any, picks: Any) -> Any:
    picks = list(picks)
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(picks))(picks))


@intrinsic
def transpose(_: Any, target: Any, source: Any) -> Any:
    """Turn two 16-by-16 blocks. Each side is (address, row stride, stride to the second block)."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        def halves(side: Any, row: int) -> list[Any]:
            base, stride, apart = cgutils.unpack_tuple(builder, side, 3)
            starts = (base, builder.add(base, apart))
            return [_at(builder, _HALF_BYTES, start, stride, _I64(row)) for start in starts]

        rows = []
        for number in range(HALF):
            low, high = (builder.load(at, align=1) for at in halves(arguments[1], number))
            rows.append(_pick(builder, low, high, range(STRIP)))
        # Four perfect shuffles are a transposition.
        zips = [
            [block + part + n + other for block in (0, 16) for n in range(8) for other in (0, 32)]
            for part in (0, 8)
        ]
        for _ in range(4):
            rows = [_pick(builder, rows[n], rows[n + 8], each) for n in range(8) for each in zips]
        for number, row in enumerate(rows):
            for at, start in zip(halves(arguments[0], number), (0, 16), strict=True):
                builder.store(_pick(builder, row, row, range(start, start + 16)), at, align=1)

    side = types.UniTuple(types.int64, 3)
    return types.void(side, side), emit


@intrinsic
def weigh(_: Any, target: Any, source: Any, stride: Any, weights: Any, taps: Any) -> Any:
    """Write the rounded, clipped sum of `taps` strips, `stride` apart, times int32 weights."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        target, source, stride, weights, taps = arguments
        total = cgutils.alloca_once(builder, _SUMS)
        builder.store(_SUMS([1 << PRECISION - 1] * STRIP), total)
        with cgutils.for_range(builder, taps) as loop:
            strip = builder.load(_at(builder, _BYTES, source, stride, loop.index), align=1)
            weight = builder.load(_at(builder, _I32, weights, _I64(4), loop.index))
            weight = builder.insert_element(_SUMS(None), weight, _I32(0))
            weight = _pick(builder, weight, weight, [0] * STRIP)
            product = builder.mul(builder.zext(strip, _SUMS), weight)
            builder.store(builder.add(builder.load(total), product), total)
        value = builder.ashr(builder.load(total), _SUMS([PRECISION] * STRIP))
        for beyond, bound in (("<", _SUMS([0] * STRIP)), (">", _SUMS([255] * STRIP))):
            value = builder.select(builder.icmp_signed(beyond, value, bound), bound, value)
        target = builder.inttoptr(target, _BYTES.as_pointer())
        builder.store(builder.trunc(value, _BYTES), target, align=1)

    return types.void(*[types.int64] * 5), emit
