"""MONAI: the deterministic start of a `Compose`, as one operation, and its `MetaTensor`."""

import os
import sys
import types
from typing import Any

from stoker.ops import op
from stoker.ops.libraries.conditions import has_suffix, refuse_own_methods, versions
from stoker.ops.objects import objects
from stoker.ops.op import Effect
from stoker.state.kinds import ATOMS

_TRAITS = "monai.transforms.traits"
_LOADERS = ("LoadImage", "LoadImaged")
_DETERMINISTIC = {
    *("EnsureChannelFirst", "AsChannelLast", "EnsureType", "ToTensor", "CastToType", "SqueezeDim"),
    *("ScaleIntensity", "ScaleIntensityRange", "ScaleIntensityRangePercentiles", "ShiftIntensity"),
    *("NormalizeIntensity", "ThresholdIntensity", "GaussianSmooth", "AsDiscrete", "Transpose"),
    *("Orientation", "Spacing", "Resize", "Flip", "Rotate90", "RepeatChannel", "CropForeground"),
    *("SpatialPad", "BorderPad", "DivisiblePad", "SpatialCrop", "CenterSpatialCrop"),
    *("ResizeWithPadOrCrop", "ConvertToMultiChannelBasedOnBratsClasses", "FgBgToIndices"),
    *("ConcatItems", "DeleteItems", "SelectItems", "CopyItems", "MapLabelValue"),
}
# Each of these is one file, with no header or data beside it.
_SUFFIXES = ".nii .nii.gz .mha .npy .png .jpg .jpeg .bmp"


def _is_stock(transform: Any, names: Any) -> bool:
    cls = type(transform)
    is_named = cls.__name__ in names or cls.__name__.removesuffix("d") in names
    return is_named and cls.__module__.startswith("monai.transforms.")


def deterministic_count(transforms: Any) -> int:
    """How many of the first transforms are loaders, and then others that draw nothing."""
    count = 0
    for names in (_LOADERS, _DETERMINISTIC):
        while count < len(transforms) and _is_stock(transforms[count], names):
            count += 1
        if not count:
            break
    return count


def _files(data: Any, transforms: Any, *_: Any) -> list[Any]:
    loaders = [each for each in transforms if _is_stock(each, _LOADERS)]
    keys = [key for each in loaders for key in getattr(each, "keys", ())]
    named = [data[key] for key in keys if key in data] if type(data) is dict else [data]
    return [path for each in named for path in (each if type(each) in (list, tuple) else [each])]


def _is_names(value: Any) -> bool:
    """Whether it holds no array, which a transform might write to."""
    if type(value) in (dict, list, tuple):
        return all(map(_is_names, value.values() if type(value) is dict else value))
    return type(value) in ATOMS or isinstance(value, os.PathLike)


def _loads_files(
    data: Any, transforms: Any, start: int = 0, end: Any = None, **options: Any
) -> bool:
    is_whole = (
        type(transforms) in (list, tuple) and type(start) is int and start == 0 and end is None
    )
    is_usual = is_whole and not any(map(options.get, _UNUSUAL))
    if not (is_usual and options.get("lazy", False) is False and _is_names(data)):
        return False
    paths = _files(data, transforms[: deterministic_count(transforms)])
    has_files = all(has_suffix(path, _SUFFIXES) and str(path)[0] != "~" for path in paths)
    return bool(deterministic_count(transforms) and paths and has_files)


_UNUSUAL = ("overrides", "threading", "log_stats", "unpack_items")


def _draws_first(data: Any, transforms: Any, start: int = 0, **_: Any) -> bool:
    is_usual = type(transforms) in (list, tuple) and type(start) is int
    return is_usual and _has_random(transforms[start : start + 1])


def _has_random(transforms: Any = None) -> bool:
    return type(transforms) in (list, tuple) and not all(map(_is_not_random, map(type, transforms)))


def random_transform(transforms: Any) -> None:
    """Its records tell a recorded run that the sample will draw, before any file is read."""


