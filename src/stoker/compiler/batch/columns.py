"""Writes one field of a traced sample for a whole batch, in the fastest way that is exact."""

from collections.abc import Hashable
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_hexdigest

from stoker.compiler.batch.origins import Origin, origin_of
from stoker.compiler.batch.values import Values
from stoker.compiler.batching import BatchStep, batch_steps, dtype_of
from stoker.compiler.collation.default import stacks_contiguously
from stoker.compiler.dataset_plan import TEXT, Column, InPlace
from stoker.compiler.datasets.rows import scalars_collate
from stoker.compiler.graph import Node
from stoker.compiler.guards import is_small
from stoker.errors import FallBack, Unsupported
from stoker.kernels.wrappers import Call, Pixels, Selection
from stoker.memory.leases import NUMPY_DTYPES, TORCH_DTYPES
from stoker.memory.pages import bytes_at
from stoker.ops.image.lookup import LookupTable
from stoker.ops.image.pixels import pixels_kernel
from stoker.ops.image.recipe import Recipe
from stoker.ops.op import BatchRule

# Steps run on this much at a time, so that what they make stays in the processor's cache.
_CHUNK_BYTES = 1 << 19
_MAX_CHANNELS = 16


class ColumnWriter:
    column: Column
    needs: list[Node]  # the nodes that are evaluated for each sample
    origin: Origin | None = None

    def write(self, values: Values, out: Any, words: int) -> None:
        raise NotImplementedError

    def signature(self) -> Hashable:
        return type(self).__name__, self.column

    def table(self) -> LookupTable | None:
        return None

    def in_place(self, values: Values) -> InPlace | None:
        return None


def column_of(example: Any) -> Column:
    """What torch's collation makes of such samples."""
    dtype, shape = dtype_of(example), tuple(getattr(example, "shape", ()))
    if dtype is None or type(example) is list or 0 in shape:
        raise Unsupported(
            f"a field that is a {type(example).__name__} is collated by torch's own code"
        )
    if isinstance(example, np.generic) and not scalars_collate(dtype):
        raise Unsupported(f"torch does not collate {dtype} scalars as they are")
    if isinstance(example, np.ndarray) and any(
        s < 0 or s % dtype.itemsize for s in example.strides
    ):
        raise Unsupported("torch takes no arrays with these strides")
    if len(shape) > 3 and not stacks_contiguously(torch.as_tensor(example)):
        raise Unsupported("the samples may stack channels-last")
    return Column(type(example).__name__, shape, TORCH_DTYPES.get(dtype, dtype))


def steps_before(node: Node) -> tuple[Node, list[BatchStep]]:
    """Go back from `node` for as long as whole batches can take the steps."""
    steps: list[BatchStep] = []
    while (more := batch_steps(node)) is not None:
        node, steps = node.varying[0], [*more, *steps]
    return node, steps


def writer_for(node: Node, index: Node) -> ColumnWriter:
    if type(node.example) in (str, np.str_):
        return _Texts(node)
    column = column_of(node.example)
    source, steps = steps_before(node)
    origin = origin_of(source, index)
    # Writing the batch copies it anyway, from either library.
    while steps and steps[-1].kind == "same":
        steps.pop()
    if origin is None:
        return _Stacked(source, steps, column)
    view = laid_out(origin.view, steps)
    if view is not None and not any(step.kind == "values" for step in steps):
        return _Gathered(origin, view, column)
    if view is not None and view.dtype == np.uint8:
        try:
            return _LookedUp(origin, view, source, steps, column)
        except (FallBack, ValueError, RuntimeError, TypeError):
            pass
    return _Stepped(origin, steps, column)


def laid_out(view: Any, steps: list[BatchStep]) -> Any:
    """The view after the steps that only rearrange it; None if one of them would copy."""
    for step in steps:
        if step.kind == "layout":
            if not np.may_share_memory(step.apply(view[:1]), view):
                return None
            view = step.apply(view)
    return view


