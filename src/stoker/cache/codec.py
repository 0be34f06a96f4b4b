"""Values as cache entries: raw bytes, and JSON that says what they are. Nothing is pickled.

Each JSON node is a string, number, bool or null, or a list that starts with a tag.
"""

import ctypes
import enum
import json
import math
import struct
import sys
from array import array as packed_array
from collections import OrderedDict
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker.adapters.pillow import pixels_behind
from stoker.cache.store import Entry, empty_entry
from stoker.errors import Unsupported
from stoker.memory.pages import bytes_at, extent
from stoker.memory.strides import copy_with_strides, strides_of
from stoker.ops.objects import object_type
from stoker.state.kinds import is_image

_PLAIN = (type(None), bool, int, str)
_SEQUENCES = {"tuple": tuple, "list": list, "Size": torch.Size}
_DICTS = {"dict": dict, "OrderedDict": OrderedDict}
_RANGES = {"range": range, "slice": slice}
_TYPE_CODES = {int: "iq", float: "d"}
# From these lengths on, a list of numbers and bytes are kept as data, and not in the JSON.
_PACKED_NUMBERS, _PACKED_BYTES = 8, 256
_MAX_INLINE_BYTES = 4096
_NO_DATA = memoryview(b"")
_decode = json.JSONDecoder().raw_decode


def pack(value: object, closes_gaps: bool = False) -> Entry:
    """An entry that is in no cache yet. It may share memory with `value`."""
    encoded = Encoded(value, closes_gaps)
    meta = to_json(encoded.root)
    if len(encoded.pieces) == 1:
        return Entry(meta, encoded.pieces[0][1], encoded.size, encoded)
    return encoded.write_to(empty_entry(meta, encoded.size))


def to_json(node: Any) -> bytes:
    return json.dumps(node, separators=(",", ":")).encode()


def inline(value: object) -> Any:
    """A node that holds all of a small value, and so is built without any data."""
    if type(value) in _PLAIN:
        return value
    encoded = Encoded(value)
    if encoded.size > _MAX_INLINE_BYTES:
        raise Unsupported(f"a {type(value).__name__} is too large")
    if not encoded.pieces:
        return encoded.root
    entry = encoded.write_to(empty_entry(b"", encoded.size))
    return ["inline", encoded.root, bytes_at(entry.address, entry.size).hex()]


