"""Which generators are seeded for a sample, and the warnings where seeding overrides the user."""

import random
import statistics
import threading
import time

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from support import Samples, assert_like_plain, assert_same, eager_workers, global_states, seed_all
from torch.utils import data

import stoker
from stoker import DataLoader
from stoker.order.seeds import NUMPY, PYTHON, TORCH
from stoker.plan import reseeding
from stoker.state.dataset import DatasetState

# Albumentations gives every step of a pipeline the same seed, and the steps draw unequally.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:dataset.for_image.py_r")


class Twins:
    def __init__(self, make=np.random.default_rng, draw=lambda each: each.random(), seeds=(5, 5)):
        self.for_image, self.for_mask = map(make, seeds)
        self.draw = draw

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.draw(self.for_image), self.draw(self.for_mask)


def cropper(seed):
    return A.Compose([A.RandomCrop(4, 4), A.HorizontalFlip()], seed=seed)


def crop(pipeline):
    return pipeline(image=np.arange(256, dtype=np.uint8).reshape(16, 16))["image"].copy()


def columns(loader):
    return [torch.cat(field) for field in zip(*loader, strict=True)]


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize(
    "kind",
    [
        (np.random.default_rng,),
        (np.random.RandomState,),
        (random.Random,),
        (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.rand(2, generator=g)),
        (cropper, crop),
    ],
)
def test_generators_in_equal_states_stay_in_step(kind, workers):
    loader = DataLoader(Twins(*kind), 3, num_workers=workers)
    with eager_workers():
        first, second = columns(loader), columns(loader)
    assert torch.equal(*first) and torch.equal(*second)
    assert not torch.equal(first[0], second[0])


def test_they_stay_in_step_after_a_resume():
    loader, resumed = (DataLoader(Twins(), 3, seed=0, num_workers=count) for count in (0, 2))
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert_same(got := columns(resumed), columns(batches))
    assert torch.equal(*got)


def test_they_take_the_draws_of_the_first_by_path():
    alike, apart = (columns(DataLoader(Twins(seeds=s), 3, seed=0)) for s in ((5, 5), (5, 6)))
    assert torch.equal(alike[0], apart[0]) and not torch.equal(*apart)


def test_generators_that_are_made_equal_between_epochs_fall_into_step():
    dataset = Twins(random.Random, seeds=(1, 2))
    loader = DataLoader(dataset, 3)
    assert not torch.equal(*columns(loader))
    dataset.for_mask.seed(1)
    assert torch.equal(*columns(loader))


