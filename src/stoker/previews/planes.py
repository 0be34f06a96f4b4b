"""Guesses from an array's shape which of its axes are height, width, colour and class."""

from itertools import product
from typing import NamedTuple

import numpy as np

from stoker.previews.fields import Array, finite_range

_LEAST_SIDE, _MOST_COLUMNS, _MOST_ROWS = 8, 4, 4


class Planes(NamedTuple):
    """The parts of one sample's array that are drawn."""

    rows: list[list[Array]]  # each is (height, width, channels)
    grid: tuple[int, ...]  # the array's shape without its colours, with height and width last
    axes: str  # how they were read
    chosen: str  # the slices or frames, if there are any

    @property
    def range(self) -> tuple[float, float]:
        lows, highs = zip(*map(finite_range, self.all), strict=True)
        return min(lows), max(highs)

    @property
    def all(self) -> list[Array]:
        return [plane for row in self.rows for plane in row]


def image_planes(array: Array) -> Planes | None:
    names = _Axes(array)
    shape = names.array.shape
    colour = None
    if len(shape) >= 3:
        # Four planes of other numbers than bytes are more often bands or MRI sequences.
        has_alpha = array.dtype == np.uint8 and len(shape) == 3
        if shape[-3] == 3 or (shape[0] == 4 and has_alpha and shape[-1] != 3):
            colour = len(shape) - 3
        elif shape[-1] == 3 or (shape[-1] == 4 and has_alpha):
            colour = len(shape) - 1
        elif len(shape) == 4 and shape[0] == 3:
            colour = 0
    if colour is None:
        return _planes(names, names.array[..., None], "slice")
    names.call(colour, "RGB" if shape[colour] == 3 else "RGBA")
    return _planes(names, np.moveaxis(names.array, colour, -1), "frame")


def mask_planes(array: Array, image_grid: tuple[int, ...] | None) -> Planes | None:
    """A mask with a layer for each class or object becomes one of numbers."""
    names = _Axes(array)
    labels = names.array
    axis = _layer_axis(labels, image_grid)
    if axis is not None:
        layers = np.moveaxis(labels, axis, 0) != 0
        is_one_hot = bool((layers.sum(0, dtype=np.int32) == 1).all())
        names.call(axis, "class" if is_one_hot else "layer")
        labels = np.zeros(layers.shape[1:], np.int32)
        for number, layer in enumerate(layers, 0 if is_one_hot else 1):
            labels[layer] = number
    return _planes(names, labels[..., None], "slice")


def _layer_axis(mask: Array, image_grid: tuple[int, ...] | None) -> int | None:
    if mask.ndim < 3 or (mask.size and (mask.min() < 0 or mask.max() > 1)):
        return None
    ends = (0, mask.ndim - 1)
    for axis in ends:
        if mask.size and (mask.sum(axis, dtype=np.float32) == 1).all():
            return axis

    def covers_image(shape: tuple[int, ...]) -> bool:
        return sorted(shape) == sorted((image_grid or ())[-len(shape) :])

    if mask.ndim == 3 and covers_image(mask.shape):
        return None
    return next((n for n in ends if covers_image(mask.shape[:n] + mask.shape[n + 1 :])), None)


class _Axes:
    """An array without its axes of length 1, and the names that its axes are given."""

    def __init__(self, array: Array) -> None:
        self.array = array.squeeze()
        self.names = ["1" if side == 1 else "" for side in array.shape]

    def call(self, axis: int, name: str) -> None:
        """`axis` counts only those that have no name yet."""
        self.names[[n for n, given in enumerate(self.names) if not given][axis]] = name


def _planes(names: _Axes, array: Array, step: str) -> Planes | None:
    """`array` has its channels last. `step` is the word for one plane of a stack."""
    shape = array.shape[:-1]
    if not 2 <= len(shape) <= 4 or not array.size:
        return None
    if len(shape) > 2:
        # NIfTI files have their slices last.
        first, middle, last = shape[-3:]
        is_last = first == middle != last or last < max(_LEAST_SIDE, min(first, middle) / 4)
        if step == "slice" and len(shape) == 3 and (last if is_last else first) <= _MOST_COLUMNS:
            step = "channel"
        names.call(-1 if is_last else -3, step)
        array = np.moveaxis(array, -2, -4) if is_last else array
    *stack, height, width, _ = array.shape
    if min(height, width) < _LEAST_SIDE:
        return None
    names.call(-1, "width")
    names.call(-1, "height")
    if len(stack) == 2:
        names.call(0, "channel")
    axes, grid = f"({', '.join(names.names)})", (*stack, height, width)
    if not stack:
        return Planes([[array]], grid, axes, "")
    # The middle of each part, as a volume's ends are mostly empty.
    parts = np.array_split(np.arange(stack[-1]), min(stack[-1], _MOST_COLUMNS))
    columns = [int(part[len(part) // 2]) for part in parts]
    chosen = f"{step}s {', '.join(map(str, columns))} of {stack[-1]}"
    rows = list(product(*(range(min(count, _MOST_ROWS)) for count in stack[:-1])))
    if len(stack) == 2 and stack[0] > _MOST_ROWS:
        chosen += f", in the first {_MOST_ROWS} of {stack[0]} channels"
    return Planes([[array[(*row, n)] for n in columns] for row in rows], grid, axes, chosen)
