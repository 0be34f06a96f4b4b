"""Samplers and map-style Datasets that have `state_dict` and `load_state_dict`."""

import os
import random
import signal
import warnings
from itertools import count, islice, product
from unittest import mock

import numpy as np
import pytest
import torch
from mutations import Bookmarking, Tallying
from support import assert_same, eager_workers, full_text, seed_all
from test_ranks import as_rank
from test_resume import NOISY, Positional, stored, three_epochs
from torch.utils import data

from stoker import DataLoader
from stoker.order.stateful import budget

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Saving:
    """Its state is the attributes that `saves` names."""

    saves = ()

    def __len__(self):
        return 23

    def state_dict(self):
        return {name: getattr(self, name) for name in self.saves}

    def load_state_dict(self, state):
        vars(self).update(state)


def shuffled_by(seed):
    return random.Random(seed).sample(range(23), 23)


class Deferring(Saving):
    """It keeps a loaded position for the next `iter()`, and its count after running out."""

    given = start = passes = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        for index in self.order()[self.given :]:
            self.given += 1
            yield index

    def order(self):
        return shuffled_by(self.passes)

    def state_dict(self):
        return {"given": self.given, "passes": self.passes}

    def load_state_dict(self, state):
        self.start, self.passes = state["given"], state["passes"]


class Resetting(Deferring):
    def __iter__(self):
        yield from super().__iter__()
        self.given, self.passes = 0, self.passes + 1


class ShufflingByTorch(Deferring):
    def order(self):
        return torch.randperm(23).tolist()


class KeepingItsOrder(Saving):
    """The generator is not in its state, and is not used again on a resume."""

    saves = ("left",)

    def __init__(self):
        self.rng, self.left = np.random.default_rng(2), []

    def __iter__(self):
        self.left = self.left or self.rng.permutation(23).tolist()
        while self.left:
            yield self.left.pop()


class DrawingEachIndex(Deferring):
    def __init__(self):
        self.rng = random.Random(4)

    def __iter__(self):
        for _ in super().__iter__():
            yield self.rng.randrange(23)


class WithoutPosition(Saving):
    saves, passes = ("passes",), 0

    def __iter__(self):
        self.passes += 1
        return iter(shuffled_by(self.passes))


class OnlyAGenerator(Saving):
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __iter__(self):
        return (int(self.rng.integers(23)) for _ in range(23))

    def state_dict(self):
        return self.rng.bit_generator.state

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state


class Cursor(Saving):
    saves = ("given", "order")

    def __init__(self, order=()):
        self.given, self.order = 0, order

    def __iter__(self):
        return self

    def __next__(self):
        if self.given == len(self.order):
            raise StopIteration
        self.given += 1
        return self.order[self.given - 1]


class WithAStatefulIterator:
    def __len__(self):
        return 23

    def __iter__(self):
        return Cursor(torch.randperm(23).tolist())


class OwnIterator(Cursor):
    def __iter__(self):
        self.given, self.order = 0, shuffled_by(1)
        return self


class UnevenBatches(Saving):
    saves, given, passes = ("given", "passes"), 0, 0

    def __len__(self):
        return 5

    def __iter__(self):
        order, edges = shuffled_by(self.passes), (0, 2, 9, 10, 15, 23)
        while self.given < 5:
            self.given += 1
            yield order[edges[self.given - 1] : edges[self.given]]
        self.given, self.passes = 0, self.passes + 1


SAMPLERS = [
    Deferring, Resetting, ShufflingByTorch, KeepingItsOrder, DrawingEachIndex, WithoutPosition,
    OnlyAGenerator, WithAStatefulIterator,
]  # fmt: skip
BATCHINGS = {
    "batch_size": lambda sampler: {"sampler": sampler, "batch_size": 4},
    "drop_last": lambda sampler: {"sampler": sampler, "batch_size": 4, "drop_last": True},
    "single": lambda sampler: {"sampler": sampler, "batch_size": None},
    "BatchSampler": lambda sampler: {"batch_sampler": data.BatchSampler(sampler, 5, False)},
    "batches as indices": lambda sampler: {
        "sampler": data.BatchSampler(sampler, 5, False), "batch_size": None
    },
    "own batches": lambda _: {"batch_sampler": UnevenBatches()},
}  # fmt: skip
ROWS = np.arange(23)


