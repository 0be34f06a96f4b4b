"""Looks at and reads a batch's files in one call, so that a thread takes the GIL back only once.

Paths lie one after another, each ending with a zero byte.
"""

from typing import Any

import numpy as np

from stoker.kernels.layout import FILE_CALLS
from stoker.kernels.loops.intrinsics import allocate, call, helper, pointer, release

_STATX, _OPEN, _READ, _CLOSE = range(len(FILE_CALLS))
_AT_FDCWD, _CLOSE_ON_EXEC = -100, 0o2000000
_STATX_MASK = 0x3C1  # the type, times, inode and size


@helper
def _next_path(path: int) -> Any:
    while pointer(path, np.uint8)[0]:
        path += 1
    return path + 1


def stamps(table_at: int, path: int, count: int, out_at: int) -> int:
    """Write each file's size, inode, and times of writing and of change. The size may be -1."""
    table, out, answer = pointer(table_at, np.int64), pointer(out_at, np.int64), allocate(256)
    wide, narrow = pointer(answer, np.int64), pointer(answer, np.uint32)
    for item in range(0, 4 * count, 4):
        out[item] = -1
        arguments = (_AT_FDCWD, path, 0, _STATX_MASK, answer)
        if answer and not np.int32(call(table[_STATX], arguments)):
            complete = narrow[0] & _STATX_MASK == _STATX_MASK
            if complete and narrow[7] & 0o170000 == 0o100000:
                out[item], out[item + 1] = wide[5], wide[4] & 0x7FFFFFFFFFFFFFFF
                out[item + 2] = wide[14] * 1_000_000_000 + narrow[30]
                out[item + 3] = wide[12] * 1_000_000_000 + narrow[26]
        path = _next_path(path)
    release(answer)
    return 0


def contents(table_at: int, path: int, count: int, sizes_at: int, out: int) -> int:
    """Read each file into its size plus one byte, to see if it grew. A wrong size becomes -1."""
    table, sizes = pointer(table_at, np.int64), pointer(sizes_at, np.int64)
    for item in range(count):
        size, done, more = sizes[item], 0, 1
        descriptor = np.int32(call(table[_OPEN], (path, _CLOSE_ON_EXEC)))
        if descriptor >= 0:
            while done < size and more > 0:
                more = call(table[_READ], (descriptor, out + done, size + 1 - done))
                done += max(more, 0)
            call(table[_CLOSE], (descriptor,))
        if done != size:
            sizes[item] = -1
        path, out = _next_path(path), out + size + 1
    return 0
