"""`stoker.Cache`, and the client through which one loader uses a cache's memory and directory."""

import ctypes
import os
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from stoker.cache.codec import Encoded, pack, unpack
from stoker.cache.disk import Disk, limit_of
from stoker.cache.disk_limit import DiskLimit
from stoker.cache.keys import Key
from stoker.cache.store import Entry, Store, empty_entry, mapping_size
from stoker.errors import Unsupported
from stoker.home import remember_directory
from stoker.memory.host import job_mapping
from stoker.memory.ranks import ranks_on_host
from stoker.notices import warn
from stoker.units import spell_bytes

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?)b?|b)?", re.IGNORECASE)
_SECONDS_BETWEEN_CHECKS = 0.5
# In memory, for each remote sample: when it was checked, and what it reads.
_BOOKKEEPING_BYTES = 512

_auto: "weakref.WeakValueDictionary[None, _StoreHandle]" = weakref.WeakValueDictionary()
_renewing = threading.RLock()


class Cache:
    """Where a loader keeps the costly part of each sample that is not random.

    Loaders may share one.

    Args:
        memory: `"auto"` shares up to a quarter of the available memory among all loaders that ask
            for it, and gives it back when memory runs short. Otherwise a size such as `"8GB"` or a
            number of bytes; 0 keeps nothing in memory.
        directory: also keeps entries there, so that the next run starts warm.
        on_device: copies the data to the loader's `device` once, and makes batches there. Do not
            write to the data afterwards: the batches may not show it.
        revalidate: `False` never asks the server whether a cached download has changed.
        disk: the most that the directory may hold. `"auto"` is until the disk is nearly full.
    """

    # For a cache that version 0.1.0 has pickled.
    revalidate: bool = True
    disk: str | int = "auto"
    _disk_limit: DiskLimit | None = None  # its loaders share it, so none drops another's entries

    def __init__(
        self,
        memory: str | int = "auto",
        directory: str | os.PathLike[str] | None = None,
        on_device: bool = False,
        revalidate: bool = True,
        disk: str | int = "auto",
    ) -> None:
        self.revalidate, self.disk = bool(revalidate), disk
        self.memory, self.on_device = memory, bool(on_device)
        self.directory = None if directory is None else Path(directory).expanduser().absolute()
        self.limit = None if memory == "auto" else _parse_size(memory)
        if self.directory and self.directory.exists() and not self.directory.is_dir():
            raise NotADirectoryError(f"the cache's directory {str(self.directory)!r} is a file")
        if disk != "auto":
            if self.directory is None or disk is None:
                raise ValueError('disk= is the size of directory=, such as "200GB". Pass both.')
            self._disk_limit = limit_of(self.directory, _parse_size(disk))

    def __repr__(self) -> str:
        directory = f", directory={str(self.directory)!r}" if self.directory else ""
        flags = ", on_device=True" * self.on_device + ", revalidate=False" * (not self.revalidate)
        disk = "" if self.disk == "auto" else f", disk={self.disk!r}"
        return f"Cache(memory={self.memory!r}{directory}{flags}{disk})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_handle"}

    @cached_property
    def _handle(self) -> "_StoreHandle":
        if self.limit is not None:
            return _StoreHandle(self.limit)
        handle = _auto[None] = _auto.get(None) or _StoreHandle(None)
        return handle


