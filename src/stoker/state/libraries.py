"""Follows the code of libraries that Stoker does not know, to find the settings that it reads."""

import sys
import types
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

from stoker.state.code import is_users, names_in, package_of
from stoker.state.reach import Reach
from stoker.state.settings import unknown_packages
from stoker.state.walk import walk_into

# One library may lead to another. These bound the time that is spent before giving up.
_MOST_ROUNDS, _MOST_FUNCTIONS = 3, 800


def reach_with_libraries(reach: Reach, **roots: Any) -> Reach | None:
    """`reach` again, with all unknown libraries walked. None if one could hide some state."""
    followed: set[str] = set()
    for _ in range(_MOST_ROUNDS):
        if not (unknown := unknown_packages(reach) - followed):
            return None if followed and _searches_a_module(reach) else reach
        if not all(map(_can_be_followed, unknown)):
            return None
        followed |= unknown
        if (deeper := walk_into(followed, _MOST_FUNCTIONS, **roots)) is None:
            return None
        reach = deeper
    return None


def _can_be_followed(package: str) -> bool:
    """Whether it is imported, has no native code, and is not one that the walk never enters."""
    modules = (each for name, each in list(sys.modules.items()) if package_of(name) == package)
    files = [getattr(each, "__dict__", {}).get("__file__") for each in modules]
    is_native = any(str(file).endswith(tuple(EXTENSION_SUFFIXES)) for file in files)
    return bool(files) and not is_native and is_users(package, files[0], package)


def _searches_a_module(reach: Reach) -> bool:
    """The walk follows a library's globals by name, and `getattr` may read any of them."""
    return any(
        isinstance(function.__globals__.get(name), types.ModuleType)
        for function in reach.functions
        for name in names_in(function.__code__).searched
    )
