"""A function's syntax tree, if its source can be shown to compile to the code that runs."""

import __future__

import ast
import copy
import linecache
import types
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

Definition = ast.FunctionDef | ast.Lambda

_FUTURE_FLAGS = __future__.annotations.compiler_flag
# A line number that no real definition has, to find one again among the compiled code.
_MARK = 1 << 20
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Source(NamedTuple):
    path: list[Any]  # the nodes from the file's top level down to the definition
    imports: list[Any]  # those of the file, which change a function's bytecode

    @property
    def definition(self) -> Definition:
        return self.path[-1]  # type: ignore[no-any-return]

    @property
    def class_name(self) -> str:
        """Of the innermost class around it, which private names are mangled with."""
        return next((n.name for n in reversed(self.path) if isinstance(n, ast.ClassDef)), "")

    def compile(self, code: types.CodeType, body: Any = None) -> types.CodeType | None:
        """The definition's code, or what it would be with another `body`."""
        node, first = copy.copy(self.definition), code.co_firstlineno
        node.body = body or node.body
        if isinstance(node, ast.Lambda):
            first, node.lineno, node.end_lineno = _MARK, _MARK, _MARK + 1
        module = ast.Module([*self.imports, _pruned(self.path, node)], [])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            flags = code.co_flags & _FUTURE_FLAGS
            whole = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
        place = (code.co_name, first)
        return next((c for c in _inside(whole) if (c.co_name, c.co_firstlineno) == place), None)


def source_of(code: types.CodeType) -> Source | None:
    return _source(code, code.co_filename)


def definition_of(function: types.FunctionType) -> Definition | None:
    source = source_of(function.__code__)
    return source and source.definition


def line_of(filename: str, number: int) -> str:
    return linecache.getline(filename, number).strip()


@lru_cache(maxsize=2048)
def _source(code: types.CodeType, filename: str) -> Source | None:
    try:
        tree, imports = _parse("".join(linecache.getlines(filename)))
        for path in _paths_to(code, tree):
            # A notebook compiles each statement alone, and so without the imports.
            for source in (Source(path, imports), Source(path, [])):
                if essence(source.compile(code)) == essence(code):
                    return source
    except (SyntaxError, ValueError, RecursionError):
        pass
    return None


@lru_cache(maxsize=32)
def _parse(text: str) -> tuple[ast.Module, list[Any]]:
    """A file's tree, and the imports of its top level."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(text)
    imports, statements = [], list[Any](tree.body)
    for node in statements:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            imports += [node] * (getattr(node, "module", "") != "__future__")
        elif not isinstance(node, (*_FUNCTIONS, ast.ClassDef, ast.expr)):
            statements += ast.iter_child_nodes(node)
    return tree, imports


def _paths_to(code: types.CodeType, parent: ast.AST) -> Iterator[list[Any]]:
    """The nodes from the top level down to each definition that starts where the code does."""
    line = code.co_firstlineno
    for node in ast.iter_child_nodes(parent):
        decorators = getattr(node, "decorator_list", None)
        first = getattr(decorators[0] if decorators else node, "lineno", line)
        if not first <= line <= getattr(node, "end_lineno", line):
            continue
        name = "<lambda>" if isinstance(node, ast.Lambda) else getattr(node, "name", None)
        if isinstance(node, Definition) and (name, first) == (code.co_name, line):
            yield [node]
        yield from ([node, *rest] for rest in _paths_to(code, node))


def _pruned(path: list[Any], definition: Definition) -> Any:
    """The outermost function or simple statement, inside its classes, without their other parts."""
    node, rest = path[0], path[1:]
    if isinstance(node, _FUNCTIONS) or not any(isinstance(each, ast.stmt) for each in rest):
        return _with_last(path, definition)
    if not isinstance(node, ast.ClassDef):
        return _pruned(rest, definition)
    emptied = copy.copy(node)
    emptied.body = [_pruned(rest, definition)]
    return emptied


def _with_last(path: list[Any], new: Any) -> Any:
    """A copy of the first node, with `new` in the place of the last. The tree is shared."""
    for parent, child in zip(path[-2::-1], path[::-1], strict=False):
        twin = copy.copy(parent)
        for name, part in ast.iter_fields(parent):
            if part is child:
                setattr(twin, name, new)
            elif type(part) is list:
                setattr(twin, name, [new if each is child else each for each in part])
        new = twin
    return new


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
