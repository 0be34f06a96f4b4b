"""The table of transforms that compile, and how a transform is matched with its rule.

To add one, register a rule with the attributes that it knows, and examples of its arguments. The
tests run every example against the plain path.
"""

import enum
import sys
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch

from stoker.adapters.torch import CALL_HOOKS, SUBMODULES, global_hook_count
from stoker.adapters.torchvision import v2_change
from stoker.errors import Unsupported
from stoker.ops import op
from stoker.ops.op import TABLE, BatchRule, Effect, Form, Op
from stoker.patches import patch_in, patch_on
from stoker.state.kinds import per_class

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"
BOTH = (V1, V2)

# The modules whose functions the transforms and readers call.
_V2_PARTS = ("", "._geometry", "._misc", "._type_conversion", "._color", "._augment")
_FUNCTIONAL = (
    *(f"{V1}.{name}" for name in ("functional", "_functional_pil", "_functional_tensor")),
    *(f"{V2}.functional{name}" for name in _V2_PARTS),
    *("torchvision.datasets.folder", "torchvision.io.image"),
)
_PILLOW_CLASSES = {
    "Image": "Image",
    "ImageFile": "ImageFile",
    "ImageFilter": "BuiltinFilter",
    "JpegImagePlugin": "JpegImageFile",
    "PngImagePlugin": "PngImageFile",
}
_PILLOW_MODULES = (*_PILLOW_CLASSES, "ImageOps", "ImageEnhance")
# The filter that sharpening blends with.
_SMOOTH = ((3, 3), 13, 0, (1, 1, 1, 1, 5, 1, 1, 1, 1))
_TORCH_CHAINS = (torch.nn.Sequential, torch.nn.Identity)
MODULE_STATE = frozenset(vars(torch.nn.Module()))
# A parameter with more numbers than this is not one for each channel or side.
_MAX_NUMBERS = 256

Apply = Callable[[Any, Any], Any]


class RuleKind(enum.Enum):
    VALUES = enum.auto()  # maps each value alone; the rule takes a Recipe
    MOVES = enum.auto()  # moves pixels; the rule takes a Recipe or an ImageProgram
    # The rules of these take an ImageProgram.
    PILLOW = enum.auto()  # compiled for PIL images only, as tensors get other arithmetic
    ERASE = enum.auto()
    BRANCH = enum.auto()


@dataclass(frozen=True)
class ImageRule:
    apply: Apply
    stage: RuleKind
    random: bool
    takes_bytes: bool  # in version 2, a PILLOW rule takes tensors of bytes too
    attributes: frozenset[str]  # those that it knows: a transform with any other is not covered


def rule(
    name: str,
    versions: tuple[str, ...],
    *examples: dict[str, Any],
    knows: str = "",
    stage: RuleKind = RuleKind.VALUES,
    random: bool = False,
    takes_bytes: bool = False,
    batch: BatchRule | None = None,
) -> Callable[[Apply], Apply]:
    """Record a transform. `knows` names its attributes, in either version."""
    texts = [", ".join(f"{n}={v!r}" for n, v in each.items()) for each in examples or ({},)]
    effect = Effect.DRAW if random else Effect.PURE

    def register(apply: Apply) -> Apply:
        image = ImageRule(apply, stage, random, takes_bytes, MODULE_STATE.union(knows.split()))
        for version in versions:
            traits: dict[str, Any] = {"image": image, "batch": batch, "unless": library_change}
            traits["per_value"] = stage is RuleKind.VALUES
            op.transform(version, name, *texts, effect=effect, settings=_pillow_version, **traits)
        return apply

    return register


def _pillow_version() -> tuple[object, ...]:
    return (sys.modules["PIL"].__version__,)


def transform_record(transform: object) -> Op | None:
    version, name = identify(transform)
    records = TABLE.get((Form.TRANSFORM, name), ())
    return next((each for each in records if each.target == f"{version}.{name}"), None)


def rule_for(transform: Any) -> ImageRule:
    record = transform_record(transform)
    found = record.image if record else None
    if found is None:
        raise Unsupported("no rule covers it")
    if reason := altered(transform):
        raise Unsupported(reason)
    if not found.attributes.issuperset(vars(transform)):
        unknown = min(vars(transform).keys() - found.attributes)
        raise Unsupported(f"its rule does not know the attribute {unknown!r}")
    if found.stage is RuleKind.BRANCH and not all(map(is_known, branch_of(transform))):
        raise Unsupported("no rule covers a transform inside it")
    return found


def is_known(transform: Any) -> bool:
    return not why_unknown(transform)


def why_unknown(transform: Any) -> str:
    try:
        rule_for(transform)
    except Unsupported as reason:
        return str(reason)
    return ""


def branch_of(transform: Any) -> list[Any]:
    parts = transform.transforms
    if type(parts) not in (list, tuple, torch.nn.ModuleList) or not all(map(callable, parts)):
        raise Unsupported("its transforms are not in a list")
    return [leaf for part in parts for leaf in flatten(part)]


