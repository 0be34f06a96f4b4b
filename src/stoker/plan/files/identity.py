"""A digest of a call: its function's code, all that the code can read, and its arguments."""

import enum
import os
import pathlib
import sys
import types
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128

from stoker.order.generators import GLOBALS, KINDS
from stoker.plan.files.stamps import stamp_of
from stoker.plan.kinds import ATOMS, Kind, is_image, is_users, kind_of, names_in, slot_names
from stoker.plan.reach import BULK, LRU_CACHE, scratch_names
from stoker.plan.steps import Unsupported

_SMALL_ARRAY_BYTES = 32 * 1024
_MAX_DEPTH = 40
_MAX_PATH = 4096
_MAX_FOLDER_ENTRIES = 20_000
# Code that uses these can read any attribute.
_DYNAMIC = {"getattr", "vars", "__dict__", "__getattribute__", "attrgetter"}
_TEXTUAL = (range, slice, enum.Enum, np.dtype, np.generic, torch.dtype, torch.device, type(...))


class Identity:
    """`memo` keeps the digests of large state, for as long as its owner knows it is current."""

    def __init__(self, function: Any, memo: dict[int, tuple[Any, bytes]]) -> None:
        self.generators: list[Any] = list(GLOBALS)
        self.names: set[str] = set()
        self.stamps: list[bytes | None] = []
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._memo, self._hash = memo, xxh3_128()
        self._seen: dict[int, tuple[int, Any]] = {}
        # The user's objects, classes and modules count only by the attributes that code names.
        self._owners: list[tuple[Any, set[str]]] = []
        self._state(function, 0)
        self._follow_names()
        self.code = self._hash.digest()

    def call(self, arguments: Any) -> bytes:
        self._argument(arguments, 0)
        self._follow_names()
        return self._hash.digest()

    def _say(self, *facts: Any) -> None:
        self._hash.update(ascii(facts).encode())

    def _argument(self, value: Any, depth: int) -> None:
        cls = type(value)
        if isinstance(value, (str, bytes, pathlib.PurePath)):
            self._state(value, depth)
            if len(path := os.fspath(value)) < _MAX_PATH:
                self._stamp(path)
        elif cls in (tuple, list, dict) and depth < _MAX_DEPTH:
            self._say(cls.__name__, len(value))
            for part in value.items() if cls is dict else value:
                self._argument(part, depth + 1)
        elif isinstance(value, (np.ndarray, torch.Tensor)):
            self._contents(value, depth)
        else:
            self._state(value, depth)

    def _stamp(self, path: Any) -> None:
        stamp = stamp_of(path)
        if stamp.size >= 0:
            self.stamps.append(stamp.value)
            self._say(os.path.abspath(path))
        elif os.path.isdir(path):
            self.stamps.append(os.fsencode(os.path.abspath(path)))
            for folder, inner, names in os.walk(path, followlinks=True):
                inner.sort()
                for name in sorted(names):
                    value = stamp_of(os.path.join(folder, name))
                    settled = value.value or (b"" if value.size < 1 else None)
                    self.stamps += (os.fsencode(os.path.join(folder, name)), settled)
                self.stamps.append(b"/")
                if len(self.stamps) > 2 * _MAX_FOLDER_ENTRIES:
                    raise Unsupported(f"the folder {path!r} holds too many files to check")

    def _follow_names(self) -> None:
        count = -1
        while count != (count := len(self.names) + len(self._owners)):
            for number, (owner, done) in enumerate(self._owners):
                attributes = _attributes(owner)
                whole = self.names & _DYNAMIC
                for name in sorted(attributes if whole else self.names & attributes.keys()):
                    if name not in done:
                        done.add(name)
                        self._say(number, name)
                        self._state(attributes[name], 0)

    def _state(self, value: Any, depth: int) -> None:
        cls = type(value)
        if cls in ATOMS or isinstance(value, (*_TEXTUAL, pathlib.PurePath)):
            exact = value.tobytes() if isinstance(value, np.generic) else value
            return self._say(cls.__name__, exact)
        if id(value) in self._seen and cls is not tuple:
            return self._say("again", self._seen[id(value)][0])
        if depth > _MAX_DEPTH:
            raise Unsupported("its arguments or state are nested too deeply")
        if cls is not tuple:
            self._seen[id(value)] = (len(self._seen), value)
        if not _is_large(value):
            return self._contents(value, depth + 1)
        if id(value) not in self._memo:
            outer, self._hash = self._hash, xxh3_128()
            seen, self._seen = self._seen, dict(self._seen)
            self._contents(value, depth + 1)
            self._memo[id(value)] = (value, self._hash.digest())
            self._hash, self._seen = outer, seen
        return self._say(self._memo[id(value)][1])

    def _contents(self, value: Any, depth: int) -> None:
        cls, parts = type(value), []
        self._say(cls.__qualname__)
        if isinstance(value, (np.ndarray, torch.Tensor)):
            parts = self._array(value)
        elif isinstance(value, (tuple, list, dict, set, frozenset)):
            self._say(len(value))
            parts = list(value.items() if isinstance(value, dict) else value)
            if isinstance(value, (set, frozenset)):
                parts.sort(key=ascii)
            if ATOMS.issuperset(map(type, parts)):
                return self._say(parts)
        elif isinstance(value, (*KINDS, np.random.Generator)):
            self.generators.append(getattr(value, "bit_generator", value))
        elif kind_of(cls) is Kind.FRAME and hasattr(value, "to_frame"):
            parts = [value.name, str(value.dtype), value.index.to_numpy(), value.to_numpy()]
        elif kind_of(cls) is Kind.FRAME and hasattr(value, "columns"):
            parts = [series for _, series in value.items()]
        elif is_image(value):
            self._hash.update(value.tobytes())
            parts = [value.mode, value.size, value.getpalette(), ascii(value.info)]
        else:
            parts = self._code_or_object(value)
        for part in parts:
            self._state(part, depth)

    def _array(self, value: Any) -> list[Any]:
        self._say(value.dtype, value.shape)
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().resolve_conj().contiguous().reshape(-1)
            value = value.view(torch.uint8).numpy() if value.numel() else np.empty(0)
        elif value.dtype.hasobject or isinstance(value, np.ma.MaskedArray):
            return [value.tolist()]
        self._hash.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return []

    def _code_or_object(self, value: Any) -> list[Any]:
        cls = type(value)
        if cls is types.FunctionType:
            return self._function(value)
        if cls in _PARTS:
            return [getattr(value, name) for name in _PARTS[cls]]
        if isinstance(value, (type, types.ModuleType)):
            home = value.__module__ if isinstance(value, type) else value.__name__
            self._say(getattr(value, "__qualname__", home), *_library(home))
            if self._is_users(home):
                self._owners.append((value, set()))
                self.names.update(("__call__", "__getitem__", "__len__", "__iter__", "forward"))
                self.names.update(
                    ("__init__",) if cls is type and value.__name__ in self.names else ()
                )
            return list(value.__bases__) if isinstance(value, type) and self._is_users(home) else []
        if kind_of(cls) is Kind.INERT or cls is types.BuiltinFunctionType:
            owner = getattr(value, "__self__", None)
            self._say(getattr(value, "__qualname__", None) or ascii(value))
            return [owner] if cls is types.BuiltinFunctionType else []
        if kind_of(cls) is not Kind.PYTHON:
            raise Unsupported(
                f"a {cls.__module__}.{cls.__qualname__} cannot be part of a cache key"
            )
        if self._is_users(cls.__module__) and not _runs_library_code(cls, self._is_users):
            self._owners.append((value, set()))
            return [cls]
        scratch = scratch_names(cls)
        return [cls, {n: each for n, each in _attributes(value).items() if n not in scratch}]

    def _function(self, function: types.FunctionType) -> list[Any]:
        code, namespace = function.__code__, function.__globals__
        parts: list[Any] = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                parts.append(cell.cell_contents)
        home = namespace.get("__name__")
        if not is_users(home, code.co_filename, self._package):
            self._say(code.co_name, function.__qualname__, *_library(home))
            return [part for part in parts if type(part) in (*ATOMS, types.FunctionType)]
        names = names_in(code)
        self.names.update(names.all)
        self._say(_code_digest(code))
        parts += [function.__defaults__, function.__kwdefaults__]
        return (
            parts
            + [namespace.get(name) for name in names.globals]
            + [sys.modules.get(name) or name for name in names.imports if self._is_users(name)]
        )

    def _is_users(self, module: str) -> bool:
        found = sys.modules.get(module)
        return found is not None and is_users(module, vars(found).get("__file__"), self._package)


