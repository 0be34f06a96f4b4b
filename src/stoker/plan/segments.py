"""Fuses the known transforms on either side of an unknown one, a sample at a time."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from time import perf_counter
from typing import Any

import numpy as np
import torch

from stoker.kernels.native import kernels
from stoker.order.generators import save
from stoker.plan.compare import difference
from stoker.plan.contents import same_objects
from stoker.plan.guard import Guard
from stoker.plan.program import program
from stoker.plan.recipe import Recipe
from stoker.plan.steps import Unsupported
from stoker.plan.transforms import rule_for

_CHANNELS = {"L": 1, "RGB": 3}
# Past this size Pillow's own crop and flip beat copying the image out and back in.
_MAX_PIL_BYTES = 16 * 1024
_MAX_FORMS = 16
_FIRST_INDEX = bytes(8)


class Chain:
    """Stands in for a Dataset's `transform`."""

    def __init__(self, transforms: Sequence[Any], guard: Guard) -> None:
        self._parts: list[Callable[[Any], Any]] = []
        for known, group in groupby(transforms, is_known):
            run = list(group)
            self._parts += [Segment(run, guard)] if known else run

    def __call__(self, value: Any) -> Any:
        return _apply(self._parts, value)


def is_known(transform: Any) -> bool:
    try:
        rule_for(transform)
    except Unsupported:
        return False
    return True


def fusable(transforms: Sequence[Any], recipe: Recipe) -> tuple[Recipe, int, int]:
    """Fuse the first transforms whose result has strides that no draw decides.

    Returns the recipe, how many it covers, and how many of those yield PIL images.
    """
    count = on_images = 0
    with suppress(Unsupported):
        for transform in transforms:
            longer = rule_for(transform).apply(recipe, transform)
            if recipe.is_tensor and longer.table_key == recipe.table_key:
                break
            if recipe.is_tensor and longer.moves != recipe.moves:
                break
            recipe, count, on_images = longer, count + 1, on_images + (not longer.is_tensor)
    return recipe, count, on_images


class Segment:
    """Known transforms in a row. What it does not recognise at run time goes to the library."""

    def __init__(self, transforms: list[Any], guard: Guard) -> None:
        from PIL import Image

        self._image_type = Image.Image
        self._transforms = transforms
        self._guard = guard
        # An unknown step may set their parameters, by assignment or in place.
        attributes = [vars(transform) for transform in transforms]
        mutable = (v for each in attributes for v in each.values() if type(v) in (list, dict) and v)
        self._holders = [*attributes, *mutable]
        self._parameters = gc.get_referents(*self._holders)
        self._compiled: dict[tuple[str, tuple[int, int]], _Compiled | None] = {}

    def __call__(self, value: Any) -> Any:
        compiled = self._compiled_for(value)
        if compiled is None:
            return _apply(self._transforms, value)
        guard, began = self._guard, perf_counter()
        if guard.is_new(compiled.signature) or guard.is_due(compiled.seconds):
            value = self._checked(compiled, value)
        else:
            value = compiled(value)
            compiled.seconds = perf_counter() - began
        return _apply(self._transforms[compiled.count :], value)

    def _compiled_for(self, value: Any) -> "_Compiled | None":
        if type(value) is not self._image_type or value.info or value.mode not in _CHANNELS:
            return None
        if self._guard.failure or not kernels.ready():
            return None
        if not same_objects(gc.get_referents(*self._holders), self._parameters):
            return None
        form = (value.mode, value.size)
        if form not in self._compiled and len(self._compiled) < _MAX_FORMS:
            self._compiled[form] = _compile(self._transforms, value)
        return self._compiled.get(form)

    def _checked(self, compiled: "_Compiled", image: Any) -> Any:
        results = []

        def compare() -> str | None:
            rewind = save(torch.default_generator)
            results.append((compiled(image), torch.get_rng_state()))
            rewind()
            value = _apply(self._transforms[: compiled.count], image)
            results.append((value, torch.get_rng_state()))
            return difference(results[0], results[1], "(image, generator)")

        found = self._guard.check(compiled.signature, compare)
        if found:
            # The user may have changed a parameter since this was compiled.
            fresh = self._compiled[image.mode, image.size] = _compile(self._transforms, image)
            if fresh is not None and fresh.signature == compiled.signature:
                self._guard.fail(found)
        return results[1][0]


def _compile(transforms: list[Any], image: Any) -> "_Compiled | None":
    channels, (width, height) = _CHANNELS[image.mode], image.size
    recipe, count, on_images = fusable(transforms, Recipe.start(channels, height, width))
    small = channels * max(height * width, recipe.height * recipe.width) <= _MAX_PIL_BYTES
    if not (height and width and (recipe.is_tensor or (recipe.moves and small))):
        return None
    return _Compiled(recipe, image, transforms[on_images:count], count)


class _Compiled:
    """One kernel call that gives what the library gives, type and strides included."""

    def __init__(self, recipe: Recipe, image: Any, on_tensors: list[Any], count: int) -> None:
        from PIL import Image

        self.count = count
        self.seconds = 0.0
        self.signature = (image.mode, image.size, recipe.table_key, recipe.moves)
        self._moduli = recipe.moduli
        self._from_bytes = Image.frombytes
        channels, size = recipe.channels, (recipe.width, recipe.height)
        self._like = _apply(on_tensors, Image.new(image.mode, size))
        out_steps = (1, recipe.width * channels, channels)
        if recipe.is_tensor:
            out_steps = self._like.stride()
            self._layout = (tuple(self._like.shape), out_steps, self._like.dtype)
        else:
            self._layout = ((recipe.height * recipe.width * channels,), (1,), torch.uint8)
        self._program = program(recipe, 1, (0, 1, image.width * channels, channels), out_steps)

    def __call__(self, image: Any) -> Any:
        draws = [torch.randint(modulus, ()).item() for modulus in self._moduli]
        words = np.array(draws, np.uint32).tobytes()
        shape, strides, dtype = self._layout
        out = torch.empty_strided(shape, strides, dtype=dtype)
        source = image.tobytes()
        if kernels.pixels(*self._program, source, _FIRST_INDEX, 0, words, 1, out.data_ptr(), 0, 1):
            raise MemoryError("no memory for the image kernel's scratch space")
        like = self._like
        if not isinstance(like, torch.Tensor):
            return self._from_bytes(like.mode, like.size, out.numpy())  # type: ignore[arg-type]
        return out if type(like) is torch.Tensor else out.as_subclass(type(like))


def _apply(transforms: Sequence[Callable[[Any], Any]], value: Any) -> Any:
    for transform in transforms:
        value = transform(value)
    return value
