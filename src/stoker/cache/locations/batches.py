"""The downloads of a whole batch, whose locations are known without running its samples."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from stoker.cache.locations.ahead import EarlyReader
from stoker.cache.locations.checks import download_key
from stoker.cache.locations.downloads import CachedDownloads, Replies
from stoker.cache.locations.reads import RemoteReads
from stoker.cache.locations.upcoming import Location
from stoker.errors import FallBack
from stoker.ops.remote.client import RemoteCall, RemoteClient
from stoker.ops.remote.replies import ServerReply

# Taken for an object that has not been seen yet.
_USUAL_BYTES = 1 << 20
_BY_USER = " by the user's call"


class BatchDownload:
    """Until an epoch has shown that the replies may be cached, the user's own calls get them.

    If one fails, the batch is made sample by sample, and each call has the outcome it had here.
    """

    def __init__(self, reads: RemoteReads, found: Replies) -> None:
        """`found` keeps the replies, for a second writing of the batch and for a spot check."""
        self._reads, self._downloads, self._found = reads, reads.downloads, found

    def bodies(self, calls: list[RemoteCall], rows: Sequence[int]) -> list[bytes]:
        reads, found, waiting = self._reads, self._found, {}
        if not (found or reads.runs_samples):
            reads.count_drafted(len(calls))
        for row, call in zip(rows, calls, strict=True):
            if (key := _key_of(call)) not in found and key not in waiting:
                if reply := self._downloads.at_once(call.client, call.location):
                    found[key] = reply
                else:
                    waiting[key] = row, call
        if left := self._by_own_requests(list(waiting.values())):
            self._by_users_calls(left)
        return [found[_key_of(call)].body for call in calls]

    def _by_own_requests(
        self, waiting: list[tuple[int, RemoteCall]]
    ) -> list[tuple[int, RemoteCall]]:
        """Returns those that are left."""
        reads, downloads, left = self._reads, self._downloads, []
        assert reads.cache
        for _, (client, location, *_) in waiting[1:]:
            if reads.may_download or reads.cache.has(download_key(client, location)):
                where = Location(client.name.hex(), location, _USUAL_BYTES)
                reads.read_now(downloads.reader_for(client), [where])
        for row, call in waiting:
            reads.move_to(row)
            if reply := downloads.in_time(call.client, call.location, reads.may_download):
                self._found[_key_of(call)] = reply
            else:
                left.append((row, call))
        return left

    def _by_users_calls(self, waiting: list[tuple[int, RemoteCall]]) -> None:
        """A client's first call is made alone, as order may matter to a server that computes."""
        reads, downloads, has_failed = self._reads, self._downloads, False
        if not reads.runs_samples:
            raise FallBack
        begun: set[bytes] = set()
        for number, (row, call) in enumerate(waiting):
            if not (has_failed or call.client.name in begun) and downloads.objects.has_read(
                call.client
            ):
                begun.add(call.client.name)
                self._begin(
                    [each for _, each in waiting[number + 1 :] if each.client is call.client]
                )
            future = reads.early(call.client.name.hex() + _BY_USER, call.location)
            reply = future.result() if future else None if has_failed else self._make(call)
            if reply:
                reads.move_to(row)
                downloads.keep(call.client, call.location, reply)
                self._found[_key_of(call)] = reply
            has_failed |= reply is None
        if has_failed:
            downloads.replies.update(self._found)
            raise FallBack

    def _begin(self, calls: list[RemoteCall]) -> None:
        for call in calls:
            client = call.client
            connections = min(client.connections, client.connections_of_user)
            reader = EarlyReader(partial(self._make, call), connections)
            where = Location(client.name.hex() + _BY_USER, call.location, _USUAL_BYTES)
            self._reads.read_now(reader, [where])

    def _make(self, call: RemoteCall, _location: str = "") -> ServerReply | None:
        """None if it is not a reply for the cache."""
        own, outcomes = _UsersCall(self._downloads), self._downloads.outcomes
        try:
            result, reply, stream = call.make(own), own.reply, own.stream
            if reply and (why := reply.why_not_kept(has_body=stream is None)):
                self._reads.report(call.client.step, why)
            elif reply:
                return reply if stream is None else reply._replace(body=stream.read())
            outcomes[_key_of(call)] = lambda: result
        except Exception as error:
            outcomes[_key_of(call)] = partial(_raise, error)
        return None


class _UsersCall:
    """`Downloads` that have nothing, so that a call is made in its own way. They take its reply."""

    def __init__(self, downloads: CachedDownloads) -> None:
        self.once = downloads.once
        self.reply: ServerReply | None = None
        self.stream: Any = None

    def find(self, client: RemoteClient, location: str) -> None:
        return None

    def keep(
        self, client: RemoteClient, location: str, reply: ServerReply, stream: Any = None
    ) -> None:
        self.reply, self.stream = reply, stream


def _key_of(call: RemoteCall) -> tuple[bytes, str]:
    return call.client.name, call.location


def _raise(error: Exception) -> NoReturn:
    raise error
