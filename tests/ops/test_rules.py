"""A rule covers only the arguments that it knows, and gives torch's bits for hard values too."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from cells import written
from support import TorchLoader, assert_like_plain, assert_same, is_compiled, vision
from torchvision import datasets, transforms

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


ON_ARRAYS = [
    *("torch.tensor(x)", "torch.Tensor(np.array(x, ndmin=1))", "torch.FloatTensor([x])"),
    *(f"torch.tensor(x, dtype=torch.{name})" for name in ("half", "bfloat16", "float", "long")),
    *(f"x.astype('{name}')" for name in ("f2", "f4", "u1")),
    *("x + self.nan", "np.clip(x, 0, 9)", "x.item(0)", "np.array(x, 'f4', order='F')"),
    *("x.astype('f4', casting='safe')", "np.abs(x, where=x > 0, out=x * 0)"),
]
ON_TENSORS = [
    *("x.float()", "x.half()", "x.to(torch.bfloat16)", "x.clamp(0, 9)", "x.add(1e30, alpha=3)"),
    *("x.sub(0.1, alpha=3)", "x.div(0.3, rounding_mode='floor')", "x.add(3, 1e30)"),
    *("x.to(torch.float, copy=True)", "x.clone(memory_format=torch.contiguous_format)"),
]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8"])
@pytest.mark.parametrize("value", [*ON_ARRAYS, *ON_TENSORS])
def test_hard_values_in_rows_after_the_first(value, dtype):
    column = hard_values(dtype)
    for values in (column, column[:, None].repeat(3, 1)):
        data = torch.from_numpy(values) if value in ON_TENSORS else values
        nan = np.full(values.shape[1:], np.nan, np.float32)
        dataset = written(f"x = self.x[i]\nreturn {value}", x=data, nan=nan)
        assert_each_batch_like_torch(dataset, len(column))


ON_FRAMES = [
    *("t.iloc[i].to_numpy('f4', na_value=0)", "t.iloc[i, :2].to_numpy(na_value=0)"),
    *("t.x.to_numpy(na_value=0)[i]", "t.iloc[i, :2].astype('i8', errors='ignore').values"),
    *(f"t.iloc[i, :2].values.astype('{name}')" for name in ("f2", "f4", "f8", "u1", "i8", "?")),
    *("t.iloc[i, :2].astype('i8').values", "t.iloc[i, :2].values.astype('f4')[0]"),
    *("t.iloc[i, :2].values.astype(object).astype('f4')", "t.iloc[i]['x']"),
    *("t[['x', 'y']].to_numpy('f4')[i]", "np.array(t[['x', 'y']], 'f4')[i]"),
    *("t.iloc[i, :2].values.astype(str)[0]", "t.iloc[i].values[:2].astype('f4')"),
    *(f"t.iloc[i][['x', 'y']].to_numpy('{name}')" for name in ("f8", "i4", "?")),
]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8"])
@pytest.mark.parametrize("value", ON_FRAMES)
def test_hard_values_in_a_frame(value, dtype):
    numbers = pd.DataFrame({"x": hard_values(dtype), "y": np.float32(2)})
    for table in (numbers, numbers.assign(s="text")):
        dataset = written(f"t = self.t\nreturn {value}", t=table)
        assert_each_batch_like_torch(dataset, len(table))


@pytest.mark.parametrize(
    "value",
    [
        "np.abs(self.f64[i], where=True)",
        "np.zeros(3, float, 'F') + i",
        "np.stack([self.f64[i]], casting='unsafe')",
        "self.f64[i].astype('f4', subok=True)",
        "self.f32[i].clone(memory_format=torch.contiguous_format)",
        "self.f32[i].to(torch.half, non_blocking=True)",
    ],
)
def test_a_call_with_an_unknown_argument_is_unknown(value):
    steps = DataLoader(written(f"return {value}")).explain().steps
    assert "is not known to be pure" in steps[0].why


def test_a_transform_with_an_unknown_attribute_is_not_compiled():
    crop = transforms.CenterCrop(5)
    dataset = vision(datasets.CIFAR10, transforms.Compose([crop, transforms.ToTensor()]))
    assert is_compiled(DataLoader(dataset))
    crop.jitter = 2
    assert "does not know the attribute 'jitter'" in str(DataLoader(dataset).explain())
    assert_like_plain(dataset, batch_size=5)
