"""The random stream is part of the contract: the pinned numbers here must never change."""

import random
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Samples, assert_same, epoch, global_states, noisy, seed_all
from torch.utils import data

from stoker import DataLoader
from stoker.kernels.layout import MAX_WORDS
from stoker.kernels.native import kernels
from stoker.order.generators import Generators
from stoker.order.seeds import SAMPLE, SeedTable
from stoker.plan import seeding


class Holder:
    def __init__(self):
        self.modern = np.random.default_rng(1)
        self.others = {
            "legacy": np.random.RandomState(1),
            "twister": np.random.Generator(np.random.MT19937(1)),
            "philox": np.random.Generator(np.random.Philox(1)),
        }
        self.python, self.torch = random.Random(1), torch.Generator()

    def __len__(self):
        return 6

    def __getitem__(self, index):
        floats = [each.random() for each in (self.modern, self.python, *self.others.values())]
        floats += [torch.rand((), generator=self.torch).item(), torch.rand(()).item()]
        return [int(each * 1e6) for each in (*floats, np.random.rand(), random.random())]


def test_the_stream_is_pinned():
    def collate(samples):
        return samples[1], int(torch.rand(()) * 1e6)

    loader = DataLoader(Holder(), 3, shuffle=True, collate_fn=collate, seed=7)
    loader.set_epoch(2)
    assert list(loader)[1] == (
        [544328, 615807, 818805, 553174, 693750, 422862, 108967, 41374, 536849],
        437852,
    )
    order = DataLoader(range(8), 8, shuffle=True, seed=7)
    assert [next(iter(order)).tolist() for _ in range(2)] == [
        [1, 5, 6, 3, 4, 7, 2, 0],
        [2, 0, 1, 6, 3, 5, 4, 7],
    ]
    far = SeedTable(5, SAMPLE, [0]).at(range(2**33, 2**33 + 2))
    assert far.tolist() == [[1617146791, 79561846]]


def test_held_generators_never_repeat_and_are_left_as_they_were():
    # Two of these draws are equal by chance in one run of eighty.
    torch.manual_seed(0)
    dataset = Holder()
    loader = DataLoader(dataset, None, num_workers=2)
    draws = [value for _ in range(3) for sample in loader for value in sample]
    assert len(set(draws)) == len(draws) == 3 * 6 * 9
    list(DataLoader(dataset, None))
    assert dataset.modern.random() == np.random.default_rng(1).random()
    assert dataset.python.random() == random.Random(1).random()


def test_generators_in_closures_and_globals_are_seeded():
    closed = np.random.default_rng(0)
    dataset = Samples(lambda i: (closed.random(), MODULE_GENERATOR.random()))
    loaders = [DataLoader(dataset, 4, num_workers=workers, seed=1) for workers in (0, 2)]
    first, second = map(list, loaders)
    assert_same(first, second)
    assert not torch.equal(first[0][1], next(iter(loaders[1]))[1])


MODULE_GENERATOR = random.Random(0)


def test_a_sample_depends_on_its_position_and_not_on_batching_or_wrapping():
    dataset = Samples(noisy)
    whole = next(iter(DataLoader(dataset, 24, seed=3)))
    for wrapped in (dataset, data.Subset(dataset, range(24)), data.ConcatDataset([dataset])):
        parts = list(DataLoader(wrapped, 5, seed=3))
        assert_same([torch.cat(field) for field in zip(*parts, strict=True)], whole)


def test_torchs_seed_repeats_an_epoch():
    loader = DataLoader(Samples(noisy), 4, shuffle=True)
    assert_same(epoch(loader, 1), epoch(loader, 1))
    assert not torch.equal(epoch(loader, 1)[0][1], epoch(loader, 2)[0][1])


class Shuffler(data.Sampler):
    def __iter__(self):
        return iter(np.random.permutation(24).tolist())


@pytest.mark.parametrize(
    "order",
    [
        {"shuffle": True},
        {"shuffle": True, "generator": torch.Generator()},
        {"sampler": data.WeightedRandomSampler([1.0] * 24, 24)},
        {"sampler": data.RandomSampler(range(24), True, 100)},
        {"sampler": Shuffler()},
    ],
)
def test_with_a_seed_only_the_seed_and_the_epoch_matter(order):
    first, second = (DataLoader(Samples(noisy), 4, seed=5, **order) for _ in range(2))
    zeroth, later = epoch(first, 1), epoch(first, 1)
    second.set_epoch(1)
    seed_all(2)
    before = global_states()
    assert_same(list(second), later)
    assert_same(global_states(), before)
    assert [b[0].tolist() for b in zeroth] != [b[0].tolist() for b in later]


