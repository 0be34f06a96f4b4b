"""Looks names up on the user's objects without running their code, and notes each that it took."""

import types
from typing import Any, NamedTuple

import torch

from stoker.adapters.torch import MEMBERS
from stoker.compiler.dataset_plan import ABSENT, Binding
from stoker.errors import Unsupported
from stoker.state.code import is_users

_STOCK_LOOKUPS: tuple[Any, ...] = tuple(
    cls.__getattribute__ for cls in (object, dict, tuple, list, types.SimpleNamespace)
)
_NATIVE_FIELDS = ("member_descriptor", "_tuplegetter")
# Their Datasets are ordinary Python, and are read as a user's are.
_READABLE = ("torch.utils.data.dataset", "torchvision.datasets.")


class Getter(NamedTuple):
    """The attribute is what `function(*arguments)` returns."""

    function: Any
    arguments: tuple[Any, ...]


def is_readable(function: Any, package: str) -> bool:
    if type(function) is not types.FunctionType:
        return False
    home = str(function.__globals__.get("__name__"))
    return home.startswith(_READABLE) or is_users(home, function.__code__.co_filename, package)


def class_attribute(cls: type, name: str, after: type | None = None) -> Any:
    bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    for base in bases:
        if name in base.__dict__:
            return base.__dict__[name]
    return ABSENT


def is_plain_field(value: Any, name: str) -> bool:
    """Whether the attribute is merely stored, on this and every other object of its class."""
    cls, held = type(value), class_attribute(type(value), name)
    if cls.__getattribute__ not in _STOCK_LOOKUPS or hasattr(cls, "__getattr__"):
        return False
    stored = name in getattr(value, "__dict__", ()) and not hasattr(type(held), "__get__")
    return stored or type(held).__name__ in _NATIVE_FIELDS


class Lookups:
    def __init__(self) -> None:
        self.bindings: list[Binding] = []
        self.instances: dict[int, Any] = {}  # those whose attributes were looked up

    def take(self, namespace: Any, name: str, owner: Any = None) -> Any:
        value = namespace.get(name, ABSENT)
        self.bindings.append(Binding(namespace, name, value, owner))
        return value

    def on_class(self, cls: type, name: str, after: type | None = None) -> Any:
        bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
        for base in bases:
            if name in vars(base):
                return self.take(vars(base), name, base)
        return ABSENT

    def attribute(self, owner: Any, name: str) -> Any:
        """Its value, a `Getter`, or `ABSENT`."""
        cls = type(owner)
        if name in ("__dict__", "__class__"):
            raise Unsupported(f"it uses {name}")
        if isinstance(owner, types.ModuleType):
            if name not in vars(owner) and owner.__name__ in ("numpy", "torch", "PIL"):
                getattr(owner, name, None)  # they import some of their parts on first use
            return self.take(vars(owner), name)
        if isinstance(owner, type):
            if type(owner).__module__ == "enum":
                return getattr(owner, name, ABSENT)
            if type(owner).__module__ not in ("builtins", "abc") or name in vars(type):
                raise Unsupported(f"{owner.__name__}.{name} may run code")
            return bind(self.on_class(owner, name), None, owner)
        if cls.__getattribute__ not in _STOCK_LOOKUPS:
            raise Unsupported(f"{cls.__name__} has a __getattribute__ of its own")
        held, self.instances[id(owner)] = self.on_class(cls, name), owner
        if not hasattr(type(held), "__set__") and cls.__dictoffset__:
            own = self.take(object.__getattribute__(owner, "__dict__"), name)
            if own is not ABSENT:
                return own
        if held is not ABSENT:
            return bind(held, owner, cls)
        fallback = self.on_class(cls, "__getattr__")
        if fallback is vars(torch.nn.Module)["__getattr__"]:
            places = (vars(owner)[kind] for kind in MEMBERS)
            return next((self.take(place, name) for place in places if name in place), ABSENT)
        return ABSENT if fallback is ABSENT else Getter(fallback, (owner, name))


def bind(held: Any, instance: Any, cls: type) -> Any:
    kind = type(held)
    if kind is types.FunctionType:
        return held if instance is None else types.MethodType(held, instance)
    if kind is staticmethod:
        return held.__func__
    if kind is classmethod:
        return types.MethodType(held.__func__, cls)
    if not hasattr(kind, "__get__"):
        return held
    if kind is property and instance is not None:
        return Getter(held.fget, (instance,))
    if kind.__name__ in (*_NATIVE_FIELDS, "method_descriptor") and instance is not None:
        try:
            return held.__get__(instance, cls)
        except AttributeError:
            return ABSENT
    raise Unsupported(f"a {kind.__name__} may run code")
