"""Gets frames from the cache, and decodes each group that is missing once."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeVar

from stoker.cache.cache import CacheClient
from stoker.cache.keys import Computation, Key
from stoker.cache.released import pack_planes, planes_computation
from stoker.cache.store import Entry
from stoker.sources.arguments import Size
from stoker.sources.video.decoders import Lost, frames_near
from stoker.sources.video.index import Video, current
from stoker.sources.video.streams import pyav, unreadable

T = TypeVar("T")

_MAX_THREADS = 16


@dataclass(frozen=True)
class Cut:
    """How a video is cut into samples."""

    size: Size | None
    length: int
    stride: int

    def samples_in(self, frames: int) -> int:
        return max((frames - self.length) // self.stride + 1, 0)

    def frames_of(self, sample: int) -> range:
        return range(sample * self.stride, sample * self.stride + self.length)

    def uses(self, number: int, frames: int) -> bool:
        return number in self.frames_of(min(number // self.stride, self.samples_in(frames) - 1))


@dataclass(eq=False)
class Request:
    """Some frames of one video."""

    original: Video
    cut: Cut
    keys: dict[int, Key | None] = field(default_factory=dict)
    found: dict[int, Entry] = field(default_factory=dict)
    decoded: set[int] = field(default_factory=set)  # those that were not in the cache
    error: Exception | None = None

    def __post_init__(self) -> None:
        self.video = current(self.original)
        self._computation = frame_computation(self.cut.size)
        self._path = os.fsencode(self.video.path)

    def want(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.keys[number] = self.key(number)

    def key(self, number: int) -> Key | None:
        return self._computation.key(self._path, self.video.stamp, part=b"\0%d" % number)


@lru_cache(maxsize=64)
def frame_computation(size: Size | None) -> Computation:
    av = pyav()
    resized = f", resized to {size[0]}x{size[1]}" if size else ""
    return planes_computation(f"PyAV {av.__version__} frames{resized}", av.library_versions)


def fetch(requests: Iterable[Request], cache_client: CacheClient | None, threads: int = 1) -> None:
    """Fill in each request's `found`, and its `error` if a frame is left out."""
    jobs = [
        partial(_fetch_group, request, group, numbers, cache_client)
        for request in requests
        for group, numbers in _by_group(
            request.video, _not_cached(request, request.keys, cache_client)
        )
    ]
    # Batches that miss the same groups share them out: one that is taken is left until last.
    done = in_parallel(lambda job: job(wait=False), jobs, threads)
    for job, is_done in zip(jobs, done, strict=True):
        if not is_done:
            job(wait=True)


def in_parallel(function: Callable[[Any], T], items: list[Any], threads: int) -> list[T]:
    if min(threads, len(items)) < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(min(threads, _MAX_THREADS), "stoker-video")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _not_cached(
    request: Request, numbers: Iterable[int], cache_client: CacheClient | None
) -> list[int]:
    missing = []
    for number in numbers:
        if entry := cache_client and cache_client.find(request.keys[number]):
            request.found[number] = entry
        else:
            missing.append(number)
    return missing


def _by_group(video: Video, numbers: list[int]) -> Iterator[tuple[int, list[int]]]:
    groups: dict[int, list[int]] = {}
    for number in sorted(numbers):
        groups.setdefault(video.group_of(number), []).append(number)
    return iter(groups.items())


def _fetch_group(
    request: Request, group: int, numbers: list[int], cache_client: CacheClient | None, wait: bool
) -> bool:
    turn = _turns.of((request.video.path, group)) if cache_client else threading.Lock()
    if not turn.acquire(wait):
        return False
    try:
        # Grouped anew, as the video may have been indexed again meanwhile.
        for _, some in _by_group(request.video, _not_cached(request, numbers, cache_client)):
            _decode(request, some, cache_client)
    except (ValueError, OSError) as error:
        # Damage after the last frame that is wanted is no concern of this request.
        if not request.found.keys() >= set(numbers):
            request.error = request.error or error
    finally:
        turn.release()
    return True


def _decode(request: Request, numbers: list[int], cache_client: CacheClient | None) -> None:
    try:
        _run_through(request, numbers, cache_client)
    except Lost:
        if not (numbers := [number for number in numbers if number not in request.found]):
            return
        if request.video.by_pixels:
            raise unreadable(request.video.path, "it does not decode the same way twice") from None
        # The packets have misled, so the frames themselves are indexed.
        request.video = current(request.original, by_pixels=True)
        for _, some in _by_group(request.video, numbers):
            _decode(request, some, cache_client)


def _run_through(request: Request, numbers: list[int], cache_client: CacheClient | None) -> None:
    """Decode up to the last of `numbers`, and on to the group's end while the cache has room."""
    video, cut, wanted = request.video, request.cut, set(numbers)
    room = cache_client is not None and video.stamp is not None
    with closing(frames_near(video, numbers[0])) as frames:
        for number, frame, decoder in frames:
            key, entry = request.key(number), None
            keeps = room and cut.uses(number, len(video))
            if keeps and cache_client:
                entry = cache_client.find(key)
            if entry is None and (keeps or number in wanted):
                entry = pack_planes(decoder.planes(frame, cut.size))
                kept = cache_client.keep(key, entry) if keeps and cache_client else None
                entry, room = kept or entry, kept is not None
            if entry and number in wanted:
                request.found[number] = entry
                request.decoded.add(number)
            if number >= numbers[-1] and not room:
                return


class _Turns:
    """A lock for each group that is being decoded."""

    def __init__(self) -> None:
        self._locks: weakref.WeakValueDictionary[Any, threading.Lock]
        self._locks = weakref.WeakValueDictionary()
        self._making = threading.Lock()

    def of(self, group: Any) -> threading.Lock:
        with self._making:
            return self._locks.setdefault(group, threading.Lock())


_turns = _Turns()


def _after_fork() -> None:
    global _turns
    _turns = _Turns()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