@pytest.mark.parametrize("arguments", [{}, {"seed": 1, "shard": "even"}], ids=str)
@pytest.mark.parametrize(
    ("sampler", "batching"),
    [*product(SAMPLERS, list(BATCHINGS)[:-1]), (Resetting, "own batches")],
)
def test_a_resumed_run_is_the_unbroken_one(sampler, batching, arguments):
    def make():
        order = BATCHINGS[batching](sampler())
        return DataLoader(ROWS, num_workers=0, compile=False, **order, **arguments)

    # After an epoch's first batch, twice in one epoch, and after its last batch.
    last = len(list(make()))
    stops = {1, 3, last, last + 2, last + 4, 2 * last + 1}
    assert_same(three_epochs(make, stops, ends=True), three_epochs(make))


@pytest.mark.parametrize("rng", ["stoker", "torch"])
def test_a_distributed_sampler_with_a_state_resumes(rng):
    def make():
        return DataLoader(NOISY, 4, sampler=Positional(NOISY, 2, 0), num_workers=0, rng=rng)

    assert_same(three_epochs(make, {1, 3, 5}, ends=True), three_epochs(make))


def test_a_sampler_that_is_its_own_iterator_is_loaded_after_it_has_reset_itself():
    def make():
        return DataLoader(ROWS, None, sampler=OwnIterator(), num_workers=0)

    resumed = three_epochs(make, {1, 5, 23, 30}, ends=True)
    assert list(map(int, resumed)) == shuffled_by(1) * 3


@pytest.mark.parametrize(
    ("sampler", "batching"),
    [*((each, "batch_size") for each in SAMPLERS), (Resetting, "own batches")],
)
def test_the_state_is_that_of_the_last_batch_although_workers_read_ahead(sampler, batching):
    def make():
        return DataLoader(NOISY, num_workers=1, **BATCHINGS[batching](sampler()))

    assert_same(three_epochs(make, {1, 5, 6, 8}), three_epochs(make))


class Unrepeatable(Saving):
    """Only its state can bring its order back. It counts the indices that it makes."""

    saves, left = ("left",), ()

    def __init__(self):
        self.made = 0

    def __iter__(self):
        self.left = list(self.left) or random.SystemRandom().sample(range(23), 23)
        while self.left:
            self.made += 1
            yield self.left.pop()


@pytest.mark.parametrize(("workers", "size"), [(0, 4), (0, 5), (2, 4), ("auto", 4)])
def test_a_sampler_goes_straight_to_its_position(workers, size):
    first = DataLoader(ROWS, 4, sampler=Unrepeatable(), num_workers=workers)
    list(islice(batches := iter(first), 2))
    second = DataLoader(ROWS, size, sampler=Unrepeatable(), num_workers=0)
    second.load_state_dict(stored(first.state_dict()))
    assert_same(torch.cat(list(second)), torch.cat(list(batches)))
    assert second.sampler.made == 15


@pytest.mark.parametrize("sampler", [WithoutPosition, DrawingEachIndex, Resetting])
@pytest.mark.parametrize("taken", [1, 2])
def test_with_another_batch_size_each_sample_comes_once(sampler, taken):
    list(islice(batches := iter(first := DataLoader(ROWS, 4, sampler=sampler())), taken))
    (second := DataLoader(ROWS, 3, sampler=sampler())).load_state_dict(first.state_dict())
    assert_same(torch.cat(list(second)), torch.cat(list(batches)))


class Hardest(Saving):
    """It gives the index with the highest loss, which the loop reports."""

    saves = ("losses", "given")

    def __init__(self):
        self.losses, self.given = torch.arange(23.0), 0

    def __iter__(self):
        while self.given < 23:
            self.given += 1
            yield int(self.losses.argmax())
        self.given = 0


class HardestFirst(Hardest):
    saves = ("losses",)

    def __iter__(self):
        yield from self.losses.argsort(descending=True).tolist()


@pytest.mark.parametrize("cls", [Hardest, HardestFirst])
@pytest.mark.parametrize("stop", [1, 2, 7, 23, 30])
def test_a_sampler_that_follows_the_loss(cls, stop):
    def run(stop):
        loader, seen = DataLoader(ROWS, None, sampler=cls(), num_workers=0), []
        for _ in range(3):
            batches = iter(loader)
            while (index := next(batches, None)) is not None:
                seen.append(int(index))
                loader.sampler.losses[index] = random.Random(len(seen)).random() * 20
                if len(seen) == stop:
                    state = stored(loader.state_dict())
                    loader = DataLoader(ROWS, None, sampler=cls(), num_workers=0)
                    loader.load_state_dict(state)
                    batches = iter(loader)
        return seen

    assert run(stop) == run(None)


class Endless(Saving):
    saves, given = ("given",), 0

    def __iter__(self):
        for _ in count():
            self.given += 1
            yield self.given * 7 % 23


