"""Walks a function's syntax tree. What it has no case for means no plan."""

import ast
import builtins
import inspect
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

from stoker.plan.nodes import ABSENT
from stoker.plan.reading import terms as t
from stoker.plan.reading.calls import Calls, Parent
from stoker.plan.reading.library import Known, family_of, is_immutable
from stoker.plan.reading.source import definition_of
from stoker.plan.reading.terms import UNKNOWN, NoPlan, Site, Term, example_of
from stoker.plan.reading.tracer import BadExample, Bag, Items

_MAX_DEPTH, _MAX_STATEMENTS = 12, 4000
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


class LeaveAlone(Exception):
    """This helper cannot be followed. The trace must start again, and call it as it is."""

    def __init__(self, function: Any, reason: NoPlan) -> None:
        self.function, self.reason = function, reason


class _Opened:
    """`open(path, "rb")`, which only `Image.open` may be given."""

    def __init__(self, path: Any) -> None:
        self.path = path
        self.images: list[Any] = []


class Walker:
    def __init__(self, tracer: Calls) -> None:
        self.tracer = tracer
        self.depth = self.statements = 0
        tracer.inline = self.inline

    def inline(self, function: types.FunctionType, args: Any, options: dict[str, Any]) -> Any:
        tracer, caller = self.tracer, self.tracer.site
        self.depth += 1
        try:
            if self.depth > _MAX_DEPTH:
                tracer.refuse("its calls go too deep")
            tracer.site = Site(function.__code__.co_filename, function.__code__.co_firstlineno)
            return _Frame(self, function).run(args, options)
        except NoPlan as reason:
            if self.depth == 1 or type(reason) is BadExample:
                raise
            raise LeaveAlone(function, reason) from None
        finally:
            self.depth -= 1
            tracer.site = caller if self.depth else tracer.site


