"""One rule for each torchvision transform that compiles.

To add one, register a rule with examples of its arguments. The tests run every example against
the plain path.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as hooks

from stoker.kernels.layout import X, Y
from stoker.plan.recipe import Recipe
from stoker.plan.steps import Unsupported
from stoker.stock import patch_in, patch_on

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"
BOTH = (V1, V2)

# The modules whose functions the transforms call.
_FUNCTIONAL = (
    *(f"{V1}.{name}" for name in ("functional", "_functional_pil", "_functional_tensor")),
    *(f"{V2}.functional{name}" for name in ("", "._geometry", "._misc", "._type_conversion")),
)

_TORCH_CHAINS = (torch.nn.Sequential, torch.nn.Identity)

Apply = Callable[[Recipe, Any], Recipe]


@dataclass(frozen=True)
class Rule:
    apply: Apply
    random: bool
    examples: tuple[dict[str, Any], ...]


RULES: dict[tuple[str, str], Rule] = {}


def rule(
    name: str, versions: tuple[str, ...], *examples: dict[str, Any], random: bool = False
) -> Callable[[Apply], Apply]:
    def register(apply: Apply) -> Apply:
        for version in versions:
            RULES[version, name] = Rule(apply, random, examples or ({},))
        return apply

    return register


def rule_for(transform: Any) -> Rule:
    found = RULES.get(_identify(transform))
    if found is None:
        raise Unsupported("no rule covers it")
    if reason := _altered(transform):
        raise Unsupported(reason)
    return found


def flatten(transform: Any) -> list[Any]:
    """The transforms that `transform` applies in turn, with every `Compose` opened."""
    if transform is None:
        return []
    if type(transform) in _TORCH_CHAINS and _is_untouched(transform):
        return [leaf for part in transform._modules.values() for leaf in flatten(part)]
    if _identify(transform)[1] == "Compose" and not _altered(transform):
        parts = transform.transforms
        if type(parts) in (list, tuple) and parts and all(map(callable, parts)):
            return [leaf for part in parts for leaf in flatten(part)]
    return [transform]


def _is_untouched(module: torch.nn.Module) -> bool:
    patched = "forward" in vars(module) or patch_in(type(module))
    return not (patched or _altered(module)) and None not in module._modules.values()


def library_change() -> str | None:
    """Why torchvision's transforms may not behave as written; None if they will."""
    for name in _FUNCTIONAL:
        if name in sys.modules and (patch := patch_in(sys.modules[name])):
            return f"{patch} is patched"
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return "a global module hook is registered"
    helpers = sys.modules.get("torchvision.tv_tensors._torch_function_helpers")
    if helpers and helpers._must_return_subclass():
        return "tv_tensors.set_return_type is on"
    return None


def _identify(transform: Any) -> tuple[str, str]:
    cls = type(transform)
    for version in BOTH:
        found = getattr(sys.modules.get(version), cls.__name__, None)
        if found is cls and cls.__module__.startswith(version):
            return version, cls.__name__
    return "", ""


def _altered(transform: Any) -> str | None:
    if patch := patch_on(transform):
        return f"{patch} is patched"
    state = vars(transform)
    if any(map(state.get, ("_forward_hooks", "_forward_pre_hooks", "_compiled_call_impl"))):
        return "it has a hook"
    return None


def _key(value: Any) -> str:
    """Spell out a parameter exactly, so that equal keys mean equal behaviour."""
    if value is None or type(value) in (bool, int, float, str, torch.dtype):
        return repr(value)
    if isinstance(value, (type, np.number)):
        return f"{type(value)}{value!r}"
    if type(value) in (tuple, list):
        return f"{type(value).__name__}({','.join(map(_key, value))})"
    if type(value) is dict:
        return f"dict({','.join(map(_key, value.items()))})"
    if type(value) is np.ndarray or (type(value) is torch.Tensor and not value.requires_grad):
        return f"{value.dtype}{_key(value.tolist())}"
    raise Unsupported(f"a parameter is a {type(value).__name__}")


def _per_pixel(*parameters: str) -> Apply:
    def apply(recipe: Recipe, transform: Any) -> Recipe:
        values = [getattr(transform, name) for name in parameters]
        return recipe.map_values(transform, f"{type(transform)}{_key(values)}")

    return apply


_DTYPES = [{"dtype": getattr(torch, name)} for name in ("float32", "float16", "float64", "int16")]

rule("ToTensor", BOTH)(_per_pixel())
rule("PILToTensor", BOTH)(_per_pixel())
rule("ToImage", (V2,))(_per_pixel())
rule("ToPureTensor", (V2,))(_per_pixel())
rule("ConvertImageDtype", BOTH, *_DTYPES, {"dtype": torch.uint8})(_per_pixel("dtype"))
rule("ToDtype", (V2,), {"dtype": torch.bfloat16}, *({**d, "scale": True} for d in _DTYPES))(
    _per_pixel("dtype", "scale")
)


