"""What counts about a module, an object or a piece of code, in the identity of a call."""

import importlib
import sys
import types
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128

from stoker.state.kinds import Kind, kind_of, slot_names
from stoker.state.snapshot import SMALL_ARRAY_BYTES
from stoker.state.walk import BULK


def imported(name: str) -> Any:
    """The module that a function imports inside its body, whose code counts as the function's."""
    with suppress(ImportError, ValueError):
        return importlib.import_module(name)
    return name


def attributes_of(owner: Any) -> dict[str, Any]:
    slots = {name: getattr(owner, name, None) for name in slot_names(type(owner))}
    found = {**slots, **getattr(owner, "__dict__", {})}
    return {
        name: value
        for name, value in found.items()
        if not name.startswith(("__", "_abc_")) or type(value) is types.FunctionType
    }


def is_large(value: Any) -> bool:
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return value.nbytes > SMALL_ARRAY_BYTES
    if type(value) in (tuple, list, dict, set):
        return len(value) > BULK
    return kind_of(type(value)) is Kind.FRAME


def library_of(module: object) -> tuple[Any, Any]:
    package = sys.modules.get(str(module).partition(".")[0])
    return module, getattr(package, "__dict__", {}).get("__version__")


@lru_cache(maxsize=1024)
def code_digest(code: types.CodeType) -> str:
    """The same in every run, wherever the function stands in its file."""
    constants = [
        code_digest(each)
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