class _Frame:
    def __init__(self, walker: Walker, function: types.FunctionType) -> None:
        self._walker, self._tracer, self._function = walker, walker.tracer, function
        self._names: dict[str, Any] = {}

    def run(self, args: Any, options: dict[str, Any]) -> Any:
        function, refuse = self._function, self._tracer.refuse
        definition = definition_of(function)
        if definition is None:
            raise NoPlan(
                f"the source of {function.__qualname__} is missing, or has changed since it was run"
            )
        if function.__code__.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
            refuse("it is a generator")
        bare = types.FunctionType(
            function.__code__, {}, None, function.__defaults__, function.__closure__
        )
        bare.__kwdefaults__ = function.__kwdefaults__
        try:
            bound = inspect.signature(bare).bind(*args, **options)
        except TypeError as error:
            refuse(str(error))
        bound.apply_defaults()
        self._names = dict(bound.arguments)
        for part, wrap in ((definition.args.vararg, Items), (definition.args.kwarg, Bag)):
            if part:
                self._names[part.arg] = wrap(self._names[part.arg])
        self._first = args[0] if args else None
        if isinstance(definition, ast.Lambda):
            return self.value(definition.body)
        return next(self._block(definition.body), None)

    def _block(self, statements: list[ast.stmt]) -> Iterator[Any]:
        """Yields what is returned, if anything is."""
        for node in statements:
            self._walker.statements += 1
            self._tracer.site = Site(self._function.__code__.co_filename, node.lineno)
            if self._walker.statements > _MAX_STATEMENTS:
                self._tracer.refuse("it takes too many steps")
            yield from self._case("_do", node)(node) or ()

    def value(self, node: ast.expr) -> Any:
        return self._case("_get", node)(node)

    def _case(self, prefix: str, node: ast.AST) -> Any:
        kind = type(node).__name__
        method = getattr(self, f"{prefix}_{kind.lower()}", None)
        return method or self._tracer.refuse(
            *_ADVICE.get(kind, (f"{kind} syntax is not followed",))
        )

    def _do_pass(self, _: ast.Pass) -> None:
        pass

    def _do_expr(self, node: ast.Expr) -> None:
        call = node.value
        result = self.value(call)
        # `x.div_(2)` leaves its result in x.
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            target = call.func.value
            if isinstance(target, ast.Name) and getattr(
                self._names.get(target.id), "overwritten", False
            ):
                self._names[target.id] = (
                    result if call.func.attr.endswith("_") else self._names[target.id]
                )

    def _do_return(self, node: ast.Return) -> Iterator[Any]:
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
        old, other, name = self.value(node.target), self.value(node.value), self._operator(node.op)
        op = getattr(operator, f"i{name.rstrip('_')}")
        if is_immutable(example_of(old)):
            self._assign(node.target, self._tracer.pure(Known(name), t.Unchanging(op), old, other))
        else:
            self._assign(node.target, self._tracer.in_place(name, op, old, other))

    def _do_if(self, node: ast.If) -> Iterator[Any]:
        raises = [
            bool(part) and isinstance(part[-1], ast.Raise) for part in (node.body, node.orelse)
        ]
        return self._block(node.body if self._truth(node.test, any(raises)) else node.orelse)

    def _do_assert(self, node: ast.Assert) -> None:
        if not sys.flags.optimize and not self._truth(node.test, guarded=True):
            self._tracer.refuse("it fails", error=BadExample)

    def _do_raise(self, _: ast.Raise) -> None:
        self._tracer.refuse("it raises", error=BadExample)

    def _do_for(self, node: ast.For) -> Iterator[Any]:
        source = self.value(node.iter)
        items = self._tracer.elements(source)
        for item in items:
            self._assign(node.target, item)
            yield from self._block(node.body)
            if type(source) is Bag and list(map(id, source.items)) != list(map(id, items)):
                self._tracer.refuse("a loop changes what it goes over")
        yield from self._block(node.orelse)

    def _do_with(self, node: ast.With) -> Iterator[Any]:
        item, call = node.items[0], node.items[0].context_expr
        if len(node.items) != 1 or not isinstance(call, ast.Call):
            self._tracer.refuse("a with block is followed only for an image's file")
        entered: Any
        if isinstance(call.func, ast.Name) and self.value(call.func) is builtins.open:
            args = [self.value(each) for each in call.args]
            if args[1:] != ["rb"] or call.keywords:
                self._tracer.refuse("it opens a file itself")
            entered = _Opened(args[0])
            images = entered.images
        else:
            images = [entered := self.value(call)]
            if getattr(entered, "name", None) != "PIL.Image.open":
                self._tracer.refuse("a with block is followed only for an image's file")
        if item.optional_vars:
            self._assign(item.optional_vars, entered)
        returned = next(self._block(node.body), UNKNOWN)
        if not images:
            self._tracer.refuse("it opens a file itself")
        for image in images:
            image.overwritten = True
        yield from () if returned is UNKNOWN else (returned,)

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

    def _assign(self, target: ast.expr, value: Any) -> None:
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
            if (
                type(holder) is Bag
                and type(holder.items) is dict
                and not holder.term
                and is_immutable(key)
            ):
                holder.items[key] = value
            elif type(holder) is Bag or not tracer.is_plain(value) or not tracer.is_plain(holder):
                if type(holder) not in (Bag, Term):
                    self._refuse_write(target)
                tracer.opaque(operator.setitem, holder, key, value)
            else:
                result = tracer.in_place("setitem", operator.setitem, holder, key, value)
                self._names[target.value.id] = holder if result.example is UNKNOWN else result
        else:
            self._refuse_write(target)

    def _refuse_write(self, target: ast.expr) -> Any:
        advice = "To cache, use @stoker.cached on a function that takes the path"
        name = ast.unparse(target)
        self._tracer.refuse(f"it writes to {name}", advice if "cache" in name.lower() else "")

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
        return self._tracer.refuse("it reads a file itself") if type(value) is _Opened else value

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
        if any(type(each) is _Opened for each in (*args, *options.values())):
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
