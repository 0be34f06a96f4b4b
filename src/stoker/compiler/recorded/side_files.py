"""The runtime for `@stoker.cached`: it notes the files that a function reads, and likely draws.

The user has declared the function pure, so an unknown call does not stop it. Such a call is taken
to read any file whose path it is given.
"""

import os
import threading
import types
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from stoker.cache.content import path_stamp
from stoker.compiler.recorded.hooks import Hooks
from stoker.compiler.recorded.whole.calls import name_of
from stoker.errors import Unsupported
from stoker.ops.op import Effect
from stoker.ops.records import Records, is_library_value, is_rewritable
from stoker.state.draws import names_a_draw

_MAX_PATH = 4096


class SideFiles(Hooks):
    def __init__(self) -> None:
        super().__init__(Records())
        self.calls: list[Findings] = []  # one for each cached function that is running

    def watch(self, function: Any, args: Any, options: Any) -> tuple[Any, "Findings"]:
        self.calls.append(found := Findings())
        try:
            return self.call(function, *args, **options), found
        finally:
            self.calls.pop()

    def note(self, paths: Iterable[Any]) -> None:
        """A function that calls another depends on that one's files too."""
        for path in map(os.fsdecode, paths if self.calls else ()):
            try:
                stamp = path_stamp(path)
            except Unsupported:
                stamp = None
            for each in self.calls:
                each.stamps.setdefault(path, stamp)

    def bind(self, function: Any, /, *args: Any, **options: Any) -> Callable[[], Any]:
        kind, given, owner = type(function), args, getattr(function, "__self__", None)
        records = self.records.of_function(function)
        if kind in (types.MethodType, types.BuiltinMethodType) and is_library_value(owner):
            records, given = self.records.of_method(owner, function.__name__), (owner, *args)
        op = self.records.choose(records, given, options)
        if op and op.effect is Effect.READ:
            self.note(op.files(*given, **options) if op.files else filter(_is_path, given[:1]))
        elif not op:
            if ready := self._python(function, args, options):
                return ready
            self.note(each for each in (*given, *options.values()) if _names_a_file(each))
            for each in self.calls if names_a_draw(name_of(function)) else ():
                each.may_draw = True
        return super().bind(function, *args, **options)

    def _python(self, function: Any, args: Any, options: Any) -> Callable[[], Any] | None:
        kind = type(function)
        if kind is types.MethodType:
            return self._python(function.__func__, (function.__self__, *args), options)
        if kind is partial:
            return self.bind(
                function.func, *function.args, *args, **{**function.keywords, **options}
            )
        if kind is not types.FunctionType:
            method = None if isinstance(function, type) else getattr(kind, "__call__", None)  # noqa: B004
            is_python = type(method) is types.FunctionType
            return self._python(method, (function, *args), options) if is_python else None
        if not isinstance(new := self.rewritten(function), str):
            return partial(self.copy_of(function, new), *args, **options)
        for each in self.calls if is_rewritable(function) else ():
            each.has_gaps = True
        return None

    def item(self, value: Any, key: Any, is_literal: bool) -> Any:
        method = getattr(type(value), "__getitem__", None)
        ready = type(method) is types.FunctionType and self._python(method, (value, key), {})
        return ready() if ready else value[key]


class Findings:
    def __init__(self) -> None:
        self.stamps: dict[str, bytes | None] = {}  # None for a file that may change unseen
        self.may_draw = False
        self.has_gaps = False  # some of the user's code could not be followed


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike))


def _names_a_file(value: Any) -> bool:
    is_short = _is_path(value) and len(os.fspath(value)) < _MAX_PATH
    return is_short and os.path.isfile(value)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.runtime = SideFiles()


per_thread = _PerThread()
