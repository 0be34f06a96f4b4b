"""What is seen of an operation's result when it first runs."""

from typing import Any

import numpy as np
import torch

from stoker.cache.codec import inline
from stoker.cache.content import is_constant_type
from stoker.errors import Unsupported
from stoker.memory.pages import extent
from stoker.ops.op import Op
from stoker.state.kinds import is_image

_MOST_SMALL_BYTES = 256


def small_node(result: Any, op: Op) -> list[Any] | None:
    """`[node]` if the result is short enough to be kept in a note, and is part of nothing else."""
    is_new_list = type(result) is list and not op.aliases
    try:
        return [inline(result)] if _is_small(tuple(result) if is_new_list else result) else None
    except Unsupported:
        return None


def _is_small(value: Any) -> bool:
    cls = type(value)
    if cls in (tuple, torch.Size):
        return len(value) <= 8 and all(map(_is_small, value))
    return len(value) <= _MOST_SMALL_BYTES if cls in (str, bytes) else is_constant_type(cls)


def size_of(value: Any) -> int:
    """About its bytes in the cache."""
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return value.nbytes
    if is_image(value):
        return int(value.height * value.width * len(value.getbands()))
    if type(value) in (tuple, list, dict):
        parts = list(value.values()) if type(value) is dict else value
        is_long = len(parts) > 16
        return len(parts) * size_of(parts[0]) if is_long else sum(map(size_of, parts))
    if type(value) in (str, bytes):
        return len(value)
    return 8 if is_constant_type(type(value)) else 1024


def form_of(value: Any) -> Any:
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return str(tuple(value.shape))
    return len(value) if type(value) is tuple else str(value.size) if is_image(value) else None


def shares(result: Any, argument: Any, op: Op) -> bool:
    """Whether a write to one could show in the other. For arrays this is seen, and not assumed."""
    if (
        is_constant_type(type(result))
        or is_constant_type(type(argument))
        or type(argument) is slice
    ):
        return False
    if result is argument:
        return True
    if type(result) is dict:
        return any(shares(each, argument, op) for each in result.values())
    if type(argument) is dict:
        return any(shares(result, each, op) for each in argument.values())
    if type(result) in (tuple, list):
        return any(shares(each, argument, op) for each in result[:64]) or (
            op.aliases and len(result) > 64
        )
    if type(argument) in (tuple, list):
        return any(shares(result, each, op) for each in argument)
    arrays = [isinstance(each, (np.ndarray, torch.Tensor)) for each in (result, argument)]
    if all(arrays):
        (a, size), (b, length) = extent(result), extent(argument)
        return a < b + length and b < a + size
    if is_image(result):
        # Pillow marks an image that lies in an array's memory.
        return arrays[1] and bool(result.readonly)
    return op.aliases and not (arrays[0] and is_image(argument))
