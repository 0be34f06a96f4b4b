"""A chain of image transforms, reduced to moves of coordinates and a table of values.

The table is never computed here. It is the library's own transforms, run on all 256 bytes, so
any chain of per-pixel steps is exact by construction.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch

from stoker.errors import Unsupported
from stoker.kernels import layout
from stoker.ops.image.draws import UNIFORM_STEPS, check_chance, float32
from stoker.ops.image.lookup import LookupTable

PAD_KINDS = {
    "constant": layout.PAD_CONSTANT,
    "edge": layout.PAD_EDGE,
    "reflect": layout.PAD_REFLECT,
    "symmetric": layout.PAD_SYMMETRIC,
}
_KEPT_TABLES = 1024

_tables: dict[tuple[str, ...], Any] = {}


@dataclass(frozen=True)
class Recipe:
    """What becomes of a uint8 PIL image. Each method returns the recipe with one more step."""

    channels: int
    height: int
    width: int
    table: Any  # a PIL image or tensor, one row: the results for bytes 0 to 255, then the fills
    table_key: tuple[str, ...]
    moves: tuple[tuple[int, int, int, int, int], ...] = ()
    moduli: tuple[int, ...] = ()  # one for each word drawn from torch's generator
    fills: int = 0
    hint: tuple[Any, Any] = (0.0, 1.0)  # a mean and std with which a formula may match the table

    @staticmethod
    def start(channels: int, height: int, width: int) -> "Recipe":
        key = (f"{channels} channels, {torch.get_default_dtype()}",)
        return Recipe(channels, height, width, ramp(channels), key)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.table, torch.Tensor)

    @property
    def has_own_bytes(self) -> bool:
        """Whether it is a tensor whose values are still the image's."""
        is_bytes = self.is_tensor and self.table.dtype == torch.uint8
        return is_bytes and self.table.tolist() == [[list(range(256))]] * self.channels

    @cached_property
    def as_codes(self) -> "Recipe | None":
        """The same moves, giving the bytes whose entries in the table are the values."""
        entries = self.table[:, 0].as_subclass(torch.Tensor).clone().contiguous()
        bits = entries.view(torch.uint8).view(self.channels, 256 + self.fills, -1)
        equal = (bits[:, 256:, None] == bits[:, None, :256]).all(-1)
        if not equal.any(-1).all():
            return None
        fills = equal.to(torch.uint8).argmax(-1)
        table = torch.cat([torch.arange(256).expand(self.channels, -1), fills], 1)
        key = ("codes", str(self.channels), str(fills.tolist()))
        return replace(self, table=table.to(torch.uint8)[:, None], table_key=key)

    def writing(self, dtype: torch.dtype | None) -> "Recipe":
        """Itself, or `as_codes` for an output of bytes."""
        recipe = self if dtype is None or dtype == self.table.dtype else self.as_codes
        assert recipe
        return recipe

    def code_table(self) -> LookupTable | None:
        """What turns the bytes of `as_codes` into the values; None if that saves nothing."""
        if self.table.itemsize == 1 or self.as_codes is None:
            return None
        return LookupTable(self.table[:, 0, :256].T[:, :, None, None])

    def map_values(self, function: Callable[[Any], Any], key: str, extra: int = 0) -> "Recipe":
        """Apply a per-pixel library function, which `key` identifies with all its parameters."""
        table_key = (*self.table_key, key)
        table = _tables.get(table_key)
        if table is None:
            try:
                table = function(self.table.clone() if self.is_tensor else self.table.copy())
            except Exception as error:
                raise Unsupported(f"it fails on this image: {error}") from None
            shape = (self.channels, 1, 256 + self.fills + extra)
            if isinstance(table, torch.Tensor) and (table.shape != shape or table.itemsize > 8):
                raise Unsupported("it changes the number of channels, or is too wide a type")
            if len(_tables) >= _KEPT_TABLES:
                _tables.clear()
            _tables[table_key] = table
        return replace(self, table=table, table_key=table_key)

    def pad(
        self, sides: list[int], mode: str, pad_right: Callable[[Any], Any], key: str
    ) -> "Recipe":
        """Pad left, top, right and bottom. `pad_right` is the library's pad by one column."""
        left, top, right, bottom = sides
        check_padding(self.height, self.width, sides, mode)
        padded = self.map_values(pad_right, key, extra=1)
        if mode == "constant":
            padded = replace(padded, fills=self.fills + 1)
        else:
            padded = self
            if self.is_tensor and self.table.itemsize > 2 and not self.table.is_floating_point():
                raise Unsupported("torchvision pads wide integers through float32")
        kind = PAD_KINDS[mode]
        return replace(
            padded,
            height=self.height + top + bottom,
            width=self.width + left + right,
            moves=(
                *self.moves,
                (kind, layout.Y, top, self.height, self.fills),
                (kind, layout.X, left, self.width, self.fills),
            ),
        )

    def crop(self, axis: int, size: int, start: int | None) -> "Recipe":
        """Keep `size` pixels from `start`, or from a place that `torch.randint` draws."""
        room = self._length(axis) - size
        if size < 1 or room < 0:
            raise Unsupported("the crop does not fit the image")
        move, moduli = (layout.SHIFT, axis, start or 0, 0, 0), self.moduli
        if start is None:
            move, moduli = (
                (layout.RANDOM_SHIFT, axis, len(moduli), room + 1, 0),
                (*moduli, room + 1),
            )
        height, width = (size, self.width) if axis == layout.Y else (self.height, size)
        return replace(self, height=height, width=width, moves=(*self.moves, move), moduli=moduli)

    def flip(self, axis: int, chance: Any) -> "Recipe":
        """Flip if `torch.rand(1) < chance`."""
        check_chance(chance)
        if torch.get_default_dtype() != torch.float32:
            raise Unsupported("its draw is compiled for a default dtype of float32 only")
        below = math.ceil(float32(chance) * UNIFORM_STEPS)
        move = (layout.RANDOM_FLIP, axis, len(self.moduli), below, self._length(axis))
        return replace(self, moves=(*self.moves, move), moduli=(*self.moduli, UNIFORM_STEPS))

    def _length(self, axis: int) -> int:
        return self.height if axis == layout.Y else self.width


def check_padding(height: int, width: int, sides: list[int], mode: str) -> None:
    if min(sides) < 0 or mode not in PAD_KINDS:
        raise Unsupported("negative padding and unknown modes are not compiled")
    spare = min(width - max(sides[::2]), height - max(sides[1::2]))
    if mode not in ("constant", "edge") and spare < 1:
        raise Unsupported("the padding is as large as the image")


@cache
def ramp(channels: int) -> Any:
    """A PIL image of one row, with each of the 256 bytes in every channel."""
    from PIL import Image

    values = bytes(value for value in range(256) for _ in range(channels))
    return Image.frombytes("L" if channels == 1 else "RGB", (256, 1), values)
