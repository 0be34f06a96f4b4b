"""Rules for Pillow's calls. Each takes the call's arguments, and gives an image that is pending.

A rule raises `Unsupported` for any argument that it is not sure of, and for all that Pillow would
refuse. Pillow then makes the call itself.

`rotate`, `thumbnail` and most of `ImageOps` need no rule, as Pillow writes them with these calls.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.adapters.pillow import lazy_image
from stoker.errors import Unsupported
from stoker.kernels import layout
from stoker.kernels.layout import X, Y
from stoker.kernels.wrappers import address_of
from stoker.ops.image.lazy import PendingPixels, pixels_of, run
from stoker.ops.image.program import CHANNELS, ImageProgram

_WHOLE = (int, np.int64, np.int32)
# NumPy's float32 is left out, as Python's arithmetic on it would round differently.
_REAL = frozenset({*_WHOLE, float, np.float64})
_AFFINE, _EXTENT, _PERSPECTIVE = range(3)
# For each of `Image.Transpose`: whether x and y change places, and the axes that are then mirrored.
_TRANSPOSES = (
    *((False, (X,)), (False, (Y,)), (True, (Y,)), (False, (X, Y))),
    *((True, (X,)), (True, ()), (True, (X, Y))),
)
_MAX_NUMBER = 1 << 20


def _numbers(values: Any, *lengths: int) -> list[Any]:
    is_row = type(values) in (tuple, list) and len(values) in lengths
    if is_row and _REAL.issuperset(map(type, values)) and sum(map(abs, values)) < _MAX_NUMBER:
        return list(map(float, values))
    raise Unsupported("an argument is not a few plain numbers")


def _whole_numbers(values: Any, *lengths: int) -> list[int]:
    if _numbers(values, *lengths) and all(type(each) in _WHOLE for each in values):
        return list(map(int, values))
    raise Unsupported("an argument is not a few whole numbers")


def _size(size: Any) -> list[int]:
    width, height = _whole_numbers(size, 2)
    limit = sys.modules["PIL.Image"].MAX_IMAGE_PIXELS or math.inf
    if min(width, height) < 1 or width * height > limit:
        raise Unsupported("the image would be empty, or past Pillow's limit")
    return [width, height]


def _code(value: Any) -> int:
    """One of Pillow's constants, which are enums of ints."""
    if not isinstance(value, int):
        raise Unsupported("an argument is not one of Pillow's constants")
    return int(value)


def _colour(mode: str, colour: Any) -> bytes:
    """The bytes of a pixel. On a palette, only an index is sure to mean the same in every call."""
    parts = colour if type(colour) is tuple else (colour,)
    is_plain = {int}.issuperset(map(type, parts)) or type(colour) is str
    if is_plain and (mode != "P" or type(colour) is int):
        try:
            return sys.modules["PIL.Image"].new(mode, (1, 1), colour).tobytes()  # type: ignore[no-any-return]
        except (TypeError, ValueError, OverflowError, SystemError):
            pass
    raise Unsupported("a colour is not plain")


def _values_of(image: Any, may_copy: bool = True) -> PendingPixels:
    """For a rule that computes. Pillow treats a transparent colour in many ways."""
    if image.mode not in CHANNELS or "transparency" in image.info:
        raise Unsupported("kernels compute only with opaque grey and RGB pixels")
    return pixels_of(image, may_copy)


def _without_info(image: Any) -> Any:
    image.info = {}
    return image


def _cut(program: ImageProgram, left: int, top: int, right: int, bottom: int, fill: bytes) -> None:
    """Keep a box, which may reach past the image's edges."""
    inside = (max(left, 0), max(top, 0), min(right, program.width), min(bottom, program.height))
    program.crop(X, inside[2] - inside[0], inside[0]).crop(Y, inside[3] - inside[1], inside[1])
    if any(sides := [inside[0] - left, inside[1] - top, right - inside[2], bottom - inside[3]]):
        program.border(sides, fill)


def copy(image: Any) -> Any:
    pixels = pixels_of(image, may_copy=False)
    return lazy_image(image, pixels)


def crop(image: Any, box: Any) -> Any:
    left, top, right, bottom = map(round, _numbers(box, 4))
    _size((right - left, bottom - top))
    pixels = pixels_of(image, may_copy=False)
    _cut(program := pixels.branch(), left, top, right, bottom, bytes(program.channels))
    return lazy_image(image, pixels.then(program))


