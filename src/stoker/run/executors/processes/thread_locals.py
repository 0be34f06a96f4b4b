"""Keeps a forked worker from freeing or using thread-local objects whose threads are gone.

Python frees the other threads' locals in a fork. PyAV's scaler is one: it has threads of its own,
which a fork does not bring, and it waits for them both when it is freed and when it is used.
"""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import ModuleType
from typing import Any

from stoker.adapters.fsspec import async_file_systems

_never_freed: list[Any] = []


@contextmanager
def kept_alive() -> Iterator[None]:
    """A process that is forked in this block never leaves it, so it never frees them."""
    has_other_threads = len(sys._current_frames()) > 1
    held = gc.get_referents(*_in_modules(len(sys.modules))) if has_other_threads else []
    # A thread-local refers to one table of every thread's values, which a fork empties in place.
    held += [list(table.values()) for table in held if type(table) is dict]
    # To close their connections in a fork would take them out of the parent's event loop.
    held += async_file_systems()
    try:
        yield
    finally:
        held.clear()


def set_scaler_aside() -> None:
    """Have PyAV make a new scaler for the thread that forked."""
    if local := getattr(sys.modules.get("av.video.frame"), "_thread_local", None):
        _never_freed.append(vars(local).pop("reformatter", None))


@lru_cache(maxsize=1)
def _in_modules(modules_loaded: int) -> list[threading.local]:
    kinds = [threading.local]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    wanted, found = set(map(id, kinds)), []
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Not `vars`, which would import a lazy module.
            values = list(object.__getattribute__(module, "__dict__").values())
            found += [value for value in values if id(type(value)) in wanted]
    return found
