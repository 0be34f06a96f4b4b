"""Decodes a JPEG with the libjpeg that Pillow has loaded, and with Pillow's settings.

Any error or warning ends it, and the caller asks Pillow. The offsets are those of 64-bit systems;
the library checks the struct's size.
"""

from typing import Any

import numpy as np

from stoker.kernels.layout import JPEG_CALLS
from stoker.kernels.loops.intrinsics import call, helper, pointer, set_jump
from stoker.kernels.loops.photos import view as v

# Places in the table of calls: libjpeg's functions, the C library's, and what follows them.
_STD_ERROR, _CREATE, _MEMORY_SOURCE, _READ_HEADER, _START, _READ_ROWS = range(6)
_FINISH, _DESTROY, _CROP, _SKIP_ROWS, _LONG_JUMP, _FIND_BYTE, _ADVISE = range(6, len(JPEG_CALLS))
_ESCAPE, _VERSION, _STRUCT_BYTES = range(len(JPEG_CALLS), len(JPEG_CALLS) + 3)

# Places in the scratch buffer, which starts with the decoder's struct.
_ERRORS, _JUMP, _TABLE, _EDGES, _ROWS, _SCRATCH_BYTES = 1024, 1536, 2560, 2568, 2576, 4096
# The struct's 32-bit fields, and its source's place among the 64-bit ones.
_WIDTH, _HEIGHT, _OUT_COLOURS, _OUT_ROW, _SOURCE = 12, 13, 16, 42, 5
_RGB, _ROWS_A_CALL = 2, 16
# Chroma upsampling reads neighbours, so a crop is decoded with a margin of this many pixels.
_MARGIN = 8
_PAGE, _POPULATE = 4096, 23


def escape(decoder: int) -> Any:
    """libjpeg's handler for errors and warnings. It jumps back into `jpeg`."""
    table = pointer(pointer(decoder + _TABLE, np.int64)[0], np.int64)
    return call(table[_LONG_JUMP], (decoder + _JUMP, 1))


@helper
def _is_one_clean_scan(decoder: int, table: Any) -> Any:
    """Whether nothing in the rest of the file could make a whole decode fail."""
    source = pointer(pointer(decoder, np.int64)[_SOURCE], np.int64)
    place, last = source[0], source[0] + source[1] - 1
    while place < last:
        place = call(table[_FIND_BYTE], (place, 0xFF, last - place))
        if not place:
            break
        marker = pointer(place, np.uint8)[1]
        if marker != 0 and not 0xD0 <= marker <= 0xD7:
            return marker == 0xD9
        place += 2
    return False


@helper
def _decode(view: Any, fields: Any, decoder: int, table: Any) -> Any:
    height, width, target = fields[3], fields[4], fields[5]
    top, left, rows, columns = fields[6], fields[7], fields[8], fields[9]
    state, edges = pointer(decoder, np.uint32), pointer(decoder + _EDGES, np.uint32)
    call(table[_CREATE], (decoder, table[_VERSION], table[_STRUCT_BYTES]))
    call(table[_MEMORY_SOURCE], (decoder, fields[1], fields[2]))
    call(table[_READ_HEADER], (decoder, 1))
    if state[_WIDTH] != width or state[_HEIGHT] != height:
        return 1
    state[_OUT_COLOURS] = _RGB
    in_part = not target and rows * columns < height * width and _is_one_clean_scan(decoder, table)
    call(table[_START], (decoder,))
    edges[0], edges[1], first, stop = 0, width, 0, height
    if in_part:
        first, stop = max(top - _MARGIN, 0), top + rows
        edges[0] = max(left - _MARGIN, 0)
        edges[1] = min(left + columns + _MARGIN, width) - edges[0]
        call(table[_CROP], (decoder, decoder + _EDGES, decoder + _EDGES + 4))
        if first:
            call(table[_SKIP_ROWS], (decoder, first))
    stride = 3 * np.int64(edges[1])
    view[v.BUFFER] = v.BORROWED if target else 0
    if target:
        # New pages of the cache cost far less in one call than fault by fault.
        call(table[_ADVISE], (target // _PAGE * _PAGE, stride * height + target % _PAGE, _POPULATE))
    else:
        target = v.reserve(view, 0, stride * (stop - first))
    if not target or state[_OUT_ROW] != first:
        return 1
    row_list = pointer(decoder + _ROWS, np.int64)
    while state[_OUT_ROW] < stop:
        row = np.int64(state[_OUT_ROW])
        count = min(stop - row, _ROWS_A_CALL)
        for number in range(count):
            row_list[number] = target + (row - first + number) * stride
        if not np.int32(call(table[_READ_ROWS], (decoder, decoder + _ROWS, count))):
            return 1
    if not in_part:
        call(table[_FINISH], (decoder,))
    view[v.ADDRESS], view[v.CHANNELS] = target, 3
    view[v.STRIDE_C], view[v.STRIDE_Y], view[v.STRIDE_X] = 1, stride, 3
    v.narrow(view, top - first, left - np.int64(edges[0]), rows, columns)
    return 0


def jpeg(view_at: int, fields_at: int) -> Any:
    """Fields: the table of calls, the file's bytes and their number, the height and width, where
    to keep the whole image (or 0), and the part that is wanted: top, left, height, width."""
    view, fields = pointer(view_at, np.int64), pointer(fields_at, np.int64)
    decoder, table = v.reserve(view, v.SCRATCH, _SCRATCH_BYTES), pointer(fields[0], np.int64)
    if not decoder:
        return 1
    words, errors = pointer(decoder, np.int64), pointer(decoder + _ERRORS, np.int64)
    words[0], words[1] = call(table[_STD_ERROR], (decoder + _ERRORS,)), 0
    # These two are called for an error, and to print a warning.
    errors[0] = errors[2] = table[_ESCAPE]
    words[_TABLE // 8] = fields[0]
    status = 1 if set_jump(decoder + _JUMP) else _decode(view, fields, decoder, table)
    call(table[_DESTROY], (decoder,))
    return status
