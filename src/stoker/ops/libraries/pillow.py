"""Pillow's functions, and the methods and attributes of its images."""

import io
import sys
from functools import cache, partial
from typing import Any

from stoker.ops import op
from stoker.ops.image import calls
from stoker.ops.image.rules import library_change
from stoker.ops.libraries.conditions import is_file_object, refuse_own_methods
from stoker.ops.objects import objects
from stoker.ops.op import Decoding, Effect
from stoker.ops.values import Family


def pillow_settings() -> tuple[object, ...]:
    from PIL import Image, ImageFile

    return Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, _codec_versions()


@cache
def _codec_versions() -> str:
    from PIL import features

    return str([features.version(name) for name in ("libjpeg_turbo", "jpg", "jpg_2000", "webp")])


def _is_download(file: object = None, /, *_: object) -> bool:
    """Whether it is a response's body, in which Pillow cannot seek."""
    return type(file).__module__ in (
        "http.client",
        "urllib3.response",
        "botocore.response",
        "botocore.httpchecksum",
    )


def _open_download(file: Any) -> Any:
    return sys.modules["PIL.Image"].open(io.BytesIO(file.read()))


function = partial(op.function, unless=library_change)
method = partial(op.method, Family.IMAGE, unless=library_change)

# This comes first, as the image goes on reading from the file object that it was given.
function(
    "PIL.Image",
    "open",
    "io.BytesIO(cv2.imencode('.png', pixels)[1]), mode='r'",
    effect=Effect.READ,
    decoding=Decoding.LAZY_IMAGE,
    settings=pillow_settings,
    when=lambda *args, **_: is_file_object(*args) and not _is_download(*args),
    aliases=True,
    traced=False,
)
function(
    "PIL.Image",
    "open",
    "download_of(cv2.imencode('.png', pixels)[1])",
    effect=Effect.READ,
    settings=pillow_settings,
    when=_is_download,
    polyfill=_open_download,
    traced=False,
)
[OPEN] = function(
    "PIL.Image",
    "open",
    "saved(cv2.imwrite, '.png', pixels), mode='r'",
    "saved(cv2.imwrite, '.jpg', pixels)",
    effect=Effect.READ,
    decoding=Decoding.LAZY_IMAGE,
    settings=pillow_settings,
)
function("PIL.Image", "fromarray", "grey, 'L'", "pixels, mode='RGB'", aliases=True, from_array=True)
function("PIL.ImageOps", "exif_transpose grayscale mirror flip invert equalize", "image")

[CONVERT] = method(
    "convert",
    *("image, 'L'", "image, 'P', None, 0, 1, 16"),
    "image, mode='P', matrix=None, dither=0, palette=1, colors=16",
    lazily=calls.convert,
)
method(
    "resize",
    "image, (5, 4), 2, (0, 0, 6, 6)",
    "image, size=(3, 3), resample=3, box=None, reducing_gap=2",
    lazily=calls.resize,
)
method(
    "rotate",
    "image, 30, 2, True, None, (1, 0)",
    "image, angle=9, resample=0, expand=False, center=(2, 2), translate=None, fillcolor=9",
)
method("crop", "image, (1, 2, 5, 6)", "image, box=(-1, 0, 5, 6)", lazily=calls.crop)
method("transpose", "image, 0", "image, method=2", lazily=calls.transpose)
method("getchannel", "image, 0", "image, channel='G'")
method("copy", "image", lazily=calls.copy)
method("split", "image")
op.attribute(Family.IMAGE, "size width height mode", "image")

# All that follows is for recorded runs alone. ImageDraw has no records: it writes to an image that
# is not among the arguments of its methods.
function, method = partial(function, traced=False), partial(method, traced=False)
in_place = partial(method, writes=True)
_FILE = "Image.open(saved(cv2.imwrite, '.png', pixels))"
_MASK = "Image.fromarray(grey)"

function("PIL.Image", "new", "'RGB', (count, 4), (1, 2, 3)", "mode='L', size=(2, 2), color=9")
function("PIL.Image", "merge", "'RGB', image.split()", "mode='RGB', bands=image.split()")
function("PIL.Image", "blend", "image, image.rotate(9), 0.3", "image, image, alpha=0.5")
function(
    "PIL.Image", "composite", f"image, image.rotate(9), {_MASK}", f"image, image, mask={_MASK}"
)
function("PIL.Image", "alpha_composite", "image.convert('RGBA'), image.convert('RGBA')")
function("PIL.Image", "frombytes", "'L', (10, 8), grey.tobytes()")

