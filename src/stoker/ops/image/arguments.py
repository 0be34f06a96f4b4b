"""Checks the numbers that Pillow's functions are given, and packs them as a step's fields."""

import math
import struct
from collections.abc import Sequence
from typing import Any

from stoker.errors import Unsupported

# Sums and products of numbers up to this cannot overflow a float32.
LARGEST = 1e9
# Pillow leaves fixed point at 32768. Just below that, its int32 sums could overflow.
_FIXED_POINT_LIMIT = 32000


def float64s(*numbers: float) -> Any:
    return memoryview(struct.pack(f"{len(numbers)}d", *numbers)).cast("q")


def float32s(*numbers: float) -> Any:
    """Two to a field."""
    return memoryview(struct.pack(f"{len(numbers)}f", *_checked(numbers))).cast("q")


def _checked(numbers: Sequence[float]) -> Sequence[float]:
    if not sum(map(abs, numbers)) < LARGEST:
        raise Unsupported("a number is too large, or is not a number")
    return numbers


def box(edges: Sequence[float], height: int, width: int) -> tuple[Any, Sequence[float]]:
    """A resize's box as fields, and its left, top, width and height, all rounded to float32."""
    if len(edges) != 4:
        raise Unsupported("the box does not have four edges")
    fields = float32s(*edges)
    left, top, right, bottom = struct.unpack("4f", fields)
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        raise Unsupported("the box is empty, or does not fit the image")
    return fields, struct.unpack("4f", float32s(left, top, right - left, bottom - top))


def coefficients(numbers: Sequence[float]) -> list[float]:
    if len(numbers) not in (6, 8):
        raise Unsupported("a transform has six or eight coefficients")
    floats = list(map(float, _checked(numbers)))
    if len(floats) == 8:
        a, b, c, d, e, f, g, h = floats
        terms = (a * e, -a * f * h, -b * d, b * f * g, c * d * h, -c * e * g)
        # Only then can a pixel's place be 0 / 0, for which C defines no result.
        if abs(sum(terms)) <= 1e-12 * sum(map(abs, terms)):
            raise Unsupported("the perspective is singular")
    return floats


def in_fixed_point(numbers: Sequence[float], height: int, width: int) -> Sequence[float]:
    """Coefficients that give, with no rounding, the places that Pillow's 16.16 sums give."""
    result: list[float] = []
    for across, down, start in (numbers[:3], numbers[3:]):
        right, bottom = start + across * width, start + down * height
        corners = (start, right, bottom, right + down * height, across, down)
        if max(map(abs, corners)) >= _FIXED_POINT_LIMIT:
            raise Unsupported("the transform reaches too far for fixed point")
        exact = (across, down, start + across * 0.5 + down * 0.5)
        across, down, centre = [math.floor(each * 65536 + 0.5) / 65536 for each in exact]
        result += (across, down, centre - across * 0.5 - down * 0.5)
    return result