class _StoreHandle:
    """A store that is opened on first use, and may be replaced by an empty one."""

    def __init__(self, limit: int | None) -> None:
        self.limit, self.renewals, self.given_back = limit, 0, 0
        self.owner = os.getpid()  # the process that runs the loader, as opposed to its workers
        self._failure: str | None = None
        self._warned, self._check_at = False, 0.0

    @cached_property
    def store(self) -> Store | None:
        return self._open()

    @property
    def opened(self) -> Store | None:
        return vars(self).get("store")

    @property
    def problem(self) -> str | None:
        if (store := self.opened) and store.is_starved:
            return "too little memory is free, or shared memory already fills half of this host"
        return self._failure

    def renew(self) -> None:
        self.renewals += 1
        self.store = self._open()

    def check(self) -> None:
        """Replace a store that was retired, or whose memory the machine needs."""
        if (now := perf_counter()) < self._check_at or not (store := self.opened):
            return
        self._check_at = now + _SECONDS_BETWEEN_CHECKS
        if os.getpid() != self.owner:
            # A new store in a worker would serve no other process, so the worker has none.
            if store.is_retired:
                self.store = None
        elif store.is_retired or store.should_give_back():
            with _renewing:
                if store is self.opened:
                    store.retire()
                    self.given_back = store.used
                    self.renew()

    def warn_if_starved(self) -> None:
        if not self._warned and (problem := self.problem) and os.getpid() == self.owner:
            self._warned = True
            warn(
                f"Stoker's cache cannot start, as {problem}. Batches are not affected, but files "
                'are decoded in every epoch. Pass a size such as cache="8GB", or cache=False.'
            )

    def _open(self) -> Store | None:
        limit, self._failure = self.limit, None
        if limit == 0:
            return None
        try:
            mapping = job_mapping(mapping_size(limit), f"{limit}, {self.renewals}")
            sharers = 1 if mapping or limit is not None else ranks_on_host()
            return Store(limit, mapping, sharers=sharers)
        except OSError as error:
            self._failure = f"its memory could not be mapped ({error.strerror or error})"
            return None


def _before_fork() -> None:
    """Under torch's loader only workers use the cache, and they cannot replace its store."""
    if handle := _auto.get(None):
        handle.check()


def _after_fork() -> None:
    global _renewing
    _renewing = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def _parse_size(size: Any) -> int:
    if type(size) in (int, float, bool) and size is not True and 0 <= size < 1 << 62:
        return int(size)
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        return int(float(number) * (1024 if binary else 1000) ** power)
    raise ValueError(
        f'a cache\'s size should be "auto", a size such as "8GB" or a number of bytes, but got '
        f"{size!r}. To keep a cache on disk, pass stoker.Cache(directory=...)."
    )


