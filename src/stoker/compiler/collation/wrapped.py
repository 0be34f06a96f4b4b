"""Runs a `collate_fn` that wraps `default_collate`, and gives it Stoker's faster one instead."""

import types
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import default_collate

from stoker.compiler.collation.default import why_not_stock
from stoker.compiler.frontend.objects import class_attribute
from stoker.compiler.recorded.hooks import Hooks
from stoker.ops.records import Records


class WrappedCollate(Hooks):
    def __init__(self, collate_fn: Callable[[Any], Any], collator: Callable[[Any], Any]) -> None:
        super().__init__(Records())
        self._collate_fn, self._collator = collate_fn, collator

    def __call__(self, samples: Any) -> Any:
        return self.bind(self._collate_fn, samples)()

    def bind(self, function: Any, /, *args: Any, **options: Any) -> Callable[[], Any]:
        if function is default_collate and not (options or why_not_stock(function)):
            return partial(self._collator, *args)
        inner, first = _python_behind(function)
        if names_default_collate(inner) and not isinstance(new := self.rewritten(inner), str):
            return partial(self.copy_of(inner, new), *first, *args, **options)
        return super().bind(function, *args, **options)


def _python_behind(function: Any) -> tuple[Any, tuple[Any, ...]]:
    if type(function) is types.MethodType:
        return function.__func__, (function.__self__,)
    if type(function) is types.FunctionType:
        return function, ()
    return class_attribute(type(function), "__call__"), (function,)


def names_default_collate(function: Any) -> bool:
    inner = _python_behind(function)[0]
    return type(inner) is types.FunctionType and "default_collate" in inner.__code__.co_names
