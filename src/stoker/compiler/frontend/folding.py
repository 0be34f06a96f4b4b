"""Decides which operations on the Dataset's own data may be done once, while the plan is made."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

from stoker.compiler import graph as t
from stoker.compiler.frontend.dependencies import (
    ARRAYS,
    CONTAINERS,
    DICTS,
    Dependencies,
    is_frame,
    is_small,
)
from stoker.compiler.graph import Term, example_of, is_constant
from stoker.memory.pages import extent
from stoker.state.walk import BULK

_OF_TYPE = ("builtins.isinstance", "torch.is_tensor", "is_", "is_not")
_OF_FORM = ("builtins.len", ".size", ".dim")
_FORM_ATTRIBUTES = ("shape", "ndim", "dtype", "size", "index", "columns")
_INDEXERS = ("iloc", "loc", "at", "iat")
# They find something in their first argument, which is read anew for each sample.
_LOOKUPS = ("getitem", "contains", ".get", ".index", ".count")


def fold(term: Term, may_alias: bool, depends: Dependencies) -> bool:
    """Whether a term with constant arguments is a constant. If so, note what that rests on."""
    given = [*term.args[term.op is t.invoke :], *term.options.values()]
    borrowed = [example_of(each) for each in given if not _is_derived(each)]
    if not all(map(is_small, borrowed[1:])):
        return False
    has_source = bool(given) and not _is_derived(given[0])
    if has_source and _reads_only_the_outside(term, borrowed[0], may_alias, depends):
        del borrowed[0]
    elif all(map(is_small, borrowed[:1])):
        term.derived = True
    else:
        return False
    for each in borrowed:
        depends.content(each)
    return True


def _reads_only_the_outside(term: Term, data: Any, may_alias: bool, depends: Dependencies) -> bool:
    """Whether it measures `data`, picks entries from it, or makes a view of it."""
    name = term.name
    attribute = term.args[1] if name == "getattr" else None
    if name in _OF_TYPE or (attribute in _INDEXERS and is_frame(data)):
        return True
    if type(data) in CONTAINERS:
        if name in ("builtins.len", "bool"):
            depends.form(data)
            return True
        if name in ("contains", ".get") and type(data) in DICTS:
            depends.entry(data, example_of(term.args[1]))
            return True
        if name in ("getitem", "unpack") and len(data) <= BULK:
            depends.entries(data)
            return True
        return False
    measures = name in _OF_FORM or attribute in _FORM_ATTRIBUTES
    is_array = type(data) in ARRAYS
    # A frame's column is not kept: while pandas sees a view of one, it copies at every write.
    if (measures and (is_array or is_frame(data)) and not is_frame(term.example)) or (
        may_alias and is_array and _lies_inside(term.example, data)
    ):
        depends.form(data)
        return True
    return False


def depend_on_constants(term: Term, depends: Dependencies) -> bool:
    """For a term that is evaluated anew. Returns whether its constants' forms are all guarded."""
    guarded = True
    for number, each in enumerate((*term.args, *term.options.values())):
        if not is_constant(each) or _is_derived(each) or (term.op is t.invoke and not number):
            continue
        value, is_source = example_of(each), not number and term.name in _LOOKUPS
        if not is_source and is_small(value):
            depends.content(value)
        elif type(value) in ARRAYS:
            depends.form(value)
            # A mask's values decide the result's shape.
            guarded &= is_source or term.name != "getitem"
        else:
            guarded = False
    return guarded


def release_frames(terms: Iterable[Term]) -> None:
    """Let go of the views that pandas made for examples, or it would copy at the next write."""
    if "pandas" in sys.modules:
        for term in terms:
            # An indexer's `obj` is its frame.
            is_indexer = type(term.example).__name__.endswith("Indexer")
            if not term.constant and is_frame(term.example.obj if is_indexer else term.example):
                term.example = _no_rows()


@cache
def _no_rows() -> Any:
    return sys.modules["pandas"].Series([], dtype=float)


def _is_derived(value: Any) -> bool:
    return type(value) is Term and value.derived


def _lies_inside(view: Any, data: Any) -> bool:
    if type(view) not in ARRAYS:
        return False
    start, size = extent(data)
    return start <= extent(view)[0] < start + size
