"""Traces a Dataset's `__getitem__` into a graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from stoker.compiler.frontend.calls import Calls
from stoker.compiler.frontend.objects import class_attribute, is_readable
from stoker.compiler.frontend.syntax import CannotInline, Inliner
from stoker.compiler.frontend.tracer import BadExample, CannotTrace
from stoker.compiler.graph import Graph, Node, Site, example_of
from stoker.compiler.guards import Guards

_MAX_NOT_INLINED = 8


@dataclass(frozen=True)
class Trace:
    graph: Graph
    guards: Guards
    length: Callable[[], int]  # only a hint, for choosing examples; 0 if it is not known
    first_unknown: Site | None
    not_inlined: dict[object, str]  # the helpers that are called as they are, and why


def trace(dataset: object, index_type: type = int) -> Trace:
    """It runs library code on one sample, and none of the user's. It may raise `CannotTrace`."""
    package = type(dataset).__module__.partition(".")[0]
    if not is_readable(class_attribute(type(dataset), "__getitem__"), package):
        raise CannotTrace(f"no rule covers {type(dataset).__name__}.__getitem__")
    not_inlined: dict[object, str] = {}
    length, examples = partial(_length, dataset, package), [0]
    while True:
        index = (torch.tensor if index_type is torch.Tensor else index_type)(examples[0])
        tracer = Calls(index, package, not_inlined, Inliner())
        try:
            graph = _follow(tracer, dataset)
            return Trace(graph, tracer.guards, length, tracer.first_unknown, not_inlined)
        except BadExample:
            if examples == [0]:
                count = length() or 3
                examples = list(dict.fromkeys((0, count // 2, count - 1)))
            if not (examples := examples[1:]):
                raise
        except CannotInline as failure:
            if len(not_inlined) == _MAX_NOT_INLINED:
                raise CannotTrace(failure.reason) from None
            not_inlined[failure.function] = failure.reason
        except CannotTrace as reason:
            # What a helper could not follow is often why its caller cannot go on.
            raise CannotTrace(next(iter(not_inlined.values()), str(reason))) from None
        except Exception as error:
            raise CannotTrace(f"{tracer.site}: {error!r:.80}") from None


def _length(dataset: object, package: str) -> int:
    try:
        length = example_of(Calls(0, package, {}, Inliner()).call(len, (dataset,), {}))
    except Exception:
        return 0
    return max(length, 0) if type(length) is int else 0


def _follow(tracer: Calls, dataset: object) -> Graph:
    function = tracer.lookups.on_class(type(dataset), "__getitem__")
    result = tracer.lift(tracer.inline(function, (dataset, tracer.index), {}), escapes=True)
    if type(result) is not Node:
        tracer.refuse("it returns the same value for every index")
    if tracer.first_unknown and (name := tracer.lookups.shared_with(tracer.unknown)):
        tracer.site = tracer.first_unknown
        tracer.refuse(f"unknown code could change {name}, which __getitem__ reads too")
    tracer.guards.fact(torch.get_default_dtype)
    tracer.guards.names(tracer.lookups.bindings)
    for instance in tracer.lookups.instances.values():
        tracer.guards.identity(instance)
    return Graph(tracer.index, tuple(tracer.nodes), result).rewrite({})
