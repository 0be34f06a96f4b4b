"""Keeps the time spent on planning within a small share of the run."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

# Each class of Dataset may take this long at once, and then this share of the time that passes.
_SECONDS, _SHARE = 0.15, 0.03
_by_class: "weakref.WeakKeyDictionary[type, Budget]" = weakref.WeakKeyDictionary()


class Budget:
    """A token bucket. While it is empty the plain path serves, which gives the same batches."""

    def __init__(self) -> None:
        self._seconds, self._since = _SECONDS, perf_counter()

    @staticmethod
    def of(cls: type) -> "Budget":
        return _by_class.get(cls) or _by_class.setdefault(cls, Budget())

    def allows(self) -> bool:
        now = perf_counter()
        self._seconds = min(self._seconds + (now - self._since) * _SHARE, _SECONDS)
        self._since = now
        return self._seconds > 0

    @contextmanager
    def spending(self) -> Iterator[None]:
        self.allows()
        began = perf_counter()
        yield
        # Capped, as the first plan in a process also pays for imports and calibration.
        self._seconds -= min(perf_counter() - began, _SECONDS / 2)
