"""Readers that answer from the cache, for functions that are called as they are."""

import functools
import io
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stoker.adapters.pillow import loading_test, record_load, replay_load
from stoker.adapters.pydicom import pixels_test, set_pixels
from stoker.cache.cache import CacheClient, find_or_compute
from stoker.cache.keys import PATHS, Computation, Key, stamp_of
from stoker.cache.scope import decoder_facts, scope_now
from stoker.ops.image.pillow import pillow_change
from stoker.ops.library import is_immutable, known_functions

_LAZY_FORMATS = ("JPEG", "PNG")


def cached_reader(function: Any, known: Any = None) -> Callable[..., Any] | None:
    name = getattr((known or known_functions()).get(id(function)), "name", "")
    through = _READERS.get(name)
    return through and functools.wraps(function)(functools.partial(through, name, function))


def _key(name: str, file: Any, settings: Any) -> tuple[CacheClient, Key] | None:
    cache_client, path = scope_now().cache_client, file
    if type(file) is io.BufferedReader and not file.closed and file.tell() == 0:
        path, file = file.name, file.fileno()
    if cache_client is None or type(path) not in PATHS:
        return None
    computation = Computation.of(name, name, settings, decoder_facts(name))
    key = computation.key(os.fsencode(path), stamp_of(file).value)
    return key and (cache_client, key)


def _through_cache(cache_client: CacheClient, key: Key, read: Any) -> tuple[Any, bool]:
    value, hit = find_or_compute(cache_client, key, read)
    cache_client.count(hit, not hit)
    return value, hit


def _array(name: str, read: Any, /, *arguments: Any, **options: Any) -> Any:
    settings = (*arguments[1:], *sorted(options.items()))
    plain = all(
        is_immutable(each) or type(each).__name__ == "ImageReadMode"
        for each in (*arguments[1:], *options.values())
    )
    place = (
        _key(name, arguments[0], settings)
        if plain and arguments and type(arguments[0]) in PATHS
        else None
    )
    if place is None:
        return read(*arguments, **options)
    value, hit = _through_cache(*place, lambda: read(*arguments, **options))
    if hit and name.startswith("cv2") and type(arguments[0]) is not str:
        sys.modules["cv2"].haveImageReader(arguments[0])  # raises where a path must be a str
    return value


def _image(name: str, open_image: Any, /, *arguments: Any, **options: Any) -> Any:
    """The file's own image object, whose first `load` may take the pixels from the cache."""
    place = _key(name, arguments[0], ()) if len(arguments) == 1 and not options else None
    image = open_image(*arguments, **options)
    is_stock = type(image).__module__.startswith("PIL.") and image.format in _LAZY_FORMATS
    is_still = is_stock and not getattr(image, "is_animated", False)
    if place and is_still and not (pillow_change() or loading_test.failure):
        # A weak reference, so that the file still closes as soon as the image is dropped.
        again = functools.partial(open_image, arguments[0])
        image.load = functools.partial(_load, weakref.ref(image), again, _state(image), *place)
    return image


def _state(image: Any) -> tuple[Any, ...]:
    return (
        list(image.tile),
        image.size,
        image.mode,
        dict(image.info),
        image.decoderconfig,
        id(image.palette),
    )


def _load(reference: Any, again: Any, opened: Any, cache_client: CacheClient, key: Key) -> Any:
    if (image := reference()) is None:
        return again().load()
    vars(image).pop("load", None)
    if _state(image) != opened or getattr(image.fp, "closed", True):
        return image.load()

    def load() -> Any:
        before = dict(vars(image))
        image.load()
        return record_load(image, before) if image.mode == opened[2] != "P" else None

    recorded, hit = _through_cache(cache_client, key, load)
    return replay_load(image, *recorded) if hit else image.load()


def _dicom(name: str, read: Any, /, *arguments: Any, **options: Any) -> Any:
    is_plain = len(arguments) == 1 and type(arguments[0]) in PATHS and set(options) <= {"force"}
    place = _key(name, arguments[0], options) if is_plain and not pixels_test.failure else None
    if place is None:
        return read(*arguments, **options)
    parsed = []

    def read_pixels() -> Any:
        parsed.append(read(*arguments, **options))
        # If it fails, it fails again when the user's code asks.
        with suppress(Exception):
            return parsed[0].pixel_array

    pixels, hit = _through_cache(*place, read_pixels)
    if not hit:
        return parsed[0]
    path = arguments[0] if os.path.isabs(arguments[0]) else os.path.abspath(arguments[0])
    return _unread_dicom()(functools.partial(read, path, **options), pixels)


@functools.cache
def _unread_dicom() -> type:
    from pydicom import dataset as module

    def parse(unread: Any) -> None:
        state = object.__getattribute__(unread, "__dict__")
        real = state["read"]()
        set_pixels(real, state["pixels"])
        object.__setattr__(unread, "__class__", type(real))
        object.__setattr__(unread, "__dict__", vars(real))

    class FileDataset(module.FileDataset):
        """It becomes the parsed file as soon as anything but its pixels is asked for."""

        def __init__(self, read: Any, pixels: Any) -> None:
            object.__getattribute__(self, "__dict__").update(read=read, pixels=pixels)

        def __getattribute__(self, name: str) -> Any:
            if name == "pixel_array":
                return object.__getattribute__(self, "__dict__")["pixels"]
            parse(self)
            return getattr(self, name)

        def __setattr__(self, name: str, value: Any) -> None:
            parse(self)
            setattr(self, name, value)

    return FileDataset


_READERS: dict[str, Any] = {
    **dict.fromkeys(
        ("cv2.imread", "torchvision.io.read_image", "torchvision.io.decode_image"), _array
    ),
    **dict.fromkeys(("pydicom.dcmread", "pydicom.read_file"), _dicom),
    "PIL.Image.open": _image,
}
