"""One image's program for the `render` kernel, written as its transforms draw their numbers.

It has the moves that a `Recipe` has, so one rule serves both.
"""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from stoker.errors import Unsupported
from stoker.kernels import layout
from stoker.kernels.native import photo_kernels
from stoker.kernels.threads import KernelRunner
from stoker.kernels.wrappers import render_images
from stoker.ops.image.draws import Draws
from stoker.ops.image.recipe import PAD_KINDS, check_padding, ramp

MODES = {1: "L", 3: "RGB"}
CHANNELS = {"L": 1, "RGB": 3}
_MAX_SIDE = 1 << 20
_NO_DRAWS = Draws()
# Pillow resizes one axis at a time. Each of its versions has one of these rules for whether y comes
# first, given the old and the new height and width.
_PassOrder = Callable[[int, int, int, int], bool]
_ORDERS: tuple[_PassOrder, ...] = (
    lambda h, w, new_h, new_w: h > new_h and h - new_h > 2 * (w - new_w),
    lambda h, w, new_h, new_w: h > new_h and h > 100 * w,
    lambda h, w, new_h, new_w: False,
)
# Shapes on both sides of each rule's edges.
_PROBES = (
    *((40, 30, new_h, new_w) for new_h, new_w in ((29, 25), (30, 25), (39, 33), (44, 37), (9, 9))),
    *((h, 4, new_h, 3) for h, new_h in ((401, 300), (400, 300), (401, 440))),
)

_fills: dict[tuple[str, int], int] = {}


