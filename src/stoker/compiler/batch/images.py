"""A batch's column of images, from an array or from files, with all of their transforms."""

import copy
import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch

from stoker.cache.keys import stamp_of
from stoker.compiler.batch.image_files import ImageFiles, Reader, is_jpeg_name, runner_for
from stoker.compiler.dataset_plan import Column, DatasetPlan, Fill, Indices, InPlace
from stoker.compiler.datasets.rows import View
from stoker.errors import FallBack, Unsupported
from stoker.kernels.layout import MAX_WORDS
from stoker.kernels.libjpeg import decoder_calls
from stoker.kernels.wrappers import Pixels
from stoker.ops.image.draws import Draws, Replay, Unsure, calibrate
from stoker.ops.image.lookup import LookupTable
from stoker.ops.image.pipeline import Pipeline
from stoker.ops.image.pixels import pixels_kernel
from stoker.ops.image.program import ImageProgram, render
from stoker.ops.image.recipe import Recipe
from stoker.ops.image.rules import RuleKind, name_of, rule_for

# Words replayed for each step. The rare sample that needs more is drawn by torch.
_WORDS_A_STEP = 8
_FILES_SAMPLED = 8
# Decoding a smaller file is mostly Python, which threads cannot share.
_THREADED_FILE_BYTES = 16 * 1024


class Stack:
    """uint8 images in one array. `axes` names those after the first: "hw", "hwc" or "chw"."""

    def __init__(self, data: Any, axes: str) -> None:
        view = self.view = View(data)
        sizes = dict(zip(axes, view.shape[1:], strict=False))
        if view.dtype != torch.uint8 or len(view.shape) != len(axes) + 1 or sizes.get("c", 3) != 3:
            raise Unsupported("its images are not uint8, grey or RGB")
        steps = dict(zip(axes, view.steps[1:], strict=True))
        self.channels, self.height, self.width = sizes.get("c", 1), sizes["h"], sizes["w"]
        self.steps = (view.steps[0], steps.get("c", 0), steps["h"], steps["w"])


class StackImages(DatasetPlan):
    _stack: Stack

    def over(self, stack: Stack) -> DatasetPlan:
        """The same transforms, for other images of the same size."""
        old = self._stack
        if (stack.channels, stack.height, stack.width) != (old.channels, old.height, old.width):
            raise FallBack
        twin = copy.copy(self)
        twin._read(stack)
        return twin

    def _read(self, stack: Stack) -> None:
        self._stack, self.on_disk = stack, stack.view.on_disk


def stack_column(stack: Stack, transforms: Sequence[Any]) -> StackImages:
    recipe = Recipe.start(stack.channels, stack.height, stack.width)
    for transform in transforms:
        try:
            if (rule := rule_for(transform)).stage not in (RuleKind.VALUES, RuleKind.MOVES):
                break
            recipe = rule.apply(recipe, transform)
        except Unsupported as reason:
            raise Unsupported(f"{name_of(transform)}: {reason}") from None
    else:
        return _Moved(stack, recipe)
    return _RenderedStack(stack, transforms)


class _Moved(StackImages):
    """Images of one size that are only padded, cropped and flipped: one kernel does it all."""

    unknown, expensive = False, True

    def __init__(self, stack: Stack, recipe: Recipe) -> None:
        super().__init__(None)
        if not recipe.is_tensor:
            raise Unsupported("the samples are PIL images")
        if len(recipe.moduli) > MAX_WORDS:
            raise Unsupported("a sample draws too many numbers")
        self._recipe, self.words = recipe, len(recipe.moduli)
        self.random = self.words > 0
        shape = (recipe.channels, recipe.height, recipe.width)
        self.outline = Column("tensor", shape, recipe.table.dtype)
        self._read(stack)

    def _read(self, stack: Stack) -> None:
        super()._read(stack)
        self._programs: dict[torch.dtype, Pixels] = {}

    def signature(self) -> Hashable:
        return self._stack.steps, self._recipe.table_key, self._recipe.moves

    def fill(self, fill: Fill, outs: Sequence[torch.Tensor], words: int) -> None:
        view, out = self._stack.view, outs[0]
        view.check()
        pixels = self._programs.get(out.dtype) or self._lay_out(out.dtype)
        fill.calls += pixels.call(view.address, fill, out, words, batch_size=fill.size)

    def tables(self) -> list[LookupTable | None]:
        return [self._recipe.code_table()]

    def in_place(self, indices: Indices) -> list[InPlace | None]:
        stack, view = self._stack, self._stack.view
        shape = (view.shape[0], stack.channels, stack.height, stack.width)
        if indices.min() < -shape[0] or indices.max() >= shape[0]:
            raise FallBack
        return [InPlace(view.as_array(shape, stack.steps), indices % shape[0], self._recipe)]

    def _lay_out(self, dtype: torch.dtype) -> Pixels:
        recipe, view = self._recipe.writing(dtype), self._stack.view
        out_steps = (recipe.height * recipe.width, recipe.width, 1)
        pixels = pixels_kernel(recipe, view.shape[0], self._stack.steps, out_steps)
        # Another thread may have got here first, and its addresses must stay good.
        return self._programs.setdefault(dtype, pixels)


