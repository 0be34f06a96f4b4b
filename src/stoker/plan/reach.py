"""Walks all that a Dataset can reach: attributes, closures, and the globals that its code names.

The walk runs none of the user's code. It finds the generators to seed, the objects that must not
cross into a process, and the state to watch.
"""

import functools
import gc
import random
import sys
import types
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.order.generators import GLOBALS, KINDS
from stoker.plan.kinds import (
    ATOMS,
    CONTAINERS,
    Kind,
    is_sealed,
    is_users,
    kind_of,
    names_in,
    slot_names,
)

# A container with more entries than this is data, and is not walked entry by entry.
BULK = 256
_MAX_OBJECTS = 200_000
# Attributes that a library rewrites at every call, and never reads in a later one.
_SCRATCH = {"albumentations": {"params", "is_sequence_input"}, "pandas": {"_cache"}}
_LINKS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    np.random.Generator: ("bit_generator",),
}
LRU_CACHE = type(functools.lru_cache(lambda: None))


class Hazard(NamedTuple):
    path: str
    what: str
    shares_offset: bool = False

    def __str__(self) -> str:
        return f"{self.path} is {self.what}"


class Slot(NamedTuple):
    """A name in a module, a class or an instance."""

    path: str
    namespace: Any
    name: str
    owner: Any = None  # the module or class, where another process could import it


@dataclass
class Reach:
    generators: dict[str, Any] = field(default_factory=dict)
    hazards: list[Hazard] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # every name in the user's code
    global_names: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    classes: list[type] = field(default_factory=list)  # the user's
    libraries: list[Any] = field(default_factory=list)  # other people's modules and classes
    user_modules: bool = False
    sealed: bool = False  # something is safe to copy, but its contents cannot be seen
    # The state, by path.
    holders: list[tuple[str, Any]] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    arrays: list[tuple[str, Any]] = field(default_factory=list)
    frames: list[tuple[str, Any]] = field(default_factory=list)
    caches: list[tuple[str, Any]] = field(default_factory=list)
    bulk: list[tuple[str, Any]] = field(default_factory=list)


def reach(**roots: Any) -> Reach:
    return _Walk(roots).run()


def hazard_of(path: str, cls: type) -> Hazard | None:
    kind, name = kind_of(cls), f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    if kind is Kind.OPEN_FILE:
        return Hazard(path, f"an open {name}", shares_offset=True)
    if kind is Kind.NATIVE:
        return Hazard(path, f"a {name}, which is not known to be safe in another process")
    return None


def scratch_names(cls: type) -> set[str]:
    packages = (base.__module__.partition(".")[0] for base in cls.__mro__)
    return next(filter(None, map(_SCRATCH.get, packages)), set())


def frame_arrays(frame: Any) -> list[Any]:
    """What holds the values of a pandas frame, series or array."""
    if hasattr(type(frame), "attrs"):
        return [*(block.values for block in frame._mgr.blocks), *frame._mgr.axes, frame._attrs]
    parts = (
        getattr(frame, name, None) for name in ("_pa_array", "_ndarray", "_mask", "_sparse_values")
    )
    return [*parts, vars(frame).get("_data")]


