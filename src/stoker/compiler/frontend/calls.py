"""What attributes, subscripts and calls mean, for each kind of value that a trace meets."""

import builtins
import functools
import operator
import sys
import types
from collections import UserDict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compiler import graph as t
from stoker.compiler.dataset_plan import ABSENT
from stoker.compiler.frontend.dependencies import DICTS
from stoker.compiler.frontend.objects import Getter, bind, is_plain_field, is_readable
from stoker.compiler.frontend.tracer import Bag, Items, Tracer
from stoker.compiler.graph import UNKNOWN, Method, Term, example_of
from stoker.errors import Unsupported
from stoker.ops import library
from stoker.ops.image.rules import (
    V1,
    altered,
    chain_holders,
    flatten,
    identify,
    is_known,
    library_change,
    rule_for,
)
from stoker.ops.library import Known, family_of
from stoker.state.kinds import ATOMS
from stoker.state.settings import SETTINGS
from stoker.state.walk import BULK

_FRAME_READERS = ("locals", "vars", "globals", "eval", "exec", "dir", "setattr", "delattr", "super")
_IN_PLACE_METHODS = {"add_": "add", "sub_": "sub", "mul_": "mul", "div_": "truediv", "clamp_": ""}
_CONVERTERS = ("torch.FloatTensor", "torch.LongTensor", "torch.Tensor")
_FORM = ("shape", "ndim", "dtype")


class Bound(NamedTuple):
    """A method of a term, a bag or plain data, not yet called."""

    value: Any
    name: str


class Parent(NamedTuple):
    """`super()`."""

    cls: type
    instance: Any


