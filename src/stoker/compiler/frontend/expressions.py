"""Evaluates the expressions of one function, into constants and terms."""

import ast
import builtins
import operator
import types
from collections.abc import Iterator
from typing import Any

from stoker.compiler import graph as t
from stoker.compiler.dataset_plan import ABSENT
from stoker.compiler.frontend.calls import Calls, Parent
from stoker.compiler.frontend.tracer import Bag, Items
from stoker.compiler.graph import UNKNOWN, Term, example_of
from stoker.ops.library import Known, family_of, is_immutable

_OPERATORS = {
    "Add": "add",
    "Sub": "sub",
    "Mult": "mul",
    "Div": "truediv",
    "FloorDiv": "floordiv",
    "Mod": "mod",
    "Pow": "pow",
    "BitAnd": "and_",
    "BitOr": "or_",
    "USub": "neg",
    "Invert": "inv",
    "Eq": "eq",
    "NotEq": "ne",
    "Lt": "lt",
    "LtE": "le",
    "Gt": "gt",
    "GtE": "ge",
}
_ADVICE = {
    "Try": ("an exception handler", 'To drop bad samples, raise and pass on_error="skip"'),
    "While": ("a while loop", ""),
    "Global": ("it writes to a global", ""),
}
_LIBRARY_CHAINS = ("torch.nn.modules.container", "albumentations.core.composition")
_CHOICE = "Move a random choice into a transform, and a choice by the data into __init__"
# Tests of what a value is, which few Datasets answer differently from sample to sample.
_FORMAL = ("builtins.isinstance", "torch.is_tensor", "is_", "is_not")


class Opened:
    """`open(path, "rb")`, which only `Image.open` may be given."""

    def __init__(self, path: Any) -> None:
        self.path = path
        self.images: list[Any] = []


