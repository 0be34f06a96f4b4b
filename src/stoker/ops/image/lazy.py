"""PIL images that are computed on first use, as an opened file is decoded on first use.

Each is a real `PIL.Image.Image`, so any code may be given one. Until its pixels are asked for, it
holds the program that makes them, and the next operation only adds a step to that.
"""

from itertools import compress
from typing import Any

import numpy as np

from stoker.adapters import pillow
from stoker.errors import Unsupported
from stoker.kernels.wrappers import address_of
from stoker.ops import jpeg
from stoker.ops.image.program import ImageProgram, render

# The bytes in a pixel. Kernels compute with those of `L` and `RGB`, and only move the others.
PIXEL_BYTES = {"L": 1, "RGB": 3, "P": 1, "I;16": 2, "I": 4, "F": 4}
# Other formats may change an image's size or mode as they load it.
STEADY_FORMATS = ("JPEG", "PNG")


class PendingPixels:
    """Their values never change, though the program may be replaced by its result."""

    __slots__ = ("_data", "is_used", "mode", "program", "swatch")

    def __init__(self, mode: str, program: ImageProgram, swatch: Any = None) -> None:
        """`swatch` is a small image with the palette, if the mode has one."""
        self.mode, self.program, self.swatch = mode, program, swatch
        self.is_used = False  # another program begins with this one
        self._data: Any = None

    @staticmethod
    def of_bytes(mode: str, size: tuple[int, int], data: Any, owner: Any = None) -> "PendingPixels":
        """`data` is laid out as `tobytes` gives it, and must never change."""
        pixels = PendingPixels(mode, ImageProgram(size[1], size[0], PIXEL_BYTES[mode]))
        pixels._hold(data, owner)
        return pixels

    @property
    def size(self) -> tuple[int, int]:
        return self.program.width, self.program.height

    def _hold(self, data: Any, owner: Any = None) -> None:
        old, address = self.program, address_of(data)
        program = ImageProgram(old.height, old.width, old.channels, (data, owner))
        self.program, self._data = program.read(address, program.dense_strides(planar=False)), data

    def data(self) -> Any:
        """Their bytes, which the caller must not write to."""
        if self._data is None:
            out = np.empty(self.program.nbytes, np.uint8)
            run([self.program.copy().store(address_of(out), planar=False)])
            self._hold(out)
        return self._data

    def decoded_by_pillow(self) -> "PendingPixels":
        """The same, without the JPEG kernel. A spot check compares the two."""
        source = self.program.keeps
        if type(source) is not jpeg.JpegFile:
            return self
        return PendingPixels(self.mode, source.by_pillow(self.program))

    def branch(self) -> ImageProgram:
        """A program to add steps to. Work that a second one would repeat is done now."""
        if self.is_used and self.program.is_costly:
            self.data()
        return self.program.copy()

    def then(self, program: ImageProgram, mode: str | None = None) -> "PendingPixels":
        """The pixels that a `branch` gives, with its new steps."""
        self.is_used = True
        return PendingPixels(mode or self.mode, program, self.swatch)


def run(programs: list[ImageProgram], threads: int = 1) -> None:
    """Steps are checked as they are added, so only decoding fails for another cause than memory."""
    for program in compress(programs, render(programs, threads)):
        source = program.keeps
        if type(source) is not jpeg.JpegFile or any(render([source.by_pillow(program)])):
            raise MemoryError("there is not enough memory to transform an image")


def is_pending(value: Any) -> bool:
    return pillow.pixels_behind(value) is not None


def pixels_of(image: Any, may_copy: bool = True) -> PendingPixels:
    """Those that it has yet to compute, or else a copy of its own."""
    has_new_palette = image.palette is not None and image.palette.dirty
    if not has_new_palette and (pixels := pillow.pixels_behind(image)):
        return pixels  # type: ignore[no-any-return]
    is_opened = bool(getattr(image, "tile", None))
    if is_opened and (load := getattr(image.load, "lazily", None)) and (pixels := load()):
        return pixels  # type: ignore[no-any-return]
    # Only an image that this sample has made has its own methods, and is computed when it ends.
    if is_opened and "crop" in vars(image) and (program := jpeg.load_later(image)):
        pillow.defer(image, pixels := PendingPixels("RGB", program))
        return pixels
    is_known = image.mode in PIXEL_BYTES and (not is_opened or image.format in STEADY_FORMATS)
    if not (may_copy and is_known and all(image.size)):
        raise Unsupported("Pillow is as quick, or the kernels do not know its mode")
    cls = type(image)
    pixels = PendingPixels.of_bytes(image.mode, image.size, cls.tobytes(image))
    pixels.swatch = cls.crop(image, (0, 0, 1, 1)) if image.mode == "P" else None
    return pixels
