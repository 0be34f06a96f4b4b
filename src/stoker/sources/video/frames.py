"""Gets frames from the cache, and decodes the missing ones a group at a time.

A group (of pictures) is a keyframe and the frames that follow it, up to the next keyframe.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

from stoker.cache.cache import CacheClient
from stoker.cache.keys import Computation, Key
from stoker.cache.released import pack_planes, planes_computation
from stoker.cache.store import Entry
from stoker.sources.arguments import Size
from stoker.sources.video.decoders import WrongFrame, frames_near
from stoker.sources.video.index import Video, current
from stoker.sources.video.streams import pyav, unreadable

T = TypeVar("T")

_MAX_THREADS = 16


@dataclass(frozen=True)
class ClipLayout:
    """Which frames of a video make each sample, and the size that they are scaled to."""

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
class FrameRequest:
    """Some frames of one video."""

    original: Video
    layout: ClipLayout
    keys: dict[int, Key | None] = field(default_factory=dict)
    found: dict[int, Entry] = field(default_factory=dict)
    decoded: set[int] = field(default_factory=set)  # those that were not in the cache
    error: Exception | None = None

    def __post_init__(self) -> None:
        self.video = current(self.original)
        self._computation = frame_computation(self.layout.size)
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


def fetch(
    requests: Iterable[FrameRequest], cache_client: CacheClient | None, threads: int = 1
) -> None:
    """Fill in each request's `found`, and its `error` if a frame is left out."""
    jobs = []
    for request in requests:
        groups = _by_group(request.video, _not_cached(request, request.keys, cache_client))
        jobs += [partial(_fetch_group, request, *each, cache_client) for each in groups.items()]
    # Two batches may miss the same groups. Each skips those that the other is decoding at first.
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
    request: FrameRequest, numbers: Iterable[int], cache_client: CacheClient | None
) -> list[int]:
    missing = []
    for number in numbers:
        if entry := cache_client and cache_client.find(request.keys[number]):
            request.found[number] = entry
        else:
            missing.append(number)
    return missing


def _by_group(video: Video, numbers: list[int]) -> dict[int, list[int]]:
    groups: dict[int, list[int]] = {}
    for number in sorted(numbers):
        groups.setdefault(video.group_of(number), []).append(number)
    return groups


def _fetch_group(
    request: FrameRequest,
    group: int,
    numbers: list[int],
    cache_client: CacheClient | None,
    wait: bool,
) -> bool:
    lock = _lock_for(request.video.path, group) if cache_client else threading.Lock()
    if not lock.acquire(wait):
        return False
    try:
        # Grouped anew, as the video may have been indexed again meanwhile.
        for some in _by_group(request.video, _not_cached(request, numbers, cache_client)).values():
            _decode(request, some, cache_client)
    except (ValueError, OSError) as error:
        # Damage after the last frame that is wanted is not an error for this request.
        if not request.found.keys() >= set(numbers):
            request.error = request.error or error
    finally:
        lock.release()
    return True


def _decode(request: FrameRequest, numbers: list[int], cache_client: CacheClient | None) -> None:
    try:
        _decode_group(request, numbers, cache_client)
    except WrongFrame:
        if not (numbers := [number for number in numbers if number not in request.found]):
            return
        if request.video.by_pixels:
            raise unreadable(request.video.path, "it does not decode the same way twice") from None
        # The index that was made from packets is wrong, so one is made by decoding every frame.
        request.video = current(request.original, by_pixels=True)
        for some in _by_group(request.video, numbers).values():
            _decode(request, some, cache_client)


def _decode_group(
    request: FrameRequest, numbers: list[int], cache_client: CacheClient | None
) -> None:
    """Decode up to the last of `numbers`, and on to the group's end while the cache has room."""
    video, layout, wanted = request.video, request.layout, set(numbers)
    room = cache_client is not None and video.stamp is not None
    with closing(frames_near(video, numbers[0])) as frames:
        for number, frame, decoder in frames:
            key, entry = request.key(number), None
            keeps = room and layout.uses(number, len(video))
            if keeps and cache_client:
                entry = cache_client.find(key)
            if entry is None and (keeps or number in wanted):
                entry = pack_planes(decoder.planes(frame, layout.size))
                kept = cache_client.keep(key, entry) if keeps and cache_client else None
                entry, room = kept or entry, kept is not None
            if entry and number in wanted:
                request.found[number] = entry
                request.decoded.add(number)
            if number >= numbers[-1] and not room:
                return


def _lock_for(path: str, group: int) -> threading.Lock:
    """It lasts while a thread holds it. A forked child makes its own."""
    guard, locks = _locks_of(os.getpid())
    with guard:
        return locks.setdefault((path, group), threading.Lock())


@cache
def _locks_of(process: int) -> tuple[threading.Lock, MutableMapping[object, threading.Lock]]:
    return threading.Lock(), weakref.WeakValueDictionary()
