"""Applies torchvision's transforms to a handle or an image: cached, fused, or by the library."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from stoker.cache.codec import build, parse
from stoker.cache.content import Content
from stoker.cache.keys import PATHS
from stoker.compiler.batch.image_files import Reader, program_of, sizes_of
from stoker.compiler.batch.images import kind_of
from stoker.compiler.recorded.lazy.graph import AS_IT_IS, Callee, KeyedGraph
from stoker.compiler.recorded.lazy.nodes import Handle
from stoker.compiler.recorded.lazy.opened import OpenedImage
from stoker.compiler.recorded.lazy.segments import ImageSource, Segment
from stoker.compiler.spot_check import SpotCheck
from stoker.compiler.steps import AS_IS, CACHED, FUSED, Step
from stoker.errors import Unsupported
from stoker.kernels.native import all_ready
from stoker.memory.pages import bytes_at
from stoker.ops.image.pipeline import Pipeline
from stoker.ops.image.program import CHANNELS, ImageProgram
from stoker.ops.image.rules import RuleKind, is_known, name_of, transform_record, why_unknown
from stoker.ops.op import Effect
from stoker.state.kinds import ABSENT, is_image
from stoker.state.snapshot import Snapshot, same_objects
from stoker.state.walk import walk_data

# Past this size Pillow's own crop and flip beat copying the image out and back in.
_MAX_PIL_BYTES = 16 * 1024
_KEPT = 256


class _Chain:
    """Transforms in a row, with each run of known ones as a segment."""

    def __init__(self, transforms: list[Any], parts: list[Any]) -> None:
        self.transforms, self.parts = transforms, parts
        # Made when the chain is seen again, as some Datasets make new transforms for each sample.
        self.parameters: Snapshot | None = None


class Fusion:
    def __init__(self, graph: KeyedGraph, runtime: Any, spot_check: SpotCheck) -> None:
        self._graph, self._runtime = graph, runtime
        self._spot_check, self._report = spot_check, spot_check.recording
        self._reported: set[Any] = set()
        self._segments: dict[str, Segment] = {}
        self.forget()

    def forget(self) -> None:
        """A library may have been patched."""
        self._chains: dict[int, _Chain] = {}

    def apply(self, transforms: list[Any], value: Any, reader: Reader | None = None) -> Any:
        """With a `reader`, the value is a path for it to read first."""
        done = 0
        while True:
            parts = self._parts_of(transforms[done:])
            first = parts[0] if parts and type(parts[0]) is Segment else None
            if reader:
                value, reader = self._read(first, reader, value), None
            elif first:
                value = self._segment(first, value)
            done += len(first.transforms) if first else 0
            # An unknown step may change the transforms that come after it.
            for part in parts[bool(first) :]:
                if type(part) is Segment:
                    break
                value, done = self._runtime.bind_step(part, value)(), done + 1
            else:
                return value

    def _parts_of(self, transforms: list[Any]) -> list[Any]:
        if not transforms:
            return []
        chain = self._chains.get(id(transforms[0]))
        is_seen = chain is not None and same_objects(chain.transforms, transforms)
        if chain and is_seen and chain.parameters and not chain.parameters.change():
            return chain.parts
        parts: list[Any] = []
        known: list[Any] = []
        for is_run, group in groupby(transforms, is_known):
            run = list(group)
            segment = is_run and self._segment_for(run)
            parts += [segment] if segment else run
            known += run * is_run
        if len(self._chains) >= _KEPT:
            self._chains.clear()
        chain = self._chains[id(transforms[0])] = _Chain(transforms, parts)
        if is_seen:
            chain.parameters = Snapshot(walk_data(known))
        for each in parts if len(self._reported) < _KEPT else ():
            if type(each) is not Segment:
                self._report.add(Step(name_of(each), "opaque", AS_IS, why_unknown(each)))
        return parts

    def _segment_for(self, transforms: list[Any]) -> Segment | None:
        try:
            digest = Content({}).of(transforms).hex()
        except Unsupported:
            return None
        if digest not in self._segments:
            if len(self._segments) >= _KEPT:
                self._segments.clear()
            self._segments[digest] = Segment(transforms, digest, self._spot_check)
        return self._segments[digest]

    def _can_fuse(self) -> bool:
        return not self._spot_check.failure and all_ready()

    def _read(self, segment: Segment | None, reader: Reader, path: Any) -> Any:
        segment, client = segment or self._segment_for([]), self._graph.client
        assert segment
        pipeline, result = segment.pipeline(reader.channels), None
        if type(path) in PATHS and (client or pipeline.count) and self._can_fuse():
            read = partial(Segment.read, reader=reader, path=path, client=client)
            result = segment.run(pipeline, 0, ImageSource(read, partial(reader.read, path)))
        if result is None:
            return self._segment(segment, self._runtime.bind(reader.read, path)())
        if pipeline not in self._reported:
            self._report.add(Step("decode", "pure", CACHED))
            self._note(segment, pipeline, 0, pipeline.cached_count(sizes_of([path], reader)))
        self._gain()
        return self._by_library(segment, pipeline.count, None, result)

    def _segment(self, segment: Segment, value: Any) -> Any:
        start, attribute = 0, self._runtime.attribute
        if _is_lazy_image(value) and (channels := CHANNELS.get(attribute(value, "mode"))):
            start = segment.cached_count(channels, *attribute(value, "size"))
            value = self._by_library(segment, 0, start, value)
        if start < len(segment.transforms) and self._can_fuse():
            result, count = self._fused(segment, start, value)
            if result is not None:
                self._gain()
                value, start = result, start + count
        return self._by_library(segment, start, None, value)

    def _fused(self, segment: Segment, start: int, value: Any) -> tuple[Any, int]:
        graph = self._graph
        if type(value) is OpenedImage and (found := self._from_opened(segment, start, value)):
            return found
        if type(value) is OpenedImage or not _is_lazy_image(value):
            is_opened = type(value) is OpenedImage
            value = graph.force(value) if is_opened or _is_forced(value) else value
            if not (is_image(value) and type(value).__module__.startswith("PIL.")):
                return None, 0
        mode, size = (self._runtime.attribute(value, name) for name in ("mode", "size"))
        if mode not in CHANNELS or 0 in size:
            return None, 0
        pipeline, node = segment.pipeline(CHANNELS[mode], start), getattr(value, "node", None)
        if not (pipeline.converts or pipeline.steps):
            return None, 0
        if node:
            graph.settle(node)
        in_cache = node is not None and node.has_entry
        is_small = CHANNELS[mode] * size[0] * size[1] <= _MAX_PIL_BYTES
        is_worth = in_cache or is_small or any(RuleKind.PILLOW in s.stages for s in pipeline.steps)
        if not (pipeline.converts or is_worth):
            return None, 0
        real: Callable[[], Any] = node.get if node else lambda: value

        def fused(segment: Segment, pipeline: Pipeline, _: object) -> Any:
            if node and in_cache and (entry := node.entry):
                program = _program_in(entry, parse(entry.meta), not pipeline.converts)
            else:
                program = program_of(image := real())
                program.info = image.info
            program.info = None if pipeline.converts else program.info
            return segment.render(pipeline, program)

        result = segment.run(pipeline, start, ImageSource(fused, real))
        if result is not None and pipeline not in self._reported:
            self._note(segment, pipeline, start, 0)
        return result, pipeline.count

    def _from_opened(
        self, segment: Segment, start: int, image: OpenedImage
    ) -> tuple[Any, int] | None:
        """If its pixels are in the cache, and become a tensor, the file is not even opened."""
        graph = self._graph
        entry = graph.client and image.is_usable and graph.client.find(image.node.cache_key)
        if not entry:
            return None
        _, pixels, _, position = parse(entry.meta)
        pipeline = pixels[1] in CHANNELS and segment.pipeline(CHANNELS[pixels[1]], start)
        if not (pipeline and pipeline.converts):
            return None

        def fused(segment: Segment, pipeline: Pipeline, _: object) -> Any:
            return segment.render(pipeline, _program_in(entry, pixels, with_info=False))

        result = segment.run(pipeline, start, ImageSource(fused, partial(graph.force, image)))
        if result is None:
            return None
        if image.file and not (image.is_loaded or image.file.closed):
            image.file.seek(position)
        image.is_loaded = True
        graph.count_pixels(image.node, 0, 0.0)
        if pipeline not in self._reported:
            self._note(segment, pipeline, start, 0)
        return result, pipeline.count

    def _by_library(self, segment: Segment, start: int, stop: int | None, value: Any) -> Any:
        for number, transform in list(enumerate(segment.transforms))[start:stop]:
            op, result = transform_record(transform), AS_IT_IS
            is_pure = op and op.effect is Effect.PURE and not vars(transform).get("inplace")
            if is_pure and isinstance(value, Handle):
                name = f"{name_of(transform)} {segment.digest} {number}"
                callee = Callee(name, transform, partial(_constant, op))
                result = self._graph.apply(callee, (value,), {})
            value = transform(self._runtime.real(value)) if result is AS_IT_IS else result
        return value

    def _gain(self) -> None:
        self._graph.gains += 1
        self._graph.fusions += 1
        self._graph.on_gain()

    def _note(self, segment: Segment, pipeline: Pipeline, start: int, cached: int) -> None:
        if len(self._reported) < _KEPT:
            self._reported.add(pipeline)
        for number, each in enumerate(segment.transforms[start:]):
            how, why = (CACHED if number < cached else FUSED), ""
            if number >= pipeline.count:
                is_next = number == pipeline.count
                how, why = (
                    AS_IS,
                    pipeline.why.partition(": ")[2] if is_next else "it is given a tensor",
                )
            self._report.add(Step(name_of(each), kind_of(each), how, why))


def _constant(value: Any, *_: object) -> Any:
    return value


def _is_forced(value: Any) -> bool:
    return isinstance(value, Handle) and value.value is not ABSENT


def _is_lazy_image(value: Any) -> bool:
    is_lazy = isinstance(value, Handle) and value.value is ABSENT
    return is_lazy and (type(value) is OpenedImage or value.node.note.cls == "PIL.Image:Image")


def _program_in(entry: Any, node: Any, with_info: bool) -> ImageProgram:
    """It reads the image where it lies in the cache."""
    _, mode, offset, _, size, info, _ = node
    width, height = build(size)
    program = ImageProgram(height, width, CHANNELS[mode], entry)
    program.info = build(info, bytes_at(entry.address, entry.size)) if with_info else None
    return program.read(entry.address + offset, program.dense_strides(planar=False))
