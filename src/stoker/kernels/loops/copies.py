"""Operations that copy a view's bytes into another layout."""

from typing import Any

import numpy as np

from stoker.kernels import layout as at
from stoker.kernels.loops import view as v
from stoker.kernels.loops.intrinsics import copy, helper, pointer


@helper
def _copy_row(target: int, source: int, stride: int, width: int) -> None:
    out, row = pointer(target, np.uint8), pointer(source, np.uint8)
    # A constant stride lets the loop use vectors.
    if stride == 1:
        copy(target, source, width)
    elif stride == 3:
        for x in range(width):
            out[x] = row[3 * x]
    elif stride == -1:
        for x in range(width):
            out[x] = row[-x]
    else:
        for x in range(width):
            out[x] = row[stride * x]


def own(view_at: int, _fields_at: int) -> int:
    """Copy the pixels into planes in one of the program's buffers."""
    view = pointer(view_at, np.int64)
    source, stride_c, stride_y, stride_x = v.layout_of(view)
    target = v.renew(view, view[v.HEIGHT], view[v.WIDTH], view[v.CHANNELS])
    for y in range(view[v.HEIGHT] if target else 0):
        for channel in range(view[v.CHANNELS]):
            out = target + channel * view[v.STRIDE_C] + y * view[v.STRIDE_Y]
            _copy_row(out, source + channel * stride_c + y * stride_y, stride_x, view[v.WIDTH])
    return 0 if target else 1


def store(view_at: int, fields_at: int) -> int:
    """Fields: where to, and whether as three interleaved channels; otherwise as planes."""
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    source, stride_c, stride_y, stride_x = v.layout_of(view)
    height, width = view[v.HEIGHT], view[v.WIDTH]
    for y in range(height):
        start = source + y * stride_y
        if not fields[1]:
            for channel in range(view[v.CHANNELS]):
                target = fields[0] + (channel * height + y) * width
                _copy_row(target, start + channel * stride_c, stride_x, width)
        elif stride_x == 3 and stride_c == 1:
            copy(fields[0] + 3 * y * width, start, 3 * width)
        else:
            out, red = pointer(fields[0] + 3 * y * width, np.uint8), pointer(start, np.uint8)
            green = pointer(start + stride_c, np.uint8)
            blue = pointer(start + 2 * stride_c, np.uint8)
            for x in range(width):
                place = x * stride_x
                out[3 * x], out[3 * x + 1], out[3 * x + 2] = red[place], green[place], blue[place]
    return 0


@helper
def outside(kind: int, place: int, length: int) -> Any:
    """Where a padded place gets its value from; -1 for the fill."""
    if 0 <= place < length:
        return place
    if kind == at.PAD_CONSTANT:
        return -1
    if kind == at.PAD_EDGE:
        return 0 if place < 0 else length - 1
    if kind == at.PAD_REFLECT:
        return -place if place < 0 else 2 * length - 2 - place
    return -1 - place if place < 0 else 2 * length - 1 - place


def pad(view_at: int, fields_at: int) -> int:
    """Fields: left, top, right, bottom, the kind, and the fill with a byte for each channel."""
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    left, top, kind = fields[0], fields[1], fields[4]
    source, stride_c, stride_y, stride_x = v.layout_of(view)
    height, width = view[v.HEIGHT], view[v.WIDTH]
    target = v.renew(view, top + height + fields[3], left + width + fields[2], view[v.CHANNELS])
    for channel in range(view[v.CHANNELS] if target else 0):
        fill = (fields[5] >> 8 * channel) & 255
        for y in range(view[v.HEIGHT]):
            start = target + channel * view[v.STRIDE_C] + y * view[v.STRIDE_Y]
            out, row = pointer(start, np.uint8), outside(kind, y - top, height)
            if row < 0:
                for x in range(view[v.WIDTH]):
                    out[x] = fill
                continue
            _copy_row(start + left, source + channel * stride_c + row * stride_y, stride_x, width)
            for border in range(left + fields[2]):
                x = border if border < left else border + width
                place = outside(kind, x - left, width)
                out[x] = fill if place < 0 else out[left + place]
    return 0 if target else 1
