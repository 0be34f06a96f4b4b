"""Makes one call of an Albumentations `Compose`, with less Python around its OpenCV calls.

Every number is drawn by the transform's own code, in the library's order, and masks, boxes and
keypoints go through the library's own functions. `libraries/albumentations.py` says when.
"""

import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np

from stoker.state.kinds import per_class

# Takes an operation's name, its pixels, and a function that gives its result and the library's.
Check = Callable[[str, int, Callable[[], tuple[Any, Any]]], bool]
# Takes the transform, the image and the parameters. None leaves the image to the library.
Rule = Callable[[Any, Any, dict[str, Any]], Any]

TAKES_NOTES = ("replay_mode", "deterministic", "save_applied_params")
CROPS = ("RandomResizedCrop", "RandomSizedCrop")
SCALINGS = ("Normalize", "ToFloat")
DROPOUT = "albumentations.augmentations.dropout.functional"
# The library skips a warp that is within 1e-5 of the identity.
_CLEARLY_MOVED = 1e-3


def _warped(step: Any, image: Any, params: dict[str, Any]) -> Any:
    matrix, (height, width) = params["matrix"][:2], params["output_shape"][:2]
    is_moved = any(abs(each) > _CLEARLY_MOVED for each in matrix[:, 2].tolist())
    if not (is_moved and type(height) is type(width) is int and image.shape[2:] == (3,)):
        return None
    fill = [step.fill] * 3 if isinstance(step.fill, float) else step.fill
    return sys.modules["cv2"].warpAffine(
        image, matrix, (width, height), None, step.interpolation, step.border_mode, fill
    )


def _cut_out(step: Any, image: Any, params: dict[str, Any]) -> Any:
    """The library makes a generator for each call, which a constant fill never uses."""
    if isinstance(step.fill, str) or not params["holes"].size:
        return None
    return sys.modules[DROPOUT].cutout(image, params["holes"], step.fill, None)


RULES: dict[str, Rule] = {"Affine": _warped, "ShiftScaleRotate": _warped, "CoarseDropout": _cut_out}


def is_stock(step: Any, names: Any) -> bool:
    """Whether it is one of these classes of the library's, with none of its methods replaced."""
    cls = type(step)
    if (
        cls.__name__ not in names
        or vars(sys.modules["albumentations"]).get(cls.__name__) is not cls
    ):
        return False
    own = vars(step)
    # A shallow copy still calls the methods of the original.
    is_own = own["_key2func"].get("image") == MethodType(cls.apply, step)
    return is_own and _methods_of(cls).isdisjoint(own) and not any(map(own.get, TAKES_NOTES))


@per_class
def _methods_of(cls: type) -> frozenset[str]:
    return frozenset(name for name in dir(cls) if callable(getattr(cls, name, None)))


class ComposeCall:
    """It is made in two halves, so that the caller can crop an image that lies in the cache."""

    def __init__(self, check: Check, compose: Any, others: dict[str, Any]) -> None:
        self._check, self._compose, self._data = check, compose, {"image": None, **others}
        self._done = 0  # the transforms that have run
        self._is_cropped = False

    def first_crop(self, shape: tuple[int, ...]) -> tuple[Any, Any, int] | None:
        """The box, size and interpolation of a random crop that the caller must now make."""
        steps = self._compose.transforms
        if not (steps and is_stock(step := steps[0], CROPS) and step.p >= 1):
            return None
        # Only the shape is looked at.
        self._begin(np.ndarray(shape, np.uint8, b"\0", 0, (0,) * len(shape)))
        left, top, right, bottom = box = self._draw(step)["crop_coords"]
        self._is_cropped = True
        return box, step.size, _interpolation_for(step, (bottom - top, right - left))

    def finish(self, image: Any) -> tuple[dict[str, Any], Any]:
        """The library's result, and the settings for `converted` if its image still needs that."""
        compose, settings = self._compose, None
        if self._is_cropped:
            self._end_step(compose.transforms[0], image)
        else:
            self._begin(image)
        while self._done < len(steps := compose.transforms):
            step, image = steps[self._done], self._data.get("image")
            is_array = type(image) is np.ndarray
            if settings or (is_array and (settings := _conversions(steps[self._done :]))):
                self._draw(step)
                self._end_step(step, image)
            elif is_array and is_stock(step, RULES):
                self._by_rule(step, np.ascontiguousarray(image))
            else:
                self._advance(step(**self._data))
        return compose.postprocess(self._data), settings

    def _begin(self, image: Any) -> None:
        self._data["image"] = image
        self._compose.py_random.random()  # for its `p`, which is 1
        self._compose.preprocess(self._data)

    def _draw(self, step: Any) -> dict[str, Any]:
        step.params = {}
        params = step.update_transform_params(params=step.get_params(), data=self._data)
        params.update(step.get_params_dependent_on_data(params=params, data=self._data))
        step.params = params
        return params  # type: ignore[no-any-return]

    def _by_rule(self, step: Any, image: Any) -> None:
        step.params, name = {}, type(step).__name__
        if not step.should_apply(force_apply=False):
            return self._advance(self._data)
        params = self._draw(step)

        def by_library() -> Any:
            return np.ascontiguousarray(step.apply(image, **params))

        made = RULES[name](step, image, params)
        is_right = made is not None and self._check(name, image.size, lambda: (made, by_library()))
        return self._end_step(step, made if is_right else by_library())

    def _end_step(self, step: Any, image: Any) -> None:
        """Apply it to all but the image."""
        data = self._data
        if len(data) > 1:
            data = step.apply_with_params(step.params, **{**data, "image": None})
        data["image"] = image
        self._advance(data)

    def _advance(self, data: dict[str, Any]) -> None:
        self._data = self._compose.check_data_post_transform(data)
        self._done += 1


def _conversions(steps: list[Any]) -> tuple[Any, Any, bool] | None:
    """The settings for `converted`, if that is all that these last steps do to the image."""
    if len(steps) > 2 or not is_stock(steps[0], SCALINGS):
        return None
    own, as_tensor = vars(steps[0]), len(steps) == 2
    if as_tensor and not (is_stock(steps[1], ("ToTensorV2",)) and steps[1].p >= 1):
        return None
    if not own["p"] >= 1 or own.get("normalization", "standard") != "standard":
        return None
    return own.get("mean_np"), own.get("denominator", own.get("max_value")), as_tensor


def _interpolation_for(step: Any, shape: tuple[int, int]) -> int:
    is_smaller = shape[0] > step.size[0] or shape[1] > step.size[1]
    by_area = is_smaller and step.area_for_downscale in ("image", "image_mask")
    return int(sys.modules["cv2"].INTER_AREA) if by_area else step.interpolation
