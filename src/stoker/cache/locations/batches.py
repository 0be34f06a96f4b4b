"""The downloads of a whole batch, whose locations are known without running its samples."""

from collections.abc import Callable, Sequence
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

    If one fails, the batch is made sample by sample, where a call has the outcome that it had
    here. Only one that failed beside others is made again, as they may have been the cause.
    """

    def __init__(self, reads: RemoteReads, found: Replies) -> None:
        """`found` keeps the replies, for a second writing of the batch and for a spot check."""
        self._reads, self._downloads, self._found = reads, reads.downloads, found
        self._begun: set[RemoteClient] = set()
        self._crowded: set[RemoteClient] = set()  # a call of theirs has failed beside others

    def bodies(self, calls: list[RemoteCall], rows: Sequence[int]) -> list[bytes]:
        reads, found, waiting = self._reads, self._found, {}
        if any(call.holds_connection for call in calls):
            raise FallBack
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
        for number, (row, call) in enumerate(waiting):
            future = reads.early(call.client.name.hex() + _BY_USER, call.location)
            if future:
                reply = future.result()
            elif has_failed:
                continue
            else:
                is_alone = not self._begin(call.client, [each for _, each in waiting[number + 1 :]])
                reply = self._make(call, is_alone)
            if reply is None:
                has_failed = True
                continue
            reads.move_to(row)
            downloads.keep(call.client, call.location, reply)
            self._found[_key_of(call)] = reply
        for client in list(self._crowded):
            downloads.slow_down(client)
        if has_failed:
            downloads.replies.update(self._found)
            raise FallBack

    def _begin(self, client: RemoteClient, calls: list[RemoteCall]) -> bool:
        """Begin the client's later calls, if it is time to. Returns whether any have begun."""
        connections = min(client.connections, client.connections_of_user, self._reads.calls_at_once)
        if (
            connections > 1
            and client not in self._begun
            and self._downloads.objects.has_read(client)
        ):
            self._begun.add(client)
            for call in (each for each in calls if each.client is client):
                reader = EarlyReader(partial(self._make_early, call), connections)
                where = Location(client.name.hex() + _BY_USER, call.location, _USUAL_BYTES)
                self._reads.read_now(reader, [where])
        return client in self._begun

    def _make_early(self, call: RemoteCall, _location: str) -> ServerReply | None:
        return self._make(call, is_alone=False)

    def _make(self, call: RemoteCall, is_alone: bool) -> ServerReply | None:
        """None if it is not a reply for the cache. A failure among other calls is not final."""
        own, has_failed = _UsersCall(self._downloads), True
        outcome: Callable[[], Any]
        try:
            result, reply, stream = call.make(own), own.reply, own.stream
            if reply and not (why := reply.why_not_kept(has_body=stream is None)):
                return reply if stream is None else reply._replace(body=stream.read())
            if reply:
                self._reads.report(call.client.step, why)
            outcome, has_failed = lambda: result, bool(reply and reply.is_busy)
        except Exception as error:
            outcome = partial(_raise, error)
        if is_alone or not has_failed:
            self._downloads.outcomes[_key_of(call)] = outcome
        else:
            self._crowded.add(call.client)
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
