"""One image's program for the `render` kernel, written as its transforms draw their numbers.

It has the moves that a `Recipe` has, so one rule serves both.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stoker.errors import Unsupported
from stoker.kernels import layout
from stoker.kernels.libjpeg import decoder_calls
from stoker.kernels.native import photo_kernels
from stoker.kernels.threads import KernelRunner
from stoker.kernels.wrappers import address_of, render_images
from stoker.ops.image import arguments
from stoker.ops.image.draws import Draws
from stoker.ops.image.probes import Variants, pass_order
from stoker.ops.image.recipe import PAD_KINDS, check_padding, ramp

MODES = {1: "L", 3: "RGB"}
CHANNELS = {"L": 1, "RGB": 3}
_MAX_SIDE = 1 << 20
# The blur's planes have a margin of 32 pixels.
_MAX_RADIUS = 30
_NO_DRAWS = Draws()

# The kernels that only move the view.
_MOVES = frozenset(("source", "crop", "flip", "turn", "reverse"))
# In `ImageProgram._moved`, after a bit for each mirrored axis.
_TURNED = 4

_fills: dict[tuple[str, int], int] = {}


class ImageProgram:
    """Each method adds a step, and the attributes describe the image after the last."""

    is_tensor = False
    variants: Mapping[tuple[str, int], int]  # how each kernel must round, to match its library
    is_costly = False  # whether any step does more than move the view
    _kept: tuple[object, ...] = ()
    _moved = 0  # how the image has been mirrored and turned since `_window`

    def __init__(
        self, height: int, width: int, channels: int, keeps: object = None, done: int = 0
    ) -> None:
        self.height, self.width, self.channels = height, width, channels
        self.first_pixels = height * width  # before any step
        self.keeps = keeps  # the owner of the memory that it reads
        self.done = done  # how many of a pipeline's steps the image has been through
        self.fields: list[int] = []
        self.draws = _NO_DRAWS
        self.info: dict[Any, Any] | None = None  # Pillow's, where a later step may read it
        self.converted = False  # the library's image would be a tensor by now
        self.erased: tuple[tuple[Any, ...], ...] = ()  # each a value, top, left, height and width
        # Where the top, left, height and width are that a crop may narrow. If there are none, it is
        # minus the earliest place for a step that crops.
        self._window = 0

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
        twin.is_costly, twin._kept, twin._moved = self.is_costly, self._kept, self._moved
        twin.first_pixels = self.first_pixels
        return twin

    def keep(self, owner: object) -> "ImageProgram":
        """Hold on to memory that a step points to."""
        self._kept += (owner,)
        return self

    def add(self, kernel: str, *fields: int, window: bool = False) -> "ImageProgram":
        """With `window`, a crop that follows becomes a part of this step."""
        if window:
            fields = (*fields, 0, 0, self.height, self.width)
        self.fields += (photo_kernels.addresses.get(kernel, 0), len(fields) + 2, *fields)
        self._window, self._moved = len(self.fields) - 4 if window else -len(self.fields), 0
        if kernel not in _MOVES:
            self.is_costly = True
        return self

    def _add_pointwise(self, kernel: str, *fields: int) -> "ImageProgram":
        """A step that treats each pixel by itself, so a later crop can be done before it."""
        self.fields += (photo_kernels.addresses.get(kernel, 0), len(fields) + 2, *fields)
        if kernel not in _MOVES:
            self.is_costly = True
        return self

    def read(self, address: int, strides: Sequence[int]) -> "ImageProgram":
        """The strides are in bytes: channel, y, x."""
        return self.add("source", address, self.height, self.width, self.channels, *strides)

    def decode(self, jpeg: Any, address: int = 0) -> "ImageProgram":
        """Begin with a JPEG file's bytes. With an `address`, the whole image is stored there."""
        source = (address_of(decoder_calls()), address_of(jpeg), len(jpeg))
        return self.add("jpeg", *source, self.height, self.width, address, window=True)

    def without_decoding(self, pixels: bytes, height: int, width: int) -> "ImageProgram":
        """The same, from the pixels that its first step could not decode."""
        program, end = ImageProgram(height, width, 3, (self, pixels)), self.fields[1]
        program.read(address_of(pixels), program.dense_strides(planar=False))
        program.add("crop", *self.fields[end - 4 : end]).fields += self.fields[end:]
        program.height, program.width, program.channels = self.height, self.width, self.channels
        program._window = -len(program.fields)
        return program

    def dense_strides(self, planar: bool) -> tuple[int, int, int]:
        if planar or self.channels == 1:
            return self.height * self.width, self.width, 1
        return 1, self.channels * self.width, self.channels

    def store(self, address: int, planar: bool = False) -> "ImageProgram":
        return self.add("store", address, not planar)

    def write(
        self, address: int, strides: Sequence[int], table: bytes, itemsize: int
    ) -> "ImageProgram":
        """Write `table[channel][byte]` for each byte. The strides are in bytes: channel, y, x."""
        if itemsize not in (1, 2, 4, 8) or len(table) != 256 * self.channels * itemsize:
            raise Unsupported("the table does not have 256 items for each channel")
        return self.keep(table).add("write", address, *strides, address_of(table), itemsize)

    def histogram(self, address: int) -> "ImageProgram":
        """Write 256 int64 counts for each channel."""
        return self.add("histogram", address)

    def crop(self, axis: int, size: int, start: int | None) -> "ImageProgram":
        room = (self.width if axis else self.height) - size
        if size < 1 or room < 0 or not (start is None or 0 <= start <= room):
            raise Unsupported("the crop does not fit the image")
        if start is None:
            start = self.draws.below(room + 1)
        if not room:
            return self
        window, moved, side = self._window, self._moved, axis
        if window <= 0:
            sides = (self.width, self.height) if moved & _TURNED else (self.height, self.width)
            self.fields[-window:-window] = (photo_kernels.addresses.get("crop", 0), 6, 0, 0, *sides)
            window = self._window = 2 - window
        if moved:
            side = 1 - axis if moved & _TURNED else axis
            start = room - start if moved >> side & 1 else start
        self.fields[window + side] += start
        self.fields[window + 2 + side] = size
        self.height, self.width = (self.height, size) if axis else (size, self.width)
        return self

    def flip(self, axis: int, chance: Any) -> "ImageProgram":
        return self.mirror(axis) if self.draws.happens(chance) else self

    def mirror(self, axis: int) -> "ImageProgram":
        self._moved ^= 2 >> axis if self._moved & _TURNED else 1 << axis
        self.fields += (photo_kernels.addresses.get("flip", 0), 3, axis)
        return self

    def turn(self) -> "ImageProgram":
        """Swap x and y."""
        self.height, self.width, self._moved = self.width, self.height, self._moved ^ _TURNED
        return self._add_pointwise("turn")

    def reverse_channels(self) -> "ImageProgram":
        return self._add_pointwise("reverse")

    def look_up(self, table: bytes) -> "ImageProgram":
        if len(table) != 256 * self.channels:
            raise Unsupported("the table does not have 256 bytes for each channel")
        return self.keep(table)._add_pointwise("look_up", address_of(table))

    def paste(
        self, address: int, strides: Sequence[int], top: int, left: int, height: int, width: int
    ) -> "ImageProgram":
        """Overwrite a box. The strides are the source's, and the caller `keep`s its memory."""
        if not (
            0 <= top <= top + height <= self.height and 0 <= left <= left + width <= self.width
        ):
            raise Unsupported("the box does not fit the image")
        if not (height and width):
            return self
        return self.add("paste", address, *strides, top, left, height, width)

    def border(self, sides: Sequence[int], fill: bytes) -> "ImageProgram":
        """The sides are left, top, right and bottom, and the fill has a byte for each channel."""
        left, top, right, bottom = sides
        if min(sides) < 0 or max(sides) >= _MAX_SIDE or len(fill) != self.channels:
            raise Unsupported("a border is negative or too wide, or its fill does not fit")
        self.height += top + bottom
        self.width += left + right
        self._forget_info()
        return self.add("pad", *sides, layout.PAD_CONSTANT, int.from_bytes(fill, "little"))

    def pad(
        self, sides: list[int], mode: str, pad_right: Callable[[Any], Any], key: str
    ) -> "ImageProgram":
        if self.converted:
            raise Unsupported("padding after the conversion to a tensor needs one image size")
        # Without an `info`, the image is converted at once, and no code can look at it.
        is_seen = self.info is not None
        if "transparency" in (self.info or ()) or (
            is_seen and mode != "constant" and self.channels == 1
        ):
            raise Unsupported("Pillow's result may keep a transparent colour, or be read-only")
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

    def resize(
        self,
        height: int,
        width: int,
        kind: int,
        box: Sequence[float] | None = None,
        is_wide: bool = False,
    ) -> "ImageProgram":
        """The box is left, top, right, bottom. `is_wide` is for the mode I;16."""
        old = (self.height, self.width)
        if not (0 < height < _MAX_SIDE and 0 < width < _MAX_SIDE and max(old) < _MAX_SIDE):
            raise Unsupported("a side would be empty, or too long")
        if box is None:
            if (height, width) == old:
                return self
            left, top, rows, columns, packed = 0.0, 0.0, float(old[0]), float(old[1]), ()
        else:
            packed, (left, top, columns, rows) = arguments.box(box, *old)
            if (rows, columns) == (height, width) and left % 1 == top % 1 == 0:
                return self.crop(layout.Y, height, int(top)).crop(layout.X, width, int(left))
        if kind == layout.NEAREST:
            scales = (columns / width, 0, left, 0, rows / height, top)
            return self._warp(height, width, scales, kind, 0, is_wide)
        if not layout.NEAREST < kind <= layout.MKS2021 or self.channels not in MODES:
            raise Unsupported("the filter is not known, or the pixels are not bytes")
        order, flags = pass_order(), self.variants["resize", kind] | kind
        if order is None:
            raise Unsupported("this Pillow resizes in a way that Stoker does not know")
        self.height, self.width = height, width
        if packed:
            flags |= layout.HAS_BOX
        y_first = order(*old, height, width)
        return self.add("resize", height, width, flags, y_first, *packed, window=True)

    def resize_as_torch(self, height: int, width: int, kind: int) -> "ImageProgram":
        """torchvision v2's `resize` of a uint8 tensor, with antialiasing."""
        old = (self.height, self.width)
        if (height, width) == old:
            return self
        if not (0 < height < _MAX_SIDE and 0 < width < _MAX_SIDE and max(old) < _MAX_SIDE):
            raise Unsupported("a side would be empty, or too long")
        if kind not in (layout.BILINEAR, layout.BICUBIC):
            raise Unsupported("only bilinear and bicubic are compiled for tensors")
        if width == 1:
            raise Unsupported("without AVX2, torch gives other values for a single column")
        self._need_bytes()
        flags = self.variants["resize_as_torch", kind] | kind | layout.AS_TORCH
        self.height, self.width = height, width
        return self.add("resize", height, width, flags, False, window=True)

    def warp(
        self,
        height: int,
        width: int,
        coefficients: Sequence[float],
        kind: int,
        fill: bytes,
        is_wide: bool = False,
    ) -> "ImageProgram":
        """Pillow's AFFINE transform, with six coefficients, or its PERSPECTIVE, with eight."""
        if not (0 < height < _MAX_SIDE and 0 < width < _MAX_SIDE):
            raise Unsupported("a side would be empty, or too long")
        if kind not in (layout.NEAREST, layout.BILINEAR, layout.BICUBIC):
            raise Unsupported("Pillow does not transform with this filter")
        if len(fill) != self.channels:
            raise Unsupported("the fill does not have a byte for each channel")
        if kind != layout.NEAREST:
            self._need_bytes()
        numbers = arguments.coefficients(coefficients)
        return self._warp(height, width, numbers, kind, int.from_bytes(fill, "little"), is_wide)

    def _warp(
        self, height: int, width: int, a: Sequence[float], kind: int, fill: int, is_wide: bool
    ) -> "ImageProgram":
        is_affine = len(a) == 6
        # Pillow has quicker ways for these, which round differently.
        is_quick = is_affine and kind == layout.NEAREST and not is_wide
        fused = self.variants["quick warp", 0] if is_quick else self.variants["warp", kind]
        if is_quick and a[1] == a[3] == 0:
            steps = arguments.float64s(a[5] + a[4] * 0.5, a[4], a[2] + a[0] * 0.5, a[0])
            self.height, self.width = height, width
            return self.add("nearest", fill, *steps, window=True)
        if (self.height + 8) * (self.width + 4) >= 1 << 31:
            raise Unsupported("the image is too large")
        if is_quick:
            form, numbers = layout.FIXED_POINT, arguments.in_fixed_point(a, height, width)
        else:
            form, numbers = layout.AFFINE if is_affine else layout.PERSPECTIVE, a
        packed = arguments.float64s(*numbers, *(0, 0) * is_affine)
        self.height, self.width = height, width
        return self.add("warp", kind, form, fused, fill, *packed, window=True)

    def gaussian_blur(self, x_radius: float, y_radius: float) -> "ImageProgram":
        return self._blur(x_radius, y_radius, 3)

    def box_blur(self, x_radius: float, y_radius: float) -> "ImageProgram":
        return self._blur(x_radius, y_radius, 1)

    def _blur(self, x_radius: float, y_radius: float, passes: int) -> "ImageProgram":
        self._need_bytes()
        if not (0 <= x_radius <= _MAX_RADIUS and 0 <= y_radius <= _MAX_RADIUS):
            raise Unsupported(f"a radius is negative, or over {_MAX_RADIUS}")
        fused = self.variants["blur" if x_radius == y_radius else "uneven blur", passes]
        return self.add("blur", *arguments.float32s(x_radius, y_radius), passes, fused)

    def convolve(self, weights: Sequence[float], scale: float, offset: float) -> "ImageProgram":
        """A 3x3 kernel of `ImageFilter`."""
        self._need_bytes()
        if len(weights) != 9 or not abs(scale) > 1e-9:
            raise Unsupported("the kernel is not 3x3, or its scale is 0")
        numbers = arguments.float32s(*weights, scale, offset, 0)
        return self.add("convolve", self.variants["convolve", self.channels], 0, *numbers)

    def sharpen(self, factor: float) -> "ImageProgram":
        self._need_bytes()
        # Thirteenths are never near a half, so it makes no difference how the smoothing is fused.
        numbers = arguments.float32s(1, 1, 1, 1, 5, 1, 1, 1, 1, 13, 0, factor)
        return self.add("convolve", 0, 1 + self.variants["sharpen", 0], *numbers)

    def grey(self, channels: int) -> "ImageProgram":
        self._need_bytes()
        self._convert_info("L")
        if channels == 3:
            self._forget_info()
        self.channels = channels
        return self._add_pointwise("grey", channels)

    def blend(self, kind: int, factor: float) -> "ImageProgram":
        self._need_bytes()
        if not abs(factor) < arguments.LARGEST:
            raise Unsupported("the factor is too large")
        fused = self.variants["blend", 0]
        if kind == layout.SATURATION:
            self._convert_info("L", MODES[self.channels])
        else:
            self._forget_info()
        add = self.add if kind == layout.CONTRAST else self._add_pointwise
        return add("blend", kind, int.from_bytes(struct.pack("<f", factor), "little"), fused)

    def turn_hue(self, shift: int) -> "ImageProgram":
        if self.channels == 1:
            return self
        self._need_bytes()
        _ = self.variants["hue", 0]  # it has one, but an unknown Pillow is refused
        self._forget_info()
        return self._add_pointwise("hue", shift & 255)

    def _need_bytes(self) -> None:
        if self.channels not in MODES:
            raise Unsupported("pixels of two or four bytes can only be moved")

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


ImageProgram.variants = Variants(ImageProgram)


def render(programs: Sequence[ImageProgram], threads: int = 1) -> bytearray:
    """Run the programs. The result has a byte for each, which is 1 if it failed."""
    # Any image is worth a thread.
    runner = KernelRunner(1 << 20, threads) if threads > 1 else None
    return render_images([program.fields for program in programs], runner)
