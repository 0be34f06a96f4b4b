"""All archives of one `Shards`: finds a sample's, and has the loader read later ones ahead."""

import hashlib
from bisect import bisect_right
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from stoker.cache.locations.ahead import EarlyReader
from stoker.cache.locations.mounts import MountPace
from stoker.cache.locations.reads import RemoteReads
from stoker.cache.locations.upcoming import Location
from stoker.cache.scope import scope_now
from stoker.compiler.steps import FROM_SHARD
from stoker.notices import warn
from stoker.ops import op
from stoker.ops.objects import objects
from stoker.ops.remote.client import RemoteClient
from stoker.sources.shards.archive import Archive
from stoker.sources.shards.files import (
    SCHEMES,
    Connections,
    LocalFile,
    RemoteFile,
    Version,
    attempts,
)
from stoker.sources.shards.index import ArchiveFile, Sample
from stoker.sources.shards.indexing import indexes_of
from stoker.sources.shards.paths import expanded

# Of the cache's room, how much the shards may take and still be downloaded in blocks.
_ROOM_SHARE = 0.8


class Fetched(NamedTuple):
    file: Any
    version: Version
    sample: Sample
    is_hit: bool | None  # None if it is not one for the cache


class Archives:
    def __init__(self, paths: Any) -> None:
        connections = Connections()
        names = expanded(paths, connections)
        files: list[ArchiveFile] = [
            RemoteFile(name, connections) if name.startswith(SCHEMES) else LocalFile(name)
            for name in names
        ]
        self._archives = list(map(Archive, files, indexes_of(files)))
        self._starts = [0, *accumulate(each.index.sample_count for each in self._archives)]
        self._remote_bytes = sum(
            e.index.size_of(range(e.index.sample_count)) for e in self._archives if e.is_cached
        )
        self._name = hashlib.sha256(ascii(names).encode()).hexdigest()[:32]
        self._pace = MountPace()
        if not len(self):
            others = " or the other shards" * (len(files) > 1)
            raise ValueError(
                f"There is no sample in {files[0].name!r}{others}. "
                'A member needs a name such as "key.suffix".'
            )
        if odd := [each for each in self._archives if each.index.remarks]:
            others = f" {len(odd) - 1:,} other shards are like it." * (len(odd) > 1)
            for remark in odd[0].index.remarks:
                warn(f"{odd[0].file.name!r} has {remark}.{others}")
        if whole := [each for each in self._archives if not each.index.version.has_ranges]:
            warn(
                f"The server ignores requests for ranges of {whole[0].file.name!r}, so each sample "
                "that is not in the cache downloads its whole shard. Give the loader a cache that "
                "holds them all, or use a server that has ranges."
            )

    def __len__(self) -> int:
        return self._starts[-1]

    def location(self, number: int) -> Location:
        archive, row = self._locate(number)
        _, whole, has_ranges, _ = archive.index.version
        size = archive.index.size_of(range(row, row + 1)) if has_ranges else whole
        return Location(self._name, number, size)

    def read(self, number: int) -> Sample:
        return self.read_all([number], {})[0]

    def read_all(self, numbers: list[int], found: dict[int, Fetched]) -> list[Sample]:
        """Those that have to wait do so together. `found` keeps them for a second writing."""
        reads = scope_now().reads
        self._forget_changed(found)
        missing = [number for number in dict.fromkeys(numbers) if number not in found]
        if reads is None:
            found.update((number, self._fetch(None, number)) for number in missing)
        elif waiting := [n for n in missing if not self._read_at_once(reads, n, found)]:
            self._wait_for(reads, waiting, found)
        return [found[number].sample for number in numbers]

    def _forget_changed(self, found: dict[int, Fetched]) -> None:
        """A change to a local file shows in the next batch, however early that was read."""
        files = {
            (each.file, each.version) for each in found.values() if type(each.file) is LocalFile
        }
        changed = [pair for pair in files if not pair[0].is_still(pair[1])]
        for number, each in list(found.items()) if changed else ():
            if (each.file, each.version) in changed:
                del found[number]

    def _read_at_once(self, reads: RemoteReads, number: int, found: dict[int, Fetched]) -> bool:
        archive, row = self._locate(number)
        if reads.is_early(self._name, number):
            return False
        if type(archive.file) is LocalFile and not self._pace.is_slow:
            with self._pace.timing(1):
                found[number] = self._fetch(None, number)
        elif reads.cache and archive.is_cached and (sample := archive.cached(reads, row)):
            found[number] = Fetched(archive.file, archive.index.version, sample, True)
            self._count(reads, found[number])
        return number in found

    def _wait_for(self, reads: RemoteReads, numbers: list[int], found: dict[int, Fetched]) -> None:
        reader = EarlyReader(partial(self._fetch_early, reads), RemoteClient.connections)
        locations = list(map(self.location, numbers))
        reads.read_now(reader, locations[1:])
        reads.read_ahead(self._name, reader)
        # For a Dataset of the user's that holds this one.
        reads.note(locations[0])
        early: dict[int, Fetched] = {}
        try:
            for number in numbers:
                future = reads.early(self._name, number)
                early[number] = (future and future.result()) or self._fetch(reads, number)
                self._count(reads, early[number])
        finally:
            reads.drop(self._name, numbers)
        self._forget_changed(early)
        found.update((n, early.get(n) or self._fetch(None, n)) for n in numbers)

    def _fetch_early(self, reads: RemoteReads, number: int) -> Fetched | None:
        """None if it fails. The server may have recovered by its sample's turn."""
        before = attempts.set(1)
        try:
            return self._fetch(reads, number)
        except Exception:
            return None
        finally:
            attempts.reset(before)

    def _fetch(self, reads: RemoteReads | None, number: int) -> Fetched:
        archive, row = self._locate(number)
        if reads and reads.cache and archive.is_cached:
            all_fits = self._remote_bytes < reads.room * _ROOM_SHARE
            if sample := archive.checked(reads, row):
                return Fetched(archive.file, archive.index.version, sample, is_hit=True)
            sample, added = archive.download(reads, row, all_fits)
            # A `Subset` reads only its share.
            share = min(reads.samples / len(self), 1) or 1
            reads.hold_room_for(self._name, int(self._remote_bytes * share), added)
            return Fetched(archive.file, archive.index.version, sample, is_hit=False)
        if reads:
            reads.waits += type(archive.file) is RemoteFile or self._pace.is_slow
        index, sample = archive.read(row)
        return Fetched(archive.file, index.version, sample, None)

    @staticmethod
    def _count(reads: RemoteReads, fetched: Fetched) -> None:
        if reads.cache and fetched.is_hit is not None:
            reads.cache.count(fetched.is_hit, not fetched.is_hit)
            reads.report(FROM_SHARD, None)

    def _locate(self, number: int) -> tuple[Archive, int]:
        shard = bisect_right(self._starts, number) - 1
        return self._archives[shard], number - self._starts[shard]


[READ] = op.method(objects(f"{__name__}.Archives"), "read", "archives, 0", effect=op.Effect.FETCH)