class ImageProgram:
    """Each method adds a step, and the attributes describe the image after the last."""

    is_tensor = False

    def __init__(
        self, height: int, width: int, channels: int, keeps: object = None, done: int = 0
    ) -> None:
        self.height, self.width, self.channels = height, width, channels
        self.keeps = keeps  # the owner of the memory that it reads
        self.done = done  # how many of a pipeline's steps the image has been through
        self.fields: list[int] = []
        self.draws = _NO_DRAWS
        self.info: dict[Any, Any] | None = None  # Pillow's, where a later step may read it
        self.converted = False  # the library's image would be a tensor by now
        self.erased: tuple[tuple[Any, ...], ...] = ()  # each a value, top, left, height and width
        self._window = 0  # where the last step's top, left, height and width are, if it has them

    @property
    def table(self) -> Any:
        return ramp(self.channels)

    @property
    def nbytes(self) -> int:
        return self.height * self.width * self.channels

    def copy(self) -> "ImageProgram":
        twin = ImageProgram(self.height, self.width, self.channels, self.keeps, self.done)
        twin.fields, twin.draws, twin.info = self.fields[:], self.draws, self.info
        twin.converted, twin.erased, twin._window = self.converted, self.erased, self._window
        return twin

    def add(self, kernel: str, *fields: int, window: bool = False) -> "ImageProgram":
        """With `window`, a crop that follows becomes a part of this step."""
        if window:
            fields = (*fields, 0, 0, self.height, self.width)
        self.fields += (photo_kernels.addresses.get(kernel, 0), len(fields) + 2, *fields)
        self._window = len(self.fields) - 4 if window else 0
        return self

    def read(self, address: int, strides: Sequence[int]) -> "ImageProgram":
        """The strides are in bytes: channel, y, x."""
        return self.add("source", address, self.height, self.width, self.channels, *strides)

    def dense_strides(self, planar: bool) -> tuple[int, int, int]:
        if planar or self.channels == 1:
            return self.height * self.width, self.width, 1
        return 1, 3 * self.width, 3

    def store(self, address: int, planar: bool) -> "ImageProgram":
        return self.add("store", address, not planar and self.channels == 3)

    def crop(self, axis: int, size: int, start: int | None) -> "ImageProgram":
        room = (self.width if axis else self.height) - size
        if size < 1 or room < 0:
            raise Unsupported("the crop does not fit the image")
        if not self._window:
            self.add("crop", window=True)
        self.fields[self._window + axis] += self.draws.below(room + 1) if start is None else start
        self.fields[self._window + 2 + axis] = size
        self.height, self.width = (self.height, size) if axis else (size, self.width)
        return self

    def flip(self, axis: int, chance: Any) -> "ImageProgram":
        return self.add("flip", axis) if self.draws.happens(chance) else self

    def pad(
        self, sides: list[int], mode: str, pad_right: Callable[[Any], Any], key: str
    ) -> "ImageProgram":
        if self.converted:
            raise Unsupported("padding after the conversion to a tensor needs one image size")
        check_padding(self.height, self.width, sides, mode)
        if (key, self.channels) not in _fills:
            try:
                fill = pad_right(self.table).tobytes()[-self.channels :]
            except Exception as error:
                raise Unsupported(f"it fails on this image: {error}") from None
            _fills[key, self.channels] = int.from_bytes(fill, "little")
        self.height += sides[1] + sides[3]
        self.width += sides[0] + sides[2]
        self._forget_info()
        return self.add("pad", *sides, PAD_KINDS[mode], _fills[key, self.channels])

    def resize(self, height: int, width: int, kind: int) -> "ImageProgram":
        old, order = (self.height, self.width), _pass_order()
        if (height, width) == old:
            return self
        if not (0 < height < _MAX_SIDE and 0 < width < _MAX_SIDE and max(old) < _MAX_SIDE):
            raise Unsupported("a side would be empty, or too long")
        if order is None:
            raise Unsupported("this Pillow resizes in a way that Stoker does not know")
        self.height, self.width = height, width
        kernel = "nearest" if kind == layout.NEAREST else "resize"
        return self.add(kernel, height, width, kind, order(*old, height, width), window=True)

    def grey(self, channels: int) -> "ImageProgram":
        self._convert_info("L")
        if channels == 3:
            self._forget_info()
        self.channels = channels
        return self.add("grey", channels)

    def blend(self, kind: int, factor: float) -> "ImageProgram":
        if kind == layout.SATURATION:
            self._convert_info("L", MODES[self.channels])
        else:
            self._forget_info()
        return self.add("blend", kind, int.from_bytes(struct.pack("<f", factor), "little"))

    def turn_hue(self, shift: int) -> "ImageProgram":
        if self.channels == 1:
            return self
        self._forget_info()
        return self.add("hue", shift)

    def _forget_info(self) -> None:
        """Pillow makes a new image for this step, which has an empty `info`."""
        self.info = self.info and {}

    def _convert_info(self, *modes: str) -> None:
        if self.info:
            image = self.table.crop((0, 0, 1, 1))
            image.info = self.info
            for mode in modes:
                image = image.convert(mode)
            self.info = image.info


def render(programs: Sequence[ImageProgram], threads: int = 1) -> bytearray:
    """Run the programs. The result has a byte for each, which is 1 if it failed."""
    # Any image is worth a thread.
    runner = KernelRunner(1 << 20, threads) if threads > 1 else None
    return render_images([program.fields for program in programs], runner)


@cache
def _pass_order() -> _PassOrder | None:
    """This Pillow's rule, or None. It rounds after each pass, so the order shows in the result."""
    from PIL import Image

    noise, seen = np.random.default_rng(0), []
    for height, width, new_height, new_width in _PROBES:
        image = Image.fromarray(noise.integers(0, 256, (height, width), np.uint8))
        size, kind = (new_width, new_height), Image.Resampling.BILINEAR
        steps = [image.resize((new_width, height), kind), image.resize((width, new_height), kind)]
        matches = [each.resize(size, kind) == image.resize(size, kind) for each in steps]
        seen.append(matches[1] if matches[0] != matches[1] else None)
    return next((o for o in _ORDERS if [o(*probe) for probe in _PROBES] == seen), None)
