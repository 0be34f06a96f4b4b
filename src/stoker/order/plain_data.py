"""Turns state into what `torch.load(weights_only=True)` accepts, and back."""

from typing import Any

import numpy as np
import torch

_ARRAY, _NO_BYTES = "stoker.array", "stoker.no bytes"
_SCALARS = (type(None), bool, int, float, str)


class NotPlain(Exception):
    """The state holds an object that only unpickling could restore."""


def flatten(value: Any) -> Any:
    """A deep copy, with NumPy's arrays and scalars as tagged tuples."""
    cls = type(value)
    if cls in _SCALARS:
        return value
    if cls is bytes:
        # Empty ones are pickled as a call that is not allowed.
        return value or _NO_BYTES
    if cls in (list, tuple):
        plain = set(map(type, value)).issubset(_SCALARS)
        return cls(value if plain else map(flatten, value))
    if isinstance(value, dict):
        return {flatten(name): flatten(part) for name, part in value.items()}
    if cls is torch.Tensor:
        return value.detach().clone()
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufcSU":
        shape = value.shape if isinstance(value, np.ndarray) else None
        return _ARRAY, value.dtype.str, shape, value.tobytes() or None
    raise NotPlain(f"a {cls.__name__}")


def revive(value: Any) -> Any:
    cls = type(value)
    if cls is tuple and len(value) == 4 and type(value[0]) is str and value[0] == _ARRAY:
        _, dtype, shape, content = value
        array = np.frombuffer(content or b"", dtype).copy()
        return array[0] if shape is None else array.reshape(shape)
    if cls is str and value == _NO_BYTES:
        return b""
    if cls in (list, tuple):
        return cls(map(revive, value))
    if cls is dict:
        return {revive(name): revive(part) for name, part in value.items()}
    # torch.load's map_location may have moved it.
    return value.to("cpu", copy=True) if cls is torch.Tensor else value


def is_stateful(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
