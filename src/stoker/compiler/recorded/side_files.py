"""The runtime for `@stoker.cached`: it notes the files that a function reads, and likely draws.

The user has declared the function pure, so an unknown call does not stop it. Such a call is taken
to read any file whose path it is given. An audit hook tells of those that Python itself opens.
"""

import os
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch

from stoker.cache.content import path_stamp
from stoker.compiler.frontend.objects import class_attribute
from stoker.compiler.recorded.hooks import Hooks, Ready
from stoker.compiler.recorded.whole.calls import name_of
from stoker.compiler.recorded.whole.reads import has_stock_lookup
from stoker.errors import Unsupported
from stoker.ops.objects import object_type
from stoker.ops.op import Effect, Op
from stoker.ops.records import Records, is_library_value, is_rewritable
from stoker.order.generators import DRAWING_TYPES, GENERATOR_TYPES, Generators
from stoker.patches import in_stdlib
from stoker.state.draws import names_a_draw
from stoker.state.kinds import BOUND_METHODS

_MAX_PATH = 4096
# Without a seed, these take one from the system.
_SEEDED = {
    *("default_rng", "RandomState", "Random", "SeedSequence", "seed"),
    *("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"),
}
_READS = frozenset({"open", "os.listdir", "os.scandir"})
# Libraries look here to learn about the machine.
_NOT_DATA = ("/proc/", "/sys/", "/dev/")


class SideFiles(Hooks):
    def __init__(self) -> None:
        super().__init__(Records())
        self.calls: list[Findings] = []  # one for each cached function that is running

    def watch(self, function: Any, args: Any, options: Any) -> tuple[Any, "Findings"]:
        _install_audit_hook()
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
                if path not in each.written:
                    each.stamps.setdefault(path, stamp)

    def hear(self, path: Any, is_written: bool) -> None:
        """Python is about to open this file or folder."""
        if isinstance(path, int) or (path := os.fsdecode(path or ".")).startswith(_NOT_DATA):
            return
        if not is_written:
            self.note([path])
        for each in self.calls if is_written else ():
            each.written.add(path)

    def bind(self, function: Any, /, *args: Any, **options: Any) -> Callable[[], Any]:
        kind, given, owner = type(function), args, getattr(function, "__self__", None)
        records = self.records.of_function(function)
        if kind in BOUND_METHODS and is_library_value(owner):
            records, given = self.records.of_method(owner, function.__name__), (owner, *args)
        elif object_type(kind) and callable(function):
            records, given = self.records.of_method(function, "__call__"), (function, *args)
        op = self.records.choose(records, given, options)
        if op and op.calls:
            args = tuple(self._followed(op, place, each) for place, each in enumerate(args))
            options = {name: self._followed(op, name, each) for name, each in options.items()}
        if op and op.effect is Effect.READ:
            self.note(op.files(*given, **options) if op.files else filter(_is_path, given[:1]))
        elif op and op.ignores_draw:
            return partial(_leaving_generators, given[0], partial(function, *args, **options))
        elif op and op.effect is Effect.DRAW:
            self._note_draw(is_sure=True)
        elif not op:
            if ready := self._python(function, args, options):
                return ready
            self.note(each for each in (*given, *options.values()) if _names_a_file(each))
            if _has_own_randomness(function):
                self._note_draw(is_sure=True)
            elif names_a_draw(name := name_of(function)):
                is_unseeded = all(each is None for each in (*args, *options.values()))
                self._note_draw(is_sure=is_unseeded and name.rpartition(".")[2] in _SEEDED)
        return super().bind(function, *args, **options)

    def _note_draw(self, is_sure: bool) -> None:
        for each in self.calls:
            each.may_draw = True
            each.draws |= is_sure

    def _followed(self, op: Op, place: int | str, value: Any) -> Any:
        """An argument, which the operation may call, as `map` does."""
        return partial(self.call, value) if place in op.calls and callable(value) else value

    def _python(self, function: Any, args: Any, options: Any) -> Ready:
        kind = type(function)
        if kind is types.MethodType:
            return self._python(function.__func__, (function.__self__, *args), options)
        if kind is partial:
            return self.bind(
                function.func, *function.args, *args, **{**function.keywords, **options}
            )
        if isinstance(function, type):
            return self._construct(function, args, options)
        if kind is not types.FunctionType:
            method = class_attribute(kind, "__call__")
            is_python = type(method) is types.FunctionType
            return self._python(method, (function, *args), options) if is_python else None
        if not isinstance(new := self.rewritten(function), str):
            return partial(self.copy_of(function, new), *args, **options)
        for each in self.calls if is_rewritable(function) else ():
            each.has_gaps = True
        return None

    def _construct(self, cls: Any, args: Any, options: Any) -> Ready:
        init = class_attribute(cls, "__init__")
        is_usual = class_attribute(type(cls), "__call__") is vars(type)["__call__"]
        is_usual = is_usual and class_attribute(cls, "__new__") is object.__new__
        if not (is_usual and type(init) is types.FunctionType and is_rewritable(init)):
            return None

        def construct() -> Any:
            made = object.__new__(cls)
            self.call(init, made, *args, **options)
            return made

        return construct

    def attribute(self, value: Any, name: str) -> Any:
        cls = type(value)
        held = class_attribute(cls, name)
        is_usual = has_stock_lookup(cls) and not hasattr(cls, "__getattr__")
        ready = type(held) is property and is_usual and self._python(held.fget, (value,), {})
        return ready() if ready else getattr(value, name)

    def item(self, value: Any, key: Any, is_literal: bool) -> Any:
        method = getattr(type(value), "__getitem__", None)
        ready = type(method) is types.FunctionType and self._python(method, (value, key), {})
        return ready() if ready else value[key]


class Findings:
    def __init__(self) -> None:
        self.stamps: dict[str, bytes | None] = {}  # None for a file that may change unseen
        self.written: set[str] = set()  # the function's own, such as temporary files
        self.may_draw = False
        self.draws = False  # two calls may still give one result, by chance or from a seed
        self.has_gaps = False  # some of the user's code could not be followed


def _has_own_randomness(function: Any) -> bool:
    """Whether it draws from the system, or is a transform that holds a generator."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, random.SystemRandom):
        return True
    if isinstance(owner, torch.Generator):
        return bool(function.__name__ == "seed")
    held = () if isinstance(function, type) else getattr(function, "__dict__", {}).values()
    return any(isinstance(each, DRAWING_TYPES) for each in held)


def _leaving_generators(owner: Any, call: Callable[[], Any]) -> Any:
    """Put the object's own generators back after the call, as a hit would leave them."""
    held = {name: each for name, each in vars(owner).items() if isinstance(each, GENERATOR_TYPES)}
    with Generators(held, rng_ids=()):
        return call()


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike))


def _names_a_file(value: Any) -> bool:
    is_short = _is_path(value) and 1 < len(os.fspath(value)) < _MAX_PATH
    return is_short and (os.path.isfile(value) or os.path.isdir(value))


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.runtime = SideFiles()


per_thread = _PerThread()


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _READS and (runtime := per_thread.runtime).calls and _is_for_data(sys._getframe(1)):
        is_written = event == "open" and args[2] & (os.O_TRUNC | os.O_EXCL | os.O_WRONLY)
        runtime.hear(args[0], bool(is_written))


def _is_for_data(frame: Any) -> bool:
    """Whether neither an import nor Stoker itself asks for the file."""
    while frame.f_back and in_stdlib(filename := frame.f_code.co_filename):
        if "importlib" in filename:
            return False
        frame = frame.f_back
    return not str(frame.f_globals.get("__name__")).startswith("stoker.")
