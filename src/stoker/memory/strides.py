"""Copies that have chosen strides. The last bits of a sum, or of `sigmoid`, depend on them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stoker.memory.pages import extent


def strides_of(array: Any) -> list[int]:
    """In bytes, for a tensor too."""
    if isinstance(array, torch.Tensor):
        return [stride * array.itemsize for stride in array.stride()]
    return list(array.strides)


def is_dense(array: Any) -> bool:
    """Whether it runs forwards and has no gaps, so that an ordinary copy keeps its strides."""
    if array.is_contiguous() if isinstance(array, torch.Tensor) else array.flags.forc:
        return True
    return bool(extent(array)[1] == array.nbytes and min(strides_of(array)) > 0)


def copy_with_strides(array: Any, strides: Sequence[int]) -> Any:
    """`array` must not be empty. Where a stride is 0, it must repeat one value."""
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, strides, strict=True)]
    if isinstance(array, torch.Tensor):
        steps = [stride // array.itemsize for stride in strides]
        tensor = torch.empty_strided(array.shape, steps, dtype=array.dtype, device="cpu")
        # torch refuses to write to one place twice.
        once = tuple(slice(None if step else 1) for step in steps)
        tensor[once] = array[once]
        return tensor
    room = np.empty(sum(map(abs, reaches)) + array.itemsize, np.uint8)
    first = -sum(min(each, 0) for each in reaches)
    copied: Any = np.ndarray(array.shape, array.dtype, room, first, strides)
    copied[...] = array
    return copied
