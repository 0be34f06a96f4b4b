"""A batch's column of images that lie in an array, with all of their transforms."""

import copy
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from stoker.compiler.batch.context import SubBatch
from stoker.compiler.dataset_plan import Column, DatasetPlan, Indices, InPlace, Traits
from stoker.compiler.datasets.rows import View
from stoker.compiler.steps import CACHED, COMPILED, Kind, Step
from stoker.errors import FallBack, Unsupported
from stoker.kernels.layout import MAX_WORDS
from stoker.kernels.wrappers import Pixels
from stoker.ops.image.lookup import LookupTable
from stoker.ops.image.pipeline import Pipeline, add_noise
from stoker.ops.image.pixels import pixels_kernel
from stoker.ops.image.program import ImageProgram, render
from stoker.ops.image.recipe import Recipe
from stoker.ops.image.rules import name_of, rule_for
from stoker.ops.image.transforms import apply_to_recipe


class ImageArray:
    """uint8 images in one array. `axes` names those after the first: "hw", "hwc" or "chw"."""

    def __init__(self, data: Any, axes: str) -> None:
        view = self.view = View(data)
        sizes = dict(zip(axes, view.shape[1:], strict=False))
        if view.dtype != torch.uint8 or len(view.shape) != len(axes) + 1 or sizes.get("c", 3) != 3:
            raise Unsupported("its images are not uint8, grey or RGB")
        strides = dict(zip(axes, view.strides[1:], strict=True))
        self.count, self.shape = view.shape[0], (sizes.get("c", 1), sizes["h"], sizes["w"])
        self.strides = (view.strides[0], strides.get("c", 0), strides["h"], strides["w"])


class ImageColumn(DatasetPlan):
    """Images whose transforms are all compiled."""

    schema: Column

    def __init__(self, transforms: Sequence[Any]) -> None:
        super().__init__(None)
        self._transforms = transforms

    def steps(self, why: str | None) -> list[Step]:
        cached = self._cached_count()
        return [
            Step(name_of(each), kind_of(each), CACHED if number < cached else COMPILED)
            for number, each in enumerate(self._transforms)
        ]

    def _cached_count(self) -> int:
        return 0


def kind_of(transform: Any) -> Kind:
    return "random" if rule_for(transform).random else "pure"


class ArrayImages(ImageColumn):
    _array: ImageArray

    def over(self, array: ImageArray) -> DatasetPlan:
        """The same transforms, for other images of the same size."""
        if array.shape != self._array.shape:
            raise FallBack
        twin = copy.copy(self)
        twin._read(array)
        return twin

    def _read(self, array: ImageArray) -> None:
        self._array = array


def array_images(array: ImageArray, transforms: Sequence[Any]) -> ArrayImages:
    recipe, count = apply_to_recipe(Recipe.start(*array.shape), transforms)
    images: ArrayImages
    if count == len(transforms):
        images = _MovedImages(transforms, recipe)
    else:
        images = _RenderedArray(transforms, array.shape[0], [array.shape[1:]])
    images._read(array)
    images.traits |= Traits(on_disk=array.view.on_disk)
    return images


class _MovedImages(ArrayImages):
    """Images of one size that are only padded, cropped and flipped: one kernel does it all."""

    def __init__(self, transforms: Sequence[Any], recipe: Recipe) -> None:
        super().__init__(transforms)
        if not recipe.is_tensor:
            raise Unsupported("the samples are PIL images")
        if (words := len(recipe.moduli)) > MAX_WORDS:
            raise Unsupported("a sample draws too many numbers")
        self._recipe = recipe
        self.traits = Traits(random=words > 0, random_words=words, expensive=True)
        shape = (recipe.channels, recipe.height, recipe.width)
        self.schema = Column("tensor", shape, recipe.table.dtype)

    def _read(self, array: ImageArray) -> None:
        self._array = array
        self._kernels: dict[torch.dtype, Pixels] = {}

    def signature(self) -> Hashable:
        return self._array.strides, self._recipe.table_key, self._recipe.moves

    def fill(self, batch: SubBatch, outs: Sequence[torch.Tensor], words: int) -> None:
        view, out = self._array.view, outs[0]
        view.check()
        pixels = self._kernels.get(out.dtype) or self._lay_out(out.dtype)
        batch.calls += pixels.call(view.address, batch, out, words, batch_size=batch.size)

    def tables(self) -> list[LookupTable | None]:
        return [self._recipe.code_table()]

    def in_place(self, indices: Indices) -> list[InPlace | None]:
        array = self._array
        if indices.min() < -array.count or indices.max() >= array.count:
            raise FallBack
        images = array.view.as_array((array.count, *array.shape), array.strides)
        return [InPlace(images, indices % array.count, self._recipe)]

    def _lay_out(self, dtype: torch.dtype) -> Pixels:
        recipe, array = self._recipe.writing(dtype), self._array
        out_strides = (recipe.height * recipe.width, recipe.width, 1)
        pixels = pixels_kernel(recipe, array.count, array.strides, out_strides)
        # Another thread may have got here first, and its addresses must stay good.
        return self._kernels.setdefault(dtype, pixels)


class RenderedImages(ImageColumn):
    """Each image gets a program of its own, for the `render` kernel."""

    def __init__(
        self, transforms: Sequence[Any], channels: int, sizes: Iterable[tuple[int, int]]
    ) -> None:
        """`sizes` are those of some of the images. They are read only if they matter."""
        super().__init__(transforms)
        pipeline = self._pipeline = Pipeline(transforms, channels, whole=True)
        if pipeline.why or not pipeline.converts:
            raise Unsupported(pipeline.why or "the samples are PIL images")
        size = pipeline.size_for() or pipeline.size_for(sizes)
        if size is None:
            raise Unsupported("the samples differ in size")
        values, random = pipeline.values, pipeline.random
        self.schema = Column("tensor", (values.channels, *size), values.table.dtype)
        self.traits = Traits(random=random, seeds_itself=random, renders=True, expensive=True)

    def signature(self) -> Hashable:
        return self._pipeline.signature, self.schema

    def tables(self) -> list[LookupTable | None]:
        return [None if self._pipeline.noisy else self._pipeline.values.code_table()]


class _RenderedArray(RenderedImages, ArrayImages):
    def fill(self, batch: SubBatch, outs: Sequence[torch.Tensor], words: int) -> None:
        array, rows, begun = self._array, batch.row_list(), []
        (channels, height, width), (apart, *strides) = array.shape, array.strides
        array.view.check()
        for index in batch.indices.tolist():
            if not -array.count <= index < array.count:
                raise FallBack
            address = array.view.address + index % array.count * apart
            begun.append(ImageProgram(height, width, channels).read(address, strides))
        programs = self._pipeline.finish(begun, rows, batch.context.seeds, outs[0])
        if any(render(programs, batch.context.threads)):
            raise FallBack
        add_noise(programs, rows, outs[0])
