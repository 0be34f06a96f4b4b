"""`verify` and `preview` run copies of a sampler, which leave the loader's own alone."""

import itertools
import random

import pytest
import torch
from support import assert_same, epoch
from torch.utils import data

import stoker


class Bag:
    def __init__(self):
        self.buckets = {"all": [list(range(16))]}


class InPlace(data.Sampler):
    def __init__(self):
        self.bag, self.order = Bag(), torch.arange(16)

    def __len__(self):
        return 16

    def __iter__(self):
        random.shuffle(indices := self.bag.buckets["all"][0])
        self.order[:] = self.order[torch.randperm(16)]
        return iter(self.order[indices].tolist())


class Cycling(data.Sampler):
    def __init__(self):
        self.indices = itertools.cycle(range(13))

    def __len__(self):
        return 16

    def __iter__(self):
        return itertools.islice(self.indices, 16)


class Restarting(Cycling):
    def __iter__(self):
        self.indices = itertools.cycle(range(13))
        return super().__iter__()


@pytest.mark.parametrize("tool", [stoker.verify, stoker.preview])
@pytest.mark.parametrize("sampler", [InPlace, Restarting])
def test_a_sampler_that_changes_itself_is_left_alone(tool, sampler):
    want, loader = (stoker.DataLoader(range(16), 4, sampler=sampler()) for _ in range(2))
    assert tool(loader)
    assert_same(epoch(loader), epoch(want))


@pytest.mark.parametrize("tool", [stoker.verify, stoker.preview])
def test_a_sampler_that_holds_an_iterator_is_refused(tool):
    with pytest.raises(TypeError, match="iterator or holds one"):
        tool(stoker.DataLoader(range(16), 4, sampler=Cycling()))


class CountsThreads(data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.get_num_threads()


@pytest.mark.skipif(torch.get_num_threads() == 1, reason="needs two threads")
def test_verify_names_threads_as_the_cause_of_a_difference():
    assert "limited to one thread" in stoker.verify(stoker.DataLoader(CountsThreads())).difference
