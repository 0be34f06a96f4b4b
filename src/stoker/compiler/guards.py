"""The conditions that a traced plan rests on. They are checked before each batch.

A guard compares small arrays and short containers by content, and larger ones only by shape or
length. So only the content of small ones may be copied into a plan.
"""

import enum
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from stoker.compiler.dataset_plan import ABSENT, Binding
from stoker.compiler.graph import example_of, is_folded
from stoker.memory.pages import extent
from stoker.ops.values import is_immutable
from stoker.state.snapshot import SMALL_ARRAY_BYTES
from stoker.state.walk import BULK, identity_fields

ARRAYS = (np.ndarray, np.memmap, torch.Tensor)
DICTS = (dict, OrderedDict)
CONTAINERS = (list, tuple, set, frozenset, *DICTS)
_NAMED_CONSTANTS = (type, enum.Enum, type(...), torch.memory_format, type(torch.FloatTensor))
_array_form = attrgetter("shape", "strides", "dtype")


def never_changes(value: Any) -> bool:
    if is_immutable(value) or isinstance(value, _NAMED_CONSTANTS):
        return True
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].Index)


def is_small(value: Any, depth: int = 8) -> bool:
    """Whether the guard would notice any change to it."""
    if type(value) in ARRAYS:
        is_tensor = type(value) is torch.Tensor
        is_plain = value.layout == torch.strided if is_tensor else not value.dtype.hasobject
        # The guard goes by the memory that an array spans, which is more for a strided view.
        return is_plain and max(value.nbytes, extent(value)[1]) <= SMALL_ARRAY_BYTES
    if never_changes(value):
        return True
    if not (type(value) in CONTAINERS or isinstance(value, tuple)) or len(value) > BULK:
        return False
    return depth > 0 and all(is_small(each, depth - 1) for each in _entries_of(value))


def may_copy(value: object) -> bool:
    """Whether a plan may keep a constant's content, as a guard would notice a change to it."""
    return is_folded(value) or is_small(example_of(value))


def is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, (pandas.DataFrame, pandas.Series))


class Guards:
    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}  # these are compared at any depth
        self.bindings: dict[Hashable, Binding] = {}

    def names(self, bindings: Iterable[Binding]) -> None:
        self.bindings.update({(id(each.namespace), each.name): each for each in bindings})

    def content(self, value: Any) -> None:
        """All of a transform, or of a value that `is_small`."""
        if not never_changes(value):
            self.objects[id(value)] = value

    def form(self, value: Any) -> None:
        """The shape and the place of an array or a frame, or the length of a container."""
        if type(value) in ARRAYS and is_small(value):
            read = _tensor_form if type(value) is torch.Tensor else _array_form
            self.fact(read, value)
        elif type(value) in CONTAINERS and len(value) <= BULK:
            self.fact(len, value)
        elif type(value) in (*ARRAYS, *CONTAINERS) or is_frame(value):
            self.objects[id(value)] = value

    def identity(self, instance: Any) -> None:
        """Its class and its dict of attributes, but not what those hold."""
        for _, read in identity_fields("", instance):
            self.fact(_id_from, read, keep=read())

    def entries(self, container: Any) -> None:
        """Which objects it holds, but not what is inside them."""
        if type(container) in (list, set, *DICTS):
            self.fact(_entry_ids, container, keep=_entries_of(container))

    def entry(self, container: Any, key: Any) -> None:
        if type(container) in DICTS:
            found = container.get(key, ABSENT)
            self.bindings[id(container), key] = Binding(container, key, found)
        elif type(container) is list:
            self.fact(_entry_id, container, key, keep=container[key])

    def fact(self, read: Callable[..., Any], *arguments: Any, keep: Any = None) -> None:
        """`read(*arguments)` must stay equal. `keep` holds the objects whose ids it gives."""
        key = (read, *map(id, arguments))
        if key not in self.bindings:
            self.bindings[key] = Binding(_Fact(partial(read, *arguments), keep), "holds", True)


class _Fact:
    """A namespace with one name, which is True until the fact changes."""

    def __init__(self, read: Callable[[], Any], keep: Any) -> None:
        self._read, self._first, self._keep = read, read(), keep

    def get(self, _name: str, _default: Any = None) -> bool:
        return self._read() == self._first  # type: ignore[no-any-return]


def _entries_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) in DICTS else [*container]


def _id_from(read: Callable[[], Any]) -> int:
    return id(read())


def _entry_ids(container: Any) -> list[int]:
    return [*map(id, _entries_of(container))]


def _entry_id(items: list[Any], position: int) -> int | None:
    return id(items[position]) if -len(items) <= position < len(items) else None


def _tensor_form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
