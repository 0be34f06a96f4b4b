"""A graph, run for one sample at a time: cached and fused where it can be, else as it is."""

import operator
from collections.abc import Callable
from typing import Any

from stoker.compiler import primitives
from stoker.compiler.batch.pictures import reader_for
from stoker.compiler.dataset_plan import Runtime
from stoker.compiler.graph import Graph, Node
from stoker.compiler.sample.chains import Chain, ReadingChain
from stoker.compiler.sample.substitute import Substitutes
from stoker.errors import add_note
from stoker.ops.op import Effect
from stoker.ops.values import is_immutable


class SampleProgram:
    """Stands in for the Dataset."""

    def __init__(
        self, dataset: Any, graph: Graph, runtime: Runtime, substitutes: Substitutes
    ) -> None:
        self._dataset, self._index_type = dataset, type(graph.index.example)
        self._as_it_is, self._substitutes = substitutes.getitem_of(dataset), substitutes
        self._graph = graph
        self._start: list[Any] = [None]
        self._slots = {graph.index: 0}
        self._calls: list[tuple[Callable[..., Any], list[int], dict[str, int], int, Node]] = []
        absorbed = {node.args[1] for node in graph.nodes if _reads_image(node, graph)}
        for node in graph.nodes:
            if _is_only_read(node, graph):
                self._slots[node] = self._slot(node.example)
            elif node not in absorbed:
                op, args = _specialised(node, graph, runtime, substitutes)
                places = list(map(self._slot, args))
                named = {name: self._slot(value) for name, value in node.options.items()}
                self._slots[node] = self._slot(None)
                self._calls.append((op, places, named, self._slots[node], node))
        self._result = self._slots[graph.result]

    def _slot(self, value: Any) -> int:
        if type(value) is Node:
            return self._slots[value]
        self._start.append(value)
        return len(self._start) - 1

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        self._substitutes.follow_closures()
        if type(index) is not self._index_type or getattr(index, "ndim", None):
            return self._as_it_is(index)
        values, repeatable = self._start.copy(), True
        values[0] = index
        try:
            for op, places, named, place, node in self._calls:
                repeatable &= node.effect in _REPEATABLE
                if named:
                    options = {name: values[at] for name, at in named.items()}
                    values[place] = op(*[values[at] for at in places], **options)
                else:
                    values[place] = op(*[values[at] for at in places])
            return values[self._result]
        except Exception as error:
            if not repeatable:
                # Among this frame's variables, it tells the caller which file is at fault.
                path = self._path(values)  # noqa: F841
                add_note(error, f"Stoker: raised at {node.site}.")
                raise
        return self._as_it_is(index)

    def _path(self, values: list[Any]) -> Any:
        reads = (
            places
            for _, places, _, _, node in self._calls
            if node.effect is Effect.READ or _reads_image(node, self._graph)
        )
        return next((values[places[0]] for places in reads), None)


_REPEATABLE = (Effect.PURE, Effect.READ)


def _is_only_read(node: Node, graph: Graph) -> bool:
    """Whether a constant can be made once: nothing that could be written to comes of it."""
    if not (node.constant and graph.users[node]):
        return False
    return all(
        user.effect is Effect.PURE and (is_immutable(user.example) or _is_only_read(user, graph))
        for user in graph.users[node]
    )


def _reads_image(node: Node, graph: Graph) -> bool:
    return node.op is primitives.TRANSFORMS and reader_for(node.args[1], graph) is not None


def _specialised(
    node: Node, graph: Graph, runtime: Runtime, substitutes: Substitutes
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The function to call for a node, and its arguments."""
    function, args = node.function, node.args
    if node.op is primitives.TRANSFORMS:
        transforms, image = args
        if reader := reader_for(image, graph):
            return ReadingChain(reader, transforms, runtime), image.args[:1]
        return Chain(transforms, runtime.spot_check), (image,)
    if node.op is primitives.UNKNOWN_CALL:
        if function is operator.getitem and type(args[0]) is not Node:
            args = (substitutes.of(args[0]), *args[1:])
        return substitutes.of(function), args
    return (function.function if type(function) is primitives.OnImmutable else function), args