class _Walk:
    def __init__(self, roots: dict[str, Any]) -> None:
        self._found = Reach()
        self._queue = deque(roots.items())
        self._seen: dict[int, Any] = {id(generator): generator for generator in GLOBALS}
        self._seen_slots: set[tuple[int, str]] = set()
        self._own_package = type(roots.get("dataset")).__module__.partition(".")[0]
        self._owners: list[Any] = []

    def run(self) -> Reach:
        while self._queue:
            self._drain()
            # Any name in the code may be an attribute of one of the user's modules or classes.
            for owner in self._owners:
                for name in sorted(self._found.names):
                    if not name.startswith("__"):
                        self._slot(f"{owner.__name__}.{name}", vars(owner), name, owner)
        self._found.classes = [owner for owner in self._owners if isinstance(owner, type)]
        return self._found

    def _drain(self) -> None:
        while self._queue:
            path, value = self._queue.popleft()
            if type(value) in ATOMS or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if len(self._seen) > _MAX_OBJECTS:
                self._found.hazards.append(Hazard(path, "part of too many objects to check"))
                self._queue.clear()
            else:
                self._visit(path, value)

    def _visit(self, path: str, value: Any) -> None:
        cls, found = type(value), self._found
        if cls is types.FunctionType:
            self._function(path, value)
        elif cls in _LINKS:
            self._queue.extend((path, getattr(value, name, None)) for name in _LINKS[cls])
        elif issubclass(cls, (type, types.ModuleType)):
            self._namespace(value, constructed=True)
        elif issubclass(cls, KINDS):
            if not issubclass(cls, random.SystemRandom):
                while path in found.generators:
                    path += "'"
                found.generators[path] = value
        elif issubclass(cls, (torch.Tensor, np.ndarray, bytearray)):
            self._array(path, value)
        elif cls is LRU_CACHE:
            found.caches.append((path, value))
            self._queue.append((path, value.__wrapped__))
        elif cls is weakref.ref:
            self._queue.append((path, value()))
        elif kind_of(cls) is Kind.FRAME:
            found.frames.append((path, value))
            self._queue.extend((path, each) for each in frame_arrays(value))
        elif kind_of(cls) is Kind.PYTHON:
            self._instance(path, value)
        elif hazard := hazard_of(path, cls):
            found.hazards.append(hazard)
        else:
            found.sealed |= is_sealed(cls)

    def _array(self, path: str, value: Any) -> None:
        if type(value) is not np.memmap and getattr(value, "__dict__", None):
            self._queue.append((path, vars(value)))
        if not isinstance(value, torch.Tensor):
            self._found.arrays.append((path, value))
        elif not value.is_cpu:
            self._found.hazards.append(Hazard(path, f"a tensor on {value.device}"))
        elif value.layout == torch.strided and not value.is_nested:
            self._found.arrays.append((path, value))
        else:
            self._found.sealed = True

    def _instance(self, path: str, value: Any) -> None:
        cls = type(value)
        if issubclass(cls, CONTAINERS):
            self._container(path, value)
        if cls in CONTAINERS:
            return
        self._namespace(cls, constructed=False)
        if names := slot_names(cls):
            self._found.holders.append((path, value))
            for name in names:
                with suppress(AttributeError):
                    self._queue.append((f"{path}.{name}", object.__getattribute__(value, name)))
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        self._seen[id(attributes)] = attributes
        if scratch := scratch_names(cls):
            for name in [name for name in attributes if name not in scratch]:
                self._slot(f"{path}.{name}", attributes, name)
        else:
            self._found.holders.append((path, attributes))
            self._queue.extend((f"{path}.{name}", each) for name, each in attributes.items())

    def _container(self, path: str, value: Any) -> None:
        base: Any = next(base for base in CONTAINERS if issubclass(type(value), base))
        keyed = base in (dict, types.MappingProxyType)
        entries = base.items(value) if keyed else enumerate(base.__iter__(value))
        if base.__len__(value) > BULK:
            first = next(iter(base.values(value) if keyed else base.__iter__(value)))
            if not (callable(first) or issubclass(type(first), torch.utils.data.Dataset)):
                self._found.bulk.append((path, value))
                return
        if base not in (tuple, frozenset):
            self._found.holders.append((path, value))
        for number, (key, entry) in enumerate(islice(entries, _MAX_OBJECTS)):
            if type(entry) not in ATOMS:
                self._queue.append((f"{path}[{key if type(key) in ATOMS else number!r}]", entry))

    def _function(self, path: str, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        users = is_users(namespace.get("__name__"), code.co_filename, self._own_package)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._found.holders.append((name, cell))
            self._queue.extend((name, content) for content in gc.get_referents(cell))
        if not users:
            return
        self._found.holders += [(path, vars(function)), (path, function)]
        self._queue.extend((f"{path}.{name}", each) for name, each in vars(function).items())
        self._queue.append((f"{path}.__defaults__", function.__defaults__))
        self._queue.append((f"{path}.__kwdefaults__", function.__kwdefaults__))
        names = names_in(code)
        self._found.names.update(names.all)
        self._found.global_names.update(names.globals)
        self._found.stored.update(names.stored)
        module = sys.modules.get(namespace.get("__name__", ""))
        owner = module if module is not None and vars(module) is namespace else None
        for name in names.globals:
            self._slot(name, namespace, name, owner)
        self._queue.extend((name, sys.modules.get(name)) for name in names.imports)

    def _namespace(self, owner: Any, constructed: bool) -> None:
        """Take in a module or a class. `__init__` matters only if the code can call the class."""
        if not isinstance(owner, type):
            if is_users(owner.__name__, vars(owner).get("__file__"), self._own_package):
                self._owners.append(owner)
                self._found.user_modules = True
            else:
                self._found.libraries.append(owner)
            return
        for cls in owner.__mro__:
            filename = getattr(sys.modules.get(cls.__module__), "__dict__", {}).get("__file__")
            if kind_of(cls) is Kind.INERT:
                continue
            if not is_users(cls.__module__, filename, self._own_package):
                if not any(cls is known for known in self._found.libraries):
                    self._found.libraries.append(cls)
                continue
            if not any(cls is known for known in self._owners):
                self._owners.append(cls)
            elif not constructed:
                continue
            for name, member in sorted(vars(cls).items()):
                special = (
                    name.startswith(("__", "_abc_")) and type(member) is not types.FunctionType
                )
                if not special and (constructed or name not in ("__init__", "__post_init__")):
                    self._slot(f"{cls.__name__}.{name}", vars(cls), name, cls)

    def _slot(self, path: str, namespace: Any, name: str, owner: Any = None) -> None:
        key = (id(owner if isinstance(owner, type) else namespace), name)
        if key not in self._seen_slots:
            self._seen_slots.add(key)
            self._found.slots.append(Slot(path, namespace, name, owner))
            if name in namespace:
                self._queue.append((path, namespace[name]))
