"""torch's `default_collate`, with the same results, stacking faster and into leased memory."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from stoker.adapters.torch import collate as stock
from stoker.compiler.collation.rows import BatchRows
from stoker.kernels.intraop import all_threads
from stoker.memory.leases import MIN_LEASE_BYTES, TORCH_DTYPES, Allocator, Buffers
from stoker.patches import patch_in

_NUMPY_SCALARS = (np.bool_, np.number, np.object_)
_STOCK_LEAVES = {
    torch.Tensor: stock.collate_tensor_fn,
    np.ndarray: stock.collate_numpy_array_fn,
    _NUMPY_SCALARS: stock.collate_numpy_scalar_fn,
    float: stock.collate_float_fn,
    int: stock.collate_int_fn,
    str: stock.collate_str_fn,
    bytes: stock.collate_str_fn,
}
_QUICK_SCALARS = {np.bool_, np.uint8, np.int8, np.int16, np.int32, np.int64, np.float32, np.float64}
_PLAIN = {torch.Tensor, np.ndarray, np.memmap, float, int, bool, str, bytes, tuple, list, dict}
_PLAIN |= {dtype.type for dtype in TORCH_DTYPES}
# Larger arrays are worth a tensor each, for torch's threads and a leased buffer.
_SMALL_ARRAY_BYTES = 8 * 1024
_THREADED_BYTES = 2 * 1024 * 1024

array_form = attrgetter("__class__", "dtype", "shape", "strides")
tensor_form = attrgetter("__class__", "dtype", "shape", "layout", "is_cpu", "requires_grad")


def why_not_stock(collate_fn: Callable[..., Any]) -> str | None:
    """Why `collate_fn` may not do what torch's own does; None if it is sure to."""
    if collate_fn is not default_collate:
        return "collate_fn needs each sample"
    if patch := patch_in(stock):
        return f"{patch} is patched"
    leaves: dict[Any, Any] = dict(stock.default_collate_fn_map)
    if isinstance(getattr(leaves.get(torch.Tensor), "__self__", None), Collator):
        leaves[torch.Tensor] = stock.collate_tensor_fn
    # Libraries add their own types, as tensordict does on import. That changes nothing else.
    harmless = map(_is_foreign, added_types())
    if any(leaves.get(key) is not own for key, own in _STOCK_LEAVES.items()) or not all(harmless):
        return "torch's default_collate_fn_map is changed"
    return None


def stack_privately() -> None:
    """For a worker, where torch's own function would stack into /dev/shm."""
    leaves = stock.default_collate_fn_map
    if leaves.get(torch.Tensor) is stock.collate_tensor_fn:
        leaves[torch.Tensor] = Collator(Buffers()).stack_tensors


def added_types() -> list[Any]:
    return [key for key in stock.default_collate_fn_map if key not in _STOCK_LEAVES]


@lru_cache(maxsize=64)
def _is_foreign(key: Any) -> bool:
    """Whether no value that a plan gives can be of this type."""
    kinds = key if isinstance(key, tuple) else (key,)
    return not any(issubclass(p, k) or issubclass(k, torch.Tensor) for p in _PLAIN for k in kinds)


def stacks_contiguously(sample: torch.Tensor) -> bool:
    """Whether stacking gives the usual strides. Only 4 and 5 dimensions can be channels-last."""
    if sample.ndim not in (4, 5):
        return True
    return sample.stride() == torch.empty(sample.shape, device="meta").stride()


class Collator:
    """Stands in for `default_collate`."""

    def __init__(self, allocator: Allocator, rows: BatchRows | None = None) -> None:
        """`rows` has the fields that samples have been written straight into."""
        self._allocator, self._rows = allocator, rows

    def __call__(self, samples: Any) -> Any:
        leaves: dict[Any, Any] = {
            **stock.default_collate_fn_map,
            torch.Tensor: self.stack_tensors,
            np.ndarray: _stack_arrays,
            _NUMPY_SCALARS: _stack_scalars,
        }
        return stock.collate(samples, collate_fn_map=leaves)

    def stack_tensors(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if self._rows and (field := self._rows.stacked(batch)) is not None:
            return field
        if first.is_nested or first.layout != torch.strided:
            return stock.collate_tensor_fn(batch)
        if first.nbytes * len(batch) >= MIN_LEASE_BYTES and _fits_a_lease(batch):
            out = self._allocator.empty((len(batch), *first.shape), first.dtype)
            with all_threads() if out.nbytes >= _THREADED_BYTES else nullcontext():
                if first.nbytes < _THREADED_BYTES:
                    return torch.stack(batch, 0, out=out)  # type: ignore[arg-type]
                # For samples this large, a copy each is twice as fast as stack.
                for number, sample in enumerate(batch):
                    out[number].copy_(sample)
                return out
        return torch.stack(batch, 0)  # type: ignore[arg-type]


def _fits_a_lease(batch: Sequence[Any]) -> bool:
    first = batch[0]
    if type(first) is not torch.Tensor or not first.is_cpu or first.requires_grad:
        return False
    if set(map(type, batch)) != {torch.Tensor} or len(set(map(tensor_form, batch))) > 1:
        return False
    if first.ndim in (4, 5) and len(set(map(torch.Tensor.stride, batch))) > 1:
        return False
    return not first.is_quantized and stacks_contiguously(first)


def _stack_arrays(batch: Sequence[Any], *, collate_fn_map: Any) -> Any:
    first = batch[0]
    if (
        0 < first.nbytes < _SMALL_ARRAY_BYTES
        and first.ndim < 4
        and first.dtype in TORCH_DTYPES
        and all(stride >= 0 and stride % first.itemsize == 0 for stride in first.strides)
        and set(map(type, batch)) == {np.ndarray}
        and len(set(map(array_form, batch))) == 1
    ):
        return torch.from_numpy(np.array(batch, order="C"))
    return stock.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)


def _stack_scalars(batch: Sequence[Any], *, collate_fn_map: Any) -> Any:
    kinds = set(map(type, batch))
    if len(kinds) == 1 and kinds <= _QUICK_SCALARS:
        return torch.from_numpy(np.array(batch))
    return stock.collate_numpy_scalar_fn(batch, collate_fn_map=collate_fn_map)
