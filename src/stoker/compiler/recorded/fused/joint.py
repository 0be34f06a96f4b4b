"""Fuses the image's conversions at the end of a version 2 `Compose` that has targets too."""

import sys
from typing import Any

from stoker.compiler.recorded.fused.arrays import has_bytes
from stoker.ops.image.rules import V2, altered, identify, is_known
from stoker.ops.values import Family, family_of

# They draw nothing, and what they do to an image does not depend on the other inputs. That is not
# so of a plain tensor, which is left alone if there is an image beside it.
_CONVERSIONS = ("ToImage", "ToDtype", "Normalize")


def is_joint(compose: Any) -> bool:
    is_stock = identify(compose) == (V2, "Compose") and not altered(compose)
    return is_stock and type(compose.transforms) in (list, tuple) and bool(compose.transforms)


def apply_jointly(runtime: Any, compose: Any, inputs: Any) -> Any:
    steps = list(compose.transforms)
    count = len(steps) - _is_one_of(steps[-1], ("ToPureTensor",))
    while count and _is_one_of(steps[count - 1], _CONVERSIONS):
        count -= 1
    inputs = _in_turn(steps[:count], inputs)
    is_usual = type(inputs) is tuple and len(inputs) > 1 and count < len(steps)
    if not is_usual or (corner := _corner_of(inputs[0])) is None:
        return _in_turn(steps[count:], inputs)
    # The library sees to the targets, beside one pixel of the image.
    _, *targets = _in_turn(steps[count:], (corner, *inputs[1:]))
    return runtime.bundle((runtime.fusion.apply(steps[count:], inputs[0]), *targets))


def _in_turn(steps: list[Any], inputs: Any) -> Any:
    for step in steps:
        inputs = step(*inputs)
    return inputs


def _is_one_of(step: Any, names: tuple[str, ...]) -> bool:
    version, name = identify(step)
    is_named = version == V2 and name in names
    return is_named and is_known(step) and not vars(step).get("inplace")


def _corner_of(image: Any) -> Any:
    if not has_bytes(image):
        return None
    if family_of(image) is Family.IMAGE:
        return sys.modules["PIL.Image"].new(image.mode, (1, 1))
    cls = sys.modules["torchvision.tv_tensors"].Image
    return image.data[..., :1, :1].as_subclass(cls) if type(image) is cls else None
