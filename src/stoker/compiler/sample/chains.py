"""Fuses the known transforms on either side of an unknown one, a sample at a time."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from time import perf_counter
from typing import Any

import numpy as np
import torch

from stoker.adapters.torch import SUBMODULES
from stoker.cache.keys import PATHS
from stoker.compiler.batch.image_files import FileStages, Reader, program_of
from stoker.compiler.batch.images import kind_of
from stoker.compiler.dataset_plan import Runtime
from stoker.compiler.primitives import apply_in_turn
from stoker.compiler.spot_check import SpotCheck
from stoker.compiler.steps import AS_IS, CACHED, FUSED, Step
from stoker.errors import Unsupported
from stoker.kernels.native import all_ready
from stoker.kernels.wrappers import address_of
from stoker.ops.image.pipeline import Pipeline
from stoker.ops.image.program import CHANNELS, MODES, ImageProgram, render
from stoker.ops.image.rules import RuleKind, flatten, is_known, name_of, rule_for
from stoker.order.generators import save
from stoker.state.compare import difference
from stoker.state.snapshot import Snapshot
from stoker.state.walk import walk_data

# Past this size Pillow's own crop and flip beat copying the image out and back in.
_MAX_PIL_BYTES = 16 * 1024
_KEPT_FORMS = 256
_ONLY_IF = "fused only if the step before gives a PIL image"


class Chain:
    """Stands in for a Dataset's `transform`."""

    def __init__(self, transforms: Sequence[Any], spot_check: SpotCheck) -> None:
        self._parts: list[Callable[[Any], Any]] = []
        for known, group in groupby(transforms, is_known):
            run = list(group)
            self._parts += [_ImageSegment(run, spot_check)] if known else run

    def __call__(self, value: Any) -> Any:
        return apply_in_turn(self._parts, value)


class ReadingChain(Chain):
    """Stands in for a reader and the transforms after it, and so takes a path."""

    def __init__(self, reader: Reader, transforms: Sequence[Any], runtime: Runtime) -> None:
        known = next(
            (n for n, each in enumerate(transforms) if not is_known(each)), len(transforms)
        )
        super().__init__(transforms[known:], runtime.spot_check)
        self._parts.insert(0, _FileSegment(reader, list(transforms[:known]), runtime))


class _Segment:
    """Known transforms in a row. What it does not recognise at run time goes to the library."""

    def __init__(self, transforms: list[Any], spot_check: SpotCheck) -> None:
        self._transforms, self._spot_check = transforms, spot_check
        # An unknown step may set their parameters, by assignment or in place.
        self._parameters = Snapshot(walk_data(transforms))
        self._pipelines: dict[int, Pipeline] = {}
        self._forms: dict[Any, Any] = {}
        self._seconds = 0.0

    def __call__(self, value: Any) -> Any:
        spot_check = self._spot_check
        ready = not spot_check.failure and all_ready()
        same = ready and not self._parameters.change()
        pipeline = self._pipeline_for(value) if same else None
        if pipeline is None:
            return self._by_library(value, len(self._transforms))
        rewind, began = save(torch.default_generator), perf_counter()
        try:
            if spot_check.is_new(pipeline.signature) or spot_check.is_due(self._seconds):
                result = self._checked(pipeline, value, rewind)
            else:
                result = self._fused(pipeline, value, rewind)
                self._seconds = perf_counter() - began
        except Unsupported:
            result = None
        if result is None:
            rewind()
            return self._by_library(value, len(self._transforms))
        return apply_in_turn(self._transforms[pipeline.count :], result)

    def _pipeline_for(self, value: Any) -> Pipeline | None:
        """None if the library is to transform this value."""
        raise NotImplementedError

    def _fused(self, pipeline: Pipeline, value: Any, rewind: Callable[[], object]) -> Any:
        raise NotImplementedError

    def _by_library(self, value: Any, count: int) -> Any:
        return apply_in_turn(self._transforms[:count], value)

    def _pipeline(self, channels: int) -> Pipeline:
        if channels not in self._pipelines:
            self._pipelines[channels] = Pipeline(self._transforms, channels, whole=False)
        return self._pipelines[channels]

    def _finish(self, pipeline: Pipeline, program: ImageProgram) -> Callable[[], Any]:
        """Complete the program. The function gives its result, once it has been rendered."""
        from PIL import Image

        pipeline.apply(program)
        mode, size = MODES[program.channels], (program.width, program.height)
        if not pipeline.converts:
            pixels = np.empty(program.nbytes, np.uint8)
            program.store(address_of(pixels), planar=False)

            def image() -> Any:
                result = Image.frombytes(mode, size, pixels)  # type: ignore[arg-type]
                result.info = dict(program.info or {})
                return result

            return image
        if (mode, size) not in self._forms:
            if len(self._forms) >= _KEPT_FORMS:
                self._forms.clear()
            like = apply_in_turn(pipeline.on_tensors, Image.new(mode, size))
            self._forms[mode, size] = (type(like), like.shape, like.stride(), like.dtype)
        cls, shape, strides, dtype = self._forms[mode, size]
        out = torch.empty_strided(shape, strides, dtype=dtype)
        pipeline.write(program, out.data_ptr(), strides)
        return lambda: out if cls is torch.Tensor else out.as_subclass(cls)

    def _checked(self, pipeline: Pipeline, value: Any, rewind: Callable[[], object]) -> Any:
        got = (self._fused(pipeline, value, rewind), torch.get_rng_state())
        want = [got]

        def compare() -> str | None:
            rewind()
            want[0] = (self._by_library(value, pipeline.count), torch.get_rng_state())
            return difference(got, want[0], "(image, generator)")

        if found := self._spot_check.check(pipeline.signature, compare):
            # The user may have changed a parameter or the file since.
            self._pipelines.clear()
            self._forms.clear()
            fresh = self._pipeline_for(value)
            if fresh is not None and fresh.signature == pipeline.signature:
                rewind()
                got = (self._fused(fresh, value, rewind), torch.get_rng_state())
                if compare():
                    self._spot_check.fail(found)
        return want[0][0]