def expand(image: Any, border: Any = 0, fill: Any = 0) -> Any:
    sides = _whole_numbers(border if type(border) is tuple else (border,) * 2, 2, 4)
    left, top, right, bottom = sides * (4 // len(sides))
    if image.palette or "transparency" in image.info:
        raise Unsupported("versions of Pillow carry these over in different ways")
    width, height = _size((left + image.width + right, top + image.height + bottom))
    colour, pixels = _colour(image.mode, fill), pixels_of(image, may_copy=False)
    _cut(program := pixels.branch(), -left, -top, width - left, height - top, colour)
    return _without_info(lazy_image(image, pixels.then(program)))


def transpose(image: Any, method: Any) -> Any:
    if not 0 <= _code(method) < len(_TRANSPOSES):
        raise Unsupported("the method is not known")
    pixels, (turns, axes) = pixels_of(image, may_copy=False), _TRANSPOSES[method]
    program = pixels.branch().turn() if turns else pixels.branch()
    for axis in axes:
        program.mirror(axis)
    return lazy_image(image, pixels.then(program))


def _filter_for(image: Any, resample: Any) -> int:
    kind = _code(resample)
    if kind != layout.NEAREST and image.mode not in CHANNELS:
        if image.mode != "P" or kind not in (layout.BILINEAR, layout.BICUBIC):
            raise Unsupported("pixels of this mode are only moved")
        return layout.NEAREST
    return kind


def resize(
    image: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
) -> Any:
    width, height = _size(size)
    kind = _filter_for(image, layout.BICUBIC if resample is None else resample)
    if reducing_gap is not None or (width, height) == image.size:
        raise Unsupported("Pillow may take a short cut")
    box = None if box is None else tuple(_numbers(box, 4))
    pixels = pixels_of(image, may_copy=kind != layout.NEAREST)
    program = pixels.branch().resize(height, width, kind, box, is_wide=image.mode == "I;16")
    return lazy_image(image, pixels.then(program))


def transform(
    image: Any,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = layout.NEAREST,
    fill: Any = 1,
    fillcolor: Any = None,
) -> Any:
    (width, height), kind = _size(size), _filter_for(image, resample)
    if _code(method) == _EXTENT:
        left, top, right, bottom = _numbers(data, 4)
        numbers = [(right - left) / width, 0.0, left, 0.0, (bottom - top) / height, top]
    elif method in (_AFFINE, _PERSPECTIVE):
        numbers = _numbers(data, 6 if method == _AFFINE else 8)
    else:
        raise Unsupported("quads and meshes are not compiled")
    colour = _colour(image.mode, 0 if fillcolor is None else fillcolor)
    if getattr(image, "fp", None) and image.format != "JPEG":
        raise Unsupported("Pillow copies the `info` before it loads the image, which may add to it")
    pixels = pixels_of(image, may_copy=kind != layout.NEAREST)
    program = pixels.branch().warp(height, width, numbers, kind, colour, image.mode == "I;16")
    return lazy_image(image, pixels.then(program))


def convert(image: Any, mode: Any) -> Any:
    if type(mode) is not str or mode not in CHANNELS:
        raise Unsupported("only conversions to grey and RGB are compiled")
    # This is how most chains begin, and Pillow would copy the pixels too.
    pixels = _values_of(image)
    if mode != image.mode:
        pixels = pixels.then(pixels.branch().grey(CHANNELS[mode]), mode)
    return lazy_image(image, pixels)


def point(image: Any, lut: Any) -> Any:
    is_table = type(lut) in (list, tuple) and len(lut) == 256 * CHANNELS.get(image.mode, 0)
    try:
        table = bytes(lut) if is_table and {int}.issuperset(map(type, lut)) else b""
    except ValueError:
        table = b""
    if not table:
        raise Unsupported("the table is not a list of bytes")
    pixels = _values_of(image, may_copy=False)
    return lazy_image(image, pixels.then(pixels.branch().look_up(table)))


def histogram(image: Any, mask: Any = None) -> list[int]:
    if mask is not None:
        raise Unsupported("a mask is not compiled")
    pixels = _values_of(image, may_copy=False)
    # The image is nearly always used again, with a table made from these counts.
    pixels.is_used, counts = True, np.empty(256 * pixels.program.channels, np.int64)
    run([pixels.branch().histogram(address_of(counts))])
    return counts.tolist()  # type: ignore[no-any-return]


def tobytes(image: Any) -> bytes:
    return bytes(pixels_of(image, may_copy=False).data())


def apply_filter(image: Any, filter: Any) -> Any:
    filters = sys.modules.get("PIL.ImageFilter")
    cls = filter if isinstance(filter, type) else type(filter)
    if getattr(filters, cls.__name__, None) is not cls:
        raise Unsupported("the filter is not one of Pillow's own")
    own = {} if filter is cls else vars(filter)
    step: Callable[..., ImageProgram]
    if cls.__name__ in ("GaussianBlur", "BoxBlur") and list(own) == ["radius"]:
        radius = own["radius"]
        arguments = _numbers((radius,) * 2 if isinstance(radius, (int, float)) else radius, 2)
        step = ImageProgram.box_blur if cls.__name__ == "BoxBlur" else ImageProgram.gaussian_blur
    elif hasattr(filter, "filterargs") and {"filterargs"}.issuperset(own):
        size, scale, offset, weights = filter.filterargs
        if _whole_numbers(size, 2) != [3, 3]:
            raise Unsupported("only kernels of 3 by 3 are compiled")
        step = ImageProgram.convolve
        arguments = [_numbers(weights, 9), *_numbers((scale, offset), 2)]
    else:
        raise Unsupported("this filter is not compiled")
    pixels = _values_of(image)
    return lazy_image(image, pixels.then(step(pixels.branch(), *arguments)))


def paste(image: Any, im: Any, box: Any = None) -> Any:
    """It gives the image as the call would leave it."""
    pixels, corners = (
        pixels_of(image, may_copy=False),
        _whole_numbers((0, 0) if box is None else box, 2, 4),
    )
    (left, top), channels = corners[:2], pixels.program.channels
    if type(im) is type(image) and im.mode == image.mode and im is not image:
        (width, height), data = im.size, pixels_of(im).data()
        strides = (1, width * channels, channels)
        if corners[2:] not in ([], [left + width, top + height]):
            raise Unsupported("the box does not fit the image")
    elif len(corners) == 4 and channels in (1, 3):
        data, strides = _colour(image.mode, im), (1, 0, 0)
        width, height = corners[2] - left, corners[3] - top
    else:
        raise Unsupported("a colour needs a whole box, and pixels of bytes")
    x, y = max(left, 0), max(top, 0)
    width, height = min(left + width, image.width) - x, min(top + height, image.height) - y
    if min(width, height) < 1 or type(box) is list:
        raise Unsupported("nothing is pasted, or Pillow would extend the list")
    address = address_of(data := bytes(data)) + (y - top) * strides[1] + (x - left) * strides[2]
    program = pixels.branch().paste(address, strides, y, x, height, width).keep(data)
    return lazy_image(image, pixels.then(program))


def _enhancement(step: Callable[..., ImageProgram], keeps_info: bool) -> Callable[..., Any]:
    """The rule for `ImageEnhance.Name(image).enhance(factor)`."""

    def enhance(image: Any, factor: Any) -> Any:
        [factor], pixels = _numbers((factor,), 1), _values_of(image)
        result = lazy_image(image, pixels.then(step(pixels.branch(), factor)))
        return result if keeps_info else _without_info(result)

    return enhance


def _blend(kind: int) -> Callable[..., ImageProgram]:
    return lambda program, factor: program.blend(kind, factor)


ENHANCEMENTS = {
    "Brightness": _enhancement(_blend(layout.BRIGHTNESS), keeps_info=False),
    "Contrast": _enhancement(_blend(layout.CONTRAST), keeps_info=False),
    "Color": _enhancement(_blend(layout.SATURATION), keeps_info=True),
    "Sharpness": _enhancement(lambda program, factor: program.sharpen(factor), keeps_info=True),
}


def adjust_hue(img: Any, hue_factor: Any) -> Any:
    """For torchvision, which goes through NumPy and three of Pillow's conversions."""
    [factor] = _numbers((hue_factor,), 1)
    if img.mode != "RGB" or abs(factor) > 0.5:
        raise Unsupported("there is no hue to turn, or the factor is out of range")
    pixels = _values_of(img)
    program = pixels.branch().turn_hue(int(factor * 255) & 255)
    return _without_info(lazy_image(img, pixels.then(program)))
