"""Reads that are begun before their samples need them, in order, bounded in number and bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.cache.locations.threads import readers

# In one process: of the reads in flight, and of those whose samples are still to come.
MOST_BYTES_AHEAD = 128 << 20


class EarlyReader(NamedTuple):
    read: Callable[[Any], Any]  # it is given a location's place, on another thread
    connections: int


@dataclass(slots=True)
class EarlyRead:
    work: Callable[[], Any]
    size: int
    connections: int  # it starts once fewer than this many reads are in flight
    position: int  # of its sample


class ReadAhead:
    def __init__(self) -> None:
        # Re-entrant, as a read that is over at once starts the next from within `_start`.
        self._lock = threading.RLock()
        self._waiting: OrderedDict[Hashable, EarlyRead] = OrderedDict()
        self._begun: dict[Hashable, tuple[EarlyRead, Future[Any]]] = {}
        self._running = self._bytes = 0
        self.is_held = False  # no read begins meanwhile

    def add(self, reads: list[tuple[Hashable, EarlyRead]]) -> None:
        with self._lock:
            for name, read in reads:
                if name not in self._begun:
                    self._waiting.setdefault(name, read)
            self._start()

    def has(self, name: Hashable) -> bool:
        return name in self._begun

    def take(self, name: Hashable) -> "Future[Any] | None":
        """None if it has not begun. It will not, as the caller is about to read it."""
        if not (self._waiting or self._begun):
            return None
        with self._lock:
            self._waiting.pop(name, None)
            if (found := self._begun.pop(name, None)) is None:
                return None
            self._bytes -= found[0].size
            self._start()
        return found[1]

    def keep_between(self, first: int, last: int) -> None:
        """Drop the reads of all samples at other positions."""
        with self._lock:
            for name in [n for n, e in self._waiting.items() if not first <= e.position <= last]:
                del self._waiting[name]
            for name, (read, _) in list(self._begun.items()):
                if not first <= read.position <= last:
                    self.take(name)

    def pause(self, seconds: float) -> None:
        """Drop the reads that have not begun, and wait for the others."""
        with self._lock:
            self._waiting.clear()
            begun = [future for _, future in self._begun.values()]
        wait(begun, seconds)

    def _start(self) -> None:
        while self._waiting and not self.is_held:
            name, read = next(iter(self._waiting.items()))
            is_too_much = self._bytes and self._bytes + read.size > MOST_BYTES_AHEAD
            if is_too_much or self._running >= read.connections:
                return
            del self._waiting[name]
            try:
                future = readers.start(read.work)
            except RuntimeError:
                # No more threads may start, so its sample reads it.
                return
            self._begun[name] = (read, future)
            self._running, self._bytes = self._running + 1, self._bytes + read.size
            future.add_done_callback(self._end)

    def _end(self, _: object) -> None:
        with self._lock:
            self._running -= 1
            self._start()
