"""Cached entries in a directory, one file each, so that a later run starts warm.

    DIRECTORY/stoker-samples-1/size                      the bytes in use, if there is a limit
    DIRECTORY/stoker-samples-1/COMPUTATION/about.txt     what made the entries, for `stoker cache`
    DIRECTORY/stoker-samples-1/COMPUTATION/ab/cdef...    header, data, meta

A file is written under another name and then renamed, and carries a checksum. So a kill, a full
disk or a second run can leave an entry missing, but never wrong. Nothing is unpickled.
"""

import errno
import os
import re
import shutil
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64

from stoker.cache.disk_limit import DiskLimit, in_blocks
from stoker.cache.keys import Computation
from stoker.cache.store import Entry
from stoker.memory.pages import bytes_at
from stoker.notices import warn

FORMAT_VERSION = 1
_FOLDER = f"stoker-samples-{FORMAT_VERSION}"
_MAGIC = b"stoker sample %d\n" % FORMAT_VERSION
# The magic, the entry's key (which covers its files' stamps), the two lengths, and a checksum.
_HEADER = struct.Struct("<16s16sqqQ8x")
# Left free for checkpoints and logs: this much, or a twentieth of a smaller disk.
_SPARE_BYTES = 2 << 30
_HEX = re.compile(r"[0-9a-f]{32}")


def limit_of(directory: Path, size: int) -> DiskLimit:
    return DiskLimit(directory / _FOLDER, size)


class Disk:
    def __init__(self, directory: Path, limit: DiskLimit | None = None) -> None:
        self.directory, self.limit = directory, limit
        self.failure: str | None = None
        self.is_full = False  # the limit has refused an entry that nothing had to leave room for

    def room(self) -> int:
        """About how many more bytes it may take."""
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            free = 0 if self.failure else _free_bytes(self.directory)
        except OSError:
            return 0
        return min(free, self.limit.room()) if self.limit else free

    def has(self, computation: Computation, name: bytes, key: bytes) -> bool:
        try:
            with open(self._path(computation, name), "rb", buffering=0) as file:
                return file.read(len(_MAGIC + key)) == _MAGIC + key
        except OSError:
            return False

    def read(self, computation: Computation, name: bytes, key: bytes) -> Entry | None:
        try:
            with open(self._path(computation, name), "rb", buffering=0) as file:
                magic, found, size, meta_size, checksum = _HEADER.unpack(file.read(_HEADER.size))
                length = os.fstat(file.fileno()).st_size - _HEADER.size
                if (magic, found, size + meta_size) != (_MAGIC, key, length):
                    return None
                content = np.fromfile(file, np.uint8, length)
            if self.limit:
                # Its time of change is that of its latest use.
                with suppress(OSError):
                    os.utime(file.name)
        except (OSError, struct.error):
            return None
        if xxh3_64(content.data, seed=size % (1 << 64)).intdigest() != checksum:
            return None
        return Entry(content[size:].tobytes(), content.ctypes.data, size, content)

    def write(
        self, computation: Computation, name: bytes, key: bytes, entry: Entry, spare: int = 0
    ) -> bool:
        """Whether it was written. It is not if fewer than `spare` bytes would be left."""
        path, data = self._path(computation, name), bytes_at(entry.address, entry.size)
        if self.failure or (self.is_full and not path.exists()):
            return False
        unfinished = Path(f"{path}.{os.getpid()}-{threading.get_ident()}.part")
        checksum = xxh3_64(data, seed=entry.size)
        checksum.update(entry.meta)
        header = _HEADER.pack(_MAGIC, key, entry.size, len(entry.meta), checksum.intdigest())
        try:
            if not path.parent.is_dir():
                path.parent.mkdir(parents=True, exist_ok=True)
                (path.parents[1] / "about.txt").write_bytes(
                    computation.about.encode(errors="replace")
                )
            if (free := _free_bytes(path.parent) - entry.size) < 0:
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            size = len(header) + entry.size + len(entry.meta)
            if free < spare or not self._take(path, size, spare):
                return False
            with open(unfinished, "wb") as file:
                file.writelines((header, data, entry.meta))
            return _put_in_place(unfinished, path)
        except FileNotFoundError:
            pass  # `stoker cache --clear` has just removed the folder
        except OSError as error:
            self.failure = error.strerror or str(error)
            warn(
                f"Stoker has stopped adding to the cache in {str(self.directory)!r}: "
                f"{self.failure}. Batches are not affected. Free some space or choose another "
                "directory; `stoker cache` shows what it holds."
            )
        finally:
            with suppress(OSError):
                unfinished.unlink()
        return False

    def _take(self, path: Path, size: int, spare: int) -> bool:
        if self.limit is None:
            return True
        size = in_blocks(size)
        with suppress(FileNotFoundError):
            size -= in_blocks(path.stat().st_size)
        fits = self.limit.take(size, spare)
        self.is_full = not (fits or spare) and size < self.limit.limit // 100
        return fits

    def _path(self, computation: Computation, name: bytes) -> Path:
        text = name.hex()
        return self.directory.joinpath(_FOLDER, computation.digest.hex(), text[:2], text[2:])


def _put_in_place(unfinished: Path, path: Path) -> bool:
    try:
        unfinished.replace(path)
    except PermissionError:
        # Windows refuses while another thread or process is reading the entry that is there.
        if sys.platform == "win32":
            return False
        raise
    return True


def _free_bytes(folder: Path) -> int:
    usage = shutil.disk_usage(folder)
    return usage.free - min(_SPARE_BYTES, usage.total // 20)


class DiskUsage(NamedTuple):
    """The entries that one computation has in a directory."""

    folder: Path
    about: str
    entries: int
    size: int


def usage_in(directory: Path) -> Iterator[DiskUsage]:
    """It covers every format version, and nothing that Stoker did not write."""
    for folder in sorted(directory.glob("stoker-samples-[0-9]*/*")):
        if _HEX.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            files: list[tuple[str, int]] = []
            about = "an unknown computation"
            with suppress(OSError):
                about = (folder / "about.txt").read_text("utf-8", errors="replace")
            for path in folder.glob("??/*"):
                with suppress(OSError):
                    files.append((path.suffix, path.stat().st_size))
            entries = sum(not suffix for suffix, _ in files)
            yield DiskUsage(folder, about, entries, sum(size for _, size in files))


def remove(usage: DiskUsage) -> None:
    shutil.rmtree(usage.folder, ignore_errors=True)
    for name in ("size", "size.lock"):
        with suppress(OSError):
            (usage.folder.parent / name).unlink()
    with suppress(OSError):
        usage.folder.parent.rmdir()
