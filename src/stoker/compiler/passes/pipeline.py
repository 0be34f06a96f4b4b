"""The passes, in their order."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from stoker.compiler.frontend.trace import Trace
from stoker.compiler.graph import Graph, Site
from stoker.compiler.passes.cached_reads import cache_reads
from stoker.compiler.passes.join_transforms import join_transforms
from stoker.compiler.passes.pandas_lookups import release_frames, replace_lookups
from stoker.ops.op import Effect


def optimise(trace: Trace, with_rows: bool) -> Trace:
    """`with_rows` allows arrays of the plan's own making for a frame's rows."""
    passes: list[Callable[[Graph], Graph]] = [
        join_transforms,
        partial(replace_lookups, guards=trace.guards, with_rows=with_rows),
        release_frames,
        partial(cache_reads, guards=trace.guards),
    ]
    graph = trace.graph
    graph.verify()
    for run in passes:
        graph = run(graph)
        graph.verify()
    if _unknown_calls(graph) != _unknown_calls(trace.graph):
        raise AssertionError(f"a pass has dropped or moved an unknown call\n{graph}")
    return replace(trace, graph=graph)


def _unknown_calls(graph: Graph) -> list[Site]:
    unknown = (node for node in graph.nodes if node.effect is Effect.UNKNOWN)
    return [node.site for node in unknown if node.op.effect is Effect.UNKNOWN]
