"""What is seen of an operation's result when it first runs."""

from ast import literal_eval
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from stoker.cache.codec import inline
from stoker.cache.content import is_constant_type
from stoker.errors import Unsupported
from stoker.memory.pages import overlap
from stoker.ops.op import Form, Op
from stoker.ops.values import Family, family_of
from stoker.state.kinds import ATOMS, is_image

IMAGE_NAME = "PIL.Image:Image"
ARRAY_NAMES = ("numpy:ndarray", "torch:Tensor")
_MOST_SMALL_BYTES = 256
_CONTAINERS = (tuple, list, dict)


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
    """An array's shape, an image's mode and size, or a tuple's length."""
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return str(tuple(value.shape))
    if is_image(value):
        return str((value.mode, value.size))
    return len(value) if type(value) is tuple else None


@lru_cache(maxsize=4096)
def attributes_in(cls: str, form: Any) -> dict[str, Any]:
    """The attributes of a result that its note tells, given the names of its class and form."""
    if cls in ARRAY_NAMES:
        shape = literal_eval(form)
        return {"shape": torch.Size(shape) if cls == ARRAY_NAMES[1] else shape, "ndim": len(shape)}
    if cls.startswith("PIL.") and form:
        mode, size = literal_eval(form)
        return {"mode": mode, "size": size, "width": size[0], "height": size[1]}
    return {}


def shares(result: Any, argument: Any, op: Op) -> bool:
    """Whether a write to one could show in the other. For arrays this is seen, and not assumed."""
    if is_constant_type(type(argument)):
        return False
    if type(result) is type(argument) is np.ndarray and not argument.dtype.hasobject:
        return result is argument or np.may_share_memory(result, argument)
    if not (ours := _writable_parts(result)) or not (theirs := _writable_parts(argument)):
        return False
    if not set(map(id, ours)).isdisjoint(map(id, theirs)):
        return True
    arrays = [each for each in theirs if _is_array(each)]
    for each in theirs:
        if family_of(each) is Family.PANDAS:
            arrays += _columns(each)
            # An indexer or a column is tied to its frame.
            if op.form is Form.ATTRIBUTE and not _is_array(result):
                return True
    if any(overlap(each, other) for each in filter(_is_array, ours) for other in arrays):
        return True
    if is_image(result):
        # Pillow marks an image that lies in an array's memory.
        return bool(arrays and result.readonly)
    # Nothing can be seen of what a library's object holds, so its record decides.
    hides_parts = any(map(_is_opaque, (*ours, *theirs)))
    return op.aliases and hides_parts and not (_is_array(result) and is_image(argument))


def _writable_parts(value: Any) -> list[Any]:
    """The value and all that is in its built-in containers, but for what cannot change."""
    parts, seen, pending = [], set(), [value]
    for each in pending:
        cls = type(each)
        if cls is slice or is_constant_type(cls) or id(each) in seen:
            continue
        seen.add(id(each))
        if cls is not tuple:
            parts.append(each)
        if cls in _CONTAINERS:
            entries = each.values() if cls is dict else each
            if not ATOMS.issuperset(map(type, entries)):
                pending += entries
    return parts


def _is_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, torch.Tensor))


def _is_opaque(value: Any) -> bool:
    return type(value) not in _CONTAINERS and not _is_array(value)


def _columns(value: Any) -> list[Any]:
    """The memory of a frame, a series, or the one behind an indexer."""
    value = value if hasattr(type(value), "to_numpy") else getattr(value, "obj", None)
    columns = [each for _, each in value.items()] if hasattr(type(value), "columns") else [value]
    return [np.asarray(each) for each in columns]
