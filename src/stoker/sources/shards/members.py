"""Lists the files in a tar or a zip, and unpacks one."""

import io
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

MOST_MEMBER_BYTES = 1 << 31
# For a tar's long name or extended header, which is read whole.
_MOST_HEADER_BYTES = 1 << 20
# How a member lies in its archive.
IN_TAR, STORED, DEFLATED = range(3)
_ZIP_METHODS = {zipfile.ZIP_STORED: STORED, zipfile.ZIP_DEFLATED: DEFLATED}
# A zip member's own header ends with the lengths of its name and of its extra field.
_ZIP_HEADER = struct.Struct("<26xHH")
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}
_CUT = "it is cut short or damaged. Download or write it again"


class BadArchive(ValueError):
    """Its message goes on from the archive's name."""


class Member(NamedTuple):
    name: str
    offset: int
    length: int  # of the bytes to read
    size: int  # once unpacked
    checksum: int = 0
    packing: int = IN_TAR
    is_link: bool = False


class RangeReader(io.RawIOBase):
    """A file whose bytes come from `read(start, stop)`."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        data = self._read(start, start + len(buffer)) if start < self._size else b""
        buffer[: len(data)], self._position = data, start + len(data)
        return len(data)


class _Headers(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        if not 0 <= (size or 0) <= _MOST_HEADER_BYTES:
            raise BadArchive(f"a header claims {size:,} bytes, so {_CUT}")
        return super().read(size)


def members_of(raw: RangeReader, size: int, buffer_size: int) -> tuple[Iterator[Member], bool]:
    """Also whether it is a zip."""
    start = raw.read(8) or b""
    raw.seek(0)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _in_zip(io.BufferedReader(raw, 1 << 17), size), True
    return _in_tar(_Headers(raw, buffer_size), start), False


def _in_tar(file: _Headers, start: bytes) -> Iterator[Member]:
    try:
        archive: Any = tarfile.TarFile(fileobj=file, encoding="utf-8")
    except tarfile.TarError:
        for magic, name in _COMPRESSIONS.items():
            if start.startswith(magic):
                raise BadArchive(
                    f"it is compressed with {name}, so a sample cannot be read without all those "
                    "before it. Decompress it to a plain tar"
                ) from None
        raise BadArchive(f"it is neither a tar nor a zip file, or {_CUT}") from None
    try:
        while info := archive.next():
            # It would keep every header.
            archive.members.clear()
            _check_size(info.name, info.size)
            if info.issparse():
                raise BadArchive(f"{info.name!r:.200} is a sparse file. Pack it without --sparse")
            if info.isreg() or info.islnk() or info.issym():
                place = (info.offset_data, info.size, info.size)
                yield Member(info.name, *place, is_link=not info.isreg())
    except tarfile.TarError:
        raise BadArchive(_CUT) from None
    # tarfile takes a missing or damaged header for the end.
    file.seek(archive.offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise BadArchive(_CUT)
    while rest := file.read(_MOST_HEADER_BYTES):
        if rest.strip(b"\0"):
            raise BadArchive("there is data after its end, as if two were joined. Pass each alone")


def _in_zip(file: io.BufferedReader, size: int) -> Iterator[Member]:
    try:
        infos = zipfile.ZipFile(file).infolist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        raise BadArchive(_CUT) from None
    starts = sorted(info.header_offset for info in infos)
    ends = dict(zip(starts, [*starts[1:], size], strict=False))
    for info in infos:
        name, start = _zip_name(info), info.header_offset
        if name.endswith("/"):
            continue
        _check_size(name, max(info.file_size, info.compress_size))
        if info.flag_bits & 1 or info.compress_type not in _ZIP_METHODS:
            raise BadArchive(
                f"{name!r:.200} is encrypted, or compressed but not by deflate. Pack it again"
            )
        if not 0 <= start <= ends[start] - info.compress_size:
            raise BadArchive(_CUT)
        # Only the member's own header tells where its data begins.
        length = min(ends[start] - start, info.compress_size + _ZIP_HEADER.size + (1 << 17))
        packing, is_link = _ZIP_METHODS[info.compress_type], stat.S_ISLNK(info.external_attr >> 16)
        yield Member(name, start, length, info.file_size, info.CRC, packing, is_link)


def _zip_name(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not info.flag_bits & 0x800:
        # The zip programs of macOS and Linux write UTF-8 without saying so.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _check_size(name: str, size: int) -> None:
    if not 0 <= size <= MOST_MEMBER_BYTES:
        raise BadArchive(
            f"{name!r:.200} claims {size:,} bytes, and the limit is {MOST_MEMBER_BYTES >> 30} GiB. "
            "Split that member, or write the archive again if it is damaged"
        )


def unpacked(data: memoryview, size: int, checksum: int, packing: int) -> bytes | None:
    """None if it is damaged."""
    if packing == IN_TAR:
        return data.tobytes() if len(data) == size else None
    try:
        data = data[_ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(data)) :]
        # To zlib, a limit of 0 is none.
        is_stored = packing == STORED or not size
        content = (
            data[:size].tobytes() if is_stored else zlib.decompressobj(-15).decompress(data, size)
        )
    except (struct.error, zlib.error):
        return None
    return content if len(content) == size and zlib.crc32(content) == checksum else None
