"""Writes a field that is a PIL image put through torchvision's transforms."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from stoker.compiler.batch.columns import ColumnWriter, laid_out, steps_before
from stoker.compiler.batch.context import SubBatch
from stoker.compiler.batch.image_files import FileImages, Reader, sampled_indices
from stoker.compiler.batch.images import ArrayImages, ImageArray, ImageColumn, array_images
from stoker.compiler.batch.origins import origin_of
from stoker.compiler.batch.values import Values
from stoker.compiler.cached_read import CachedRead
from stoker.compiler.dataset_plan import DatasetPlan, InPlace
from stoker.compiler.frontend.trace import Trace
from stoker.compiler.graph import Graph, Node, needed_for
from stoker.errors import Unsupported
from stoker.ops.image.lookup import LookupTable
from stoker.ops.image.program import CHANNELS
from stoker.ops.libraries.pillow import CONVERT, OPEN
from stoker.ops.op import Effect
from stoker.state.kinds import is_image


class ImageWriter(ColumnWriter):
    images: ImageColumn

    def signature(self) -> Hashable:
        return self.images.signature()

    def table(self) -> LookupTable | None:
        return self.images.tables()[0]


def reader_for(image: Node, graph: Graph) -> Reader | None:
    """How `FileStages` can stand in for a read, whose image goes only to one run of transforms."""
    if image.effect is not Effect.READ or len(graph.users[image]) != 1:
        return None
    channels = CHANNELS.get(image.example.mode) if is_image(image.example) else None
    read = image.function
    if channels and image.op is OPEN:
        return Reader(sys.modules["PIL.Image"].open, channels, converts=False)
    if channels and type(read) is CachedRead:
        return Reader(
            read.compute, channels, True, None if read.is_rgb_loader else read.computation
        )
    return None


def image_writer_for(run: Node, trace: Trace) -> ImageWriter:
    (transforms, image), index = run.args, trace.graph.index
    if reader := reader_for(image, trace.graph):
        length = trace.length() or int(index.example) + 1
        return _FromFiles(image.args[0], index, length, reader, transforms)
    if image.op is CONVERT and len(image.args) == 2 and not image.options:
        before = image.args[0].example
        if before.mode == image.example.mode:
            image = image.args[0]
        elif (before.mode, image.example.mode) == ("L", "RGB"):
            from torchvision.transforms import Grayscale

            image, transforms = image.args[0], (Grayscale(3), *transforms)
    if image.op.from_array and len(image.varying) == 1 and image.example.mode in CHANNELS:
        return _FromArrays(image, index, transforms)
    raise Unsupported("the image is not straight from a file or an array of bytes")


class _FromFiles(ImageWriter):
    def __init__(
        self, path: Any, index: Node, length: int, reader: Reader, transforms: Any
    ) -> None:
        if type(path) is not Node:
            raise Unsupported("every sample reads the same file")

        some = SubBatch.of(np.array(sampled_indices(length), np.int64))
        try:
            is_fetched = any(each.effect is Effect.FETCH for each in needed_for([path]))
            paths = [path.example] if is_fetched else Values(index, some).of(path)
        except Exception:
            raise Unsupported("its samples' paths are not plain strings or paths") from None
        self.images: FileImages = FileImages(paths, reader, transforms)
        self.column, self.needs = self.images.schema, [path]

    def write(self, values: Values, out: Any, words: int) -> None:
        self.images.write(values.of(self.needs[0]), values.batch, out)


class _FromArrays(ImageWriter):
    def __init__(self, image: Node, index: Node, transforms: Any) -> None:
        array = image.varying[0].example
        self._axes = (
            "hw" if array.ndim == 2 else "chw" if isinstance(array, torch.Tensor) else "hwc"
        )
        # `.numpy()` would stop the Dataset's own tensor from being resized.
        pixels = array.clone().numpy() if isinstance(array, torch.Tensor) else array
        self._source, self._steps = steps_before(image.varying[0])
        like = np.asarray(image.example)
        same = np.array_equal(
            (np.moveaxis(pixels, 0, -1) if self._axes == "chw" else pixels).ravel(), like.ravel()
        )
        if "uint8" not in str(array.dtype) or not same:
            raise Unsupported("the image is not straight from an array of bytes")
        self.origin = origin = origin_of(self._source, index)
        self.needs = origin.needs if origin else [self._source]
        in_memory = (
            origin and not origin.signature() and all(s.kind != "values" for s in self._steps)
        )
        self._view = laid_out(origin.view, self._steps) if origin and in_memory else None
        images = np.array(pixels)[None] if self._view is None else self._view
        self.images: ArrayImages = array_images(self._stack(images), transforms)
        self.column = self.images.schema

    def in_place(self, values: Values) -> InPlace | None:
        if self.origin is None or self._view is None:
            return None
        return self.images.in_place(self.origin.locate(values))[0]

    def _stack(self, images: Any) -> ImageArray:
        channel = self._axes.find("c") + 1
        if channel and images.shape[channel] == 1:
            return ImageArray(images.squeeze(channel), "hw")
        return ImageArray(images, self._axes)

    def write(self, values: Values, out: Any, words: int) -> None:
        batch, origin = values.batch, self.origin
        if origin and self._view is not None:
            return self.images.fill(batch.part(origin.locate(values), batch.rows), [out], words)
        stack = origin.gather(origin.locate(values)) if origin else values.stack(self._source)
        for step in self._steps:
            stack = step.apply(stack)
        node: DatasetPlan = batch.keep(self.images.over(self._stack(stack)))
        return node.fill(batch.part(np.arange(batch.count), batch.rows), [out], words)
