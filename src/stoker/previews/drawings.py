"""Decides how each field is drawn, if at all. That is a guess, and the page says so."""

import dataclasses
import re
from typing import Literal

import numpy as np

from stoker.previews.fields import Array, BatchField, range_text
from stoker.previews.planes import Planes, image_planes, mask_planes
from stoker.previews.scales import BrightnessScale, Normalisation, between, by_decibels, scale_for

_MOST_DRAWN, _MOST_BOXES, _VALUES_TESTED = 12, 200, 4096
_LEAST_WAVE, _MOST_WAVES, _MOST_CLASSES_IN_A_SAMPLE = 1000, 8, 64
_COLUMNS_OF_A_TABLE = [(count,) for count in range(3, _MOST_WAVES + 1)]
_USUAL_BANDS = (13, 23, 40, 64, 80, 128)
_MASK_NAME = re.compile(r"mask|label|seg|target|annot|\bgt|_gt", re.IGNORECASE)
_SPECTROGRAM_NAME = re.compile(
    r"spec(?!tral|ies)|(?<![a-z])mel|fbank|mfcc|stft|input_features", re.I
)
_BOX_NAME = re.compile(r"box(es)?\W*$", re.IGNORECASE)


@dataclasses.dataclass
class Drawing:
    field: BatchField
    kind: Literal["image", "mask", "spectrogram", "waveform"]
    planes: dict[int, Planes]  # by the sample's number
    scale: BrightnessScale
    # Corners, as shares of the width and height.
    boxes: dict[int, Array] = dataclasses.field(default_factory=dict)
    boxes_text: str = ""

    @property
    def text(self) -> str:
        axes = " or ".join(list(dict.fromkeys(each.axes for each in self.planes.values()))[:3])
        noun = self.kind if self.kind != "image" else _image_noun(axes.partition(" or ")[0])
        parts = [f"Looks like {'an' if noun == 'image' else 'a'} {noun} with axes {axes}."]
        if "RGBA" in axes:
            parts.append("Transparency is not drawn.")
        if "layer" in axes:
            parts.append("The layers are numbered from 1, and a later one covers an earlier one.")
        parts += [self.scale.text, self.boxes_text]
        if self.field.nans or self.field.infinities:
            parts.append("NaN and infinity are magenta.")
        return " ".join(filter(None, parts))


def drawings_of(
    fields: list[BatchField], normalisations: list[Normalisation], uses_audio: bool
) -> list[Drawing]:
    """Images come before their masks, whatever their order in the batch."""
    drawings: list[Drawing] = []
    for each in sorted(fields, key=_says_mask):
        if len(drawings) == _MOST_DRAWN or each.in_graph or not each.arrays:
            continue
        image = next((drawn for drawn in drawings if drawn.kind == "image"), None)
        found = _waveform(each) or _mask(each, image) or _image(each, normalisations)
        if found and _is_spectrogram(found, uses_audio, is_first=not drawings):
            found = _as_spectrogram(found)
        drawings += [found] if found else []
    if image := next((drawn for drawn in drawings if drawn.kind == "image"), None):
        _add_boxes(image, fields)
    return drawings


def _image_noun(axes: str) -> str:
    return "clip" if "frame" in axes else "volume" if "slice" in axes else "image"


def _says_mask(field: BatchField) -> bool:
    return field.type_name == "Mask" or "bool" in field.dtype or bool(_MASK_NAME.search(field.key))


def _waveform(field: BatchField) -> Drawing | None:
    arrays = {n: np.atleast_2d(each.squeeze()) for n, each in field.arrays.items()}
    arrays = {n: each.T if len(each) > each.shape[-1] else each for n, each in arrays.items()}
    longest = max(arrays.values(), key=np.size)
    # Sound swings to both sides of zero, which a mixture of 1000 labels does not.
    is_sound = (longest.dtype.kind == "f" or longest.dtype == np.int16) and field.low < 0
    # Points and boxes also have a long axis and a short one, but the long one comes first.
    is_table = next(iter(field.arrays.values())).shape[-1:] in _COLUMNS_OF_A_TABLE
    fits = all(each.ndim == 2 and len(each) <= _MOST_WAVES for each in arrays.values())
    if not (is_sound and fits and longest.shape[1] >= _LEAST_WAVE) or is_table:
        return None
    axes = "(time)" if len(longest) == 1 else "(channel, time), in either order"
    planes = {
        n: Planes([[row] for row in a], a.shape, axes, "") for n, a in arrays.items() if a.size
    }
    text = f"Its height spans {range_text(field.low, field.high)}."
    return Drawing(field, "waveform", planes, between(field.low, field.high, text))


def _mask(field: BatchField, image: Drawing | None) -> Drawing | None:
    arrays = field.arrays
    tested = [_selection(each) for each in arrays.values()]
    kind = tested[0].dtype
    if field.nans or field.infinities or kind.kind == "c" or max(-field.low, field.high) >= 2**53:
        return None
    if kind.kind == "f" and not all((each == each.round()).all() for each in tested):
        return None
    has_few_values = max(len(np.unique(each)) for each in tested) <= _MOST_CLASSES_IN_A_SAMPLE
    if kind.kind == "f" or kind.itemsize <= 2:
        # Images have these types too, and an image may be black and white.
        is_mask = has_few_values and (_says_mask(field) or image is not None)
    else:
        is_mask = has_few_values or _says_mask(field)
    if not is_mask and field.type_name != "Mask":
        return None
    planes = {}
    for number, array in arrays.items():
        beside = image.planes.get(number) if image else None
        found = mask_planes(array, beside.grid if beside else None)
        is_layered = found and re.search("class|layer", found.axes)
        if not is_layered and (as_image := image_planes(array)) and "RGB" in as_image.axes:
            return None  # its classes are colours
        if found:
            planes[number] = found
    return Drawing(field, "mask", planes, BrightnessScale(1, 0, "")) if planes else None