method("__enter__ load", _FILE, aliases=True)
in_place("close", _FILE)
in_place("__exit__", f"{_FILE}, None, None, None")
method("getbands getbbox getextrema getpalette", "image")
method("histogram", "image", lazily=calls.histogram)
method("tobytes", "image", lazily=calls.tobytes)
method("getpixel", "image, (1, 2)")
method("getcolors", "image, 999", "image, maxcolors=9")
method("reduce", "image, 2", "image, factor=(2, 1)")
method("rotate", "image, 30, 2, True, None, None, (1, 2, 3)")
method(
    "transform",
    "image, (5, 4), Image.AFFINE, (1, 0.2, 0, 0, 1, 0), 2",
    "image, size=(5, 4), method=Image.EXTENT, data=(0, 0, 6, 6), resample=0, fillcolor=9",
    lazily=calls.transform,
)
method(
    "point",
    *("image, list(range(256))[::-1] * 3", f"{_MASK}, lut=[0] * 128 + [1] * 128, mode='1'"),
    when=lambda _, lut=None, *__, **___: type(lut) in (list, tuple),
    lazily=calls.point,
)
op.attribute(Family.IMAGE, "format", _FILE, traced=False)

in_place(
    "thumbnail",
    *("image, (4, 4), 1", "image, size=(4, 4), resample=3, reducing_gap=None"),
    # A JPEG that has not been loaded yet is decoded at a smaller size, which gives other pixels.
    when=lambda image, *_, **__: image.format not in ("JPEG", "MPO"),
)
in_place("putalpha", "image, 9", f"image, alpha={_MASK}")
in_place("putpixel", "image, (1, 2), (1, 2, 3)")
in_place(
    "paste",
    *(
        f"image, image.rotate(9), (0, 0), {_MASK}",
        "image, im=(1, 2, 3), box=(0, 0, 2, 2), mask=None",
    ),
    # It extends a box that is a list.
    when=lambda _, im=None, box=None, *__, **___: type(box) is not list,
    lazily=calls.paste,
)

operation = partial(function, "PIL.ImageOps")
operation("autocontrast", "image, 2", "image, cutoff=1, ignore=0, preserve_tone=True")
operation("posterize", "image, 4", "image, bits=2")
operation("solarize", "image, 99", "image, threshold=9")
operation("expand", "image, 2, 9", "image, border=(1, 2, 3, 4), fill='white'", lazily=calls.expand)
operation("crop", "image, 2", "image, border=1")
operation("scale", "image, 2, 0", "image, factor=0.5, resample=2")
operation("contain cover", "image, (4, 4), 2", "image, size=(4, 4), method=0")
operation("fit", "image, (4, 4), 2", "image, size=(4, 4), method=0, bleed=0.1, centering=(0, 0)")
operation("pad", "image, (4, 4), 2", "image, size=(4, 4), method=0, color=9, centering=(0, 0)")
function(
    "PIL.ImageChops",
    "add subtract difference multiply screen lighter darker",
    "image, image.rotate(9)",
)


def _filter_state(image_filter: object) -> tuple[object, ...]:
    refuse_own_methods(image_filter)
    return type(image_filter).__name__, dict(vars(image_filter))


objects("PIL.ImageFilter.Filter", state=_filter_state)
image_filter = partial(function, "PIL.ImageFilter", aliases=True)
image_filter("GaussianBlur BoxBlur", "number", "radius=2")
image_filter("MedianFilter MinFilter MaxFilter ModeFilter", "3", "size=3")
image_filter("UnsharpMask", "number, 99, 2", "radius=2, percent=150, threshold=3")
image_filter("Kernel", "(3, 3), [1] * 9, 9, 0", "size=(3, 3), kernel=[1] * 9, scale=9, offset=1")
method(
    "filter",
    "image, ImageFilter.SHARPEN",
    "image, filter=ImageFilter.GaussianBlur(2)",
    lazily=calls.apply_filter,
)

for _name, _rule in calls.ENHANCEMENTS.items():
    function("PIL.ImageEnhance", _name, "image", aliases=True, lazily=_rule)
    op.method(
        objects(f"PIL.ImageEnhance.{_name}"),
        "enhance",
        *(f"ImageEnhance.{_name}(image), 1.5", f"ImageEnhance.{_name}(image), factor=1"),
        unless=library_change,
    )
