"""Which cache the code on this thread is to use, and what decoders' results depend on."""

import sys
import threading
from typing import Any, NamedTuple

from stoker.memory.cache import Cache, Shelf

# Libraries keep their settings as globals of these.
SETTINGS = (
    ("PIL.Image", "MAX_IMAGE_PIXELS"),
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"),
    ("torchvision", "_image_backend"),
    ("torchvision.tv_tensors._torch_function_helpers", "_TORCHFUNCTION_SUBCLASS"),
)


class Scope(NamedTuple):
    shelf: Shelf | None  # None: nothing is cached
    memo: dict[int, Any]  # lasts for one epoch


class _Current(threading.local):
    scope: Scope | None = None  # set while a loader runs samples


current = _Current()
# For calls outside Stoker's loaders.
shared = Shelf(Cache())


def scope_now() -> Scope:
    return current.scope or Scope(shared, {})


def pillow_settings() -> tuple[Any, ...]:
    """Those that decide whether a file is refused. They are the defaults until it is imported."""
    image, file = sys.modules.get("PIL.Image"), sys.modules.get("PIL.ImageFile")
    return getattr(image, "MAX_IMAGE_PIXELS", None), getattr(file, "LOAD_TRUNCATED_IMAGES", False)
