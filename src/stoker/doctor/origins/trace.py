"""Follows each argument of a loader back through the calls that made it, to the user's side.

`DataLoader(num_workers=n)` inside a library leads to the parameter `n` of the function around it,
and so to its caller. `self.args.workers` leads to the call that made `args`, or to a flag. Only
a value that is handed on unchanged is followed, so that setting it there has the measured effect.
"""

import ast
import inspect
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from types import FrameType
from typing import Any

from torch.utils import data

from stoker.doctor.origins.calls import (
    SourceCall,
    calls_in,
    last_name,
    parameters_of,
    running_call,
    variables_of,
)
from stoker.doctor.origins.flags import CommandLine, Flag
from stoker.doctor.source_lines import (
    SourceLine,
    is_stokers_file,
    is_users_file,
    maker_of_loader,
    syntax_tree,
    users_frames,
)
from stoker.loader import DataLoader

_TORCHS = ("num_workers", "persistent_workers", "pin_memory")
_STOKERS = ("compile", "cache", "overlap_epochs")
# torch refuses these without workers.
_NEED_WORKERS = ("prefetch_factor", "timeout", "multiprocessing_context")
_MOST_HOPS = 12


@dataclass(frozen=True)
class Keyword:
    """An argument of a call in the user's code, or an entry of a dictionary that it unpacks."""

    name: str
    function: str | None  # as the source spells it; None for a dictionary
    place: SourceLine | None
    loader_class: type | None = None  # if the call names a loader's class


Control = Flag | Keyword


@dataclass(frozen=True)
class LoaderOrigin:
    """Where a loader was made, and what the user can change about it."""

    place: SourceLine | None = None
    controls: dict[str, list[Control]] = field(default_factory=dict)  # by argument, best first
    # What `persistent_workers` is with workers, where the code turns it off without them.
    persists_with_workers: bool | None = None
    needs_workers: bool = False
    # The variable that holds a Hugging Face Trainer, if any, and the line that started it.
    trainer: tuple[str | None, SourceLine] | None = None


def origin_of_new(loader: Any, keywords: dict[str, Any], flags: CommandLine) -> LoaderOrigin:
    """Call it from the loader's `__init__`, which was given `keywords`."""
    frames = list(frames_from(sys._getframe()))
    # Stoker's own frames change no argument's name.
    pairs = [pair for pair in pairwise(frames) if not is_stokers_file(pair[1].f_code.co_filename)]
    tracer = _Tracer(frames, flags)
    stack = _Stack(pairs)
    names = (*_TORCHS, *(_STOKERS if isinstance(loader, DataLoader) else ()))
    controls = {name: list(tracer.parameter(name, stack)) for name in names}
    return LoaderOrigin(
        maker_of_loader(),
        controls,
        tracer.persists_with_workers(controls["num_workers"]),
        any(keywords.get(name) for name in _NEED_WORKERS),
        _start_of_trainer(frames),
    )


def origin_of_existing(given: object, loader: Any) -> LoaderOrigin:
    """For `stoker.profile`: from the latest call in the caller's code that can have made it."""
    names = (*_TORCHS, *(_STOKERS if isinstance(loader, DataLoader) else ()))
    needs_workers = bool(loader.timeout or loader.prefetch_factor not in (None, 2))
    for call in _assignments_of(given):
        takes = {parameter.name for parameter in parameters_of(call.callee)}
        if _loader_class(call) or "num_workers" in takes:
            known = [name for name in names if name in takes or _loader_class(call)]
            controls: dict[str, list[Control]] = {n: [_keyword(call, n)] for n in known}
            return LoaderOrigin(call.place_of(call.node), controls, needs_workers=needs_workers)
    cls = type(loader)
    controls = {name: [Keyword(name, cls.__name__, None, cls)] for name in names}
    return LoaderOrigin(None, controls, needs_workers=needs_workers)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


@dataclass(frozen=True)
class _Stack:
    """Pairs of a frame and its caller, from the innermost. A file is read only when reached."""

    pairs: Sequence[tuple[FrameType, FrameType]] = ()

    def pop(self) -> tuple[SourceCall | None, "_Stack"]:
        if not self.pairs:
            return None, self
        called, caller = self.pairs[0]
        return running_call(caller, called), _Stack(self.pairs[1:])


