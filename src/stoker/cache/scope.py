"""Which cache the code on this thread is to use, and what decoders' results depend on."""

import sys
import threading
from functools import cache
from typing import Any, NamedTuple

import torch

from stoker.cache.cache import Cache, CacheClient

_DECODERS = ("cv2", "torchvision", "pydicom")


class Scope(NamedTuple):
    cache_client: CacheClient | None  # None: nothing is cached
    memo: dict[int, Any]  # `Identity`'s digests of large objects, for one epoch


class _Current(threading.local):
    scope: Scope | None = None  # set while a loader runs samples


current = _Current()
# For calls outside Stoker's loaders.
shared = CacheClient(Cache())


def scope_now() -> Scope:
    return current.scope or Scope(shared, {})


def decoder_facts(names: str) -> tuple[Any, ...]:
    """The versions and settings of the libraries that `names` mentions, and of NumPy and torch."""
    packages = ["numpy", "torch", *(name for name in _DECODERS if name in names)]
    facts = [getattr(sys.modules.get(name), "__version__", None) for name in packages]
    if "PIL" in names or "folder" in names:
        from PIL import Image, ImageFile, __version__

        facts += [__version__, Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, _codecs()]
    return (*map(str, facts), str(torch.get_default_dtype()))


@cache
def _codecs() -> str:
    from PIL import features

    return str([features.version(name) for name in ("libjpeg_turbo", "jpg", "jpg_2000", "webp")])