def _image(field: BatchField, normalisations: list[Normalisation]) -> Drawing | None:
    arrays = {n: np.abs(a) if a.dtype.kind == "c" else a for n, a in field.arrays.items()}
    planes = {n: found for n, array in arrays.items() if (found := image_planes(array))}
    # Something such as a list of boxes has a picture's shape in only some samples.
    if len(planes) < len(arrays):
        return None
    parts = [plane for each in planes.values() for plane in each.all]
    if len({plane.shape[-1] for plane in parts}) > 1:
        parts = [plane[..., :1] for plane in parts]
        normalisations = [each for each in normalisations if len(each.mean) == len(each.std) == 1]
    pixels = np.concatenate([_selection(plane, plane.shape[-1]) for plane in parts])
    scale = scale_for(field, pixels[np.isfinite(pixels).all(1)], normalisations)
    return Drawing(field, "image", planes, scale)


def _is_spectrogram(drawing: Drawing, uses_audio: bool, is_first: bool) -> bool:
    field, first = drawing.field, next(iter(drawing.planes.values()))
    is_grey = first.all[0].shape[-1] == 1 and first.all[0].dtype.kind == "f"
    if drawing.kind != "image" or not is_grey or first.grid[:-2] not in ((), (2,)):
        return False
    if uses_audio or _SPECTROGRAM_NAME.search(field.name) or "complex" in field.dtype:
        return True
    values = _selection(first.all[0])
    is_long = max(first.grid[-2:]) >= 1.5 * min(first.grid[-2:])
    is_pixels = drawing.scale.is_undone or (values == values.round()).all()
    return is_first and is_long and not is_pixels and max(-field.low, field.high) > 5


def _as_spectrogram(drawing: Drawing) -> Drawing:
    field, planes = drawing.field, {}
    sides = np.array([each.grid[-2:] for each in drawing.planes.values()])
    heights, widths = (len(set(side)) for side in sides.T)
    # Time is the axis whose length varies. If neither does, it is last, as in torchaudio and
    # librosa, unless that is the shorter axis and has a usual number of bands.
    ends_in_bands = sides[0, 1] in _USUAL_BANDS and sides[0, 0] > max(sides[0, 1], 128)
    is_time_first = heights > widths or (heights == widths and ends_in_bands)
    names = "time, frequency" if is_time_first else "frequency, time"
    for number, each in drawing.planes.items():
        rows = [[(p.swapaxes(0, 1) if is_time_first else p)[::-1]] for p in each.all]
        axes = each.axes.replace("height, width", names)
        planes[number] = Planes(rows, each.grid, axes, "")
    values = np.concatenate([_selection(each.all[0]) for each in planes.values()])
    # Powers are mostly far below their peak, and would all be black.
    is_power = field.low >= 0 and np.mean(values < field.high / 100) > 0.5
    text = f"Scaled by the range, {range_text(field.low, field.high) or 'which is empty'}."
    scale = by_decibels(field) if is_power else between(field.low, field.high, text)
    scale = scale._replace(text=f"Time runs to the right, and frequency upwards. {scale.text}")
    return Drawing(field, "spectrogram", planes, scale)


def _add_boxes(image: Drawing, fields: list[BatchField]) -> None:
    for each in fields:
        arrays = {n: a for n, a in each.arrays.items() if a.shape[-1:] == (4,) and a.ndim <= 2}
        is_named = each.type_name == "BoundingBoxes" or _BOX_NAME.search(each.name)
        if not (arrays and is_named and each.by_sample and image.field.by_sample):
            continue
        boxes = {n: a.reshape(-1, 4)[:_MOST_BOXES].astype(np.float64) for n, a in arrays.items()}
        are_corners = each.high > 2 and all((b[:, 2:] >= b[:, :2]).all() for b in boxes.values())
        form = each.box_format or ("XYXY" if are_corners else "")
        if form not in ("XYXY", "XYWH", "CXCYWH"):
            continue
        for number in boxes.keys() & image.planes.keys():
            first, second = np.split(boxes[number], 2, axis=1)
            first = first - second / 2 if form == "CXCYWH" else first
            second = second if form == "XYXY" else first + second
            height, width = image.planes[number].grid[-2:]
            image.boxes[number] = np.hstack([first, second]) / [width, height, width, height]
        how = f"whose format is {form}" if each.box_format else "assumed to be x1, y1, x2, y2"
        image.boxes_text = f"The boxes are {each.name}, {how}."
        return


def _selection(array: Array, channels: int = 1) -> Array:
    """Some of an array's values, from all over it, with a column for each channel."""
    count = array.size // channels
    # An odd step, as one that divides the width would stay in a few columns.
    starts = np.arange(0, count, count // _VALUES_TESTED | 1)
    return array.flat[starts[:, None] * channels + np.arange(channels)]
