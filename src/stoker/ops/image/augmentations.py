"""Rules for the transforms that resize, recolour, erase or branch."""

import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from stoker.errors import Unsupported
from stoker.kernels import layout
from stoker.kernels.layout import X, Y
from stoker.ops.image.program import ImageProgram
from stoker.ops.image.rules import BOTH, V1, V2, RuleKind, rule, version_of, whole_numbers

_FILTERS = {
    "nearest": layout.NEAREST,
    "bilinear": layout.BILINEAR,
    "bicubic": layout.BICUBIC,
    "lanczos": layout.LANCZOS,
    "box": layout.BOX,
    "hamming": layout.HAMMING,
}
_ATTEMPTS = 10

T = TypeVar("T")


def _once(read: Callable[[Any], T]) -> Callable[[Any], T]:
    """Rules are given private copies of transforms, so their parameters need checking only once."""

    def remembered(transform: Any) -> T:
        state = transform.__dict__
        if read not in state:
            state[read] = read(transform)
        return state[read]  # type: ignore[no-any-return]

    return remembered


@_once
def _filter(transform: Any) -> int:
    mode = transform.interpolation
    if type(mode) is int and mode in _FILTERS.values():
        return mode
    if type(mode) is sys.modules[V1].InterpolationMode:
        mode = mode._value_
    elif version_of(transform) == V1:
        mode = None
    kind = _FILTERS.get("nearest" if mode == "nearest-exact" else mode)
    if kind is None:
        raise Unsupported("its interpolation is not one of Pillow's filters")
    return kind


def _span(values: Any, least: float = -math.inf, most: float = math.inf) -> Any:
    numbers = type(values) in (tuple, list) and {int, float}.issuperset(map(type, values))
    if not (numbers and len(values) == 2 and least <= values[0] <= values[1] <= min(most, 1e9)):
        raise Unsupported(f"{values!r:.40} is not a range of plain numbers")
    return values


@_once
def _box_ranges(transform: Any) -> tuple[Any, Any]:
    """Those of a box's share of the area, and of the log of its sides' ratio."""
    logs = vars(transform).get("_log_ratio")
    if logs is None:
        logs = torch.tensor(_span(transform.ratio, 1e-9), dtype=torch.float32).log()
    return _span(transform.scale, 0), _span(logs.tolist())


@_once
def _two_sides(transform: Any) -> list[int]:
    return whole_numbers(transform.size, 2)


@_once
def _jitter_ranges(transform: Any) -> list[Any]:
    spans = (transform.brightness, transform.contrast, transform.saturation)
    hue = None if transform.hue is None else _span(transform.hue, -0.5, 0.5)
    return [*(None if span is None else _span(span, 0) for span in spans), hue]


def _resizer(program: ImageProgram, transform: Any) -> Callable[[int, int, int], ImageProgram]:
    if program.converted and transform.antialias is not True:
        raise Unsupported("a tensor's resize is compiled only with antialias=True")
    return program.resize_as_torch if program.converted else program.resize


@rule(
    "Resize",
    BOTH,
    *({"size": 9}, {"size": (20, 7)}, {"size": [40], "max_size": 44}),
    *({"size": (11, 35), "interpolation": kind} for kind in (0, 1, 3, 4, 5)),
    knows="size max_size interpolation antialias",
    stage=RuleKind.PILLOW,
    takes_bytes=True,
)
def _resize(program: ImageProgram, transform: Any) -> ImageProgram:
    size, most = transform.size, transform.max_size
    size = whole_numbers([size] if type(size) is int else size, 1, 2)
    if most is not None and (type(most) is not int or len(size) != 1 or most <= size[0]):
        raise Unsupported("max_size does not go with this size")
    if len(size) == 1:
        short, long = sorted((program.height, program.width))
        short, long = size[0], int(size[0] * long / short)
        if most is not None and long > most:
            short, long = int(most * short / long), most
        size = [long, short] if program.width <= program.height else [short, long]
    return _resizer(program, transform)(size[0], size[1], _filter(transform))


