"""A chain of transforms on images of any size: steps for each sample's program, and one table."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.errors import FallBack, Unsupported
from stoker.kernels.layout import MAX_WORDS
from stoker.kernels.wrappers import Pixels, torch_words
from stoker.ops.image.augmentations import erasing_values
from stoker.ops.image.draws import Draws, DryRun, Replay, Unsure, calibrate
from stoker.ops.image.pixels import pixels_kernel
from stoker.ops.image.program import ImageProgram
from stoker.ops.image.recipe import Recipe
from stoker.ops.image.rules import (
    MODULE_STATE,
    V2,
    Apply,
    RuleKind,
    branch_of,
    name_of,
    rule_for,
    spelled,
    version_of,
)
from stoker.ops.image.transforms import movable

# Words replayed for each step. The rare sample that needs more is drawn by torch.
_WORDS_A_STEP = 8
# So large that any crop fits, and unlike each other, so that a result's size is seen to be fixed.
_TRIAL_SIZES = ((40_000, 30_000), (20_001, 50_003))


class Prepared(NamedTuple):
    """One step of a pipeline."""

    apply: Apply
    transform: Any  # a copy: what is cached must not depend on a later change to the original
    key: str
    stages: frozenset[RuleKind]


def prepare(transform: Any) -> Prepared:
    rule = rule_for(transform)
    state = {n: v for n, v in vars(transform).items() if n not in (*MODULE_STATE, "transforms")}
    key, stages = f"{type(transform)}{spelled(state)}", {rule.stage}
    twin = object.__new__(type(transform))
    vars(twin).update({name: copy.copy(value) for name, value in state.items()})
    if rule.stage is RuleKind.BRANCH:
        steps = vars(twin)["steps"] = list(map(prepare, branch_of(transform)))
        key, stages = key + str([s.key for s in steps]), {s for step in steps for s in step.stages}
        if not stages <= {RuleKind.MOVES, RuleKind.PILLOW}:
            raise Unsupported("only steps on PIL images are compiled inside it")
        stages.add(RuleKind.PILLOW)
    return Prepared(rule.apply, twin, key, frozenset(stages))


class Pipeline:
    """Covers the first `count` transforms; `why` says what is wrong with the next.

    Without `whole`, results are single samples, and it stops where the strides that the library
    would give them depend on a draw.
    """

    def __init__(self, transforms: Sequence[Any], channels: int, whole: bool) -> None:
        self.steps: list[Prepared] = []
        self.count = self.pure = 0  # `pure` counts the leading steps whose result may be cached
        self.why = ""
        self.random = False
        self.on_tensors: list[Any] = []
        self.values = Recipe.start(channels, 1, 1)
        self._channels, self._whole = channels, whole
        self._erased = self.noisy = False
        self._layouts: dict[Any, Pixels] = {}
        self._trials = [
            [self._trial(*size, lucky) for lucky in (True, False)] for size in _TRIAL_SIZES
        ]
        for transform in transforms:
            try:
                self._add(transform)
            except Unsupported as reason:
                self.why = f"{name_of(transform)}: {reason}"
                break
            self.count += 1
        if whole and self.random:
            calibrate()
        self.prefix = str([step.key for step in self.steps[: self.pure]])
        self.signature = (channels, self.values.table_key, *(step.key for step in self.steps))

    @property
    def converts(self) -> bool:
        return self.values.is_tensor

    @property
    def on_images(self) -> int:
        """How many of the transforms that it covers come before the conversion to a tensor."""
        return self.count - len(self.on_tensors)

    def size_for(self, sizes: Iterable[tuple[int, int]] = _TRIAL_SIZES) -> tuple[int, int] | None:
        """The height and width that images of all these sizes end up with, if that is one size."""
        programs = [self._trial(*size, lucky) for size in set(sizes) for lucky in (True, False)]
        results = {(each.height, each.width) for each in map(self.apply, programs)}
        return results.pop() if len(results) == 1 else None

    def apply(self, program: ImageProgram, stop: int | None = None) -> ImageProgram:
        """Add the steps that the program lacks, up to `stop`."""
        for step in self.steps[program.done : stop]:
            step.apply(program, step.transform)
            program.done += 1
        return program

    def smallest(self, source: ImageProgram) -> ImageProgram:
        """The image at that point of the pure steps where it takes the least room."""
        best = program = source
        for stop in range(1, self.pure + 1):
            program = self.apply(program.copy(), stop)
            best = program if program.nbytes <= best.nbytes else best
        return best

    def cached_count(self, sizes: Iterable[tuple[int, int]]) -> int:
        """The most steps that are in the cache's entry of an image of one of these sizes."""
        kept = (self.smallest(ImageProgram(*size, self._channels)) for size in sizes)
        return max((program.done for program in kept), default=0)

    def finish(
        self,
        begun: Sequence[ImageProgram],
        rows: Sequence[int],
        seeds: NDArray[np.uint32],
        out: torch.Tensor,
    ) -> list[ImageProgram]:
        """Draw each image's numbers from its row's seed, and end its program in that row."""
        programs, (_, _, height, width), dtype = [], out.shape, out.dtype
        address, row_bytes = out.data_ptr(), out.stride(0) * out.itemsize
        words: list[list[int]] = [[]] * len(rows)
        if self.random and rows:
            count = min(_WORDS_A_STEP * (len(self.steps) - self.pure), MAX_WORDS)
            words = torch_words(seeds[list(rows)], count).T.tolist()
        for start, row, own_words in zip(begun, rows, words, strict=True):
            program = start.copy() if self.random else start
            program.draws = Replay(own_words)
            try:
                for step in self.steps[program.done :]:
                    step.apply(program, step.transform)
            except (Unsure, StopIteration):
                start.draws = Draws(torch.Generator().manual_seed(int(seeds[row])))
                program = self.apply(start)
            if program.height != height or program.width != width:
                raise FallBack
            self.write(program, address + row * row_bytes, (height * width, width, 1), dtype)
            programs.append(program)
        return programs

    def write(
        self,
        program: ImageProgram,
        address: int,
        strides: tuple[int, ...],
        dtype: torch.dtype | None = None,
    ) -> None:
        """End a program by converting it into a tensor's memory. Noise is left to `add_noise`."""
        form = (program.height, program.width, strides, dtype)
        if (pixels := self._layouts.get(form)) is None:
            recipe = replace(self.values.writing(dtype), height=program.height, width=program.width)
            # Another thread may have got here first, and its addresses must stay good.
            pixels = self._layouts.setdefault(form, pixels_kernel(recipe, 1, (0, 0, 0, 1), strides))
        program.add("convert", *pixels.convert_fields(address))
        for value, *box in program.erased:
            if type(value) is int:
                program.add("paint", *pixels.paint_fields(address, value, box))

    def _trial(self, height: int, width: int, lucky: bool) -> ImageProgram:
        program = ImageProgram(height, width, self._channels)
        program.draws = DryRun(lucky)
        return program

    def _add(self, transform: Any) -> None:
        rule, values = rule_for(transform), self.values
        if self.noisy:
            raise Unsupported("it follows erasing with noise")
        if rule.stage is RuleKind.VALUES:
            self.values = rule.apply(values, transform)
            if not self.converts and self.values.table != values.table:
                self.values = values
                raise Unsupported("it changes a PIL image's values")
            if self.converts and not values.is_tensor:
                self._append(Prepared(_mark_converted, None, "to tensor", frozenset()))
            self.on_tensors += [transform] * self.converts
            return
        step = prepare(transform)
        takes_tensor = rule.takes_bytes and version_of(transform) == V2 and values.has_own_bytes
        if self.converts and RuleKind.PILLOW in step.stages and not takes_tensor:
            raise Unsupported("it is compiled for PIL images, and here it is given a tensor")
        if self.converts and not self._whole:
            raise Unsupported("one sample at a time, only its conversion to a tensor is fused")
        if rule.random and torch.get_default_dtype() != torch.float32:
            raise Unsupported("its draws are compiled for a default dtype of float32 only")
        movable(values, transform)
        if rule.stage is RuleKind.ERASE:
            return self._add_erasing(step)
        if self._erased:
            raise Unsupported("it moves pixels after some were erased")
        self._append(step)
        if self._trials[0][0].channels != values.channels:
            self.values = Recipe.start(self._trials[0][0].channels, 1, 1)
        self.random |= rule.random
        self.pure += not (self.random or self.converts)
        return None

    def _add_erasing(self, step: Prepared) -> None:
        recipe = self.values
        if not self.converts:
            raise Unsupported("it needs a tensor")
        values = erasing_values(step.transform, recipe.channels)
        vars(step.transform)["entry"] = values and 256 + recipe.fills
        if values:
            recipe = recipe.map_values(partial(_append_value, values), f"erase{values}", extra=1)
            recipe = replace(recipe, fills=recipe.fills + 1)
        self._append(step)
        self.values, self._erased, self.noisy, self.random = recipe, True, values is None, True

    def _append(self, step: Prepared) -> None:
        trials = [[step.apply(s.copy(), step.transform) for s in pair] for pair in self._trials]
        if trials[0][0].channels != trials[0][1].channels:
            raise Unsupported("the number of channels depends on a draw")
        self._trials = trials
        self.steps.append(step)


def add_noise(programs: Sequence[ImageProgram], rows: Sequence[int], out: torch.Tensor) -> None:
    """After the kernel has run, write the boxes that `RandomErasing` fills with noise."""
    for program, row in zip(programs, rows, strict=True):
        for value, top, left, height, width in program.erased:
            if type(value) is not int:
                out[row, :, top : top + height, left : left + width] = value


def _mark_converted(program: ImageProgram, _: Any) -> ImageProgram:
    program.converted = True
    return program


def _append_value(values: list[float], table: Any) -> Any:
    longer = torch.cat([table, table[..., :1]], dim=-1)
    longer[..., -1:] = torch.tensor(values)[:, None, None]
    return longer.as_subclass(type(table))
