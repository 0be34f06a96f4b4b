"""`state_dict` and `load_state_dict`."""

import io
import random
import time
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mutations import without_checksum
from support import Samples, assert_same, noisy, seed_all, vision
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1

from stoker import DataLoader

FORMAT_1 = Path(__file__).parents[1] / "formats" / "checkpoint-1.pt"
NOISY = Samples(noisy, 23)
CROPS = vision(datasets.CIFAR10, v1.Compose([v1.RandomCrop(8), v1.ToTensor()]), count=23)


def stored(state):
    torch.save(state, buffer := io.BytesIO())
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def private():
    return torch.Generator().manual_seed(5)


class ByNumpy:
    def __iter__(self):
        return iter(np.random.permutation(23).tolist())


class Holding:
    def __init__(self):
        self.rng = np.random.default_rng(3)

    def __iter__(self):
        for _ in range(23):
            yield int(self.rng.integers(23))


class Counting:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(23), 23))


class Positional(data.DistributedSampler):
    """It counts its own place, as torchdata's does."""

    start = yielded = 0

    def __iter__(self):
        self.yielded, self.start = self.start, 0
        for index in islice(super().__iter__(), self.yielded, None):
            self.yielded += 1
            yield index

    def state_dict(self):
        return {"yielded": self.yielded}

    def load_state_dict(self, state):
        self.start = state["yielded"]


class Buckets:
    def __iter__(self):
        order = random.sample(range(23), 23)
        return iter([order[:2], order[2:9], order[9:10], order[10:15], order[15:]])


ORDERS = {
    "in turn": lambda: {"batch_size": 4},
    "shuffled": lambda: {"batch_size": 4, "shuffle": True},
    "seeded": lambda: {"batch_size": 4, "shuffle": True, "seed": 7, "drop_last": True},
    "generator": lambda: {"batch_size": 4, "shuffle": True, "generator": private()},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler([1] * 23, 30)},
    "subset": lambda: {"batch_size": 4, "sampler": data.SubsetRandomSampler(range(19), private())},
    "replacement": lambda: {
        "batch_size": 9, "sampler": data.RandomSampler(NOISY, True, 70, private())
    },
    "numpy": lambda: {"batch_size": 4, "sampler": ByNumpy()},
    "numpy, seeded": lambda: {"batch_size": 4, "sampler": ByNumpy(), "seed": 2},
    "holding": lambda: {"batch_size": 4, "sampler": Holding()},
    "counting": lambda: {"batch_size": 4, "sampler": Counting()},
    "positional": lambda: {"batch_size": 4, "sampler": Positional(NOISY, 1, 0)},
    "buckets": lambda: {"batch_sampler": Buckets()},
    "sharded": lambda: {"batch_size": 4, "shuffle": True, "shard": "even"},
}  # fmt: skip


def three_epochs(make, stops=(), ends=False):
    """Each of `stops` counts batches after which a new loader takes over in a new "process"."""

    def successor(loader):
        state, shared = stored(loader.state_dict()), torch.get_rng_state()
        others = np.random.get_state(), random.getstate()
        seed_all(99)
        loader = make()
        make().load_state_dict(without_checksum(state))  # no check of format 1 may refuse it
        loader.load_state_dict(state)
        torch.set_rng_state(shared)
        np.random.set_state(others[0])
        random.setstate(others[1])
        return loader

    seed_all()
    loader, batches = make(), []
    for _ in range(3):
        iterator = iter(loader)
        while (batch := next(iterator, None)) is not None:
            batches.append(batch)
            torch.rand(1)  # as dropout does
            if len(batches) in stops:
                iterator = iter(loader := successor(loader))
        loader = successor(loader) if ends else loader
    return batches


# Hypothesis warns of its own generator in the first test that uses it, once objects are frozen.
@pytest.mark.filterwarnings("error", "ignore:It looks like `register_random`")
@given(
    st.sampled_from(sorted(ORDERS)),
    st.sampled_from([NOISY, CROPS]),
    st.sets(st.integers(1, 18), max_size=4),
    st.booleans(),
)
def test_a_resumed_run_is_the_unbroken_one(order, dataset, stops, ends):
    def make():
        return DataLoader(dataset, num_workers=0, **ORDERS[order]())

    assert_same(three_epochs(make, stops, ends), three_epochs(make))


