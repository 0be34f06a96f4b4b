"""`default_collate` for kept samples: each field goes from the cache straight into the batch."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch

from stoker.cache.codec import build, numbers_in
from stoker.compiler.collation.default import Collator
from stoker.memory.leases import MIN_LEASE_BYTES, TORCH_DTYPES, Allocator
from stoker.memory.pages import bytes_at

Nodes = Sequence[Any]  # one field of each sample, as `codec` describes it
Data = Sequence[memoryview]  # the bytes of each sample's entry


class KeptCollator:
    def __init__(self, allocator: Allocator) -> None:
        self._allocator, self._collator = allocator, Collator(allocator)

    def __call__(self, nodes: Nodes, data: Data) -> Any:
        first = nodes[0]
        if type(first) is list and set(map(type, nodes)) == {list}:
            tag = first[0]
            result: Any = None
            if tag in ("tensor", "array"):
                result = self._stack(nodes, data)
            elif tag in ("tuple", "list", "dict") and len(first) > 1:
                result = self._by_field(nodes, data)
            elif tag == "numbers":
                result = _transposed(nodes, data)
            if result is not None:
                return result
        elif list not in set(map(type, nodes)):
            return self._collator(nodes)
        return self._collator(type(nodes)(map(build, nodes, data)))  # type: ignore[call-arg]

    def _by_field(self, nodes: Nodes, data: Data) -> Any:
        if len(set(map(len, nodes))) > 1:
            return None
        tags, *fields = zip(*nodes, strict=True)
        if len(set(tags)) > 1:
            return None
        if tags[0] != "dict":
            return [self(field, data) for field in fields]
        names = fields[::2]
        if not all(type(each[0]) is str and each.count(each[0]) == len(each) for each in names):
            return None
        return {n[0]: self(list(field), data) for n, field in zip(names, fields[1::2], strict=True)}

    def _stack(self, nodes: Nodes, data: Data) -> torch.Tensor | None:
        tag, name, shape, strides, _, size, first, *flags = nodes[0]
        form = nodes[0][:4]
        if not size or first or flags not in ([], [True]):
            return None
        if any(node[:4] != form or node[7:] != flags for node in nodes):
            return None
        dtype = getattr(torch, name) if tag == "tensor" else TORCH_DTYPES.get(np.dtype(name))
        if dtype is None or any(stride < 0 or stride % dtype.itemsize for stride in strides):
            return None
        is_usual = strides == _usual_strides(shape, dtype.itemsize)
        # With more dimensions, the batch may be channels-last.
        if len(shape) > 3 and not is_usual:
            return None
        whole = (len(nodes), *shape)
        is_large = prod(whole) * dtype.itemsize >= MIN_LEASE_BYTES
        out = self._allocator.empty(whole, dtype) if is_large else torch.empty(whole, dtype=dtype)
        memory, at = bytes_at(out.data_ptr(), out.nbytes), 0
        if is_usual:
            for node, entry in zip(nodes, data, strict=True):
                memory[at : at + size] = entry[node[4] : node[4] + size]
                at += size
            return out
        bits = f"u{dtype.itemsize}" if dtype.itemsize <= 8 else "c16"
        rows = np.frombuffer(memory, bits).reshape(whole)
        for row, (node, entry) in enumerate(zip(nodes, data, strict=True)):
            rows[row] = np.ndarray(shape, bits, entry, node[4], strides)
        return out


def _usual_strides(shape: list[int], itemsize: int) -> list[int]:
    return [itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _transposed(nodes: Nodes, data: Data) -> list[torch.Tensor] | None:
    """torch makes one tensor for each place in a list."""
    _, code, _, count = nodes[0]
    if any(node[0] != "numbers" or node[1] != code or node[3] != count for node in nodes):
        return None
    flat = b"".join([numbers_in(entry, *node[1:]) for node, entry in zip(nodes, data, strict=True)])
    table = np.frombuffer(flat, code).reshape(len(nodes), count).T
    return [torch.from_numpy(row.astype("f8" if code == "d" else "i8")) for row in table]
