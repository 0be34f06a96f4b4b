"""Pillow's functions, and the methods and attributes of its images."""

from functools import cache, partial

from stoker.ops import op
from stoker.ops.image.rules import library_change
from stoker.ops.op import Decoding, Effect
from stoker.ops.values import Family


def pillow_settings() -> tuple[object, ...]:
    from PIL import Image, ImageFile

    return Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, _codec_versions()


@cache
def _codec_versions() -> str:
    from PIL import features

    return str([features.version(name) for name in ("libjpeg_turbo", "jpg", "jpg_2000", "webp")])


function = partial(op.function, unless=library_change)
method = partial(op.method, Family.IMAGE, unless=library_change)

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
)
method(
    "resize",
    "image, (5, 4), 2, (0, 0, 6, 6)",
    "image, size=(3, 3), resample=3, box=None, reducing_gap=2",
)
method(
    "rotate",
    "image, 30, 2, True, None, (1, 0)",
    "image, angle=9, resample=0, expand=False, center=(2, 2), translate=None, fillcolor=9",
)
method("crop", "image, (1, 2, 5, 6)", "image, box=(-1, 0, 5, 6)")
method("transpose", "image, 0", "image, method=2")
method("getchannel", "image, 0", "image, channel='G'")
method("copy split", "image")
op.attribute(Family.IMAGE, "size width height mode", "image")
