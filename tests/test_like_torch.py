"""Corners of torch's loader that programs rest on: its wording, and its persistent workers."""

import pytest
import torch

from stoker import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_nested_tensors_raise_torchs_error(workers):
    dataset = [{"x": torch.nested.nested_tensor([torch.ones(5)])}] * 4
    with pytest.raises(RuntimeError) as caught:
        list(DataLoader(dataset, 2, num_workers=workers))
    assert "not currently supported by the default collate_fn" in str(caught.value)
