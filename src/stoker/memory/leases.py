"""Output buffers that are reused, but only once nothing refers to the batch in them."""

import weakref
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# Below this size the allocator recycles memory by itself, and a lease costs more than it saves.
MIN_LEASE_BYTES = 32 * 1024
ALIGNMENT = 64
_SPARES = 16

NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}

_watched: dict[int, tuple[weakref.ref[Any], Callable[[Any], None], Any]] = {}


class Allocator:
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        raise NotImplementedError

    def maker(self, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        """`empty`, for a shape that is asked for again and again."""
        return partial(self.empty, shape, dtype)


def on_release(lease: NDArray[Any], give_back: Callable[[Any], None], block: Any) -> None:
    """Call `give_back(block)` when the last tensor, view or array over `lease` is gone."""
    reference = weakref.ref(lease, _released)
    _watched[id(reference)] = (reference, give_back, block)


def _released(reference: weakref.ref[Any], watched: Any = _watched) -> None:
    _, give_back, block = watched.pop(id(reference))
    give_back(block)


def stand_in_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """The NumPy dtype for `dtype`, or for bfloat16 and its like an integer of that width."""
    found = NUMPY_DTYPES.get(dtype)
    return np.dtype(f"i{dtype.itemsize}") if found is None else found


def as_tensor(array: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
    """A tensor whose storage keeps `array` alive."""
    tensor = torch.from_numpy(array)
    return tensor if dtype in NUMPY_DTYPES else tensor.view(dtype)


def size_class(size: int) -> int:
    """Round up by at most a quarter, so that batches of nearly equal size share blocks."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


class Buffers(Allocator):
    """A pool of private memory. Fresh pages cost several times as much as filling them."""

    def __init__(self) -> None:
        self._spare: list[NDArray[np.uint8]] = []
        # Weak, so that a batch that the user keeps does not keep the spare blocks.
        pool = weakref.ref(self)

        def give_back(block: NDArray[np.uint8]) -> None:
            if (buffers := pool()) is not None:
                buffers._keep(block)

        self._give_back = give_back

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self.maker(shape, dtype)()

    def maker(self, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        size = prod(shape) * dtype.itemsize
        if size < MIN_LEASE_BYTES:
            return partial(torch.empty_like, torch.empty(shape, dtype=dtype, device="cpu"))
        block_size, stand_in = size_class(size), stand_in_dtype(dtype)
        wrap = torch.from_numpy if dtype in NUMPY_DTYPES else partial(as_tensor, dtype=dtype)

        def lease() -> torch.Tensor:
            block = self._take(block_size)
            array: NDArray[Any] = np.ndarray(shape, stand_in, block)
            on_release(array, self._give_back, block)
            return wrap(array)

        return lease

    def _take(self, size: int) -> NDArray[np.uint8]:
        # Only whole pops and appends: a release may come from any thread, at any moment.
        others = []
        try:
            while (block := self._spare.pop()).size != size:
                others.append(block)
        except IndexError:
            whole = np.empty(size + ALIGNMENT, np.uint8)
            block = whole[-whole.ctypes.data % ALIGNMENT :][:size]
        if others:
            self._spare.extend(reversed(others))
        return block

    def _keep(self, block: NDArray[np.uint8], most: int = _SPARES) -> None:
        # A batch may outlive this module's globals, when Python ends.
        self._spare.append(block)
        del self._spare[:-most]
