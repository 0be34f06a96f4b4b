"""A rule covers only the arguments that it knows, and gives torch's bits for hard values too."""

import numpy as np
import pandas as pd
import pytest
import torch
from cells import SIZE, written
from hard_values import assert_each_batch_like_torch, hard_values
from support import assert_like_plain, assert_same, is_compiled, runs_compiled, vision
from torchvision import datasets, transforms

from stoker import DataLoader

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
    called = value.split("(")[0].split(".")[-1].replace("abs", "absolute")
    assert f"{called} has no whole-batch form with these arguments" in steps[0].why


def test_a_transform_with_an_unknown_attribute_is_not_compiled():
    crop = transforms.CenterCrop(5)
    dataset = vision(datasets.CIFAR10, transforms.Compose([crop, transforms.ToTensor()]))
    assert is_compiled(DataLoader(dataset))
    crop.jitter = 2
    assert "does not know the attribute 'jitter'" in str(DataLoader(dataset).explain())
    assert_like_plain(dataset, batch_size=5)


@pytest.mark.parametrize("workers", ["auto", 0, 1])
@pytest.mark.parametrize(
    "value", ["x.sum()", "x.std()", "x.pow(1.7).mean()", "x[0] + self.x.sum()"]
)
def test_a_sum_whose_bits_depend_on_threads_gets_as_many_as_the_plain_path(value, workers):
    rows = torch.rand(SIZE, 300_001, generator=torch.Generator().manual_seed(0))
    dataset = written(f"x = self.x[i]\nreturn {value}", x=rows)
    got, want = (
        list(DataLoader(dataset, 4, num_workers=workers, compile=on)) for on in (True, False)
    )
    assert_same(got, want)
    assert runs_compiled(DataLoader(dataset, 4, num_workers=0)) == ("pow" not in value)
