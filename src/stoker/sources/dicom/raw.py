"""Reads an uncompressed grey slice from its place in the file, without parsing the header again."""

import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

_IMPLICIT, _EXPLICIT = "1.2.840.10008.1.2", "1.2.840.10008.1.2.1"
_PIXEL_DATA = b"\xe0\x7f\x10\x00"
_NEED_PYDICOM = (
    "ModalityLUTSequence",
    "PerFrameFunctionalGroupsSequence",
    "SharedFunctionalGroupsSequence",
)


class RawLayout(NamedTuple):
    """Where a slice's pixels lie. All fields are numbers, so that a series keeps one array."""

    offset: int = 0  # 0 where pydicom has to decode it
    rows: int = 0
    columns: int = 0
    width: int = 0  # of a pixel, in bytes
    signed: int = 0
    spare_bits: int = 0
    slope: float = 1.0
    intercept: float = 0.0


def locate(file: BinaryIO, data: Any, rescale: tuple[float, float]) -> RawLayout:
    """`file` stands just before its pixels, and `data` is the header of a single frame."""
    syntax, at, head = data.file_meta.get("TransferSyntaxUID"), file.tell(), file.read(12)
    allocated, stored = data.get("BitsAllocated"), data.get("BitsStored")
    kind = (data.get("PhotometricInterpretation"), data.get("SamplesPerPixel"))
    if syntax not in (_IMPLICIT, _EXPLICIT) or kind != ("MONOCHROME2", 1):
        return RawLayout()
    if allocated not in (8, 16) or stored not in range(1, allocated + 1):
        return RawLayout()
    signed, size = data.get("PixelRepresentation"), data.Rows * data.Columns * allocated // 8
    if signed not in (0, 1) or any(name in data for name in _NEED_PYDICOM):
        return RawLayout()
    kinds = (b"",) if syntax == _IMPLICIT else (b"OW\0\0", b"OB\0\0")
    for each in (_PIXEL_DATA + kind + struct.pack("<I", size + size % 2) for kind in kinds):
        if head.startswith(each):
            form = (data.Rows, data.Columns, allocated // 8, signed, allocated - stored)
            return RawLayout(at + len(each), *form, *rescale)
    return RawLayout()


def read(path: str, numbers: NDArray[np.float64]) -> NDArray[Any] | None:
    """The stored values, as pydicom would give them; None if only pydicom can read them."""
    offset, rows, columns, width, signed, spare_bits = map(int, numbers[:6])
    if not offset:
        return None
    stored = np.empty((rows, columns), f"<{'i' if signed else 'u'}{width}")
    with open(path, "rb", buffering=0) as file:
        file.seek(offset)
        if file.readinto(stored.data) != stored.nbytes:
            return None
    if spare_bits:
        # The bits above those that are stored may hold anything.
        stored <<= spare_bits
        stored >>= spare_bits
    return stored
