"""Turns each operation into a value, if it is the same for every sample, or else into a term."""

import copy
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from stoker.compiler import graph as t
from stoker.compiler.frontend.dependencies import Dependencies
from stoker.compiler.frontend.folding import depend_on_constants, fold
from stoker.compiler.frontend.objects import Lookups
from stoker.compiler.graph import UNKNOWN, Effect, NoPlan, Site, Term, example_of, is_constant
from stoker.ops.library import Known, family_of, is_immutable, known_functions

_MAX_TERMS = 1500
# Their result's type, shape and dtype follow from their arguments'.
_SHAPELY = {
    *("add", "sub", "mul", "truediv", "torch.tensor", "torch.from_numpy", "numpy.array"),
    *(".astype", ".float", ".long", ".reshape", ".view", ".permute", ".transpose", ".numpy"),
    *(".unsqueeze", ".squeeze", ".copy", ".clone"),
}
_FORM = ("shape", "ndim", "dtype", "iloc", "loc", "at", "iat")
_CASTS = {".float", ".double", ".half", ".long", ".int", ".to", ".type", "torch.as_tensor"}


class Bag:
    """A list or dict that the function made. Once unknown code has had it, `term` stands for it."""

    def __init__(self, items: Any) -> None:
        self.items = items
        self.term: Term | None = None


class Items(tuple[Any, ...]):
    """A tuple that the function made."""


class BadExample(NoPlan):
    """The index that was tried fails. Another may not."""


