"""A trace, run for one sample at a time: cached and fused where it can be, else as it is."""

from collections.abc import Callable
from typing import Any

from stoker.compiler.dataset_plan import Runtime
from stoker.compiler.frontend.trace import Trace
from stoker.compiler.graph import Effect, Term, Unchanging
from stoker.compiler.passes.cached_reads import reader_for
from stoker.compiler.sample.chains import Chain, ReadingChain
from stoker.compiler.sample.substitute import Substitutes
from stoker.errors import add_note
from stoker.ops.library import is_immutable


class SampleProgram:
    """Stands in for the Dataset."""

    def __init__(
        self, dataset: Any, trace: Trace, runtime: Runtime, substitutes: Substitutes
    ) -> None:
        self._dataset, self._index_type = dataset, type(trace.index.example)
        self._as_it_is, self._substitutes = substitutes.getitem_of(dataset), substitutes
        self._start: list[Any] = [None]
        self._slots = {trace.index: 0}
        self._calls: list[tuple[Callable[..., Any], list[int], dict[str, int], int, Term]] = []
        absorbed = {
            term.args[1] for term in trace.terms if term.name == "run" and reader_for(term.args[1])
        }
        for term in trace.terms:
            if _is_only_read(term):
                self._slots[term] = self._slot(term.example)
            elif term not in absorbed:
                op, args = _specialised(term, runtime, substitutes)
                places = list(map(self._slot, args))
                named = {name: self._slot(value) for name, value in term.options.items()}
                self._slots[term] = self._slot(None)
                self._calls.append((op, places, named, self._slots[term], term))
        self._result = self._slots[trace.result]

    def _slot(self, value: Any) -> int:
        if type(value) is Term:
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
            for op, places, named, place, term in self._calls:
                repeatable &= term.effect in _REPEATABLE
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
                add_note(error, f"Stoker: raised at {term.site}, `{term.site.text}`.")
                raise
        return self._as_it_is(index)

    def _path(self, values: list[Any]) -> Any:
        reads = (places for _, places, _, _, term in self._calls if _reads(term))
        return next((values[places[0]] for places in reads), None)


_REPEATABLE = (Effect.PURE, Effect.READS)


def _is_only_read(term: Term) -> bool:
    """Whether a constant can be made once: nothing that could be written to comes of it."""
    return (
        term.constant
        and bool(term.users)
        and all(
            user.effect is Effect.PURE and (is_immutable(user.example) or _is_only_read(user))
            for user in term.users
        )
    )


def _reads(term: Term) -> bool:
    return term.effect is Effect.READS or (term.name == "run" and bool(reader_for(term.args[1])))


def _specialised(term: Term, runtime: Runtime, substitutes: Substitutes) -> tuple[Any, Any]:
    if term.name == "run":
        transforms, image = term.args
        if reader := reader_for(image):
            return ReadingChain(reader, transforms, runtime), image.args[:1]
        return Chain(transforms, runtime.spot_check), (image,)
    if term.effect is Effect.OPAQUE and term.name != "transform":
        first = [substitutes.of(each) for each in term.args[:1] if type(each) is not Term]
        is_lookup = getattr(term.op, "__name__", "") == "getitem" and first
        return substitutes.of(term.op), (*first, *term.args[1:]) if is_lookup else term.args
    return (term.op.op if type(term.op) is Unchanging else term.op), term.args
