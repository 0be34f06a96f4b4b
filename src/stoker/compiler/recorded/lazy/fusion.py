"""Applies torchvision's transforms to a handle or an image: cached, fused, or by the library."""

from functools import partial
from itertools import takewhile
from typing import Any

from stoker.adapters.pillow import compute
from stoker.cache.content import Content
from stoker.cache.keys import PATHS
from stoker.compiler.batch.image_files import Reader, sizes_of
from stoker.compiler.batch.images import kind_of
from stoker.compiler.recorded.fused.arrays import LazyArray
from stoker.compiler.recorded.fused.images import LEAST_PIXELS
from stoker.compiler.recorded.fused.segments import Segment
from stoker.compiler.recorded.keyed.graph import AS_IT_IS, Callee
from stoker.compiler.recorded.keyed.nodes import Handle
from stoker.compiler.recorded.keyed.opened import OpenedImage
from stoker.compiler.recorded.keyed.results import IMAGE_NAME
from stoker.compiler.recorded.report import Recording
from stoker.compiler.steps import AS_IS, CACHED, FUSED, Step
from stoker.errors import Unsupported
from stoker.ops.image.lazy import is_pending
from stoker.ops.image.pipeline import Pipeline
from stoker.ops.image.program import CHANNELS
from stoker.ops.image.rules import RuleKind, is_known, name_of, why_unknown
from stoker.ops.op import Effect
from stoker.ops.values import Family, family_of
from stoker.state.kinds import ABSENT
from stoker.state.snapshot import Snapshot, same_objects
from stoker.state.walk import walk_data

# Past this size Pillow's own crop and flip beat copying the image out and back in.
_MAX_PIL_BYTES = 16 * 1024
_KEPT = 256


class _Run:
    """Known transforms in a row, and their segment. One that is unknown has a run of none."""

    def __init__(self, first: Any, transforms: list[Any], segment: Segment | None) -> None:
        self.first, self.transforms, self.segment = first, transforms, segment
        # Made when the run is seen again, as some Datasets make new transforms for each sample.
        self.parameters: Snapshot | None = None

    @property
    def is_current(self) -> bool:
        """Whether its segment, if it has one, is known to have the transforms' parameters."""
        return not self.segment or bool(self.parameters and not self.parameters.change())