@pytest.mark.parametrize("cls", [Deferring, Endless, WithoutPosition])
@pytest.mark.parametrize("told_first", [False, True])
@pytest.mark.parametrize("taken", [1, 3])
def test_after_a_break_the_next_epoch_begins_as_it_would_have(cls, told_first, taken):
    first, second = (DataLoader(ROWS, 4, sampler=cls(), num_workers=0) for _ in range(2))
    list(islice(first, taken))
    if told_first:
        first.set_epoch(1)
    second.load_state_dict(stored(first.state_dict()))
    second.set_epoch(1)
    assert_same(list(islice(second, 9)), list(islice(first, 9)))


class Told(Deferring):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        return shuffled_by(self.epoch)

    def state_dict(self):
        return {**super().state_dict(), "epoch": self.epoch}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.epoch = state["epoch"]


@pytest.mark.parametrize("taken", [2, None])
@pytest.mark.parametrize("workers", [0, 1])
def test_set_epoch_after_loading_wins_over_the_saved_epoch(taken, workers):
    first, second = (DataLoader(ROWS, 4, sampler=Told(), num_workers=workers) for _ in range(2))
    list(islice(first, taken))
    second.load_state_dict(first.state_dict())
    second.sampler.set_epoch(1)
    iter(second)
    assert torch.cat(list(second)).tolist() == shuffled_by(1)


def test_a_glance_from_inside_the_loop_leaves_the_state():
    first, second = (DataLoader(ROWS, 4, sampler=WithAStatefulIterator()) for _ in range(2))
    list(islice(batches := iter(first), 3))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(batches))


def test_a_batch_that_raised_comes_again():
    def refuse(batch):
        assert 7 not in batch

    first = DataLoader(ROWS, 2, sampler=Bookmarking(), batch_transform=refuse)
    with pytest.raises(AssertionError):
        list(first)
    (second := DataLoader(ROWS, 2, sampler=Bookmarking())).load_state_dict(first.state_dict())
    assert torch.cat(list(second)).tolist() == [7, 8, 0]


def test_a_state_that_is_costly_to_save_is_saved_less_often(monkeypatch):
    monkeypatch.setattr(budget.SavingBudget, "allows", lambda _: False)
    first = DataLoader(NOISY, 2, sampler=Unrepeatable(), num_workers=1)
    list(islice(batches := iter(first), 4))
    second = DataLoader(NOISY, 2, sampler=Unrepeatable(), num_workers=0)
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(batches))
    assert second.sampler.made == 21


def test_a_state_that_moves_but_has_no_position_is_announced():
    class Counting(Saving):
        saves, made = ("made",), 0

        def __iter__(self):
            for index in range(23):
                self.made += 1
                yield index

    list(islice(first := DataLoader(ROWS, 4, sampler=Counting()), 3))
    # With the same batch size, its first batch would be recognised.
    (second := DataLoader(ROWS, 5, sampler=Counting())).load_state_dict(first.state_dict())
    with pytest.warns(RuntimeWarning, match="Counting gave a whole epoch.*hold its position"):
        list(second)


def test_a_state_that_cannot_be_saved_is_announced_only_by_state_dict():
    class Odd(Deferring, Tallying):
        def state_dict(self):
            return {"what": object()}

    first, second = (DataLoader(Odd(), 4, sampler=Odd(), num_workers=0) for _ in range(2))
    list(islice(batches := iter(first), 3))
    with pytest.warns(RuntimeWarning, match=r"Odd.state_dict\(\) holds a.* object") as caught:
        second.load_state_dict(stored(first.state_dict()))
    assert len(caught) == 2
    assert_same([batch[0] for batch in second], [batch[0] for batch in batches])


@pytest.mark.parametrize(
    ("sampler", "batching"),
    [
        *product([Resetting, WithoutPosition, WithAStatefulIterator], ["batch_size"]),
        (DrawingEachIndex, "single"),
        (Resetting, "own batches"),
    ],
)
@pytest.mark.parametrize(("ranks", "taken"), [(2, 1), (2, 2), (2, 3), (4, 1)])
def test_under_shard_any_ranks_checkpoint_serves_all(sampler, batching, ranks, taken):
    def make():
        return DataLoader(ROWS, seed=1, shard="even", **BATCHINGS[batching](sampler()))

    state = stored(as_rank(ranks - 1, ranks, make, limit=taken)[2])
    for rank in range(ranks):
        whole = as_rank(rank, ranks, make)[0]
        assert_same(as_rank(rank, ranks, make, state)[0], whole[taken:])


