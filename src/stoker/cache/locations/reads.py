"""One loader's remote reads in one process and epoch: out of the cache, checked, and ahead."""

from collections.abc import Callable, Collection, Hashable, Iterable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as NotInTime
from functools import cached_property, partial
from threading import get_ident
from typing import Any, NamedTuple

from stoker.cache.cache import CacheClient
from stoker.cache.locations.ahead import EarlyRead, ReadAhead
from stoker.cache.locations.checks import Checks
from stoker.cache.locations.objects import RemoteObjects
from stoker.cache.locations.upcoming import Location, Upcoming
from stoker.errors import Unsupported
from stoker.ops.remote.client import RemoteClient
from stoker.ops.remote.replies import ServerReply
from stoker.order.tasks import Task

# How far beyond its own batch the calling thread reads.
_SAMPLES_AHEAD = 256
# After this, the user's own call is made in place of a read that has stalled.
_PATIENCE_SECONDS = 5.0
_MOST_CLIENTS = 64


class EarlyReader(NamedTuple):
    read: Callable[[Any], Any]  # it is given a location's place, on another thread
    connections: int


class RemoteReads:
    """One thread runs samples through it. Any may read Stoker's own Datasets."""

    def __init__(
        self,
        upcoming: Upcoming,
        cache_client: CacheClient | None,
        since: float,
        count_samples: Callable[[], int],
        report: Callable[[str, str | None], object],
    ) -> None:
        """`report` is told of a call that is cached, or why it is not."""
        self.cache, self.report, self._count_samples = cache_client, report, count_samples
        self._upcoming, self._ahead = upcoming, ReadAhead()
        if cache_client:
            self.checks = Checks(cache_client, since)
            self._objects = RemoteObjects(cache_client, self.checks)
        self.call_name = ""  # of the user's call that is being made
        self.waits = 0  # of Stoker's own Datasets
        self._clients: dict[Hashable, RemoteClient | str] = {}
        self._readers: dict[str, EarlyReader] = {}
        self._task = Task([], range(0), 0)
        self._tasks_ahead: Callable[[int], list[Task]] | None = None
        self._position: Callable[[], int] = int
        self._planned_up_to, self._begun, self._waits_before = -1, 0, 0
        self._owed: dict[str, int] = {}  # bytes still to be downloaded, by their archives
        self._planned_for: Task | None = None
        self._thread: int | None = None  # the one that is between `begin_batch` and `end_batch`
        self._made: dict[int, list[Location]] = {}  # by the samples' positions

    # Batches

    def begin_batch(
        self,
        task: Task,
        tasks_ahead: Callable[[int], list[Task]] | None,
        position: Callable[[], int],
    ) -> None:
        """`tasks_ahead` gives those that this thread runs next, and `position` the sample's."""
        positions = task.positions
        if positions.start <= self._task.positions.start:
            self._planned_up_to = -1
        self._task, self._tasks_ahead, self._position = task, tasks_ahead, position
        self._thread = get_ident()
        if not self._readers:
            return
        self._ahead.keep_between(positions.start, self._planned_up_to)
        # Once all is cached and checked, handing reads to other threads would only cost time.
        if self._all_waits() > self._waits_before:
            self._plan(positions.start)
        self._waits_before = self._all_waits()

    def end_batch(self) -> None:
        made, self._made, self._thread = self._made, {}, None
        self._begun += len(self._task.positions)
        for index, position in _samples_of(self._task) if made else ():
            if position in made:
                self._upcoming.remember(index, made[position])

    def close(self) -> None:
        """Begin no more reads. Those in flight run to their end."""
        self._ahead.keep_between(0, -1)
        self._readers.clear()
        if self.cache:
            self.checks.is_over = True

    @cached_property
    def samples(self) -> int:
        """How many the Dataset has; 0 if that is not known."""
        return self._count_samples()

    @cached_property
    def room(self) -> int:
        return self.cache.room() if self.cache else 0

    def _all_waits(self) -> int:
        return self.waits + (self._objects.requests if self.cache else 0)

    # Reading ahead

    def read_ahead(self, name: str, reader: EarlyReader) -> None:
        """The running sample has to wait for this reader, so the later ones would too."""
        if get_ident() != self._thread:
            return
        if name not in self._readers:
            if len(self._readers) >= _MOST_CLIENTS:
                self._readers.clear()
            self._planned_up_to = -1
        self._readers[name] = reader
        self._plan(self._position() + 1)

    def early(self, name: str, place: str | int) -> "Future[Any] | None":
        return self._ahead.take((name, place))

    def is_early(self, name: str, place: str | int) -> bool:
        return self._ahead.has((name, place))

    def note(self, location: Location) -> None:
        """The running sample has read it, and so is likely to in the next epoch."""
        if get_ident() == self._thread:
            self._made.setdefault(self._position(), []).append(location)

    def read_now(self, reader: EarlyReader, locations: list[Location]) -> None:
        """Begin these reads. The caller must ask `early` for each."""
        reads = (
            EarlyRead(partial(reader.read, e.place), e.size, reader.connections, -1)
            for e in locations
        )
        self._ahead.add([(each[:2], read) for each, read in zip(locations, reads, strict=True)])

    def _plan(self, first: int) -> None:
        if self._planned_for is self._task and self._planned_up_to >= 0:
            return
        self._planned_for, first = self._task, max(first, self._planned_up_to + 1)
        following = self._tasks_ahead(_SAMPLES_AHEAD) if self._tasks_ahead else ()
        for task in (self._task, *following):
            if task.positions and task.positions[-1] >= first:
                self._planned_up_to = task.positions[-1]
                self._ahead.add(self._reads_of(e for e in _samples_of(task) if e[1] >= first))

    def _reads_of(self, samples: Iterable[tuple[Any, int]]) -> list[tuple[Hashable, EarlyRead]]:
        return [
            ((name, place), EarlyRead(partial(reader.read, place), size, reader.connections, at))
            for index, at in samples
            for name, place, size in self._upcoming.of(index)
            if (reader := self._readers.get(name))
        ]

    # Downloads come first in the cache, as they save far more for each byte than pixels do.

    def hold_room_for(self, name: str, total: int, added: int) -> None:
        """For archives whose samples take `total` bytes, of which `added` more have been kept."""
        if self.cache and (kept := self.checks.tally(name.encode())):
            kept.count += added
            self._owed[name] = max(total - kept.count, 0)
            self.cache.hold_room(sum(list(self._owed.values())), self.samples)

    def _hold_room(self) -> None:
        """For the rest of the epoch, at the rate so far."""
        if self.cache and self.samples:
            positions, position = self._task.positions, self._position()
            done = self._begun + (positions.index(position) if position in positions else 0)
            downloaded = self._objects.downloaded_bytes
            left = self.samples - max(position, 0) % self.samples
            self.cache.hold_room(downloaded * left // max(done, 1), self.samples)

    # The user's clients

    def client(self, key: Hashable, make: Callable[[], RemoteClient]) -> RemoteClient:
        if key not in self._clients:
            if len(self._clients) >= _MOST_CLIENTS:
                self._clients.clear()
            try:
                self._clients[key] = make()
            except Unsupported as reason:
                self._clients[key] = str(reason)
        if isinstance(client := self._clients[key], str):
            raise Unsupported(client)
        return client

    def find(self, client: RemoteClient, location: str) -> ServerReply | None:
        assert self.cache
        objects, name = self._objects, client.name.hex()
        future = self.early(name, location)
        if not future and (reply := objects.cached(client, location)):
            self.cache.count(1, 0)
            self.report(self.call_name, None)
            return reply
        check = partial(objects.checked, client, is_early=True)
        self.read_ahead(name, EarlyReader(check, client.connections))
        self._hold_room()
        if future and objects.is_allowed(client):
            try:
                found = future.result(_PATIENCE_SECONDS)
            except NotInTime:
                found = None
        else:
            found = objects.checked(client, location, is_early=False)
        is_hit = bool(found and found[1])
        self.cache.count(is_hit, not is_hit)
        if found:
            self._count_kept(client, location, found[0])
        return found[0] if found else None

    def keep(self, client: RemoteClient, location: str, reply: ServerReply) -> None:
        if why := self._objects.keep(client, location, reply):
            self.report(self.call_name, why)
        else:
            self._count_kept(client, location, reply)
            self._hold_room()

    def _count_kept(self, client: RemoteClient, location: str, reply: ServerReply) -> None:
        self.note(Location(client.name.hex(), location, len(reply.body)))
        self.report(self.call_name, None)


def _samples_of(task: Task) -> Iterable[tuple[Any, int]]:
    """Each index and its position. A batch that can be iterated only once is left alone."""
    indices = task.index_list()
    return zip(indices if isinstance(indices, Collection) else (), task.positions, strict=False)