@pytest.mark.parametrize("order", ["shuffled", "numpy", "buckets"])
@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 3), (2, "auto")])
def test_with_other_workers_and_no_generator_restored(order, before, after):
    first = DataLoader(NOISY, num_workers=before, **ORDERS[order]())
    iterator = iter(first)
    next(iterator), next(iterator)
    state, rest = stored(first.state_dict()), list(iterator)
    seed_all(8)
    second = DataLoader(NOISY, num_workers=after, **ORDERS[order]())
    second.load_state_dict(state)
    shared = torch.get_rng_state()
    assert_same(list(second), rest)
    assert torch.equal(torch.get_rng_state(), shared)
    assert second.stats().epoch == 0
    assert second.state_dict()["epoch"] == 1


@pytest.mark.parametrize("arguments", [{"persistent_workers": True}, {"overlap_epochs": True}])
def test_with_workers_that_are_kept(arguments):
    def make():
        return DataLoader(NOISY, 4, True, num_workers=2, **arguments)

    assert_same(three_epochs(make, {3, 12}), three_epochs(make))


def test_what_was_handed_over_is_not_loaded_again():
    seen = []
    dataset = Samples(lambda index: seen.append(index) or index, 20)
    loader = DataLoader(dataset, 4, True, num_workers=0)
    handed = torch.cat(list(islice(loader, 3))).tolist()
    state, seen[:] = loader.state_dict(), []
    loader = DataLoader(dataset, 5, True, num_workers=0)
    loader.load_state_dict(state)
    iter(loader)
    assert loader.state_dict()["place"]["done"] == 12
    assert [len(batch) for batch in loader] == [5, 3]
    assert sorted(seen + handed) == list(range(20))