class _Rendered(DatasetPlan):
    """Each sample gets a program of its own."""

    unknown, expensive, renders = False, True, True

    def __init__(
        self, transforms: Sequence[Any], channels: int, sizes: Callable[[], list[tuple[int, int]]]
    ) -> None:
        super().__init__(None)
        pipeline = self._pipeline = Pipeline(transforms, channels, whole=True)
        if pipeline.why or not pipeline.converts:
            raise Unsupported(pipeline.why or "the samples are PIL images")
        size = pipeline.size_for() or pipeline.size_for(sizes())
        if size is None:
            raise Unsupported("the samples differ in size")
        self.random = self.draws_alone = pipeline.random
        self.outline = Column(
            "tensor", (pipeline.values.channels, *size), pipeline.values.table.dtype
        )
        if self.random:
            calibrate()

    def signature(self) -> Hashable:
        return self._pipeline.signature, self.outline

    def tables(self) -> list[LookupTable | None]:
        return [None if self._pipeline.noisy else self._pipeline.values.code_table()]

    def fill(self, fill: Fill, outs: Sequence[torch.Tensor], words: int) -> None:
        pipeline, out = self._pipeline, outs[0]
        rows = range(fill.count) if fill.rows is None else fill.rows.tolist()
        count = min(_WORDS_A_STEP * (len(pipeline.steps) - pipeline.pure), MAX_WORDS)
        drawn = fill.context.words(count).T.tolist() if self.random else None
        _, height, width = self.outline.shape
        address, row_bytes = out.data_ptr(), out.stride(0) * out.itemsize
        steps, dtype, noisy = (height * width, width, 1), out.dtype, {}

        def finish(number: int, begun: ImageProgram, done: int) -> ImageProgram:
            row, program = rows[number], begun.copy() if drawn else begun
            try:
                program.draws = Replay(drawn[row] if drawn else ())
                pipeline.apply(program, done)
            except (Unsure, StopIteration):
                program = begun
                program.draws = Draws(torch.Generator().manual_seed(fill.context.seed(row)))
                noisy[row] = pipeline.apply(program, done).erased
            if program.height != height or program.width != width:
                raise FallBack
            pipeline.write(program, address + row * row_bytes, steps, dtype)
            return program

        try:
            self._render(fill, out, finish)
        except Unsupported:
            raise FallBack from None
        for row, erased in noisy.items():
            for value, top, left, tall, wide in erased:
                if type(value) is not int:
                    out[row, :, top : top + tall, left : left + wide] = value

    def _render(self, fill: Fill, out: torch.Tensor, finish: Any) -> None:
        raise NotImplementedError


class _RenderedStack(_Rendered, StackImages):
    def __init__(self, stack: Stack, transforms: Sequence[Any]) -> None:
        super().__init__(transforms, stack.channels, lambda: [(stack.height, stack.width)])
        self._read(stack)

    def _render(self, fill: Fill, out: torch.Tensor, finish: Any) -> None:
        stack, programs = self._stack, []
        stack.view.check()
        length, (step, *steps) = stack.view.shape[0], stack.steps
        for number, index in enumerate(fill.indices.tolist()):
            if not -length <= index < length:
                raise FallBack
            program = ImageProgram(stack.height, stack.width, stack.channels)
            program.read(stack.view.address + index % length * step, *steps)
            programs.append(finish(number, program, 0))
        if any(render(programs, runner_for(fill.context.threads))):
            raise FallBack


class FileImages(_Rendered):
    caches = True

    def __init__(
        self,
        paths: Callable[[list[int]], list[Any]],
        length: int,
        reader: Reader,
        transforms: Sequence[Any],
    ) -> None:
        """`paths` gives the files of some indices, or raises `FallBack`."""
        self._paths = paths
        some = sample_paths(paths, length)
        super().__init__(transforms, reader.channels, lambda: _sizes_of(some, reader))
        self._photos = ImageFiles(reader, self._pipeline, with_info=False)
        if reader.is_native and any(is_jpeg_name(os.fsencode(path)) for path in some):
            # This starts libjpeg's test, which a worker process may not do.
            decoder_calls()
        self.gil_bound = not (reader.is_native and all(is_jpeg_name(os.fsencode(p)) for p in some))
        self.gil_bound = self.gil_bound and are_small(some)

    def signature(self) -> Hashable:
        return super().signature(), self._photos.computation

    def _render(self, fill: Fill, out: torch.Tensor, finish: Any) -> None:
        context = fill.context
        files = self._photos.look_at(self._paths(fill.indices.tolist()))
        if not context.has(self, fill, out, [file.key for file in files]):
            context.note(
                fill, *self._photos.render(files, context.cache_client, finish, context.threads)
            )


def sample_paths(paths: Callable[[list[int]], list[Any]], length: int) -> list[Any]:
    try:
        return paths(sorted({length * n // _FILES_SAMPLED for n in range(_FILES_SAMPLED)}))
    except FallBack:
        raise Unsupported("its samples' paths are not plain strings or paths") from None


def are_small(paths: list[Any]) -> bool:
    return sum(stamp_of(path).size for path in paths) < _THREADED_FILE_BYTES * len(paths)


def _sizes_of(paths: list[Any], reader: Reader) -> list[tuple[int, int]]:
    from PIL import Image

    sizes = []
    for path in paths:
        with (
            suppress(Exception),
            (reader.read if reader.computation else Image.open)(path) as image,
        ):
            sizes.append((image.height, image.width))
    return sizes
