"""Operations that copy a view's bytes into another layout."""

from typing import Any

import numpy as np

from stoker.kernels import layout as at
from stoker.kernels.loops.intrinsics import copy, fill_bytes, helper, pointer
from stoker.kernels.loops.photos import view as v
from stoker.kernels.loops.photos.strips import HALF, STRIP, transpose
from stoker.kernels.loops.vectors import I8, Value, procedure, zipped


def _splitter(stride: int, channels: int) -> Any:
    """Copies a strip of pixels, `stride` bytes apart, into one plane for each channel."""
    span = (STRIP - 1) * abs(stride) + channels
    size, lowest = min(span, 2 * STRIP), min((STRIP - 1) * stride, 0)

    @procedure
    def split(target: Value, apart: Value, source: Value) -> None:
        # Two overlapping loads cover the span without reading past its end.
        low, high = ((source + lowest + n).load(I8, size) for n in (0, span - size))
        for channel in range(channels):
            places = (x * stride + channel - lowest for x in range(STRIP))
            picks = (n if n < size else n + 2 * size - span for n in places)
            (target + channel * apart).save(low.pick(picks, high))

    return split


def _joiner(channels: int) -> Any:
    @procedure
    def join(target: Value, source: Value, apart: Value) -> None:
        target.save(zipped([(source + n * apart).load(I8, STRIP) for n in range(channels)]))

    return join


_rgb, _rgb_flipped, _rgbx, _rgbx_flipped = (_splitter(stride, 3) for stride in (3, -3, 4, -4))
_flipped, _pairs, _quads = _splitter(-1, 1), _splitter(2, 2), _splitter(4, 4)
_join_2, _join_3, _join_4 = map(_joiner, (2, 3, 4))


@helper
def _copy_row(target: int, source: int, stride: int, width: int) -> None:
    if stride == 1:
        copy(target, source, width)
    elif stride == -1 and width >= STRIP:
        for block in range(0, width, STRIP):
            x = min(block, width - STRIP)
            _flipped((target + x, 0, source - x))
    else:
        out, row = pointer(target, np.uint8), pointer(source, np.uint8)
        for x in range(width):
            out[x] = row[stride * x]


@helper
def _split_row(target: int, apart: int, source: int, stride: int, width: int, planes: int) -> None:
    for block in range(0, width, STRIP):
        x = min(block, width - STRIP)
        places = (target + x, apart, source + x * stride)
        if planes == 2:
            _pairs(places)
        elif planes == 4:
            _quads(places)
        elif stride == 3:
            _rgb(places)
        elif stride == 4:
            _rgbx(places)
        elif stride == -3:
            _rgb_flipped(places)
        else:
            _rgbx_flipped(places)


@helper
def _turn_plane(target: int, out_y: int, source: int, stride: int, height: int, width: int) -> None:
    for strip in range(0, height, STRIP):
        for block in range(0, width, HALF):
            y, x = min(strip, height - STRIP), min(block, width - HALF)
            out, corner = target + y * out_y + x, source + x * stride + y
            transpose((out, out_y, HALF * out_y, corner, stride, HALF))


def own(view_at: int, target: int, out_c: int, out_y: int) -> int:
    """Copy the pixels into planes. With no `target`, the view moves to new ones."""
    view = pointer(view_at, np.int64)
    source, stride_c, stride_y, stride_x = v.layout_of(view)
    height, width, channels = view[v.HEIGHT], view[v.WIDTH], view[v.CHANNELS]
    if not target:
        target = v.renew(view, height, width, channels)
        out_c, out_y = view[v.STRIDE_C], view[v.STRIDE_Y]
    if not target:
        return 1
    if stride_c < 0:
        source, stride_c = source + (channels - 1) * stride_c, -stride_c
        target, out_c = target + (channels - 1) * out_c, -out_c
    if abs(stride_y) == 1 and height >= STRIP and width >= HALF:
        if stride_y < 0:
            source, target, out_y = source - height + 1, target + (height - 1) * out_y, -out_y
        for channel in range(channels):
            plane, out = source + channel * stride_c, target + channel * out_c
            _turn_plane(out, out_y, plane, stride_x, height, width)
        return 0
    is_packed = 3 <= abs(stride_x) <= 4 if channels == 3 else 1 < channels == stride_x
    for y in range(height):
        out, row = target + y * out_y, source + y * stride_y
        if is_packed and stride_c == 1 and width >= STRIP:
            _split_row(out, out_c, row, stride_x, width, channels)
        else:
            for channel in range(channels):
                _copy_row(out + channel * out_c, row + channel * stride_c, stride_x, width)
    return 0


def store(view_at: int, fields_at: int) -> int:
    """Fields: where to, and whether with interleaved channels; otherwise as planes."""
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    height, width, channels = view[v.HEIGHT], view[v.WIDTH], view[v.CHANNELS]
    if not fields[1] or channels == 1:
        v.copy_planes(view_at, fields[0], height * width, width)
        return 0
    is_packed = view[v.STRIDE_X] == channels and view[v.STRIDE_C] == 1
    if not (is_packed or view[v.STRIDE_X] == 1) and v.make_planes(view_at):
        return 1
    source, stride_c, stride_y, _ = v.layout_of(view)
    for y in range(height):
        target, start = fields[0] + channels * y * width, source + y * stride_y
        if is_packed:
            copy(target, start, channels * width)
        elif width < STRIP:
            out, row = pointer(target, np.uint8), pointer(start, np.uint8)
            for channel in range(channels):
                for x in range(width):
                    out[channels * x + channel] = row[channel * stride_c + x]
        else:
            for block in range(0, width, STRIP):
                x = min(block, width - STRIP)
                places = (target + channels * x, start + x, stride_c)
                if channels == 3:
                    _join_3(places)
                elif channels == 2:
                    _join_2(places)
                else:
                    _join_4(places)
    return 0


def paste(view_at: int, fields_at: int) -> int:
    """Fields: the source, its strides (channel, y, x), and the box: top, left, height, width."""
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    if v.make_writable(view_at):
        return 1
    source, step, left, width = fields[0], fields[3], fields[5], fields[7]
    if view[v.STRIDE_X] < 0:
        source, step, left = source + (width - 1) * step, -step, view[v.WIDTH] - left - width
    for channel in range(view[v.CHANNELS]):
        for y in range(fields[6]):
            target = v.row_at(view, channel, fields[4] + y) + left
            start = source + channel * fields[1] + y * fields[2]
            if step:
                _copy_row(target, start, step, width)
            else:
                fill_bytes(target, pointer(start, np.uint8)[0], width)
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
    height, width = view[v.HEIGHT], view[v.WIDTH]
    if not v.surround(view_at, left, top, fields[2], fields[3]):
        return 1
    for channel in range(view[v.CHANNELS]):
        fill = (fields[5] >> 8 * channel) & 255
        for y in range(top, top + height):
            start = v.row_at(view, channel, y)
            if kind == at.PAD_CONSTANT:
                fill_bytes(start, fill, left)
                fill_bytes(start + left + width, fill, fields[2])
                continue
            out = pointer(start, np.uint8)
            for border in range(left + fields[2]):
                x = border if border < left else border + width
                out[x] = out[left + outside(kind, x - left, width)]
        for border in range(top + fields[3]):
            y = border if border < top else border + height
            start, row = v.row_at(view, channel, y), outside(kind, y - top, height)
            if row < 0:
                fill_bytes(start, fill, view[v.WIDTH])
            else:
                copy(start, v.row_at(view, channel, top + row), view[v.WIDTH])
    return 0
