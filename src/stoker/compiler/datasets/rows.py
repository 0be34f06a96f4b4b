"""Tensors, arrays and lists of ints, read in place and indexed on their first axis."""

import marshal
from collections.abc import Hashable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from stoker.compiler.batch.context import SubBatch
from stoker.compiler.collation.default import stacks_contiguously
from stoker.compiler.dataset_plan import Column, DatasetPlan, Indices, Traits
from stoker.errors import FallBack, Unsupported
from stoker.kernels.wrappers import Gather
from stoker.memory.leases import NUMPY_DTYPES, TORCH_DTYPES
from stoker.memory.pages import bytes_at

# What torch's collation takes each for, and makes of it.
NUMBER_TYPES = {
    int: ("int", torch.int64),
    np.int64: ("int", torch.int64),
    float: ("float", torch.float64),
    bool: ("bool", torch.bool),
}
_MARSHALLED_INT = np.dtype([("tag", "u1"), ("value", "<i4")])


class _Memory:
    """Shows NumPy some memory that `owner` holds."""

    def __init__(self, owner: Any, interface: dict[str, Any]) -> None:
        self.owner, self.__array_interface__ = owner, interface


def array_over(owner: Any, address: int, shape: Any, strides: Any, dtype: Any) -> Any:
    """A read-only array that keeps `owner` alive."""
    facts = {"shape": tuple(shape), "strides": tuple(strides), "typestr": np.dtype(dtype).str}
    return np.asarray(_Memory(owner, {"data": (address, True), "version": 3, **facts}))


class View:
    """Where an array's elements lie. `.numpy()` would stop a tensor from being resized."""

    def __init__(self, data: Any) -> None:
        self._data = data
        if type(data) is torch.Tensor:
            if not data.is_cpu or data.layout != torch.strided or data.is_nested:
                raise Unsupported("the tensor is not a dense one on the CPU")
            if data.requires_grad or data.is_conj() or data.is_neg():
                raise Unsupported("the tensor needs gradients or is a lazy view")
            if data.dtype not in NUMPY_DTYPES and data.dtype != torch.bfloat16:
                raise Unsupported(f"{data.dtype} is not compiled")
            self.dtype, self.address = data.dtype, data.data_ptr()
            self.strides = tuple(stride * data.itemsize for stride in data.stride())
            if not self.address:
                raise Unsupported("the tensor has no memory")
        elif type(data) in (np.ndarray, np.memmap):
            if data.dtype not in TORCH_DTYPES:
                raise Unsupported(f"{data.dtype} arrays are not compiled")
            self.dtype, self.address = TORCH_DTYPES[data.dtype], data.ctypes.data
            self.strides = data.strides
        else:
            raise Unsupported(f"a {type(data).__name__} is not a plain tensor or array")
        self.shape, self.on_disk = tuple(data.shape), type(data) is np.memmap
        if not self.shape or 0 in self.shape:
            raise Unsupported("the data is empty")
        self._is_tensor = type(data) is torch.Tensor
        self._own_strides = data.stride() if isinstance(data, torch.Tensor) else data.strides
        self._dtype = data.dtype

    def as_array(self, shape: Sequence[int], strides: Sequence[int]) -> Any:
        return array_over(self._data, self.address, shape, strides, NUMPY_DTYPES[self.dtype])

    def check(self) -> None:
        """Kernels must never read memory that has been freed or laid out anew."""
        data = self._data
        if self._is_tensor:
            moved = data.data_ptr() != self.address or data.stride() != self._own_strides
            moved = moved or data.requires_grad
        else:
            # An array's memory moves only when its size changes.
            moved = data.strides != self._own_strides
        if moved or data.shape != self.shape or data.dtype is not self._dtype:
            raise FallBack


class Rows(DatasetPlan):
    """A tensor or an array as a Dataset."""

    schema: Column

    def __init__(self, data: Any, origin: str | None = None) -> None:
        super().__init__(data)
        view = self._view = View(data)
        self.traits = Traits(on_disk=view.on_disk)
        self.schema = Column(origin or _origin(data, view), view.shape[1:], view.dtype, not origin)
        offsets, size = pieces_of(view.shape[1:], view.strides[1:], view.dtype.itemsize)
        self._gather = Gather(view.address, view.shape[0], view.strides[0], offsets, size)

    def signature(self) -> Hashable:
        return self.schema, self._view.strides

    def fill(self, batch: SubBatch, outs: Sequence[torch.Tensor], words: int) -> None:
        self._view.check()
        batch.calls += self._gather.call(batch, outs[-1])


