"""Walks a function's statements. What it has no case for means no plan."""

import ast
import builtins
import inspect
import operator
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from stoker.compiler import primitives
from stoker.compiler.frontend.calls import Calls
from stoker.compiler.frontend.downloads import Download
from stoker.compiler.frontend.expressions import Expressions, OpenFile
from stoker.compiler.frontend.source import definition_of
from stoker.compiler.frontend.tracer import (
    BadExample,
    CannotTrace,
    LocalContainer,
    LocalTuple,
    Options,
    Value,
    local_items,
)
from stoker.compiler.graph import NO_EXAMPLE, Node, Site, example_of
from stoker.ops.libraries.pillow import OPEN
from stoker.ops.libraries.python import SETITEM
from stoker.ops.table import function_records
from stoker.ops.values import is_immutable

_MAX_DEPTH, _MAX_STATEMENTS = 12, 4000
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class Inliner:
    """Traces the bodies of functions, within limits on their depth and their length."""

    def __init__(self) -> None:
        self.depth = self.statements = 0

    def __call__(
        self, tracer: Calls, function: types.FunctionType, args: Sequence[Value], options: Options
    ) -> Value:
        caller = tracer.site
        self.depth += 1
        try:
            if self.depth > _MAX_DEPTH:
                tracer.refuse("its calls go too deep")
            tracer.site = Site(function.__code__.co_filename, function.__code__.co_firstlineno)
            return _Statements(self, tracer, function).run(args, options)
        finally:
            self.depth -= 1
            tracer.site = caller if self.depth else tracer.site


