"""Keeps a cache's directory within its size. All processes that use the directory share the count.

Entries are not replaced as others come: in a shuffled epoch, that would drop each before its use.
"""

import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

# The bytes in use, and whether an entry has been refused since they were counted.
_LEDGER = struct.Struct("<q?")
_BLOCK = 4096
# A run that finds the directory nearly full drops what no run has used for this long.
_NEARLY_FULL, _UNUSED_SECONDS = 0.9, 7 * 24 * 3600


def in_blocks(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


class DiskLimit:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self.limit, self._ledger = folder, limit, folder / "size"
        self._opened_at: float | None = None  # by the file system's clock
        self._has_made_room = False

    def begin_epoch(self) -> None:
        """After an epoch that found it full, what this run has not used gives way, once."""
        with suppress(OSError), self._locked():
            if self._opened_at is None:
                self._count(time.time() - _UNUSED_SECONDS, crowded_at=self.limit * _NEARLY_FULL)
                self._opened_at = self._ledger.stat().st_mtime
            elif self._read()[1] and not self._has_made_room:
                self._has_made_room = True
                self._count(self._opened_at, crowded_at=0)

    def take(self, size: int, spare: int) -> bool:
        """Count `size` more bytes, if they and `spare` fit. A negative size gives them back."""
        with self._locked():
            used, is_full = self._read()
            fits = size <= 0 or used + size + spare <= self.limit
            if fits or not is_full:
                self._write(used + size * fits, is_full or not fits)
        return fits

    def is_full(self) -> bool:
        with suppress(OSError):
            return self._read()[1]
        return False

    def room(self) -> int:
        with suppress(OSError), self._locked():
            return self.limit - self._read()[0]
        return 0

    def _count(self, unused_since: float, crowded_at: float) -> None:
        """Count anew, as a run without a limit does not. The longest unused entries go first."""
        entries = []
        for path in self._folder.glob("*/??/*"):
            with suppress(OSError):
                found = path.stat()
                entries.append((found.st_mtime, in_blocks(found.st_size), str(path)))
        used = sum(size for _, size, _ in entries)
        is_crowded = used > crowded_at
        for last_used, size, name in sorted(entries):
            if used <= self.limit and not (is_crowded and last_used < unused_since):
                break
            with suppress(OSError):
                os.unlink(name)
                used -= size
        self._write(used, False)

    def _read(self) -> tuple[int, bool]:
        try:
            return _LEDGER.unpack(self._ledger.read_bytes())
        except (FileNotFoundError, struct.error):
            return 0, False

    def _write(self, used: int, is_full: bool) -> None:
        # In place, so that a kill cannot leave it empty.
        with open(os.open(self._ledger, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(_LEDGER.pack(used, is_full))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with FileLock(self._folder / "size.lock").acquire(poll_interval=1e-3):
            yield
