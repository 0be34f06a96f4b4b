"""Notices when the state that a walk has found changes."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, compress, islice
from operator import attrgetter, is_, is_not
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from stoker.adapters.cpython import entry_addresses
from stoker.adapters.pandas import frame_arrays
from stoker.adapters.torch import write_count, write_count_test
from stoker.memory.pages import bytes_at, extent, whole_pages
from stoker.state.bulk import levels, long_containers, views_of
from stoker.state.kinds import ABSENT, ATOMS, CONTAINERS
from stoker.state.reach import Reach

# Arrays up to this size are compared whole at every check.
SMALL_ARRAY_BYTES = 32 * 1024
# Comparing more of the long containers than this takes longer than forking new workers.
ENTRIES_AN_EPOCH = 300_000

_call: Callable[[Any], Any] = partial.__call__
_array_layout = attrgetter("shape", "strides", "dtype")


def same_objects(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


class Snapshot:
    """The state as it was, in three layers, each of which costs more to check than the last.

    `rebound` compares attributes, globals and short containers, by identity. `change` adds the
    layout of every array and the bytes of small ones. `content_change` compares long containers
    and large arrays, as far as `read_contents` was asked to read them. Each gives the path of
    something that has changed, or None.
    """

    def __init__(self, reach: Reach, arrays: bool = True, large_writes: bool = True) -> None:
        """With `large_writes` off, writes to large arrays are ignored: a plan reads them live."""
        self._reach = reach
        self._views = [(path, attributes.values()) for path, attributes in reach.namespaces]
        self._views += [(path, view) for path, each in reach.holders for view in views_of(each)]
        self._getters = [
            (s.path, partial(s.namespace.get, s.name, ABSENT)) for s in reach.variables
        ]
        self._getters += [(path, _or_absent(read)) for path, read in reach.fields]
        self._sized: list[Any] = [view for _, view in self._views]
        self._sized += [views_of(container)[0] for _, container in reach.bulk]
        self._lengths = list(map(len, self._sized))
        self._filled = list(compress((view for _, view in self._views), self._lengths))
        self._reads = [read for _, read in self._getters]
        self._entries = list(self._read())
        self._frames = [frame_arrays(frame) for _, frame in reach.frames]
        self._lru_misses = self._read_lru_misses()
        self._arrays = _ArraySnapshot(reach.arrays if arrays else [], large_writes)

        self.is_complete = False  # whether nothing in the long containers can change unseen
        self.content_seconds = 0.0
        self._contents: list[tuple[str, Callable[[], Any], Any]] = []

    @property
    def seconds(self) -> float:
        """About what `change` takes. It is counted, not timed, so that it is the same every run."""
        return 4e-8 * (len(self._entries) + len(self._sized)) + self._arrays.seconds

    @property
    def large_regions(self) -> list[tuple[int, int]]:
        """The whole pages of large arrays, which `change` does not read."""
        return self._arrays.pages

    def rebound(self) -> str | None:
        try:
            same = list(map(len, self._sized)) == self._lengths
            if not (same and all(map(is_, self._read(), self._entries))):
                return self._name_change()
        except (AttributeError, ValueError, RuntimeError):
            # A slot or a closure's variable has been deleted, or another thread is writing.
            return "the Dataset"
        for (path, frame), arrays in zip(self._reach.frames, self._frames, strict=False):
            if not same_objects(frame_arrays(frame), arrays):
                return path
        return None

    def change(self) -> str | None:
        if self._lru_misses and (misses := self._read_lru_misses()) != self._lru_misses:
            return _first_unequal(
                (path for path, _ in self._reach.caches), misses, self._lru_misses
            )
        return self.rebound() or self._arrays.change()

    def take_in_atoms(self) -> bool:
        """Accept changes that only replaced numbers or strings. False if a new walk is needed."""
        try:
            lengths, entries = list(map(len, self._sized)), list(self._read())
        except (AttributeError, ValueError, RuntimeError):
            return False
        differs = list(map(is_not, entries, self._entries))
        changed = chain(compress(entries, differs), compress(self._entries, differs))
        if lengths != self._lengths or not ATOMS.issuperset(map(type, changed)):
            return False
        self._entries = entries
        return self.rebound() is None

    def read_contents(self, most_entries: int, large: bool = False) -> "Snapshot":
        """Record long containers up to `most_entries`; with `large`, checksum the rest too."""
        self.is_complete = True
        for path, container in long_containers(self._reach):
            read = partial(_BulkContents, container, most_entries)
            self._contents.append((path, read, entries := read()))
            self.is_complete &= entries.is_complete
            most_entries -= len(entries.objects)
            self.content_seconds += 6e-8 * len(entries.objects)
            if large and not entries.objects and type(container) is list:
                self._add_checksum(path, container, 8 * len(container))
        for path, array in private_large_arrays(self._reach) if large else ():
            self._add_checksum(path, array, extent(array)[1])
        return self

    def _add_checksum(self, path: str, value: object, size: int) -> None:
        self._contents.append((path, partial(_checksum, value), _checksum(value)))
        self.content_seconds += 1.5e-10 * size

    def content_change(self) -> str | None:
        return next((path for path, read, before in self._contents if read() != before), None)

    def _read(self) -> Iterator[Any]:
        return chain(chain.from_iterable(self._filled), map(_call, self._reads))

    def _read_lru_misses(self) -> list[int]:
        return [cache.cache_info().misses for _, cache in self._reach.caches]

    def _name_change(self) -> str:
        before, lengths = iter(self._entries), iter(self._lengths)
        for (path, view), length in zip(self._views, lengths, strict=False):
            now, then = list(view), list(islice(before, length))
            if not same_objects(now, then):
                names = getattr(view, "mapping", ())
                differs = chain(map(is_not, now, then), [True])
                name = next(compress(names, differs), None)
                return f"{path}.{name}" if type(name) is str else path
        for (path, read), then in zip(self._getters, before, strict=True):
            if read() is not then:
                return path
        long = self._sized[len(self._views) :]
        return _first_unequal((path for path, _ in self._reach.bulk), map(len, long), lengths)


def _or_absent(read: Callable[[], Any]) -> "partial[Any]":
    """A getter for a name that is unbound now, and so raises. Others are not wrapped, for speed."""

    def guarded() -> Any:
        try:
            return read()
        except (AttributeError, ValueError):
            return ABSENT

    return partial(guarded if guarded() is ABSENT else read)


def _first_unequal(paths: Iterable[str], now: Iterable[Any], then: Iterable[Any]) -> str:
    changed = (path for path, a, b in zip(paths, now, then, strict=False) if a != b)
    return next(changed, "the Dataset")


class _ArraySnapshot:
    """Arrays' layouts and bytes. Of a large one, only the bytes outside its whole pages."""

    def __init__(self, arrays: list[tuple[str, Any]], large_writes: bool) -> None:
        self.pages: list[tuple[int, int]] = []
        self._paths = [path for path, _ in arrays]
        self._readers: list[Callable[[], Any]] = []
        self._regions: list[tuple[str, memoryview]] = []
        for path, array in arrays:
            address, size = extent(array)
            is_small, regions = size <= SMALL_ARRAY_BYTES, [(address, size)]
            self._readers.append(_layout_reader(array, counts_writes=large_writes))
            is_read_only = isinstance(array, np.ndarray) and not array.flags.writeable
            if not is_small:
                if is_read_only or not large_writes:
                    continue
                start, length = whole_pages(address, size)
                end = start + length
                regions = [(address, start - address), (end, address + size - end)]
                self.pages.append((start, length))
            self._regions += [(path, bytes_at(*each)) for each in regions if each[1] > 0]
        self._layouts = list(map(_call, self._readers))
        self._memory = [memory for _, memory in self._regions]
        # A bytearray compares itself with any buffer by memcmp.
        self._bytes = list(map(bytearray, self._memory))
        self.seconds = 1e-6 * len(arrays) + 1e-10 * sum(map(len, self._bytes))

    def change(self) -> str | None:
        # The layouts come first: if they are unchanged, the memory is still there to read.
        if (layouts := list(map(_call, self._readers))) != self._layouts:
            return _first_unequal(self._paths, layouts, self._layouts)
        if self._bytes != self._memory:  # type: ignore[comparison-overlap]
            return _first_unequal((path for path, _ in self._regions), self._bytes, self._memory)
        return None