def test_a_batch_that_raised_comes_again():
    loader = DataLoader(Samples(lambda index: 1 // (index - 5), 8), 4)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    mended = DataLoader(Samples(int, 8), 4)
    mended.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in mended] == [[4, 5, 6, 7]]


def test_a_batch_whose_transform_was_interrupted_comes_again():
    def interrupt(batch):
        if 4 in batch:
            raise KeyboardInterrupt

    loader = DataLoader(range(8), 4, batch_transform=interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    assert loader.state_dict()["place"]["done"] == 4


def test_a_glance_from_inside_the_loop_leaves_the_place():
    loader = DataLoader(range(12), 4)
    for number, _ in enumerate(loader, 1):
        next(iter(loader))
        state = loader.state_dict()
        assert (state["epoch"], state["place"]["done"]) == (0, 4 * number)
    assert loader.state_dict()["place"] is None


def test_out_of_order_each_batch_comes_once(tmp_path):
    def held_up(index):
        while index == 0 and not (tmp_path / "go").exists():
            pass
        return index

    def make():
        return DataLoader(Samples(held_up, 12), 1, num_workers=2, in_order=False, timeout=60)

    loader = make()
    handed = [int(batch) for batch in islice(loader, 1)]
    assert handed != [0]
    (tmp_path / "go").touch()
    for count in (3, 99):
        state, loader = stored(loader.state_dict()), make()
        loader.load_state_dict(state)
        handed += [int(batch) for batch in islice(loader, count)]
    assert sorted(handed) == list(range(12))


def test_set_epoch_keeps_the_place_or_moves_on():
    unbroken = DataLoader(NOISY, 4, True, seed=1)
    epochs = [list(unbroken) for _ in range(3)]
    loader = DataLoader(NOISY, 4, True, seed=1)
    loader.set_epoch(1)
    list(islice(loader, 2))
    state = loader.state_dict()
    for number, want in ((1, epochs[1][2:]), (2, epochs[2])):
        loader.load_state_dict(state)
        loader.set_epoch(number)
        assert_same(list(loader), want)


@pytest.mark.parametrize("told", [None, 3, 4])
def test_a_distributed_sampler_resumes_at_its_epoch(told):
    def make(epoch):
        sampler = data.DistributedSampler(range(40), 2, 1)
        sampler.set_epoch(epoch)
        return DataLoader(range(40), 4, sampler=sampler)

    list(islice(first := make(3), 2))
    second = make(0)
    second.load_state_dict(first.state_dict())
    if told:
        second.sampler.set_epoch(told)
    assert_same(list(second), list(make(4)) if told == 4 else list(make(3))[2:])


def test_a_sampler_that_cannot_repeat_itself_is_announced():
    class Secret:
        def __init__(self, first):
            self.first = first

        def __iter__(self):
            return iter(range(self.first, self.first + 9))

    list(islice(first := DataLoader(NOISY, 2, sampler=Secret(0)), 2))
    second = DataLoader(NOISY, 2, sampler=Secret(1))
    second.load_state_dict(first.state_dict())
    with pytest.warns(RuntimeWarning, match="does not give the order"):
        assert len(list(second)) == 3


@pytest.mark.parametrize(
    ("dataset", "arguments", "change", "message"),
    [
        (Samples(noisy, 24), {}, {}, "another Dataset: a 'Samples' of 23 samples.*24"),
        (CROPS, {}, {}, "another Dataset.*CIFAR10"),
        (NOISY, {}, {"format": 5}, "format 5.*Upgrade Stoker"),
        (NOISY, {}, {"format": None}, "takes what a stoker.DataLoader's state_dict"),
        (NOISY, {"seed": 1}, {}, "seed=None, but the loader has seed=1"),
        (NOISY, {"shuffle": False}, {}, "'RandomSampler', but.*'SequentialSampler'"),
        (NOISY, {"shard": "even"}, {}, "sharding set to False"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(dataset, arguments, change, message):
    next(iter(first := DataLoader(NOISY, 4, True)))
    loader = DataLoader(dataset, 4, **{"shuffle": True, **arguments})
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict({**first.state_dict(), **change})
        iter(loader)


def test_it_is_small_whatever_the_length():
    next(iter(loader := DataLoader(torch.zeros(1_000_000), 4, True)))
    torch.save(loader.state_dict(), buffer := io.BytesIO())
    assert buffer.tell() < 8000


def test_format_1_still_opens():
    stored_run = torch.load(FORMAT_1, weights_only=True)
    for name, (make, _) in PINNED.items():
        loader = make()
        loader.load_state_dict(stored_run[name]["state"])
        assert_same(list(loader), stored_run[name]["rest"])


class Lines(data.IterableDataset):
    """Splits itself among workers, and draws."""

    def __init__(self):
        self.read = 0

    def __iter__(self):
        info = data.get_worker_info()
        share = range(info.id, 21, info.num_workers) if info else range(21)
        for line in share[self.start() :]:
            self.read += 1
            yield line, random.random() if info else 0.0
        self.read = 0

    def start(self):
        return 0


class Bookmarked(Lines):
    def start(self):
        return self.read

    def state_dict(self):
        return {"read": np.int64(self.read)}

    def load_state_dict(self, state):
        self.read = int(state["read"])


PINNED = {
    "shuffled": (lambda: DataLoader(NOISY, 4, True), 2),
    "own sampler": (lambda: DataLoader(NOISY, 4, sampler=Holding(), seed=3), 3),
    "stream": (lambda: DataLoader(Bookmarked(), 4, num_workers=2), 3),
}


@pytest.mark.parametrize("cls", [Lines, Bookmarked])
@pytest.mark.parametrize(("workers", "stops"), [(0, {1, 4, 6, 9}), (2, {1, 5, 6, 9})])
def test_streams_resume_by_their_own_state_or_say_that_they_replay(cls, workers, stops):
    def make():
        return DataLoader(cls(), 4, num_workers=workers)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(three_epochs(make, stops), three_epochs(make))
    assert any("batches again" in str(each.message) for each in caught) == (cls is Lines)


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("stop", [2, 5, 7, 8])
def test_a_streams_persistent_workers_resume_exactly_or_say_why_not(stop, seed):
    def make():
        return DataLoader(Bookmarked(), 4, num_workers=2, persistent_workers=True, seed=seed)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resumed = three_epochs(make, {stop})
    # After 5 batches a worker has ended. After 7, one has not begun its second epoch.
    is_exact = seed is not None or stop != 5
    assert any("its persistent workers" in str(each.message) for each in caught) != is_exact
    if is_exact:
        assert_same(resumed, three_epochs(make))


@pytest.mark.parametrize("cause", ["assignment", "resume", "resume after a break"])
def test_workers_that_replace_a_streams_persistent_ones_do_not_repeat_their_draws(cause):
    loader, draws = DataLoader(Lines(), 4, num_workers=2, persistent_workers=True), []
    for epoch in range(5):
        if epoch in (1, 3) and cause == "assignment":
            loader.dataset.epoch = epoch
        elif epoch in (1, 3):
            state = stored(loader.state_dict())
            loader = DataLoader(Lines(), 4, num_workers=2, persistent_workers=True)
            loader.load_state_dict(state)
        loader.set_epoch(epoch)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _, drawn in islice(loader, 3 if "break" in cause else None):
                draws += drawn.tolist()
        # A checkpoint after a whole epoch has the workers' generators.
        are_lost = epoch in (1, 3) and cause != "resume"
        assert any("has restarted" in str(each.message) for each in caught) == are_lost
    assert len(set(draws)) == len(draws) >= 60


class Stalling(data.IterableDataset):
    """One worker is late with its second batch, so the other has time to run ahead."""

    def __iter__(self):
        for line in range(200):
            time.sleep(0.2 * ((data.get_worker_info().id, line) == (0, 4)))
            yield random.random()


@pytest.mark.parametrize("stop", [1, 3])
def test_a_streams_persistent_workers_draw_as_torchs_after_a_break(stop):
    def two_epochs(cls):
        seed_all()
        loader = cls(Stalling(), 4, num_workers=2, persistent_workers=True)
        return [list(islice(loader, count)) for count in (stop, 4)]

    assert_same(two_epochs(DataLoader), two_epochs(data.DataLoader))


@pytest.mark.parametrize(
    "order",
    [
        {"batch_size": 4},
        {"batch_size": 4, "sampler": list(range(23))},
        {"batch_sampler": [[0], [1, 2, 3], [4, 5], [6], [7, 8], [9]]},
    ],
)
def test_a_resumed_batch_goes_to_the_worker_whose_turn_it_is(order):
    def make():
        dataset = Samples(lambda i: (i, data.get_worker_info().id), 23)
        return DataLoader(dataset, num_workers=2, **order)

    assert_same(three_epochs(make, {1, 9}), three_epochs(make))


class Endless(Bookmarked):
    def __iter__(self):
        for _ in range(8):
            self.read += 1
            yield self.read

    def state_dict(self):
        return {**super().state_dict(), "buffer": b""}


@pytest.mark.parametrize("cls", [Endless, Bookmarked])
def test_a_streams_state_carries_over_from_one_epoch_to_the_next(cls):
    def make():
        return DataLoader(cls(), 4)

    assert_same(three_epochs(make, ends=True), three_epochs(make))


class CountingPasses(Bookmarked):
    passes = 0

    def __iter__(self):
        for line in super().__iter__():
            yield *line, self.passes
        self.passes += 1

    def state_dict(self):
        return {**super().state_dict(), "passes": self.passes}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.passes = state["passes"]


@pytest.mark.parametrize("cls", [CountingPasses, Lines])
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_persistent_workers_carry_state_and_generators_through_a_checkpoint(cls, seed):
    def make():
        return DataLoader(cls(), 4, num_workers=2, persistent_workers=True, seed=seed)

    # After 7 batches, only one worker has begun its second epoch.
    stops = {7} if cls is CountingPasses else ()
    assert_same(three_epochs(make, stops, ends=True), three_epochs(make))


class OwnIterator(data.IterableDataset):
    """`__iter__` resets it, so its state has to be loaded after that."""

    def __iter__(self):
        self.lines = {"read": 0}
        return self

    def __next__(self):
        if self.lines["read"] == 10:
            raise StopIteration
        self.lines["read"] += 1
        return self.lines["read"]

    def state_dict(self):
        return dict(self.lines)

    def load_state_dict(self, state):
        self.lines.update(state)


class ReadyEarly(OwnIterator):
    def __init__(self):
        self.lines = {}


@pytest.mark.parametrize("cls", [OwnIterator, ReadyEarly])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_is_its_own_iterator_resumes(cls, workers):
    def make():
        return DataLoader(cls(), 4, num_workers=workers)

    assert_same(three_epochs(make, {1, 5}, ends=True), three_epochs(make))


def test_a_resumed_streams_checkpoint_is_that_of_the_unbroken_run():
    first, second = (DataLoader(Bookmarked(), 2, num_workers=2) for _ in range(2))
    list(islice(batches := iter(first), 3))
    second.load_state_dict(first.state_dict())
    assert_same(list(islice(second, 2)), list(islice(batches, 2)))
    assert second.state_dict() == first.state_dict()


def test_a_stream_needs_its_workers_and_its_length():
    list(islice(first := DataLoader(Lines(), 4), 4))
    other = DataLoader(Lines(), 4, num_workers=2)
    other.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="worker count of 1, but the loader has 2"):
        iter(other)
    shorter = DataLoader(Lines(), 4)
    shorter.dataset.start = lambda: 15
    shorter.load_state_dict(first.state_dict())
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="now ends after 2"):
        iter(shorter)


def test_a_data_pipe_replays():
    def make():
        return DataLoader(data.datapipes.iter.IterableWrapper(range(30)).shuffle(), 4, True)

    with pytest.warns(RuntimeWarning, match="reading 3 batches again"):
        assert_same(three_epochs(make, {3}), three_epochs(make))
