"""Begins programs from image files: out of the cache, by the JPEG kernel, or by their reader."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from stoker.cache.cache import CacheClient
from stoker.cache.codec import build, pack, parse
from stoker.cache.keys import Computation, Key, stamps_of
from stoker.cache.released import IMAGE_META
from stoker.cache.store import Entry
from stoker.compiler.batch import jpeg
from stoker.errors import Unsupported
from stoker.kernels.gil import quick_switches
from stoker.kernels.libjpeg import decoder_calls
from stoker.kernels.native import address_of
from stoker.kernels.threads import KernelRunner
from stoker.kernels.wrappers import read_files
from stoker.ops.image.pipeline import Pipeline
from stoker.ops.image.program import MODES, ImageProgram, render
from stoker.ops.image.rules import name_of
from stoker.ops.libraries.torchvision import PIL_LOADER
from stoker.ops.table import library_state

# How much is read, and how much decoded, for one call of the kernels.
_READ_BYTES, _DECODED_BYTES = 16 << 20, 64 << 20

# Takes a sample's number, its program, and the number of steps that are in it; returns it complete.
Finish = Callable[[int, ImageProgram, int], ImageProgram]


class Reader(NamedTuple):
    """Opens a path with Pillow."""

    read: Callable[[Any], Any]
    channels: int
    converts: bool  # it converts to its mode; otherwise only files of that mode are compiled
    computation: Computation | None = None  # if it does more than to open and convert

    @property
    def is_native(self) -> bool:
        return self.channels == 3 and self.computation is None


class File(NamedTuple):
    number: int
    path: Any
    name: bytes
    size: int
    key: Key | None


class _Source(NamedTuple):
    file: File
    program: ImageProgram
    data: memoryview | None  # the bytes of a JPEG that is yet to be decoded


class ImageFiles:
    def __init__(self, reader: Reader, pipeline: Pipeline, with_info: bool) -> None:
        self._reader, self._pipeline, self._with_info = reader, pipeline, with_info
        mode = MODES[reader.channels]
        own = reader.computation
        names = [name_of(step.transform) for step in pipeline.steps[: pipeline.pure]]
        about = ", ".join([own.about if own else f"Pillow as {mode}", *names])
        # Entries on users' disks are found by these facts: see `cache/released.py`.
        facts = (library_state([PIL_LOADER]), mode, reader.converts, with_info)
        self.computation = Computation.of(about, *facts, pipeline.prefix, own)

    def look_at(self, paths: Sequence[Any]) -> list[File]:
        names, key = list(map(os.fsencode, paths)), self.computation.key
        return [
            File(number, paths[number], names[number], size, key(names[number], stamp))
            for number, (size, stamp) in enumerate(stamps_of(names))
        ]

    def render(
        self, files: Sequence[File], cache_client: CacheClient | None, finish: Finish, threads: int
    ) -> tuple[int, list[int]]:
        """Returns how many came from the cache, and the numbers of those that could not be done."""
        programs, missing = [], []
        for file in files:
            if entry := cache_client and cache_client.find(file.key):
                programs.append(finish(file.number, *self._from_entry(entry)))
            else:
                missing.append(file)
        if any(render(programs, runner_for(threads))):
            raise Unsupported("a kernel refused an image")
        failed: list[int] = []
        for natively in (True, False):
            sources, again = self._open(missing, natively, failed), []
            for some in _runs(sources, _decoded_bytes, _DECODED_BYTES, threads):
                again += self._decode(some, cache_client, finish, threads)
            missing = again
        return len(programs), failed + [file.number for file in missing]

    def _from_entry(self, entry: Entry) -> tuple[ImageProgram, int]:
        height, width, channels, planar, done = IMAGE_META.unpack_from(entry.meta)
        if (
            min(height, width) < 1
            or channels not in MODES
            or height * width * channels != entry.size
        ):
            raise Unsupported("a cache entry is not what it says")
        program = ImageProgram(height, width, channels, entry).read_dense(entry.address, planar)
        if self._with_info:
            program.info = build(parse(entry.meta[IMAGE_META.size :]), memoryview(b""))
        return program, done

    def _open(self, files: list[File], natively: bool, failed: list[int]) -> Iterator[_Source]:
        natively = bool(files and natively and self._reader.is_native and jpeg.decoder())
        for some in _runs(iter(files), lambda file: file.size, _READ_BYTES, 1):
            jpegs = [f for f in some if natively and f.size > 0 and is_jpeg_name(f.name)]
            contents = read_files([f.name for f in jpegs], [f.size for f in jpegs])
            found = dict(zip([file.number for file in jpegs], contents, strict=True))
            for file in some:
                source = self._open_jpeg(file, found.get(file.number)) or self._open_by_reader(file)
                if source:
                    yield source
                else:
                    failed.append(file.number)

    def _open_jpeg(self, file: File, data: memoryview | None) -> _Source | None:
        header = None if data is None else jpeg.header_of(data, self._with_info)
        if not header or (header.channels != 3 and (self._with_info or not self._reader.converts)):
            return None
        program = ImageProgram(header.height, header.width, 3, data)
        program.info = header.info
        return _Source(file, program, data)

    def _open_by_reader(self, file: File) -> _Source | None:
        try:
            with quick_switches:
                image = self._reader.read(file.path)
                if image.mode != MODES[self._reader.channels] or 0 in image.size:
                    return None
                program = program_of(image)
        except Exception:
            # The plain path raises it, in its turn and with its notes.
            return None
        program.info = image.info if self._with_info else None
        return _Source(file, program, None)

    def _decode(
        self, sources: list[_Source], cache_client: CacheClient | None, finish: Finish, threads: int
    ) -> list[File]:
        """Returns the files that a kernel refused."""
        wanted = {}
        undecodable = cache_client.undecodable if cache_client else set()
        for file, source, data in sources if cache_client else ():
            done, best = self._pipeline.smallest(source)
            with suppress(Unsupported):
                info = pack(best.info) if self._with_info else None
                meta = IMAGE_META.pack(best.height, best.width, best.channels, done > 0, done)
                if file.key and not (info and info.size) and not (data and file.key in undecodable):
                    size = best.height * best.width * best.channels
                    wanted[file.number] = (meta + (info.meta if info else b""), size)
        entries = dict(
            zip(
                wanted,
                cache_client.reserve([*wanted.values()]) if cache_client else (),
                strict=True,
            )
        )
        programs = [
            finish(source.file.number, *self._begin(source, entries.get(source.file.number)))
            for source in sources
        ]
        failures = render(programs, runner_for(threads))
        good = [source.file for source, bad in zip(sources, failures, strict=True) if not bad]
        if cache_client:
            cache_client.commit(
                [(f.key, e) for f in good if f.key and (e := entries.get(f.number))]
            )
        refused = [source.file for source, bad in zip(sources, failures, strict=True) if bad]
        undecodable.update(file.key for file in refused if file.key)
        return refused

    def _begin(self, source: _Source, entry: Entry | None) -> tuple[ImageProgram, int]:
        program, data = source.program, source.data
        done = IMAGE_META.unpack_from(entry.meta)[4] if entry else 0
        direct = entry.address if entry and data is not None and not done else 0
        if data is not None:
            where = (address_of(decoder_calls()), address_of(data), len(data))
            program.add("jpeg", *where, program.height, program.width, direct, window=True)
        if entry and not direct:
            self._pipeline.apply(program, 0, done).store(entry.address, planar=done > 0)
        return program, done


def program_of(image: Any) -> ImageProgram:
    pixels = image.tobytes()
    program = ImageProgram(image.height, image.width, len(image.mode), pixels)
    return program.read_dense(address_of(pixels), planar=False)


def runner_for(threads: int) -> KernelRunner | None:
    # Any image is worth a thread.
    return KernelRunner(1 << 20, threads) if threads > 1 else None


def is_jpeg_name(name: bytes) -> bool:
    return name.lower().endswith(jpeg.SUFFIXES)


def _decoded_bytes(source: _Source) -> int:
    return 3 * source.program.height * source.program.width


def _runs(items: Iterator[Any], size_of: Any, most: int, least: int) -> Iterator[list[Any]]:
    """Lists that end once they hold `most` bytes and `least` items."""
    run, total = [], 0
    for item in items:
        run.append(item)
        total += size_of(item)
        if total >= most and len(run) >= least:
            yield run
            run, total = [], 0
    if run:
        yield run