class Fusion:
    def __init__(self, runtime: Any, report: Recording) -> None:
        self._runtime, self._graph, self._gains = runtime, runtime.graph, runtime.gains
        self._report = report
        self._reported: set[Any] = set()
        self._segments: dict[str, Segment] = {}
        self.forget()

    def forget(self) -> None:
        """A library may have been patched."""
        self._runs: dict[int, _Run] = {}  # by the id of the first transform

    def apply(self, transforms: list[Any], value: Any, reader: Reader | None = None) -> Any:
        """With a `reader`, the value is a path for it to read first."""
        done = 0
        if reader:
            segment = self._segment_at(transforms, 0) if transforms else None
            value, done = self._read(segment, reader, value), segment.length if segment else 0
        # Each is looked at in its turn, as an unknown step may change those that come after it.
        while done < len(transforms):
            if segment := self._segment_at(transforms, done):
                value, done = self._segment(segment, value), done + segment.length
            else:
                value, done = self._runtime.bind_step(transforms[done], value)(), done + 1
        return value

    def _segment_at(self, transforms: list[Any], start: int) -> Segment | None:
        first = transforms[start]
        run = self._runs.get(id(first))
        is_seen = run and same_objects(run.transforms, transforms[start:][: len(run.transforms)])
        if run and is_seen and run.is_current:
            return run.segment
        known = list(takewhile(is_known, transforms[start:]))
        if len(self._runs) >= _KEPT:
            self._runs.clear()
        segment = self._segment_for(known) if known else None
        run = self._runs[id(first)] = _Run(first, known, segment)
        if is_seen:
            run.parameters = Snapshot(walk_data(known))
        if not run.segment and len(self._reported) < _KEPT:
            self._report.add(Step(name_of(first), "opaque", AS_IS, why_unknown(first)))
        return run.segment

    def _segment_for(self, transforms: list[Any]) -> Segment | None:
        try:
            digest = Content({}).of(transforms).hex()
        except Unsupported:
            return None
        if digest not in self._segments:
            if len(self._segments) >= _KEPT:
                self._segments.clear()
            self._segments[digest] = Segment(transforms, digest, self._gains)
        return self._segments[digest]

    def _read(self, segment: Segment | None, reader: Reader, path: Any) -> Any:
        segment, client = segment or self._segment_for([]), self._graph.client
        assert segment
        pipeline, image = segment.pipeline(reader.channels), None
        if type(path) in PATHS and (client or pipeline.count) and self._gains.may_fuse_images:
            image = segment.read(pipeline, reader, path, client)
        if image is None:
            return self._segment(segment, self._runtime.bind(reader.read, path)())
        if pipeline not in self._reported:
            self._report.add(Step("decode", "pure", CACHED))
            self._note(segment, pipeline, 0, pipeline.cached_count(sizes_of([path], reader)))
        return self._after_image_steps(segment, pipeline, 0, image)

    def _segment(self, segment: Segment, value: Any) -> Any:
        start, attribute = 0, self._runtime.attribute
        if _is_keyed_image(value) and (channels := CHANNELS.get(attribute(value, "mode"))):
            start = segment.cached_count(channels, *attribute(value, "size"))
            value = self._one_by_one(segment, 0, start, value)
        return self._from(segment, start, value)

    def _from(self, segment: Segment, start: int, value: Any) -> Any:
        if start < segment.length and (pipeline := self._pipeline(segment, start, value)):
            if type(value) is OpenedImage and pipeline.converts and _is_keyed_image(value):
                # The library would load it. A copy comes from the cache without parsing the file.
                value = self._runtime.bind(self._runtime.method(value, "copy"))()
                return self._from(segment, start, value)
            given = self._image_in(value)
            image = segment.apply(pipeline, start, given) if pipeline.on_images else given
            if image is not None:
                if pipeline not in self._reported:
                    self._note(segment, pipeline, start, 0)
                if image is given and not pipeline.converts:
                    return self._one_by_one(segment, start + pipeline.on_images, None, value)
                return self._after_image_steps(segment, pipeline, start, image)
        return self._one_by_one(segment, start, None, value)

    def _pipeline(self, segment: Segment, start: int, value: Any) -> Pipeline | None:
        """None unless the value is an image, and kernels would be quicker than Pillow."""
        is_keyed = _is_keyed_image(value)
        value = value.value if isinstance(value, Handle) and not is_keyed else value
        if not ((is_keyed or family_of(value) is Family.IMAGE) and self._gains.may_fuse_images):
            return None
        mode, size = self._runtime.attribute(value, "mode"), self._runtime.attribute(value, "size")
        if mode not in CHANNELS or 0 in size:
            return None
        pipeline = segment.pipeline(CHANNELS[mode], start)
        is_free = is_keyed or is_pending(value)
        is_small = CHANNELS[mode] * size[0] * size[1] <= _MAX_PIL_BYTES
        is_worth = is_free or is_small or any(RuleKind.PILLOW in s.stages for s in pipeline.steps)
        return pipeline if pipeline.converts or (pipeline.steps and is_worth) else None

    def _image_in(self, value: Any) -> Any:
        """It is only read, so a handle's own value will do."""
        if type(value) is Handle and _is_keyed_image(value):
            self._graph.settle(value.node)
            return value.node.get()
        return self._runtime.real(value)

    def _after_image_steps(
        self, segment: Segment, pipeline: Pipeline, start: int, image: Any
    ) -> Any:
        self._graph.on_gain()
        start += pipeline.on_images
        if pipeline.converts:
            function, names = segment.conversions(start)
            op, arrays = segment.records[start], self._runtime.arrays
            tail = function and arrays.apply(
                op, function, (image,), {}, names, pipeline.values.table_key
            )
            if tail is not None:
                return tail
        elif image.width * image.height < LEAST_PIXELS:
            compute(image)
        else:
            self._runtime.images.adopt(image)
        return self._one_by_one(segment, start, None, image)

    def _one_by_one(self, segment: Segment, start: int, stop: int | None, value: Any) -> Any:
        for number in range(segment.length)[start:stop]:
            transform, op = segment.transforms[number], segment.records[number]
            if isinstance(value, (Handle, LazyArray)) and value.value is not ABSENT:
                value = value.value
            result, is_pure = None, op.effect is Effect.PURE and not vars(transform).get("inplace")
            if is_pure and isinstance(value, Handle):
                name = f"{name_of(transform)} {segment.digest} {number}"
                callee = Callee(name, transform, partial(_constant, op))
                result = self._graph.apply(callee, (value,), {})
            elif op.is_per_value and not isinstance(value, Handle):
                result = self._runtime.arrays.apply(op, transform, (value,), {}, name_of(transform))
                if result is not None:
                    self._graph.on_gain()
            is_done = result is not None and result is not AS_IT_IS
            value = result if is_done else transform(self._runtime.real(value))
        return value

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


def _is_keyed_image(value: Any) -> bool:
    is_lazy = isinstance(value, Handle) and value.value is ABSENT
    return is_lazy and (type(value) is OpenedImage or value.node.note.cls == IMAGE_NAME)
