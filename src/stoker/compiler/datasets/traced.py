"""The plan for a Dataset whose `__getitem__` the user wrote."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset

from stoker.compiler.batch.images import are_small
from stoker.compiler.batch.program import BatchProgram
from stoker.compiler.dataset_plan import (
    ABSENT,
    DatasetPlan,
    Fill,
    Indices,
    InPlace,
    Runtime,
    guard_for,
)
from stoker.compiler.frontend.objects import class_attribute, is_readable
from stoker.compiler.frontend.trace import Trace, trace
from stoker.compiler.graph import Effect, Method, NoPlan, Term, example_of, invoke
from stoker.compiler.passes import pandas_lookups
from stoker.compiler.passes.cached_reads import Prefix, cache_prefixes, reader_for
from stoker.compiler.sample.chains import transform_steps
from stoker.compiler.sample.program import SampleProgram
from stoker.compiler.sample.substitute import Substitutes
from stoker.compiler.steps import AS_IS, CACHED, COMPILED, FUSED, Step
from stoker.errors import Unsupported
from stoker.ops.image.lookup import LookupTable
from stoker.ops.image.program import CHANNELS
from stoker.ops.image.rules import name_of, rule_for
from stoker.state.kinds import is_image
from stoker.state.snapshot import Snapshot
from stoker.state.walk import walk

_MAX_HELD_PLANS = 4
FAULT = "planning failed"


class TracedDataset(DatasetPlan):
    users = True

    def __init__(
        self, dataset: Any, index_type: type, recognise: Callable[[Any], DatasetPlan]
    ) -> None:
        super().__init__(dataset)
        self._index_type, self._recognise = index_type, recognise
        self._trace: Trace | None = None
        self._whole: BatchProgram | None = None
        self._gains = False
        try:
            self._plan()
        except Exception as error:
            # The plain path has no need of a plan, so no fault in making one may stop it.
            self.why = str(error) if isinstance(error, NoPlan) else f"{FAULT}: {error!r:.200}"
            self._trace, self._whole, self.outline = None, None, None
            self.unknown, self.caches, self._gains = True, False, False

    def _plan(self) -> None:
        found = self._trace = self._traced(rows_too=True)
        self.taken = list({(id(each.namespace), each.name): each for each in found.taken}.values())
        reads = [term for term in found.terms if term.effect is Effect.READS]
        self.caches = bool(reads)
        self._gains |= self.caches or any(term.name == "run" for term in found.terms)
        if found.first_unknown:
            self.why = f"{found.first_unknown} `{found.first_unknown.text}` is not known to be pure"
            return
        try:
            whole = self._whole = BatchProgram(found)
        except Unsupported as reason:
            self.why = str(reason)
            return
        self.outline, self.unknown, self.expensive = whole.outline, False, True
        self.random = any(term.effect is Effect.DRAWS for term in found.terms)
        self.words = sum(node.words for node in whole.pictures)
        for name in ("renders", "draws_alone", "gil_bound", "on_disk"):
            setattr(self, name, any(getattr(node, name) for node in whole.pictures))
        self.on_disk |= any(writer.origin and writer.origin.on_disk for writer in whole.writers)
        paths = [example_of(term.args[0]) for term in reads if not reader_for(term)]
        slow_reader = any(
            "dcmread" in name or "numpy.load" in name for term in reads for name in _names(term)
        )
        self.gil_bound |= bool(whole.slow) or slow_reader or bool(paths and are_small(paths))

    def _traced(self, rows_too: bool) -> Trace:
        found = trace(self.dataset, self._index_type)
        self._gains |= pandas_lookups.simplify(found, rows_too and not found.first_unknown)
        cache_prefixes(found)
        return found

    def depends_on(self) -> list[Any]:
        return self._trace.depends_on if self._trace else []

    def signature(self) -> Hashable:
        assert self._whole and self._trace
        names = tuple(term.name for term in self._trace.terms)
        return (
            type(self.dataset).__name__,
            names,
            *(writer.signature() for writer in self._whole.writers),
        )

    def fill(self, fill: Fill, outs: Sequence[Any], words: int) -> None:
        self._whole.fill(fill, outs, words)  # type: ignore[union-attr]

    def tables(self) -> list[LookupTable | None]:
        assert self._whole
        return [writer.table() for writer in self._whole.writers]

    def in_place(self, indices: Indices) -> list[InPlace | None]:
        assert self._whole
        return self._whole.in_place(indices)

    def stand_in(self, runtime: Runtime) -> Any:
        substitutes = self._substitutes(runtime)
        if self._trace and self._gains:
            with suppress(NoPlan):
                # Its samples reach a collate_fn, which must not be given the plan's own arrays.
                found = self._trace if self._trace.first_unknown else self._traced(rows_too=False)
                return SampleProgram(self.dataset, found, runtime, substitutes)
        getitem = substitutes.getitem_of(self.dataset)
        is_own = getattr(getitem, "__func__", None) in (
            None,
            class_attribute(type(self.dataset), "__getitem__"),
        )
        return self.dataset if is_own else _AsItIs(self.dataset, getitem, substitutes)

    def _substitutes(self, runtime: Runtime | None) -> Substitutes:
        self._inner: list[DatasetPlan] = []

        def inner(dataset: Any) -> Any:
            if dataset is self.dataset or isinstance(dataset, IterableDataset):
                return None
            held = _Held(dataset, self._recognise, runtime or Runtime.idle())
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
            steps = [Step(name, "opaque" if self.unknown else "pure", AS_IS, why or "")]
            steps += [Step(reader, "pure", CACHED) for reader in sorted(substitutes.readers)]
            inner = (
                step for node in self._inner for step in node.steps("it is asked for one sample")
            )
            steps += dict.fromkeys(inner)
            fused = Step("known transforms", "random", FUSED, "fused only where given a PIL image")
            return steps + [fused] * substitutes.fuses
        own = Step(name, "pure", FUSED if why else COMPILED, why or "")
        terms = (step for term in self._trace.terms for step in self._steps_of(term, not why))
        return [own, *dict.fromkeys(terms)]

    def _steps_of(self, term: Term, whole: bool) -> list[Step]:
        assert self._trace
        if term.effect is Effect.READS:
            return [
                Step(
                    term.op.computation.about if type(term.op) is Prefix else term.name,
                    "pure",
                    CACHED,
                )
            ]
        if term.name == "run":
            transforms, image = term.args
            channels = CHANNELS.get(image.example.mode, 3) if is_image(image.example) else 3
            known = is_image(image.example)
            return transform_steps(transforms, channels, whole, bool(reader_for(image)), known)
        if term.name == "transform":
            kind: Any = "random" if rule_for(term.args[0]).random else "pure"
            how, why = (COMPILED, "") if whole else (AS_IS, "it is not given a PIL image")
            return [Step(name_of(term.args[0]), kind, how, why)]
        if term.effect is Effect.OPAQUE:
            return [Step(_label(term), "opaque", AS_IS, self._why_opaque(term))]
        if whole and self._whole and term in self._whole.slow:
            return [
                Step(f"{term.site} `{term.site.text}`", "pure", AS_IS, "it has no whole-batch form")
            ]
        return []

    def _why_opaque(self, term: Term) -> str:
        called = term.args[0] if term.op is invoke else term.op
        functions = (
            called,
            getattr(called, "__func__", None),
            class_attribute(type(called), "__call__"),
        )
        helpers = self._trace.helpers.items() if self._trace else ()
        return next(
            (why for f, why in helpers if any(f is each for each in functions)), "no rule covers it"
        )


def _label(term: Term) -> str:
    is_transform = class_attribute(type(term.op), "__call__") is not ABSENT and not hasattr(
        term.op, "__name__"
    )
    if is_transform and type(term.op) is not Method:
        return name_of(term.op)
    return f"{term.site} `{term.site.text}`"


def _names(term: Term) -> list[str]:
    return term.op.names if type(term.op) is Prefix else [term.name]


class _Held:
    """A Dataset inside the user's, whose attributes the outer one may set before each sample."""

    def __init__(
        self, dataset: Any, recognise: Callable[[Any], DatasetPlan], runtime: Runtime
    ) -> None:
        self._dataset, self._recognise, self._runtime = dataset, recognise, runtime
        self.plans: list[tuple[DatasetPlan, Snapshot, Any]] = []
        self._plan()

    def _plan(self) -> Any:
        node = self._recognise(self._dataset)
        self.plans.append((node, guard_for(node), node.stand_in(self._runtime)))
        return self.plans[-1][2]

    def __getitem__(self, index: Any) -> Any:
        for _, guard, stand_in in self.plans:
            if not guard.change():
                return stand_in[index]
        return (self._plan() if len(self.plans) < _MAX_HELD_PLANS else self._dataset)[index]


class _AsItIs:
    def __init__(
        self, dataset: Any, getitem: Callable[[Any], Any], substitutes: Substitutes
    ) -> None:
        self._dataset, self._getitem, self._substitutes = dataset, getitem, substitutes

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        self._substitutes.follow_closures()
        return self._getitem(index)