class Calls(Tracer):
    def __init__(self, index: int, package: str, left_alone: set[Any]) -> None:
        super().__init__(index)
        self._package, self._left_alone = package, left_alone
        self.inline: Callable[[Any, Any, dict[str, Any]], Any]

    def attribute(self, value: Any, name: str, called: bool = False) -> Any:
        value = value.term or value if type(value) is Bag else value
        if type(value) is Parent:
            held = self.lookups.on_class(type(value.instance), name, after=value.cls)
            return self._found(lambda: bind(held, value.instance, type(value.instance)), name)
        if called and (type(value) in (Term, Bag, Items) or self._is_data(value)):
            return Bound(value, name)
        if type(value) is Term:
            example = value.example
            if value.fixed and name in _FORM and library.is_pure_attribute(example, name):
                return getattr(example, name)
            exposed = example is UNKNOWN or value.exposed
            if not exposed and (
                library.is_pure_attribute(example, name) or is_plain_field(example, name)
            ):
                return self.trusted(Known("getattr", aliases=True), getattr, (value, name), {})
            return self.opaque(getattr, value, name)
        if type(value) in (Bag, Items):
            self.refuse("a method is used without being called")
        if library.is_pure_attribute(value, name):
            return self.trusted(Known("getattr", aliases=True), getattr, (value, name), {})
        return self._found(lambda: self.lookups.attribute(value, name), name)

    def _found(self, look_up: Callable[[], Any], name: str, default: Any = UNKNOWN) -> Any:
        try:
            found = look_up()
        except Unsupported as reason:
            self.refuse(str(reason))
        if found is ABSENT and default is UNKNOWN:
            self.refuse(f"there is no attribute {name!r}")
        if type(found) is Getter and default is not UNKNOWN:
            self.refuse(f"whether there is an attribute {name!r} depends on code")
        if type(found) is Getter:
            return self.call(found.function, found.arguments, {})
        return default if found is ABSENT else found

    def item(self, value: Any, key: Any) -> Any:
        key = self.lift(key, escapes=False)
        value = self._mapping_inside(value) if type(key) is str else value
        own = (
            value
            if type(value) is Items
            else value.items
            if type(value) is Bag and not value.term
            else None
        )
        is_entry = type(value) in (list, tuple, *DICTS) and type(key) in ATOMS
        if (own is not None or is_entry) and type(key) is not Term:
            try:
                found = (value if is_entry else own)[key]  # type: ignore[index]
            except (LookupError, TypeError) as error:
                self.refuse(f"it raises {error!r:.80}")
            if is_entry:
                self.lookups.containers.append(value)
                self.depends.entry(value, key)
            elif not t.may_copy(key):
                self.refuse("an index may change unseen")
            else:
                self.depends.content(key)
            return (
                found
                if type(key) is not slice
                else Bag(found)
                if type(value) is Bag
                else Items(found)
            )
        if type(value) in (Term, Bag, Items) or family_of(value):
            is_part = type(value) is Term and value.op is t.unpack
            term = self.pure(Known("getitem", aliases=True), operator.getitem, value, key)
            if is_part and type(term) is Term:
                term.optional = True
            return term
        method = self.lookups.on_class(type(value), "__getitem__")
        if self._inlines(method):
            return self.inline(method, (value, key), {})
        return self.opaque(operator.getitem, value, key)

    def elements(self, value: Any, count: int | None = None) -> list[Any]:
        """What iterating gives. `count` is how many an assignment expects."""
        if type(value) is Bag and not value.term:
            return list(value.items)
        if (
            type(value) is Term
            and value.constant
            and not value.exposed
            and type(value.example) in (list, tuple)
        ):
            count = len(value.example)
            self.depends.form(value.example)
        if type(value) in (Items, tuple, list, dict, range, str, torch.Size):
            self.lookups.containers.append(value)
            if len(value) > BULK:
                self.refuse("a loop is too long to follow")
            self.depends.entries(value)
            return list(value)
        if count is None or type(value) not in (Term, Bag):
            self.refuse("a loop goes over a per-sample value, or an unknown object")
        parts = self.pure(Known("unpack", aliases=True), t.unpack, value, count)
        return [self.item(parts, number) for number in range(count)]

    def call(self, function: Any, args: Any, options: dict[str, Any]) -> Any:
        kind = type(function)
        if kind is Bound:
            return self._method(function.value, function.name, args, options)
        if kind in (Term, Bag, Items):
            return self.opaque(t.invoke, function, *args, **options)
        name = getattr(function, "__name__", "") if kind in (type, type(len)) else ""
        is_builtin = name and function is vars(builtins).get(name) and not options
        if is_builtin and (result := self._builtin(name, args)) is not UNKNOWN:
            return result
        if known := self.functions.get(id(function)):
            return self._function(known, function, args, options)
        if kind is functools.partial:
            self.lookups.containers.append(function.keywords)
            self.depends.entries(function.keywords)
            return self.call(
                function.func, (*function.args, *args), {**function.keywords, **options}
            )
        if kind is types.MethodType and self._inlines(function.__func__):
            return self.inline(function.__func__, (function.__self__, *args), options)
        if self._inlines(function):
            return self.inline(function, args, options)
        if (
            len(args) == 1
            and not options
            and (result := self._transform(function, args[0])) is not UNKNOWN
        ):
            return result
        if isinstance(function, type):
            return self._construct(function, args, options)
        method = self.lookups.on_class(kind, "__call__")
        if self._inlines(method):
            return self.inline(method, (function, *args), options)
        return self.opaque(function, *args, **options)

    def _inlines(self, function: Any) -> bool:
        return is_readable(function, self._package) and function not in self._left_alone

    def _builtin(self, name: str, args: Any) -> Any:
        first = args[0] if args else None
        if name in ("len", "callable") and len(args) != 1:
            return UNKNOWN
        is_own = type(first) is Items or (type(first) is Bag and not first.term)
        if name in _FRAME_READERS:
            self.refuse(f"it calls {name}()")
        if name == "len" and is_own:
            return len(self.elements(first))
        if name == "len" and type(first) is Term and first.fixed and np.ndim(first.example):
            return len(first.example)
        if name == "len" and type(first) not in (Term, Bag) and not family_of(first):
            method = self.lookups.on_class(type(first), "__len__")
            return self.inline(method, (first,), {}) if self._inlines(method) else UNKNOWN
        if (
            (name, len(args)) in (("getattr", 2), ("getattr", 3), ("hasattr", 2))
            and type(first) not in (Term, Bag, Items)
            and type(args[1]) is str
        ):
            if name == "getattr" and len(args) == 2:
                return self.attribute(first, args[1])
            default = args[2] if name == "getattr" else ABSENT
            found = self._found(lambda: self.lookups.attribute(first, args[1]), args[1], default)
            return found if name == "getattr" else found is not ABSENT
        if name == "isinstance" and len(args) == 2 and (cls := _certain_type(first)):
            classes = self.lift(args[1], escapes=False)
            listed = classes if type(classes) is tuple else (classes,)
            if all(type(each).__module__ in ("builtins", "abc", "torch._C") for each in listed):
                return issubclass(cls, classes)
        if name == "callable" and (cls := _certain_type(first)):
            return self.lookups.on_class(cls, "__call__") is not ABSENT
        if name in ("tuple", "list") and len(args) < 2 and (not args or type(first) is not Term):
            items = self.elements(first) if args else []
            return Items(items) if name == "tuple" else Bag(items)
        if name in ("zip", "enumerate") and args and (name == "zip" or len(args) == 1):
            columns = list(map(self.elements, args))
            rows = zip(*columns, strict=False) if name == "zip" else enumerate(columns[0])
            return Items(map(Items, rows))
        return UNKNOWN

    def _function(self, known: Known, function: Any, args: Any, options: dict[str, Any]) -> Any:
        first = example_of(self.lift(args[0], escapes=False)) if args else None
        usable = known.signature.fits(args, options)
        if usable and known.name == "torch.is_tensor" and (cls := _certain_type(args[0])):
            return issubclass(cls, torch.Tensor)
        if known.reads:
            settings = [self.lift(each, escapes=False) for each in (*args[1:], *options.values())]
            usable &= family_of(first) in ("str", "path")
            usable &= all(t.is_constant(each) and t.may_copy(each) for each in settings)
            usable &= (
                "default_loader" not in known.name
                or sys.modules["torchvision"].get_image_backend() == "PIL"
            )
        if known.name in _CONVERTERS:
            # Given a number, they make that many values and set none.
            usable &= type(first) in (list, np.ndarray, torch.Tensor)
        if known.name.startswith(("PIL", "torchvision")):
            usable &= not library_change()
        if usable and known.reads:
            for module, name in SETTINGS:
                if module in sys.modules:
                    self.depends.entry(vars(sys.modules[module]), name)
        if usable:
            return self.pure(known, function, *args, **options)
        return self.opaque(function, *args, **options)

    def _method(self, value: Any, name: str, args: Any, options: dict[str, Any]) -> Any:
        is_list = type(value) is Bag and type(value.items) is list
        if is_list and name == "append" and len(args) == 1 and not options:
            return value.items.append(args[0])
        mapping = value.items if type(value) is Bag else self._mapping_inside(value)
        if type(mapping) in DICTS and name in ("items", "keys", "values") and not (args or options):
            keys = self.elements(Items(mapping))
            if type(value) is not Bag:
                self.lookups.containers.append(mapping)
                self.depends.entries(mapping)
            parts = {"keys": keys, "values": mapping.values(), "items": map(Items, mapping.items())}
            return Items(parts[name])
        example = example_of(self.lift(value, escapes=False))
        writes = library.known_method(example, name[:-1]) if name in _IN_PLACE_METHODS else None
        if (
            writes
            and type(example) is torch.Tensor
            and writes.signature.fits(args, ())
            and not options
        ):
            return self.in_place(_IN_PLACE_METHODS[name], Method(name), value, *args)
        known = None if example is UNKNOWN else library.known_method(example, name)
        if known and name in ("to", "type"):
            kinds = (torch.dtype, type(torch.FloatTensor))
            known = (
                known
                if all(isinstance(each, kinds) for each in (*args, *options.values()))
                else None
            )
        # The keywords of `str.format` are the user's own names.
        formats = name == "format" and type(example) is str
        if (
            known
            and (formats or known.signature.fits(args, options))
            and not (family_of(example) == "image" and library_change())
        ):
            return self.pure(known, Method(name), value, *args, **options)
        if type(value) not in (Term, Bag, Items) and type(value) in (list, dict, set):
            self.refuse(f"it calls {name}() on one of the Dataset's own containers")
        return self.opaque(Method(name), value, *args, **options)

    def _transform(self, transform: Any, value: Any) -> Any:
        parts = flatten(transform)
        if len(parts) != 1 or parts[0] is not transform:
            if type(value) in (Items, Bag) or library_change():
                return UNKNOWN
            self.lookups.containers.append(vars(transform).get("transforms"))
            # Not the chain itself: a step of the user's inside it may change at every sample.
            for holder in chain_holders(transform):
                self.depends.entries(holder)
            for part in parts:
                value = self.call(part, (value,), {})
            return value
        version, name = identify(transform)
        if not name or type(value) is not Term or library_change():
            return UNKNOWN
        if is_known(transform):
            return self.transform(transform, rule_for(transform).random, value)
        if (version, name) == (V1, "Lambda") and not altered(transform):
            for holder in chain_holders(transform):
                self.depends.entries(holder)
            return self.call(self.lookups.take(vars(transform), "lambd"), (value,), {})
        if name == "ToPILImage" and not altered(transform) and self.is_plain(value):
            self.depends.content(transform)
            return self.trusted(Known("ToPILImage", aliases=True), t.invoke, (transform, value), {})
        return UNKNOWN

    def _construct(self, cls: type, args: Any, options: dict[str, Any]) -> Any:
        """A torchvision transform that is made inside the function is made once."""
        if cls.__module__.startswith(V1) and not library_change():
            values = [self.lift(each, escapes=False) for each in (*args, *options.values())]
            named = dict(zip(options, values[len(args) :], strict=True))
            init = getattr(vars(cls).get("__init__"), "__globals__", {}).get("__name__", V1)
            settled = all(type(each) is not Term and _may_build_on(each) for each in values)
            if settled and init.startswith(V1):
                try:
                    made = cls(*values[: len(args)], **named)
                except Exception as error:
                    self.refuse(f"it raises {error!r:.80}")
                if all(map(is_known, flatten(made))):
                    self.depends.content(values)
                    return made
        return self.opaque(cls, *args, **options)

    def _is_data(self, value: Any) -> bool:
        if isinstance(value, type) or hasattr(type(value), "_fields"):
            return False
        return family_of(value) is not None or self._mapping_inside(value) is not value

    def _mapping_inside(self, value: Any) -> Any:
        """The dict in a tokenizer's output."""
        cls = type(value)
        is_encoding = cls.__name__ == "BatchEncoding" and cls.__module__.startswith("transformers.")
        return self.lookups.take(vars(value), "data") if cls is UserDict or is_encoding else value


def _may_build_on(argument: Any) -> bool:
    """Whether a transform's constructor may be given it just once."""
    parts = argument if type(argument) in (list, tuple) else [argument]
    return len(parts) <= BULK and all(t.may_copy(p) or identify(p)[1] for p in parts)


def _certain_type(value: Any) -> type | None:
    if type(value) is Term:
        return (
            type(value.example)
            if value.fixed or (value.constant and value.example is not UNKNOWN)
            else None
        )
    return (
        tuple if type(value) is Items else type(value.items) if type(value) is Bag else type(value)
    )
