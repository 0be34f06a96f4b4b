"""All archives of one `Shards`: finds a sample's, and has the loader read later ones ahead."""

import hashlib
import warnings
from bisect import bisect_right
from functools import partial
from itertools import accumulate
from typing import Any

from stoker.cache.locations.mounts import MountPace
from stoker.cache.locations.reads import EarlyReader, RemoteReads
from stoker.cache.locations.upcoming import Location
from stoker.cache.scope import scope_now
from stoker.ops import op
from stoker.ops.objects import objects
from stoker.ops.remote.client import RemoteClient
from stoker.sources.shards.archive import Archive
from stoker.sources.shards.files import SCHEMES, Connections, LocalFile, RemoteFile
from stoker.sources.shards.index import ArchiveFile, Sample, ShardIndex
from stoker.sources.shards.indexing import indexes_of
from stoker.sources.shards.paths import expanded

_STEP = "read from the shard"
# Of the cache's room, how much the shards may take and still be downloaded in blocks.
_ROOM_SHARE = 0.8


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
        self._remote_bytes = sum(e.index.version.size for e in self._archives if e.is_cached)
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
                warnings.warn(
                    f"{odd[0].file.name!r} has {remark}.{others}", RuntimeWarning, stacklevel=3
                )

    def __len__(self) -> int:
        return self._starts[-1]

    def location(self, number: int) -> Location:
        archive, row = self._locate(number)
        return Location(self._name, number, archive.index.size_of(range(row, row + 1)))

    def read(self, number: int) -> Sample:
        (archive, row), reads = self._locate(number), scope_now().reads
        if reads is None:
            return archive.read(row)[1]
        future = reads.early(self._name, number)
        if isinstance(archive.file, LocalFile):
            return self._read_local(reads, number, archive.file, future)
        cache = reads.cache if archive.is_cached else None
        if cache:
            reads.report(_STEP, None)
            if not future and (sample := archive.cached(reads, row)):
                cache.count(1, 0)
                return sample
        self._read_ahead(reads, number)
        _, sample, is_hit = future.result() if future else self._fetch(reads, number)
        if cache:
            cache.count(is_hit, not is_hit)
        return sample

    def _read_local(self, reads: RemoteReads, number: int, file: LocalFile, future: Any) -> Sample:
        if self._pace.is_slow:
            self._read_ahead(reads, number)
        # A change to a local file shows at once, as it would without reading ahead.
        if future and not future.exception() and file.is_still(future.result()[0].version):
            return future.result()[1]  # type: ignore[no-any-return]
        archive, row = self._locate(number)
        return self._pace.timed(partial(archive.read, row), 1)[1]

    def _read_ahead(self, reads: RemoteReads, number: int) -> None:
        reader = EarlyReader(partial(self._fetch, reads), RemoteClient.connections)
        reads.read_ahead(self._name, reader)
        # For a Dataset of the user's that holds this one.
        reads.note(self.location(number))

    def _fetch(self, reads: RemoteReads, number: int) -> tuple[ShardIndex, Sample, bool]:
        archive, row = self._locate(number)
        if reads.cache and archive.is_cached:
            all_fits = self._remote_bytes < reads.room * _ROOM_SHARE
            return archive.index, *archive.fetch(reads, row, all_fits)
        reads.waits += isinstance(archive.file, RemoteFile)
        return *archive.read(row), False

    def _locate(self, number: int) -> tuple[Archive, int]:
        shard = bisect_right(self._starts, number) - 1
        return self._archives[shard], number - self._starts[shard]


op.method(objects(f"{__name__}.Archives"), "read", "archives, 0", effect=op.Effect.FETCH)
