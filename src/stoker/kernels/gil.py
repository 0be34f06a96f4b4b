"""Shortens Python's switch interval for a thread that releases the GIL often.

Pillow releases it about forty times for one PNG. While the training step runs Python, the thread
waits a whole switch interval each time, which is 5 ms by default.
"""

import os
import sys
import threading

_SHORT_SECONDS = 1e-4


class _QuickSwitches:
    """Shortens the interval while any thread is inside, and then puts the program's own back."""

    def __init__(self) -> None:
        self._lock, self._inside = threading.Lock(), 0
        self._usual = self._short = 0.0

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._usual = sys.getswitchinterval()
                _set_interval(min(self._usual, _SHORT_SECONDS))
                self._short = sys.getswitchinterval()
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside = max(self._inside - 1, 0)
            if not self._inside:
                self._put_back()

    def after_fork(self) -> None:
        if self._inside:
            self._put_back()
        self._lock, self._inside = threading.Lock(), 0

    def _put_back(self) -> None:
        # Unless the program has set another meanwhile.
        if sys.getswitchinterval() == self._short:
            _set_interval(self._usual)


def _set_interval(seconds: float) -> None:
    # Python rounds down to microseconds, which would lose one at each round trip.
    sys.setswitchinterval(seconds + 5e-7)


quick_switches = _QuickSwitches()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=quick_switches.after_fork)
