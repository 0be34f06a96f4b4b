"""How Pillow loads an opened file, and the libjpeg that it decodes with."""

import ctypes
import io
import os
import struct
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

    image.im, image.tile, image.readonly, image.map = pixels.im, [], 0, None
    vars(image).update(changes)
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.fp = None
    return Image.Image.load(image)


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