@rule(
    "Normalize",
    BOTH,
    {"mean": (0.286,), "std": (0.353,)},
    {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "inplace": True},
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


@rule("RandomHorizontalFlip", BOTH, {}, {"p": 0.3}, {"p": 1}, random=True)
def _flip_horizontally(recipe: Recipe, transform: Any) -> Recipe:
    return _movable(recipe, transform).flip(X, transform.p)


@rule("RandomVerticalFlip", BOTH, {}, {"p": 0.0}, random=True)
def _flip_vertically(recipe: Recipe, transform: Any) -> Recipe:
    return _movable(recipe, transform).flip(Y, transform.p)


@rule(
    "Pad",
    BOTH,
    {"padding": 2},
    {"padding": (1, 9), "fill": 200},
    {"padding": [3], "fill": (10, 20, 30)},
    *({"padding": (1, 2, 3, 0), "padding_mode": m} for m in ("edge", "reflect", "symmetric")),
)
def _pad_rule(recipe: Recipe, transform: Any) -> Recipe:
    return _pad_as_set(_movable(recipe, transform), transform, _sides(transform.padding))


@rule("CenterCrop", BOTH, {"size": 9}, {"size": (6, 11)}, {"size": (37, 10)})
def _center_crop(recipe: Recipe, transform: Any) -> Recipe:
    height, width = _ints(transform.size, 2)
    recipe = _movable(recipe, transform)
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


@rule("RandomCrop", (V1,), *_CROPS, random=True)
def _random_crop_v1(recipe: Recipe, transform: Any) -> Recipe:
    height, width = _ints(transform.size, 2)
    recipe = _movable(recipe, transform)
    if transform.padding is not None:
        recipe = _pad_as_set(recipe, transform, _sides(transform.padding))
    if transform.pad_if_needed and recipe.width < width:
        recipe = _pad_as_set(recipe, transform, [width - recipe.width, 0] * 2)
    if transform.pad_if_needed and recipe.height < height:
        recipe = _pad_as_set(recipe, transform, [0, height - recipe.height] * 2)
    if (recipe.height, recipe.width) == (height, width):
        return recipe
    return recipe.crop(Y, height, None).crop(X, width, None)


@rule("RandomCrop", (V2,), *_CROPS, random=True)
def _random_crop_v2(recipe: Recipe, transform: Any) -> Recipe:
    """Unlike version 1, it pads once, and draws only for an axis that has room."""
    height, width = _ints(transform.size, 2)
    left, right, top, bottom = _ints([0] * 4 if transform.padding is None else transform.padding, 4)
    tall = wide = 0
    if transform.pad_if_needed:
        tall = max(height - (recipe.height + top + bottom), 0)
        wide = max(width - (recipe.width + left + right), 0)
    if any(sides := [left + wide, top + tall, right + wide, bottom + tall]):
        recipe = _pad_as_set(recipe, transform, sides)
    recipe = recipe.crop(Y, height, None if recipe.height > height else 0)
    return recipe.crop(X, width, None if recipe.width > width else 0)


def _movable(recipe: Recipe, transform: Any) -> Recipe:
    subclass = recipe.is_tensor and type(recipe.table) is not torch.Tensor
    if subclass and _identify(transform)[0] == V1:
        raise Unsupported("a version 1 transform is given a tv_tensors.Image")
    return recipe


def _ints(values: Any, *lengths: int) -> list[int]:
    if type(values) in (tuple, list) and len(values) in lengths and set(map(type, values)) == {int}:
        return list(values)
    raise Unsupported(f"{values!r:.40} is not a size in whole pixels")


def _sides(padding: Any) -> list[int]:
    values = _ints([padding] if type(padding) is int else padding, 1, 2, 4)
    return values * (4 // len(values))


def _pad_as_set(recipe: Recipe, transform: Any, sides: list[int]) -> Recipe:
    fill = transform.fill
    if _identify(transform)[0] == V2:
        fill = transform._fill.get(type(recipe.table), transform._fill.get("others"))
    return _pad(recipe, transform, sides, fill, transform.padding_mode)


def _pad(recipe: Recipe, transform: Any, sides: list[int], fill: Any, mode: str) -> Recipe:
    version = _identify(transform)[0]
    pad = sys.modules[f"{version}.functional"].pad
    pad_right = partial(pad, padding=[0, 0, 1, 0], fill=fill, padding_mode=mode)
    return recipe.pad(sides, mode, pad_right, f"{version}.pad{_key([fill, mode])}")
