"""The compiler's own operations: for Python's syntax, and for what the passes put in a graph."""

import copy
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.memory.strides import copy_with_strides, is_dense, strides_of
from stoker.ops.op import Effect, Op
from stoker.ops.values import is_immutable

INDEX = Op("index")
CONSTANT = Op("constant")
TUPLE, LIST, DICT = CONTAINER_OPS = Op("tuple"), Op("list"), Op("dict")
JOIN = Op("join")  # the parts of an f-string
UNPACK = Op("unpack", aliases=True)
FIELD = Op("getattr", aliases=True)  # an attribute that is merely stored
EXPECT = Op("expect")

TRANSFORMS = Op("transforms", aliases=True)  # known transforms in a row, and their image
CONTENTS = Op("io.BytesIO")  # a file's bytes, in the place of its path
CACHED_READ = Op("cached_read", effect=Effect.READ)
ROW, CELL, POSITION = Op("row"), Op("cell"), Op("position")  # look-ups in a pandas frame


class UnlikeExample(Exception):
    """This sample is not like the one that was traced, so the user's own function must load it."""


def expect(value: object, truth: bool) -> None:
    if bool(value) is not truth:
        raise UnlikeExample


def make_tuple(*items: object) -> tuple[object, ...]:
    return items


def make_list(*items: object) -> list[object]:
    return list(items)


def make_dict(*items: object) -> dict[object, object]:
    return dict(zip(items[::2], items[1::2], strict=True))


def join(*parts: str) -> str:
    return "".join(parts)


def unpack(values: Iterable[object], count: int) -> tuple[object, ...]:
    items = tuple(values)
    if len(items) != count:
        many = "too many" if len(items) > count else "not enough"
        raise ValueError(f"{many} values to unpack (expected {count}, got {len(items)})")
    return items


def apply_in_turn(transforms: Iterable[Callable[[Any], Any]], value: object) -> Any:
    for transform in transforms:
        value = transform(value)
    return value


@dataclass(frozen=True)
class Method:
    """Calls a method of its first argument."""

    name: str

    def __call__(self, value: object, /, *arguments: object, **options: object) -> object:
        return getattr(value, self.name)(*arguments, **options)


@dataclass(frozen=True)
class OnImmutable:
    """`x += y`, where x was a number or a string in the example. An array would be written to."""

    function: Callable[[Any, Any], object]

    def __call__(self, target: object, other: object) -> object:
        if not is_immutable(target):
            raise UnlikeExample
        return self.function(target, other)


@dataclass(frozen=True)
class OnCopy:
    """Makes a function that writes to its first argument pure, by giving it a copy."""

    function: Callable[..., object]

    def __call__(self, target: object, *arguments: object) -> object:
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise ValueError("assignment destination is read-only")
        result = self.function(copied := _copy_of(target), *arguments)
        return copied if self.function is operator.setitem else result


def _copy_of(target: Any) -> Any:
    is_tensor = isinstance(target, torch.Tensor)
    is_plain = type(target) is np.ndarray and not target.dtype.hasobject
    has_strides = is_plain or (is_tensor and target.layout == torch.strided and target.is_cpu)
    if has_strides and not is_dense(target):
        return copy_with_strides(target, strides_of(target))
    return target.clone() if is_tensor else copy.copy(target)
