"""How much memory a batch holds."""

from typing import Any

import numpy as np
import torch

from stoker.adapters.torch import tree_leaves


def bytes_in(batch: Any) -> int:
    return sum(
        leaf.nbytes
        for leaf in tree_leaves(batch)
        if isinstance(leaf, np.ndarray)
        or (isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested)
    )
