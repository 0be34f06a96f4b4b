"""What attributes, subscripts and calls mean, for each kind of value that a trace meets."""

import builtins
import functools
import operator
import sys
import types
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compiler import primitives
from stoker.compiler.frontend.downloads import Download, download
from stoker.compiler.frontend.objects import Getter, bind, is_plain_field, is_readable
from stoker.compiler.frontend.tracer import (
    TRACED,
    Function,
    LocalContainer,
    LocalTuple,
    Options,
    Tracer,
    Value,
    local_items,
)
from stoker.compiler.graph import NO_EXAMPLE, Node, example_of, is_constant
from stoker.compiler.guards import DICTS, may_copy
from stoker.errors import Unsupported
from stoker.ops.image.rules import (
    V1,
    altered,
    chain_holders,
    flatten,
    identify,
    is_known,
    library_change,
    transform_record,
)
from stoker.ops.libraries.json import LOADS
from stoker.ops.libraries.python import DECODE, GETITEM
from stoker.ops.libraries.torch import IS_TENSOR
from stoker.ops.objects import object_type
from stoker.ops.op import Access, Effect, Op
from stoker.ops.table import attribute_record, choose, function_records, method_records
from stoker.ops.values import Family, family_of
from stoker.state.kinds import ABSENT, ATOMS
from stoker.state.settings import SETTINGS
from stoker.state.walk import BULK

# These see or change variables and attributes behind the trace's back.
_REFLECTION = (locals, vars, globals, eval, exec, dir, setattr, delattr, super)
# What the methods for special cases return if theirs is not the case.
_NO_CASE: Any = object()

Inline = Callable[["Calls", types.FunctionType, Sequence[Value], Options], Value]


class BoundMethod(NamedTuple):
    """A method of a node, a local container or plain data, not yet called."""

    value: Value
    name: str


class Super(NamedTuple):
    cls: type
    instance: object