class _ImageSegment(_Segment):
    """It is given a PIL image."""

    def _pipeline_for(self, value: Any) -> Pipeline | None:
        from PIL import Image

        is_stock = isinstance(value, Image.Image) and type(value).__module__.startswith("PIL.")
        if not is_stock or value.mode not in CHANNELS or 0 in value.size:
            return None
        pipeline = self._pipeline(CHANNELS[value.mode])
        small = CHANNELS[value.mode] * value.height * value.width <= _MAX_PIL_BYTES
        worth_it = small or any(RuleKind.PILLOW in step.stages for step in pipeline.steps)
        # After a step that changes nothing, the library's result keeps the image's subclass.
        worth_it &= type(value) is Image.Image
        return pipeline if pipeline.converts or (pipeline.steps and worth_it) else None

    def _fused(self, pipeline: Pipeline, value: Any, rewind: Callable[[], object]) -> Any:
        program = program_of(value)
        program.info = None if pipeline.converts else value.info
        result = self._finish(pipeline, program)
        if any(render([program])):
            raise Unsupported("a kernel refused the image")
        return result()


class _FileSegment(_Segment):
    """It is given a path."""

    def __init__(self, reader: Reader, transforms: list[Any], runtime: Runtime) -> None:
        super().__init__(transforms, runtime.spot_check)
        self._reader, self._cache_client = reader, runtime.cache_client
        self._stages: tuple[Pipeline, FileStages] | None = None

    def _pipeline_for(self, value: Any) -> Pipeline | None:
        pipeline = self._pipeline(self._reader.channels)
        # With no step, the user's code would see that this is not the file's own class of image.
        usable = type(value) in PATHS and (self._reader.converts or pipeline.converts)
        gains = self._cache_client is not None or pipeline.count > 0
        return pipeline if usable and gains else None

    def _by_library(self, path: Any, count: int) -> Any:
        return super()._by_library(self._reader.read(path), count)

    def _fused(self, pipeline: Pipeline, value: Any, rewind: Callable[[], object]) -> Any:
        if self._stages is None or self._stages[0] is not pipeline:
            self._stages = (pipeline, FileStages(self._reader, pipeline, not pipeline.converts))
        stages, cache_client = self._stages[1], self._cache_client
        cached, missing = stages.look_up(stages.stamp([value], [0]), cache_client)
        for images in [cached] if cached else stages.open(missing, cache_client, threads=1):
            result = self._finish(pipeline, images[0].program)
            failed = render([images[0].program])
            missing += stages.commit(images, failed, cache_client)
            if not any(failed):
                if cache_client:
                    cache_client.count(len(cached), 1 - len(cached))
                return result()
            rewind()
        raise Unsupported("the file could not be read")


def transform_steps(
    transforms: Sequence[Any],
    channels: int,
    file_sizes: Iterable[tuple[int, int]],
    of_image: bool = True,
) -> list[Step]:
    """What a `Chain` does with these transforms, for `explain()`.

    `file_sizes` are the heights and widths of some of the images, if they come from files.
    """
    steps: list[Step] = []
    only_if, is_tensor = "" if of_image else _ONLY_IF, False
    for known, group in groupby(transforms, is_known):
        run = list(group)
        if not known:
            steps += [Step(name_of(each), "opaque", AS_IS, why_unknown(each)) for each in run]
            only_if = _ONLY_IF
            continue
        pipeline = Pipeline(run, channels, whole=False)
        count = 0 if is_tensor else pipeline.count
        cached = 0 if steps else pipeline.cached_count(file_sizes)
        for number, each in enumerate(run):
            how, why = FUSED, only_if
            if number >= count:
                how, why = AS_IS, "it is given a tensor"
                if number == count and not is_tensor:
                    why = pipeline.why.partition(": ")[2]
            steps.append(
                Step(name_of(each), kind_of(each), CACHED if number < cached else how, why)
            )
        channels, is_tensor = pipeline.values.channels, is_tensor or pipeline.converts
    return steps


def why_unknown(transform: Any) -> str:
    try:
        rule_for(transform)
    except Unsupported as reason:
        return str(reason)
    return ""


def chains_in(transform: Any) -> list[Any]:
    """Every `Compose` and `Sequential` that `flatten` opens, and their lists of steps."""
    if transform is None or any(leaf is transform for leaf in flatten(transform)):
        return []
    own = vars(transform)
    parts = own["transforms"] if "transforms" in own else own[SUBMODULES]
    inner = parts.values() if isinstance(parts, dict) else parts
    return [transform, parts, *(each for part in inner for each in chains_in(part))]
