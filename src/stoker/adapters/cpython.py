"""The internals of CPython and of its standard library."""

import ctypes
import logging
import multiprocessing
import os
import random
import struct
import sys
import threading
import uuid
from array import array
from functools import cache
from importlib import import_module
from typing import Any

from stoker.adapters.selftest import Private, self_test

TWISTER_WORDS = 624
# A Mersenne Twister's words and its cursor.
STATE_BYTES = 4 * (TWISTER_WORDS + 1)
# One type for all sizes, as ctypes keeps a type for each size that it is asked for.
_EVERYTHING = ctypes.c_ubyte * (1 << 46)

_reducers = Private("Python", "multiprocessing.reduction:ForkingPickler._extra_reducers")
_preload_test = Private("Python", "multiprocessing.forkserver:_forkserver._preload_modules")
_shm_open = Private("Python", "_posixshmem:shm_open")
_shm_unlink = Private("Python", "_posixshmem:shm_unlink")


def bytes_at(address: int, size: int) -> memoryview:
    """This makes no copy, so the caller must keep the memory alive."""
    return memoryview(_EVERYTHING.from_address(address)).cast("B")[:size]


def offset_in(instance: object, content: bytes) -> int:
    """Where an object's own memory holds `content`. It raises if that is nowhere."""
    if sys.implementation.name != "cpython":
        raise NotImplementedError("an object's id is not its address")
    return ctypes.string_at(id(instance), type(instance).__basicsize__).index(content)


@cache
def _twister_offset() -> int:
    generator = random.Random(1)
    *words, cursor = generator.getstate()[1]
    return offset_in(generator, struct.pack(f"i{TWISTER_WORDS}I", cursor, *words))


twister_test = self_test("Python", "a random generator's memory")(_twister_offset)


def python_memory(generator: random.Random) -> memoryview | None:
    """The cursor and the words, which are far quicker to copy than `getstate` is to call.

    The caller keeps the generator alive.
    """
    if twister_test.failure:
        return None
    return bytes_at(id(generator) + _twister_offset(), STATE_BYTES)


@self_test("Python", "a list's memory")
def list_test() -> bool:
    # The length comes just before the pointer to the entries, and the room for them just after.
    entries = [None] * 77
    pointer = struct.unpack_from("nP", bytes_at(id(entries) + object.__basicsize__, 16))[1]
    is_found = offset_in(entries, struct.pack("nPn", 77, pointer, 77)) == object.__basicsize__
    return is_found and _entries_in_memory(entries) == _entries_by_id(entries)


def entry_addresses(entries: list[Any]) -> bytes:
    """The `id` of each entry. Touching the entries would copy every page that a fork shares."""
    return _entries_by_id(entries) if list_test.failure else _entries_in_memory(entries)


def _entries_in_memory(entries: list[Any]) -> bytes:
    size = ctypes.sizeof(ctypes.c_void_p)
    start = ctypes.c_void_p.from_address(id(entries) + object.__basicsize__ + size)
    return ctypes.string_at(start, size * len(entries)) if entries else b""


def _entries_by_id(entries: list[Any]) -> bytes:
    return array("Q", map(id, entries)).tobytes()


@self_test("Python", "the list of logging handlers")
def handlers_test() -> bool:
    handler = logging.NullHandler()
    return any(reference() is handler for reference in vars(logging)["_handlerList"])


def logging_handlers() -> list[Any]:
    if handlers_test.failure:
        return logging.getLogger().handlers
    return [reference() for reference in vars(logging)["_handlerList"]]


@self_test("Python", "resetting a lock after a fork")
def lock_test() -> bool:
    lock: Any = threading.Lock()
    lock.acquire()
    lock._at_fork_reinit()
    return not lock.locked()


def reset_lock(lock: Any) -> None:
    lock_test.require()
    lock._at_fork_reinit()


def registered_reducer(cls: type) -> Any:
    return _reducers.get().get(cls)


def add_to_fork_server(modules: list[str]) -> None:
    """The public function would replace the program's own list. This only saves time."""
    if not _preload_test.failure:
        server = import_module("multiprocessing.forkserver")._forkserver
        server.set_forkserver_preload(list(dict.fromkeys([*server._preload_modules, *modules])))


def processes_of(pool: Any) -> list[Any]:
    """Those that a `ProcessPoolExecutor` has started. Only the clean-up after an error needs it."""
    return list((getattr(pool, "_processes", None) or {}).values())


def unlinked_shared_memory() -> int:
    """A descriptor, for systems without `memfd_create`."""
    name = f"/stoker-{uuid.uuid4().hex[:16]}"
    descriptor = _shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    _shm_unlink(name)
    return int(descriptor)


@self_test("Python", "a process's target")
def target_test() -> bool:
    return "_target" in multiprocessing.Process.run.__code__.co_names


def process_target() -> Any:
    """The function that `multiprocessing` started this process with; None if it is not known."""
    return None if target_test.failure else vars(multiprocessing.current_process()).get("_target")


@self_test("Python", "urllib's opener")
def opener_test() -> bool:
    import urllib.request

    context: Any = object()
    handler = urllib.request.HTTPSHandler(context=context)
    return hasattr(urllib.request, "_opener") and has_ssl_context([handler])


def installed_opener() -> Any:
    """What `urlopen` goes through; None until one is installed or first needed."""
    opener_test.require()
    return sys.modules["urllib.request"]._opener


def has_ssl_context(handlers: list[Any]) -> bool:
    return any(getattr(each, "_context", None) is not None for each in handlers)


def actions_of(parser: Any) -> list[Any]:
    """The arguments of an `argparse` parser."""
    return getattr(parser, "_actions", [])
