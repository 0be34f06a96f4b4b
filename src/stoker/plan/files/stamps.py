"""A file's stamp: its size, its number on the disk, and when it was last written and changed."""

import ctypes
import os
import pathlib
import stat
import struct
import time
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from stoker.kernels.layout import FILE_CALLS
from stoker.kernels.native import address_of, photo_kernels

PATHS = frozenset({str, bytes, type(pathlib.Path())})

_STAMP = struct.Struct("<4q")
# A second write within one tick of the file system's clock would leave the stamp as it is.
_TICK, _COARSE_TICK = 20_000_000, 2_000_000_000


class Stamp(NamedTuple):
    size: int  # -1 if it is not a regular file
    value: bytes | None  # None if a change could go unseen


def stamp_of(path: Any) -> Stamp:
    try:
        found = os.stat(path)
    except (OSError, ValueError, TypeError):
        return Stamp(-1, None)
    if not stat.S_ISREG(found.st_mode):
        return Stamp(-1, None)
    fields = (found.st_size, found.st_ino & (1 << 63) - 1, found.st_mtime_ns, found.st_ctime_ns)
    return _stamp(fields, time.time_ns())


def stamps_of(paths: Sequence[bytes]) -> list[Stamp]:
    joined = _joined(paths) if len(paths) > 1 else None
    if joined is None:
        return list(map(stamp_of, paths))
    fields = bytearray(_STAMP.size * len(paths))
    photo_kernels.stamps(_calls(), joined, len(paths), address_of(fields))
    now = time.time_ns()
    return [
        _stamp(each, now) if each[0] >= 0 else stamp_of(path)
        for path, each in zip(paths, _STAMP.iter_unpack(fields), strict=True)
    ]


def folder_stamp(path: str) -> bytes | None:
    """Covers the names and stamps of all files in it, at any depth."""
    digest = xxh3_128()
    for folder, inner, names in os.walk(path):
        inner.sort()
        paths = [os.fsencode(os.path.join(folder, name)) for name in sorted(names)]
        for name, (size, value) in zip(paths, stamps_of(paths), strict=True):
            if value is None and size > 0:
                return None
            digest.update(ascii((name, value)).encode())
        digest.update(ascii(inner).encode())
    return digest.digest()


def read_files(paths: Sequence[bytes], sizes: Sequence[int]) -> list[memoryview | None]:
    """The files' bytes; None for one that could not be read here, or has another size."""
    joined = _joined(paths)
    if joined is None:
        return [None] * len(paths)
    found, room = array("q", sizes), np.empty(sum(sizes) + len(sizes), np.uint8)
    photo_kernels.contents(_calls(), joined, len(paths), found.buffer_info()[0], address_of(room))
    contents: list[memoryview | None] = []
    start = 0
    for size, read in zip(sizes, found, strict=True):
        contents.append(room.data[start : start + size] if read == size else None)
        start += size + 1
    return contents


def _stamp(fields: Any, now: int) -> Stamp:
    size, _, written, changed = fields
    tick = _TICK if written % 1_000_000_000 or changed % 1_000_000_000 else _COARSE_TICK
    # Files that the system makes up, as in /proc, claim to be empty.
    settled = size and abs(now - changed) > tick and abs(now - written) > tick
    return Stamp(size, _STAMP.pack(*fields) if settled and abs(written) < 1 << 63 else None)


def _joined(paths: Sequence[bytes]) -> bytes | None:
    if "stamps" not in photo_kernels.addresses or not paths or not _calls():
        return None
    joined = b"\0".join(paths)
    return joined + b"\0" if joined.count(0) == len(paths) - 1 else None


@cache
def _calls() -> bytes:
    try:
        return function_table(ctypes.CDLL(None), FILE_CALLS).tobytes()
    except AttributeError:
        return b""


def function_table(library: ctypes.CDLL, names: Sequence[str]) -> "array[int]":
    return array("q", [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names])
