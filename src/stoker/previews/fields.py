"""Gathers each field of some batches: its shape, dtype and range, and its first samples."""

import re
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.previews.batches import Leaf, is_array
from stoker.state.kinds import is_image

Array = NDArray[Any]

_MOST_FIELDS, _MOST_CHARACTERS, _MOST_NUMBERS, _MOST_COPIED = 64, 200, 8, 1 << 24
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


@dataclass
class BatchField:
    """The shape and the range cover whole batches. `samples` holds only those that are shown."""

    name: str
    in_graph: bool = False
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    list_lengths: set[int] = field(default_factory=set)
    dtypes: dict[str, None] = field(default_factory=dict)
    low: float = inf
    high: float = -inf
    nans: int = 0
    infinities: int = 0
    text_lengths: set[int] = field(default_factory=set)
    # Arrays of numbers are NumPy's here, whatever they were.
    samples: dict[int, Any] = field(default_factory=dict)
    by_sample: bool = True  # if not, `samples` holds the first rows of a stack of images
    class_names: dict[int, str] = field(default_factory=dict)  # by the sample's number
    type_name: str = ""  # torchvision's `Mask` and `BoundingBoxes` say what they are
    box_format: str = ""

    def add(self, leaf: Leaf, first: int, wanted: int) -> None:
        """`first` is the number of the batch's first sample."""
        for value in leaf.stored:
            self._measure(value)
        if leaf.is_list:
            self.list_lengths.add(len(leaf.stored))
        samples, whole = leaf.samples, leaf.stored[0]
        if samples is None and not first and is_array(whole) and whole.ndim >= 4:
            samples, self.by_sample = whole, False
        elif not self.by_sample:
            return
        for number in range(0 if samples is None else min(len(samples), wanted - first)):
            self.samples[first + number] = _kept(samples[number])

    def _measure(self, value: Any) -> None:
        if isinstance(value, torch.Tensor) and value.is_nested:
            for part in value.unbind():
                self._measure(part)
            return
        self.dtypes[_dtype_of(value)] = None
        if isinstance(value, torch.Tensor):
            self.type_name = type(value).__name__
            self.box_format = getattr(getattr(value, "format", None), "name", "")
            if value.layout != torch.strided:
                self.shapes.add(tuple(value.shape))
                self._measure_range(_numbers(value.to_sparse_coo().coalesce().values()))
                return
        numbers = _numbers(value)
        if isinstance(value, (str, bytes)):
            self.text_lengths.add(len(value))
        elif is_array(value) or numbers is not None:
            self.shapes.add(tuple(value.shape if numbers is None else numbers.shape))
        elif isinstance(value, (list, tuple)):
            self.shapes.add((len(value),))
        self._measure_range(numbers)

    def _measure_range(self, numbers: Array | None) -> None:
        if numbers is None or not numbers.size:
            return
        if numbers.dtype.kind == "c":
            numbers = np.abs(numbers)
        if numbers.dtype.kind == "f":
            self.nans += int(np.count_nonzero(np.isnan(numbers)))
            self.infinities += int(np.count_nonzero(np.isinf(numbers)))
        low, high = finite_range(numbers)
        self.low, self.high = min(self.low, low), max(self.high, high)

    @property
    def key(self) -> str:
        """Its key or attribute, such as `image`, or else its whole name."""
        found = re.search(r"(?:\['(\w+)'\]|\.(\w+))(?:\[[ij]\])?$", self.name)
        return (found[1] or found[2]) if found else self.name

    @property
    def arrays(self) -> dict[int, Array]:
        return {n: each for n, each in self.samples.items() if isinstance(each, np.ndarray)}

    @property
    def shape(self) -> str:
        ranks = sorted({len(shape) for shape in self.shapes})
        texts = (_shape_text([s for s in self.shapes if len(s) == rank]) for rank in ranks)
        text = " or ".join(texts)
        if not self.list_lengths:
            return text
        count = _span(self.list_lengths)
        return f"list of {count}" + (f", each {text}" if any(self.shapes) else "")

    @property
    def dtype(self) -> str:
        return ", ".join(list(self.dtypes)[:4])

    @property
    def range(self) -> str:
        parts = []
        if ends := range_text(self.low, self.high):
            parts.append(ends + " in magnitude" * ("complex" in self.dtype))
        if self.text_lengths:
            parts.append(f"length {_span(self.text_lengths)}")
        parts += [f"{self.nans:,} NaN"] * bool(self.nans)
        parts += [f"{self.infinities:,} infinite"] * bool(self.infinities)
        return ", ".join(parts)