class Expressions:
    def __init__(self, tracer: Calls, function: types.FunctionType) -> None:
        self._tracer, self._function = tracer, function
        self._names: dict[str, Any] = {}
        self._first: Any = None  # the first argument, for `super()`

    def _assign(self, target: ast.expr, value: Any) -> None:
        """A comprehension assigns to its variables as a statement does."""
        raise NotImplementedError

    def value(self, node: ast.expr) -> Any:
        return self._case("_get", node)(node)

    def _case(self, prefix: str, node: ast.AST) -> Any:
        kind = type(node).__name__
        method = getattr(self, f"{prefix}_{kind.lower()}", None)
        return method or self._tracer.refuse(
            *_ADVICE.get(kind, (f"{kind} syntax is not followed",))
        )

    def _truth(self, node: ast.expr, guarded: bool = False) -> bool:
        if isinstance(node, ast.BoolOp):
            return (all if isinstance(node.op, ast.And) else any)(
                self._truth(v, guarded) for v in node.values
            )
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return not self._truth(node.operand, guarded)
        return self._is_true(self.value(node), guarded)

    def _is_true(self, value: Any, guarded: bool = False) -> bool:
        tracer = self._tracer
        if type(value) is Items or (type(value) is Bag and not value.term):
            return bool(tracer.elements(value))
        if type(value) in (Term, Bag) or family_of(value):
            result = tracer.pure(Known("bool"), bool, value)
            if type(result) is not Term:
                return bool(result)
            if result.example is not UNKNOWN and (guarded or value.name in _FORMAL):
                return tracer.check(result)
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
            tracer.depends.fact(bool, value)
            return bool(value)
        return True

    def _operator(self, node: ast.AST) -> str:
        kind = type(node).__name__
        return _OPERATORS.get(kind) or self._tracer.refuse(f"the operator {kind} is not followed")

    def _operate(self, node: ast.AST, *values: Any) -> Any:
        name = self._operator(node)
        if name == "add" and {type(each) for each in values} <= {Items, tuple}:
            return Items((*values[0], *values[1]))
        if name == "pow" and "tensor" in (family_of(example_of(each)) for each in values):
            return self._tracer.opaque(operator.pow, *values)
        holds = any(
            type(each) in (Bag, Items) or type(example_of(each)) in (list, tuple) for each in values
        )
        result = self._tracer.pure(Known(name), getattr(operator, name), *values)
        if holds and type(result) is Term and type(result.example) in (list, tuple):
            result.owner = None
        return result

    def _get_constant(self, node: ast.Constant) -> Any:
        return node.value

    def _get_name(self, node: ast.Name) -> Any:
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

    def _get_attribute(self, node: ast.Attribute, called: bool = False) -> Any:
        return self._tracer.attribute(self._usable(node.value), self._unmangled(node.attr), called)

    def _usable(self, node: ast.expr) -> Any:
        value = self.value(node)
        return self._tracer.refuse("it reads a file itself") if type(value) is Opened else value

    def _get_subscript(self, node: ast.Subscript) -> Any:
        return self._tracer.item(self.value(node.value), self.value(node.slice))

    def _get_slice(self, node: ast.Slice) -> Any:
        parts = [part and self.value(part) for part in (node.lower, node.upper, node.step)]
        return self._tracer.pure(Known("builtins.slice"), slice, *parts)

    def _get_call(self, node: ast.Call) -> Any:
        tracer, func = self._tracer, node.func
        function = (
            self._get_attribute(func, True) if isinstance(func, ast.Attribute) else self.value(func)
        )
        collects = (function is tuple or function is list) and len(node.args) == 1
        if collects and isinstance(node.args[0], ast.GeneratorExp):
            items = self._get_listcomp(node.args[0]).items
            return Items(items) if function is tuple else Bag(items)
        args = self._items(node.args)
        options = self._pairs([(k.arg and ast.Constant(k.arg), k.value) for k in node.keywords])
        if function is super:
            cls, instance = args or (self._get_name(ast.Name("__class__")), self._first)
            if isinstance(cls, type) and cls in type(instance).__mro__:
                return Parent(cls, instance)
        if function is dict and not args:
            return Bag(options)
        if any(type(each) is Opened for each in (*args, *options.values())):
            known = tracer.functions.get(id(function))
            if not known or known.name != "PIL.Image.open" or len(args) != 1 or args[0].images:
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

    def _get_tuple(self, node: ast.Tuple) -> Any:
        return Items(self._items(node.elts))

    def _get_list(self, node: ast.List) -> Any:
        return Bag(self._items(node.elts))

    def _get_dict(self, node: ast.Dict) -> Any:
        return Bag(self._pairs(zip(node.keys, node.values, strict=True)))

    def _get_listcomp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        return Bag([self.value(node.elt) for _ in self._turns(node.generators)])

    def _get_dictcomp(self, node: ast.DictComp) -> Any:
        return Bag(self._pairs((node.key, node.value) for _ in self._turns(node.generators)))

    def _turns(self, loops: list[ast.comprehension]) -> Iterator[None]:
        outer = dict(self._names)
        for item in self._tracer.elements(self.value(loops[0].iter)):
            self._assign(loops[0].target, item)
            if all(map(self._truth, loops[0].ifs)):
                yield from self._turns(loops[1:]) if loops[1:] else (None,)
        self._names = outer

    def _get_binop(self, node: ast.BinOp) -> Any:
        return self._operate(node.op, self.value(node.left), self.value(node.right))

    def _get_unaryop(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return not self._truth(node.operand)
        return self._operate(node.op, self.value(node.operand))

    def _get_boolop(self, node: ast.BoolOp) -> Any:
        for part in node.values[:-1]:
            if self._is_true(value := self.value(part)) == isinstance(node.op, ast.Or):
                return value
        return self.value(node.values[-1])

    def _get_ifexp(self, node: ast.IfExp) -> Any:
        return self.value(node.body if self._truth(node.test) else node.orelse)

    def _get_compare(self, node: ast.Compare) -> Any:
        left = self.value(node.left)
        for number, (op, part) in enumerate(zip(node.ops, node.comparators, strict=True), 1):
            result = self._compare(op, left, left := self.value(part))
            if number < len(node.ops) and not self._is_true(result, guarded=True):
                break
        return result

    def _compare(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        tracer = self._tracer
        if isinstance(op, (ast.In, ast.NotIn)):
            if type(right) is Bag and type(right.items) is dict and not right.term:
                right = tuple(right.items)
            found = tracer.pure(Known("contains"), operator.contains, right, left)
            return (
                found if isinstance(op, ast.In) else tracer.pure(Known("not"), operator.not_, found)
            )
        if not isinstance(op, (ast.Is, ast.IsNot)):
            return self._operate(op, left, right)
        if not any(right is each for each in (None, True, False)):
            tracer.refuse("`is` is followed only with None, True and False")
        test = operator.is_ if isinstance(op, ast.Is) else operator.is_not
        if type(left) is not Term or (right is None and left.fixed):
            return test(left, right)
        return tracer.pure(Known(test.__name__), test, left, right)

    def _get_joinedstr(self, node: ast.JoinedStr) -> Any:
        return self._tracer.pure(Known("text"), t.make_text, *map(self.value, node.values))

    def _get_formattedvalue(self, node: ast.FormattedValue) -> Any:
        value = self.value(node.value)
        if node.conversion != -1:
            convert = {"s": str, "r": repr, "a": ascii}[chr(node.conversion)]
            value = self._tracer.pure(Known("text"), convert, value)
        style = self.value(node.format_spec) if node.format_spec else ""
        return self._tracer.pure(Known("text"), format, value, style)


class _Cell:
    """A closure's variable, as a namespace."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def get(self, _: str, default: Any) -> Any:
        try:
            return self._cell.cell_contents
        except ValueError:
            return default
