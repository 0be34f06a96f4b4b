"""Runs known transforms in a row as one kernel program, for one image."""

import copy
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.cache.cache import CacheClient
from stoker.compiler.batch.image_files import FileStages, Reader
from stoker.compiler.primitives import apply_in_turn
from stoker.compiler.spot_check import SpotCheck
from stoker.errors import Unsupported
from stoker.kernels.wrappers import address_of
from stoker.ops.image.pipeline import Pipeline
from stoker.ops.image.program import MODES, ImageProgram, render
from stoker.order.generators import save
from stoker.state.compare import difference

_KEPT_FORMS = 256
Rewind = Callable[[], object]


class ImageSource(NamedTuple):
    """Where a segment's image comes from."""

    fused: Callable[["Segment", Pipeline, Rewind], Any]  # it may raise `Unsupported`
    real: Callable[[], Any]  # the PIL image, for the library's own code


class Segment:
    """It has its own copies of the transforms, so that they never change."""

    def __init__(self, transforms: list[Any], digest: str, spot_check: SpotCheck) -> None:
        self.transforms, self.digest = copy.deepcopy(transforms), digest
        self._spot_check = spot_check
        self._pipelines: dict[tuple[int, int], Pipeline] = {}
        self._forms: dict[Any, Any] = {}
        self._cached_counts: dict[Any, int] = {}
        self._stages: FileStages | None = None
        self._seconds = 0.0

    def pipeline(self, channels: int, start: int = 0) -> Pipeline:
        if (channels, start) not in self._pipelines:
            rest = self.transforms[start:]
            self._pipelines[channels, start] = Pipeline(rest, channels, whole=False)
        return self._pipelines[channels, start]

    def cached_count(self, channels: int, width: int, height: int) -> int:
        """How many of the first transforms are deterministic, and leave the image no larger."""
        if (form := (channels, height, width)) not in self._cached_counts:
            if len(self._cached_counts) >= _KEPT_FORMS:
                self._cached_counts.clear()
            self._cached_counts[form] = self.pipeline(channels).cached_count([form[1:]])
        return self._cached_counts[form]

    def run(self, pipeline: Pipeline, start: int, pixels: ImageSource) -> Any:
        """The result of the transforms that the pipeline covers; None if the library must run."""
        rewind, began, spot_check = save(torch.default_generator), perf_counter(), self._spot_check
        try:
            result = pixels.fused(self, pipeline, rewind)
        except Unsupported:
            rewind()
            return None
        if not (spot_check.is_new(pipeline.signature) or spot_check.is_due(perf_counter() - began)):
            return result
        outcomes = [(result, torch.get_rng_state())]

        def compare() -> str | None:
            rewind()
            own = apply_in_turn(self.transforms[start:][: pipeline.count], pixels.real())
            outcomes.append((own, torch.get_rng_state()))
            return difference(outcomes[0], outcomes[1], "(image, generator)")

        if found := spot_check.check(pipeline.signature, compare):
            spot_check.fail(found)
        return outcomes[-1][0]

    def render(self, pipeline: Pipeline, program: ImageProgram) -> Any:
        result = self._finish(pipeline, program, may_do_nothing=False)
        if any(render([program])):
            raise Unsupported("a kernel refused the image")
        return result()

    def read(
        self,
        pipeline: Pipeline,
        rewind: Rewind,
        reader: Reader,
        path: Any,
        client: CacheClient | None,
    ) -> Any:
        """The same from a file, through the entries that whole batches of such files use."""
        self._stages = stages = self._stages or FileStages(reader, pipeline, not pipeline.converts)
        cached, missing = stages.look_up(stages.stamp([path], [0]), client)
        for images in [cached] if cached else stages.open(missing, client, threads=1):
            result = self._finish(pipeline, images[0].program, may_do_nothing=True)
            failed = render([images[0].program])
            missing += stages.commit(images, failed, client)
            if not any(failed):
                if client:
                    client.count(len(cached), 1 - len(cached))
                return result()
            rewind()
        raise Unsupported("the file could not be read")

    def _finish(
        self, pipeline: Pipeline, program: ImageProgram, may_do_nothing: bool
    ) -> Callable[[], Any]:
        """Complete the program. The function gives its result, once it has been rendered."""
        from PIL import Image

        steps = len(program.fields)
        pipeline.apply(program)
        mode, size = MODES[program.channels], (program.width, program.height)
        if not pipeline.converts:
            if len(program.fields) == steps and not may_do_nothing:
                raise Unsupported("the library gives back the very image that it was given")
            pixels = np.empty(program.nbytes, np.uint8)
            program.store(address_of(pixels), planar=False)

            def image() -> Any:
                result = Image.frombytes(mode, size, pixels)  # type: ignore[arg-type]
                result.info = dict(program.info or {})
                return result

            return image
        if (form := (id(pipeline), mode, size)) not in self._forms:
            if len(self._forms) >= _KEPT_FORMS:
                self._forms.clear()
            like = apply_in_turn(pipeline.on_tensors, Image.new(mode, size))
            self._forms[form] = (type(like), like.shape, like.stride(), like.dtype)
        cls, shape, strides, dtype = self._forms[form]
        out = torch.empty_strided(shape, strides, dtype=dtype)
        pipeline.write(program, out.data_ptr(), strides)
        return lambda: out if cls is torch.Tensor else out.as_subclass(cls)
