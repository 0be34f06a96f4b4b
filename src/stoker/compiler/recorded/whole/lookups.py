"""The watcher's attributes and special methods: Python's own rules, with each step noted."""

import enum
import types
from collections import UserDict
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from stoker.cache.content import DICTS, SEQUENCES, SETS, is_constant_type, plain_type
from stoker.compiler.datasets.arrow import has_plain_rows
from stoker.compiler.frontend.objects import class_attribute
from stoker.compiler.recorded.whole.reads import ARRAYS, FAILED, field
from stoker.compiler.recorded.whole.watcher import Watcher, is_error_class
from stoker.ops.op import Access, Op
from stoker.ops.records import is_library_value
from stoker.ops.values import Family, family_of
from stoker.state.kinds import ABSENT, ATOMS, BOUND_METHODS

# Their attributes are read natively, and run no code.
_WRAPPERS = (
    *(types.FunctionType, *BOUND_METHODS, types.MethodWrapperType),
    *(partial, property, staticmethod, classmethod, slice),
)
_NATIVE_METHODS = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)
_OF_CLASSES = ("__name__", "__qualname__", "__module__")
CONTAINERS = SEQUENCES | DICTS | SETS


class LookupWatcher(Watcher):
    def run_known(self, op: Op, function: Any, args: Any, options: Any) -> Any:
        raise NotImplementedError

    def attribute(self, value: Any, name: str) -> Any:
        found = FAILED if self.why is not None else self._attribute(value, name)
        # Python itself raises the error, and it finishes a sample that is spoiled.
        return getattr(value, name) if found is FAILED or found is ABSENT else found

    def _attribute(self, value: Any, name: str) -> Any:
        cls, slot = type(value), self._slots.get(id(value))
        if issubclass(cls, types.ModuleType):
            found = self.take("module", self.slot_of_code(value), name)
            if found is ABSENT and "__getattr__" in vars(value):
                self.spoil(f"the module {value.__name__} has a __getattr__")
            return found
        if issubclass(cls, type):
            return self._of_class(value, name)
        if cls is super:
            return self._of_parent(value, name)
        if cls in _WRAPPERS or is_error_class(cls):
            return self.take("attribute", slot, name)
        if name == "__class__" and self._is_data(value):
            return self.type_of(value)
        if isinstance(value, enum.Enum) and is_constant_type(cls):
            return self._of_enum_member(value, name)
        if self._is_data(value) and not hasattr(cls, "_fields"):
            return self._of_library_value(value, name)
        return self._of_instance(value, name)

    @staticmethod
    def _is_data(value: Any) -> bool:
        cls = type(value)
        if is_constant_type(cls) or plain_type(cls) in CONTAINERS:
            return True
        return is_library_value(value) and family_of(value) is not Family.OTHER

    def _of_enum_member(self, member: enum.Enum, name: str) -> Any:
        """A member counts as a constant, which covers its name and its value alone."""
        if name == "name" or (name == "value" and _never_changes(member.value)):
            return FAILED
        if name == "value" or name in vars(member):
            return self._refuse(type(member), name)
        return self._of_instance(member, name)

    def _of_library_value(self, value: Any, name: str) -> Any:
        cls, slot = type(value), self._slots.get(id(value))
        held = getattr(cls, name, None)
        if op := self.records.of_attribute(value, name):
            if slot is not None and (cls in ARRAYS and op.access is Access.SHAPE):
                return FAILED
            if slot is not None and isinstance(value, UserDict):
                data = self.take("field", slot, "data")
                if name == "data":
                    return data
                if hasattr(cls, name):
                    return self._refuse(cls, name)
                return self.take("item", self._slots.get(id(data)), name)
            if slot is not None and family_of(value) is Family.PANDAS:
                return self.take("attribute", slot, name)
            return self.run_known(op, partial(_get, name), (value,), {})
        # A method is looked up in the table when it is called.
        is_method = callable(held) and name not in getattr(value, "__dict__", ())
        if slot is not None and plain_type(cls) in CONTAINERS and not is_method:
            found = self.take("field", slot, name)
            is_hidden = found is FAILED or (found is ABSENT and held is not None)
            return self._refuse(cls, name) if is_hidden else found
        is_path = cls.__module__.startswith("pathlib")
        is_stored = is_path or (is_constant_type(cls) and type(held) is not property)
        may_exist = held is not None or hasattr(cls, "__getattr__") or hasattr(value, "__dict__")
        if may_exist and not (is_method or is_stored or plain_type(cls) in CONTAINERS):
            self.spoil(f"Stoker has no record of {cls.__name__}.{name}")
        return FAILED

    def _of_class(self, cls: type, name: str) -> Any:
        if name in _OF_CLASSES:
            return FAILED
        slot = self.slot_of_code(cls)
        is_enum = type(cls).__module__ == "enum"
        if is_enum and is_constant_type(cls):
            return self.take("attribute", slot, name)
        if is_enum or hasattr(type(cls), name) or hasattr(type(cls), "__getattr__"):
            return self._refuse(cls, name)
        return self.bound(self.take("inherited", slot, name), None, cls)

    def _refuse(self, cls: type, name: str) -> Any:
        self.spoil(f"{cls.__name__}.{name} may run code that Stoker cannot follow")
        return FAILED

    def _of_parent(self, parent: Any, name: str) -> Any:
        owner, cls = parent.__self__, parent.__self_class__
        skipped = cls.__mro__.index(parent.__thisclass__) + 1
        of_class = cls if owner is cls else self.type_of(owner)
        held = self.take("inherited", self.slot_of_code(of_class), (skipped, name))
        return self.bound(held, None if owner is cls else owner, cls)

    def _of_instance(self, value: Any, name: str) -> Any:
        cls, slot = type(value), self._slots.get(id(value))
        found = field(value, name) if slot is None else self.take("field", slot, name)
        if found is FAILED:
            return self._refuse(cls, name)
        if found is not ABSENT:
            return found
        try:
            if (held := self.member(value, name)) is not ABSENT:
                return self.bound(held, value, cls)
        except AttributeError:
            if self.member(value, "__getattr__") is ABSENT:
                raise
        fallback = self.member(value, "__getattr__")
        if fallback is ABSENT or fallback is FAILED:
            return fallback
        return self.call(self.bound_or_native(fallback, value), name)

    def type_of(self, value: Any) -> type:
        self.take("type", self._slots.get(id(value)))
        return type(value)

    def member(self, value: Any, name: str) -> Any:
        """What the value's class holds under this name."""
        return self.take("inherited", self.slot_of_code(self.type_of(value)), name)

    def bound(self, held: Any, instance: Any, cls: type) -> Any:
        """What a class's member gives as an attribute."""
        kind = type(held)
        if kind is types.FunctionType:
            return held if instance is None else types.MethodType(held, instance)
        if kind is staticmethod:
            return self.attribute(held, "__func__")
        if kind is classmethod:
            return types.MethodType(self.attribute(held, "__func__"), cls)
        if not hasattr(kind, "__get__") or (kind is property and instance is None):
            return held
        if kind is property:
            return self.call(self.attribute(held, "fget"), instance)
        if kind in _NATIVE_METHODS:
            return held.__get__(instance, cls)
        if kind is cached_property:
            self.spoil(f"it sets {cls.__name__}.{held.attrname} on first use", is_passing=True)
        else:
            self.spoil(f"{cls.__name__} has a {kind.__name__}, which Stoker cannot follow")
        return FAILED

    def bound_or_native(self, held: Any, value: Any) -> Any:
        is_spoiled = self.why is not None and hasattr(type(held), "__get__")
        found = FAILED if is_spoiled else self.bound(held, value, type(value))
        return held.__get__(value, type(value)) if found is FAILED else found

    def special(self, value: Any, name: str) -> Any:
        """The bound special method of an object that is not plain data; None if it has none."""
        if is_library_value(value):
            return getattr(value, name, None) if hasattr(type(value), name) else None
        held = self.member(value, name)
        if held is FAILED:
            held = class_attribute(type(value), name)
        return None if held is ABSENT or held is None else self.bound_or_native(held, value)

    def is_plain(self, value: Any) -> bool:
        """Whether Python's syntax acts on it without a method that needs looking up."""
        cls = type(value)
        if cls in ATOMS or plain_type(cls) in CONTAINERS or self.why is not None:
            return True
        return is_constant_type(cls) or family_of(value) in _PLAIN_FAMILIES

    def item(self, value: Any, key: Any, is_literal: bool) -> Any:
        if not self.is_plain(value):
            if self._is_table(value) and (type(key) is int or isinstance(key, np.integer)):
                self.take("row", self._slots[id(value)], self.use(key), is_shared=False)
                return value[key]
            if isinstance(value, type) or (method := self.special(value, "__getitem__")) is None:
                self.unwatched(f"a subscript of a {type(value).__name__}")
                return value[key]
            return self.call(method, key)
        return self.plain_item(value, key, is_literal)

    def _is_table(self, value: Any) -> bool:
        """Arrow's code cannot be followed, so what is read of it is read again at each hit."""
        return self._slots.get(id(value)) is not None and has_plain_rows(value)

    def plain_item(self, value: Any, key: Any, is_literal: bool = False) -> Any:
        found = self.entry(value, key, is_literal)
        if found is not FAILED and found is not ABSENT:
            return found
        if isinstance(value, dict):
            if hasattr(type(value), "__missing__") and not dict.__contains__(value, key):
                self.write(value)
                if plain_type(type(value)) not in DICTS:
                    self.unwatched(f"{type(value).__name__}.__missing__")
            return value[key] if plain_type(type(value)) in DICTS else dict.__getitem__(value, key)
        found = value[key]
        if id(value) in self._slots:
            # No step has given this, so the sample depends on all of the container.
            self.use(value)
        return found

    def length(self, value: Any) -> int:
        is_read = self.is_plain(value) or self._is_table(value)
        if not is_read and (method := self.special(value, "__len__")):
            return len(range(self.call(method)))
        if type(value) not in ARRAYS:
            self.take("length", self._slots.get(id(value)))
        return len(value)

    def test(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if self.is_plain(value):
            return self.length(value) if plain_type(type(value)) in CONTAINERS else self.use(value)
        if type(value) in _WRAPPERS or type(value) is type:
            return True
        if method := self.special(value, "__bool__"):
            return self.call(method)
        return self.length(value) if self.special(value, "__len__") else True

    def operand(self, value: Any) -> Any:
        # Python tests it again, so a method of the user's would run twice.
        if self.is_plain(value) or not (
            self.special(value, "__bool__") or self.special(value, "__len__")
        ):
            self.test(value)
        else:
            self.unwatched(f"`and` or `or` on a {type(value).__name__}")
        return value

    def contains(self, member: Any, container: Any) -> bool:
        is_native = self.is_plain(container) or type(container).__module__ == "builtins"
        if not is_native and (method := self.special(container, "__contains__")):
            return bool(self.test(self.call(method, member)))
        return super().contains(member, container)

    def iterate(self, value: Any, pattern: Any) -> Any:
        is_native = self.is_plain(value) or type(value).__module__ == "builtins"
        if not (is_native or self.is_own_iterator(value)):
            method = self.special(value, "__iter__")
            value = self.call(method) if method else value
        return self.entries(value, pattern)

    def mapping(self, value: Any) -> Any:
        if self.is_plain(value) or is_library_value(value):
            return self.look(value)
        keys = self.iterate(self.call(self.attribute(value, "keys")), None)
        return {self.use(key): self.item(value, key, False) for key in keys}

    def manager(self, value: Any, takes_handles: bool) -> Any:
        if self.why is None:
            if not (is_library_value(value) and self.records.of_method(value, "__enter__")):
                self.unwatched(f"`with` on a {type(value).__name__}")
            self.write(value)
            # It may swallow `Impure`.
            self.may_stop &= type(value) is not suppress
        return value

    def target(self, value: Any) -> Any:
        return value if self.why is not None else _Target(self, value)

    def set_item(self, value: Any, key: Any, *new: Any) -> None:
        """Without a `new` value, the item is deleted."""
        name = "__setitem__" if new else "__delitem__"
        if not self.is_plain(value) and (method := self.special(value, name)):
            self.call(method, key, *new)
            return
        self.write(value)
        self.use(key)
        for each in new:
            if plain_type(type(value)) not in CONTAINERS:
                self.use(each)
            elif type(key) is slice:
                self.look(each)
        if new:
            value[key] = new[0]
        else:
            del value[key]

    def set_attribute(self, value: Any, name: str, *new: Any) -> None:
        if id(value) in self._slots or isinstance(value, (type, types.ModuleType)):
            owner = (value if isinstance(value, type) else type(value)).__name__
            # It may be a file or a table that is opened on first use.
            is_first = getattr(value, "__dict__", {}).get(name) is None
            self.spoil(f"it assigns to {owner}.{name}", is_passing=is_first)
        elif self._is_data(value) or not self._stores_plainly(value, name):
            self.spoil(f"Stoker does not follow an assignment to {type(value).__name__}.{name}")
        (setattr if new else delattr)(value, name, *new)

    def _stores_plainly(self, value: Any, name: str) -> bool:
        setter, held = self.member(value, "__setattr__"), self.member(value, name)
        is_stock = (
            type(setter) is types.WrapperDescriptorType or setter is torch.nn.Module.__setattr__
        )
        is_slot = type(held) is types.MemberDescriptorType
        return is_stock and (is_slot or not hasattr(type(held), "__set__"))


_PLAIN_FAMILIES = (Family.ARRAY, Family.TENSOR, Family.PANDAS, Family.IMAGE)


def _never_changes(value: Any) -> bool:
    return (
        all(map(_never_changes, value)) if type(value) is tuple else is_constant_type(type(value))
    )


def _get(name: str, value: Any) -> Any:
    return getattr(value, name)


class _Target:
    """Takes the place of `value` in `value.name = ...`, `value[key] += ...` and `del`."""

    __slots__ = ("parts",)

    def __init__(self, watcher: LookupWatcher, value: Any) -> None:
        _parts.__set__(self, (watcher, value))

    def __getattribute__(self, name: str) -> Any:
        watcher, value = _parts.__get__(self)
        return _to_update(watcher, watcher.attribute(value, name))

    def __getitem__(self, key: Any) -> Any:
        watcher, value = _parts.__get__(self)
        return _to_update(watcher, watcher.item(value, key, False))

    def __setattr__(self, name: str, new: Any) -> None:
        watcher, value = _parts.__get__(self)
        watcher.set_attribute(value, name, new)

    def __delattr__(self, name: str) -> None:
        watcher, value = _parts.__get__(self)
        watcher.set_attribute(value, name)

    def __setitem__(self, key: Any, new: Any) -> None:
        watcher, value = _parts.__get__(self)
        watcher.set_item(value, key, new)

    def __delitem__(self, key: Any) -> None:
        watcher, value = _parts.__get__(self)
        watcher.set_item(value, key)


_parts = vars(_Target)["parts"]


def _to_update(watcher: LookupWatcher, old: Any) -> Any:
    watcher.write(old)
    return watcher.use(old)
