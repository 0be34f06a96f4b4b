"""One loader's remote reads in one process and epoch: out of the cache, checked, and ahead."""

from collections.abc import Callable, Collection, Hashable, Iterable
from concurrent.futures import Future
from functools import cached_property, partial
from threading import BoundedSemaphore, get_ident
from typing import Any

from stoker.cache.cache import CacheClient
from stoker.cache.locations.ahead import EarlyRead, EarlyReader, ReadAhead
from stoker.cache.locations.checks import Checks
from stoker.cache.locations.downloads import CachedDownloads
from stoker.cache.locations.upcoming import Location, Upcoming
from stoker.order.tasks import Task

# How far beyond its own batch the calling thread reads.
_SAMPLES_AHEAD = 256
_MOST_READERS = 64
# How many blocks of shards a process downloads at once.
_LARGE_DOWNLOADS = 4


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
            self.downloads = CachedDownloads(self, cache_client)
        # For a whole batch: whether it may make its own requests, and how many calls at once.
        self.may_download, self.calls_at_once = False, 1
        self.row = 0  # in a whole batch, that of the sample whose read is being waited for
        self.large_downloads = BoundedSemaphore(_LARGE_DOWNLOADS)
        self.waits = 0  # of Stoker's own Datasets
        self._readers: dict[str, EarlyReader] = {}
        self._task = Task([], range(0), 0)
        self._tasks_ahead: Callable[[int], list[Task]] | None = None
        self._position: Callable[[], int] = int
        self._planned_up_to, self._begun, self._waits_before = -1, 0, 0
        self._owed: dict[str, int] = {}  # bytes still to be downloaded, by client or archives
        self._asked: set[tuple[int, Hashable]] = set()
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
        self._thread, self._asked = get_ident(), set()
        if not self._readers:
            return
        self._ahead.keep_between(positions.start, self._planned_up_to)
        # Once all is cached and checked, handing reads to other threads would only cost time.
        if self._all_waits() > self._waits_before:
            self._plan(positions.start)
        self._waits_before = self._all_waits()

    def end_batch(self) -> None:
        made, self._made, self._thread = self._made, {}, None
        self._begun, self._ahead.is_held = self._begun + len(self._task.positions), False
        for index, position in _samples_of(self._task) if made else ():
            if position in made:
                self._upcoming.remember(index, made[position])

    @property
    def runs_samples(self) -> bool:
        """Whether this is the thread that the user's code runs on."""
        return get_ident() == self._thread

    def move_to(self, row: int) -> None:
        if self.runs_samples:
            self.row = row

    def count_drafted(self, samples: int) -> None:
        self._begun += samples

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
        return self.waits + (self.downloads.objects.requests if self.cache else 0)

    # Reading ahead

    def read_ahead(self, name: str, reader: EarlyReader) -> None:
        """The running sample has to wait for this reader, so the later ones would too."""
        if not self.runs_samples or self._ahead.is_held:
            return
        if name not in self._readers:
            if len(self._readers) >= _MOST_READERS:
                self._readers.clear()
            self._planned_up_to = -1
        self._readers[name] = reader
        self._plan(self._position() + 1)

    def early(self, name: str, place: str | int) -> "Future[Any] | None":
        return self._ahead.take((name, place))

    def drop(self, name: str, places: Iterable[str | int]) -> None:
        for place in places:
            self._ahead.take((name, place))

    def pause(self, name: str, seconds: float) -> None:
        """Read ahead no more for this batch, and wait for what is in flight."""
        self._readers.pop(name, None)
        self._ahead.is_held |= self.runs_samples
        self._ahead.pause(seconds)

    def is_repeated(self, read: Hashable) -> bool:
        """Whether the running sample has asked for this before."""
        if not self.runs_samples or (position := self._position()) < 0:
            return False
        is_known = (position, read) in self._asked
        self._asked.add((position, read))
        return is_known

    def is_early(self, name: str, place: str | int) -> bool:
        return self._ahead.has((name, place))

    def note(self, location: Location) -> None:
        """The running sample has read it, and so is likely to in the next epoch."""
        if self.runs_samples:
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

    @property
    def samples_begun(self) -> int:
        """By this process, in this epoch."""
        positions, position = self._task.positions, self._position()
        is_running = self.runs_samples and position in positions
        return self._begun + (positions.index(position) + 1 if is_running else 0)

    def hold_room_for(self, name: str, total: int, added: int) -> None:
        """Downloads come first in the cache, as they save far more for each byte than pixels do.

        Those of this client or these archives take `total` bytes, and `added` more have been kept.
        """
        if self.cache and (kept := self.checks.tally(name.encode())):
            kept.count += added
            self._owed[name] = max(total - kept.count, 0)
            self.cache.hold_room(sum(list(self._owed.values())), self.samples)


def _samples_of(task: Task) -> Iterable[tuple[Any, int]]:
    """Each index and its position. A batch that can be iterated only once is left alone."""
    indices = task.index_list()
    return zip(indices if isinstance(indices, Collection) else (), task.positions, strict=False)
