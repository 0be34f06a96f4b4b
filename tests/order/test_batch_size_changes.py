"""Samplers whose batch size changes in mid-epoch, or whose length is no machine integer."""

from itertools import islice

import pytest
import torch
from support import Samples, TorchLoader, assert_same, eager_workers, photo_folder, seed_all
from torch.utils import data
from torchvision import transforms

from stoker import DataLoader

COUNT = 61
SIZES = [4, 4, 9, 9, 9, 2, 3, 3, 12, 1, 5, 5, 5, 5, 5, 5]

ORDERS = {
    "sequential": lambda rows, own: {},
    "shuffled": lambda rows, own: {"shuffle": True},
    "own generator": lambda rows, own: {"shuffle": True, "generator": own},
    "drop_last": lambda rows, own: {"shuffle": True, "generator": own, "drop_last": True},
    "replacement": lambda rows, own: {"sampler": data.RandomSampler(rows, True, generator=own)},
    "weighted": lambda rows, own: {"sampler": data.WeightedRandomSampler([1] * COUNT, COUNT)},
    "list": lambda rows, own: {"sampler": list(range(COUNT))},
}


def ramp(loader, own=None):
    seed_all()
    seen, batches, sizes = [], iter(loader), iter(SIZES)
    loader.batch_sampler.batch_size = 3
    for batch in batches:
        seen.append((batch, own and own.get_state()))
        loader.batch_sampler.batch_size = next(sizes, 7)
    return seen, own and own.get_state(), torch.get_rng_state()


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize("order", ORDERS)
def test_an_assigned_batch_size_shows_where_torch_shows_it(order, workers):
    def run(Loader, workers):
        rows, own = Samples(int, COUNT), torch.Generator().manual_seed(1)
        return ramp(Loader(rows, 6, num_workers=workers, **ORDERS[order](rows, own)), own)

    with eager_workers():
        assert_same(run(DataLoader, workers), run(TorchLoader, 0 if workers == "auto" else workers))


def test_compiled_and_drafted_batches_follow_the_size(tmp_path):
    steps = transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()])
    for dataset in data.TensorDataset(torch.arange(COUNT)), photo_folder(tmp_path, steps, COUNT):
        with eager_workers():
            assert_same(ramp(DataLoader(dataset, 6, True)), ramp(TorchLoader(dataset, 6, True)))


@pytest.mark.parametrize("order", ["shuffled", "weighted"])
def test_a_resumed_epoch_follows_the_size(order):
    def make():
        return DataLoader(Samples(int, COUNT), 6, seed=0, **ORDERS[order](None, None))

    first, second = make(), make()
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    with eager_workers():
        got = [batch for batch, _ in ramp(second)[0]]
    assert [len(batch) for batch in got[:8]] == [3, *SIZES[:7]]
    assert_same(torch.cat(got), torch.cat(list(batches)))


def test_out_of_order_each_sample_still_comes_once():
    with eager_workers():
        seen = ramp(DataLoader(Samples(int, COUNT), 6, True, in_order=False))[0]
    assert sorted(torch.cat([batch for batch, _ in seen]).tolist()) == list(range(COUNT))


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize("replacement", [False, True])
def test_a_sampler_may_be_longer_than_len_can_say(replacement, workers):
    def first_batches(Loader, **more):
        seed_all()
        rows = Samples(int, 10)
        sampler = data.RandomSampler(rows, replacement, 10**100)
        return list(islice(Loader(rows, 4, sampler=sampler, **more), 9))

    with eager_workers():
        got = first_batches(DataLoader, num_workers=workers, progress=True)
    assert_same(got, first_batches(TorchLoader))