class Tracer:
    def __init__(self, index: int) -> None:
        self.lookups, self.functions = Lookups(), known_functions()
        self.depends = Dependencies()
        self.site = Site("", 0)
        self.index = Term(int, (), {}, self.site, "index", example=index, fixed=True)
        self.terms: list[Term] = []
        self.unknown: list[Any] = []  # the objects that unknown code is, or is given
        self.first_unknown: Site | None = None

    def refuse(self, cause: str, advice: str = "", error: type[NoPlan] = NoPlan) -> NoReturn:
        raise error(f"{self.site} `{self.site.text}`: {cause}" + (f". {advice}" if advice else ""))

    def pure(self, known: Known, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """An allow-listed operation. It is opaque if what it is given may hide unknown code."""
        if not all(map(self.is_plain, (*args, *options.values()))):
            return self.opaque(op, *args, **options)
        return self.trusted(known, op, args, options)

    def trusted(self, known: Known, op: Any, args: Any, options: dict[str, Any]) -> Any:
        term = self._term(known.name, op, args, options, escapes=False)
        term.effect = Effect.READS if known.reads else Effect.PURE
        term.constant = not known.reads and not term.varying
        try:
            term.example = term.call(example_of)
        except Exception as error:
            self.refuse(f"it raises {error!r:.80}", error=NoPlan if term.constant else BadExample)
        if known.reads and family_of(term.example) not in ("array", "tensor", "image", "dicom"):
            self.refuse("it does not give an image or an array", error=BadExample)
        if term.constant:
            measures = known.name == "builtins.len" or (
                known.name == "getattr" and args[1] in _FORM
            )
            if not measures or type(args[0]) in (list, dict):
                self.lookups.containers += [
                    each for each in term.args if type(each) is not Term and not is_immutable(each)
                ]
            term.constant = fold(term, known.aliases, self.depends)
            if term.constant and is_immutable(term.example):
                return term.example
        term.owner = self._owner(term) if known.aliases else term
        if not (term.constant or known.reads):
            term.per_batch = all(each.per_batch for each in term.varying)
        is_steady = term.constant or depend_on_constants(term, self.depends)
        term.fixed = is_steady and not term.per_batch and _is_fixed(term)
        return self._keep(term)

    def opaque(self, op: Any, /, *args: Any, **options: Any) -> Term:
        term = self._term("", op, args, options, escapes=True)
        term.effect, term.owner = Effect.OPAQUE, term
        self.first_unknown = self.first_unknown or self.site
        self.unknown.append(op)
        # It can reach its arguments, what they hold, and the Dataset's data that they lie in.
        for given in t.needed_for(
            [term], stop=lambda each: each is not term and not _leads_on(each)
        ):
            if given is term or _leads_on(given):
                values = (*given.args, *given.options.values())
                self.unknown += [each for each in values if type(each) is not Term]
            if given is not term and not is_immutable(given.example):
                for alias in self.terms:
                    if alias.owner is given.owner and not is_immutable(alias.example):
                        alias.exposed, alias.fixed = True, False
                given.exposed, given.fixed = True, False
        return self._keep(term)

    def transform(self, transform: Any, random: bool, value: Any) -> Term:
        """One of torchvision's, with a rule."""
        value = self.lift(value, escapes=False)
        self.depends.content(transform)
        drawn = type(value) is Term and value.effect is Effect.DRAWS
        in_place = vars(transform).get("inplace") and not (type(value) is Term and value.owner)
        if in_place or not (
            drawn or (self.is_plain(value) and family_of(example_of(value)) in _PICTURES)
        ):
            term = self.opaque(t.invoke, transform, value)
            self.unknown = [each for each in self.unknown if each is not transform]
        elif random or drawn or vars(transform).get("inplace"):
            term = self._keep(self._term("", t.invoke, (transform, value), {}, escapes=False))
            term.effect, term.owner = Effect.DRAWS, value.owner if type(value) is Term else None
            if vars(transform).get("inplace"):
                self._overwrite(value)
        else:
            term = self.trusted(Known("", aliases=True), t.invoke, (transform, value), {})
        term.name = "transform"
        return term

    def in_place(self, name: str, op: Any, target: Any, *args: Any) -> Any:
        """`op(target, *args)` writes to `target`, and returns it."""
        if not all(map(self.is_plain, (target, *args))):
            if type(target) is not Term:
                self.refuse("it writes to the Dataset's own data")
            return self.opaque(op, target, *args)
        if type(target) is not Term or not target.owner:
            self.refuse("it writes to the Dataset's own data", "Make a copy first")
        if family_of(target.example) not in ("array", "tensor"):
            self.refuse(f"it changes a {type(target.example).__name__} in place")
        result = self.trusted(Known(name), OnCopy(op), (target, *args), {})
        self._overwrite(target, but=result)
        return result

    def is_plain(self, value: Any) -> bool:
        if type(value) is Bag:
            inner = value.items.values() if type(value.items) is dict else value.items
            return value.term is None and all(map(self.is_plain, inner))
        if type(value) is Items:
            return all(map(self.is_plain, value))
        if type(value) is not Term:
            return family_of(value) is not None
        exposed = value.exposed
        return not exposed and value.example is not UNKNOWN and family_of(value.example) is not None

    def lift(self, value: Any, escapes: bool) -> Any:
        """A term, or a value with no term inside it."""
        if type(value) is Term and value.overwritten:
            self.refuse("it uses memory that was changed in place under another name")
        if type(value) not in (Bag, Items):
            return value
        if type(value) is Bag and value.term:
            return value.term
        items = value if type(value) is Items else value.items
        make: Any = _MAKERS[type(items)]
        flat = [part for pair in items.items() for part in pair] if type(items) is dict else items
        term = self._term("", make, flat, {}, escapes)
        if not term.inputs and (type(value) is Items or not escapes):
            return term.call(example_of)
        term.name, term.constant, term.optional = make.__name__, not term.varying, True
        term.owner = term if all(each.owner for each in term.inputs) else None
        if not any(each.example is UNKNOWN for each in term.inputs):
            term.example = term.call(example_of)
        if escapes and type(value) is Bag:
            value.term = term
        return self._keep(term)

    def check(self, condition: Term) -> bool:
        """Go on as the example does. A sample that differs is left to the user's own function."""
        try:
            truth = bool(condition.example)
        except Exception as error:
            self.refuse(f"it raises {error!r:.80}")
        if any(term.effect in (Effect.DRAWS, Effect.OPAQUE) for term in self.terms):
            self.refuse("a test on a sample comes after a step that is random or unknown")
        self.trusted(Known("expect"), t.expect, (condition, truth), {})
        return truth

    def _term(self, name: str, op: Any, args: Any, options: dict[str, Any], escapes: bool) -> Term:
        lifted = {key: self.lift(value, escapes) for key, value in options.items()}
        return Term(op, tuple(self.lift(each, escapes) for each in args), lifted, self.site, name)

    def _keep(self, term: Term) -> Term:
        if len(self.terms) > _MAX_TERMS:
            self.refuse("it takes too many steps")
        self.terms.append(term)
        return term

    def _owner(self, term: Term) -> Term | None:
        sources = [v for v in term.args if not is_immutable(example_of(v)) and v is not term.op]
        sources = [v for v in sources if type(v) is Term or family_of(v) not in (None, "plain")]
        source = sources[0] if sources else term
        if type(source) is not Term:
            return None
        if term.name in _CASTS and source.fixed and source.example.dtype != term.example.dtype:
            same = str(term.example.dtype).endswith(f".{source.example.dtype}")
            return source.owner if same else term
        if _is_made(source) and family_of(term.example) not in ("array", "tensor"):
            return None
        return (
            term
            if source is term or (_is_made(source) and term.name != "getitem")
            else (None if _is_made(source) else source.owner)
        )

    def _overwrite(self, target: Term, but: Term | None = None) -> None:
        holders = [term for term in self.terms if term.owner is target.owner and term is not but]
        for term in holders:
            term.overwritten = term.example is not UNKNOWN and not is_immutable(term.example)
        for term in self.terms:
            term.overwritten |= _is_made(term) and any(each.overwritten for each in term.inputs)


_MAKERS: dict[type, Any] = {Items: t.make_tuple, list: t.make_list, dict: t.make_dict}
_PICTURES = ("array", "tensor", "image")


class OnCopy:
    def __init__(self, op: Any) -> None:
        self.op = op

    def __call__(self, target: Any, *arguments: Any) -> Any:
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise ValueError("assignment destination is read-only")
        twin = target.clone() if isinstance(target, torch.Tensor) else copy.copy(target)
        result = self.op(twin, *arguments)
        return twin if self.op is operator.setitem else result


def _is_made(term: Term) -> bool:
    return term.op in (t.make_tuple, t.make_list, t.make_dict)


def _leads_on(term: Term) -> bool:
    return _is_made(term) or (term.owner is None and not is_immutable(term.example))


def _is_fixed(term: Term) -> bool:
    varying = term.varying
    if not all(each.fixed for each in varying):
        return False
    if type(term.example) is int and term.name in ("add", "sub", "mul", "floordiv", "mod"):
        return all(type(example_of(each)) is int for each in term.args)
    if term.name == "getitem":
        data, key = map(example_of, term.args)
        rows = is_constant(term.args[0]) and type(key) is int
        is_array = isinstance(data, torch.Tensor) or (
            isinstance(data, np.ndarray) and data.dtype != object
        )
        return is_array and (rows or is_constant(term.args[1]))
    return term.name in _SHAPELY and all(family_of(each.example) in _PICTURES for each in varying)
