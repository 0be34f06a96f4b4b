"""Recognises a `collate_fn` that only moves the samples' parts about: `tuple(zip(*batch))`."""

import ast
import builtins
import types
from typing import Any

from stoker.compiler.frontend.source import definition_of
from stoker.ops.op import Access, Effect
from stoker.ops.table import function_records
from stoker.state.code import names_in

_SYNTAX = (
    *(ast.Return, ast.Assign, ast.Expr, ast.Call, ast.keyword, ast.Starred, ast.Subscript),
    *(ast.Name, ast.Constant, ast.Tuple, ast.List, ast.Dict, ast.Slice, ast.Load, ast.Store),
    *(ast.ListComp, ast.DictComp, ast.comprehension),
)


def only_regroups(collate_fn: Any) -> bool:
    """If so, it neither draws, nor writes to a sample that the cache can hold, nor keeps one."""
    if type(collate_fn) is not types.FunctionType:
        return _moves_entries(collate_fn)
    has_state = collate_fn.__closure__ or collate_fn.__defaults__ or collate_fn.__kwdefaults__
    named = names_in(collate_fn.__code__).globals
    functions = (collate_fn.__globals__.get(name, vars(builtins).get(name)) for name in named)
    if has_state or not all(map(_moves_entries, functions)):
        return False
    body: Any = getattr(definition_of(collate_fn), "body", None)
    parts = body if type(body) is list else [body]
    return body is not None and all(_is_harmless(n) for part in parts for n in ast.walk(part))


def _moves_entries(function: Any) -> bool:
    records = function_records(function, traced=False)
    return any(op.access is Access.ENTRIES for op in records) and all(
        op.effect is Effect.PURE and not op.writes for op in records
    )


def _is_harmless(node: ast.AST) -> bool:
    is_store = type(node) is ast.Subscript and type(node.ctx) is not ast.Load
    return type(node) in _SYNTAX and not is_store
