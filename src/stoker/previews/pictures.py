"""Paints a sample's planes, side by side, as one PNG file."""

import colorsys
import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from stoker.previews.drawings import Drawing
from stoker.previews.fields import Array
from stoker.previews.scales import BrightnessScale, between

Colour = tuple[int, int, int]

_LONGEST_SIDE, _PIXELS_IN_A_PAGE, _GAP = 160, 2_500_000, 2
_MOST_READ = 1024  # rows or columns of a plane
_MAGENTA, _WAVE, _BOX = (255, 0, 255), (59, 130, 210), (0, 255, 100)
# From quiet to loud, growing brighter all the way.
_HEAT = np.array([(8, 8, 30), (40, 50, 130), (20, 140, 140), (150, 200, 70), (255, 250, 190)])
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Png(NamedTuple):
    data: bytes
    width: int
    height: int


def side_for(drawings: list[Drawing]) -> int:
    """The longer side of one plane, which shrinks so that a page's size has a bound."""
    count = sum(len(planes.all) for each in drawings for planes in each.planes.values())
    return min(_LONGEST_SIDE, int((_PIXELS_IN_A_PAGE / max(count, 1)) ** 0.5))


def class_colour(label: int) -> Colour:
    """The same in every preview. Neighbouring numbers get hues that are far apart."""
    if label == 0:
        return (0, 0, 0)
    if label == 255 or label < 0:  # the numbers that losses are told to ignore
        return (255, 255, 255) if label == 255 else (150, 150, 150)
    hue, shade = (label - 1) * _GOLDEN_RATIO % 1, label // 4 % 3
    red, green, blue = colorsys.hsv_to_rgb(hue, (0.75, 0.9, 0.45)[shade], (0.95, 0.7, 0.9)[shade])
    return round(red * 255), round(green * 255), round(blue * 255)


def paint(drawing: Drawing, number: int, side: int) -> Png:
    planes = drawing.planes[number]
    size = _size(drawing, planes.grid, side)
    scale = between(*planes.range) if drawing.scale.is_own_range else drawing.scale
    rows, columns = len(planes.rows), len(planes.rows[0])
    step_x, step_y = (each + _GAP for each in size)
    sheet = Image.new("RGBA", (columns * step_x - _GAP, rows * step_y - _GAP))
    for row, column in np.ndindex(rows, columns):
        # Values that are not finite, or are huge, are dealt with after the arithmetic.
        with np.errstate(all="ignore"):
            tile = _tile(drawing.kind, scale, planes.rows[row][column], size)
        for box in drawing.boxes.get(number, ()):
            if np.isfinite(box).all():
                corners = np.sort(box.clip(-1, 2).reshape(2, 2), axis=0) * size
                ImageDraw.Draw(tile).rectangle(corners.ravel().tolist(), outline=_BOX)
        sheet.paste(tile, (column * step_x, row * step_y))
    file = io.BytesIO()
    sheet.save(file, "PNG")
    return Png(file.getvalue(), *sheet.size)


def _size(drawing: Drawing, grid: tuple[int, ...], side: int) -> tuple[int, int]:
    if drawing.kind in ("waveform", "spectrogram"):
        return side * 13 // 8, side // 2 if drawing.kind == "waveform" else side * 3 // 5
    height, width = grid[-2:]
    # Small images need less room, and so does each plane of a stack.
    if len(grid) > 2 or max(height, width) <= 64:
        side = side * 3 // 5
    factor = side / max(height, width)
    return max(round(width * factor), side // 8, 1), max(round(height * factor), side // 8, 1)


def _tile(kind: str, scale: BrightnessScale, plane: Array, size: tuple[int, int]) -> Image.Image:
    if kind == "waveform":
        return _wave(scale, plane, size)
    if kind == "mask":
        return _classes(plane[..., 0], size)
    thinned = plane[:: -(-plane.shape[0] // _MOST_READ), :: -(-plane.shape[1] // _MOST_READ)]
    levels = np.nan_to_num(scale.apply(thinned)[..., :3]).clip(0, 1)
    if kind == "spectrogram":
        stops = np.linspace(0, 1, len(_HEAT))
        colours = np.dstack([np.interp(levels[..., 0], stops, channel) for channel in _HEAT.T])
    else:
        colours = np.broadcast_to(levels * 255, (*thinned.shape[:2], 3))
    # Enlarged pixels stay squares, and reduced ones are averaged.
    tile = Image.fromarray(colours.round().astype(np.uint8)).resize(size, Image.Resampling.BOX)
    bad = ~np.isfinite(plane).all(-1)
    if bad.any():
        share = Image.fromarray(bad.astype(np.float32)).resize(size, Image.Resampling.BOX)
        tile.paste(_MAGENTA, mask=Image.fromarray(np.asarray(share) > 0))
    return tile


def _classes(labels: Array, size: tuple[int, int]) -> Image.Image:
    rows, columns = (
        ((np.arange(count) + 0.5) * length / count).astype(int)
        for count, length in zip(size[::-1], labels.shape, strict=True)
    )
    found, places = np.unique(labels[np.ix_(rows, columns)], return_inverse=True)
    colours = np.array([class_colour(int(label)) for label in found], np.uint8)
    return Image.fromarray(colours[places.reshape(size[::-1])])


def _wave(scale: BrightnessScale, wave: Array, size: tuple[int, int]) -> Image.Image:
    """Each column of pixels spans the lowest and the highest value in its stretch of time."""
    width, height = size
    starts = np.arange(width) * len(wave) // width
    low, high = (scale.apply(f.reduceat(wave, starts)) for f in (np.minimum, np.maximum))
    tile = Image.new("RGBA", size, (128, 128, 128, 30))
    pen = ImageDraw.Draw(tile)
    for x, ends in enumerate(zip(low, high, strict=True)):
        if np.isfinite(ends).all():
            pen.line([(x, round((1 - end) * (height - 1))) for end in ends], _WAVE)
        else:
            pen.line([(x, 0), (x, height)], _MAGENTA)
    return tile
