"""Finds a native library's variable, even if only its file's symbol table names it."""

import ctypes
import struct
from contextlib import suppress
from typing import BinaryIO

import numpy as np

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<6s34xQ12xH")  # the format, where the sections are listed, and how many
_SECTION = struct.Struct("<4xI16xQQI20x")  # its type, offset and size, and the section of its names
_SYMBOL = np.dtype([("name", "<u4"), ("kind", "<u4"), ("address", "<u8"), ("size", "<u8")])
_SYMBOL_TABLE = 2


def int_variable(library: ctypes.CDLL, name: str, functions: list[str]) -> ctypes.c_int | None:
    """`functions` are two or more that it exports. They show where the file has been loaded."""
    with suppress(ValueError):
        return ctypes.c_int.in_dll(library, name)
    with suppress(OSError, LookupError, AttributeError, ValueError, struct.error):
        with open(library._name, "rb") as file:
            variable, *in_file = _addresses(file, [name, *functions])
        loaded = (ctypes.cast(library[each], ctypes.c_void_p).value or 0 for each in functions)
        # If they disagree, the file has been replaced since, and this raises ValueError.
        (base,) = {now - then for now, then in zip(loaded, in_file, strict=True)}
        return ctypes.c_int.from_address(base + variable)
    return None


def _addresses(file: BinaryIO, names: list[str]) -> list[int]:
    def read(offset: int, size: int) -> bytes:
        file.seek(offset)
        return file.read(size)

    form, start, count = _HEADER.unpack(read(0, _HEADER.size))
    if form != _ELF_64_LITTLE_ENDIAN:
        raise ValueError("the file has another format")
    sections = list(_SECTION.iter_unpack(read(start, count * _SECTION.size)))
    ((_, offset, size, link),) = (each for each in sections if each[0] == _SYMBOL_TABLE)
    symbols, text = np.frombuffer(read(offset, size), _SYMBOL), read(*sections[link][1:3])
    starts = (text.index(f"\0{name}\0".encode()) + 1 for name in names)
    return [symbols["address"][symbols["name"] == at].item() for at in starts]
