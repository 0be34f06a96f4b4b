"""Sorts types and code: whose they are, and whether they are safe to use in another process."""

import collections
import datetime
import decimal
import dis
import enum
import fractions
import io
import logging
import operator
import pathlib
import re
import struct
import sys
import types
import uuid
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from stoker.stock import in_stdlib

T = TypeVar("T")

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque, types.MappingProxyType)

# Safe after a fork, and with nothing inside that a sample could change to any effect.
_INERT: tuple[type, ...] = (
    *ATOMS,
    *(range, slice, type(...), type(NotImplemented), re.Pattern, struct.Struct, enum.Enum),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, uuid.UUID),
    *(decimal.Decimal, fractions.Fraction, pathlib.PurePath, logging.Logger, types.CodeType),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.GenericAlias, types.UnionType),
    *(np.generic, np.dtype, np.ufunc, type(np.concatenate), np.random.SeedSequence),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
# Safe after a fork too, but the training loop could change them unseen.
_SEALED_NAMES = {
    "builtins.ImagingCore",
    "builtins.dict_keys",
    "cv2.CLAHE",
    "sentencepiece.SentencePieceProcessor",
    "tokenizers.Tokenizer",
    "tokenizers.CompiledTokenizer",
    "tokenizers.AddedToken",
    "tokenizers.Encoding",
    "torch.utils.data.dataloader.DataLoader",
}
_INERT_NAMES = {
    *_SEALED_NAMES,
    "_collections._tuplegetter",
    "collections._tuplegetter",
    "pandas.Index",
    "pandas.core.indexes.base.Index",
    "pandas.api.typing.NAType",
    "pyarrow.lib._Weakrefable",
}
_FRAME_NAMES = {
    "pandas.core.generic.NDFrame",
    "pandas.core.arrays.base.ExtensionArray",
    "pandas.api.extensions.ExtensionArray",
}
# Handles whose copies in forked processes all move one offset in one file.
_OFFSET_NAMES = {
    "cv2.VideoCapture",
    "av.container.core.Container",
    "decord.video_reader.VideoReader",
}
_ON_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "LOAD_SUPER_ATTR")
_STORES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF", "DELETE_GLOBAL", "DELETE_ATTR")
_LIBRARIES = {"stoker", "torch", "torchvision", "numpy", "PIL", "datasets"}


class Kind(enum.Enum):
    INERT = enum.auto()
    PYTHON = enum.auto()  # all of its state is in attributes
    FRAME = enum.auto()
    OPEN_FILE = enum.auto()
    NATIVE = enum.auto()


def _per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return lru_cache(maxsize=4096)(function)


def _lineage(cls: type) -> set[str]:
    return {f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__}


@_per_class
def is_sealed(cls: type) -> bool:
    return bool(_lineage(cls) & _SEALED_NAMES)


@_per_class
def kind_of(cls: type) -> Kind:
    names = _lineage(cls)
    if names & _OFFSET_NAMES or issubclass(cls, io.FileIO | io.BufferedReader | io.TextIOWrapper):
        return Kind.OPEN_FILE
    if issubclass(cls, io.BufferedRandom | io.BufferedWriter):
        return Kind.OPEN_FILE
    if issubclass(cls, _INERT) or names & _INERT_NAMES or cls.__module__ == "typing":
        return Kind.INERT
    if cls.__name__ == "cython_function_or_method":
        return Kind.INERT
    if names & _FRAME_NAMES:
        return Kind.FRAME
    if issubclass(cls, (*CONTAINERS, types.SimpleNamespace)):
        return Kind.PYTHON
    # A class written in Python is as large as its slots, dict and weak references need.
    pointers = len(slot_names(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    plain_size = object.__basicsize__ + pointers * struct.calcsize("P")
    heap_type = cls is object or cls.__flags__ & (1 << 9)
    return Kind.PYTHON if heap_type and cls.__basicsize__ <= plain_size else Kind.NATIVE


@_per_class
def slot_names(cls: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, value in vars(base).items()
        if type(value) is types.MemberDescriptorType
    )


def is_image(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_users(module_name: Any, filename: str | None, own_package: str) -> bool:
    """Whether code is the user's: not installed, or installed with the Dataset's own class."""
    package = str(module_name).partition(".")[0]
    if package in _LIBRARIES or package in sys.builtin_module_names:
        return False
    if filename is None:
        return package not in sys.stdlib_module_names
    return not in_stdlib(filename) and (package == own_package or "-packages" not in filename)


class Names(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    all: frozenset[str]
    stored: frozenset[str]  # globals, attributes and closures' variables that are assigned


@lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """The names that a function uses, those of the functions inside it included."""
    used = [(each.opname, each.argval) for each in dis.get_instructions(code)]
    global_names = {name for operation, name in used if operation.endswith("_GLOBAL")}
    imports = {name for operation, name in used if operation == "IMPORT_NAME"}
    every = set(code.co_names)
    stored = {
        name
        for operation, name in used
        if operation in _STORES and (operation != "STORE_DEREF" or name in code.co_freevars)
    }
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = names_in(constant)
            global_names.update(inner.globals)
            imports.update(inner.imports)
            every.update(inner.all)
            stored.update(inner.stored)
    return Names(
        tuple(sorted(global_names)), tuple(sorted(imports)), frozenset(every), frozenset(stored)
    )


@lru_cache(maxsize=1024)
def only_reads_attributes(code: types.CodeType, name: str = "") -> bool:
    """Whether `self` is never handed to other code, but for `len`."""
    name = name or next(iter(code.co_varnames), "")
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for number, (step, following) in enumerate(pairwise(steps)):
        loaded = step.argval if type(step.argval) is tuple else (step.argval,)
        is_load = step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD"))
        stays = following.opname in _ON_ATTRIBUTE and name not in loaded[:-1]
        # `self.count += 1` copies it first.
        stays |= following.opname in ("COPY", "DUP_TOP") and steps[number + 2].opname == "LOAD_ATTR"
        measured = "len" in (each.argval for each in steps[max(number - 2, 0) : number])
        if is_load and name in loaded and not (stays or measured):
            return False
    inner = (c for c in code.co_consts if type(c) is types.CodeType and name in c.co_freevars)
    return all(only_reads_attributes(each, name) for each in inner)
