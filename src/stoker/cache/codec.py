"""Values as cache entries: raw bytes, and JSON that says what they are. Nothing is pickled.

Each JSON node is a string, number, bool or null, or a list that starts with a tag.
"""

import ctypes
import json
import sys
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from stoker.cache.store import Entry, empty_entry
from stoker.errors import Unsupported
from stoker.memory.pages import bytes_at, extent
from stoker.memory.strides import copy_with_strides, strides_of
from stoker.state.kinds import is_image

_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES = {"tuple": tuple, "list": list, "Size": torch.Size}


def pack(value: object, closes_gaps: bool = False) -> Entry:
    """An entry that is in no cache yet. It may share memory with `value`.

    With `closes_gaps`, a small part of a large array comes back as a dense array.
    """
    encoder = _Encoder(closes_gaps)
    meta = json.dumps(encoder.node(value), separators=(",", ":")).encode()
    if len(encoder.pieces) == 1:
        return Entry(meta, encoder.pieces[0][1], encoder.size, encoder)
    entry = empty_entry(meta, encoder.size)
    for offset, address, size, _ in encoder.pieces:
        ctypes.memmove(entry.address + offset, address, size)
    return entry


class _Encoder:
    """Describes a value in JSON, and collects the pieces of memory that hold its elements."""

    def __init__(self, closes_gaps: bool) -> None:
        self.size, self._closes_gaps = 0, closes_gaps
        self.pieces: list[tuple[int, int, int, object]] = []  # offset, address, size, its owner

    def node(self, value: Any) -> Any:
        cls = type(value)
        if cls in _PLAIN:
            return value
        if cls in _SEQUENCES.values():
            return [cls.__name__, *map(self.node, value)]
        if cls is dict:
            return ["dict", *(self.node(part) for item in value.items() for part in item)]
        if cls is bytes:
            return ["bytes", value.decode("latin-1")]
        if cls is np.ndarray and _is_plain(value.dtype):
            return ["array", value.dtype.str, *self._elements(value, value.flags.writeable)]
        if isinstance(value, np.generic) and _is_plain(value.dtype):
            return ["scalar", value.dtype.str, self.node(value.tobytes())]
        if cls is torch.Tensor and _is_plain_tensor(value):
            name = str(value.dtype).removeprefix("torch.")
            return ["tensor", name, *self._elements(value.resolve_conj().resolve_neg())]
        if cls is getattr(sys.modules.get("PIL.TiffImagePlugin"), "IFDRational", None):
            return ["rational", self.node(value.numerator), self.node(value.denominator)]
        if is_image(value):
            return self._image(value)
        raise Unsupported(f"a {cls.__module__}.{cls.__qualname__} cannot be cached")

    def _elements(self, value: Any, *flags: bool) -> list[Any]:
        """The arguments of `_array`."""
        is_tensor, own_strides = isinstance(value, torch.Tensor), []
        if extent(value)[1] > 2 * value.nbytes:
            # A small part of a large array is stored without its gaps. Its own strides go into
            # the data, so that crops of one size from files of any size have one description.
            if not self._closes_gaps:
                kept = np.array(strides_of(value), "<i8")
                own_strides = [self._add(kept.ctypes.data, kept.nbytes, kept)]
                flags = flags or (True,)
            value = value.clone() if is_tensor else value.copy(order="K")
        lowest, size = extent(value)
        first = (value.data_ptr() if is_tensor else value.ctypes.data) - lowest if size else 0
        place = (self._add(lowest, size, value), size, first)
        return [list(value.shape), strides_of(value), *place, *flags, *own_strides]

    def _image(self, image: Any) -> Any:
        pixels = np.frombuffer(image.tobytes(), np.uint8)
        offset = self._add(pixels.ctypes.data, pixels.size, pixels)
        palette = image.palette if image.mode in ("P", "PA") else None
        palette = palette and (palette.mode, bytes(image.getpalette(palette.mode)))
        parts = (image.size, image.info, palette)
        return ["image", image.mode, offset, pixels.size, *map(self.node, parts)]

    def _add(self, address: int, size: int, owner: Any) -> int:
        offset = -(-self.size // 64) * 64
        self.pieces.append((offset, address, size, owner))
        self.size = offset + size
        return offset


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcSU" and dtype.metadata is None


def _is_plain_tensor(value: torch.Tensor) -> bool:
    special = value.requires_grad or value.is_nested or value.is_quantized
    return value.is_cpu and value.layout == torch.strided and not special


def unpack(entry: Entry) -> Any:
    """A new value, which shares no memory with the cache."""
    return build(parse(entry.meta), bytes_at(entry.address, entry.size))


@lru_cache(maxsize=256)
def parse(meta: bytes) -> Any:
    return json.loads(meta)


def build(node: Any, data: memoryview) -> Any:
    """The value that a parsed `meta` describes, made from copies of the bytes in `data`."""
    if type(node) is not list:
        return node
    tag, *parts = node
    if tag == "bytes":
        return parts[0].encode("latin-1")
    if tag in ("array", "tensor"):
        return _array(tag, data, *parts)
    values = [build(part, data) for part in parts]
    if tag == "dict":
        return dict(zip(values[::2], values[1::2], strict=True))
    if tag == "scalar":
        return np.frombuffer(values[1], values[0])[0]
    if tag == "rational":
        from PIL.TiffImagePlugin import IFDRational

        return IFDRational(*values)
    return _image(data, *values) if tag == "image" else _SEQUENCES[tag](values)


def _array(
    tag: str,
    data: memoryview,
    name: str,
    shape: list[int],
    strides: list[int],
    offset: int,
    size: int,
    first: int,
    writeable: bool = True,
    own_strides_at: int | None = None,
) -> Any:
    if own_strides_at is not None:
        dense = _array(tag, data, name, shape, strides, offset, size, first)
        own_strides = np.frombuffer(data, "<i8", len(shape), own_strides_at).tolist()
        spread = copy_with_strides(dense, own_strides)
        if tag == "array":
            spread.flags.writeable = writeable
        return spread
    source = np.frombuffer(data[offset : offset + size], np.uint8)
    if tag == "tensor":
        dtype = getattr(torch, name)
        strides = [stride // dtype.itemsize for stride in strides]
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        if size:
            bytes_at(tensor.data_ptr(), tensor.untyped_storage().nbytes())[:] = source.data
        return tensor
    if not _is_plain(np.dtype(name)):
        raise ValueError("a cache entry names a type that is never stored")
    array: Any = np.empty(shape, name)
    if list(array.strides) == strides and array.nbytes == size:
        array.reshape(-1).view(np.uint8)[:] = source
    elif size:
        array = np.ndarray(shape, name, source.copy(), first, strides)
    array.flags.writeable = writeable
    return array


def _image(
    data: memoryview, mode: str, offset: int, length: int, size: object, info: Any, palette: Any
) -> Any:
    from PIL import Image

    image = Image.frombytes(mode, size, data[offset : offset + length])  # type: ignore[arg-type]
    if palette:
        image.putpalette(palette[1], palette[0])
    image.info = info
    return image
