"""STOKER_DISABLE=1 runs torch's own iterator, and drops no argument in silence."""

import pytest
import torch
from support import Samples, TorchLoader, assert_same, epoch, noisy

from stoker import DataLoader

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def disabled(monkeypatch):
    monkeypatch.setenv("STOKER_DISABLE", "1")


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_the_iterator_and_its_draws_are_torchs(workers):
    ours, theirs = (make(Samples(noisy), 4, True, **workers) for make in (DataLoader, TorchLoader))
    for number in range(2):
        assert_same(epoch(ours, number), epoch(theirs, number))
    assert type(iter(ours)) is type(iter(theirs))
    assert "STOKER_DISABLE" in str(ours.explain())


def test_auto_is_no_workers_whatever_comes_with_it():
    loader = DataLoader(range(4), 2, timeout=5, persistent_workers=True, prefetch_factor=4)
    assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3]


def test_the_device_and_the_batch_transform_still_apply():
    loader = DataLoader(range(4), 2, device="meta", batch_transform=lambda batch: batch[None])
    assert [(batch.device.type, batch.shape) for batch in loader] == [("meta", (1, 2))] * 2


@pytest.mark.parametrize("argument", [{"seed": 0}, {"on_error": "skip"}])
def test_an_argument_that_has_no_effect_is_named(argument):
    with pytest.warns(RuntimeWarning, match=next(iter(argument))):
        list(DataLoader(range(4), 2, **argument))


def test_checkpoints_say_that_they_hold_no_place():
    loader = DataLoader(range(4), 2)
    with pytest.warns(RuntimeWarning, match="does not hold"):
        state = loader.state_dict()
    with pytest.warns(RuntimeWarning, match="begins anew"):
        loader.load_state_dict(state)


def test_sharding_is_refused():
    with pytest.raises(ValueError, match="DistributedSampler"):
        list(DataLoader(range(4), 2, shard="even"))
