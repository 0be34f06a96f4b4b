"""What this build of Pillow does: whether it is patched, and in which order it resizes."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from stoker.patches import patch_in

_MODULES = ("Image", "ImageFile", "ImageOps", "ImageEnhance", "JpegImagePlugin")
_CLASSES = (("Image", "Image"), ("ImageFile", "ImageFile"), ("JpegImagePlugin", "JpegImageFile"))

# Whether the pass along y comes first, from the old and the new height and width.
Order = Callable[[int, int, int, int], bool]
_ORDERS: tuple[Order, ...] = (
    lambda h, w, new_h, new_w: h > new_h and h - new_h > 2 * (w - new_w),
    lambda h, w, new_h, new_w: h > new_h and h > 100 * w,
    lambda h, w, new_h, new_w: False,
)
# Shapes on both sides of each rule's edges.
_PROBES = (
    *((40, 30, new_h, new_w) for new_h, new_w in ((29, 25), (30, 25), (39, 33), (44, 37), (9, 9))),
    *((h, 4, new_h, 3) for h, new_h in ((401, 300), (400, 300), (401, 440))),
)


def pillow_change() -> str | None:
    owners: list[Any] = [sys.modules.get(f"PIL.{name}") for name in _MODULES]
    owners += [getattr(sys.modules.get(f"PIL.{home}"), name, None) for home, name in _CLASSES]
    patch = next(filter(None, (patch_in(owner) for owner in owners if owner)), None)
    return patch and f"{patch} is patched"


@cache
def pass_order() -> Order | None:
    """Rounding after each pass makes the order show in the result. None if it is not known."""
    from PIL import Image

    noise, seen = np.random.default_rng(0), []
    for height, width, new_height, new_width in _PROBES:
        image = Image.fromarray(noise.integers(0, 256, (height, width), np.uint8))
        size, kind = (new_width, new_height), Image.Resampling.BILINEAR
        steps = [image.resize((new_width, height), kind), image.resize((width, new_height), kind)]
        matches = [each.resize(size, kind) == image.resize(size, kind) for each in steps]
        seen.append(matches[1] if matches[0] != matches[1] else None)
    return next((o for o in _ORDERS if [o(*probe) for probe in _PROBES] == seen), None)