@rule(
    "RandomResizedCrop",
    BOTH,
    *({"size": 12}, {"size": (40, 9), "scale": (0.9, 1), "ratio": (2, 3)}),
    *({"size": 33, "interpolation": kind} for kind in (0, 3)),
    knows="size scale ratio _log_ratio interpolation antialias",
    stage=RuleKind.PILLOW,
    takes_bytes=True,
    random=True,
)
def _random_resized_crop(program: ImageProgram, transform: Any) -> ImageProgram:
    size, (scale, logs) = _two_sides(transform), _box_ranges(transform)
    height, width = program.height, program.width
    for _ in range(_ATTEMPTS):
        columns, rows = program.draws.sides(height * width, scale, logs)
        if 0 < columns <= width and 0 < rows <= height:
            program.crop(Y, rows, None).crop(X, columns, None)
            break
    else:
        narrowest, widest = _span(transform.ratio, 1e-9)
        rows = round(width / narrowest) if width / height < narrowest else height
        columns = round(height * widest) if width / height > widest else width
        program.crop(Y, rows, (height - rows) // 2).crop(X, columns, (width - columns) // 2)
    return _resizer(program, transform)(size[0], size[1], _filter(transform))


@rule(
    "Grayscale",
    BOTH,
    {},
    {"num_output_channels": 3},
    knows="num_output_channels",
    stage=RuleKind.PILLOW,
)
def _grayscale(program: ImageProgram, transform: Any) -> ImageProgram:
    channels = transform.num_output_channels
    if type(channels) is not int or channels not in (1, 3):
        raise Unsupported("num_output_channels is not 1 or 3")
    return program.grey(channels)


@rule("RandomGrayscale", BOTH, {"p": 0.5}, knows="p", stage=RuleKind.PILLOW, random=True)
def _random_grayscale(program: ImageProgram, transform: Any) -> ImageProgram:
    return program.grey(program.channels) if program.draws.happens(transform.p) else program


@rule(
    "ColorJitter",
    BOTH,
    {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1},
    *({"contrast": (1.5, 3)}, {"hue": 0.5, "saturation": 2}, {}),
    knows="brightness contrast saturation hue",
    stage=RuleKind.PILLOW,
    random=True,
)
def _color_jitter(program: ImageProgram, transform: Any) -> ImageProgram:
    draws = program.draws
    order = draws.order(4)
    factors = [span and draws.uniform(*span) for span in _jitter_ranges(transform)]
    for kind in order:
        factor = factors[kind]
        if factor is not None and kind < 3:
            program.blend(kind, factor)
        elif factor is not None:
            program.turn_hue(int(factor * 255) & 255)
    return program


def erasing_values(transform: Any, channels: int) -> list[float] | None:
    """One for each channel; None for noise."""
    value = transform.value
    if value is None or value == "random":
        return None
    values = list(value) if type(value) in (tuple, list) else [value]
    if len(values) not in (1, channels) or not {int, float}.issuperset(map(type, values)):
        raise Unsupported("value is not a number, or one for each channel")
    return list(map(float, values)) * (channels // len(values))


@rule(
    "RandomErasing",
    BOTH,
    *({}, {"p": 1, "value": (0.1, 2, 3), "scale": (0.3, 0.9)}, {"value": "random", "p": 0.8}),
    knows="p scale ratio _log_ratio value inplace",
    stage=RuleKind.ERASE,
    random=True,
)
def _random_erasing(program: ImageProgram, transform: Any) -> ImageProgram:
    """`transform.entry` is its value's place in the table; None for noise."""
    draws, height, width = program.draws, program.height, program.width
    for _ in range(_ATTEMPTS if draws.happens(transform.p) else 0):
        rows, columns = draws.sides(height * width, *_box_ranges(transform))
        if rows < height and columns < width:
            value = transform.entry or draws.normal(program.channels, rows, columns)
            top, left = draws.below(height - rows + 1), draws.below(width - columns + 1)
            program.erased += ((value, top, left, rows, columns),)
            break
    return program


def _apply_if(program: ImageProgram, transform: Any, or_equal: bool) -> ImageProgram:
    for step in transform.steps if program.draws.happens(transform.p, or_equal) else ():
        step.apply(program, step.transform)
    return program


@rule("RandomApply", (V1,), knows="transforms p", stage=RuleKind.BRANCH, random=True)
def _random_apply_v1(program: ImageProgram, transform: Any) -> ImageProgram:
    return _apply_if(program, transform, or_equal=True)


@rule("RandomApply", (V2,), knows="transforms p", stage=RuleKind.BRANCH, random=True)
def _random_apply_v2(program: ImageProgram, transform: Any) -> ImageProgram:
    return _apply_if(program, transform, or_equal=False)