class BatchFields:
    """The fields of the batches that have been added."""

    def __init__(self, wanted: int) -> None:
        self.by_name: dict[str, BatchField] = {}
        self.left_out: set[str] = set()
        self.batches = self.samples = self.largest_batch = 0
        self._wanted = wanted

    def add(self, count: int, leaves: list[Leaf]) -> None:
        for leaf in leaves:
            if leaf.name not in self.by_name and len(self.by_name) == _MOST_FIELDS:
                self.left_out.add(leaf.name)
                continue
            found = self.by_name.setdefault(leaf.name, BatchField(leaf.name, leaf.in_graph))
            found.add(leaf, self.samples, self._wanted)
        self.batches += 1
        self.largest_batch = max(self.largest_batch, count)
        self.samples = min(self.samples + count, self._wanted)


def finite_range(numbers: Array) -> tuple[float, float]:
    """Without a finite value, the lower end is above the upper."""
    if numbers.dtype.kind != "f":
        return int(numbers.min()), int(numbers.max())
    finite = np.isfinite(numbers)
    low, high = numbers.min(where=finite, initial=inf), numbers.max(where=finite, initial=-inf)
    return float(low), float(high)


def range_text(low: float, high: float) -> str:
    return f"{number_text(low)} to {number_text(high)}" if low <= high else ""


def value_text(value: Any) -> str:
    """A sample's value, cut short."""
    if isinstance(value, str):
        return shortened(value, _MOST_CHARACTERS)
    if not isinstance(value, np.ndarray):
        return shortened(reprlib.repr(value), _MOST_CHARACTERS)
    first = ", ".join(number_text(each.item()) for each in value.flat[:_MOST_NUMBERS])
    if not value.ndim:
        return first
    if value.ndim == 1 and value.size <= _MOST_NUMBERS:
        return f"[{first}]"
    return f"shape {value.shape}: {first or 'empty'}{', …' * (value.size > _MOST_NUMBERS)}"


def number_text(number: complex) -> str:
    if isinstance(number, int):
        return str(number)
    return (
        f"{number:.0f}"
        if isinstance(number, float) and 1e3 < abs(number) < 1e9
        else f"{number:.4g}"
    )


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _kept(value: Any) -> Any:
    if (numbers := _numbers(value)) is not None:
        # A Dataset may fill the same array again for its next sample.
        return numbers.copy() if numbers.size <= _MOST_COPIED else numbers
    if isinstance(value, torch.Tensor):
        return "a nested tensor" if value.is_nested else f"a tensor of shape {tuple(value.shape)}"
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def _numbers(value: Any) -> Array | None:
    """The value as an array, if it holds only numbers."""
    if isinstance(value, torch.Tensor):
        if value.is_meta or value.is_nested or value.layout != torch.strided:
            return None
        tensor = value.as_subclass(torch.Tensor).detach().cpu()
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        elif tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
            tensor = tensor.float()
        return tensor.numpy(force=True)
    is_flat = isinstance(value, (list, tuple)) and all(isinstance(v, Number) for v in value)
    if is_flat or is_image(value) or isinstance(value, (np.ndarray, np.generic, Number)):
        array = np.asarray(value)
        return array if array.dtype.kind in "biufc" else None
    return None


def _dtype_of(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        sparse = "" if value.layout == torch.strided else "sparse "
        return f"{sparse}{dtype}" + ("" if value.is_cpu else f" on {value.device}")
    if isinstance(value, (np.ndarray, np.generic)):
        return f"NumPy {value.dtype.name}"
    if is_image(value):
        return f"PIL {value.mode}"
    return "None" if value is None else type(value).__name__


def _shape_text(shapes: Sequence[tuple[int, ...]]) -> str:
    sides = [_span(side) for side in zip(*shapes, strict=True)]
    return f"({', '.join(sides)}{',' * (len(sides) == 1)})"


def _span(numbers: Iterable[int]) -> str:
    low, *rest = sorted(set(numbers))
    return f"{low}..{rest[-1]}" if rest else str(low)