_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    LRU_CACHE: ("__wrapped__",),
}


def _runs_library_code(cls: type, is_users_module: Any) -> bool:
    """Whether a base class may read attributes that the user's code never names."""
    harmless = ("builtins", "typing", "abc", "torch.utils.data.dataset")
    return any(not (b.__module__ in harmless or is_users_module(b.__module__)) for b in cls.__mro__)


def _attributes(owner: Any) -> dict[str, Any]:
    slots = {name: getattr(owner, name, None) for name in slot_names(type(owner))}
    found = {**slots, **getattr(owner, "__dict__", {})}
    return {
        name: value
        for name, value in found.items()
        if not name.startswith(("__", "_abc_")) or type(value) is types.FunctionType
    }


def _is_large(value: Any) -> bool:
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return value.nbytes > _SMALL_ARRAY_BYTES
    if type(value) in (tuple, list, dict, set):
        first = next(iter(value.values() if type(value) is dict else value), None)
        return len(value) > BULK and type(first) in (*ATOMS, tuple, list, dict, pathlib.PosixPath)
    return kind_of(type(value)) is Kind.FRAME


def _library(module: Any) -> tuple[Any, Any]:
    package = sys.modules.get(str(module).partition(".")[0])
    return module, getattr(package, "__dict__", {}).get("__version__")


@lru_cache(maxsize=1024)
def _code_digest(code: types.CodeType) -> str:
    """The same in every run, wherever the function stands in its file."""
    constants = [
        _code_digest(each)
        if type(each) is types.CodeType
        else sorted(map(ascii, each))
        if type(each) is frozenset
        else each
        for each in code.co_consts
    ]
    shape = (code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_flags & 0xF)
    handlers = getattr(code, "co_exceptiontable", b"")
    facts = (sys.version_info[:2], code.co_code, handlers, code.co_names, constants, shape)
    return xxh3_128(ascii(facts).encode()).hexdigest()
