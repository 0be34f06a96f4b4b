"""One image's program for the `render` kernel, written as its transforms draw their numbers.

It has the moves that a `Recipe` has, so one rule serves both.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from stoker.errors import Unsupported
from stoker.kernels import layout
from stoker.kernels.threads import KernelRunner
from stoker.kernels.wrappers import Call, image_step, render_images
from stoker.ops.image.draws import Draws, single
from stoker.ops.image.pillow import pass_order
from stoker.ops.image.recipe import PAD_KINDS, check_padding, ramp

MODES = {1: "L", 3: "RGB"}
CHANNELS = {"L": 1, "RGB": 3}
_MAX_SIDE = 1 << 20
_NO_DRAWS = Draws()

_fills: dict[tuple[str, int], int] = {}


class ImageProgram:
    is_tensor = False

    def __init__(self, height: int, width: int, channels: int, keeps: Any = None) -> None:
        self.height, self.width, self.channels = height, width, channels
        self.keeps = keeps  # the owner of the memory that it reads
        self.fields: list[int] = []
        self.draws = _NO_DRAWS
        self.info: dict[Any, Any] | None = None  # Pillow's, where a later step may read it
        self.converted = False  # the library's image would be a tensor by now
        self.erased: tuple[tuple[Any, ...], ...] = ()
        self._window = 0  # where the last operation's top, left, height and width are, if it has

    @property
    def table(self) -> Any:
        return ramp(self.channels)

    def copy(self) -> "ImageProgram":
        twin = ImageProgram(self.height, self.width, self.channels, self.keeps)
        twin.fields, twin.draws, twin.info = self.fields[:], self.draws, self.info
        twin.converted, twin.erased, twin._window = self.converted, self.erased, self._window
        return twin

    def add(self, kernel: str, *fields: int, window: bool = False) -> "ImageProgram":
        """With `window`, a crop that follows becomes a part of this operation."""
        if window:
            fields = (*fields, 0, 0, self.height, self.width)
        self.fields += image_step(kernel, *fields)
        self._window = len(self.fields) - 4 if window else 0
        return self

    def extend(self, step: Call) -> None:
        self.fields += step
        self._window = 0

    def read(self, address: int, step_channel: int, step_y: int, step_x: int) -> "ImageProgram":
        shape = (self.height, self.width, self.channels)
        return self.add("source", address, *shape, step_channel, step_y, step_x)

    def read_dense(self, address: int, planar: bool) -> "ImageProgram":
        if planar or self.channels == 1:
            return self.read(address, self.height * self.width, self.width, 1)
        return self.read(address, 1, 3 * self.width, 3)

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
        return self.add("flip", axis) if self.happens(chance) else self

    def happens(self, chance: Any, or_equal: bool = False) -> bool:
        if type(chance) not in (int, float) or not 0 <= chance <= 1:
            raise Unsupported("p is not a number from 0 to 1")
        drawn, chance = self.draws.fraction(), single(chance)
        return drawn < chance or (or_equal and drawn == chance)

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
        self.height, self.width = (
            self.height + sides[1] + sides[3],
            self.width + sides[0] + sides[2],
        )
        self._forget_info()
        return self.add("pad", *sides, PAD_KINDS[mode], _fills[key, self.channels])

    def resize(self, height: int, width: int, kind: int) -> "ImageProgram":
        old, order = (self.height, self.width), pass_order()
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
        self.info = self.info and {}

    def _convert_info(self, *modes: str) -> None:
        if self.info:
            image = self.table.crop((0, 0, 1, 1))
            image.info = self.info
            for mode in modes:
                image = image.convert(mode)
            self.info = image.info


def render(programs: Sequence[ImageProgram], runner: KernelRunner | None) -> bytearray:
    """Run the programs. The result has a byte for each, which is 1 if it failed."""
    return render_images([program.fields for program in programs], runner)