class Encoded:
    """A value's description, as a JSON node, and the pieces of memory that hold its elements."""

    def __init__(self, value: object, closes_gaps: bool = False, packs: bool = True) -> None:
        """With `closes_gaps`, a small part of a large array comes back as a dense array, and an
        image of any class as a plain one. Without `packs`, bytes and numbers stay in the JSON.
        """
        self._packs = packs
        self.size, self._closes_gaps = 0, closes_gaps
        self.pieces: list[tuple[int, int, int, object]] = []  # offset, address, size, its owner
        self.mutable: list[Any] = []  # the parts that can be written to
        self._nodes: dict[int, Any] = {}  # theirs, by id
        self._repeated = 0
        self.root = self.node(value)

    def write_to(self, entry: Entry) -> Entry:
        for offset, address, size, _ in self.pieces:
            ctypes.memmove(entry.address + offset, address, size)
        return entry

    def has_aliases(self) -> bool:
        """Whether a write to one array could show in another, as it would not in a copy."""
        arrays = (each for each in self.mutable if type(each) in (np.ndarray, torch.Tensor))
        spans = sorted(span for span in map(extent, arrays) if span[1])
        return any(a + size > b for (a, size), (b, _) in pairwise(spans))

    def node(self, value: Any) -> Any:
        cls = type(value)
        if cls in _PLAIN:
            return value
        if cls is float:
            return value if not math.isnan(value) else ["float", struct.pack("<d", value).hex()]
        if cls in (tuple, torch.Size):
            return [cls.__name__, *map(self.node, value)]
        if cls is bytes:
            if len(value) < _PACKED_BYTES or not self._packs:
                return ["bytes", value.decode("latin-1")]
            return ["blob", self._add_buffer(value), len(value)]
        if isinstance(value, np.generic) and _is_plain(value.dtype) and value.itemsize:
            return ["scalar", value.dtype.str, value.tobytes().decode("latin-1")]
        if found := self._constant(value):
            return found
        if id(value) in self._nodes:
            return self._again(value)
        self.mutable.append(value)
        self._nodes[id(value)] = None
        node = self._nodes[id(value)] = self._mutable(value)
        return node

    def _again(self, value: Any) -> list[Any]:
        """One object that stands in two places is built once."""
        if (node := self._nodes[id(value)]) is None:
            raise Unsupported(f"a {type(value).__name__} holds itself")
        if node[0] != "first":
            self._repeated += 1
            node[:] = ["first", self._repeated, node[:]]
        return ["again", node[1]]

    def _mutable(self, value: Any) -> Any:
        cls = type(value)
        if cls is list:
            return (self._packs and self._numbers(value)) or ["list", *map(self.node, value)]
        if cls in _DICTS.values():
            return [cls.__name__, *(self.node(part) for item in value.items() for part in item)]
        if cls is np.ndarray and _is_plain(value.dtype):
            return ["array", value.dtype.str, *self._elements(value, value.flags.writeable)]
        if cls is torch.Tensor and _is_plain_tensor(value):
            name = str(value.dtype).removeprefix("torch.")
            return ["tensor", name, *self._elements(value.resolve_conj().resolve_neg())]
        if is_image(value) and (self._closes_gaps or cls is sys.modules["PIL.Image"].Image):
            return self._image(value)
        if (kind := object_type(cls)) and kind.split:
            return ["object", _name_of(cls), self.node(kind.split(value))]
        raise Unsupported(f"a {cls.__module__}.{cls.__qualname__} cannot be cached")

    def _constant(self, value: Any) -> list[Any] | None:
        cls = type(value)
        if cls in _RANGES.values():
            return [cls.__name__, *map(self.node, (value.start, value.stop, value.step))]
        if value is ...:
            return ["..."]
        if cls is type(Path()):
            return ["path", str(value)]
        if cls is torch.dtype:
            return ["torch.dtype", str(value).removeprefix("torch.")]
        if isinstance(value, np.dtype) and _is_plain(value):
            return ["dtype", value.str]
        if isinstance(value, enum.Enum) and cls.__members__.get(value.name) is value:
            return ["enum", _name_of(cls), value.name]
        if isinstance(value, tuple) and hasattr(cls, "_fields") and not hasattr(value, "__dict__"):
            return ["namedtuple", _name_of(cls), *map(self.node, value)]
        if cls is getattr(sys.modules.get("PIL.TiffImagePlugin"), "IFDRational", None):
            return ["rational", self.node(value.numerator), self.node(value.denominator)]
        return None

    def _numbers(self, values: list[Any]) -> list[Any] | None:
        if len(values) >= _PACKED_NUMBERS and len(kinds := set(map(type, values))) == 1:
            for code in _TYPE_CODES.get(kinds.pop(), ""):
                with suppress(OverflowError):
                    numbers = packed_array(code, values)
                    return ["numbers", code, self._add_buffer(numbers), len(values)]
        return None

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
        pending = pixels_behind(image)
        pixels = image.tobytes() if pending is None else pending.data()
        offset = self._add_buffer(pixels)
        palette = image.palette if image.mode in ("P", "PA") else None
        palette = palette and (palette.mode, bytes(image.getpalette(palette.mode)))
        parts = (image.size, image.info, palette)
        return ["image", image.mode, offset, len(pixels), *map(self.node, parts)]

    def _add_buffer(self, buffer: Any) -> int:
        data = np.frombuffer(buffer, np.uint8)
        return self._add(data.ctypes.data, data.size, data)

    def _add(self, address: int, size: int, owner: Any) -> int:
        offset = -(-self.size // 64) * 64
        self.pieces.append((offset, address, size, owner))
        self.size = offset + size
        return offset


def _name_of(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    if class_named(name) is not cls:
        raise Unsupported(f"the class {cls.__qualname__} cannot be found by its name")
    return name


def class_named(name: str) -> Any:
    """Nothing is imported, as the name may come from a file."""
    module, _, path = name.partition(":")
    found = reduce(lambda a, b: getattr(a, b, None), path.split("."), sys.modules.get(module))
    if not isinstance(found, type):
        raise Unsupported(f"the class {path} cannot be found by its name")
    return found


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcSU" and dtype.metadata is None


def _is_plain_tensor(value: torch.Tensor) -> bool:
    special = value.requires_grad or value.is_nested or value.is_quantized
    return value.is_cpu and value.layout == torch.strided and not special


def unpack(entry: Entry) -> Any:
    """A new value, which shares no memory with the cache."""
    return build(parse(entry.meta), bytes_at(entry.address, entry.size))


def array_in(entry: Entry) -> Any:
    """A read-only view of an entry that is one array of bytes, or else None. Keep the entry."""
    node = parse(entry.meta)
    if type(node) is not list or node[:2] != ["array", "|u1"] or len(node) != 8:
        return None
    shape, strides, offset, _, first = node[2:7]
    data = bytes_at(entry.address, entry.size).toreadonly()
    return np.ndarray(shape, np.uint8, data, offset + first, strides)


def parse_once(meta: bytes) -> Any:
    return _decode(meta.decode())[0]


# For descriptions that many entries share. The caller must not change the result.
parse = lru_cache(maxsize=256)(parse_once)


def build(node: Any, data: memoryview = _NO_DATA, seen: dict[int, Any] | None = None) -> Any:
    """The value that a parsed `meta` describes, made from copies of the bytes in `data`."""
    if type(node) is not list:
        return node
    tag, *parts = node
    if tag in ("array", "tensor"):
        return _array(tag, data, *parts)
    seen = {} if seen is None else seen
    if tag == "again":
        return seen[parts[0]]
    if tag == "first":
        return seen.setdefault(parts[0], build(parts[1], data, seen))
    if tag == "inline":
        return build(parts[0], memoryview(bytes.fromhex(parts[1])))
    values = [build(part, data, seen) if type(part) is list else part for part in parts]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](values)
    if tag in _DICTS:
        return _DICTS[tag](zip(values[::2], values[1::2], strict=True))
    return _BUILDERS[tag](data, *values)


def numbers_in(data: memoryview, code: Any, offset: int, count: int) -> Any:
    """A view of the list that a node with the tag "numbers" describes."""
    return data[offset : offset + count * (4 if code == "i" else 8)].cast(code)


def _scalar(_: memoryview, dtype: str, content: str | bytes) -> Any:
    raw = content.encode("latin-1") if isinstance(content, str) else content
    return np.frombuffer(raw, dtype)[0]


def _rational(_: memoryview, numerator: Any, denominator: Any) -> Any:
    from PIL.TiffImagePlugin import IFDRational

    return IFDRational(numerator, denominator)


def _object(_: memoryview, name: str, parts: Any) -> Any:
    kind = object_type(cls := class_named(name))
    if not (kind and kind.join):
        raise Unsupported(f"a {name} cannot be cached")
    return kind.join(cls, parts)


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
    source = data[offset : offset + size]
    if tag == "tensor":
        dtype = getattr(torch, name)
        strides = [stride // dtype.itemsize for stride in strides]
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        if size:
            bytes_at(tensor.data_ptr(), tensor.untyped_storage().nbytes())[:] = source
        return tensor
    array: Any = np.empty(shape, _dtype_named(name))
    if list(array.strides) == strides and array.nbytes == size:
        array[...] = np.ndarray(shape, array.dtype, source)
    elif size:
        array = np.ndarray(shape, array.dtype, np.array(source), first, strides)
    if not writeable:
        array.flags.writeable = False
    return array


@lru_cache(maxsize=256)
def _dtype_named(name: str) -> np.dtype[Any]:
    if not _is_plain(dtype := np.dtype(name)):
        raise ValueError("a cache entry names a type that is never stored")
    return dtype


def _image(
    data: memoryview, mode: str, offset: int, length: int, size: object, info: Any, palette: Any
) -> Any:
    from PIL import Image

    image = Image.frombytes(mode, size, data[offset : offset + length])  # type: ignore[arg-type]
    if palette:
        image.putpalette(palette[1], palette[0])
    image.info = info
    return image


_BUILDERS: dict[str, Any] = {
    "numbers": lambda *place: numbers_in(*place).tolist(),
    "bytes": lambda _, text: text.encode("latin-1"),
    "blob": lambda data, offset, size: bytes(data[offset : offset + size]),
    "float": lambda _, digits: struct.unpack("<d", bytes.fromhex(digits))[0],
    "range": lambda _, *bounds: range(*bounds),
    "slice": lambda _, *bounds: slice(*bounds),
    "...": lambda _: ...,
    "path": lambda _, text: Path(text),
    "dtype": lambda _, name: np.dtype(name),
    "torch.dtype": lambda _, name: vars(torch)[name],
    "enum": lambda _, name, member: class_named(name).__members__[member],
    "namedtuple": lambda _, name, *fields: tuple.__new__(class_named(name), fields),
    "scalar": _scalar,
    "rational": _rational,
    "object": _object,
    "image": _image,
}