def name_of(transform: Any) -> str:
    return str(getattr(transform, "__name__", type(transform).__name__))


def version_of(transform: Any) -> str:
    return V2 if type(transform).__module__.startswith(V2) else V1


def whole_numbers(values: Any, *lengths: int) -> list[int]:
    if type(values) in (tuple, list) and len(values) in lengths and set(map(type, values)) == {int}:
        return list(values)
    raise Unsupported(f"{values!r:.40} is not a size in whole pixels")


def flatten(transform: Any) -> list[Any]:
    """The transforms that `transform` applies in turn, with every `Compose` opened."""
    if transform is None:
        return []
    if type(transform) in _TORCH_CHAINS and _is_untouched(transform):
        return [leaf for part in vars(transform)[SUBMODULES].values() for leaf in flatten(part)]
    if identify(transform)[1] == "Compose" and not altered(transform):
        parts = transform.transforms
        if type(parts) in (list, tuple) and parts and all(map(callable, parts)):
            return [leaf for part in parts for leaf in flatten(part)]
    return [transform]


def chains_in(transform: Any) -> list[Any]:
    """Every `Compose` and `Sequential` that `flatten` opens, and their lists of steps."""
    if transform is None or any(leaf is transform for leaf in flatten(transform)):
        return []
    own = vars(transform)
    parts = own["transforms"] if "transforms" in own else own[SUBMODULES]
    inner = parts.values() if isinstance(parts, dict) else parts
    return [transform, parts, *(each for part in inner for each in chains_in(part))]


def chain_holders(chain: Any) -> list[Any]:
    """The dicts and lists whose entries decide what `flatten` and `altered` say of it."""
    state = vars(chain)
    inner = state[SUBMODULES].values() if type(chain) in _TORCH_CHAINS else state.get("transforms")
    holders = [state, *map(state.get, ("transforms", SUBMODULES, *CALL_HOOKS))]
    for part in inner or ():
        if type(part) in _TORCH_CHAINS or identify(part)[1] == "Compose":
            holders += chain_holders(part)
    return holders


def _is_untouched(module: torch.nn.Module) -> bool:
    patched = "forward" in vars(module) or patch_in(type(module))
    return not (patched or altered(module)) and None not in vars(module)[SUBMODULES].values()


def library_change() -> str | None:
    """Why torchvision's transforms may not behave as written; None if they will."""
    for name in _FUNCTIONAL:
        if name in sys.modules and (patch := patch_in(sys.modules[name])):
            return f"{patch} is patched"
    if global_hook_count():
        return "a global module hook is registered"
    return v2_change() or pillow_change()


def pillow_change() -> str | None:
    owners: list[Any] = [sys.modules.get(f"PIL.{name}") for name in _PILLOW_MODULES]
    owners += [getattr(sys.modules.get(f"PIL.{m}"), c, None) for m, c in _PILLOW_CLASSES.items()]
    patch = next(filter(None, (patch_in(owner) for owner in owners if owner)), None)
    if (filters := sys.modules.get("PIL.ImageFilter")) and filters.SMOOTH.filterargs != _SMOOTH:
        patch = "ImageFilter.SMOOTH"
    return patch and f"{patch} is patched"


def identify(transform: Any) -> tuple[str, str]:
    return _identify_class(type(transform))


@per_class
def _identify_class(cls: type) -> tuple[str, str]:
    for version in BOTH if str(cls.__module__).startswith(V1) else ():
        found = getattr(sys.modules.get(version), cls.__name__, None)
        if found is cls and cls.__module__.startswith(version):
            return version, cls.__name__
    return "", ""


def altered(transform: Any) -> str | None:
    if patch := patch_on(transform):
        return f"{patch} is patched"
    state = vars(transform)
    if any(map(state.get, CALL_HOOKS)):
        return "it has a hook"
    return None


def spelled(value: Any) -> str:
    """Spell out a parameter exactly, so that equal keys mean equal behaviour."""
    if value is None or type(value) in (bool, int, float, str, torch.dtype):
        return repr(value)
    if isinstance(value, (type, np.number, enum.Enum)):
        return f"{type(value)}{value!r}"
    if type(value) in (tuple, list) and len(value) <= _MAX_NUMBERS:
        return f"{type(value).__name__}({','.join(map(spelled, value))})"
    if type(value) is dict:
        return f"dict({','.join(map(spelled, value.items()))})"
    is_array = type(value) is np.ndarray or (
        type(value) is torch.Tensor and not value.requires_grad
    )
    if is_array and prod(value.shape) <= _MAX_NUMBERS:
        return f"{value.dtype}{spelled(value.tolist())}"
    raise Unsupported(f"a parameter is a {type(value).__name__}, and not a few numbers")
