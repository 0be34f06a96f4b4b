"""Finds what an import defines under a name, in the loader's process and in a worker's alike."""

import sys
from types import FunctionType
from typing import Any

from stoker.state.kinds import WRAPPERS

Name = tuple[str, str]  # a module's, and a qualified name in it
_MOST_DECORATORS = 20
# The second is the script's name in a process that multiprocessing has spawned, such as a rank.
SCRIPT = ("__main__", "__mp_main__")


def name_of(function: FunctionType) -> Name:
    return str(function.__module__), function.__qualname__


def look_up(module: str, qualified_name: str) -> Any:
    found = sys.modules.get(module) if module not in SCRIPT else None
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


def functions_at(name: Name) -> list[FunctionType]:
    """Its decorators' wrappers from the outside in, and then the function itself."""
    found, functions = look_up(*name), []
    for _ in range(_MOST_DECORATORS):
        if found is None:
            break
        if type(found) is FunctionType:
            functions.append(found)
        if type(found) in WRAPPERS:
            found = getattr(found, WRAPPERS[type(found)][0])
        else:
            # Not `inspect.unwrap`, which would run a decorator's own `__getattr__`.
            found = vars(found).get("__wrapped__") if type(found).__dictoffset__ else None
    return functions
