"""Keeps what recording costs within the contract: never much slower than the plain path."""

import weakref
from math import log, sqrt
from typing import Any

import numpy as np

from stoker.cache.cache import CacheClient
from stoker.cache.keys import Computation
from stoker.memory.pages import bytes_at

# Each class of Dataset may cost this much at once, and then this share of its samples' time.
_SECONDS, _SHARE = 0.25, 0.07
_by_class: "weakref.WeakKeyDictionary[type, Allowance]" = weakref.WeakKeyDictionary()
_MARKS = Computation.of("which samples have been seen", "marks 1")
_MOST_MARKS = 1 << 27
# A fast path is timed against the plain path once it has run for this long.
_RACE_AFTER = 0.3
# Its rounds end early if the plain samples have taken this long.
_FEWEST_ROUNDS, _MOST_ROUNDS, _RACE_SECONDS = 6, 256, 1.0

# There is no race if the work that is left out took this many times as long as all the rest.
_CLEARLY = 1.5

# A runtime that gave up is tried again once this many times the time that it wasted has passed.
BACK_OFF = 100

SEEN, NOT_WHOLE, DEFERRED, GAINED = 1, 2, 4, 8
_WITHOUT_MARKS = SEEN | GAINED


class Allowance:
    """A token bucket for samples that are seen for the first time, as many runs have one epoch."""

    def __init__(self) -> None:
        self.seconds = _SECONDS

    @staticmethod
    def of(cls: type) -> "Allowance":
        return _by_class.get(cls) or _by_class.setdefault(cls, Allowance())

    def account(self, useful: float, overhead: float = 0.0) -> None:
        self.seconds = min(self.seconds + useful * _SHARE - overhead, _SECONDS)


class Marks:
    """A byte for each index, in the cache, so that all workers and epochs share it."""

    def __init__(self, client: CacheClient, name: Any, length: int) -> None:
        key = _MARKS.key(b"", b"marks", ascii((name, length)).encode())
        assert key
        self._client, self._key, self._length = client, key._replace(durable=False), length
        self.look_again()

    def look_again(self) -> None:
        """Two workers may each have made one, and the store may have been replaced."""
        self._entry: Any = None
        self._bytes: Any = None

    def swap(self, index: Any, mark: int) -> int:
        """Add a mark, and return the earlier ones. Some samples cannot have any."""
        if self._bytes is None:
            self._bytes = self._open()
        try:
            before = self._bytes[index]
            self._bytes[index] = before | mark
        except (TypeError, IndexError, NotImplementedError):
            return _WITHOUT_MARKS
        return before if type(before) is int else _WITHOUT_MARKS

    def _open(self) -> Any:
        store = self._client.store
        if not store or self._length > _MOST_MARKS:
            return ()
        entry = store.find(self._key.digest, is_hit=False)
        if entry is None and (entry := store.reserve([(b"", self._length)])[0]):
            store.publish([(self._key.digest, entry)])
        self._entry = entry
        return bytes_at(entry.address, entry.size) if entry else ()


class SampleRace:
    """Times warm samples against plain ones in turn, until it is clear which are faster."""

    def __init__(self) -> None:
        self.is_over = self.is_lost = False
        self._total = self._saved = self._plain_total = 0.0
        # Logarithms of a sample's time, on which a stall of the host has little effect.
        self._fast: list[float] = []
        self._plain: list[float] = []

    @property
    def wants_plain(self) -> bool:
        return len(self._plain) < len(self._fast) and not self.is_over

    def saw_fast(self, seconds: float, saved: float, samples: int = 1) -> None:
        """`saved` is what the work that they left out took when it was first done."""
        self._total += seconds
        self._saved += saved
        if self._total > _RACE_AFTER and not self.is_over:
            self._fast.append(log(max(seconds / samples, 1e-9)))
            self.is_over = self._saved > _CLEARLY * self._total

    def saw_plain(self, seconds: float, samples: int = 1) -> None:
        self._plain.append(log(max(seconds / samples, 1e-9)))
        self._plain_total += seconds
        if (count := len(self._plain)) < _FEWEST_ROUNDS:
            return
        lead = np.mean(self._plain) - np.mean(self._fast)
        error = sqrt((np.var(self._plain) + np.var(self._fast)) / (count - 1))
        if abs(lead) > 3 * error or count >= _MOST_ROUNDS or self._plain_total > _RACE_SECONDS:
            # If it is too close to tell, the fast path stays.
            self.is_over, self.is_lost = True, bool(lead < -error)
