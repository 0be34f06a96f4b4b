"""Turns a graph into one writer for each column of the batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stoker.compiler import primitives
from stoker.compiler.batch.columns import ColumnWriter, writer_for
from stoker.compiler.batch.context import SubBatch
from stoker.compiler.batch.images import ImageColumn
from stoker.compiler.batch.pictures import image_writer_for
from stoker.compiler.batch.values import Values
from stoker.compiler.dataset_plan import Indices, InPlace, Schema
from stoker.compiler.frontend.trace import Trace
from stoker.compiler.graph import NO_EXAMPLE, Graph, Node, Scope, example_of, needed_for
from stoker.errors import FallBack, Unsupported
from stoker.memory.pages import extent
from stoker.ops.libraries.python import GETITEM
from stoker.ops.op import Effect
from stoker.ops.values import Family, family_of, nbytes_of

# Larger values are better made and stacked one sample at a time, while in the processor's cache.
_MAX_HELD_BYTES = 64 * 1024


class BatchProgram:
    def __init__(self, trace: Trace) -> None:
        self._trace, graph = trace, trace.graph
        self.writers: list[ColumnWriter] = []
        self.images: dict[Node, ImageColumn] = {}
        self.schema = self._schema(graph.result)
        # What is computed and thrown away may still raise.
        self._checks = [
            node for node in graph.nodes if not graph.users[node] and node is not graph.result
        ]
        needs = [*self._checks, *(node for writer in self.writers for node in writer.needs)]
        evaluated = needed_for(needs, stop=lambda node: node.constant)
        if sum(node.effect is Effect.DRAW for node in graph.nodes) > 1:
            raise Unsupported("more than one field is random")
        for node in evaluated:
            # Only an image writer can run these, and none has taken them.
            is_uncached = node.effect is Effect.READ and node.op is not primitives.CACHED_READ
            if is_uncached or node.effect is Effect.DRAW or node.op is primitives.TRANSFORMS:
                raise Unsupported(f"{node.site} needs one sample at a time")
        self.slow = [node for node in evaluated if _is_slow(node)]
        for node in self.slow:
            if node.scope is Scope.SAMPLE and _held_bytes(node, graph) > _MAX_HELD_BYTES:
                raise Unsupported(f"{node.site} has no whole-batch form")

    def _schema(self, value: Any) -> Schema:
        if type(value) is not Node:
            site = self._trace.graph.result.site
            value = Node(primitives.CONSTANT, int, (), site, example=value, scope=Scope.VIEW)
        if value.op in (primitives.TUPLE, primitives.LIST) and value.args:
            return list(map(self._schema, value.args))
        if value.op is primitives.DICT and value.args:
            return dict(zip(value.args[::2], map(self._schema, value.args[1::2]), strict=True))
        if value.op is primitives.TRANSFORMS:
            self.writers.append(writer := image_writer_for(value, self._trace))
            self.images[value] = writer.images
        elif value.example is NO_EXAMPLE:
            raise Unsupported(f"{value.site} needs one sample at a time")
        else:
            self.writers.append(writer_for(value, self._trace.graph.index))
        return self.writers[-1].column

    def fill(self, batch: SubBatch, outs: Sequence[Any], words: int) -> None:
        values = Values(self._trace.graph.index, batch)
        try:
            for node in self._checks:
                values.of(node)
            for writer, out in zip(self.writers, outs, strict=True):
                if out is not None:
                    writer.write(values, out, words)
        except Exception:
            # If the error is real, the plain path raises it with the user's traceback.
            raise FallBack from None

    def in_place(self, indices: Indices) -> list[InPlace | None]:
        values = Values(self._trace.graph.index, SubBatch.of(indices))
        try:
            return [writer.in_place(values) for writer in self.writers]
        except Exception:
            raise FallBack from None


def _held_bytes(node: Node, graph: Graph) -> int:
    """A thin slice of a file keeps its strides, and so takes as much room as the file."""
    if node.effect is not Effect.READ:
        return nbytes_of(node.example)
    parts = graph.users[node] if type(node.example) is tuple else [node]
    arrays = [each.example for each in parts if type(each.example) in (np.ndarray, torch.Tensor)]
    thin = [size for each in arrays if (size := extent(each)[1]) > 2 * each.nbytes]
    return max([nbytes_of(node.example), *thin])


def _is_slow(node: Node) -> bool:
    """Whether it is a library's work, which workers could share, and not a look-up."""
    if node.constant or not node.args or node.op in (primitives.ROW, primitives.CELL):
        return False
    in_frame = family_of(example_of(node.args[0])) is Family.PANDAS
    is_lookup = node.function is getattr or (node.op is GETITEM and not in_frame)
    is_large = family_of(node.example) in (Family.TENSOR, Family.IMAGE, Family.PANDAS)
    is_large = is_large or isinstance(node.example, np.ndarray)
    return node.effect is Effect.READ or (is_large and not is_lookup)
