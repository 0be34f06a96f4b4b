"""The image that a program is working on: int64 fields, and three buffers that grow as needed.

Crops and flips only change the fields. Other operations write to the buffer that is not in use.
"""

from typing import Any

import numpy as np

from stoker.kernels.loops.intrinsics import allocate, call, helper, pointer, release
from stoker.kernels.loops.strips import STRIP

ADDRESS, HEIGHT, WIDTH, CHANNELS, STRIDE_C, STRIDE_Y, STRIDE_X, BUFFER, OWN, BUFFERS = range(10)
# `BUFFER` says which buffer holds the pixels: 0, 1, or `BORROWED` for memory that must not be
# written. `OWN` is the address of the `own` kernel, and `BUFFERS` three addresses and sizes.
BORROWED, SCRATCH = -1, 2
FIELDS = BUFFERS + 6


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
    view[ADDRESS] = reserve(view, view[BUFFER], planes * view[STRIDE_C] + STRIP)
    return view[ADDRESS]


@helper
def narrow(view: Any, top: int, left: int, height: int, width: int) -> None:
    view[ADDRESS] += top * view[STRIDE_Y] + left * view[STRIDE_X]
    view[HEIGHT], view[WIDTH] = height, width


@helper
def layout_of(view: Any) -> Any:
    return view[ADDRESS], view[STRIDE_C], view[STRIDE_Y], view[STRIDE_X]


@helper
def make_writable(view_at: int) -> Any:
    """See that the pixels are this program's own, in planes. Returns 0 if they are."""
    view = pointer(view_at, np.int64)
    if view[BUFFER] == BORROWED or abs(view[STRIDE_X]) != 1 or view[STRIDE_C] == 0:
        return call(view[OWN], (view_at, 0))
    return 0


@helper
def row_of(view: Any, channel: int, y: int) -> Any:
    """A row of a writable view, from its lowest address: backwards if it is flipped."""
    start = view[ADDRESS] + channel * view[STRIDE_C] + y * view[STRIDE_Y]
    return pointer(start + min((view[WIDTH] - 1) * view[STRIDE_X], 0), np.uint8)
