"""Albumentations: a `Compose` with nothing random, and the calls of a random one."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.errors import Unsupported
from stoker.ops import op
from stoker.ops.compose import CROPS, DROPOUT, RULES, SCALINGS, TAKES_NOTES, Check, ComposeCall
from stoker.ops.libraries.conditions import refuse_own_methods, versions
from stoker.ops.objects import objects
from stoker.ops.op import Effect
from stoker.patches import patch_in

# These records rest on how `Compose` and the transforms are written, and not on their docs.
_VERSIONS = ("2.0.8",)
_RESIZES = ("Resize", "LongestMaxSize", "SmallestMaxSize")
_DETERMINISTIC = (
    *(*_RESIZES, "CenterCrop", "Crop", "PadIfNeeded"),
    *(*SCALINGS, "ToTensorV2"),
)
_GEOMETRY = "albumentations.augmentations.geometric.functional"
_CROPS = "albumentations.augmentations.crops.functional"
# What the transforms call, beyond their own modules.
_MODULES = (
    *(_GEOMETRY, _CROPS, DROPOUT, "albumentations.core.utils"),
    *("albucore.functions", "albucore.utils", "cv2"),
)
_OPTIONS = frozenset({"force_apply", "applied_transforms"})
_UNUSUAL = (*TAKES_NOTES, "processors", "check_each_transform", "_additional_targets")
_NOT_SETTINGS = {"transforms", "params", "seed", "random_generator", "py_random", "_key2func"}


def _fault() -> str | None:
    library = sys.modules["albumentations"]
    if library.__version__ not in _VERSIONS:
        return f"Stoker knows only Albumentations {', '.join(_VERSIONS)}"
    classes = filter(None, map(vars(library).get, ("Compose", *_DETERMINISTIC, *CROPS, *RULES)))
    bases = {base for cls in classes for base in cls.__mro__[:-1]}
    modules = map(sys.modules.get, {*_MODULES, *(base.__module__ for base in bases)})
    patch = next(filter(None, map(patch_in, [*bases, *filter(None, modules)])), None)
    return patch and f"{patch} is patched"


def _always_runs(step: Any, names: tuple[str, ...], unusual: tuple[str, ...] = _UNUSUAL) -> bool:
    """Whether it is one of these classes, with no setting that makes it draw or take notes."""
    cls = type(step)
    if cls.__name__ not in names or not cls.__module__.startswith("albumentations."):
        return False
    own = vars(step)
    if own["p"] != 1 or any(map(own.get, unusual)) or any(map(callable, own.values())):
        return False
    # A shallow copy still calls the methods of the original.
    methods = own.get("_key2func", {}).values()
    is_own = all(getattr(each, "__self__", None) is step for each in methods)
    has_choice = "random" in (own.get("position"), own.get("pad_position"))
    return is_own and not has_choice and type(own.get("max_size")) in (int, type(None))


def _is_deterministic(compose: Any) -> bool:
    is_usual = _always_runs(compose, ("Compose",)) and type(compose.transforms) in (list, tuple)
    return is_usual and all(_always_runs(each, _DETERMINISTIC) for each in compose.transforms)


def _is_fixed(compose: Any, /, *_: object, **data: Any) -> bool:
    """`Normalize` may write to an image of floats."""
    are_arrays = all(type(each) is np.ndarray for each in data.values())
    is_of_bytes = are_arrays and "image" in data and data["image"].dtype == np.uint8
    return is_of_bytes and _is_deterministic(compose)


def _state(compose: Any) -> object:
    if not _is_deterministic(compose):
        raise Unsupported("it draws random numbers (Albumentations)")
    return [_settings_of(each) for each in (compose, *compose.transforms)]


def _settings_of(step: Any) -> list[Any]:
    refuse_own_methods(step)
    own = {name: each for name, each in vars(step).items() if name not in _NOT_SETTINGS}
    values = (str(sorted(each)) if type(each) is set else each for each in own.values())
    return [type(step).__name__, " ".join(own), *values]


def _starts_with_resize(compose: Any, /, *_: object, **data: object) -> bool:
    is_usual = list(data) in (["image"], ["image", "mask"]) and data.get("mask", 0) is not None
    if not (is_usual and _always_runs(compose, ("Compose",)) and compose.transforms):
        return False
    first = compose.transforms[0]
    return _always_runs(first, _RESIZES) and first.area_for_downscale is None


def first_resize(step: Any, shapes: Any) -> tuple[tuple[int, int], dict[str, Any]] | None:
    """The size that the step gives, and the `params` that it notes.

    None unless it would change these arrays, and would then leave its own results as they are.
    """

    def outcome(shape: Any) -> tuple[Any, dict[str, Any]]:
        params = {"shape": shape, **step.get_params_dependent_on_data({"shape": shape}, {})}
        if "scale" not in params:
            return (step.height, step.width), params
        return tuple(max(1, round(side * params["scale"])) for side in shape[:2]), params

    if not all(len(each) in (2, 3) and each[:2] == shapes[0][:2] and all(each) for each in shapes):
        return None
    size, params = outcome(shapes[0])
    return (size, params) if shapes[0][:2] != size == outcome(size)[0] else None


def resized(array: Any, size: tuple[int, int], interpolation: int) -> Any:
    made = sys.modules[_GEOMETRY].resize(np.ascontiguousarray(array), size, interpolation)
    return np.ascontiguousarray(made)


def _resize_first(check: Check, compose: Any, image: Any, mask: Any = None) -> Any:
    """The library then finds the arrays at their size already, and draws as it would have."""
    first, found = compose.transforms[0], None
    if isinstance(image, np.ndarray) and (mask is None or isinstance(mask, np.ndarray)):
        found = first_resize(first, [image.shape] if mask is None else [image.shape, mask.shape])
    params = {}
    # The library raises the same error, after its draw.
    with suppress(Exception):
        if found:
            small = resized(image, found[0], first.interpolation)
            if mask is not None:
                mask = resized(mask, found[0], first.mask_interpolation)
            image, params = small, found[1]
    result = (
        _call(check, compose, image) if mask is None else _call(check, compose, image, mask=mask)
    )
    first.params.update(params)
    return result


def _is_usual_call(compose: Any, /, *_: object, **data: object) -> bool:
    is_usual = _always_runs(compose, ("Compose",), TAKES_NOTES) and _OPTIONS.isdisjoint(data)
    return is_usual and next(iter(data), "") == "image" and type(compose.transforms) is list


def cropped(image: Any, box: Any, size: Any, interpolation: int) -> Any:
    """`RandomResizedCrop`, once it has drawn."""
    crop = sys.modules[_CROPS].crop(np.ascontiguousarray(image), *box)
    return np.ascontiguousarray(sys.modules[_GEOMETRY].resize(crop, size, interpolation))


def converted(image: Any, mean: Any, scale: Any, as_tensor: bool) -> Any:
    """`Normalize`, or `ToFloat` if there is no mean, and then perhaps `ToTensorV2`."""
    library = sys.modules["albucore.functions"]
    image = np.ascontiguousarray(image) if isinstance(image, np.ndarray) else image
    image = (
        library.to_float(image, scale) if mean is None else library.normalize(image, mean, scale)
    )
    image = np.ascontiguousarray(image)
    return sys.modules["albumentations"].ToTensorV2.apply(None, image) if as_tensor else image


def _call(check: Check, compose: Any, /, image: Any, **others: Any) -> Any:
    """The image's first crop and its conversions are made here, where a recorded run sees them."""
    call = ComposeCall(check, compose, others)
    if isinstance(image, np.ndarray) and (crop := call.first_crop(image.shape)):
        image = cropped(image, crop[0], crop[1], crop[2])
    result, settings = call.finish(image)
    if settings is None:
        return result
    return {**result, "image": converted(result["image"], *settings)}


