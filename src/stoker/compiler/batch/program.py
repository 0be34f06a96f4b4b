"""A trace with nothing unknown in it, as writers of whole batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.compiler import primitives
from stoker.compiler.batch.columns import ColumnWriter, writer_for
from stoker.compiler.batch.context import SubBatch
from stoker.compiler.batch.images import ImageColumn
from stoker.compiler.batch.pictures import picture_for
from stoker.compiler.batch.values import Values
from stoker.compiler.dataset_plan import Indices, InPlace
from stoker.compiler.frontend.trace import Trace
from stoker.compiler.graph import (
    NO_EXAMPLE,
    Node,
    Scope,
    example_of,
    needed_for,
)
from stoker.errors import FallBack, Unsupported
from stoker.ops.libraries.python import GETITEM
from stoker.ops.op import Effect
from stoker.ops.values import (
    Family,
    family_of,
    nbytes_of,
)

# Larger values are better made and stacked one sample at a time, while they are in the cache.
_MAX_HELD_BYTES = 64 * 1024


class BatchProgram:
    def __init__(self, trace: Trace) -> None:
        self._trace, graph = trace, trace.graph
        self.writers: list[ColumnWriter] = []
        self.pictures: dict[Node, ImageColumn] = {}
        self.outline = self._outline(graph.result)
        # What is computed and thrown away may still raise.
        self._checks = [
            node for node in graph.nodes if not graph.users[node] and node is not graph.result
        ]
        needs = [*self._checks, *(node for writer in self.writers for node in writer.needs)]
        evaluated = needed_for(needs, stop=lambda node: node.constant)
        drawing = sum(node.effect is Effect.DRAW for node in graph.nodes)
        for node in evaluated:
            lazy = node.effect is Effect.READ and node.op is not primitives.CACHED_READ
            if (
                lazy
                or node.effect is Effect.DRAW
                or node.op is primitives.TRANSFORMS
                or drawing > 1
            ):
                raise Unsupported(f"{node.site} needs one sample at a time")
            if node.op.threaded:
                raise Unsupported(f"{node.site} may round differently on another number of threads")
        if drawing > 1:
            raise Unsupported("more than one field is random")
        self.slow = [node for node in evaluated if _is_slow(node)]
        for node in self.slow:
            if node.scope is Scope.SAMPLE and nbytes_of(node.example) > _MAX_HELD_BYTES:
                raise Unsupported(f"{node.site} has no whole-batch form")

    def _outline(self, value: Any) -> Any:
        if type(value) is not Node:
            value = Node(
                primitives.CONSTANT,
                int,
                (),
                self._trace.graph.result.site,
                example=value,
                scope=Scope.VIEW,
            )
        if value.op in (primitives.TUPLE, primitives.LIST) and value.args:
            return list(map(self._outline, value.args))
        if value.op is primitives.DICT and value.args:
            return dict(zip(value.args[::2], map(self._outline, value.args[1::2]), strict=True))
        if value.op is primitives.TRANSFORMS:
            self.writers.append(picture := picture_for(value, self._trace))
            self.pictures[value] = picture.node
        elif value.example is NO_EXAMPLE:
            raise Unsupported(f"{value.site} needs one sample at a time")
        else:
            self.writers.append(writer_for(value, self._trace.graph.index))
        return self.writers[-1].outline

    def fill(self, fill: SubBatch, outs: Sequence[Any], words: int) -> None:
        values = Values(self._trace.graph.index, fill)
        try:
            for node in self._checks:
                values.of(node)
            for writer, out in zip(self.writers, outs, strict=True):
                if out is not None:
                    writer.write(values, out, words)
        except Exception:
            # The plain path raises it, or knows better.
            raise FallBack from None

    def in_place(self, indices: Indices) -> list[InPlace | None]:
        values = Values(self._trace.graph.index, SubBatch.of(indices))
        try:
            return [writer.in_place(values) for writer in self.writers]
        except Exception:
            raise FallBack from None


def _is_slow(node: Node) -> bool:
    """Whether it is a library's work, which workers could share, and not a look-up."""
    if node.constant or not node.args or node.op in (primitives.ROW, primitives.CELL):
        return False
    in_frame = family_of(example_of(node.args[0])) is Family.PANDAS
    is_lookup = node.function is getattr or (node.op is GETITEM and not in_frame)
    is_large = family_of(node.example) in (Family.TENSOR, Family.IMAGE, Family.PANDAS)
    is_large = is_large or isinstance(node.example, np.ndarray)
    return node.effect is Effect.READ or (is_large and not is_lookup)
