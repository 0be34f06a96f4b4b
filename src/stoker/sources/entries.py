"""Frames and slices as cache entries, whether or not a cache has room for them."""

import platform
import struct
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_128_digest

from stoker.cache.cache import CacheClient, Key
from stoker.cache.disk import Computation
from stoker.cache.store import Entry
from stoker.memory.pages import bytes_at

Shape = tuple[int, int, int]  # planes, height, width

_META = struct.Struct("<3q")


def steps_of(about: str, *facts: Any) -> Computation:
    # Scaling rounds differently from one set of vector instructions to the next.
    machine = (platform.machine(), torch.backends.cpu.get_cpu_capability())
    return Computation(xxh3_128_digest(ascii((about, facts, machine)).encode()), about)


def meta_of(shape: Shape) -> bytes:
    return _META.pack(*shape)


def shape_of(entry: Entry) -> Shape:
    return _META.unpack(entry.meta)


def array_of(entry: Entry, dtype: DTypeLike) -> NDArray[Any]:
    """No copy: the caller holds on to the entry."""
    return np.frombuffer(bytes_at(entry.address, entry.size), dtype).reshape(shape_of(entry))


def keep(planes: NDArray[Any], cache_client: CacheClient | None, key: Key | None) -> Entry | None:
    """A copy in the cache, if that takes it."""
    if cache_client is None or key is None:
        return None
    entry = cache_client.reserve([(_META.pack(*planes.shape), planes.nbytes)])[0]
    if entry:
        array_of(entry, planes.dtype)[...] = planes
        cache_client.commit([(key, entry)])
    return entry


def loose(planes: NDArray[Any]) -> Entry:
    planes = np.ascontiguousarray(planes)
    return Entry(_META.pack(*planes.shape), planes.ctypes.data, planes.nbytes, planes)
