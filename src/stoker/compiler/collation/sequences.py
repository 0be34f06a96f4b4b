"""torch's `pad_sequence`, which joins the sequences in one call and not in one each."""

from operator import attrgetter
from typing import Any

import numpy as np
import torch

from stoker.errors import FallBack
from stoker.memory.leases import NUMPY_DTYPES

# torch's own loop is quicker for fewer, and for sequences with more bytes than this on average.
FEWEST_SEQUENCES, _MOST_BYTES = 20, 4 << 10
_form = attrgetter("dtype", "ndim", "layout", "is_cpu", "requires_grad", "is_nested")


def pad_sequences(
    sequences: Any, batch_first: Any = False, padding_value: Any = 0.0, padding_side: Any = "right"
) -> torch.Tensor:
    """It raises `FallBack` for all but many short sequences of numbers, and a usual padding."""
    if type(sequences) not in (list, tuple) or len(sequences) < FEWEST_SEQUENCES:
        raise FallBack
    if set(map(type, sequences)) != {torch.Tensor} or len(set(map(_form, sequences))) > 1:
        raise FallBack
    dtype, *form = _form(sequences[0])
    is_usual = dtype in NUMPY_DTYPES and form == [1, torch.strided, True, False, False]
    is_usual = is_usual and type(batch_first) is bool and padding_side in ("left", "right")
    if not (is_usual and _is_exact(padding_value, NUMPY_DTYPES[dtype])):
        raise FallBack
    lengths = np.fromiter(map(torch.Tensor.numel, sequences), np.int32, len(sequences))
    if not 0 < lengths.sum() * dtype.itemsize <= _MOST_BYTES * len(sequences):
        raise FallBack
    places = np.arange(lengths.max(), dtype=np.int32)
    is_filled = (places if padding_side == "right" else places[::-1]) < lengths[:, None]
    shape = is_filled.shape if batch_first else is_filled.shape[::-1]
    out = torch.full(shape, float(padding_value), dtype=dtype)
    (out.numpy() if batch_first else out.numpy().T)[is_filled] = torch.cat(sequences).numpy()
    return out


def _is_exact(value: Any, dtype: np.dtype[Any]) -> bool:
    """Whether it is a whole number that the dtype holds, so that no rounding rule matters."""
    if type(value) not in (int, float) or dtype.kind not in "iuf" or dtype == np.float16:
        return False
    limits = np.iinfo(np.int16 if dtype.kind == "f" else dtype)
    return bool(max(limits.min, -(1 << 31)) <= value <= min(limits.max, 1 << 31) and value % 1 == 0)
