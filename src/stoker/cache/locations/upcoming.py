"""What each sample is going to read, as far as that is known before it runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from stoker.cache.cache import CacheClient
from stoker.cache.codec import parse_once, to_json
from stoker.state.dataset import part_with

# A sample whose reads have been others than expected this often chooses them anew each time.
_MOST_SURPRISES = 3
_MOST_READS = 256


class Location(NamedTuple):
    reader: str  # the name of the client or the archives through which it is read
    place: str | int  # a URL, a bucket and key, or the number of a sample in archives
    size: int


class Upcoming:
    """Stoker's own Datasets say so. Of any other, a sample's earlier reads are remembered.

    They are kept in memory alone, as a URL may be signed. A wrong guess costs a request.
    """

    def __init__(
        self, dataset: Any, cache_client: CacheClient | None, name_of: Callable[[Any], Any]
    ) -> None:
        self._dataset, self._cache, self._name_of = dataset, cache_client, name_of
        self._names: dict[int, str] = {}

    def of(self, index: Any) -> list[Location]:
        part, inner = part_with(self._dataset, index)
        known = _told_by(part, inner)
        return self._remembered(self._digest(part, inner))[1] if known is None else known

    def remember(self, index: Any, reads: list[Location]) -> None:
        part, inner = part_with(self._dataset, index)
        if _told_by(part, inner) is not None or not (digest := self._digest(part, inner)):
            return
        surprises, known = self._remembered(digest)
        new = [each for each in dict.fromkeys(reads) if each not in known]
        if not (
            new and surprises < _MOST_SURPRISES and (store := self._cache and self._cache.store)
        ):
            return
        kept = [*known, *new][:_MOST_READS] if surprises + 1 < _MOST_SURPRISES else []
        if entry := store.reserve([(to_json([surprises + 1, kept]), 0)])[0]:
            store.publish([(digest, entry)])

    def _remembered(self, digest: bytes | None) -> tuple[int, list[Location]]:
        store = self._cache and self._cache.store
        if not (digest and store and (entry := store.find(digest, is_hit=False))):
            return 0, []
        surprises, reads = parse_once(entry.meta)
        return surprises, [Location(*each) for each in reads]

    def _digest(self, part: Any, index: Any) -> bytes | None:
        if id(part) not in self._names:
            self._names[id(part)] = ascii(self._name_of(part))
        if type(index) is not str and not hasattr(type(index), "__index__"):
            return None
        return xxh3_128_digest(f"reads {self._names[id(part)]} {index!a}".encode())


def _told_by(dataset: Any, index: Any) -> list[Location] | None:
    tells = getattr(type(dataset), "_stoker_locations", None)
    return tells and tells(dataset, index)