def _settings() -> tuple[object, ...]:
    opencv = sys.modules["cv2"]
    return opencv.__version__, opencv.useOptimized(), *versions("albumentations albucore")()


COMPOSE = objects(
    "albumentations.core.composition.Compose",
    covers=lambda cls: cls.__name__ == "Compose",
    state=_state,
)
_FIXED = "albumentations.Compose([albumentations.Resize(4, 5), albumentations.Normalize()])"
_CALL = f"{_FIXED}, image=pixels, mask=grey"
_DRAW: dict[str, Any] = {"effect": Effect.DRAW, "aliases": True, "settings": _settings}
op.method(COMPOSE, "__call__", _CALL, when=_is_fixed, unless=_fault, ignores_draw=True, **_DRAW)
op.method(
    COMPOSE,
    "__call__",
    _CALL,
    when=_starts_with_resize,
    unless=_fault,
    with_handles=_resize_first,
    **_DRAW,
)
_ANY = f"{_FIXED}, **{{'image': pixels}}"
op.method(
    COMPOSE,
    "__call__",
    _ANY,
    when=_is_usual_call,
    unless=_fault,
    with_handles=_call,
    **_DRAW,
)
op.method(COMPOSE, "__call__", _ANY, **_DRAW)
op.method(COMPOSE, "__len__", _FIXED)
op.function(__name__, "resized", "pixels, (4, 5), 1", traced=False, settings=_settings)
op.function(
    __name__,
    "cropped",
    *("pixels, (1, 2, 6, 7), (4, 4), 1", "pixels, (0, 2, 10, 6), (4, 10), 1"),
    aliases=True,
    borrows=True,
    traced=False,
    settings=_settings,
)
op.function(
    __name__,
    "converted",
    *("pixels, row[:3], row[3:6], True", "grey, None, 255, False"),
    when=lambda image, *_: type(image) is np.ndarray and image.dtype == np.uint8,
    per_value=True,
    traced=False,
    settings=_settings,
)
