"""Reads rows and cells where a pandas frame keeps them, so that a write to it shows at once."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from stoker.adapters.pandas import Source, arrow_array
from stoker.compiler.batching import EXACT_IN_FLOAT64
from stoker.errors import FallBack
from stoker.kernels.wrappers import Gather
from stoker.memory.strides import copy_with_strides

# Rows are gathered this much at a time, so that they are cast while in the processor's cache.
_CHUNK_BYTES = 1 << 19
# From this many strings on, one call of Arrow's takes less time than a look-up for each.
_MANY = 32


class Cast(NamedTuple):
    dtype: Any
    # Outside these, a value is an error, or its result depends on the library's way of casting.
    bounds: tuple[int, int] | None

    def __call__(self, values: Any) -> Any:
        bounds = self.bounds
        if bounds and not bounds[0] <= values.min().item() <= values.max().item() <= bounds[1]:
            raise FallBack
        return values.astype(self.dtype)


def casts_for(dtype: Any, steps: Iterable[Any]) -> list[Cast]:
    """Casts between numbers that do what `steps` do, where a step may be to Python objects."""
    casts, boxed = [], False
    for step in (dtype, *steps):
        if not isinstance(step, np.dtype) or step.kind not in "biufO" or not step.isnative:
            raise ValueError("it is not a plain number")
        if step.kind != "O" and step != dtype:
            if boxed and np.float16 in (step, dtype):
                raise ValueError("a NaN's bits may change on the way")
            bounds = None
            if step.kind in "iu" and (boxed or dtype.kind == "f") and not np.can_cast(dtype, step):
                bounds = (np.iinfo(step).min, np.iinfo(step).max)
            elif boxed and step == np.float32 and dtype.kind in "iu" and dtype.itemsize == 8:
                # An object may go through Python's float, and be rounded twice.
                bounds = (-EXACT_IN_FLOAT64, EXACT_IN_FLOAT64)
            casts.append(Cast(step, bounds))
            dtype = step
        boxed = step.kind == "O"
    return casts


class _Group:
    """Columns of one dtype and one stride. The kernel takes them as the pieces of one row."""

    def __init__(self, sources: list[Source], places: list[int], steps: Iterable[Any]) -> None:
        first = sources[0][0]
        self.sources, self.dtype, self.casts = sources, first.dtype, casts_for(first.dtype, steps)
        if first.dtype.hasobject:
            raise ValueError("a column holds objects")
        in_a_run = places[-1] - places[0] == len(places) - 1
        self.places = slice(places[0], places[-1] + 1) if in_a_run else np.array(places)
        blocks = {id(block): block for block, _ in sources}
        starts = {key: block.ctypes.data for key, block in blocks.items()}
        addresses = [starts[id(b)] + (place or 0) * b.strides[0] for b, place in sources]
        offsets, size = np.array(addresses, np.int64) - addresses[0], first.itemsize
        if (np.diff(offsets) == size).all():
            offsets, size = offsets[:1], size * len(offsets)
        count, step = first.shape[-1], first.strides[-1]
        self._gather = Gather(addresses[0], count, step, offsets.tobytes(), size)

    def gather(self, positions: Any) -> Any:
        values = np.empty((len(positions), len(self.sources)), self.dtype)
        if not self._gather.into(values, positions):
            raise FallBack
        return self.cast(values)

    def cast(self, values: Any) -> Any:
        for cast in self.casts:
            values = cast(values)
        return values


class Row:
    """Some numeric columns of one row, as an array that has been through the dtypes of `steps`."""

    def __init__(self, sources: list[Source], steps: tuple[Any, ...], stride: int) -> None:
        """`stride` is that of the array which pandas gives for a row."""
        alike: dict[Any, list[int]] = {}
        for place, (block, _) in enumerate(sources):
            if type(block) is not np.ndarray or block.ndim != 2:
                raise ValueError("a column is not a plain array")
            alike.setdefault((block.dtype, block.strides[-1]), []).append(place)
        self._groups = [_Group([sources[p] for p in ps], ps, steps) for ps in alike.values()]
        self._width, self._dtype = len(sources), steps[-1]
        widest = 2 * self._dtype.itemsize
        self._stride = max(-widest, min(stride, widest))
        self._chunk = max(_CHUNK_BYTES // (8 * max(self._width, 1)), 1)

    def __call__(self, position: int) -> Any:
        """It needs no kernel, as those may not be built when a plan is made."""
        row = np.empty(self._width, self._dtype)
        for group in self._groups:
            cells = [block[place, position] for block, place in group.sources]
            try:
                row[group.places] = group.cast(np.array(cells, group.dtype))
            except FallBack:
                raise ValueError("a value does not convert") from None
        # torch refuses a row that runs backwards, so the plan must see that it does.
        return copy_with_strides(row, [self._stride]) if self._stride < 0 else row

    def each(self, positions: Any) -> list[Any]:
        """The rows one by one, with gaps if pandas leaves any: a sum depends on those."""
        rows = self.take(positions)
        if self._stride not in (0, rows.itemsize):
            rows = copy_with_strides(rows, (self._width * abs(self._stride), self._stride))
        return list(rows)

    def take(self, positions: Any) -> Any:
        if len(self._groups) == 1 and len(positions) <= self._chunk:
            return self._groups[0].gather(positions)
        rows = np.empty((len(positions), self._width), self._dtype)
        for start in range(0, len(positions), self._chunk):
            part = slice(start, start + self._chunk)
            for group in self._groups:
                rows[part, group.places] = group.gather(positions[part])
        return rows


class Text:
    """A cell of a column of strings."""

    def __init__(self, column: Any) -> None:
        self._column = column

    def __call__(self, position: int) -> Any:
        # A write gives the column another Arrow array, so that is never kept.
        held = arrow_array(self._column)
        text = None if held is None else held[position].as_py()
        return self._column[position] if text is None else text

    def take(self, positions: Any) -> list[Any]:
        # Arrow would join several chunks for each call.
        held = arrow_array(self._column) if len(positions) >= _MANY else None
        if held is not None and held.num_chunks == 1 and positions.min() >= 0:
            texts: list[Any] = held.chunk(0).take(positions).to_pylist()
            if None not in texts:
                return texts
        return list(map(self, positions.tolist()))


class Position:
    """Where a label lies in an index that has each label once."""

    def __init__(self, labels: Any) -> None:
        self._labels, self._length = labels, len(labels)
        # Whether the labels are 0, 1, 2 and so on.
        self.counts = bool(
            labels.dtype.kind == "i"
            and (labels[0], labels[-1]) == (0, self._length - 1)
            and labels.is_monotonic_increasing
        )

    def __call__(self, label: Any) -> int:
        if self.counts and type(label) is int and 0 <= label < self._length:
            return label
        return self._labels.get_loc(label)  # type: ignore[no-any-return]
