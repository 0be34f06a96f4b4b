"""The image that a program is working on: int64 fields, and three buffers that grow as needed.

Crops and flips only change the fields. Other operations write to the buffer that is not in use.
"""

from typing import Any

import numpy as np

from stoker.kernels.loops.intrinsics import allocate, call, helper, pointer, release
from stoker.kernels.loops.photos.strips import STRIP

ADDRESS, HEIGHT, WIDTH, CHANNELS, STRIDE_C, STRIDE_Y, STRIDE_X, BUFFER, OWN, BUFFERS = range(10)
# `BUFFER` says which buffer holds the pixels: 0, 1, or `BORROWED` for memory that must not be
# written. `OWN` is the address of the `own` kernel, and `BUFFERS` three addresses and sizes.
BORROWED, SCRATCH = -1, 2
FIELDS = BUFFERS + 6
# Vectors may reach this many bytes past the last pixel of planes that the program owns.
_SLACK = 256


@helper
def reserve(view: Any, buffer: int, size: int) -> Any:
    """The buffer's address, aligned; 0 if there is no memory."""
    at = BUFFERS + 2 * buffer
    if view[at + 1] < size:
        release(view[at])
        size += size // 2
        view[at] = allocate(size + 64)
        view[at + 1] = size if view[at] else 0
    return (view[at] + 63) // 64 * 64


@helper
def renew(view: Any, height: int, width: int, planes: int) -> Any:
    """Point the view at new, empty planes, with room for whole strips in both directions."""
    view[BUFFER] = 1 if view[BUFFER] == 0 else 0
    view[STRIDE_Y] = (width + STRIP - 1) // STRIP * STRIP
    view[STRIDE_C] = view[STRIDE_Y] * max(height, STRIP)
    view[HEIGHT], view[WIDTH], view[STRIDE_X] = height, width, 1
    view[ADDRESS] = reserve(view, view[BUFFER], planes * view[STRIDE_C] + _SLACK)
    return view[ADDRESS]


@helper
def narrow(view: Any, top: int, left: int, height: int, width: int) -> None:
    view[ADDRESS] += top * view[STRIDE_Y] + left * view[STRIDE_X]
    view[HEIGHT], view[WIDTH] = height, width


@helper
def window_at(fields: Any, place: int) -> Any:
    return fields[place], fields[place + 1], fields[place + 2], fields[place + 3]


@helper
def layout_of(view: Any) -> Any:
    return view[ADDRESS], view[STRIDE_C], view[STRIDE_Y], view[STRIDE_X]


@helper
def make_planes(view_at: int) -> Any:
    """Copy the pixels into new planes. Returns 0 if it worked."""
    return call(pointer(view_at, np.int64)[OWN], (view_at, 0, 0, 0))


@helper
def copy_planes(view_at: int, target: int, stride_c: int, stride_y: int) -> None:
    """Copy the pixels into planes elsewhere, and leave the view as it is."""
    call(pointer(view_at, np.int64)[OWN], (view_at, target, stride_c, stride_y))


@helper
def surround(view_at: int, left: int, top: int, right: int, bottom: int) -> Any:
    """Copy the pixels into larger planes, whose borders are left empty. Returns 0 if it failed."""
    view = pointer(view_at, np.int64)
    height, width, before = view[HEIGHT], view[WIDTH], layout_of(view)
    target = renew(view, top + height + bottom, left + width + right, view[CHANNELS])
    if target:
        after = layout_of(view)
        _point(view, height, width, before)
        copy_planes(view_at, target + top * after[2] + left, after[1], after[2])
        _point(view, top + height + bottom, left + width + right, after)
    return target


@helper
def _point(view: Any, height: int, width: int, layout: Any) -> None:
    view[HEIGHT], view[WIDTH] = height, width
    view[ADDRESS], view[STRIDE_C], view[STRIDE_Y], view[STRIDE_X] = layout


@helper
def make_writable(view_at: int) -> Any:
    """See that the pixels are this program's own, in planes. Returns 0 if they are."""
    view = pointer(view_at, np.int64)
    shared = view[STRIDE_C] == 0 and view[CHANNELS] > 1
    if view[BUFFER] == BORROWED or abs(view[STRIDE_X]) != 1 or shared:
        return make_planes(view_at)
    return 0


@helper
def make_readable(view_at: int) -> Any:
    """See that rows run forwards, and may be read past their ends. Returns 0 if so."""
    view = pointer(view_at, np.int64)
    return make_planes(view_at) if view[BUFFER] == BORROWED or view[STRIDE_X] != 1 else 0


@helper
def row_at(view: Any, channel: int, y: int) -> Any:
    """The lowest address of a writable view's row, which runs backwards if it is flipped."""
    start = view[ADDRESS] + channel * view[STRIDE_C] + y * view[STRIDE_Y]
    return start + min((view[WIDTH] - 1) * view[STRIDE_X], 0)
