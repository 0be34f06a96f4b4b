"""Runs images' programs, and the operations that begin and end them or only move the view."""

from typing import Any

import numpy as np

from stoker.kernels import layout as at
from stoker.kernels.loops.intrinsics import allocate, call, copy, pointer, release
from stoker.kernels.loops.photos import view as v


def render(
    programs: int,
    starts_at: int,
    failed_at: int,
    own: int,
    _a: int,
    _b: int,
    _c: int,
    _d: int,
    _e: int,
    start: int,
    stop: int,
) -> Any:
    """Program `n` is the fields from `starts[n]` to `starts[n + 1]`. It sets `failed[n]`."""
    view_at = allocate(8 * v.FIELDS)
    if not view_at:
        return 1
    view, fields = pointer(view_at, np.int64), pointer(programs, np.int64)
    starts, failed = pointer(starts_at, np.int64), pointer(failed_at, np.uint8)
    for field in range(v.FIELDS):
        view[field] = 0
    view[v.OWN] = own
    for item in range(start, stop):
        field, status = starts[item], 0
        while field < starts[item + 1] and not status:
            status = call(fields[field], (view_at, programs + 8 * (field + 2)))
            field += fields[field + 1]
        failed[item] = status != 0
    for buffer in range(3):
        release(view[v.BUFFERS + 2 * buffer])
    release(view_at)
    return 0


def source(view_at: int, fields_at: int) -> int:
    """Fields: the view's first seven."""
    copy(view_at, fields_at, 8 * v.BUFFER)
    pointer(view_at, np.int64)[v.BUFFER] = v.BORROWED
    return 0


def crop(view_at: int, fields_at: int) -> int:
    """Fields: top, left, height, width."""
    fields = pointer(fields_at, np.int64)
    v.narrow(pointer(view_at, np.int64), fields[0], fields[1], fields[2], fields[3])
    return 0


def flip(view_at: int, fields_at: int) -> int:
    """Fields: the axis."""
    view, axis = pointer(view_at, np.int64), pointer(fields_at, np.int64)[0]
    view[v.ADDRESS] += (view[v.HEIGHT + axis] - 1) * view[v.STRIDE_Y + axis]
    view[v.STRIDE_Y + axis] = -view[v.STRIDE_Y + axis]
    return 0


def turn(view_at: int, _fields_at: int) -> int:
    view = pointer(view_at, np.int64)
    # Planes can be transposed a block at a time, and interleaved channels cannot.
    if min(abs(view[v.STRIDE_X]), abs(view[v.STRIDE_Y])) != 1 and v.make_planes(view_at):
        return 1
    view[v.HEIGHT], view[v.WIDTH] = view[v.WIDTH], view[v.HEIGHT]
    view[v.STRIDE_Y], view[v.STRIDE_X] = view[v.STRIDE_X], view[v.STRIDE_Y]
    return 0


def reverse(view_at: int, _fields_at: int) -> int:
    """Reverse the order of the channels."""
    view = pointer(view_at, np.int64)
    view[v.ADDRESS] += (view[v.CHANNELS] - 1) * view[v.STRIDE_C]
    view[v.STRIDE_C] = -view[v.STRIDE_C]
    return 0


def convert(view_at: int, fields_at: int) -> Any:
    """Fields: the `pixels` kernel, its header, table and formula, and the output."""
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    header_at = v.reserve(view, v.SCRATCH, 8 * (at.HEADER_FIELDS + 1))
    if not header_at:
        return 1
    copy(header_at, fields[1], 8 * at.HEADER_FIELDS)
    header = pointer(header_at, np.int64)
    address, header[at.STRIDE_C], header[at.STRIDE_Y], header[at.STRIDE_X] = v.layout_of(view)
    header[at.HEADER_FIELDS] = 0
    index_at = header_at + 8 * at.HEADER_FIELDS
    arguments = (header_at, fields[2], fields[3], address, index_at, 0, 0, 1, fields[4], 0, 1)
    return call(fields[0], arguments)


def paint(_view_at: int, fields_at: int) -> int:
    """Fields: a `pixels` header and table, an entry, the output, and top, left, height, width."""
    fields = pointer(fields_at, np.int64)
    header = pointer(fields[0], np.int64)
    size, width = header[at.ITEM_BYTES], fields[7]
    for channel in range(header[at.CHANNELS] if width and fields[6] else 0):
        value = fields[1] + (channel * header[at.TABLE_WIDTH] + fields[2]) * size
        corner = fields[3] + channel * header[at.OUT_CHANNEL]
        corner += fields[4] * header[at.OUT_Y] + fields[5] * size
        for x in range(width):
            copy(corner + x * size, value, size)
        for y in range(1, fields[6]):
            copy(corner + y * header[at.OUT_Y], corner, width * size)
    return 0
