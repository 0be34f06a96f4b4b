"""Whether Pillow has been patched."""

import sys
from typing import Any

from stoker.patches import patch_in

_MODULES = ("Image", "ImageFile", "ImageOps", "ImageEnhance", "JpegImagePlugin")
_CLASSES = (("Image", "Image"), ("ImageFile", "ImageFile"), ("JpegImagePlugin", "JpegImageFile"))


def pillow_change() -> str | None:
    owners: list[Any] = [sys.modules.get(f"PIL.{name}") for name in _MODULES]
    owners += [getattr(sys.modules.get(f"PIL.{home}"), name, None) for home, name in _CLASSES]
    patch = next(filter(None, (patch_in(owner) for owner in owners if owner)), None)
    return patch and f"{patch} is patched"
