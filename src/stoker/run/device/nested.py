"""Applies a function to the tensors of a batch, and keeps its containers' types."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any

import torch

from stoker.ops.image.lookup import EncodedTensor


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """A leaf is a tensor, an `EncodedTensor`, or an object that moves itself with `.to`."""
    cls = type(value)
    if cls is list or cls is tuple:
        return cls([map_leaves(function, part) for part in value])
    if cls is dict:
        return {name: map_leaves(function, part) for name, part in value.items()}
    if isinstance(value, (torch.Tensor, EncodedTensor)) or callable(getattr(cls, "to", None)):
        return function(value)
    if isinstance(value, Mapping):
        parts = {name: map_leaves(function, part) for name, part in value.items()}
        if not isinstance(value, MutableMapping):
            return cls(parts)
        clone = copy.copy(value)
        # Not `update`: some of them forbid it, or add to what they have.
        for name, part in parts.items():
            clone[name] = part
        return clone
    if isinstance(value, tuple):
        items = [map_leaves(function, part) for part in value]
        return cls(*items) if hasattr(cls, "_fields") else cls(items)
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        sequence = copy.copy(value)
        for number, part in enumerate(value):
            sequence[number] = map_leaves(function, part)
        return sequence
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                part = map_leaves(function, getattr(value, field.name))
                object.__setattr__(record, field.name, part)
        return record
    return value