def test_under_shard_the_rest_is_shared_out_among_other_ranks():
    def make():
        return DataLoader(ROWS, 2, sampler=Unrepeatable(), seed=1, shard="exact")

    before, _, state = as_rank(0, 1, make, limit=3)
    after = [batch for rank in range(3) for batch in as_rank(rank, 3, make, state)[0]]
    assert sorted(torch.cat(before + after).tolist()) == list(range(23))


def test_without_shard_another_ranks_state_is_not_used():
    def make(rank):
        return DataLoader(ROWS, 2, sampler=Positional(ROWS, 2, rank))

    list(islice(first := make(0), 2))
    state, second = first.state_dict(), make(1)
    with (
        mock.patch("stoker.order.stateful.loaded.world", lambda: (1, 2)),
        pytest.warns(RuntimeWarning, match="state of its sampler is not restored.*on each rank"),
    ):
        second.load_state_dict(state)
    assert_same(list(second), list(make(1))[2:])


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": 0},
        {"num_workers": "auto"},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "persistent_workers": True, "rng": "torch"},
    ],
)
def test_a_datasets_state_resumes_in_each_worker(arguments):
    def make(cls=DataLoader, arguments=arguments):
        return cls(Tallying(11), 2, True, **arguments)

    with eager_workers():
        resumed = three_epochs(make, {1, 7, 9}, ends=True)
    as_torch = {
        name: value for name, value in arguments.items() if name != "rng" and value != "auto"
    }
    seed_all()
    loader, want = make(data.DataLoader, as_torch), []
    for _ in range(3):
        for batch in loader:
            want.append(batch)
            torch.rand(1)
    assert_same(resumed, want)


class Scaled(Tallying):
    scale = 1

    def __getitem__(self, index):
        return index * self.scale


def test_persistent_workers_do_not_undo_a_change_that_follows_the_loading():
    def make():
        return DataLoader(Scaled(4), 2, num_workers=1, persistent_workers=True)

    (first := make()).dataset.scale = 2
    list(first)
    for scale, want in ((None, [0, 2, 4, 6]), (3, [0, 3, 6, 9])):
        (second := make()).load_state_dict(first.state_dict())
        if scale:
            second.dataset.scale = scale
        assert torch.cat(list(second)).tolist() == want
    first.dataset.scale = 4
    second.load_state_dict(first.state_dict())
    assert torch.cat(list(second)).tolist() == [0, 4, 8, 12]


@pytest.mark.parametrize("cls", [Tallying, Scaled])
def test_other_workers_draw_a_warning_only_if_their_copies_had_changed(cls):
    list(islice(first := DataLoader(cls(), 2, num_workers=2), 2))
    (second := DataLoader(cls(), 2, num_workers=0)).load_state_dict(first.state_dict())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert len(list(second)) == 3
    assert any("pass num_workers=2" in str(each.message) for each in caught) == (cls is Tallying)


def test_the_state_may_decide_the_length_and_a_refusal_puts_it_back():
    list(islice(batches := iter(first := DataLoader(Tallying(14), 2, num_workers=0)), 2))
    refusing = DataLoader(Tallying(), 2, num_workers=0, seed=1)
    with pytest.raises(ValueError, match="seed=None"):
        refusing.load_state_dict(first.state_dict())
    assert vars(refusing.dataset) == {"length": 9, "given": 0}
    (second := DataLoader(Tallying(), 2, num_workers=0)).load_state_dict(first.state_dict())
    assert_same(list(second), list(batches))


def test_an_error_from_load_state_dict_names_the_checkpoint():
    class Changed(Tallying):
        def load_state_dict(self, state):
            self.given = state["given"] if state["given"] == 0 else state["count"]

    list(islice(first := DataLoader(Changed(), 2, num_workers=0), 2))
    with pytest.raises(KeyError) as caught:
        DataLoader(Changed(), 2).load_state_dict(first.state_dict())
    assert "Changed cannot load its state from the loader's checkpoint" in full_text(caught.value)


class DyingOnce(Tallying):
    marker = None

    def __getitem__(self, index):
        if index == 6 and not os.path.exists(self.marker):
            open(self.marker, "w").close()
            os.kill(os.getpid(), signal.SIGTERM if os.name == "nt" else signal.SIGKILL)
        return super().__getitem__(index)


def test_a_dead_workers_replacement_takes_over_its_state(tmp_path):
    (dataset := DyingOnce()).marker = str(tmp_path / "died")
    loader = DataLoader(dataset, 2, num_workers=2)
    assert_same(list(loader), list(data.DataLoader(Tallying(), 2, num_workers=2)))
    assert loader.stats().restarts == 1
