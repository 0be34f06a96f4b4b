"""Values at which a library's loops for one number and for many are likely to differ."""

import warnings

import numpy as np
from support import TorchLoader, assert_same

from stoker import DataLoader

# An odd size, so that a batch has values both in a library's vector loop and in its tail.
BATCH = 7


def hard_values(dtype):
    """Ordinary ones first, as the first sample is the one that a plan is tried on."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        limits, bits = np.finfo(dtype), np.dtype(f"u{dtype.itemsize}")
        nan = int(np.array(np.nan, dtype).view(bits))
        payloads = [0, 5, 1 << (8 * dtype.itemsize - 1), (1 << limits.nmant) - 1]
        nans = np.array([nan | payload for payload in payloads], bits).view(dtype)
        edges = [np.inf, -np.inf, -0.0, limits.max, limits.smallest_subnormal, -1.5, 256, 65520]
        with np.errstate(over="ignore"):
            hard = np.concatenate([nans, np.array([*edges, 1 + 2**-11 + 2**-30]).astype(dtype)])
    else:
        limits = np.iinfo(dtype)
        edges = (limits.min, limits.max, -1, 256, 2049, 2**24 + 1, 2**60 + 2**36 + 1)
        hard = np.array([each for each in edges if limits.min <= each <= limits.max], dtype)
    return np.concatenate([np.ones(1, dtype), hard]).repeat(BATCH)


def assert_each_batch_like_torch(dataset, length):
    def outcome(loader_class, rows):
        try:
            return list(loader_class(dataset, batch_sampler=rows, num_workers=0))
        except Exception as error:
            return type(error).__name__

    batches = [list(range(start, start + BATCH)) for start in range(0, length, BATCH)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        failing = [rows for rows in batches if type(outcome(TorchLoader, [rows])) is str]
        good = [rows for rows in batches if rows not in failing]
        for rows in (good, failing[:1], failing[-1:]):
            assert_same(outcome(DataLoader, rows), outcome(TorchLoader, rows))
