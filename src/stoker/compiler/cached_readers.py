"""Readers that answer from the cache, for functions that are called as they are."""

import enum
import functools
import io
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stoker.adapters.pillow import loading_test, record_load, replay_load
from stoker.adapters.pydicom import pixels_test, set_pixels
from stoker.cache.cache import CacheClient, find_or_compute
from stoker.cache.keys import PATHS, Computation, Key, stamp_of
from stoker.cache.scope import scope_now
from stoker.ops.image.rules import pillow_change
from stoker.ops.op import TABLE, Decoding, Effect, Op
from stoker.ops.table import function_records, library_state
from stoker.ops.values import is_immutable

_LAZY_FORMATS = ("JPEG", "PNG")


def cached_reader(function: Any) -> Callable[..., Any] | None:
    for op in filter(_is_wrapped, function_records(function)):
        return functools.wraps(function)(functools.partial(_WRAPPERS[op.decoding], op, function))
    return None


def _is_wrapped(op: Op) -> bool:
    return op.effect is Effect.READ and op.decoding in _WRAPPERS


def _key(op: Op, file: Any, settings: object) -> tuple[CacheClient, Key] | None:
    cache_client, path = scope_now().cache_client, file
    if type(file) is io.BufferedReader and not file.closed and file.tell() == 0:
        path, file = file.name, file.fileno()
    if cache_client is None or type(path) not in PATHS:
        return None
    computation = Computation.of(op.target, op.target, settings, library_state([op]))
    key = computation.key(os.fsencode(path), stamp_of(file).value)
    return key and (cache_client, key)


def _through_cache(cache_client: CacheClient, key: Key, read: Any) -> tuple[Any, bool]:
    value, hit = find_or_compute(cache_client, key, read)
    cache_client.count(hit, not hit)
    return value, hit


def _decoded(op: Op, read: Any, /, *arguments: Any, **options: Any) -> Any:
    place = None
    others = (*arguments[1:], *options.values())
    is_plain = all(is_immutable(each) or isinstance(each, enum.Enum) for each in others)
    if is_plain and arguments and type(arguments[0]) in PATHS and op.accepts(arguments, options):
        # A reader may refuse a `Path` for a file that it reads by a `str`.
        settings = (type(arguments[0]).__name__, *arguments[1:], *sorted(options.items()))
        place = _key(op, arguments[0], settings)
    if place is None:
        return read(*arguments, **options)
    return _through_cache(*place, lambda: read(*arguments, **options))[0]


def _image(op: Op, open_image: Any, /, *arguments: Any, **options: Any) -> Any:
    """The file's own image object, whose first `load` may take the pixels from the cache."""
    place = _key(op, arguments[0], ()) if len(arguments) == 1 and not options else None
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


def _dicom(op: Op, read: Any, /, *arguments: Any, **options: Any) -> Any:
    is_plain = len(arguments) == 1 and type(arguments[0]) in PATHS and set(options) <= {"force"}
    place = _key(op, arguments[0], options) if is_plain and not pixels_test.failure else None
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


_WRAPPERS: dict[Decoding, Callable[..., Any]] = {
    Decoding.VALUE: _decoded,
    Decoding.LAZY_IMAGE: _image,
    Decoding.LAZY_DICOM: _dicom,
}
# The modules through which code can reach one of these readers.
READER_MODULES = {
    op.target.rsplit(".", depth)[0]
    for records in TABLE.values()
    for op in filter(_is_wrapped, records)
    for depth in range(1, op.target.count(".") + 1)
}
