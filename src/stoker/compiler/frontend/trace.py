"""Traces a Dataset's `__getitem__`, and tidies the terms."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from stoker.compiler import graph as t
from stoker.compiler.dataset_plan import Binding
from stoker.compiler.frontend.calls import Calls
from stoker.compiler.frontend.dependencies import Dependencies
from stoker.compiler.frontend.folding import release_frames
from stoker.compiler.frontend.objects import class_attribute, is_readable
from stoker.compiler.frontend.syntax import LeaveAlone, Walker
from stoker.compiler.frontend.tracer import BadExample
from stoker.compiler.graph import UNKNOWN, Effect, NoPlan, Site, Term
from stoker.compiler.sample.chains import apply_in_turn
from stoker.state.kinds import is_image

_MAX_LEFT_ALONE = 8


@dataclass
class Trace:
    index: Term
    terms: list[Term]  # in the order in which the function runs them
    result: Term
    names: list[Binding]  # the attributes, globals and closures' variables that it looked up
    depends: Dependencies
    length: Callable[[], int]  # only a hint, for choosing examples
    first_unknown: Site | None
    helpers: dict[Any, str]  # those that are called as they are, and why

    @property
    def taken(self) -> list[Binding]:
        """The names that must keep their values, for the plan to hold."""
        return [*self.names, *self.depends.taken.values()]

    @property
    def depends_on(self) -> list[Any]:
        """The objects that must stay as they are, for the plan to hold."""
        return list(self.depends.objects.values())

    def tidy(self) -> None:
        """Drop what nothing needs, and list each term's users."""
        for term in (self.index, *self.terms):
            term.users = []
        kept, dropped = [], []
        for term in reversed(self.terms):
            if term.users or term is self.result or not (term.optional or term.constant):
                kept.append(term)
                for source in term.inputs:
                    source.users.insert(0, term)
            else:
                dropped.append(term)
        self.terms = kept[::-1]
        release_frames(dropped)


def typed_index(number: int, index_type: type) -> Any:
    return torch.tensor(number) if index_type is torch.Tensor else index_type(number)


def trace(dataset: Any, index_type: type) -> Trace:
    """It runs library code on one sample, and none of the user's."""
    package = type(dataset).__module__.partition(".")[0]
    function = class_attribute(type(dataset), "__getitem__")
    if not is_readable(function, package):
        raise NoPlan(f"no rule covers {type(dataset).__name__}.__getitem__")
    helpers: dict[Any, str] = {}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        length, examples = partial(_length, dataset, package), [0]
        while True:
            tracer = Calls(typed_index(examples[0], index_type), package, set(helpers))
            try:
                found = _follow(tracer, dataset, length, helpers)
                tracer.terms = []
                return found
            except BadExample:
                if examples == [0]:
                    count = length()
                    examples = list(
                        dict.fromkeys((0, count // 2, count - 1) if count else (0, 1, 2))
                    )
                if not (examples := examples[1:]):
                    raise
            except LeaveAlone as failure:
                if len(helpers) == _MAX_LEFT_ALONE:
                    raise failure.reason from None
                helpers[failure.function] = str(failure.reason)
            except NoPlan as reason:
                # What a helper could not follow is often why its caller cannot go on.
                raise NoPlan(next(iter(helpers.values()), str(reason))) from None
            except Exception as error:
                raise NoPlan(f"{tracer.site} `{tracer.site.text}`: {error!r:.80}") from None
            finally:
                release_frames(tracer.terms)


def _length(dataset: Any, package: str) -> int:
    """0 if it cannot be known without running the user's code."""
    tracer = Calls(0, package, set())
    try:
        Walker(tracer)
        length = t.example_of(tracer.call(len, (dataset,), {}))
    except Exception:
        return 0
    finally:
        release_frames(tracer.terms)
    return max(length, 0) if type(length) is int else 0


def _follow(
    tracer: Calls, dataset: Any, length: Callable[[], int], helpers: dict[Any, str]
) -> Trace:
    function = tracer.lookups.on_class(type(dataset), "__getitem__")
    result = tracer.lift(Walker(tracer).inline(function, (dataset, tracer.index), {}), escapes=True)
    if type(result) is not Term:
        tracer.refuse("it returns the same value for every index")
    if tracer.first_unknown and (name := tracer.lookups.shared_with(tracer.unknown)):
        tracer.site = tracer.first_unknown
        tracer.refuse(f"unknown code could change {name}, which __getitem__ reads too")
    tracer.depends.fact(torch.get_default_dtype)
    for instance in tracer.lookups.instances.values():
        tracer.depends.identity(instance)
    found = Trace(
        tracer.index,
        tracer.terms,
        result,
        tracer.lookups.taken,
        tracer.depends,
        length,
        tracer.first_unknown,
        helpers,
    )
    found.tidy()
    if any(term.name == "transform" for term in found.terms):
        _join_transforms(found)
    return found


def _join_transforms(found: Trace) -> None:
    """Known transforms in a row become one "run", which takes a list of them and an image."""
    previous: Any = None
    for term in found.terms:
        if term.name == "transform":
            transform, source = term.args
            if source is previous and source.name == "run" and source.users == [term]:
                term.become("run", apply_in_turn, (*source.args[0], transform), source.args[1])
                term.effect = max(term.effect, source.effect, key=lambda effect: effect.value)
                source.optional = True
            elif source.example is UNKNOWN or is_image(source.example):
                term.become("run", apply_in_turn, (transform,), source)
        if term.name == "run" or term.effect is not Effect.PURE:
            previous = term
    found.tidy()