class _Tracer:
    """Each method yields the controls of one value, the one nearest to the user first."""

    def __init__(self, frames: list[FrameType], flags: CommandLine) -> None:
        self._frames, self._flags = frames, flags
        self._conditional: tuple[SourceCall, bool] | None = None
        self._workers: set[str] = set()  # each expression that the number of workers goes through
        self._name = ""

    def parameter(self, name: str, stack: _Stack) -> Iterator[Control]:
        self._name = name
        return self._from_caller(name, stack, _MOST_HOPS)

    def persists_with_workers(self, workers: list[Control]) -> bool | None:
        if self._conditional is None or not workers:
            return None
        call, value = self._conditional
        # A number that is written into the same call does not reach the condition.
        return None if workers[0] == _keyword(call, "num_workers") else value

    def _from_caller(self, name: str, stack: _Stack, hops: int) -> Iterator[Control]:
        call, rest = stack.pop()
        if call:
            yield from self._argument(call, name, rest, hops)

    def _argument(self, call: SourceCall, name: str, stack: _Stack, hops: int) -> Iterator[Control]:
        if (given := call.argument(name)) is not None:
            yield from self._value(call, given, stack, hops - 1)
            if call.is_users:
                yield _keyword(call, name)
            return
        mappings = [call.value_of(each) for each in call.unpacked]
        entries = call.entries(name)
        if call.hands_on_keywords() and not entries:
            yield from self._from_caller(name, stack, hops)
        elif all(isinstance(each, dict) and name not in each for each in mappings):
            if call.is_users:
                yield _keyword(call, name)
        elif len(entries) == 1:
            yield from self._value(call, entries[0], stack, hops - 1)
            if call.is_users:
                yield Keyword(name, None, call.place_of(entries[0]))

    def _value(
        self, call: SourceCall, node: ast.expr, stack: _Stack, hops: int
    ) -> Iterator[Control]:
        if self._name == "num_workers":
            self._workers.add(ast.unparse(node))
        if hops <= 0:
            return
        if self._name == "persistent_workers" and self._tests_workers(node):
            self._conditional = call, True
        elif isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
            others = [each for each in node.values if not self._tests_workers(each)]
            if self._name == "persistent_workers" and len(others) == 1:
                self._conditional = call, bool(call.value_of(others[0]))
                yield from self._value(call, others[0], stack, hops - 1)
        elif isinstance(node, ast.Name):
            values = call.assigned(node.id)
            if call.is_parameter(node.id):
                if not values:
                    yield from self._parameter(call, node.id, stack, hops)
            elif len(values) == 1 and values[0]:
                yield from self._value(call, values[0], stack, hops - 1)
        elif isinstance(node, ast.Attribute):
            yield from self._attribute(call, node, hops)

    def _parameter(self, call: SourceCall, name: str, stack: _Stack, hops: int) -> list[Control]:
        if controls := list(self._from_caller(name, stack, hops)):
            return controls
        # Libraries such as Click call the user's function with the options as its arguments.
        flag = call.is_users and self._flags.flag_for(name, call.variables.get(name))
        return [flag] if flag else []

    def _tests_workers(self, node: ast.expr) -> bool:
        forms = ("{} > 0", "{} != 0", "{} >= 1", "bool({})")
        tests = {form.format(workers) for form in forms for workers in self._workers}
        return ast.unparse(node) in tests

    def _attribute(self, call: SourceCall, node: ast.Attribute, hops: int) -> Iterator[Control]:
        if call.is_users and _is_written_by_name(ast.unparse(node.value), call.file):
            return
        holder: ast.expr = node
        # `self.hparams.workers` is set by the constructor of `hparams`, or else by that of `self`.
        while isinstance(holder, ast.Attribute):
            holder = holder.value
            cls = type(call.value_of(holder))
            name = _parameter_behind(cls, node.attr)
            if name and (made := self._only_construction(cls)):
                maker, stack = made
                if controls := list(self._argument(maker, name, stack, hops - 1)):
                    yield from controls
                    return
        if flag := self._flags.flag_for(node.attr, call.value_of(node)):
            yield flag

    def _only_construction(self, cls: type) -> tuple[SourceCall, _Stack] | None:
        """The user's call of a class, in the files that are running, unless there are several."""
        found: dict[ast.Call, tuple[SourceCall, _Stack]] = {}
        for number, frame in enumerate(self._frames):
            file, code = frame.f_code.co_filename, frame.f_code
            if not is_users_file(file):
                continue
            variables = variables_of(frame)
            for node in calls_in(syntax_tree(file)):
                call = SourceCall(file, node, variables)
                # By name first, as looking up any other attribute could run the user's code.
                name = last_name(node.func) or ""
                if (
                    name != cls.__name__ and variables.get(name) is not cls
                ) or call.callee is not cls:
                    continue
                if getattr(call.scope, "name", "<module>") == code.co_name:
                    found[node] = call, _Stack(list(pairwise(self._frames[number:])))
                else:
                    found.setdefault(node, (SourceCall(file, node, frame.f_globals), _Stack()))
        return next(iter(found.values())) if len(found) == 1 else None


