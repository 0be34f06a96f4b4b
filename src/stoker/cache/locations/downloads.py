"""The user's own calls that download, through the cache."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as NotInTime
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from stoker.cache.cache import CacheClient
from stoker.cache.locations.ahead import EarlyReader
from stoker.cache.locations.checks import download_key
from stoker.cache.locations.objects import Busy, RemoteObjects
from stoker.cache.locations.threads import readers
from stoker.cache.locations.upcoming import Location
from stoker.errors import Unsupported
from stoker.ops.remote.client import RemoteCall, RemoteClient
from stoker.ops.remote.replies import ServerReply
from stoker.ops.remote.streams import copy_as_read

if TYPE_CHECKING:
    from stoker.cache.locations.reads import RemoteReads

# After this, the user's own call is made in place of a read that has stalled.
_PATIENCE_SECONDS = 5.0
_MOST_CLIENTS = 64
# Failures that are seen this close together count as one.
_BURST_SECONDS = 0.2

Replies = dict[tuple[bytes, str], ServerReply]
Found = tuple[ServerReply, bool] | None


class CachedDownloads:
    """See `Downloads` for `once`, `find` and `keep`."""

    def __init__(self, reads: "RemoteReads", cache_client: CacheClient) -> None:
        self._reads, self._cache = reads, cache_client
        self.objects = RemoteObjects(cache_client, reads.checks)
        self._clients: dict[Hashable, Any] = {}  # or why there is none
        self._slowed_at = 0.0
        self._seen: dict[bytes, tuple[int, int]] = {}  # by client: its objects, and their bytes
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
        if reply := self.replies.get((client.name, location)):
            return reply
        # A sample that asks twice may have found fault with the first reply.
        if self._reads.is_repeated((client.name, location)):
            return None
        return self.at_once(client, location) or self.in_time(client, location, may_download=False)

    def keep(
        self, client: RemoteClient, location: str, reply: ServerReply, stream: Any = None
    ) -> None:
        if why := reply.why_not_kept(has_body=stream is None):
            self._reads.report(client.step, why)
        elif stream is None:
            self.objects.keep(client, location, reply)
            self.note(client, location, reply)
        else:
            length = int(reply.header("content-length"))
            copy_as_read(
                stream, length, lambda body: self.keep(client, location, reply._replace(body=body))
            )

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
        check = partial(self.objects.checked, client, location, may_download)
        future, found = future if self.objects.is_allowed(client) else None, None
        try:
            if future or may_download or self._cache.has(download_key(client, location)):
                found = self._awaited(future, check)
        except (NotInTime, Unsupported):
            pass
        except Busy:
            self.slow_down(client)
        is_hit = bool(found and found[1])
        self._cache.count(is_hit, not is_hit)
        if found:
            self.note(client, location, found[0])
        return found[0] if found else None

    @staticmethod
    def _awaited(future: "Future[Found] | None", check: Callable[[], Found]) -> Found:
        """The early read's outcome. If there is none, or its client is closed, a new one's."""
        with suppress(Unsupported):
            if future:
                return future.result(_PATIENCE_SECONDS)
        return readers.start(check).result(_PATIENCE_SECONDS)

    def slow_down(self, client: RemoteClient) -> None:
        """The server may limit requests, so the user's call is made with no others in flight."""
        if monotonic() > self._slowed_at + _BURST_SECONDS:
            client.connections = max(client.connections // 2, 1)
        self._reads.pause(client.name.hex(), _PATIENCE_SECONDS)
        self._slowed_at = monotonic()

    def reader_for(self, client: RemoteClient) -> EarlyReader:
        check = partial(self.objects.checked, client, may_download=True, is_early=True)
        return EarlyReader(check, client.connections)

    def note(self, client: RemoteClient, location: str, reply: ServerReply) -> None:
        self._reads.note(Location(client.name.hex(), location, len(reply.body)))
        count, size = self._seen.get(client.name, (0, 0))
        count, size = self._seen[client.name] = count + 1, size + len(reply.body)
        total = size * self._reads.samples // max(min(count, self._reads.samples_begun), 1)
        self._reads.hold_room_for(client.name.hex(), total, self.objects.take_added(client))
        self._reads.report(client.step, None)