def _layout_reader(array: Any, counts_writes: bool) -> Callable[[], Any]:
    if not isinstance(array, torch.Tensor):
        return partial(_array_layout if isinstance(array, np.ndarray) else extent, array)
    write_count_test.require()
    return partial(_tensor_layout, array, counts_writes and not array.is_inference())


def _tensor_layout(tensor: torch.Tensor, counts_writes: bool) -> tuple[Any, ...]:
    writes = counts_writes and write_count(tensor)
    return (
        tensor.data_ptr(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.requires_grad,
        writes,
    )


def private_large_arrays(reach: Reach) -> list[tuple[str, Any]]:
    """The large arrays that a worker has its own copy of, as they are not in shared memory."""
    return [
        (path, array)
        for path, array in reach.arrays
        if not is_shared(array) and extent(array)[1] > SMALL_ARRAY_BYTES
    ]


def is_shared(array: Any) -> bool:
    if isinstance(array, torch.Tensor):
        return bool(array.is_shared())
    while type(array) is np.ndarray and isinstance(array.base, np.ndarray):
        array = array.base
    return isinstance(array, np.memmap) and array.mode in ("r", "r+", "w+")


def _checksum(value: object) -> int:
    if type(value) is not list:
        return xxh3_64_intdigest(bytes_at(*extent(value)))
    return xxh3_64_intdigest(entry_addresses(value))


class _BulkContents:
    """A long container's entries at every depth, and the lengths of the containers among them."""

    def __init__(self, container: Any, most: int) -> None:
        self.objects: list[Any] = []
        self._lengths: list[int] = []
        is_record = isinstance(container, np.ndarray) and bool(container.dtype.names)
        views = views_of(container)
        self.is_complete = not is_record and sum(map(len, views)) <= most
        if not self.is_complete:
            return
        for level, kinds in levels(list(chain.from_iterable(views)), most):
            if len(self.objects) + len(level) > most:
                self.is_complete = False
                break
            self.objects += level
            self.is_complete &= kinds.issubset(CONTAINERS)
            if sized := kinds.intersection(CONTAINERS):
                self._lengths += map(
                    len, compress(level, map(sized.__contains__, map(type, level)))
                )

    def __eq__(self, other: Any) -> bool:
        return self._lengths == other._lengths and same_objects(self.objects, other.objects)
