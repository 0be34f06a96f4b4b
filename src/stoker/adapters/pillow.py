"""How Pillow holds and loads an image's pixels, and the libjpeg that it decodes with."""

import ctypes
import io
import os
import struct
import weakref
from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from stoker.adapters.selftest import self_test

# What `load` changes in every image, and `replay_load` sets itself.
_LOADING = {"_im", "im", "tile", "fp", "map", "readonly", "_readonly", "palette"}
# libjpeg's version, and the size of its decoder's struct.
_JPEG_STRUCTS = {"6.2": (62, 632), "8.0": (80, 656)}


@self_test("PIL", "loading an image")
def loading_test() -> bool:
    from PIL import ImageFile

    # A real format's plug-in would register itself on import.
    class TwoPixels(ImageFile.ImageFile):
        def _open(self) -> None:
            self._mode, self._size = "L", (2, 1)
            tile = getattr(ImageFile, "_Tile", lambda *fields: fields)
            self.tile = [tile("raw", (0, 0, 2, 1), 0, "L")]

    loaded, replayed = TwoPixels(io.BytesIO(b"ab")), TwoPixels(io.BytesIO(b"??"))
    before = dict(vars(loaded))
    loaded.load()
    replay_load(replayed, *record_load(loaded, before))
    return replayed.tobytes() == b"ab" and replayed._close_exclusive_fp_after_loading


def record_load(image: Any, before: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A bare image of the pixels, and the other attributes that differ from `before`."""
    from PIL import Image

    changes = {
        n: v for n, v in vars(image).items() if n not in _LOADING and before.get(n, n) is not v
    }
    return Image.Image()._new(image.im), {**changes, "info": image.info}


def replay_load(image: Any, pixels: Any, changes: dict[str, Any]) -> Any:
    """Leave an opened image as its `load` would, and return what that returns."""
    from PIL import Image

    image.im = pixels.im
    end_load(image, changes)
    return Image.Image.load(image)


def load_palette(image: Any) -> Any:
    """Do to an opened image's palette what `load` would. The result is one pixel that has it."""
    from PIL import Image

    image.im = Image.new("P", (1, 1)).im
    Image.Image.load(image)
    return Image.Image._new(image, image.im)


def end_load(image: Any, changes: dict[str, Any]) -> None:
    image.tile, image.readonly, image.map = [], 0, None
    vars(image).update(changes)
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.fp = None


class _PendingCore:
    """Stands where an image keeps its native core, and puts the real one there when it is needed.

    Pillow reaches the pixels through the property `Image.im`, which first asks whether the core is
    a `DeferredError`. That question reads `__class__`, so no code is ever handed this object.
    """

    __slots__ = ("image", "mode", "pixels", "size")
    image: "weakref.ref[Any]"
    readonly = 0  # the one thing that Pillow reads without the property

    def __init__(self, pixels: Any) -> None:
        self.pixels, self.mode, self.size = pixels, pixels.mode, pixels.size

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if (image := self.image()) is not None:
            compute(image)
        return _PendingCore


def lazy_image(like: Any, pixels: Any) -> Any:
    """A new image with the palette and `info` of `like`, as Pillow's own operations give.

    `pixels` has a `mode`, a `size`, a `swatch` with any palette, and `data()` for its bytes.
    """
    core = _PendingCore(pixels)
    image = like._new(core)
    core.image = weakref.ref(image)
    return image


def defer(image: Any, pixels: Any) -> None:
    """Give an image other pixels, of its own mode and size."""
    image._im = core = _PendingCore(pixels)
    core.image = weakref.ref(image)


def _is_pillows(cls: type) -> bool:
    return str(cls.__module__).startswith("PIL.")


is_pillows: Callable[[type], bool] = lru_cache(maxsize=1024)(_is_pillows)


def pixels_behind(value: Any) -> Any:
    """Those that a lazy image has yet to compute; None for any other value."""
    core = getattr(value, "_im", None) if is_pillows(type(value)) else None
    return core.pixels if type(core) is _PendingCore else None


def compute(image: Any) -> None:
    from PIL import Image

    if (pixels := pixels_behind(image)) is not None:
        made = Image.frombytes(pixels.mode, pixels.size, pixels.data())
        if pixels.swatch is not None:
            # A crop of the swatch has the palette, in whatever form this Pillow keeps it.
            indices, made = made, pixels.swatch._new(pixels.swatch.im.crop((0, 0, *pixels.size)))
            made.im.paste(indices.im, (0, 0, *pixels.size))
        # Another thread may have done the same meanwhile, and have written to its result.
        if pixels_behind(image) is pixels:
            image._im = made.im


def plain_copy(image: Any) -> Any:
    """An ordinary image that is equal to this one, which stays as lazy as it is."""
    from PIL import Image

    if (pixels := pixels_behind(image)) is None:
        return Image.Image.copy(image)
    # So that the image is right too, if a comparison shows that the JPEG kernel is not.
    defer(image, pixels := pixels.decoded_by_pillow())
    return Image.Image.copy(lazy_image(image, pixels))


@self_test("PIL", "images that are computed on first use")
def lazy_image_test() -> bool:
    from PIL import Image

    pixels = SimpleNamespace(mode="L", size=(2, 1), swatch=None, data=lambda: b"ab")
    like = Image.new("L", (1, 1))
    first, second = lazy_image(like, pixels), lazy_image(like, pixels)
    is_lazy = pixels_behind(first) is pixels and first.size == (2, 1)
    second.paste(99, (0, 0, 1, 1))
    return is_lazy and type(first.im) is type(like.im) and second.tobytes() == b"cb"


def libjpeg() -> tuple[str, int, int] | None:
    """The library's file, version and struct size; None if the `jpeg` kernel cannot use it."""
    from PIL import _imaging, features  # type: ignore[attr-defined]

    turbo, version = features.version("libjpeg_turbo") or "0", features.version("jpg")
    # Earlier versions have faults in decoding a part of an image.
    recent = int(turbo.partition(".")[0]) >= 3 or turbo.startswith("2.1")
    if not recent or version not in _JPEG_STRUCTS or struct.calcsize("P") != 8:
        return None
    found = (ctypes.c_char_p * 4)()  # a `Dl_info`, which starts with the file's path
    try:
        ctypes.CDLL(None).dladdr(ctypes.CDLL(_imaging.__file__).jpeg_CreateDecompress, found)
    except (OSError, AttributeError):
        return None
    return (os.path.realpath(os.fsdecode(found[0])), *_JPEG_STRUCTS[version]) if found[0] else None
