"""The passes, in their order."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from stoker.compiler.frontend.trace import Trace
from stoker.compiler.graph import Graph
from stoker.compiler.passes.cached_reads import cache_reads
from stoker.compiler.passes.join_transforms import join_transforms
from stoker.compiler.passes.pandas_lookups import release_frames, replace_lookups


def optimise(trace: Trace) -> Trace:
    passes: list[Callable[[Graph], Graph]] = [
        join_transforms,
        partial(replace_lookups, guards=trace.guards),
        release_frames,
        partial(cache_reads, guards=trace.guards),
    ]
    graph = trace.graph
    graph.verify()
    for run in passes:
        graph = run(graph)
        graph.verify()
    return replace(trace, graph=graph)
