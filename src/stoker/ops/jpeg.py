"""Which JPEG files the `jpeg` kernel may decode in Pillow's place, and what it needs for that."""

import io
import struct
from typing import Any, NamedTuple

from stoker.adapters.pillow import end_load
from stoker.kernels.libjpeg import decoder_calls
from stoker.ops.image.program import ImageProgram, render

_SUFFIXES = (b".jpg", b".jpeg", b".jpe", b".jfif")
_FRAMES, _SCAN = (0xC0, 0xC1, 0xC2), 0xDA
# Tables, comments, JFIF's and Adobe's notes: Pillow finds no fault in them that libjpeg does not.
# Each marker is given with its least length.
_SIMPLE = {0xC4: 2, 0xDB: 67, 0xDD: 4, 0xFE: 2, 0xE0: 16, 0xEE: 14}
_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">BHHB")
_END = b"\xff\xd9"
_MOST_BYTES = 64 << 20
# Pillow decodes all of a smaller image before the kernel has checked it.
_LEAST_PIXELS = 128 * 128


class JpegFile(NamedTuple):
    """The bytes that a program decodes."""

    data: bytes
    height: int
    width: int

    def by_pillow(self, program: ImageProgram) -> ImageProgram:
        """The kernel stops at damage that libjpeg only warns of, and Pillow goes on."""
        from PIL import Image

        image = Image.frombytes("RGB", (self.width, self.height), self.data, "jpeg", "RGB", "")
        return program.without_decoding(image.tobytes(), self.height, self.width)


class JpegHeader(NamedTuple):
    height: int
    width: int
    channels: int
    info: dict[Any, Any] | None = None


def has_suffix(name: bytes) -> bool:
    return name.lower().endswith(_SUFFIXES)


def decoder() -> bytes:
    """The kernel's table of calls; empty if Pillow must decode."""
    from PIL import Image, JpegImagePlugin

    stock = Image.OPEN.get("JPEG", (None,))[0] is JpegImagePlugin.jpeg_factory
    # A plug-in that was registered earlier is asked first, and may take the file.
    earlier = Image.ID[: Image.ID.index("JPEG")] if stock else []
    first = all(Image.OPEN[name][0].__module__.startswith("PIL.") for name in earlier)
    return decoder_calls() if stock and first else b""


def header_of(data: memoryview, with_info: bool) -> JpegHeader | None:
    """None unless it is a grey or RGB JPEG that Pillow would open without a warning."""
    from PIL import Image

    header, simple = _walk(data)
    limit = Image.MAX_IMAGE_PIXELS
    if header is None or (limit is not None and header.height * header.width > limit):
        return None
    if simple and not with_info:
        return header
    try:
        image = Image.open(io.BytesIO(data), formats=["JPEG"])
    except Exception:
        return None
    if image.size != (header.width, header.height) or (with_info and image.format != "JPEG"):
        return None
    return header._replace(info=image.info if with_info else None)


def load_later(image: Any) -> ImageProgram | None:
    """Read an opened JPEG's file as its `load` would, and give the program that decodes it.

    None if Pillow must load it, as then nothing has been done to the image.
    """
    from PIL.JpegImagePlugin import JpegImageFile

    file, (width, height) = image.fp, image.size
    is_stock = type(image) is JpegImageFile and type(file) in (io.BufferedReader, io.BytesIO)
    is_whole = image.tile == [("jpeg", (0, 0, width, height), 0, ("RGB", ""))]
    if not (is_stock and is_whole) or file.closed or image.decoderconfig or "load" in vars(image):
        return None
    is_worth = width * height >= _LEAST_PIXELS and "progressive" not in image.info
    if not (is_worth and image.mode == "RGB" and decoder_calls()):
        return None
    position, size = file.tell(), file.seek(0, io.SEEK_END)
    file.seek(0)
    data = file.read() if size <= _MOST_BYTES else b""
    program = ImageProgram(height, width, 3, JpegFile(data, height, width)).decode(data)
    # Pillow would raise an error now. To decode one pixel, the kernel looks for any in the file.
    pixel = program.copy().crop(0, 1, 0).crop(1, 1, 0)
    if not _is_read_to_the_end(data, position, image.decodermaxblock) or any(render([pixel])):
        file.seek(position)
        return None
    end_load(image, {})
    return program


def _is_read_to_the_end(data: bytes, start: int, block: int) -> bool:
    """Pillow reads in blocks, and stops once it has the last row."""
    last = (len(data) - 1) // block * block
    return data.endswith(_END) and data.find(_END, start, last and last + 64) < 0


def _walk(data: memoryview) -> tuple[JpegHeader | None, bool]:
    """The header, and whether every segment before the pixels is a simple one."""
    place, header, simple = 2, None, True
    if bytes(data[:3]) != b"\xff\xd8\xff":
        return None, False
    try:
        while True:
            lead, marker, length = _SEGMENT.unpack_from(data, place)
            if lead != 0xFF or marker == _SCAN:
                return header if lead == 0xFF else None, simple
            if marker in _FRAMES:
                bits, height, width, channels = _FRAME.unpack_from(data, place + 4)
                if header or bits != 8 or channels not in (1, 3) or not height * width:
                    return None, False
                header = JpegHeader(height, width, channels)
            elif marker not in _SIMPLE and marker >> 4 != 0xE:
                return None, False
            elif length < _SIMPLE.get(marker, 1 << 16):
                simple = False
            place += 2 + length
    except struct.error:
        return None, False