class Calls(Tracer):
    def __init__(self, index: object, package: str, inline: Inline) -> None:
        super().__init__(index)
        self._package, self._inline = package, inline

    def inline(self, function: Any, args: Sequence[Value], options: Options) -> Value:
        """Trace the body of one of the user's functions."""
        return self._inline(self, function, args, options)

    def attribute(self, value: Value, name: str, called: bool = False) -> Value:
        if type(value) is Super:
            held = self.lookups.on_class(type(value.instance), name, after=value.cls)
            return self._found(lambda: bind(held, value.instance, type(value.instance)), name)
        if type(value) is Download:
            return BoundMethod(value, name) if called else value.attribute(self, name)
        if called and (type(value) in TRACED or self._is_data(value) or _downloads(value, name)):
            return BoundMethod(value, name)
        if type(value) in (LocalContainer, LocalTuple):
            self.refuse("a method is used without being called")
        example = example_of(value)
        op = attribute_record(example, name)
        if type(value) is Node:
            if example is NO_EXAMPLE:
                self.refuse(f"the attribute {name} has no whole-batch form")
            if op and op.access is Access.SHAPE and value.fixed:
                return getattr(example, name)
            if not (op or is_plain_field(example, name)):
                self.refuse(f"the attribute {name} has no whole-batch form")
        elif op is None:
            return self._found(lambda: self.lookups.attribute(value, name), name)
        return self.record(op or primitives.FIELD, getattr, (value, name))

    def _found(self, look_up: Callable[[], object], name: str, default: Value = _NO_CASE) -> Value:
        try:
            found = look_up()
        except Unsupported as reason:
            self.refuse(str(reason))
        if found is ABSENT and default is _NO_CASE:
            self.refuse(f"there is no attribute {name!r}")
        if type(found) is Getter and default is not _NO_CASE:
            self.refuse(f"whether there is an attribute {name!r} depends on code")
        if type(found) is Getter:
            return self.call(found.function, found.arguments, {})
        return default if found is ABSENT else found

    def item(self, value: Value, key: Value) -> Value:
        key = self.lift(key)
        if type(value) is Download:
            return value.item(self, key)
        value = self._mapping_inside(value) if type(key) is str else value
        if type(value) in (list, tuple, *DICTS) and type(key) in ATOMS:
            found = self._entry(value, key)
            self.guards.entry(value, key)
            return found
        if (items := local_items(value)) is not None and type(key) is not Node:
            found = self._entry(items, key)
            if not may_copy(key):
                self.refuse("an index may change unseen")
            self.guards.content(key)
            return type(value)(found) if type(key) is slice else found
        if type(value) in TRACED or family_of(value):
            return self.known(GETITEM, operator.getitem, (value, key))
        method = self.lookups.on_class(type(value), "__getitem__")
        if self._inlines(method):
            return self.inline(method, (value, key), {})
        self.refuse_call(operator.getitem)

    def _entry(self, container: Any, key: object) -> Value:
        try:
            return container[key]
        except (LookupError, TypeError) as error:
            self.refuse(f"it raises {error!r:.80}")

    def elements(self, value: Value, count: int | None = None) -> list[Value]:
        """What iterating gives. `count` is how many an assignment expects."""
        if (items := local_items(value)) is not None:
            return list(items)
        is_sequence = type(value) is Node and type(value.example) in (list, tuple)
        if is_sequence and value.constant:
            count = len(value.example)
            self.guards.form(value.example)
        if type(value) in (tuple, list, dict, range, str, torch.Size):
            if len(value) > BULK:
                self.refuse("a loop is too long to follow")
            self.guards.entries(value)
            return list(value)
        if count is None or type(value) not in TRACED:
            self.refuse("a loop goes over a per-sample value, or an unknown object")
        parts = self.known(primitives.UNPACK, primitives.unpack, (value, count))
        return [self.item(parts, number) for number in range(count)]

    def call(self, function: Value, args: Sequence[Value], options: Options) -> Value:
        kind = type(function)
        if kind is BoundMethod:
            return self._method(function.value, function.name, args, options)
        if kind in TRACED:
            self.refuse("what it calls depends on the sample")
        is_builtin = kind in (type, type(len)) and vars(builtins).get(function.__name__) is function
        if is_builtin and not options and (result := self._builtin(function, args)) is not _NO_CASE:
            return result
        if records := [op for op in function_records(function, traced=False) if op.body]:
            return download(self, records, function, args, options)
        if records := function_records(function) or self._parsers(function_records, function):
            return self.library_call(records, function, args, options)
        if kind is functools.partial:
            self.guards.entries(function.keywords)
            keywords = {**function.keywords, **options}
            return self.call(function.func, (*function.args, *args), keywords)
        if kind is types.MethodType and self._inlines(function.__func__):
            return self.inline(function.__func__, (function.__self__, *args), options)
        if self._inlines(function):
            return self.inline(function, args, options)
        is_unary = len(args) == 1 and not options
        if is_unary and (result := self._transform(function, args[0])) is not _NO_CASE:
            return result
        if isinstance(function, type):
            return self._construct(function, args, options)
        method = self.lookups.on_class(kind, "__call__")
        if self._inlines(method):
            return self.inline(method, (function, *args), options)
        self.refuse_call(function)

    def library_call(
        self, records: list[Op], function: Function, args: Sequence[Value], options: Options
    ) -> Value:
        """A call that is known if one of `records` covers its arguments."""
        lifted, named = list(map(self.lift, args)), {n: self.lift(v) for n, v in options.items()}
        examples = {name: example_of(value) for name, value in named.items()}
        op = choose(records, list(map(example_of, lifted)), examples)
        has_contents = any(type(e) is Node and e.op is primitives.CONTENTS for e in lifted[:1])
        if op is IS_TENSOR and (cls := self._certain_type(args[0])):
            return issubclass(cls, torch.Tensor)
        if op and op.effect is Effect.READ:
            has_path = lifted and family_of(example_of(lifted[0])) in (Family.STR, Family.PATH)
            has_path = has_path or has_contents
            others = (*lifted[1:], *named.values())
            if not (has_path and all(is_constant(each) and may_copy(each) for each in others)):
                op = None
            for module, name in SETTINGS:
                if op and module in sys.modules:
                    self.guards.entry(vars(sys.modules[module]), name)
        if op is None:
            self.refuse_call(function)
        return (self.record if has_contents else self.known)(op, function, args, options)

    def _parsers(self, look_up: Callable[..., list[Op]], *what: Any) -> list[Op]:
        """For a shard's labels. Any other Dataset that parses text gains more by being kept."""
        records = look_up(*what, traced=False) if self.has_fetched else ()
        return [op for op in records if op in (LOADS, DECODE)]

    def _inlines(self, function: object) -> bool:
        return is_readable(function, self._package)

    def _builtin(self, function: Any, args: Sequence[Value]) -> Value:
        """The built-in functions that are a part of the language, and are followed as syntax is."""
        if function in _REFLECTION:
            self.refuse(f"it calls {function.__name__}()")
        count, first = len(args), args[0] if args else None
        if function is len and count == 1:
            return self._length(first)
        if (function, count) in ((getattr, 2), (getattr, 3), (hasattr, 2)):
            if type(first) in TRACED or type(name := args[1]) is not str:
                return _NO_CASE
            if function is getattr and count == 2:
                return self.attribute(first, name)
            default = args[2] if function is getattr else ABSENT
            found = self._found(lambda: self.lookups.attribute(first, name), name, default)
            return found if function is getattr else found is not ABSENT
        if function is isinstance and count == 2 and (cls := self._certain_type(first)):
            classes = self.lift(args[1])
            listed = classes if type(classes) is tuple else (classes,)
            if all(type(each).__module__ in ("builtins", "abc", "torch._C") for each in listed):
                return issubclass(cls, classes)
        if function is callable and count == 1 and (cls := self._certain_type(first)):
            return self.lookups.on_class(cls, "__call__") is not ABSENT
        if function in (tuple, list) and count < 2 and type(first) is not Node:
            items = self.elements(first) if args else []
            return LocalTuple(items) if function is tuple else LocalContainer(items)
        if (function is zip and args) or (function is enumerate and count == 1):
            columns: list[Any] = list(map(self.elements, args))
            return LocalTuple(map(LocalTuple, function(*columns)))
        return _NO_CASE

    def _length(self, value: Value) -> Value:
        if (items := local_items(value)) is not None:
            return len(items)
        if self.is_fixed(value) and np.ndim(value.example):
            return len(value.example)
        if type(value) in TRACED or family_of(value):
            return _NO_CASE
        method = self.lookups.on_class(type(value), "__len__")
        return self.inline(method, (value,), {}) if self._inlines(method) else _NO_CASE

    def _certain_type(self, value: Value) -> type | None:
        if type(value) is Node:
            is_certain = self.is_fixed(value) or (
                value.constant and value.example is not NO_EXAMPLE
            )
            return type(value.example) if is_certain else None
        if type(value) is LocalContainer:
            return type(value.items)
        return tuple if type(value) is LocalTuple else type(value)

    def _method(self, value: Value, name: str, args: Sequence[Value], options: Options) -> Value:
        if type(value) is Download:
            return value.call(self, name, args, options)
        if records := _downloads(value, name):
            return download(self, records, primitives.Method(name), (value, *args), options)
        is_local = type(value) is LocalContainer
        held = value.items if is_local else self._mapping_inside(value)
        if is_local and type(held) is list and name == "append" and len(args) == 1 and not options:
            return held.append(args[0])
        if type(held) in DICTS and name in ("items", "keys", "values") and not (args or options):
            if len(held) > BULK:
                self.refuse("a loop is too long to follow")
            if not is_local:
                self.guards.entries(held)
            view = getattr(held, name)()
            return LocalTuple(map(LocalTuple, view) if name == "items" else view)
        example = example_of(self.lift(value))
        records = method_records(example, name) or self._parsers(method_records, example, name)
        return self.library_call(records, primitives.Method(name), (value, *args), options)

    def _transform(self, transform: Any, value: Value) -> Value:
        parts = flatten(transform)
        if len(parts) != 1 or parts[0] is not transform:
            if type(value) in (LocalTuple, LocalContainer) or library_change():
                return _NO_CASE
            self._guard_chain(transform)
            for part in parts:
                value = self.call(part, (value,), {})
            return value
        version, name = identify(transform)
        if not name or type(value) is not Node or library_change() or altered(transform):
            return _NO_CASE
        if (version, name) == (V1, "Lambda"):
            self._guard_chain(transform)
            return self.call(self.lookups.take(vars(transform), "lambd"), (value,), {})
        op = transform_record(transform)
        if op and is_known(transform):
            return self.transform(op, transform, value)
        if op and not op.image and self.is_plain(value):
            self.guards.content(transform)
            return self.record(op, transform, (value,))
        return _NO_CASE

    def _guard_chain(self, chain: object) -> None:
        """Guard which steps it has. Not their state, as the user's may change at every sample."""
        for holder in chain_holders(chain):
            self.guards.entries(holder)

    def _construct(self, cls: type, args: Sequence[Value], options: Options) -> Value:
        """A torchvision transform that is made inside the function is made once."""
        if cls.__module__.startswith(V1) and not library_change():
            values = list(map(self.lift, (*args, *options.values())))
            named = dict(zip(options, values[len(args) :], strict=True))
            init = getattr(vars(cls).get("__init__"), "__globals__", {}).get("__name__", V1)
            settled = all(type(each) is not Node and _may_build_on(each) for each in values)
            if settled and init.startswith(V1):
                try:
                    made = cls(*values[: len(args)], **named)
                except Exception as error:
                    self.refuse(f"it raises {error!r:.80}")
                if all(map(is_known, flatten(made))):
                    self.guards.content(values)
                    return made
        self.refuse_call(cls)

    def _is_data(self, value: object) -> bool:
        if isinstance(value, type) or hasattr(type(value), "_fields"):
            return False
        return family_of(value) is not None or self._mapping_inside(value) is not value

    def _mapping_inside(self, value: Value) -> Value:
        """The dict in a tokenizer's output."""
        cls = type(value)
        is_encoding = cls.__name__ == "BatchEncoding" and cls.__module__.startswith("transformers.")
        return self.lookups.take(vars(value), "data") if cls is UserDict or is_encoding else value


def _downloads(owner: Value, name: str) -> list[Op]:
    """The records of a client's method that downloads."""
    is_client = object_type(type(owner)) is not None
    return [op for op in method_records(owner, name, traced=False) if op.body] if is_client else []


def _may_build_on(argument: Any) -> bool:
    """Whether a transform's constructor may be given it just once."""
    parts = argument if type(argument) in (list, tuple) else [argument]
    return len(parts) <= BULK and all(may_copy(part) or identify(part)[1] for part in parts)
