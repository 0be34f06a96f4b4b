"""Reads a call in the source, with the values that its names have while it runs."""

import ast
import inspect
import linecache
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from types import FrameType
from typing import Any

from stoker.doctor.source_lines import SourceLine, is_users_file, syntax_tree

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class SourceCall:
    file: str
    node: ast.Call
    variables: Mapping[str, Any]

    @property
    def is_users(self) -> bool:
        return is_users_file(self.file)

    @property
    def callee(self) -> Any:
        return self.value_of(self.node.func)

    @cached_property
    def scope(self) -> ast.AST:
        """The innermost function around the call, or else the module."""
        return _scope_of(syntax_tree(self.file), self.node)

    def place_of(self, node: ast.expr) -> SourceLine:
        return SourceLine.at(self.file, node.lineno)

    def value_of(self, node: ast.expr) -> Any:
        """The value of a constant or of a dotted name; None for any other expression."""
        if isinstance(node, ast.Attribute):
            with suppress(Exception):  # a property may raise anything
                return getattr(self.value_of(node.value), node.attr)
        if isinstance(node, ast.Name):
            return self.variables.get(node.id)
        return node.value if isinstance(node, ast.Constant) else None

    def argument(self, name: str) -> ast.expr | None:
        """What the call passes for a parameter, by keyword or by position."""
        for keyword in self.node.keywords:
            if keyword.arg == name:
                return keyword.value
        for parameter, given in zip(parameters_of(self.callee), self.node.args, strict=False):
            if isinstance(given, ast.Starred) or parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
                break
            if parameter.name == name:
                return given
        return None

    @property
    def unpacked(self) -> list[ast.expr]:
        """The call's `**mappings`."""
        return [keyword.value for keyword in self.node.keywords if keyword.arg is None]

    def hands_on_keywords(self) -> bool:
        """Whether the call is given the `**kwargs` of the function around it."""
        rest = self.scope.args.kwarg if isinstance(self.scope, _FUNCTIONS) else None
        return rest is not None and rest.arg in map(ast.unparse, self.unpacked)

    def is_parameter(self, name: str) -> bool:
        if not isinstance(self.scope, _FUNCTIONS):
            return False
        return any(each.arg == name for each in self.scope.args.args + self.scope.args.kwonlyargs)

    def assigned(self, name: str) -> list[ast.expr | None]:
        """Each value that the function gives a variable; None where that is not `name = value`."""
        nodes = list(ast.walk(self.scope))
        values = {each.targets[0]: each.value for each in nodes if isinstance(each, ast.Assign)}
        stores = (n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        return [values.get(each) for each in stores if each.id == name]

    def entries(self, key: str) -> list[ast.expr]:
        """Each value that the function puts under this key in the call's `**mappings`."""
        names = {each.id for each in self.unpacked if isinstance(each, ast.Name)}
        # One mapping may be filled from another, as in `options.update(extra)`.
        names |= {
            node.id
            for statement in self._statements_on(names)
            for node in ast.walk(statement)
            if isinstance(node, ast.Name) and isinstance(self.value_of(node), dict)
        }
        nodes = (node for each in self._statements_on(names) for node in ast.walk(each))
        return [value for node in nodes for value in _entries_in(node, key)]

    def _statements_on(self, variables: set[str]) -> Iterator[ast.stmt]:
        """Those that begin with one of the variables: assignments, and calls of its methods."""
        for node in ast.walk(self.scope) if variables else ():
            if not isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr)):
                continue
            if re.split(r"\W", ast.unparse(node), maxsplit=1)[0] in variables:
                yield node


def _entries_in(node: ast.AST, key: str) -> Iterator[ast.expr]:
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        yield from (value for each, value in pairs if getattr(each, "value", None) == key)
    elif isinstance(node, ast.Call) and last_name(node.func) in ("dict", "update"):
        yield from (each.value for each in node.keywords if each.arg == key)
    elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).endswith(f"[{key!r}]"):
        yield node.value


def running_call(frame: FrameType, called: FrameType) -> SourceCall | None:
    """The call in `frame` that led to `called`. None without source, or if it is in doubt."""
    file, variables = frame.f_code.co_filename, variables_of(frame)
    linecache.lazycache(file, frame.f_globals)
    calls = [
        SourceCall(file, node, variables)
        for node in calls_in(syntax_tree(file))
        if node.lineno <= frame.f_lineno <= (node.func.end_lineno or 0)
    ]
    if len(calls) > 1 and hasattr(frame.f_code, "co_positions"):
        _, line, _, column = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        calls = [c for c in calls if (c.node.end_lineno, c.node.end_col_offset) == (line, column)]
    elif len(calls) > 1:  # Python 3.10 records no columns.
        owner = type(called.f_locals.get("self"))
        names = {called.f_code.co_name, *(cls.__name__ for cls in owner.__mro__)}
        calls = [each for each in calls if getattr(each.callee, "__name__", None) in names]
    return calls[0] if len(calls) == 1 else None


def variables_of(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_globals, **frame.f_locals}


def parameters_of(function: Any) -> list[inspect.Parameter]:
    with suppress(TypeError, ValueError):
        if isinstance(function, type):
            # Not the class's own signature, which is that of `Generic.__new__` in old versions.
            return list(inspect.signature(function.__init__).parameters.values())[1:]  # type: ignore[misc]
        return list(inspect.signature(function).parameters.values())
    return []


def last_name(node: ast.expr) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


@lru_cache(maxsize=64)
def calls_in(tree: ast.AST) -> list[ast.Call]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


@lru_cache(maxsize=256)
def _scope_of(tree: ast.AST, call: ast.Call) -> ast.AST:
    around = (
        node
        for node in ast.walk(tree)
        if isinstance(node, _FUNCTIONS) and node.lineno <= call.lineno <= (node.end_lineno or 0)
    )
    return max(around, key=lambda node: node.lineno, default=tree)
