"""A function's syntax tree, if its source can be shown to compile to the code that runs."""

import __future__

import ast
import linecache
import types
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

Definition = ast.FunctionDef | ast.Lambda

_FUTURE_FLAGS = __future__.annotations.compiler_flag
# A line number that no real definition has, to find one again among the compiled code.
_MARK = 1 << 28


@lru_cache(maxsize=512)
def _definition(code: types.CodeType, filename: str) -> Definition | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(linecache.getlines(filename)))
            for statement in tree.body:
                for node in ast.walk(statement):
                    # A notebook compiles each statement alone, which can give other bytecode.
                    contexts = (tree, ast.Module([statement], []))
                    if _may_define(node, code) and any(_gives(c, node, code) for c in contexts):
                        return node  # type: ignore[return-value]
    except (SyntaxError, ValueError, RecursionError):
        pass
    return None


def definition_of(function: types.FunctionType) -> Definition | None:
    return _definition(function.__code__, function.__code__.co_filename)


def line_of(filename: str, number: int) -> str:
    return linecache.getline(filename, number).strip()


def _may_define(node: ast.AST, code: types.CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    return isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno


def _gives(tree: ast.Module, node: Any, code: types.CodeType) -> bool:
    lines, wanted = (node.lineno, node.end_lineno), code.co_firstlineno
    if isinstance(node, ast.Lambda):
        wanted, node.lineno, node.end_lineno = _MARK, _MARK, _MARK + 1
    try:
        compiled = compile(tree, "", "exec", code.co_flags & _FUTURE_FLAGS, dont_inherit=True)
    finally:
        node.lineno, node.end_lineno = lines
    same_place = (
        c for c in _inside(compiled) if (c.co_name, c.co_firstlineno) == (code.co_name, wanted)
    )
    return essence(code) in map(essence, same_place)


def _inside(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _inside(constant)


def essence(code: Any) -> Any:
    if isinstance(code, frozenset):
        return sorted(map(repr, code))
    if not isinstance(code, types.CodeType):
        return repr(code)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    counts = (
        code.co_argcount,
        code.co_posonlyargcount,
        code.co_kwonlyargcount,
        code.co_flags & 0x2AC,
    )
    return code.co_code, names, counts, list(map(essence, code.co_consts))