def test_ranks_draw_differently_and_set_epoch_reaches_the_sampler():
    def loader(rank):
        return DataLoader(Samples(noisy), 12, sampler=data.DistributedSampler(range(24), 2, rank))

    assert not torch.equal(epoch(loader(0))[0][1], epoch(loader(1))[0][1])
    chosen = loader(0)
    chosen.set_epoch(4)
    assert chosen.sampler.epoch == 4


def test_getitems_is_called_and_seeded_once_a_batch():
    class Batched(Samples):
        def __getitems__(self, indices):
            return [(len(indices), torch.initial_seed()) for _ in indices]

    batches = list(DataLoader(data.Subset(Batched(None), range(8)), 4, seed=0))
    assert [sizes.tolist() for sizes, _ in batches] == [[4] * 4] * 2
    assert len({int(seed) for _, seeds in batches for seed in seeds}) == 2


def test_no_seed_repeats_within_an_epoch():
    seeds = SeedTable(11, SAMPLE, [0]).at(range(1_000_000))
    assert len(np.unique(seeds)) == 1_000_000


@given(st.integers(0, 2**40), st.integers(1, 8), st.integers(1, 2000))
def test_a_ranks_stride_of_positions_gets_the_same_seeds(start, step, count):
    every = SeedTable(3, SAMPLE, [0, 1]).at(range(start, start + step * count))
    table = SeedTable(3, SAMPLE, [0, 1])
    table.at(range(start, start + 1))
    assert (table.at(range(start, start + step * count, step)) == every[:, ::step]).all()


@pytest.mark.parametrize("normals", [0, 1, 2])
def test_restoring_keeps_a_spare_normal(normals):
    seed_all()
    np.random.randn(normals)
    [random.gauss(0, 1) for _ in range(normals)]
    before, generators = global_states(), Generators({})
    with generators:
        generators.seed([1, 2, 3])
        noisy(0)
    after = global_states()
    assert_same([after[0], after[1][:4], after[2]], [before[0], before[1][:4], before[2]])
    assert after[1][3] == normals % 2
    assert not after[1][3] or after[1][4] == before[1][4]


def test_the_kernel_replays_torchs_words():
    seeds = np.array([0, 1, 2**32 - 1, *range(1000, 1070)], np.uint32)
    words = np.empty((MAX_WORDS, len(seeds)), np.uint32)
    kernels.draws(seeds.tobytes(), len(seeds), MAX_WORDS, words.ctypes.data, 0, len(seeds))
    for column, seed in enumerate(seeds.tolist()):
        generator = torch.Generator().manual_seed(seed)
        want = [int(torch.randint(1_000_003, (), generator=generator)) for _ in range(MAX_WORDS)]
        assert (words[:, column] % 1_000_003).tolist() == want


def test_a_legacy_generator_over_a_modern_one_is_seeded():
    held = np.random.RandomState(np.random.PCG64(0))
    dataset = Samples(lambda i: held.randn())
    assert_same(
        list(DataLoader(dataset, 4, seed=0)), list(DataLoader(dataset, 4, seed=0, num_workers=2))
    )


@pytest.mark.parametrize("workers", [0, "auto"])
def test_loading_on_another_thread_leaves_the_main_threads_stream_alone(workers):
    loader = DataLoader(Samples(lambda i: time.sleep(0.005) or i), 4, num_workers=workers, seed=0)
    seed_all()
    draws = []
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(1) as thread:
        warnings.simplefilter("always")
        loading = thread.submit(list, loader)
        while not loading.done():
            draws.append(torch.rand(()))
            time.sleep(0.001)
    assert len(loading.result()) == 6
    assert any("unseeded" in str(each.message) for each in caught) == (workers == 0)
    seed_all()
    assert_same(draws, [torch.rand(()) for _ in draws])


@pytest.mark.parametrize("size", [8, 33, 150])
def test_states_that_are_copied_in_are_those_that_seeding_gives(size):
    held = np.random.default_rng(0)

    def everything(index):
        states = np.random.get_state()[1:], random.getstate()[1]
        return str(states[0][1:]), states[0][0], np.array(states[1]), noisy(index), held.random()

    dataset, copying = Samples(everything, 150), seeding._copying
    with mock.patch.object(seeding, "_copying", side_effect=copying) as copied:
        want = epoch(DataLoader(dataset, size, True, num_workers=0, compile=False))
        assert not copied.called
        assert_same(epoch(DataLoader(dataset, size, True, num_workers=0)), want)
        assert copied.called
