"""Turns state into what `torch.load(weights_only=True)` accepts, and back, and hashes it."""

import json
import struct
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

_ARRAY, _NO_BYTES = "stoker.array", "stoker.no bytes"
_MAPPING, _FACTORIES = "stoker.mapping", (int, float, str, bool, list, dict, tuple)
_MAPPINGS: dict[str, Any] = {
    "Counter": Counter,
    "OrderedDict": OrderedDict,
    "defaultdict": partial(defaultdict, None),
    **{factory.__name__: partial(defaultdict, factory) for factory in _FACTORIES},
}
_SCALARS = (type(None), bool, int, float, str)


class NotPlain(Exception):
    """The state holds an object that only unpickling could restore."""


def flatten(value: Any) -> Any:
    """A deep copy, with NumPy's arrays and scalars as tagged tuples, which JSON takes too."""
    cls = type(value)
    if cls in _SCALARS:
        return value
    if cls is bytes:
        # Empty ones are pickled as a call that is not allowed.
        return value or _NO_BYTES
    if cls in (list, tuple):
        plain = set(map(type, value)).issubset(_SCALARS)
        return cls(value if plain else map(flatten, value))
    if cls is dict:
        return {flatten(name): flatten(part) for name, part in value.items()}
    if cls in (Counter, OrderedDict, defaultdict):
        factory = getattr(value, "default_factory", None)
        if factory in (None, *_FACTORIES):
            return _MAPPING, (factory or cls).__name__, flatten(list(value.items()))
    if cls is torch.Tensor:
        return value.detach().clone()
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufcSU":
        shape = value.shape if isinstance(value, np.ndarray) else None
        return _ARRAY, value.dtype.str, shape, b64encode(value.tobytes()).decode()
    raise NotPlain(f"a {cls.__name__}")


def revive(value: Any) -> Any:
    cls = type(value)
    if cls in (list, tuple) and len(value) == 4 and type(value[0]) is str and value[0] == _ARRAY:
        _, dtype, shape, content = value
        # Up to format 3, the content is bytes or None.
        content = b64decode(content, validate=True) if type(content) is str else content or b""
        array = np.frombuffer(content, dtype).copy()
        return array[0] if shape is None else array.reshape(shape)
    if cls in (list, tuple) and len(value) == 3 and type(value[0]) is str and value[0] == _MAPPING:
        return _MAPPINGS[value[1]](dict(revive(value[2])))
    if cls is str and value == _NO_BYTES:
        return b""
    if cls in (list, tuple):
        return cls(map(revive, value))
    if cls is dict:
        return {revive(name): revive(part) for name, part in value.items()}
    # torch.load's map_location may have moved it.
    return value.to("cpu", copy=True) if cls is torch.Tensor else value


def digest(value: Any) -> str:
    """A hash of plain data, whatever the order of its dicts and the device of its tensors.

    It also holds through JSON, which turns tuples into lists and keys into text. Checkpoints store
    it, so it must never change.
    """
    return xxh3_64_hexdigest(_as_text(value).encode())


def _as_text(value: Any) -> str:
    cls = type(value)
    if cls is int:
        return hex(value)
    if cls in _SCALARS:
        return ascii(value)
    if cls is list or cls is tuple:
        return f"list({_items_as_text(value)})"
    if cls is dict or isinstance(value, Mapping):
        items = [f"{_key_as_text(name)}:{_as_text(part)}" for name, part in value.items()]
        return f"dict({','.join(sorted(items))})"
    if cls is bytes:
        return f"bytes({xxh3_64_hexdigest(value)})"
    if cls is torch.Tensor:
        return f"tensor({value.dtype},{_tensor_as_text(value)})"
    # A batch size may be one of NumPy's integers.
    return hex(value) if isinstance(value, Integral) else ascii(cls.__name__)


def _key_as_text(key: Any) -> str:
    return _as_text(json.dumps(key) if type(key) in _SCALARS and type(key) is not str else key)


def _items_as_text(items: Any) -> str:
    if items and set(map(type, items)) == {int}:
        # Five times as fast, for the 625 words of each of Python's generators.
        with suppress(struct.error):
            return "ints " + xxh3_64_hexdigest(struct.pack(f"<{len(items)}q", *items))
    return ",".join(map(_as_text, items))


def _tensor_as_text(tensor: torch.Tensor) -> str:
    if tensor.is_meta:
        return "no data"
    if tensor.is_nested:
        return _as_text(tensor.unbind())
    if tensor.is_quantized:
        return _as_text(tensor.dequantize())
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return _as_text((list(sparse.shape), sparse.indices(), sparse.values()))
    try:
        array = tensor.numpy(force=True)
    except TypeError:  # NumPy has no bfloat16
        array = tensor.double().numpy(force=True)
    return f"{array.shape},{xxh3_64_hexdigest(array.tobytes())}"
