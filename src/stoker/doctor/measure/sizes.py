"""The memory that a batch holds."""

import mmap
from typing import Any

import numpy as np
import torch

from stoker.adapters.torch import tree_leaves

# Mapping fewer bytes takes less time than looking for them.
LARGE_BYTES = 1 << 20


def touch_pages(batch: Any) -> None:
    """A worker's batch is mapped on first use. The step pays for that, but the loader causes it."""
    for leaf in tree_leaves(batch):
        is_dense = type(leaf) is torch.Tensor and bytes_in(leaf) >= LARGE_BYTES
        if is_dense and leaf.is_cpu and leaf.is_contiguous():
            leaf.detach().view(-1)[:: mmap.PAGESIZE // leaf.itemsize].clone()


def bytes_in(batch: Any) -> int:
    return sum(
        leaf.nbytes
        for leaf in tree_leaves(batch)
        if isinstance(leaf, np.ndarray)
        or (isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested)
    )
