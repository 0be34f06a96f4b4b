"""States that are no position: counts, and what the training loop writes."""

from collections import Counter, OrderedDict, defaultdict
from itertools import islice

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from support import assert_same
from test_resume import stored
from torch.utils import data

from stoker import DataLoader
from stoker.order.stateful.budget import SavingBudget

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Stateful:
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Tallying(Stateful):
    def __init__(self):
        self.seen, self.by_parity, self.latest = Counter(), defaultdict(int), OrderedDict()

    def __iter__(self):
        for index in torch.randperm(24).tolist():
            self.seen[index] += 1
            self.by_parity[index] += 1
            self.latest[index] = None
            self.latest.move_to_end(index, last=False)
            yield index


@pytest.mark.parametrize("steps", [1, 3, 6])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_that_only_counts_does_not_repeat_the_epoch(steps, workers):
    first, second = (
        DataLoader(range(24), 4, sampler=Tallying(), num_workers=workers) for _ in "ab"
    )
    list(islice(batches := iter(first), steps))
    state, want = stored(first.state_dict()), list(batches)
    second.load_state_dict(state)
    assert_same(list(iter(second)), want)
    assert vars(second.sampler) == vars(first.sampler)


class ByLoss(Stateful):
    def __init__(self):
        self.losses = [0] * 22

    def __len__(self):
        return 22

    def __iter__(self):
        return iter(sorted(range(22), key=lambda index: -self.losses[index]))


class Curriculum(Stateful, data.Dataset):
    def __init__(self):
        self.steps = 0

    def __len__(self):
        return 22

    def __getitem__(self, index):
        return index


@pytest.mark.parametrize("steps", [1, 2, 5])
@pytest.mark.parametrize(("workers", "prepared"), [(0, False), (2, False), (0, True), (2, True)])
def test_what_the_loop_writes_is_saved_although_batches_were_read_ahead(steps, workers, prepared):
    def make():
        loader = DataLoader(Curriculum(), 4, sampler=ByLoss(), num_workers=workers)
        return Accelerator(cpu=True).prepare(loader) if prepared else loader

    def train(loader, batches):
        for batch in batches:
            loader.dataset.steps += 1
            for index in batch.tolist():
                loader.batch_sampler.sampler.losses[index] += index
        return loader.dataset.steps, loader.batch_sampler.sampler.losses

    first, second = make(), make()
    train(first, islice(batches := iter(first), steps))
    second.load_state_dict(stored(first.state_dict()))
    assert train(second, second) == train(first, batches)


class Told(Stateful):
    """What the loop tells it decides the next epoch's order."""

    def __init__(self):
        self.position = self.told = self.seed = self.epoch = self.shard = 0

    def __len__(self):
        return 48

    def order(self, *seed):
        return np.random.default_rng(seed).permutation(48).tolist()


class WithPosition(Told):
    def __iter__(self):
        self.seed = self.seed if self.position else self.told
        order = self.order(self.seed)
        while self.position < 48:
            self.position += 1
            yield order[self.position - 1]
        self.position = 0


class CountsEpochs(Told):
    def __iter__(self):
        yield from self.order(self.told, self.epoch)
        self.epoch += 1


class ByShard(Told):
    def __iter__(self):
        while self.shard < 3:
            yield from (index for index in self.order(self.epoch) if index // 16 == self.shard)
            self.shard += 1
        self.shard, self.epoch = 0, self.epoch + 1


READ_AHEAD = [(2, False), (0, True), (2, True)]


def told_loader(sampler, workers, prepared):
    loader = DataLoader(range(48), 4, sampler=sampler, num_workers=workers)
    return sampler, Accelerator(cpu=True).prepare(loader) if prepared else loader


def tell(sampler, batches):
    for batch in batches:
        sampler.told += 1
        yield batch.tolist()


@pytest.mark.parametrize("steps", [1, 4, 6, 11])
@pytest.mark.parametrize(("workers", "prepared"), READ_AHEAD)
@pytest.mark.parametrize("kind", [WithPosition, CountsEpochs, ByShard])
def test_a_state_that_the_sampler_and_the_loop_both_write(kind, workers, prepared, steps):
    (one, first), (two, second) = (told_loader(kind(), workers, prepared) for _ in "ab")
    list(islice(batches := tell(one, first), steps))
    second.load_state_dict(stored(first.state_dict()))
    assert [*tell(two, second), *tell(two, second)] == [*batches, *tell(one, first)]
    assert vars(two) == vars(one)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [WithPosition, CountsEpochs, ByShard])
def test_a_checkpoint_straight_after_a_resume(kind, workers):
    (one, first), (_, second), (three, third) = (told_loader(kind(), workers, False) for _ in "abc")
    list(islice(batches := tell(one, first), 5))
    second.load_state_dict(stored(first.state_dict()))
    begun = iter(second)
    third.load_state_dict(stored(second.state_dict()))
    del begun
    assert [*tell(three, third), *tell(three, third)] == [*batches, *tell(one, first)]


class Counting(Told):
    def __iter__(self):
        for index in range(48):
            self.told += 1
            yield index


@pytest.mark.parametrize(("workers", "prepared"), READ_AHEAD)
def test_only_a_checkpoint_warns_of_an_entry_that_both_write(workers, prepared):
    sampler, loader = told_loader(Counting(), workers, prepared)
    list(islice(batches := tell(sampler, loader), 3))
    with pytest.warns(RuntimeWarning, match="changes to 'told' in the state of Counting"):
        loader.state_dict()
    assert len(list(batches)) == 9


def test_a_checkpoint_warns_of_a_change_while_the_state_was_too_costly_to_watch(monkeypatch):
    monkeypatch.setattr(SavingBudget, "allows", lambda _: False)
    sampler, loader = told_loader(WithPosition(), 2, False)
    list(islice(batches := iter(loader), 3))
    loader.state_dict()
    next(tell(sampler, batches))
    with pytest.warns(RuntimeWarning, match="changes to 'told'"):
        loader.state_dict()


class Stamped(Curriculum):
    def __getitem__(self, index):
        return self.steps


def test_a_worker_that_has_given_no_batch_resumes_with_the_state_that_it_began_with():
    first, second = (DataLoader(Stamped(), 4, num_workers=2) for _ in "ab")
    next(batches := iter(first))
    first.dataset.steps += 1
    second.load_state_dict(stored(first.state_dict()))
    assert_same(list(second), list(batches))