class Numbers(DatasetPlan):
    """A list of ints, floats or bools, which is read afresh for each batch."""

    schema: Column
    traits = Traits()

    def __init__(self, values: Sequence[Any], kind: type) -> None:
        super().__init__(values)
        origin, dtype = NUMBER_TYPES[kind]
        self._kinds, self.schema = {kind}, Column(origin, (), dtype, of_numpy=kind is np.int64)

    def signature(self) -> Hashable:
        return self.schema

    def fill(self, batch: SubBatch, outs: Sequence[torch.Tensor], words: int) -> None:
        out = outs[-1]
        column = np.frombuffer(bytes_at(out.data_ptr(), out.nbytes), NUMPY_DTYPES[out.dtype])
        try:
            values = list(map(self.dataset.__getitem__, batch.indices.tolist()))
            if set(map(type, values)) != self._kinds:
                raise FallBack
            column[slice(None) if batch.rows is None else batch.rows] = values
        except (IndexError, OverflowError):
            raise FallBack from None


def _origin(data: Any, view: View) -> str:
    """What a row is to torch's collation, where that gives a plain stack of the rows."""
    if type(data) is torch.Tensor:
        origin = "tensor"
    elif data.ndim == 1:
        if not scalars_collate(data.dtype):
            raise Unsupported(f"torch does not collate {data.dtype} scalars as they are")
        return "int" if view.dtype == torch.int64 else "scalar"
    elif any(stride < 0 or stride % data.itemsize for stride in view.strides[1:]):
        raise Unsupported("torch takes no arrays with these strides")
    else:
        origin = "array"
    strides = [stride // view.dtype.itemsize for stride in view.strides[1:]]
    if len(strides) > 3 and not stacks_contiguously(
        torch.empty_strided(view.shape[1:], strides, device="meta")
    ):
        raise Unsupported("the samples may stack channels-last")
    return origin


@cache
def scalars_collate(dtype: np.dtype[Any]) -> bool:
    try:
        return torch.as_tensor([dtype.type(0)]).dtype == TORCH_DTYPES[dtype]
    except (TypeError, RuntimeError):
        return False


@lru_cache(maxsize=32)
def pieces_of(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> tuple[bytes, int]:
    """Cut a row into contiguous runs: their offsets as int64, and their size."""
    axes = [(length, stride) for length, stride in zip(shape, strides, strict=True) if length > 1]
    while axes and axes[-1][1] == size:
        size *= axes.pop()[0]
    offsets = np.zeros((), np.int64)
    for length, stride in axes:
        offsets = np.add.outer(offsets, np.arange(length, dtype=np.int64) * stride)
    return offsets.tobytes(), size


def int_array(values: Any) -> Indices:
    """A copy of a sequence of integers. Bools, masks and floats index differently, and fail."""
    if type(values) is range:
        return np.arange(values.start, values.stop, values.step, dtype=np.int64)
    if (
        type(values) is torch.Tensor
        and values.is_cpu
        and values.dtype in (torch.int64, torch.int32)
    ):
        values = values.clone().numpy()
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.char in "bhilqBHI":
        return values.astype(np.int64)
    if type(values) in (list, tuple):
        if (quick := _small_ints(values)) is not None:
            return quick
        kinds = set(map(type, values))
        if kinds <= {int, np.int64, np.int32}:
            try:
                return np.array(values, np.int64)
            except OverflowError:
                pass
        elif kinds == {torch.Tensor} and all(
            v.ndim == 0 and v.dtype == torch.int64 for v in values
        ):
            return int_array(torch.stack(values))
    raise Unsupported("they are not plain integers")


def index_type_of(values: Any) -> type | None:
    """The one type of integer that indexing `values` gives; None if there is no such type."""
    if type(values) in (np.ndarray, torch.Tensor):
        kinds = {values.dtype.type if type(values) is np.ndarray else torch.Tensor}
    else:
        kinds = set(map(type, values)) if type(values) in (list, tuple) else {int}
    is_integer = kinds <= {int, np.int64, np.int32, torch.Tensor}
    return kinds.pop() if len(kinds) == 1 and is_integer else None


def expected_index_type(sampler: Any) -> type:
    values = sampler.indices if type(sampler) is torch.utils.data.SubsetRandomSampler else sampler
    return index_type_of(values[:1] if type(values) in (list, tuple) else values) or int


def _small_ints(values: Any) -> Indices | None:
    # marshal checks and converts a list of ints far faster than NumPy: a tag and 4 bytes each.
    if not values or type(values[0]) is not int:
        return None
    try:
        packed = marshal.dumps(values, 2)
    except ValueError:
        return None
    if len(packed) != 5 + 5 * len(values):
        return None
    items = np.frombuffer(packed, _MARSHALLED_INT, offset=5)
    return items["value"].astype(np.int64) if (items["tag"] == ord("i")).all() else None
