"""Evaluates the expressions of one function, into constants and nodes."""

import ast
import builtins
import io
import operator
import types
from collections.abc import Iterator
from typing import Any

from stoker.compiler import primitives
from stoker.compiler.dataset_plan import ABSENT
from stoker.compiler.frontend.calls import Calls, Super
from stoker.compiler.frontend.downloads import Download
from stoker.compiler.frontend.tracer import Function, LocalContainer, LocalTuple, Value, local_items
from stoker.compiler.graph import NO_EXAMPLE, Node
from stoker.ops.libraries.pillow import OPEN
from stoker.ops.libraries.python import BOOL, CONTAINS, FORMAT, SLICE
from stoker.ops.op import Access
from stoker.ops.table import function_records
from stoker.ops.values import family_of, is_immutable

_OPERATORS: dict[type[ast.AST], Function] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.Invert: operator.inv,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ADVICE = {
    "Try": ("an exception handler", 'To drop bad samples, raise and pass on_error="skip"'),
    "While": ("a while loop", ""),
    "Global": ("it writes to a global", ""),
}
_LIBRARY_CHAINS = ("torch.nn.modules.container", "albumentations.core.composition")
_CHOICE = "Move a random choice into a transform, and a choice by the data into __init__"


class OpenFile:
    """`open(path, "rb")` or `io.BytesIO(data)`, which only `Image.open` may be given."""

    def __init__(self, path: Value) -> None:
        self.path = path
        self.images: list[Any] = []


