"""A batch's values of any pure node, one Python object a sample."""

import marshal
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from stoker.cache.locations.batches import BatchDownload
from stoker.cache.scope import scope_now
from stoker.compiler import primitives
from stoker.compiler.batch.context import Indices, SubBatch
from stoker.compiler.batching import dtype_of
from stoker.compiler.collation.default import array_form, tensor_form
from stoker.compiler.datasets.rows import int_array
from stoker.compiler.graph import Node, Scope
from stoker.compiler.passes.pandas_blocks import Position, Row, Text
from stoker.errors import FallBack
from stoker.ops.op import Effect
from stoker.ops.values import PLAIN_TYPES

# How marshal writes an int and a float: a tag, then the number.
_MARSHALLED = {int: (b"i", "<i4"), float: (b"g", "<f8")}
_class_and_dtype = attrgetter("__class__", "dtype")


class Values:
    __slots__ = ("_index", "_known", "batch")

    def __init__(self, index: Node, batch: SubBatch) -> None:
        self.batch, self._index = batch, index
        self._known: dict[Node, list[Any]] = {}

    def of(self, node: Node) -> list[Any]:
        if (values := self._known.get(node)) is None:
            values = self._known[node] = self._compute(node)
        return values

    def integers(self, node: Node) -> Indices:
        if node is self._index:
            return self.batch.indices
        counts = type(node.function) is Position and node.function.counts
        if counts and _is_integer(key := node.args[0]):
            labels = self.integers(key)
            if labels.min() < 0:
                raise FallBack
            return labels
        return int_array(self.of(node))

    def stack(self, node: Node) -> Any:
        """One array or tensor of the values. It falls back if any is unlike the example."""
        if node is self._index and type(node.example) in (int, np.int64):
            return self.batch.indices
        if type(node.function) is Row:
            return node.function.take(self.integers(node.args[0]))
        values, example = self.of(node), node.example
        if isinstance(example, torch.Tensor):
            return self.stack_tensors(node)
        if type(example) is list:
            return _stack_lists(values, example)
        form = array_form if isinstance(example, np.ndarray) else type
        if set(map(form, values)) != {form(example)}:
            raise FallBack
        return np.array(values, dtype_of(example))

    def stack_tensors(self, node: Node, out: torch.Tensor | None = None) -> torch.Tensor:
        """Stacking into `out` raises for another shape, device or layout, or for gradients."""
        values, example = self.of(node), node.example
        form = tensor_form if out is None else _class_and_dtype
        if set(map(form, values)) != {form(example)} or values[0].shape != example.shape:
            raise FallBack
        if example.ndim > 3 and {each.stride() for each in values} != {example.stride()}:
            raise FallBack
        return torch.stack(values, out=out)

    def _compute(self, node: Node) -> list[Any]:
        batch = self.batch
        if node is self._index:
            kind = type(node.example)
            if kind is int:
                return batch.indices.tolist()  # type: ignore[no-any-return]
            is_tensor = kind is torch.Tensor
            return list(torch.tensor(batch.indices) if is_tensor else batch.indices.astype(kind))
        if node.constant:
            return [node.example] * batch.count
        if node.op is primitives.CACHED_READ:
            paths = self._column(node.args[0])
            loaded = [node.function.load(path, batch.context.cache_client) for path in paths]  # type: ignore[attr-defined]
            batch.report(sum(hit for _, hit in loaded))
            return [value for value, _ in loaded]
        function = node.function
        if node.op.body:
            return self._download(node)
        if node.effect is Effect.FETCH:
            samples = function.of_batch(batch)  # type: ignore[attr-defined]
            if set(map(tuple, samples)) != {tuple(node.example)}:
                raise FallBack
            return samples  # type: ignore[no-any-return]
        if type(function) is Row:
            return function.each(self.integers(node.args[0]))
        if node.scope is Scope.BATCH:
            values = [node.evaluate(lambda each: self.of(each)[0])] * batch.count
        elif node.options:
            count, names = len(node.args), list(node.options)
            rows = zip(*map(self._column, node.operands), strict=True)
            values = [
                function(*row[:count], **dict(zip(names, row[count:], strict=True))) for row in rows
            ]
        elif node.op is primitives.UNPACK and _are_tuples(
            parts := self.of(node.args[0]), node.args[1]
        ):
            return parts
        elif type(function) is Text:
            values = function.take(self.integers(node.args[0]))
        else:
            values = list(map(function, *map(self._column, node.args)))
        # An entry of the user's list may be of a class whose operators are the user's code.
        if not node.fixed and set(map(type, values)) - PLAIN_TYPES - {type(node.example)}:
            raise FallBack
        return values

    def _download(self, node: Node) -> list[bytes]:
        reads, batch, describe = scope_now().reads, self.batch, node.op.fetch
        if not (reads and reads.cache and describe):
            raise FallBack
        count, names, downloads = len(node.args), list(node.options), reads.downloads
        calls = [
            describe(downloads, *row[:count], **dict(zip(names, row[count:], strict=True)))
            for row in zip(*map(self._column, node.operands), strict=True)
        ]
        return BatchDownload(reads, batch.context.fetched).bodies(calls, batch.row_list())

    def _column(self, value: Any) -> Any:
        return self.of(value) if type(value) is Node else repeat(value, self.batch.count)


def _are_tuples(values: list[Any], length: int) -> bool:
    return set(map(type, values)) == {tuple} and set(map(len, values)) == {length}


def _is_integer(node: Node) -> bool:
    return node.fixed and type(node.example) in (int, np.int64)


def _stack_lists(values: list[Any], example: list[Any]) -> Any:
    kind, dtype = type(example[0]), dtype_of(example)
    if kind in _MARSHALLED:
        # marshal checks every type and length, and converts, several times as fast as NumPy.
        tag, number = _MARSHALLED[kind]
        items = ([("tag", "S1"), ("value", number)], len(example))
        row = np.dtype([("tag", "S1"), ("length", "<i4"), ("items", *items)])
        packed = marshal.dumps(values, 2)
        if len(packed) == 5 + len(values) * row.itemsize:
            rows = np.frombuffer(packed, row, offset=5)
            regular = (rows["tag"] == b"[").all() and (rows["length"] == len(example)).all()
            if regular and (rows["items"]["tag"].view(np.uint8) == tag[0]).all():
                return rows["items"]["value"].astype(dtype)
    if {(type(each), len(each), *set(map(type, each))) for each in values} != {
        (list, len(example), kind)
    }:
        raise FallBack
    return np.array(values, dtype)
