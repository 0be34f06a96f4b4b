"""Operations that index a table with each byte: look-ups, the final write, and histograms."""

from typing import Any

import numpy as np
from llvmlite import ir

from stoker.kernels.loops.intrinsics import copy, helper, pointer
from stoker.kernels.loops.photos import view as v
from stoker.kernels.loops.vectors import (
    I8,
    I32,
    I64,
    Value,
    cases,
    has_features,
    loop,
    procedure,
    zipped,
)

# With VBMI, two shuffles look 64 bytes up in a table of 256. A table of wider items is then kept as
# one such table for each byte of an item.
HAS_SHUFFLES = has_features("avx512vbmi")
_LANES = 64


def _mapper(size: int) -> Any:
    """A function that writes the `size`-byte item of each of a row's bytes."""
    kind = np.dtype(f"u{size}").type

    @helper
    def one_by_one(target: int, source: int, count: int, table: int) -> None:
        out, row, items = pointer(target, kind), pointer(source, np.uint8), pointer(table, kind)
        for x in range(count):
            out[x] = items[row[x]]

    @procedure
    def shuffle(target: Value, source: Value, count: Value, table: Value) -> None:
        lanes, aligned = count.constant(I8, range(_LANES)), count.constant(I32, 1)
        mask, vector = lanes < count.to(I8), ir.VectorType(I8, _LANES)
        index = source.pointer(I8, _LANES).call(
            "masked.load.v64i8.p0", aligned, mask, lanes, returns=vector
        )
        parts = [(table + _LANES * n).load(I8, _LANES) for n in range(4 * size)]
        name = "x86.avx512.vpermi2var.qi.512"
        halves = [parts[n].call(name, index, parts[n + 1]) for n in range(0, 4 * size, 2)]
        is_high = (index & 128).differs(0)
        found = [halves[n + 1].where(is_high, halves[n]) for n in range(0, 2 * size, 2)]
        while len(found) > 1:
            wider = ir.IntType(2 * found[0].kind.width)
            found = [
                zipped(found[n : n + 2]).bits_as(wider, _LANES) for n in range(0, len(found), 2)
            ]
        where = (target.pointer(found[0].kind, _LANES), aligned, mask)
        found[0].call(f"masked.store.v64i{8 * size}.p0", *where, returns=ir.VoidType())

    @helper
    def by_shuffles(target: int, source: int, count: int, table: int) -> None:
        for x in range(0, count, _LANES):
            shuffle((target + size * x, source + x, min(count - x, _LANES), table))

    return by_shuffles if HAS_SHUFFLES else one_by_one


map_bytes, _map_2, _map_4, _map_8 = map(_mapper, (1, 2, 4, 8))


def look_up(view_at: int, fields_at: int) -> int:
    """Fields: the address of 256 bytes for each channel."""
    view, table = pointer(view_at, np.int64), pointer(fields_at, np.int64)[0]
    if v.make_writable(view_at):
        return 1
    for channel in range(view[v.CHANNELS]):
        for y in range(view[v.HEIGHT]):
            row = v.row_at(view, channel, y)
            map_bytes(row, row, view[v.WIDTH], table + 256 * channel)
    return 0


@procedure
def _split_tables(target: Value, source: Value, channels: Value, itemsize: Value) -> None:
    for size in cases(itemsize, (1, 2, 4, 8)):
        with loop(256 * channels, 256) as first, loop(first.constant(I64, 256), 16) as n:
            items = (source + (first + n) * size).load(I8, 16 * size)
            for byte in range(size):
                plane = target + first * size + 256 * byte
                (plane + n).save(items.pick(range(byte, 16 * size, size)))


@procedure
def _join_floats(target: Value, source: Value, apart: Value) -> None:
    """Interleave 16 four-byte items from each of three rows."""
    target.save(zipped([(source + n * apart).load(I32, 16) for n in range(3)]))


@helper
def _spread(target: int, stride: int, source: int, count: int, size: int) -> None:
    for x in range(count):
        # A constant size makes the copy one move.
        if size == 4:
            copy(target + x * stride, source + 4 * x, 4)
        elif size == 1:
            copy(target + x * stride, source + x, 1)
        elif size == 2:
            copy(target + x * stride, source + 2 * x, 2)
        else:
            copy(target + x * stride, source + 8 * x, 8)


def write(view_at: int, fields_at: int) -> int:
    """Fields: the output, its strides (channel, y, x), the tables, and the size of an item."""
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    out_c, out_y, out_x, tables, size = fields[1], fields[2], fields[3], fields[4], fields[5]
    channels, width = view[v.CHANNELS], view[v.WIDTH]
    rows = v.reserve(view, v.SCRATCH, channels * size * (width + 256))
    if not rows or (view[v.STRIDE_X] != 1 and v.make_planes(view_at)):
        return 1
    if HAS_SHUFFLES:
        _split_tables((rows, tables, channels, size))
        tables, rows = rows, rows + 256 * channels * size
    source, stride_c, stride_y, _ = v.layout_of(view)
    is_dense = out_x == size
    is_packed = channels == 3 and size == 4 and out_c == 4 and out_x == 12 and width >= 16
    for y in range(view[v.HEIGHT]):
        for channel in range(channels):
            out = fields[0] + channel * out_c + y * out_y
            target = out if is_dense else rows + channel * width * size
            row, table = source + channel * stride_c + y * stride_y, tables + 256 * size * channel
            if size == 4:
                _map_4(target, row, width, table)
            elif size == 1:
                map_bytes(target, row, width, table)
            elif size == 2:
                _map_2(target, row, width, table)
            else:
                _map_8(target, row, width, table)
            if not (is_dense or is_packed):
                _spread(out, out_x, target, width, size)
        for block in range(0, width if is_packed else 0, 16):
            x = min(block, width - 16)
            _join_floats((fields[0] + y * out_y + 12 * x, rows + 4 * x, 4 * width))
    return 0


def histogram(view_at: int, fields_at: int) -> int:
    """Fields: where to write 256 int64 counts for each channel."""
    view, out = pointer(view_at, np.int64), pointer(pointer(fields_at, np.int64)[0], np.int64)
    source, stride_c, stride_y, stride_x = v.layout_of(view)
    # Neighbours are often equal, and would wait for each other if they shared a counter.
    scratch, width = v.reserve(view, v.SCRATCH, 8 * 4 * 264), view[v.WIDTH]
    counts = pointer(scratch, np.int64)
    for channel in range(view[v.CHANNELS] if scratch else 0):
        for n in range(4 * 264):
            counts[n] = 0
        for y in range(view[v.HEIGHT]):
            row = pointer(source + channel * stride_c + y * stride_y, np.uint8)
            for x in range(0, width - 3, 4):
                for lane in range(4):
                    counts[264 * lane + row[(x + lane) * stride_x]] += 1
            for x in range(width - width % 4, width):
                counts[np.int64(row[x * stride_x])] += 1
        for n in range(256):
            out[256 * channel + n] = counts[n] + counts[264 + n] + counts[528 + n] + counts[792 + n]
    return 0 if scratch else 1
