"""Finds the pure steps that follow a file's reader, and puts one cached step in their place."""

import copy
import operator
import os
import sys
from typing import Any

from stoker.cache.cache import CacheClient, find_or_compute
from stoker.cache.identity import Identity
from stoker.cache.keys import Computation, stamp_of
from stoker.cache.scope import decoder_facts, scope_now
from stoker.compiler import graph as t
from stoker.compiler.batch.arrays import batch_step
from stoker.compiler.batch.image_files import Reader
from stoker.compiler.frontend.trace import Trace
from stoker.compiler.graph import Effect, Term
from stoker.compiler.sample.readers import cached_reader
from stoker.errors import Unsupported
from stoker.ops.image.program import CHANNELS
from stoker.ops.library import family_of, is_immutable
from stoker.state.kinds import is_image

# A step with no whole-batch form is cached too, if it makes the entry at most this much larger.
_GROWTH = 4
_PILLOW_LOADERS = (
    "torchvision.datasets.folder.pil_loader",
    "torchvision.datasets.folder.default_loader",
)


class Prefix:
    """A pure function of one file. It has its own copy of every constant."""

    def __init__(self, terms: list[Term], outputs: list[Term]) -> None:
        slots = {term: _Slot(number) for number, term in enumerate(terms, 1)}

        def frozen(value: Any) -> Any:
            return (
                slots[value]
                if type(value) is Term and value in slots
                else copy.deepcopy(t.example_of(value))
            )

        self._calls = [
            (term.op, list(map(frozen, term.args)), {n: frozen(v) for n, v in term.options.items()})
            for term in terms
        ]
        self._calls[0][1][0] = _Slot(0)
        self._outputs = [slots[term].number for term in outputs]
        self.names = [term.name.lstrip(".") or type(term.args[0]).__name__ for term in terms]
        facts = (self._calls, self._outputs, decoder_facts(" ".join(self.names)))
        about = ", ".join(name for name in self.names if name != "expect")
        self.computation = Computation.of(about, Identity(facts, {}).code)

    def compute(self, path: Any) -> Any:
        values = [path]
        for op, args, options in self._calls:
            arguments = [values[each.number] if type(each) is _Slot else each for each in args]
            named = {n: values[v.number] if type(v) is _Slot else v for n, v in options.items()}
            values.append(op(*arguments, **named))
        results = [values[number] for number in self._outputs]
        return results[0] if len(results) == 1 else tuple(results)

    def load(self, path: Any, cache_client: CacheClient | None) -> tuple[Any, bool]:
        """The value, and whether it came from the cache."""
        stamp = stamp_of(path).value if cache_client and type(path) is not int else None
        key = self.computation.key(os.fsencode(path), stamp) if stamp else None
        return find_or_compute(cache_client, key, lambda: self.compute(path))

    def __call__(self, path: Any) -> Any:
        cache_client = scope_now().cache_client
        value, hit = self.load(path, cache_client)
        if cache_client:
            cache_client.count(hit, not hit)
        return value


class _Slot:
    def __init__(self, number: int) -> None:
        self.number = number


def cache_prefixes(trace: Trace) -> None:
    for reader in [term for term in trace.terms if term.effect is Effect.READS]:
        _cache(trace, reader)
        trace.tidy()


def reader_for(term: Term) -> Reader | None:
    """How `Photos` can stand in for a term that gives an image to one run of transforms."""
    if term.effect is not Effect.READS or len(term.users) != 1 or not is_image(term.example):
        return None
    channels = CHANNELS.get(term.example.mode)
    if channels and term.name == "PIL.Image.open":
        return Reader(sys.modules["PIL.Image"].open, channels, converts=False)
    if not channels or type(term.op) is not Prefix:
        return None
    names = term.op.names
    is_stock = (len(names) == 1 and names[0] in _PILLOW_LOADERS) or getattr(
        term.op, "to_rgb", False
    )
    return Reader(term.op.compute, channels, True, None if is_stock else term.op.computation)


def _cache(trace: Trace, reader: Term) -> None:
    family = [reader]
    for term in trace.terms[trace.terms.index(reader) + 1 :]:
        follows = term.effect is Effect.PURE and term.name != "run" and not term.constant
        if follows and term.varying and set(term.varying) <= set(family) and _may_freeze(term):
            family.append(term)
    # Sizes and checks are kept beside the one large value.
    small = [term for term in family if is_immutable(term.example)]
    large = [term for term in family if term not in small]
    exits = [term for term in large if term is trace.result or not set(term.users) <= set(family)]
    cut = _best_cut([term for term in large if _covers(term, exits, large)])
    if cut is None and exits:
        reader.op = cached_reader(reader.op) or reader.op
        return
    after = [
        term for term in t.needed_for(exits, lambda x: x is cut or x not in large) if term in large
    ]
    after = [term for term in after if term is not cut]
    outputs = [cut] if cut and exits else []
    outputs += [
        s for s in small if s is trace.result or any(u in after or u not in family for u in s.users)
    ]
    inner = [term for term in family if term not in after]
    inside = set(t.needed_for(inner))
    try:
        prefix = Prefix([term for term in family if term in inside], outputs)
    except Unsupported:
        return
    is_converted = (
        len(family) == 2 and reader.name == "PIL.Image.open" and family[1].name == ".convert"
    )
    vars(prefix)["to_rgb"] = (
        is_converted and family[1].args[1:] == ("RGB",) and not family[1].options
    )
    for term in inside.intersection(family):
        for each in filter(t.is_constant, (*term.args, *term.options.values())):
            if not (type(each) is Term and each.derived):
                trace.depends.content(t.example_of(each))
    path, place = reader.args[0], trace.terms.index(reader)
    whole = outputs[0] if len(outputs) == 1 else Term(prefix, (), {}, reader.site, example=())
    whole.become("prefix", prefix, path)
    whole.effect, whole.site = Effect.READS, reader.site
    for number, output in enumerate(outputs if len(outputs) > 1 else ()):
        output.become("getitem", operator.getitem, whole, number)
        output.effect = Effect.PURE
    kept = [
        term
        for term in trace.terms[place:]
        if term not in inner or (term in outputs and term is not whole)
    ]
    trace.terms[place:] = [whole, *kept]


def _may_freeze(term: Term) -> bool:
    """Whether a `Prefix` may have a copy of its constants."""
    args = (vars(term.args[0]), *term.args[1:]) if term.op is t.invoke else term.args
    return all(map(t.may_copy, filter(t.is_constant, (*args, *term.options.values()))))


def _covers(cut: Term, exits: list[Term], large: list[Term]) -> bool:
    """Whether every large value that leaves the family can be made from `cut` and small ones."""
    return large[0] is cut or large[0] not in t.needed_for(
        exits, lambda x: x is cut or x not in large
    )


def _best_cut(candidates: list[Term]) -> Term | None:
    sized = [(term, size) for term in candidates if (size := _bytes(term.example))]
    if not sized:
        return None
    least, best = min(size for _, size in sized), sized[0][0]
    for term, size in sized:
        if size <= least or (
            size <= _GROWTH * least and not (batch_step(term) or term.name == "transform")
        ):
            best = term
    return best


def _bytes(value: Any) -> int:
    """0 if the cache could not give it back as it is."""
    if family_of(value) == "image" and type(value).__name__ == "Image":
        return int(value.height * value.width * len(value.getbands()))
    return int(value.nbytes) if family_of(value) in ("array", "tensor") else 0
