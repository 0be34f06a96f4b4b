"""Notices when the state that a Dataset can reach has changed."""

import ctypes
import gc
from typing import Any

import numpy as np
import torch

from stoker.memory.pages import extent, set_writable, whole_pages
from stoker.plan.contents import same_objects
from stoker.plan.reach import Reach, frame_arrays

# Arrays up to this size are compared whole. Of larger ones, only the parts of pages at their two
# ends are: the pages between can be write-protected instead.
SMALL_ARRAY_BYTES = 32 * 1024
_MISSING = object()


class Watch:
    """A snapshot. Attributes and entries are compared by identity, arrays by their bytes."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._holders = [holder for _, holder in reach.holders]
        self._sized = [holder for holder in self._holders if type(holder) in (dict, list, set)]
        self._counts = [len(gc.get_referents(holder)) for holder in self._holders]
        self._pages: list[tuple[int, int]] = []
        self._compared = [self._regions(array) for _, array in reach.arrays]
        self._lengths = list(map(len, self._sized))
        self._entries = gc.get_referents(*self._holders)
        self._values = self._read_slots()
        self._frames = [frame_arrays(frame) for _, frame in reach.frames]
        self._forms = [_form(array) for _, array in reach.arrays]
        self._sizes = self._read_sizes()

    @property
    def has_large_arrays(self) -> bool:
        return bool(self._pages)

    def protect(self, on: bool) -> bool:
        """Make any write to a large array fault. Returns whether all of them are covered."""
        done = [set_writable(*pages, writable=not on) for pages in self._pages]
        return all(done)

    def change(self) -> str | None:
        """The path of something that has changed; None if nothing has."""
        reach = self._reach
        entries = gc.get_referents(*self._holders)
        if not same_objects(entries, self._entries) or list(map(len, self._sized)) != self._lengths:
            return self._changed_holder()
        values = self._read_slots()
        if not same_objects(values, self._values):
            pairs = zip(reach.slots, values, self._values, strict=True)
            return next(slot.path for slot, now, then in pairs if now is not then)
        for (path, array), form, regions in zip(
            reach.arrays, self._forms, self._compared, strict=True
        ):
            # The form first: if it is unchanged, the memory is still there to read.
            if _form(array) != form or any(ctypes.string_at(a, len(b)) != b for a, b in regions):
                return path
        for (path, frame), arrays in zip(reach.frames, self._frames, strict=True):
            if not same_objects(frame_arrays(frame), arrays):
                return path
        sizes = zip([*reach.bulk, *reach.caches], self._read_sizes(), self._sizes, strict=True)
        return next((path for (path, _), now, then in sizes if now != then), None)

    def _regions(self, array: Any) -> list[tuple[int, bytes]]:
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            return []
        address, size = extent(array)
        regions = [(address, size)]
        if size > SMALL_ARRAY_BYTES:
            start, length = whole_pages(address, size)
            self._pages.append((start, length))
            regions = [
                (address, start - address),
                (start + length, address + size - start - length),
            ]
        return [(start, ctypes.string_at(start, length)) for start, length in regions if length > 0]

    def _read_slots(self) -> list[Any]:
        return [slot.namespace.get(slot.name, _MISSING) for slot in self._reach.slots]

    def _read_sizes(self) -> list[int]:
        sizes = [len(container) for _, container in self._reach.bulk]
        return sizes + [cache.cache_info().misses for _, cache in self._reach.caches]

    def _changed_holder(self) -> str:
        start = 0
        for (path, holder), count in zip(self._reach.holders, self._counts, strict=True):
            before = self._entries[start : (start := start + count)]
            if not same_objects(gc.get_referents(holder), before):
                if type(holder) is dict:
                    known = set(map(id, before))
                    names = (name for name, value in holder.items() if id(value) not in known)
                    if (name := next(names, None)) is not None:
                        return f"{path}.{name}" if type(name) is str else path
                return path
        return "the Dataset"


def _form(array: Any) -> tuple[Any, ...]:
    if isinstance(array, torch.Tensor):
        version = 0 if array.is_inference() else array._version
        return array.data_ptr(), array.shape, array.stride(), version
    return (array.shape, array.dtype) if isinstance(array, np.ndarray) else extent(array)
