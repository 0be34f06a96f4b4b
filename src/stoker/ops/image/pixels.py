"""Lays a recipe out as the arguments of the `pixels` kernel."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch

from stoker.kernels import layout
from stoker.kernels.native import kernels
from stoker.kernels.wrappers import Pixels
from stoker.ops.image.recipe import Recipe

_KEPT_VALUES = 256
# How the bytes may have been scaled: divided by 255, multiplied by its inverse, or not at all.
_INVERSE = float(np.float32(1 / 255))
_SCALES = ((_INVERSE, 1 / 255 - _INVERSE), (_INVERSE, 0.0), (1.0, 0.0))

_values: dict[tuple[str, ...], tuple[bytes, bytes | None]] = {}


def pixels_kernel(
    recipe: Recipe, count: int, strides: Sequence[int], out_strides: Sequence[int]
) -> Pixels:
    """Strides are in elements: (image,) channel, y, x."""
    values = _values.get(recipe.table_key)
    if values is None:
        if len(_values) >= _KEPT_VALUES:
            _values.clear()
        values = _values[recipe.table_key] = _table_and_formula(recipe)
    table, formula = values
    use_formula = formula is not None and out_strides[2] == 1
    header = _header(recipe, count, strides, out_strides, use_formula)
    return Pixels(header, table, formula or bytes(4 * layout.FORMULA_FIELDS * recipe.channels))


def _header(
    recipe: Recipe, count: int, source: Sequence[int], out: Sequence[int], use_formula: bool
) -> bytes:
    """`source` and `out` are strides."""
    height, width = recipe.height, recipe.width
    if not recipe.moves and source[2] == width * source[3] and out[1] == width * out[2]:
        height, width = 1, height * width
    size = recipe.table.itemsize if recipe.is_tensor else 1
    fields = [count, *source, recipe.channels, height, width, *(stride * size for stride in out)]
    fields += [size, 256 + recipe.fills, use_formula, len(recipe.moves)]
    return array("q", fields + [field for move in recipe.moves for field in move]).tobytes()


def _table_and_formula(recipe: Recipe) -> tuple[bytes, bytes | None]:
    if not recipe.is_tensor:
        return b"".join(band.tobytes() for band in recipe.table.split()), None
    values = torch.empty(recipe.table.shape, dtype=recipe.table.dtype).copy_(recipe.table)
    table = values.view(torch.uint8).numpy().tobytes()
    if values.dtype == torch.float32 and kernels.has_fma:
        for scale in _SCALES:
            formula = _formula(recipe, scale)
            if _results(recipe, table, formula) == values[..., :256].numpy().tobytes():
                return table, formula
    return table, None


def _formula(recipe: Recipe, scale: tuple[float, float]) -> bytes:
    constants = np.empty((recipe.channels, layout.FORMULA_FIELDS), np.float32)
    with np.errstate(all="ignore"):
        constants[:, :2] = scale
        constants[:, 2], constants[:, 3] = recipe.hint
        constants[:, 4] = 1 / constants[:, 3]
    return constants.tobytes()


def _results(recipe: Recipe, table: bytes, formula: bytes) -> bytes:
    """What the kernel's arithmetic makes of every byte. It is used only if that is the table."""
    ramp = Recipe(recipe.channels, 1, 256, recipe.table, recipe.table_key, fills=recipe.fills)
    header = _header(ramp, 1, (0, 0, 256, 1), (256, 256, 1), use_formula=True)
    out = np.zeros((recipe.channels, 256), np.float32)
    Pixels(header, table, formula).convert(bytes(range(256)), out)
    return out.tobytes()
