"""The plan for a Dataset whose `__getitem__` the user wrote."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from stoker.compiler.batch.context import SubBatch
from stoker.compiler.batch.image_files import are_small
from stoker.compiler.batch.pictures import reader_for
from stoker.compiler.batch.program import BatchProgram
from stoker.compiler.cached_read import CachedRead
from stoker.compiler.dataset_plan import DatasetPlan, Indices, InPlace, Traits
from stoker.compiler.frontend.trace import Trace, trace, with_other_download
from stoker.compiler.frontend.tracer import CannotTrace
from stoker.compiler.graph import Node, example_of
from stoker.compiler.passes.pipeline import optimise
from stoker.compiler.primitives import CONTENTS
from stoker.compiler.steps import AS_IS, CACHED, COMPILED, FROM_SHARD, Step
from stoker.errors import Unsupported
from stoker.ops.image.lookup import LookupTable
from stoker.ops.op import Decoding, Effect, Op

_MOSTLY_PYTHON = (Decoding.RAW, Decoding.LAZY_DICOM)
FAULT = "planning failed"


class TracedDataset(DatasetPlan):
    traits = Traits(unknown=True, traced=True)

    def __init__(self, dataset: Any, index_type: type) -> None:
        super().__init__(dataset)
        self._index_type = index_type
        self._trace: Trace | None = None
        self._whole: BatchProgram | None = None
        try:
            # What the library calls warn of is for the samples themselves to say.
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                self._plan()
        except Exception as error:
            # The plain path has no need of a plan, so no fault in making one may stop it.
            self.why = str(error) if isinstance(error, CannotTrace) else f"{FAULT}: {error!r:.200}"
            self._trace, self._whole, self.schema = None, None, None
            self.traits = TracedDataset.traits

    def _first_trace(self) -> Trace:
        return trace(self.dataset, self._index_type)

    def _plan(self) -> None:
        found = self._trace = optimise(self._first_trace())
        graph = found.graph
        self.bindings = list(found.guards.bindings.values())
        for node in graph.reads:
            is_cached = type(node.function) is CachedRead or reader_for(node, graph)
            if not (is_cached or node.op.decoding is Decoding.RAW):
                raise CannotTrace(f"{node.site}: no one value holds all that is used of the file")
        try:
            whole = self._whole = BatchProgram(found)
        except Unsupported as reason:
            self.why = str(reason)
            return
        paths = [example_of(node.args[0]) for node in graph.reads if not reader_for(node, graph)]
        in_python = any(_reader_of(node).decoding in _MOSTLY_PYTHON for node in graph.reads)
        downloads = any(node.op.body for node in graph.nodes)
        if downloads and not self._is_of_any_photo(whole):
            raise CannotTrace("what it gives depends on the size or the kind of its download")
        fetches = any(node.effect is Effect.FETCH for node in graph.nodes)
        self.schema = whole.schema
        self.traits = Traits(
            traced=True,
            random=any(node.effect is Effect.DRAW for node in graph.nodes),
            on_disk=any(writer.origin and writer.origin.on_disk for writer in whole.writers),
            caches=bool(graph.reads) or fetches,
            fetches=fetches,
            downloads=downloads,
            gil_bound=bool(whole.slow) or in_python or bool(paths and are_small(paths)),
            threaded=any(node.op.threaded for node in graph.nodes),
            expensive=True,
        )
        # At most one of them draws.
        for images in whole.images.values():
            self.traits |= images.traits

    def _is_of_any_photo(self, whole: BatchProgram) -> bool:
        """The trace has only made up what a download gives, so nothing may rest on that."""
        other = optimise(trace(self.dataset, self._index_type, with_other_download))
        is_opened = any(node.op is CONTENTS for node in other.graph.nodes)
        return is_opened and repr(BatchProgram(other).schema) == repr(whole.schema)

    def depends_on(self) -> list[Any]:
        return list(self._trace.guards.objects.values()) if self._trace else []

    def signature(self) -> Hashable:
        assert self._whole and self._trace
        names = tuple(node.op.target for node in self._trace.graph.nodes)
        return (
            type(self.dataset).__name__,
            names,
            *(writer.signature() for writer in self._whole.writers),
        )

    def fill(self, batch: SubBatch, outs: Sequence[Any], words: int) -> None:
        self._whole.fill(batch, outs, words)  # type: ignore[union-attr]

    def tables(self) -> list[LookupTable | None]:
        assert self._whole
        return [writer.table() for writer in self._whole.writers]

    def in_place(self, indices: Indices) -> list[InPlace | None]:
        assert self._whole
        return self._whole.in_place(indices)

    def steps(self, why: str | None) -> list[Step]:
        if why or not self._trace:
            return super().steps(why)
        nodes = (step for node in self._trace.graph.nodes for step in self._steps_of(node))
        # One row for a line, with the reason of its first call.
        first: dict[tuple[str, str], Step] = {}
        for step in nodes:
            first.setdefault((step.name, step.how), step)
        return [self._own_step(None), *first.values()]

    def _steps_of(self, node: Node) -> list[Step]:
        assert self._whole
        if node.op.body:
            return [Step(f"{node.op.package}.{node.op.name}", "pure", CACHED)]
        if node.effect is Effect.FETCH:
            return [Step(FROM_SHARD, "pure", AS_IS, "it has no whole-batch form")]
        if node.effect is Effect.READ:
            if type(node.function) is CachedRead:
                return [Step(node.function.computation.about, "pure", CACHED)]
            if node.op.decoding is Decoding.RAW:
                return [Step(node.op.target, "pure", AS_IS, "its result is not cached")]
            return [Step(node.op.target, "pure", CACHED)]
        if node in self._whole.images:
            return self._whole.images[node].steps(None)
        if node.op.image:
            return [Step(node.op.name, "random" if node.op.image.random else "pure", COMPILED)]
        if node in self._whole.slow:
            return [Step(str(node.site), "pure", AS_IS, "it has no whole-batch form")]
        return []


def _reader_of(node: Node) -> Op:
    return node.function.reader if type(node.function) is CachedRead else node.op
