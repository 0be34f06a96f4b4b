"""Rules for the transforms that convert values or move pixels."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from stoker.adapters.torchvision import fill_for
from stoker.errors import Unsupported
from stoker.kernels.layout import X, Y
from stoker.ops.image.recipe import Recipe
from stoker.ops.image.rules import (
    BOTH,
    V1,
    V2,
    RuleKind,
    name_of,
    rule,
    rule_for,
    spelled,
    version_of,
    whole_numbers,
)
from stoker.ops.op import BatchRule

move = partial(rule, stage=RuleKind.MOVES)
_PADDING = "padding padding_mode fill _fill"


def _per_pixel(*parameters: str) -> Callable[[Recipe, Any], Recipe]:
    def apply(recipe: Recipe, transform: Any) -> Recipe:
        values = [getattr(transform, name) for name in parameters]
        return recipe.map_values(transform, f"{type(transform)}{spelled(values)}")

    return apply


_DTYPES = [{"dtype": getattr(torch, name)} for name in ("float32", "float16", "float64", "int16")]

rule("ToTensor", BOTH, batch=BatchRule.TO_TENSOR)(_per_pixel())
rule("PILToTensor", BOTH)(_per_pixel())
rule("ToImage", (V2,))(_per_pixel())
rule("ToPureTensor", (V2,))(_per_pixel())
rule("ConvertImageDtype", BOTH, *_DTYPES, {"dtype": torch.uint8}, knows="dtype")(
    _per_pixel("dtype")
)
rule(
    "ToDtype",
    (V2,),
    {"dtype": torch.bfloat16},
    *({**d, "scale": True} for d in _DTYPES),
    knows="dtype scale",
)(_per_pixel("dtype", "scale"))


@rule(
    "Normalize",
    BOTH,
    {"mean": (0.286,), "std": (0.353,)},
    {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "inplace": True},
    knows="mean std inplace",
    batch=BatchRule.NORMALIZE,
)
def _normalize(recipe: Recipe, transform: Any) -> Recipe:
    recipe = _per_pixel("mean", "std", "inplace")(recipe, transform)
    hint = []
    for value in (transform.mean, transform.std):
        array = np.array(value.tolist() if isinstance(value, torch.Tensor) else value)
        if array.shape[1:] not in ((), (1, 1)):
            raise Unsupported("mean and std are not one number a channel")
        hint.append(array.reshape(-1))
    return replace(recipe, hint=(hint[0], hint[1]))


@move("RandomHorizontalFlip", BOTH, {}, {"p": 0.3}, {"p": 1}, knows="p", random=True)
def _flip_horizontally(recipe: Recipe, transform: Any) -> Recipe:
    return movable(recipe, transform).flip(X, transform.p)


@move("RandomVerticalFlip", BOTH, {}, {"p": 0.0}, knows="p", random=True)
def _flip_vertically(recipe: Recipe, transform: Any) -> Recipe:
    return movable(recipe, transform).flip(Y, transform.p)


@move(
    "Pad",
    BOTH,
    {"padding": 2},
    {"padding": (1, 9), "fill": 200},
    {"padding": [3], "fill": (10, 20, 30)},
    *({"padding": (1, 2, 3, 0), "padding_mode": m} for m in ("edge", "reflect", "symmetric")),
    knows=_PADDING,
)
def _pad_rule(recipe: Recipe, transform: Any) -> Recipe:
    return _pad_as_set(movable(recipe, transform), transform, _sides(transform.padding))


@move("CenterCrop", BOTH, {"size": 9}, {"size": (6, 11)}, {"size": (37, 10)}, knows="size")
def _center_crop(recipe: Recipe, transform: Any) -> Recipe:
    height, width = whole_numbers(transform.size, 2)
    recipe = movable(recipe, transform)
    tall, wide = max(height - recipe.height, 0), max(width - recipe.width, 0)
    if tall or wide:
        sides = [wide // 2, tall // 2, (wide + 1) // 2, (tall + 1) // 2]
        recipe = _pad(recipe, transform, sides, 0, "constant")
    recipe = recipe.crop(Y, height, round((recipe.height - height) / 2))
    return recipe.crop(X, width, round((recipe.width - width) / 2))


_CROPS: tuple[dict[str, Any], ...] = (
    {"size": 10},
    {"size": (12, 16), "padding": 4},
    {"size": 12, "padding": (2, 3), "padding_mode": "reflect"},
    {"size": (35, 12), "pad_if_needed": True, "fill": 7},
    {"size": 20, "padding": 1, "pad_if_needed": True, "padding_mode": "edge"},
)


@move("RandomCrop", (V1,), *_CROPS, knows=f"size pad_if_needed {_PADDING}", random=True)
def _random_crop_v1(recipe: Recipe, transform: Any) -> Recipe:
    height, width = whole_numbers(transform.size, 2)
    recipe = movable(recipe, transform)
    if transform.padding is not None:
        recipe = _pad_as_set(recipe, transform, _sides(transform.padding))
    if transform.pad_if_needed and recipe.width < width:
        recipe = _pad_as_set(recipe, transform, [width - recipe.width, 0] * 2)
    if transform.pad_if_needed and recipe.height < height:
        recipe = _pad_as_set(recipe, transform, [0, height - recipe.height] * 2)
    if (recipe.height, recipe.width) == (height, width):
        return recipe
    return recipe.crop(Y, height, None).crop(X, width, None)


@move("RandomCrop", (V2,), *_CROPS, knows=f"size pad_if_needed {_PADDING}", random=True)
def _random_crop_v2(recipe: Recipe, transform: Any) -> Recipe:
    """Unlike version 1, it pads once, and draws only for an axis that has room."""
    height, width = whole_numbers(transform.size, 2)
    left, right, top, bottom = whole_numbers(
        [0] * 4 if transform.padding is None else transform.padding, 4
    )
    tall = wide = 0
    if transform.pad_if_needed:
        tall = max(height - (recipe.height + top + bottom), 0)
        wide = max(width - (recipe.width + left + right), 0)
    if any(sides := [left + wide, top + tall, right + wide, bottom + tall]):
        recipe = _pad_as_set(recipe, transform, sides)
    recipe = recipe.crop(Y, height, None if recipe.height > height else 0)
    return recipe.crop(X, width, None if recipe.width > width else 0)


def apply_to_recipe(recipe: Recipe, transforms: Sequence[Any]) -> tuple[Recipe, int]:
    """The recipe after the leading transforms that need no program, and how many those are."""
    for count, transform in enumerate(transforms):
        try:
            if (found := rule_for(transform)).stage not in (RuleKind.VALUES, RuleKind.MOVES):
                return recipe, count
            recipe = found.apply(recipe, transform)
        except Unsupported as reason:
            raise Unsupported(f"{name_of(transform)}: {reason}") from None
    return recipe, len(transforms)


def movable(recipe: Recipe, transform: Any) -> Recipe:
    """The recipe, if this version of the transform takes its type of image."""
    subclass = recipe.is_tensor and type(recipe.table) is not torch.Tensor
    if subclass and version_of(transform) == V1:
        raise Unsupported("a version 1 transform is given a tv_tensors.Image")
    return recipe


def _sides(padding: Any) -> list[int]:
    values = whole_numbers([padding] if type(padding) is int else padding, 1, 2, 4)
    return values * (4 // len(values))


def _pad_as_set(recipe: Recipe, transform: Any, sides: list[int]) -> Recipe:
    fill = transform.fill
    if version_of(transform) == V2:
        fill = fill_for(transform, type(recipe.table))
    return _pad(recipe, transform, sides, fill, transform.padding_mode)


def _pad(recipe: Recipe, transform: Any, sides: list[int], fill: Any, mode: str) -> Recipe:
    version = version_of(transform)
    pad = sys.modules[f"{version}.functional"].pad
    pad_right = partial(pad, padding=[0, 0, 1, 0], fill=fill, padding_mode=mode)
    return recipe.pad(sides, mode, pad_right, f"{version}.pad{spelled([fill, mode])}")