def _is_written_by_name(holder: str, file: str) -> bool:
    """Whether the file sets attributes of that object from a dictionary, such as a config's."""
    updates = (f"vars({holder}).update", f"{holder}.__dict__.update")
    for node in calls_in(syntax_tree(file)):
        function, first = ast.unparse(node.func), [ast.unparse(each) for each in node.args[:1]]
        if function in updates or (function == "setattr" and first == [holder]):
            return True
    return False


def _parameter_behind(cls: type, attribute: str) -> str | None:
    """The parameter of a class that ends up in this attribute."""
    names = [parameter.name for parameter in parameters_of(cls)]
    code = getattr(inspect.unwrap(cls.__init__), "__code__", None)  # type: ignore[misc]
    stored = [
        ast.unparse(value)
        for owner in (ast.walk(syntax_tree(code.co_filename)) if code else ())
        if isinstance(owner, ast.ClassDef) and owner.name in (c.__name__ for c in cls.__mro__)
        for statement in ast.walk(owner)
        if isinstance(statement, ast.Assign)
        for target, value in _single_assignments(statement)
        if ast.unparse(target) == f"self.{attribute}"
    ]
    # A dataclass has no such line.
    name, *others = stored or [attribute]
    return name if name in names and not others else None


def _single_assignments(statement: ast.Assign) -> list[tuple[ast.expr, ast.expr]]:
    """`a, b = c, d` as `a = c` and `b = d`."""
    target, value = statement.targets[0], statement.value
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return list(zip(target.elts, value.elts, strict=False))
    return [(target, value)]


def _keyword(call: SourceCall, name: str) -> Keyword:
    return Keyword(name, ast.unparse(call.node.func), call.place_of(call.node), _loader_class(call))


def _loader_class(call: SourceCall) -> type | None:
    cls = call.callee
    # A variable may hold another class in another run.
    is_variable = isinstance(call.node.func, ast.Name) and call.assigned(call.node.func.id)
    is_loader = isinstance(cls, type) and issubclass(cls, data.DataLoader)
    return cls if is_loader and not is_variable else None


def _start_of_trainer(frames: list[FrameType]) -> tuple[str | None, SourceLine] | None:
    """The user's call of a Trainer's method, if that is what is making the loader."""
    cls = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    maker = next(frame for frame in frames if not is_stokers_file(frame.f_code.co_filename))
    # A subclass that makes its own loader has a line of the user's to change.
    if is_users_file(maker.f_code.co_filename):
        return None
    for called, caller in reversed(list(pairwise(frames))):
        if cls and isinstance(trainer := called.f_locals.get("self"), cls):
            call = running_call(caller, called)
            if call is None or not call.is_users:
                return None
            names = (name for name, each in call.variables.items() if each is trainer)
            statements = (
                node.lineno
                for node in ast.walk(call.scope)
                if isinstance(node, ast.stmt) and node.lineno <= call.node.lineno
            )
            return next(names, None), SourceLine.at(call.file, max(statements))
    return None


def _assignments_of(value: object) -> Iterator[SourceCall]:
    """The calls whose results the callers gave to the variables that hold this, latest first."""
    for frame in users_frames():
        file, variables = frame.f_code.co_filename, variables_of(frame)
        names = {name for name, each in frame.f_locals.items() if each is value}
        calls = [
            call
            for node in ast.walk(syntax_tree(file))
            if isinstance(node, ast.Assign)
            and frame.f_code.co_firstlineno <= node.lineno <= frame.f_lineno
            and any(getattr(each, "id", None) in names for each in ast.walk(node.targets[0]))
            for call in ast.walk(node.value)
            if isinstance(call, ast.Call)
        ]
        for call in sorted(calls, key=lambda each: -each.lineno):
            yield SourceCall(file, call, variables)
