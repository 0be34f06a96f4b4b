"""The `pixels` kernel's maps from output to input coordinates, for a device to gather by."""

import numpy as np
from numpy.typing import NDArray

from stoker.compiler.dataset_plan import Indices
from stoker.kernels import layout
from stoker.ops.image.recipe import Recipe


def coordinates(recipe: Recipe, words: NDArray[np.uint32]) -> tuple[Indices, Indices]:
    """Each sample's y and x map. An entry of -1 - n stands for fill number n."""
    sizes = {layout.Y: recipe.height, layout.X: recipe.width}
    maps = {axis: np.tile(np.arange(size), (words.shape[1], 1)) for axis, size in sizes.items()}
    drawn = words.astype(np.int64)[:, :, None]
    for kind, axis, a, b, c in reversed(recipe.moves):
        places = maps[axis]
        if kind == layout.SHIFT:
            moved = places + a
        elif kind == layout.RANDOM_SHIFT:
            moved = places + drawn[a] % b
        elif kind == layout.RANDOM_FLIP:
            moved = np.where(drawn[a] & 0xFFFFFF < b, c - 1 - places, places)
        else:
            moved = _unpadded(kind, places - a, b, fill=c)
        maps[axis] = np.where(places < 0, places, moved)
    return maps[layout.Y], maps[layout.X]


def _unpadded(kind: int, places: Indices, length: int, fill: int) -> Indices:
    if kind == layout.PAD_EDGE:
        return places.clip(0, length - 1)
    if kind == layout.PAD_CONSTANT:
        return np.where((places < 0) | (places >= length), -1 - fill, places)
    repeat = int(kind == layout.PAD_SYMMETRIC)
    places = np.where(places < 0, -places - repeat, places)
    return np.where(places >= length, 2 * length - 2 + repeat - places, places)
