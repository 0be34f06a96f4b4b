"""The runtime for samples that cannot be kept whole: it keeps their start, and fuses the rest.

All of the user's Python runs, so nothing needs to be known of what it reads or writes. Only calls
that the table knows are put off. `keyed/` has those that are the same in each epoch, and `fused/`
Pillow's calls and the conversions that end a sample. This class adds the syntax to the calls.
"""

import operator
import types
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.cache.cache import CacheClient
from stoker.compiler.collation.rows import BatchRows
from stoker.compiler.frontend.objects import class_attribute
from stoker.compiler.recorded.fused.arrays import has_bytes
from stoker.compiler.recorded.fused.clips import LazyClip
from stoker.compiler.recorded.handles import LazyContainer, mapped
from stoker.compiler.recorded.hooks import OPERATORS
from stoker.compiler.recorded.keyed.graph import Callee
from stoker.compiler.recorded.keyed.nodes import Handle
from stoker.compiler.recorded.keyed.opened import OpenedImage
from stoker.compiler.recorded.keyed.results import attributes_in
from stoker.compiler.recorded.lazy.binding import (
    HANDLES,
    KEYED,
    SIMPLE,
    CallDeferrer,
    MethodOf,
    class_of,
    is_lazy,
)
from stoker.compiler.spot_check import SpotCheck
from stoker.ops.objects import object_type
from stoker.ops.op import Op
from stoker.ops.records import Records, is_library_value, records_named
from stoker.state.kinds import ABSENT

_ARRAYS = (np.ndarray, torch.Tensor)
_SUBSCRIPTED = frozenset({list, tuple, dict, str, np.ndarray, torch.Tensor})


class Deferrer(CallDeferrer):
    def __init__(self, records: Records, client: CacheClient | None, spot_check: SpotCheck) -> None:
        super().__init__(records, client, spot_check)
        self._operators: dict[str, Callee] = {}
        self._attributes: dict[str, Callee] = {}

    def begin_epoch(self) -> None:
        """A library may have been patched."""
        self.fusion.forget()
        self._routes.forget()

    def begin_batch(self) -> None:
        self.gains.ask_again()
        self.graph.begin_batch()
        self.arrays.begin_batch(self.graph.modes)

    def run(
        self, has_drawn: Callable[[], bool] | None, rows: BatchRows | None, load: Any, *args: Any
    ) -> Any:
        """Load one sample. With `rows`, its tails are written straight into the batch."""
        self._following.is_learning = has_drawn is not None
        self.graph.begin_sample(has_drawn)
        try:
            sample = self.bind(load, *args)()
            sample = self._placed(rows, (), sample) if rows else self.real(sample)
            self.graph.end_sample()
        finally:
            self.images.end_sample()
        return sample

    def _placed(self, rows: BatchRows, field: tuple[Any, ...], value: Any) -> Any:
        if not is_lazy(value):
            return self.real(value)
        if type(value) is LazyContainer:
            return mapped(value.parts, lambda key, part: self._placed(rows, (*field, key), part))
        tail = value if type(value) is LazyClip else self._tail(value)
        row = None if tail is None else rows.place(field, tail)
        return self.real(value) if row is None else row

    def iterate(self, value: Any, pattern: Any) -> Any:
        return self.real(value) if type(value) in HANDLES else value

    def attribute(self, value: Any, name: str) -> Any:
        if type(value) not in HANDLES:
            return getattr(value, name)
        if type(value) in SIMPLE:
            return getattr(self.real(value), name)
        # Pillow may change an image's form as it loads it.
        if (
            type(value) in KEYED
            and value.value is ABSENT
            and not getattr(value, "is_loaded", False)
        ):
            node = value.node
            if name in (known := attributes_in(node.note.cls, node.note.form)):
                node.notes.has_small = True
                return known[name]
        if (callee := self._attributes.get(name)) is None:
            choose = partial(self._choose_attribute, name)
            callee = self._attributes[name] = Callee(name, operator.attrgetter(name), choose)
        return self._call_known(callee, (value,), {})

    def _choose_attribute(self, name: str, args: Any, _: Any) -> Op | None:
        return self.records.of_attribute(args[0], name)

    def method(self, value: Any, name: str) -> Any:
        if type(value) in HANDLES:
            return MethodOf(value, name)
        found = getattr(value, name)
        # fsspec sets plain functions on each file system, in place of its methods.
        if type(found) is types.FunctionType and object_type(type(value)):
            records = self.records.of_method(value, name)
            return (
                partial(self._fetch_by, records, found, value)
                if records and records[0].fetch
                else found
            )
        return found

    def _fetch_by(
        self, records: list[Op], function: Any, owner: Any, *args: Any, **options: Any
    ) -> Any:
        ready = self._fetch(records, (owner, *args), options)
        return ready() if ready else function(*args, **options)

    def item(self, value: Any, key: Any, is_literal: bool) -> Any:
        kind = type(value)
        if kind is LazyContainer and value.value is ABSENT and type(key) in (int, str):
            return value.parts[key]
        if kind in HANDLES:
            return self._operation("getitem", value, key)
        key = self.real(key)
        if kind in _SUBSCRIPTED:
            return value[key]
        if object_type(kind):
            ready = self._method(value, "__getitem__", (key,), {}, False)
            return ready() if ready else value[key]
        method = class_attribute(kind, "__getitem__")
        if type(method) is types.FunctionType:
            return self._resolve(method, (value, key), {})()
        return value[key]

    def operate(self, name: str, *operands: Any) -> Any:
        first = operands[0]
        if type(first) in HANDLES or type(operands[-1]) in HANDLES:
            return self._operation(name, *operands)
        if type(first) in _ARRAYS and has_bytes(first):
            op = self._choose_operator(name, operands, {})
            return self._fuse_or_call(op, OPERATORS[name], operands, {})
        return OPERATORS[name](*operands)

    def _operation(self, name: str, *operands: Any) -> Any:
        if (callee := self._operators.get(name)) is None:
            choose = partial(self._choose_operator, name)
            callee = self._operators[name] = Callee(name, OPERATORS[name], choose)
        return self._call_known(callee, operands, {})

    def _choose_operator(self, name: str, args: Any, options: Any) -> Op | None:
        if object_type(type(args[0])) and name in ("getitem", "contains"):
            return self._choose_method(f"__{name}__", args, options)
        records = records_named(f"operator.{name}")
        return self.records.choose(records, args, options) if all(map(_is_operand, args)) else None

    def contains(self, member: Any, container: Any) -> bool:
        if type(container) in HANDLES:
            return bool(self._operation("contains", container, member))
        return self.real(member) in container

    def split(self, value: Any, count: int) -> Any:
        if type(value) is LazyContainer and value.value is ABSENT and type(value.parts) is not dict:
            return value.parts
        if class_of(value) is tuple and value.node.note.form == count:
            return [self._operation("getitem", value, number) for number in range(count)]
        return self.real(value)

    def target(self, value: Any) -> Any:
        if type(value) not in HANDLES:
            return value
        return _Item(self, value) if type(value) in KEYED and is_lazy(value) else self.real(value)

    def updated(self, value: Any) -> Any:
        return self.real(value)

    def manager(self, value: Any, takes_handles: bool) -> Any:
        if type(value) is OpenedImage and takes_handles and is_lazy(value):
            return _Closing(value)
        return self.real(value)


