"""States that are no position: counts, and what the training loop writes."""

from collections import Counter, OrderedDict, defaultdict
from itertools import islice

import pytest
import torch
from accelerate import Accelerator
from support import assert_same
from test_resume import stored
from torch.utils import data

from stoker import DataLoader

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


class Reported(Stateful):
    def __init__(self):
        self.position = self.reports = 0

    def __iter__(self):
        while self.position < 48:
            self.position += 1
            yield self.position - 1


@pytest.mark.parametrize("steps", [1, 3, 10])
@pytest.mark.parametrize(("workers", "writes"), [(0, True), (2, False), (2, True)])
def test_a_checkpoint_warns_if_it_lacks_what_the_loop_told_a_sampler(steps, workers, writes):
    first, second = (
        DataLoader(range(48), 4, sampler=Reported(), num_workers=workers) for _ in "ab"
    )
    for _ in islice(batches := iter(first), steps):
        first.sampler.reports += writes
    if workers and writes:
        with pytest.warns(RuntimeWarning, match="your loop change the state of Reported"):
            first.state_dict()
        return
    second.load_state_dict(stored(first.state_dict()))
    assert_same(list(iter(second)), list(batches))
    assert vars(second.sampler) == vars(first.sampler)


class Stamped(Curriculum):
    def __getitem__(self, index):
        return self.steps


def test_a_worker_that_has_given_no_batch_resumes_with_the_state_that_it_began_with():
    first, second = (DataLoader(Stamped(), 4, num_workers=2) for _ in "ab")
    next(batches := iter(first))
    first.dataset.steps += 1
    second.load_state_dict(stored(first.state_dict()))
    assert_same(list(second), list(batches))
