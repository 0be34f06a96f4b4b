"""The real arguments of a call that is put off. The user's code may change them meanwhile."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from stoker.cache.content import Content, is_constant_type
from stoker.cache.scope import scope_now
from stoker.compiler.recorded.keyed.nodes import (
    Handle,
    Remade,
    changed_meanwhile,
    copy_of,
    value_of,
)
from stoker.compiler.recorded.keyed.opened import FILES, remade
from stoker.errors import Unsupported
from stoker.ops.objects import object_type
from stoker.state.kinds import ATOMS


def are_plain(values: list[Any]) -> bool:
    """Whether a call that is given these runs no other code. It is quicker than a digest."""
    return all(
        is_constant_type(type(each))
        or type(each) in (np.ndarray, torch.Tensor, slice)
        or (type(each) in (tuple, list) and are_plain(each))
        for each in values
    )


def frozen(value: Any) -> Any:
    """What the call keeps of an argument: a node, a copy, or a way to make it again."""
    if isinstance(value, Handle):
        return value.node
    cls = type(value)
    if is_constant_type(cls) or isinstance(value, (type, slice)):
        return value
    if cls is tuple and ATOMS.issuperset(map(type, value)):
        return value
    if cls in (tuple, list):
        parts = list(map(frozen, value))
        if Remade in map(type, parts):
            return Remade(lambda: cls(map(value_of, parts)))
        return cls(parts)
    if cls in FILES:
        return remade(value)
    if not (kind := object_type(cls)) or kind.split:
        with suppress(Unsupported):
            return copy_of(value)
    return Remade(partial(_unchanged, value, Content(scope_now().memo).of(value)))


def _unchanged(value: Any, digest: bytes) -> Any:
    """For a library's object, which is too large to copy."""
    if Content(scope_now().memo).of(value) != digest:
        raise changed_meanwhile(f"a {type(value).__name__}")
    return value