class WithDownloads:
    """Stands in for a Dataset in a spot check. Only its downloads go through the cache."""

    def __init__(self, dataset: Any) -> None:
        unfused = SpotCheck()
        unfused.failure = "it is what others are compared with"
        self._dataset, self._deferrer = dataset, Deferrer(Records(), None, unfused)

    def __del__(self) -> None:
        self._deferrer.close()

    def __getitem__(self, index: Any) -> Any:
        return self._deferrer.run(None, None, operator.getitem, self._dataset, index)


def _is_operand(value: Any) -> bool:
    return is_library_value(value) or type(value) is slice


class _Item:
    """Takes the place of a handle that an assignment writes to."""

    __slots__ = ("parts",)
    parts: tuple[Deferrer, Handle]

    def __init__(self, runtime: Deferrer, handle: Handle) -> None:
        object.__setattr__(self, "parts", (runtime, handle))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts[0]._operation("setitem", self.parts[1], key, value)

    def __delitem__(self, key: Any) -> None:
        del self.parts[0].real(self.parts[1])[key]

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.parts[0].real(self.parts[1]), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.parts[0].real(self.parts[1]), name)


class _Closing(NamedTuple):
    """For `with Image.open(path) as image`."""

    handle: OpenedImage

    def __enter__(self) -> OpenedImage:
        return self.handle

    def __exit__(self, *error: Any) -> None:
        handle = self.handle
        if handle.value is not ABSENT:
            handle.value.__exit__(*error)
            return
        handle.is_closed, image = True, handle.node.value
        if image is not ABSENT and image.tile:
            # Its file is opened again if a call that was put off needs it.
            handle.node.value = ABSENT
            image.__exit__(*error)