@pytest.mark.parametrize("parts", [2, 40])
def test_each_part_of_a_concat_dataset_has_its_own_twins(parts):
    dataset = data.ConcatDataset([Twins() for _ in range(parts)])
    images, masks = columns(DataLoader(dataset, 16, True))
    assert torch.equal(images, masks) and len(set(images.tolist())) == len(dataset)
    assert_like_plain(dataset, batch_size=16, shuffle=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_twins_that_a_sample_leaves_unequal_draw_one_warning(workers):
    first, second = np.random.default_rng(0), np.random.default_rng(0)
    loader = DataLoader(
        Samples(lambda i: (first.random(2), second.random())), 4, num_workers=workers
    )
    with pytest.warns(RuntimeWarning, match='rng="torch"') as caught:
        list(loader), list(loader)
    assert len(caught) == 1


def opencv_noise(index):
    return cv2.randn(np.zeros(2, np.float32), 0, 1)


def test_opencvs_draws_never_repeat_and_do_not_depend_on_the_workers():
    loaders = [DataLoader(Samples(opencv_noise), 4, num_workers=count, seed=0) for count in (0, 2)]
    here, there = ([torch.cat(list(loader)) for _ in range(3)] for loader in loaders)
    assert_same(here, there)
    assert len(torch.cat(here).unique()) == 3 * 24 * 2
    assert stoker.verify(loaders[0])


def test_the_programs_own_opencv_draws_do_not_repeat():
    loader = DataLoader(Samples(opencv_noise), 4, num_workers=0, seed=0)
    drawn = [float(opencv_noise(0)[0]) for _ in range(2) for _ in loader if not loader.set_epoch(0)]
    assert len(set(drawn)) == 12


def test_opencvs_draws_are_never_cached():
    with pytest.raises(RuntimeError, match="draws random numbers"):
        list(DataLoader(Samples(stoker.cached(opencv_noise)), 4, num_workers=0))


@pytest.mark.parametrize(
    ("sample", "rng_ids"),
    [
        (lambda i: np.zeros(3) + torch.ones(3).sum().item(), set()),
        (lambda i: random.random(), {PYTHON}),
        (lambda i: np.random.rand(), {NUMPY}),
        (lambda i: torch.empty(1).normal_(), {TORCH}),
        (lambda i: torch.pca_lowrank(torch.eye(3)), {TORCH}),
        (lambda i: statistics.NormalDist().samples(1), {PYTHON}),
        (lambda i: eval("0"), {TORCH, NUMPY, PYTHON}),
        (lambda i: A.hflip, {TORCH, NUMPY, PYTHON}),
    ],
)
def test_only_the_generators_that_a_sample_can_reach_are_seeded(sample, rng_ids):
    assert DatasetState.of(Samples(sample), None).sample_rng_ids & {TORCH, NUMPY, PYTHON} == rng_ids


@pytest.mark.parametrize("workers", [0, 2])
def test_a_draw_that_no_walk_can_see_is_still_seeded(workers):
    hidden = [0.0] * 1000
    hidden[700] = np.random.rand
    dataset = Samples(lambda i: hidden[700]() if i == 13 else 0.0)
    assert not DatasetState.of(dataset, None).sample_rng_ids
    assert_like_plain(dataset, batch_size=4, seed=0)
    seed_all()
    before = global_states()
    got = list(DataLoader(dataset, 4, seed=0, num_workers=workers))
    assert_same(global_states(), before)
    assert_same(got, list(DataLoader(dataset, 4, seed=0, num_workers=0, compile=False)))


def test_loading_a_batch_again_is_named_if_samples_keep_state():
    hidden, seen = [0.0] * 1000, []
    hidden[700] = np.random.rand
    with pytest.warns(RuntimeWarning, match="a second time, seeded. seen has changed"):
        list(DataLoader(Samples(lambda i: seen.append(i) or hidden[700]()), 4, num_workers=0))


class Resetting:
    def __init__(self):
        self.reset()

    def reset(self):
        self.generator = np.random.default_rng(7)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.generator.random(), np.random.rand()


def reseed_after_training(dataset):
    np.random.rand()
    list(DataLoader(Resetting(), 4))
    np.random.seed(0)


@pytest.mark.parametrize(
    ("before", "arguments"),
    [
        (Resetting.reset, {}),
        (reseed_after_training, {}),
        (lambda dataset: None, {"num_workers": 1, "worker_init_fn": np.random.seed}),
    ],
)
def test_reseeding_for_each_epoch_draws_one_warning_and_works_with_torchs_draws(before, arguments):
    def epochs(**more):
        loader = DataLoader(dataset := Resetting(), 4, **arguments, **more)
        return [(before(dataset), columns(loader))[1] for _ in range(3)]

    with pytest.warns(RuntimeWarning, match='rng="torch"') as caught:
        epochs()
    assert len(caught) == 1
    first, second, _ = epochs(rng="torch")
    assert any(map(torch.equal, first, second))


def test_seeding_once_or_by_the_epoch_draws_no_warning():
    seed_all()
    loader = DataLoader(Resetting(), 4)
    seen = [columns(loader)[1] for _ in range(3)]
    seen += [(seed_all(number), columns(loader))[1][1] for number in (1, 2, 3)]
    assert len(torch.cat(seen).unique()) == 6 * 8


def test_another_thread_that_draws_is_named_once_and_its_draws_do_not_repeat(monkeypatch):
    monkeypatch.setattr(reseeding, "_WATCH_SECONDS", 0.3)
    stop, drawn = threading.Event(), []

    def log():
        while not stop.wait(0.001):
            drawn.append(np.random.rand())

    thread = threading.Thread(target=log, name="logger")
    thread.start()
    try:
        time.sleep(0.01)
        assert list(DataLoader(Samples(lambda i: random.random()), None, num_workers=0))
        slow = Samples(lambda i: time.sleep(0.002) or np.random.rand())
        loader = DataLoader(slow, 4, num_workers=0, seed=0)
        with pytest.warns(RuntimeWarning, match="'logger' takes random numbers") as caught:
            list(loader), loader.set_epoch(0), list(loader)
        assert len(caught) == 1
        assert len(set(copied := drawn[:])) == len(copied) > 20
    finally:
        stop.set()
        thread.join()