class Expressions:
    """Each kind of expression has a method `_get_<kind>`, which returns its value."""

    def __init__(self, tracer: Calls, function: types.FunctionType) -> None:
        self._tracer, self._function = tracer, function
        self._names: dict[str, Any] = {}
        self._first: Any = None  # the first argument, for `super()`

    def _assign(self, target: ast.expr, value: Value) -> None:
        """A comprehension assigns to its variables as a statement does."""
        raise NotImplementedError

    def value(self, node: ast.expr) -> Value:
        return self._case("_get", node)(node)

    def _case(self, prefix: str, node: ast.AST) -> Any:
        kind = type(node).__name__
        method = getattr(self, f"{prefix}_{kind.lower()}", None)
        return method or self._tracer.refuse(
            *_ADVICE.get(kind, (f"{kind} syntax is not followed",))
        )

    def _truth(self, node: ast.expr, may_assume: bool = False) -> bool:
        """With `may_assume`, every sample is expected to answer as the example does."""
        if isinstance(node, ast.BoolOp):
            return (all if isinstance(node.op, ast.And) else any)(
                self._truth(v, may_assume) for v in node.values
            )
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return not self._truth(node.operand, may_assume)
        return self._is_true(self.value(node), may_assume)

    def _is_true(self, value: Value, may_assume: bool = False) -> bool:
        tracer = self._tracer
        if (items := local_items(value)) is not None:
            return bool(items)
        if type(value) in (Node, LocalContainer) or family_of(value):
            result = tracer.known(BOOL, bool, (value,))
            if type(result) is not Node:
                return bool(result)
            # Few Datasets give another type from sample to sample.
            tests_type = type(value) is Node and value.op.access is Access.TYPE
            if result.example is not NO_EXAMPLE and (may_assume or tests_type):
                return tracer.assume(result)
            advice = (
                'Call convert("RGB") on every image' if ".mode" in tracer.site.text else _CHOICE
            )
            tracer.refuse("a test on a per-sample value", advice)
        if any(
            tracer.lookups.on_class(type(value), name) is not ABSENT
            for name in ("__bool__", "__len__")
        ):
            if not type(value).__module__.startswith(_LIBRARY_CHAINS):
                tracer.refuse(f"a test on a {type(value).__name__}", "Write `is not None`")
            tracer.guards.fact(bool, value)
            return bool(value)
        return True

    def _operator(self, node: ast.AST) -> Function:
        cause = f"the operator {type(node).__name__} is not followed"
        return _OPERATORS.get(type(node)) or self._tracer.refuse(cause)

    def _operate(self, node: ast.AST, *values: Value) -> Value:
        if type(node) is ast.Add and {type(each) for each in values} <= {LocalTuple, tuple}:
            return LocalTuple((*values[0], *values[1]))
        return self._tracer.call(self._operator(node), values, {})

    def _get_constant(self, node: ast.Constant) -> Value:
        return node.value

    def _get_name(self, node: ast.Name) -> Value:
        function, name, code = self._function, node.id, self._function.__code__
        value = self._names.get(name, ABSENT)
        if value is ABSENT and name in code.co_freevars:
            cell = (function.__closure__ or ())[code.co_freevars.index(name)]
            value = self._tracer.lookups.take(_Cell(cell), name, cell)
        elif value is ABSENT and name not in (*code.co_varnames, *code.co_cellvars):
            value = self._tracer.lookups.take(function.__globals__, self._unmangled(name))
            value = vars(builtins).get(name, ABSENT) if value is ABSENT else value
        return self._tracer.refuse(f"{name} is not defined") if value is ABSENT else value

    def _unmangled(self, name: str) -> str:
        if name.startswith("__") and not name.endswith("__"):
            self._tracer.refuse("a private name is not followed", "Give it one underscore")
        return name

    def _get_attribute(self, node: ast.Attribute, called: bool = False) -> Value:
        return self._tracer.attribute(self._usable(node.value), self._unmangled(node.attr), called)

    def _usable(self, node: ast.expr) -> Value:
        value = self.value(node)
        return self._tracer.refuse("it reads a file itself") if type(value) is OpenFile else value

    def _get_subscript(self, node: ast.Subscript) -> Value:
        return self._tracer.item(self.value(node.value), self.value(node.slice))

    def _get_slice(self, node: ast.Slice) -> Value:
        parts = [part and self.value(part) for part in (node.lower, node.upper, node.step)]
        return self._tracer.known(SLICE, slice, parts)

    def _get_call(self, node: ast.Call) -> Value:
        tracer, func = self._tracer, node.func
        function = (
            self._get_attribute(func, True) if isinstance(func, ast.Attribute) else self.value(func)
        )
        collects = (function is tuple or function is list) and len(node.args) == 1
        if collects and isinstance(node.args[0], ast.GeneratorExp):
            items = self._get_listcomp(node.args[0]).items
            return LocalTuple(items) if function is tuple else LocalContainer(items)
        args = self._items(node.args)
        options = self._pairs([(k.arg and ast.Constant(k.arg), k.value) for k in node.keywords])
        if function is super:
            cls, instance = args or (self._get_name(ast.Name("__class__")), self._first)
            if isinstance(cls, type) and cls in type(instance).__mro__:
                return Super(cls, instance)
        if function is dict and not args:
            return LocalContainer(options)
        if any(type(each) is Download for each in (*args, *options.values())):
            if OPEN not in function_records(function) or len(args) != 1 or options:
                tracer.refuse("it passes a download on")
            args = [
                OpenFile(tracer.record(primitives.CONTENTS, io.BytesIO, [args[0].as_file(tracer)]))
            ]
        is_of_bytes = len(args) == 1 and type(args[0]) is Node and type(args[0].example) is bytes
        if function is io.BytesIO and is_of_bytes and not (options or args[0].constant):
            return OpenFile(tracer.record(primitives.CONTENTS, io.BytesIO, args))
        if any(type(each) is OpenFile for each in (*args, *options.values())):
            if OPEN not in function_records(function) or len(args) != 1 or args[0].images:
                tracer.refuse("it reads a file itself")
            args[0].images.append(tracer.call(function, [args[0].path], options))
            return args[0].images[0]
        return tracer.call(function, args, options)

    def _items(self, nodes: list[ast.expr]) -> list[Any]:
        items = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self._tracer.elements(self.value(node.value))
            else:
                items.append(self.value(node))
        return items

    def _pairs(self, nodes: Any) -> dict[Any, Any]:
        pairs = {}
        for key, value in nodes:
            if key is None:
                spread = self.value(value)
                pairs.update(
                    {k: self._tracer.item(spread, k) for k in self._tracer.elements(spread)}
                )
            elif is_immutable(name := self.value(key)):
                pairs[name] = self.value(value)
            else:
                self._tracer.refuse("a key depends on the sample")
        return pairs

    def _get_tuple(self, node: ast.Tuple) -> Value:
        return LocalTuple(self._items(node.elts))

    def _get_list(self, node: ast.List) -> Value:
        return LocalContainer(self._items(node.elts))

    def _get_dict(self, node: ast.Dict) -> Value:
        return LocalContainer(self._pairs(zip(node.keys, node.values, strict=True)))

    def _get_listcomp(self, node: ast.ListComp | ast.GeneratorExp) -> Value:
        return LocalContainer([self.value(node.elt) for _ in self._turns(node.generators)])

    def _get_dictcomp(self, node: ast.DictComp) -> Value:
        return LocalContainer(
            self._pairs((node.key, node.value) for _ in self._turns(node.generators))
        )

    def _turns(self, loops: list[ast.comprehension]) -> Iterator[None]:
        outer = dict(self._names)
        for item in self._tracer.elements(self.value(loops[0].iter)):
            self._assign(loops[0].target, item)
            if all(map(self._truth, loops[0].ifs)):
                yield from self._turns(loops[1:]) if loops[1:] else (None,)
        self._names = outer

    def _get_binop(self, node: ast.BinOp) -> Value:
        return self._operate(node.op, self.value(node.left), self.value(node.right))

    def _get_unaryop(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return not self._truth(node.operand)
        return self._operate(node.op, self.value(node.operand))

    def _get_boolop(self, node: ast.BoolOp) -> Value:
        for part in node.values[:-1]:
            if self._is_true(value := self.value(part)) == isinstance(node.op, ast.Or):
                return value
        return self.value(node.values[-1])

    def _get_ifexp(self, node: ast.IfExp) -> Value:
        return self.value(node.body if self._truth(node.test) else node.orelse)

    def _get_compare(self, node: ast.Compare) -> Value:
        left = self.value(node.left)
        for number, (op, part) in enumerate(zip(node.ops, node.comparators, strict=True), 1):
            result = self._compare(op, left, left := self.value(part))
            if number < len(node.ops) and not self._is_true(result, may_assume=True):
                break
        return result

    def _compare(self, op: ast.cmpop, left: Value, right: Value) -> Value:
        tracer = self._tracer
        if isinstance(op, (ast.In, ast.NotIn)):
            if type(right) is LocalContainer and type(right.items) is dict:
                right = tuple(right.items)
            found = tracer.known(CONTAINS, operator.contains, (right, left))
            return found if isinstance(op, ast.In) else tracer.call(operator.not_, (found,), {})
        if not isinstance(op, (ast.Is, ast.IsNot)):
            return self._operate(op, left, right)
        if not any(right is each for each in (None, True, False)):
            tracer.refuse("`is` is followed only with None, True and False")
        test = operator.is_ if isinstance(op, ast.Is) else operator.is_not
        if type(left) is not Node or (right is None and tracer.is_fixed(left)):
            return test(left, right)
        return tracer.call(test, (left, right), {})

    def _get_joinedstr(self, node: ast.JoinedStr) -> Value:
        return self._tracer.known(
            primitives.JOIN, primitives.join, list(map(self.value, node.values))
        )

    def _get_formattedvalue(self, node: ast.FormattedValue) -> Value:
        value = self.value(node.value)
        if node.conversion != -1:
            convert = {"s": str, "r": repr, "a": ascii}[chr(node.conversion)]
            value = self._tracer.call(convert, (value,), {})
        style = self.value(node.format_spec) if node.format_spec else ""
        return self._tracer.known(FORMAT, format, (value, style))


class _Cell:
    """A closure's variable, as a namespace."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def get(self, _: str, default: Any) -> Any:
        try:
            return self._cell.cell_contents
        except ValueError:
            return default
