"""Chooses how a field's values become brightness, and says how in a sentence.

That a Dataset holds a mean and a std does not show that it used them on this field. So each pair
is tried on the values, and counts only if it gives pixels back.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.previews.fields import Array, BatchField, number_text, shortened
from stoker.state.reach import Reach

# The second pair is that of Hugging Face's image processors.
_ATTRIBUTES = (("mean", "std"), ("image_mean", "image_std"))


class Normalisation(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    path: str  # of the object that holds them

    def __str__(self) -> str:
        mean, std = (", ".join(map(number_text, each)) for each in (self.mean, self.std))
        return f"mean ({mean}) and std ({std}) of {shortened(self.path, 100)}"


class BrightnessScale(NamedTuple):
    """`values * factor + offset` is 0 for black and 1 for white."""

    factor: Any
    offset: Any
    text: str
    is_undone: bool = False
    is_logarithmic: bool = False
    is_own_range: bool = False  # each sample is scaled by `between`, with its own ends

    def apply(self, values: Array) -> Array:
        """`values` has its channels last."""
        values = values.astype(np.float64)
        if self.is_logarithmic:
            values = np.log10(np.maximum(values, np.finfo(np.float64).tiny))
        return values * self.factor + self.offset  # type: ignore[no-any-return]


class _Fit(NamedTuple):
    whole: float  # the share of the values that come back as whole 8-bit pixels
    white: int
    normalisation: Normalisation


def normalisations_in(reach: Reach) -> list[Normalisation]:
    """The different pairs of mean and std that the loader's objects hold."""
    found: dict[object, Normalisation] = {}
    for path, attributes in _attributes_in(reach):
        for names in _ATTRIBUTES:
            mean, std = (_channel_values(attributes.get(name)) for name in names)
            if mean and std and all(std):
                found.setdefault((mean, std), Normalisation(mean, std, path))
    return list(found.values())


def _attributes_in(reach: Reach) -> Iterator[tuple[str, Any]]:
    for path, attributes in reach.namespaces:
        # A torch module keeps its tensors apart.
        yield path, {**attributes.get("_buffers", {}), **attributes}
    # The walk lists some objects' attributes one by one, such as those of Albumentations.
    for each in reach.variables:
        if each.name in ("mean", "image_mean") and "." in each.path:
            yield each.path.rpartition(".")[0], each.namespace


def _channel_values(value: Any) -> tuple[float, ...]:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        is_readable = 0 < np.prod(value.shape) <= 4 and not getattr(value, "is_meta", False)
        value = value.flatten().tolist() if is_readable else None
    values = value if isinstance(value, (list, tuple)) else [value]
    if len(values) <= 4 and all(isinstance(each, (int, float, np.number)) for each in values):
        # As 32-bit numbers, so that a tensor and the list that it was made from are equal.
        return tuple(np.float32(values).tolist())  # type: ignore[arg-type]
    return ()


def scale_for(field: BatchField, pixels: Array, known: list[Normalisation]) -> BrightnessScale:
    """`pixels` is a selection of the field's finite values, with a column for each channel."""
    if pixels.dtype == np.uint8:
        return BrightnessScale(1 / 255, 0, "The values are unchanged: 0 is black and 255 white.")
    is_unit = field.low >= 0 and field.high <= 1
    usable = known if pixels.dtype.kind == "f" and pixels.size else []
    fits = [fit for each in usable if (fit := _fit(each, pixels.astype(np.float64), is_unit))]
    best = max(fits, default=None)
    if best and (best.whole > 0.6 or len(fits) == 1):
        return _undoing(best)
    if is_unit and field.high > 0.5:
        return BrightnessScale(1, 0, "The values are unchanged: 0 is black and 1 white.")
    if fits:
        why = "Several pairs of mean and std could have been used, so none was undone."
    elif usable:
        why = f"Undoing the {usable[0]} does not give pixels, so it was not done."
    else:
        why = "No mean and std were found." if pixels.dtype.kind == "f" else ""
    # Not the field's range: one bright scan would leave all the others black.
    text = f"{why} Each picture is scaled by its own range, which is given below it."
    return BrightnessScale(1, 0, text.strip(), is_own_range=True)


def between(low: float, high: float, text: str = "") -> BrightnessScale:
    if low >= high:
        return BrightnessScale(0, 0.5 if low == high != 0 else 0, text)
    # Halved, as the difference of two large numbers may overflow.
    factor = 0.5 / (high / 2 - low / 2)
    return BrightnessScale(factor, -low * factor, text)


def by_decibels(field: BatchField) -> BrightnessScale:
    text = f"On a log scale, from {field.high / 1e8:.4g} (darkest) to {field.high:.4g} (brightest)."
    return BrightnessScale(1 / 8, 1 - np.log10(field.high) / 8, text, is_logarithmic=True)


def _fit(normalisation: Normalisation, pixels: Array, is_unit: bool) -> _Fit | None:
    mean, std = np.array(normalisation.mean), np.array(normalisation.std)
    if not {len(mean), len(std)} <= {1, pixels.shape[1]}:
        return None
    undone = pixels * std + mean
    expects_bytes = max(*mean, *std) > 2
    white = 255 if expects_bytes or np.median(undone) > 2 else 1
    levels = undone * (255 / white)
    whole = _whole_share(levels)
    # Erasing, noise and bicubic resizing leave a few values outside.
    if np.mean((levels > -3) & (levels < 258)) < 0.9:
        return None
    # Values that look like pixels already may never have been normalised.
    if is_unit or (white == 255 and not expects_bytes):
        unchanged = _whole_share(pixels * (255 if is_unit else 1))
        if whole < 0.999 or unchanged >= whole:
            return None
    return _Fit(whole, white, normalisation)


def _whole_share(levels: Array) -> float:
    return float(np.mean(np.abs(levels - levels.round()) < 0.1))


def _undoing(fit: _Fit) -> BrightnessScale:
    found, white = fit.normalisation, fit.white
    if fit.whole >= 0.999:
        text = f"Normalising is undone with the {found}, which gives whole 8-bit pixels back."
    else:
        text = (
            f"Normalising is undone with the {found}. That is likely right, but not confirmed: "
            "the results are in the range of pixels, but not all are whole 8-bit values."
        )
    if white == 255 and max(*found.mean, *found.std) <= 2:
        text += " They suit pixels from 0 to 1, but were applied to pixels from 0 to 255."
    return BrightnessScale(np.array(found.std) / white, np.array(found.mean) / white, text, True)