def _through(steps: list[BatchStep], stack: Any) -> Any:
    for step in steps:
        stack = step.apply(stack)
    return stack


def _put(out: torch.Tensor, rows: Any, stack: Any) -> None:
    """`rows` is a slice, an array, or None for all of them."""
    if not isinstance(stack, torch.Tensor):
        array = np.ndarray(out.shape, NUMPY_DTYPES[out.dtype], bytes_at(out.data_ptr(), out.nbytes))
        array[... if rows is None else rows] = stack
    elif rows is None:
        out.copy_(stack)
    else:
        out[rows if type(rows) is slice else torch.from_numpy(rows)] = stack


class _Texts(ColumnWriter):
    def __init__(self, node: Node) -> None:
        self.column, self.needs = TEXT, [node]

    def write(self, values: Values, out: Any, words: int) -> None:
        texts, rows = values.of(self.needs[0]), values.batch.rows
        if not {str, np.str_}.issuperset(map(type, texts)):
            raise FallBack
        for row, text in (
            enumerate(texts) if rows is None else zip(rows.tolist(), texts, strict=True)
        ):
            out[row] = text


class _Stacked(ColumnWriter):
    """Each sample's value is found in Python. The steps after that take the whole batch."""

    def __init__(self, source: Node, steps: list[BatchStep], column: Column) -> None:
        self.column, self.needs, self._steps = column, [source], steps
        self._only_stacks = isinstance(source.example, torch.Tensor) and not steps

    def write(self, values: Values, out: Any, words: int) -> None:
        rows = values.batch.rows
        if self._only_stacks and rows is None:
            values.stack_tensors(self.needs[0], out)
        else:
            _put(out, rows, _through(self._steps, values.stack(self.needs[0])))


