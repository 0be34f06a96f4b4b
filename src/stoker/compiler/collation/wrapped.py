"""Runs a `collate_fn` of the user's, and gives it faster forms of the functions that it wraps."""

import types
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from stoker.compiler.frontend.objects import class_attribute
from stoker.compiler.recorded.hooks import Hooks
from stoker.ops.records import Records
from stoker.state.code import names_in

WRAPPED = frozenset({"default_collate", "pad_sequence"})


class WrappedCollate(Hooks):
    def __init__(self, collate_fn: Any, faster: Mapping[Any, Any], fewest: int) -> None:
        """`faster` has the stand-in for each function. It is not used for fewer samples."""
        super().__init__(Records())
        self._collate_fn, self._faster, self._fewest = collate_fn, faster, fewest

    def __call__(self, samples: Any) -> Any:
        if type(samples) is list and len(samples) < self._fewest:
            return self._collate_fn(samples)
        return self.bind(self._collate_fn, samples)()

    def bind(self, function: Any, /, *args: Any, **options: Any) -> Callable[[], Any]:
        kind = type(function)
        if kind is types.FunctionType and function in self._faster:
            return partial(self._faster[function], *args, **options)
        if kind is partial:
            given = {**function.keywords, **options}
            return self.bind(function.func, *function.args, *args, **given)
        inner, first = _python_behind(function)
        if _wrapped_in(inner) and not isinstance(new := self.rewritten(inner), str):
            return partial(self.copy_of(inner, new), *first, *args, **options)
        return super().bind(function, *args, **options)


def wrapped_by(collate_fn: Any) -> frozenset[str]:
    """Those of `WRAPPED` that its own code names."""
    while type(collate_fn) is partial:
        collate_fn = collate_fn.func
    return _wrapped_in(_python_behind(collate_fn)[0])


def _wrapped_in(function: Any) -> frozenset[str]:
    is_python = type(function) is types.FunctionType
    return WRAPPED & names_in(function.__code__).all if is_python else frozenset()


def _python_behind(function: Any) -> tuple[Any, tuple[Any, ...]]:
    if type(function) is types.MethodType:
        return function.__func__, (function.__self__,)
    if type(function) is types.FunctionType:
        return function, ()
    return class_attribute(type(function), "__call__"), (function,)