class _Statements(Expressions):
    """One call of a function. Each kind of statement has a method `_do_<kind>`."""

    def __init__(self, inliner: Inliner, tracer: Calls, function: types.FunctionType) -> None:
        super().__init__(tracer, function)
        self._inliner = inliner

    def run(self, args: Sequence[Value], options: Options) -> Value:
        function, refuse = self._function, self._tracer.refuse
        definition = definition_of(function)
        if definition is None:
            raise CannotTrace(
                f"the source of {function.__qualname__} is missing, or has changed since it was run"
            )
        if function.__code__.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
            refuse("it is a generator")
        # A notebook's autoreload replaces a function's code in place.
        self._tracer.guards.fact(_code_id, function, keep=function.__code__)
        self._names = self._bind(args, options)
        for part, wrap in (
            (definition.args.vararg, LocalTuple),
            (definition.args.kwarg, LocalContainer),
        ):
            if part:
                self._names[part.arg] = wrap(self._names[part.arg])
        self._first = args[0] if args else None
        if isinstance(definition, ast.Lambda):
            return self.value(definition.body)
        return next(self._block(definition.body), None)

    def _bind(self, args: Sequence[Value], options: Options) -> dict[str, Value]:
        function, code = self._function, self._function.__code__
        has_more = code.co_kwonlyargcount or code.co_flags & _VARIADIC
        if len(args) == code.co_argcount and not (options or has_more):
            return dict(zip(code.co_varnames, args, strict=False))
        self._tracer.guards.fact(_defaults_id, function, keep=function.__defaults__)
        self._tracer.guards.entries(function.__kwdefaults__)
        bare = types.FunctionType(code, {}, None, function.__defaults__, function.__closure__)
        bare.__kwdefaults__ = function.__kwdefaults__
        try:
            bound = inspect.signature(bare).bind(*args, **options)
        except TypeError as error:
            self._tracer.refuse(str(error))
        bound.apply_defaults()
        return dict(bound.arguments)

    def _block(self, statements: list[ast.stmt]) -> Iterator[Value]:
        """Yields what is returned, if anything is."""
        for node in statements:
            self._inliner.statements += 1
            self._tracer.site = Site(self._function.__code__.co_filename, node.lineno)
            if self._inliner.statements > _MAX_STATEMENTS:
                self._tracer.refuse("it takes too many steps")
            yield from self._case("_do", node)(node) or ()

    def _do_pass(self, _: ast.Pass) -> None:
        pass

    def _do_expr(self, node: ast.Expr) -> None:
        result = self.value(node.value)
        if type(result) is Node and result.op.writes:
            # `x.div_(2)` leaves its result in x.
            match node.value:
                case ast.Call(ast.Attribute(ast.Name(name))) if (
                    self._names.get(name) is result.args[0]
                ):
                    self._names[name] = result

    def _do_return(self, node: ast.Return) -> Iterator[Value]:
        yield node.value and self.value(node.value)

    def _do_assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _do_annassign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self._assign(node.target, self.value(node.value))

    def _do_augassign(self, node: ast.AugAssign) -> None:
        if not isinstance(node.target, ast.Name):
            self._refuse_write(node.target)
        tracer, operands = self._tracer, (self.value(node.target), self.value(node.value))
        function = self._operator(node.op)
        in_place = getattr(operator, f"i{function.__name__.rstrip('_')}")
        if is_immutable(example_of(operands[0])):
            checked = primitives.OnImmutable(in_place)
            result = tracer.library_call(function_records(function), checked, operands, {})
        else:
            result = tracer.call(in_place, operands, {})
        self._assign(node.target, result)

    def _do_if(self, node: ast.If) -> Iterator[Value]:
        raises = [
            bool(part) and isinstance(part[-1], ast.Raise) for part in (node.body, node.orelse)
        ]
        return self._block(node.body if self._truth(node.test, any(raises)) else node.orelse)

    def _do_assert(self, node: ast.Assert) -> None:
        if not sys.flags.optimize and not self._truth(node.test, may_assume=True):
            self._tracer.refuse("it fails", error=BadExample)

    def _do_raise(self, _: ast.Raise) -> None:
        self._tracer.refuse("it raises", error=BadExample)

    def _do_for(self, node: ast.For) -> Iterator[Value]:
        source = self.value(node.iter)
        items = self._tracer.elements(source)
        for item in items:
            self._assign(node.target, item)
            yield from self._block(node.body)
            if type(source) is LocalContainer and list(map(id, source.items)) != list(
                map(id, items)
            ):
                self._tracer.refuse("a loop changes what it goes over")
        yield from self._block(node.orelse)

    def _do_with(self, node: ast.With) -> Iterator[Value]:
        item, call = node.items[0], node.items[0].context_expr
        if len(node.items) != 1 or not isinstance(call, ast.Call):
            self._tracer.refuse("a with block is followed only for an image's file")
        entered: Any
        if isinstance(call.func, ast.Name) and self.value(call.func) is builtins.open:
            args = [self.value(each) for each in call.args]
            if args[1:] != ["rb"] or call.keywords:
                self._tracer.refuse("it opens a file itself")
            entered = OpenFile(args[0])
            images = entered.images
        elif type(entered := self.value(call)) is OpenFile:
            images = entered.images
        elif type(entered) is Download:
            entered = entered.entered(self._tracer)
        else:
            images = [entered]
            if type(entered) is not Node or entered.op is not OPEN:
                self._tracer.refuse("a with block is followed only for an image's file")
        if item.optional_vars:
            self._assign(item.optional_vars, entered)
        returned = next(self._block(node.body), NO_EXAMPLE)
        if type(entered) is Download:
            images = entered.close(self._tracer)
        elif not images:
            self._tracer.refuse("it opens a file itself")
        # The block closes the file, so its image is of no use afterwards.
        self._tracer.aliases.overwritten.update(images)
        yield from () if returned is NO_EXAMPLE else (returned,)

    def _do_import(self, node: ast.Import) -> None:
        for alias in node.names:
            module = self._module(alias.name)
            top = alias.name.partition(".")[0]
            self._names[alias.asname or top] = module if alias.asname else self._module(top)

    def _do_importfrom(self, node: ast.ImportFrom) -> None:
        module = self._module("." * node.level + (node.module or ""))
        for alias in node.names:
            self._names[alias.asname or alias.name] = self._tracer.attribute(module, alias.name)

    def _module(self, name: str) -> Any:
        return sys.modules.get(name) or self._tracer.refuse(f"{name} has not been imported yet")

    def _assign(self, target: ast.expr, value: Value) -> None:
        tracer = self._tracer
        if isinstance(target, ast.Name):
            self._names[target.id] = value
        elif isinstance(target, (ast.Tuple, ast.List)):
            items = tracer.elements(value, len(target.elts))
            if len(items) != len(target.elts):
                tracer.refuse("the number of values is wrong")
            for part, item in zip(target.elts, items, strict=True):
                self._assign(part, item)
        elif isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
            holder, key = self.value(target.value), self.value(target.slice)
            if type(local_items(holder)) is dict and is_immutable(key):
                holder.items[key] = value
            elif (
                type(holder) is LocalContainer
                or not tracer.is_plain(value)
                or not tracer.is_plain(holder)
            ):
                if type(holder) not in (LocalContainer, Node):
                    self._refuse_write(target)
                tracer.refuse_call(operator.setitem)
            else:
                result = tracer.known(SETITEM, operator.setitem, (holder, key, value))
                self._names[target.value.id] = result
        else:
            self._refuse_write(target)

    def _refuse_write(self, target: ast.expr) -> Any:
        advice = "To cache, use @stoker.cached on a function that takes the path"
        name = ast.unparse(target)
        self._tracer.refuse(f"it writes to {name}", advice if "cache" in name.lower() else "")


def _code_id(function: types.FunctionType) -> int:
    return id(function.__code__)


def _defaults_id(function: types.FunctionType) -> int:
    return id(function.__defaults__)