def deterministic_start(data: Any, transforms: Any, map_items: Any) -> Any:
    return sys.modules["monai.transforms.compose"].execute_compose(data, transforms, map_items)


def _in_two_parts(data: Any, transforms: Any, map_items: Any = True, **_: Any) -> Any:
    from monai.transforms.compose import execute_compose

    count = deterministic_count(transforms)
    random_transform(transforms)
    data = deterministic_start(data, transforms[:count], map_items)
    if count == len(transforms):
        return data
    return execute_compose(data, transforms=transforms, start=count, map_items=map_items)


def _is_not_random(cls: type) -> bool:
    return not issubclass(cls, getattr(sys.modules.get(_TRAITS), "RandomizableTrait", ()))


def _state(transform: Any) -> object:
    """Its `id` counts, as MONAI notes that in each result, to invert the transform later."""
    refuse_own_methods(transform)
    own = {name: _named(each) for name, each in vars(transform).items() if name != "_tracing"}
    # The property would set the attribute.
    by_default = os.environ.get("MONAI_TRACE_TRANSFORM", "1") != "0"
    return id(transform), getattr(vars(transform).get("_tracing"), "value", by_default), own


def _reader_state(reader: Any) -> object:
    """It notes the files of each call, for that call alone."""
    refuse_own_methods(reader)
    return {name: each for name, each in vars(reader).items() if name != "filenames"}


def _named(value: Any) -> Any:
    """MONAI's own functions, such as the default test for the foreground, stand as their names."""
    if type(value) is not types.FunctionType or value.__closure__:
        return value
    home = str(value.__globals__.get("__name__"))
    return (home, value.__qualname__) if home.startswith("monai.") else value


def _settings() -> tuple[object, ...]:
    tracks = sys.modules["monai.data.meta_obj"].get_track_meta()
    return tracks, *versions("monai nibabel itk pillow scipy")()


def _join(cls: Any, parts: Any) -> Any:
    tensor = parts[0].as_subclass(cls)
    vars(tensor).update(parts[1])
    return tensor


objects("monai.transforms.transform.Transform", covers=_is_not_random, state=_state)
objects("monai.data.image_reader.ImageReader", state=_reader_state)
objects(
    "monai.data.meta_tensor.MetaTensor",
    split=lambda tensor: (tensor.as_tensor(), dict(vars(tensor))),
    join=_join,
)

_FILE = "saved(numpy.save, '.npy', floats)"
_LOAD = "monai.transforms.LoadImage(ensure_channel_first=True)"
_OPTIONS = "map_items=True, unpack_items=False, lazy=False, overrides=None, threading=False"
_COMPOSE = {"traced": False, "aliases": True}
op.function(
    "monai.transforms.compose",
    "execute_compose",
    f"{_FILE}, transforms=[{_LOAD}], start=0, end=None, {_OPTIONS}, log_stats=False",
    effect=Effect.READ,
    when=_loads_files,
    polyfill=_in_two_parts,
    **_COMPOSE,
)
op.function(
    "monai.transforms.compose",
    "execute_compose",
    f"tensor, transforms=[monai.transforms.RandFlip()], start=0, end=None, "
    f"{_OPTIONS}, log_stats=False",
    effect=Effect.DRAW,
    when=_draws_first,
    **_COMPOSE,
)
_OF_TYPES = {"traced": False, "access": op.Access.ENTRIES}
op.function(__name__, "deterministic_count", "[]", **_OF_TYPES)
_RANDOM = "[monai.transforms.RandFlip()]"
op.function(
    __name__, "random_transform", _RANDOM, effect=Effect.DRAW, when=_has_random, **_OF_TYPES
)
op.function(__name__, "random_transform", "[]", **_OF_TYPES)
op.function(
    __name__,
    "deterministic_start",
    f"{_FILE}, [{_LOAD}], True",
    traced=False,
    effect=Effect.READ,
    files=_files,
    settings=_settings,
    threaded=True,
)
