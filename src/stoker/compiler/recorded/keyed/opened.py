"""Open files as arguments, and the images that Pillow decodes from them on first use."""

import io
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from xxhash import xxh3_128_digest

from stoker.adapters.pillow import (
    defer,
    end_load,
    load_palette,
    loading_test,
    record_load,
    replay_load,
)
from stoker.cache.codec import Encoded, build, parse, unpack
from stoker.cache.keys import stamp_of
from stoker.compiler.recorded.fused.images import pixels_in
from stoker.compiler.recorded.keyed.nodes import Expression, Handle, Remade
from stoker.errors import Unsupported
from stoker.memory.pages import bytes_at
from stoker.ops.image.lazy import STEADY_FORMATS, PendingPixels
from stoker.ops.remote.replies import FetchedFile
from stoker.state.kinds import ABSENT

FILES = (io.BufferedReader, io.BytesIO, FetchedFile)


def identity_of(file: Any) -> tuple[bytes, list[tuple[Any, bytes]]]:
    """With any stamp that it rests on. It raises `Unsupported` if the bytes cannot be had again."""
    if file.closed:
        raise Unsupported("the file is closed")
    if isinstance(file, io.BytesIO):
        return xxh3_128_digest(file.getvalue()), []
    path = file.name
    stamp = isinstance(path, (str, os.PathLike)) and stamp_of(path).value
    if not stamp or os.fstat(file.fileno()).st_ino != os.stat(path).st_ino:
        raise Unsupported("the file has no stamp")
    return stamp, [(path, stamp)]


def remade(file: Any) -> Remade:
    """Another file with the same bytes, for one that has an identity."""
    if isinstance(file, io.BytesIO):
        return Remade(partial(io.BytesIO, file.getvalue()))
    path = file.name
    return Remade(lambda: io.BytesIO(Path(path).read_bytes()))


class OpenedImage(Handle):
    """For `Image.open`. What has been done to it decides the state that it is forced in."""

    __slots__ = ("file", "is_closed", "is_loaded")

    def __init__(self, node: Expression, file: Any) -> None:
        super().__init__(node)
        self.file, self.is_closed, self.is_loaded = file, False, False

    @property
    def is_usable(self) -> bool:
        """Whether it is still lazy, and its pixels can be had."""
        is_closed = self.is_closed or (self.file and self.file.closed)
        return self.value is ABSENT and (self.is_loaded or not is_closed)

    def open_its_file(self) -> None:
        """Before the pixels may be read, so that the user's own file moves as it would."""
        node, file = self.node, self.file
        if node.value is ABSENT and file and not (file.closed or self.is_loaded):
            position = file.tell()
            node.value = node.call.function(file, *node.call.args[1:], **node.call.options)
            file.seek(position)


def file_behind(args: list[Any]) -> Any:
    """The open file that a call with these arguments reads from, if there is one."""
    first = args[0] if args else None
    if type(first) is OpenedImage:
        return first.file
    return first if type(first) in FILES else None


def load_through_cache(
    image: Any, node: Expression, on_load: Callable[[int, float], object]
) -> None:
    """Have the image's first `load` take the pixels from the cache, or put them there.

    `on_load` is told the bytes that were kept, and the time for that: 0 bytes if they were found,
    or -1 if there was no room.
    """
    is_stock = type(image).__module__.startswith("PIL.") and image.format in STEADY_FORMATS
    is_still = is_stock and not getattr(image, "is_animated", False)
    if is_still and image.tile and "load" not in vars(image) and not loading_test.failure:
        image.load = _CachedLoad(image, node, on_load)


def _state(image: Any) -> tuple[Any, ...]:
    parts = (image.size, image.mode, dict(image.info), image.decoderconfig, id(image.palette))
    return list(image.tile), *parts


class _CachedLoad:
    def __init__(self, image: Any, node: Expression, on_load: Callable[[int, float], object]):
        # A weak reference, so that the file still closes as soon as the image is dropped.
        self._image, self._opened = weakref.ref(image), _state(image)
        self._node, self._on_load = node, on_load

    def _is_as_opened(self, image: Any) -> bool:
        return _state(image) == self._opened and not getattr(image.fp, "closed", True)

    def lazily(self) -> PendingPixels | None:
        """Load the image, but leave its pixels in the cache. None if they are not there."""
        image: Any = self._image()
        node = self._node
        entry = image and self._is_as_opened(image) and node.client.find(node.cache_key)
        if not entry:
            return None
        _, bare, changes, position = parse(entry.meta)
        if pixels := pixels_in(entry, bare):
            # Its `info` is the image's, which the changes refer to.
            data, seen = bytes_at(entry.address, entry.size), dict[int, Any]()
            build(bare[5], data, seen)
            del image.load
            image.fp.seek(position)
            self._on_load(0, 0.0)
            if pixels.mode == "P":
                pixels.swatch = load_palette(image)
            defer(image, pixels)
            end_load(image, build(changes, data, seen))
        return pixels

    def __call__(self) -> Any:
        node = self._node
        if (image := self._image()) is None:
            return node.compute().load()
        vars(image).pop("load", None)
        if not self._is_as_opened(image):
            return image.load()
        file, mode = image.fp, image.mode
        if entry := node.client.find(node.cache_key):
            pixels, changes, position = unpack(entry)
            file.seek(position)
            self._on_load(0, 0.0)
            return replay_load(image, pixels, changes)
        # Each opened image sets its own palette as it loads, if the file has one.
        before, has_colours = dict(vars(image)), mode != "P" or image.palette is not None
        access = image.load()
        if image.mode == mode and has_colours:
            began, position = perf_counter(), 0 if file.closed else file.tell()
            with suppress(Unsupported):
                value = Encoded((*record_load(image, before), position))
                self._on_load(value.size if node.keep(value) else -1, perf_counter() - began)
        return access
