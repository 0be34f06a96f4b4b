"""The user's own calls that download, through the cache."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import TimeoutError as NotInTime
from functools import partial
from typing import TYPE_CHECKING, Any

from stoker.cache.cache import CacheClient
from stoker.cache.locations.ahead import EarlyReader
from stoker.cache.locations.objects import RemoteObjects
from stoker.cache.locations.upcoming import Location
from stoker.errors import Unsupported
from stoker.ops.remote.client import RemoteCall, RemoteClient
from stoker.ops.remote.replies import ServerReply, keep_once_read

if TYPE_CHECKING:
    from stoker.cache.locations.reads import RemoteReads

# After this, the user's own call is made in place of a read that has stalled.
_PATIENCE_SECONDS = 5.0
_MOST_CLIENTS = 64

Replies = dict[tuple[bytes, str], ServerReply]


class CachedDownloads:
    """See `Downloads` for `once`, `find` and `keep`."""

    def __init__(self, reads: "RemoteReads", cache_client: CacheClient) -> None:
        self._reads, self._cache = reads, cache_client
        self.objects = RemoteObjects(cache_client, reads.checks)
        self._clients: dict[Hashable, Any] = {}  # or why there is none
        self._making = threading.RLock()
        # Of a whole batch, for when its samples run again one by one: what it has fetched, and
        # the outcome of a call that was of no use to it.
        self.replies: Replies = {}
        self.outcomes: dict[tuple[bytes, str], Callable[[], Any]] = {}

    def end_batch(self) -> None:
        self.replies, self.outcomes = {}, {}

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if (client := self._clients.get(key)) is None:
            with self._making:
                if len(self._clients) >= _MOST_CLIENTS:
                    self._clients = {}
                try:
                    client = self._clients.get(key) or make()
                except Unsupported as reason:
                    client = str(reason)
                self._clients[key] = client
        if isinstance(client, str):
            raise Unsupported(client)
        return client

    def ready(self, call: RemoteCall) -> Callable[[], Any]:
        """What to call in its place."""

        def make() -> Any:
            outcome = self.outcomes.pop((call.client.name, call.location), None)
            return outcome() if outcome else call.make(self)

        return partial(call.defer, make) if call.defer else make

    def find(self, client: RemoteClient, location: str) -> ServerReply | None:
        reply = self.replies.get((client.name, location)) or self.at_once(client, location)
        return reply or self.in_time(client, location, may_download=False)

    def keep(
        self, client: RemoteClient, location: str, reply: ServerReply, stream: Any = None
    ) -> None:
        if why := reply.why_not_kept(has_body=stream is None):
            self._reads.report(client.step, why)
        elif stream is None:
            self.objects.keep(client, location, reply)
            self.note(client, location, reply)
        else:
            keep_once_read(stream, reply, partial(self.keep, client, location))

    def at_once(self, client: RemoteClient, location: str) -> ServerReply | None:
        if self._reads.is_early(client.name.hex(), location):
            return None
        if reply := self.objects.cached(client, location):
            self._cache.count(1, 0)
            self._reads.report(client.step, None)
        return reply

    def in_time(
        self, client: RemoteClient, location: str, may_download: bool
    ) -> ServerReply | None:
        reads, name = self._reads, client.name.hex()
        future = reads.early(name, location)
        reads.read_ahead(name, self.reader_for(client))
        if future and self.objects.is_allowed(client):
            try:
                found = future.result(_PATIENCE_SECONDS)
            except NotInTime:
                found = None
        else:
            found = self.objects.checked(client, location, may_download)
        is_hit = bool(found and found[1])
        self._cache.count(is_hit, not is_hit)
        if found:
            self.note(client, location, found[0])
        return found[0] if found else None

    def reader_for(self, client: RemoteClient) -> EarlyReader:
        check = partial(self.objects.checked, client, may_download=True, is_early=True)
        return EarlyReader(check, client.connections)

    def note(self, client: RemoteClient, location: str, reply: ServerReply) -> None:
        self._reads.note(Location(client.name.hex(), location, len(reply.body)))
        self._reads.hold_room_at(self.objects.downloaded_bytes)
        self._reads.report(client.step, None)