class CacheClient:
    """One loader's way into a cache, with its counts. It opens nothing until it is used."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.hits = self.misses = 0
        self.undecodable: set[Key] = set()  # these failed in space that was reserved for them
        self.epoch_began = perf_counter()  # a remote object must have been checked since then
        self._handle = cache._handle
        # What other entries leave free: for downloads that are still to come, and to track those.
        self._for_downloads = self._for_bookkeeping = 0
        self._budget = (0, 0.0)  # the store's, and when to ask for it again
        self._at_epoch_start: tuple[int | None, int, int] = (None, 0, 0)

    def __getstate__(self) -> dict[str, Any]:
        """It is opened first, so that a spawned worker shares the store."""
        self.open()
        return vars(self)

    @property
    def store(self) -> Store | None:
        return self._handle.store

    @property
    def has_disk(self) -> bool:
        return self.cache.directory is not None

    @property
    def renewals(self) -> int:
        return self._handle.renewals

    def begin_epoch(self) -> None:
        """Empty a store that was full and had no hit for a whole epoch: nothing in it is in use."""
        handle = self._handle
        handle.owner = os.getpid()
        self.follow_epoch(perf_counter())
        self.tidy_disk()
        handle.check()
        store, (renewals, old_hits, old_refusals) = handle.opened, self._at_epoch_start
        hits, refusals = store.traffic if store else (0, 0)
        self._at_epoch_start = (self.renewals if store and store.count else None, hits, refusals)
        # This client's own counts matter too, as its hits may all have been looked up ahead.
        is_unused = hits == old_hits and self.misses and not self.hits
        if renewals == self.renewals and is_unused and refusals > old_refusals:
            handle.renew()
            self._at_epoch_start = (None, 0, 0)
        self.take_counts()

    def tidy_disk(self) -> None:
        """The loader's own process calls it before each epoch."""
        if limit := self.cache._disk_limit:
            limit.begin_epoch()

    def follow_epoch(self, began: float) -> None:
        """A worker process is told when its loader's epoch began."""
        if began != self.epoch_began:
            self.epoch_began, self._for_downloads = began, 0
            if disk := vars(self).get("disk"):
                disk.is_full = False

    @cached_property
    def disk(self) -> Disk | None:
        if self.cache.directory is None:
            return None
        remember_directory(self.cache.directory)
        return Disk(self.cache.directory, self.cache._disk_limit)

    def open(self) -> None:
        """Call it before threads or workers start, so that they all get the same store."""
        _ = self.store, self.disk

    def count(self, hits: int, misses: int) -> None:
        self.hits += hits
        self.misses += misses
        self._handle.check()
        if misses:
            self._handle.warn_if_starved()

    def take_counts(self) -> tuple[int, int]:
        counts, self.hits, self.misses = (self.hits, self.misses), 0, 0
        return counts

    @property
    def bytes_used(self) -> int:
        store = self._handle.opened
        return store.used if store else 0

    def find(self, key: Key | None, is_hit: bool = True) -> Entry | None:
        if key is None:
            return None
        # Another thread may replace the store at any moment.
        store = self._handle.store
        entry = store.find(key.digest, is_hit) if store else None
        if entry or not (self.disk and key.durable):
            return entry
        entry = self.disk.read(key.computation, *key.on_disk())
        if entry and store and (copy := self._in_memory([(entry.meta, entry.size)], store)[0]):
            ctypes.memmove(copy.address, entry.address, entry.size)
            store.publish([(key.digest, copy)])
            return copy
        return entry

    def keep(self, key: Key | None, entry: Entry) -> Entry | None:
        """Copy an entry into the cache. Returns the copy, or None if there is no room."""
        if key is None or (copy := self.reserve([(entry.meta, entry.size)])[0]) is None:
            return None
        ctypes.memmove(copy.address, entry.address, entry.size)
        self.commit([(key, copy)])
        return copy

    def keep_all(self, keys: Sequence[Key | None], entries: Sequence[Entry]) -> list[Entry]:
        """Like `keep`, but returns each entry itself where there is no copy."""
        kept, filled = list(entries), []
        keyed = [(number, key) for number, key in enumerate(keys) if key]
        copies = self.reserve([(kept[number].meta, kept[number].size) for number, _ in keyed])
        for (number, key), copy in zip(keyed, copies, strict=True):
            if copy:
                ctypes.memmove(copy.address, entries[number].address, copy.size)
                kept[number] = copy
                filled.append((key, copy))
        self.commit(filled)
        return kept

    def keep_encoded(self, key: Key, meta: bytes, value: Encoded | None = None) -> Entry | None:
        """The new entry, or None if there is no room."""
        if entry := self.reserve([(meta, value.size if value else 0)])[0]:
            self.commit([(key, value.write_to(entry) if value else entry)])
        return entry

    def reserve(self, wanted: Sequence[tuple[bytes, int]]) -> list[Entry | None]:
        """Room for each (meta, size) that will be kept. Fill it, then `commit` it."""
        entries: list[Entry | None] = [None] * len(wanted)
        if wanted and (store := self.store):
            entries = self._in_memory(wanted, store)
        if self._disk_takes_more:
            # What does not fit in memory may still go to disk.
            return [
                each or empty_entry(*asked) for each, asked in zip(entries, wanted, strict=True)
            ]
        return entries

    def commit(self, filled: Sequence[tuple[Key, Entry]]) -> None:
        held = [(key.digest, entry) for key, entry in filled if type(entry.owner) is Store]
        for store in {entry.owner for _, entry in held}:
            store.publish([each for each in held if each[1].owner is store])
        for key, entry in filled:
            if self.disk and key.durable:
                self.disk.write(key.computation, *key.on_disk(), entry, self._for_downloads)

    # Downloads. They go to the disk if it takes them, and leave the memory to decoded values.

    def hold_room(self, downloads: int, samples: int) -> None:
        """Have other entries leave room for this many bytes of downloads."""
        self._for_downloads, self._for_bookkeeping = downloads, samples * _BOOKKEEPING_BYTES

    def room(self) -> int:
        """About how many bytes of downloads it could hold, with those that it has in memory."""
        return (self.disk.room() if self.disk else 0) + self._memory_budget()

    def has(self, key: Key) -> bool:
        store, disk = self.store, self.disk
        is_in_memory = store and store.find(key.digest, is_hit=False)
        return bool(is_in_memory or (disk and disk.has(key.computation, *key.on_disk())))

    def find_download(self, key: Key) -> Entry | None:
        entry = store.find(key.digest) if (store := self.store) else None
        return self.disk.read(key.computation, *key.on_disk()) if self.disk and not entry else entry

    def keep_download(self, key: Key, meta: bytes, body: bytes | memoryview) -> bool:
        data, store = np.frombuffer(body, np.uint8), self.store
        entry = Entry(meta, data.ctypes.data, len(data), data)
        is_kept = bool(self.disk and self.disk.write(key.computation, *key.on_disk(), entry))
        # An older version in memory would be found first.
        if store and (not is_kept or store.find(key.digest, is_hit=False)):
            [copy] = self._in_memory([(meta, entry.size)], store, are_downloads=True)
            if copy:
                ctypes.memmove(copy.address, entry.address, entry.size)
                store.publish([(key.digest, copy)])
            return copy is not None
        return is_kept

    @property
    def _disk_takes_more(self) -> bool:
        return bool(self.disk and not (self.disk.failure or self.disk.is_full))

    def _in_memory(
        self, wanted: Sequence[tuple[bytes, int]], store: Store, are_downloads: bool = False
    ) -> list[Entry | None]:
        if not self._for_bookkeeping:
            return store.reserve(wanted)
        budget = self._memory_budget()
        spare = 0 if are_downloads or self._disk_takes_more else self._for_downloads
        return store.reserve(wanted, up_to=budget - min(self._for_bookkeeping, budget // 8) - spare)

    def _memory_budget(self) -> int:
        if (now := perf_counter()) > self._budget[1]:
            store = self.store
            self._budget = (store.budget() if store else 0, now + _SECONDS_BETWEEN_CHECKS)
        return self._budget[0]

    def __str__(self) -> str:
        store, parts = self.store, []
        if store:
            used, budget = spell_bytes(store.used), spell_bytes(store.budget())
            parts.append(f"{store.count:,} entries in memory, {used} of {budget}")
        if self._handle.given_back:
            parts.append(f"gave back {spell_bytes(self._handle.given_back)} when memory ran short")
        if problem := self._handle.problem:
            parts.append(f"cannot start, as {problem}")
        if self.disk:
            failure = f" (not growing: {self.disk.failure})" if self.disk.failure else ""
            limit, most = self.disk.limit, ""
            if limit:
                most = f", {'full at' if limit.is_full() else 'up to'} {spell_bytes(limit.limit)}"
            parts.append(f"on disk in {str(self.disk.directory)!r}{most}{failure}")
        return f"Cache: {'; '.join(parts) or 'no memory'}."


def find_or_compute(
    client: CacheClient | None, key: Key | None, compute: Callable[[], Any]
) -> tuple[Any, bool]:
    """A value that shares no memory with the cache, and whether it was found there."""
    if client is None or key is None:
        return compute(), False
    if entry := client.find(key):
        return unpack(entry), True
    value = compute()
    # A decoder gives None for a file that it could not read, which may be a passing fault.
    if value is not None:
        with suppress(Unsupported):
            client.keep(key, pack(value))
    return value, False
