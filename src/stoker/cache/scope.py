"""Which cache the code on this thread is to use."""

import threading
from typing import Any, NamedTuple

from stoker.cache.cache import Cache, CacheClient
from stoker.cache.locations.reads import RemoteReads


class CacheScope(NamedTuple):
    cache_client: CacheClient | None  # None: nothing is cached
    memo: dict[int, Any]  # `Identity`'s digests of large objects, for one epoch
    reads: RemoteReads | None = None  # None: nothing remote is cached or read ahead


class _Current(threading.local):
    scope: CacheScope | None = None  # set while a loader runs samples


current = _Current()
# For calls outside Stoker's loaders.
shared = CacheClient(Cache())


def scope_now() -> CacheScope:
    return current.scope or CacheScope(shared, {})
