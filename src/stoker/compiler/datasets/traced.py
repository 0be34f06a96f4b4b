"""The plan for a Dataset whose `__getitem__` the user wrote."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset

from stoker.compiler import primitives
from stoker.compiler.batch.context import SubBatch
from stoker.compiler.batch.image_files import are_small
from stoker.compiler.batch.pictures import reader_for
from stoker.compiler.batch.program import BatchProgram
from stoker.compiler.cached_read import CachedRead
from stoker.compiler.dataset_plan import DatasetPlan, Indices, InPlace, Runtime, Traits, guard_for
from stoker.compiler.frontend.objects import class_attribute, is_readable
from stoker.compiler.frontend.trace import Trace, trace
from stoker.compiler.frontend.tracer import CannotTrace
from stoker.compiler.graph import NO_EXAMPLE, Graph, Node, example_of
from stoker.compiler.passes.pipeline import optimise
from stoker.compiler.sample.chains import transform_steps
from stoker.compiler.sample.program import SampleProgram
from stoker.compiler.sample.substitute import Substitutes
from stoker.compiler.steps import AS_IS, CACHED, COMPILED, FUSED, Step
from stoker.errors import Unsupported
from stoker.ops.image.lookup import LookupTable
from stoker.ops.image.program import CHANNELS
from stoker.ops.image.rules import name_of
from stoker.ops.op import Decoding, Effect, Op
from stoker.ops.table import function_records
from stoker.ops.values import Family, family_of
from stoker.state.kinds import is_image
from stoker.state.snapshot import Snapshot
from stoker.state.walk import walk

_MAX_HELD_PLANS = 4
_MOSTLY_PYTHON = (Decoding.RAW, Decoding.LAZY_DICOM)
FAULT = "planning failed"


class TracedDataset(DatasetPlan):
    traits = Traits(unknown=True, traced=True)

    def __init__(
        self, dataset: Any, index_type: type, recognise: Callable[[Any], DatasetPlan]
    ) -> None:
        super().__init__(dataset)
        self._index_type, self._recognise = index_type, recognise
        self._trace: Trace | None = None
        self._whole: BatchProgram | None = None
        self._gains = False  # whether the graph is faster than the function for single samples too
        try:
            self._plan()
        except Exception as error:
            # The plain path has no need of a plan, so no fault in making one may stop it.
            self.why = str(error) if isinstance(error, CannotTrace) else f"{FAULT}: {error!r:.200}"
            self._trace, self._whole, self.schema = None, None, None
            self.traits, self._gains = TracedDataset.traits, False

    def _plan(self) -> None:
        found = self._trace = self._traced(with_rows=True)
        graph = found.graph
        self.bindings = list(found.guards.bindings.values())
        self.traits |= Traits(caches=bool(graph.reads))
        self._gains |= bool(graph.reads) or any(n.op is primitives.TRANSFORMS for n in graph.nodes)
        if found.first_unknown:
            first = next(node for node in graph.nodes if node.effect is Effect.UNKNOWN)
            self.why = f"{found.first_unknown}: {first.label} is not known to be pure"
            return
        try:
            whole = self._whole = BatchProgram(found)
        except Unsupported as reason:
            self.why = str(reason)
            return
        paths = [example_of(node.args[0]) for node in graph.reads if not reader_for(node, graph)]
        in_python = any(_reader_of(node).decoding in _MOSTLY_PYTHON for node in graph.reads)
        self.schema = whole.schema
        self.traits = Traits(
            traced=True,
            random=any(node.effect is Effect.DRAW for node in graph.nodes),
            on_disk=any(writer.origin and writer.origin.on_disk for writer in whole.writers),
            caches=bool(graph.reads),
            gil_bound=bool(whole.slow) or in_python or bool(paths and are_small(paths)),
            threaded=any(node.op.threaded for node in graph.nodes),
            expensive=True,
        )
        # At most one of them draws.
        for images in whole.images.values():
            self.traits |= images.traits

    def _traced(self, with_rows: bool) -> Trace:
        found = trace(self.dataset, self._index_type)
        faster = optimise(found, with_rows and not found.first_unknown)
        self._gains |= _frame_lookups(faster.graph) < _frame_lookups(found.graph)
        return faster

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

    def stand_in(self, runtime: Runtime) -> Any:
        substitutes = self._substitutes(runtime)
        if self._trace and self._gains:
            with suppress(CannotTrace):
                # Its samples reach a collate_fn, which must not be given the plan's own arrays.
                found = self._trace if self._trace.first_unknown else self._traced(with_rows=False)
                return SampleProgram(self.dataset, found.graph, runtime, substitutes)
        getitem = substitutes.getitem_of(self.dataset)
        original = class_attribute(type(self.dataset), "__getitem__")
        is_unchanged = getattr(getitem, "__func__", original) is original
        return self.dataset if is_unchanged else _Substituted(self.dataset, getitem, substitutes)

    def _substitutes(self, runtime: Runtime | None) -> Substitutes:
        self._inner: list[DatasetPlan] = []

        def inner(dataset: Any) -> Any:
            if dataset is self.dataset or isinstance(dataset, IterableDataset):
                return None
            held = _InnerDataset(dataset, self._recognise, runtime or Runtime.idle())
            self._inner.append(held.plans[0][0])
            return None if held.plans[0][2] is dataset else held

        function = class_attribute(type(self.dataset), "__getitem__")
        readable = is_readable(function, type(self.dataset).__module__.partition(".")[0])
        return Substitutes(
            self.dataset,
            lambda: walk(dataset=self.dataset).names if readable else set(),
            runtime,
            inner,
        )

    def steps(self, why: str | None) -> list[Step]:
        name, why = f"{type(self.dataset).__name__}[i]", why and (self.why or why)
        if not (self._trace and (self._gains or not why)):
            substitutes = self._substitutes(None)
            substitutes.getitem_of(self.dataset)
            steps = [Step(name, "opaque" if self.traits.unknown else "pure", AS_IS, why or "")]
            covered = "cached only where a rule covers its arguments"
            steps += [Step(name, "pure", CACHED, covered) for name in sorted(substitutes.readers)]
            inner = (
                step for plan in self._inner for step in plan.steps("it is asked for one sample")
            )
            steps += dict.fromkeys(inner)
            fused = Step("known transforms", "random", FUSED, "fused only where given a PIL image")
            return steps + [fused] * substitutes.fuses
        own = Step(name, "pure", FUSED if why else COMPILED, why or "")
        nodes = (step for node in self._trace.graph.nodes for step in self._steps_of(node, not why))
        # One row for a line, with the reason of its first call.
        first: dict[tuple[str, str], Step] = {}
        for step in nodes:
            first.setdefault((step.name, step.how), step)
        return [own, *first.values()]

    def _steps_of(self, node: Node, whole: bool) -> list[Step]:
        assert self._trace
        function = node.function
        if node.effect is Effect.READ:
            if type(function) is CachedRead:
                return [Step(function.computation.about, "pure", CACHED)]
            if node.op.decoding is Decoding.RAW:
                return [Step(node.op.target, "pure", AS_IS, "its result is not cached")]
            return [Step(node.op.target, "pure", CACHED)]
        if whole and self._whole and node in self._whole.images:
            return self._whole.images[node].steps(None)
        if node.op is primitives.TRANSFORMS:
            transforms, image = node.args
            known, from_files = is_image(image.example), bool(reader_for(image, self._trace.graph))
            channels = CHANNELS.get(image.example.mode, 3) if known else 3
            sizes = [image.example.size[::-1]] if from_files else []
            return transform_steps(transforms, channels, sizes, known)
        if node.op.image:
            how, why = (COMPILED, "") if whole else (AS_IS, "it is not given a PIL image")
            return [Step(node.op.name, "random" if node.op.image.random else "pure", how, why)]
        if node.effect is Effect.UNKNOWN:
            is_transform = callable(function) and not _is_named(function)
            name = name_of(function) if is_transform else str(node.site)
            return [Step(name, "opaque", AS_IS, self._why_unknown(node))]
        if whole and self._whole and node in self._whole.slow:
            return [Step(str(node.site), "pure", AS_IS, "it has no whole-batch form")]
        return []

    def _why_unknown(self, node: Node) -> str:
        called = node.function
        bodies = [called, getattr(called, "__func__", None)]
        bodies.append(class_attribute(type(called), "__call__"))
        reasons = self._trace.not_inlined.items() if self._trace else ()
        found = (why for function, why in reasons if any(function is each for each in bodies))
        is_known = bool(function_records(called)) or node.op is not primitives.UNKNOWN_CALL
        if is_known and any(each.example is NO_EXAMPLE for each in node.inputs):
            return "its input is random or comes from unknown code"
        if function_records(called):
            return f"no rule covers {node.label} with these arguments"
        return next(found, f"no rule covers {node.label if _is_named(called) else 'it'}")


def _is_named(function: object) -> bool:
    return hasattr(function, "__name__") or type(function).__module__ == primitives.__name__


def _reader_of(node: Node) -> Op:
    return node.function.reader if type(node.function) is CachedRead else node.op


def _frame_lookups(graph: Graph) -> int:
    return sum(
        family_of(example_of(node.args[0])) is Family.PANDAS for node in graph.nodes if node.args
    )


class _InnerDataset:
    """A Dataset inside the user's, whose attributes the outer one may set before each sample."""

    def __init__(
        self, dataset: Any, recognise: Callable[[Any], DatasetPlan], runtime: Runtime
    ) -> None:
        self._dataset, self._recognise, self._runtime = dataset, recognise, runtime
        self.plans: list[tuple[DatasetPlan, Snapshot, Any]] = []
        self._plan()

    def _plan(self) -> Any:
        plan = self._recognise(self._dataset)
        self.plans.append((plan, guard_for(plan), plan.stand_in(self._runtime)))
        return self.plans[-1][2]

    def __getitem__(self, index: Any) -> Any:
        for _, guard, stand_in in self.plans:
            if not guard.change():
                return stand_in[index]
        return (self._plan() if len(self.plans) < _MAX_HELD_PLANS else self._dataset)[index]


class _Substituted:
    """A Dataset whose own code runs, with cached readers and fused transforms."""

    def __init__(
        self, dataset: Any, getitem: Callable[[Any], Any], substitutes: Substitutes
    ) -> None:
        self._dataset, self._getitem, self._substitutes = dataset, getitem, substitutes

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        self._substitutes.follow_closures()
        return self._getitem(index)