class _Stepped(ColumnWriter):
    """A kernel gathers the samples, and the library takes the steps on chunks of them."""

    def __init__(self, origin: Origin, steps: list[BatchStep], column: Column) -> None:
        self.column, self.needs, self.origin, self._steps = column, origin.needs, origin, steps
        self._chunk = max(_CHUNK_BYTES // max(origin.view[0].nbytes, 4 * prod(column.shape)), 1)

    def write(self, values: Values, out: Any, words: int) -> None:
        assert self.origin
        indices, rows = self.origin.locate(values), values.batch.rows
        if len(indices) <= self._chunk:
            return _put(out, rows, _through(self._steps, self.origin.gather(indices)))
        for start in range(0, len(indices), self._chunk):
            part = slice(start, start + self._chunk)
            stack = _through(self._steps, self.origin.gather(indices[part]))
            _put(out, part if rows is None else rows[part], stack)
        return None


class _Gathered(ColumnWriter):
    """A kernel copies the samples straight into the batch."""

    def __init__(self, origin: Origin, view: Any, column: Column) -> None:
        self.column, self.needs, self.origin = column, origin.needs, origin
        self._view, self._gather = view, origin.gather_from(view)
        self._form: Hashable = (
            origin.signature(),
            view.strides,
            view.ctypes.data - origin.view.ctypes.data,
        )

    def signature(self) -> Hashable:
        return self.column, self._form

    def write(self, values: Values, out: Any, words: int) -> None:
        batch = values.batch
        indices = self.origin.locate(values, (self.signature(), out))  # type: ignore[union-attr]
        if indices is not None:
            samples = (
                batch if indices is batch.indices else batch.keep(Selection(indices, batch.rows))
            )
            batch.calls += self._call(samples, out)

    def in_place(self, values: Values) -> InPlace | None:
        view, origin = self._view, self.origin
        if origin is None or origin.signature() or view.shape[1:] != self.column.shape:
            return None
        rows = origin.locate(values)
        if rows.min() < -len(view) or rows.max() >= len(view):
            raise FallBack
        return InPlace(view, rows % len(view))

    def _call(self, samples: Selection, out: torch.Tensor) -> Call:
        return self._gather.call(samples, out)


class _LookedUp(_Gathered):
    """Bytes go through the `pixels` kernel, whose table is the user's steps run on all 256."""

    def __init__(
        self, origin: Origin, view: Any, source: Node, steps: list[BatchStep], column: Column
    ) -> None:
        self.column, self.needs, self.origin = column, origin.needs, origin
        # The table is a copy of the operands, which the guard watches only if they are small.
        if not all(_is_per_channel(each) for step in steps for each in step.operands):
            raise ValueError("the steps differ along more than a few channels")
        table: Any = np.arange(256, dtype=np.uint8).reshape(256, *[1] * np.ndim(source.example))
        table = torch.from_numpy(table) if isinstance(source.example, torch.Tensor) else table
        with np.errstate(all="ignore"):
            for step in steps:
                table = (step.on_table or step.apply)(table)
        table = torch.as_tensor(table.copy() if isinstance(table, np.ndarray) else table)
        self._view, self._by_byte = view, table
        if view.ndim > 4 or (table.numel() == 256 and view[0].flags.c_contiguous):
            view = laid_out(view, [BatchStep("layout", lambda v: v.reshape(len(v), -1))])
            table = table.reshape(256, 1)
        if view is None or view.ndim == 1 or table.dtype != column.dtype or table.itemsize > 8:
            raise ValueError("it does not suit the kernel")
        shape, padding = view.shape[1:], (1,) * (4 - view.ndim)
        sizes, strides = (*padding, *shape), (*padding, *view.strides[1:])
        out_steps, table = (
            (sizes[1] * sizes[2], sizes[2], 1),
            table.reshape(256, *padding, *table.shape[1:]),
        )
        order = (2, 0, 1) if table.shape[3] > 1 else (0, 1, 2)
        sizes, strides, out_steps = map(itemgetter(*order), (sizes, strides, out_steps))
        if table.numel() != 256 * table.shape[order[0] + 1] or sizes[0] > _MAX_CHANNELS:
            raise ValueError("the steps differ along more than a few channels")
        table = table.reshape(256, -1).T.expand(sizes[0], 256).contiguous()[:, None]
        key = (str(table.dtype), xxh3_128_hexdigest(table.view(torch.uint8).numpy().tobytes()))
        self._recipe = Recipe(sizes[0], sizes[1], sizes[2], table, key, hint=_hint(steps, sizes[0]))
        self._source, count, apart = origin.rows(view)
        self._layout = (count, (apart, *strides), out_steps)
        self._form = (origin.signature(), key, *strides, view.ctypes.data - origin.view.ctypes.data)
        self._programs: dict[torch.dtype, Pixels] = {}

    def table(self) -> LookupTable | None:
        table, shape = self._by_byte, self.column.shape
        fits = self._view.shape[1:] == shape and table.ndim == 1 + len(shape)
        return LookupTable(table) if table.itemsize > 1 and (fits or table.numel() == 256) else None

    def in_place(self, values: Values) -> InPlace | None:
        return super().in_place(values) if self.table() else None

    def _call(self, samples: Selection, out: torch.Tensor) -> Call:
        if out.dtype not in self._programs:
            pixels = pixels_kernel(self._recipe.writing(out.dtype), *self._layout)
            self._programs.setdefault(out.dtype, pixels)
        return self._programs[out.dtype].call(self._source, samples, out)


def _is_per_channel(operand: Any) -> bool:
    return prod(np.shape(operand)) <= _MAX_CHANNELS and is_small(operand)


def _hint(steps: list[BatchStep], channels: int) -> tuple[Any, Any]:
    """A guess at a mean and a deviation. The kernel uses it only if it gives the table."""
    mean: Any = 0.0
    deviation: Any = 1.0
    for step in (step for step in steps if step.rule):
        value = step.operands[0]
        flat = np.array(value.tolist() if hasattr(value, "tolist") else value).reshape(-1)
        if flat.size in (1, channels) and step.rule is BatchRule.SUBTRACT:
            mean = flat
        elif flat.size in (1, channels) and step.rule is BatchRule.DIVIDE and not np.isscalar(mean):
            deviation = flat
    return mean, deviation
