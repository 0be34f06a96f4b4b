"""Traces a Dataset's `__getitem__` into a graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from stoker.compiler.frontend.calls import Calls
from stoker.compiler.frontend.objects import class_attribute, is_readable
from stoker.compiler.frontend.syntax import Inliner
from stoker.compiler.frontend.tracer import BadExample, CannotTrace, Value
from stoker.compiler.graph import Graph, Node, example_of
from stoker.compiler.guards import Guards


@dataclass(frozen=True)
class Trace:
    graph: Graph
    guards: Guards
    length: Callable[[], int]  # only a hint, for choosing examples; 0 if it is not known


def trace(
    dataset: object, index_type: type = int, follow: Callable[[Calls, Any], Value] | None = None
) -> Trace:
    """It runs library code on one sample, and none of the user's. It may raise `CannotTrace`.

    `follow` stands in for the source of `__getitem__`.
    """
    package = type(dataset).__module__.partition(".")[0]
    if not (follow or is_readable(class_attribute(type(dataset), "__getitem__"), package)):
        raise CannotTrace(f"no rule covers {type(dataset).__name__}.__getitem__")
    length, examples = partial(_length, dataset, package), [0]
    while True:
        index = (torch.tensor if index_type is torch.Tensor else index_type)(examples[0])
        tracer = Calls(index, package, Inliner())
        try:
            graph = _graph_of(tracer, (follow or _inline)(tracer, dataset))
            return Trace(graph, tracer.guards, length)
        except BadExample:
            if examples == [0]:
                count = length() or 3
                examples = list(dict.fromkeys((0, count // 2, count - 1)))
            if not (examples := examples[1:]):
                raise
        except CannotTrace:
            raise
        except Exception as error:
            raise CannotTrace(f"{tracer.site}: {error!r:.80}") from None


def _length(dataset: object, package: str) -> int:
    try:
        length = example_of(Calls(0, package, Inliner()).call(len, (dataset,), {}))
    except Exception:
        return 0
    return max(length, 0) if type(length) is int else 0


def with_other_download(tracer: Calls, dataset: object) -> Value:
    """A `follow` for which a download is a photo of another size than usual."""
    tracer.download_size = (500, 700)
    return _inline(tracer, dataset)


def _inline(tracer: Calls, dataset: object) -> Value:
    function = tracer.lookups.on_class(type(dataset), "__getitem__")
    return tracer.inline(function, (dataset, tracer.index), {})


def _graph_of(tracer: Calls, sample: Value) -> Graph:
    result = tracer.lift(sample, escapes=True)
    if type(result) is not Node:
        tracer.refuse("it returns the same value for every index")
    tracer.guards.fact(torch.get_default_dtype)
    tracer.guards.names(tracer.lookups.bindings)
    for instance in tracer.lookups.instances.values():
        tracer.guards.identity(instance)
    return Graph(tracer.index, tuple(tracer.nodes), result).rewrite({})
