"""With rng="torch", batches and generators are those of torch's loader, random draws included."""

import io
import os
import random
import warnings
from itertools import islice
from pathlib import Path

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mutations import without_checksum
from support import (
    Samples,
    TorchLoader,
    assert_same,
    eager_workers,
    global_states,
    needs_fork,
    noisy,
    photo_folder,
    pixels,
    seed_all,
    vision,
    with_pid,
)
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

import stoker
from stoker import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

FORMAT_2 = Path(__file__).parents[1] / "formats" / "checkpoint-2.pt"
COUNT = 17


class Held:
    """torch's own workers need fork for it, as they cannot be sent a `torch.Generator`."""

    def __init__(self):
        self.modern, self.legacy = np.random.default_rng(1), np.random.RandomState(2)
        self.python, self.torch = random.Random(3), torch.Generator().manual_seed(4)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        own = self.modern.random(), self.legacy.randn(), self.python.random()
        return *noisy(index), *own, torch.rand(2, generator=self.torch)


class Jittered:
    """Its source can be read, and only some of its samples draw."""

    def __init__(self):
        self.rows = np.arange(COUNT * 4, dtype=np.float32).reshape(COUNT, 4)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        row = torch.from_numpy(self.rows[index])
        return row + torch.randn(4) if index % 3 else row


class Augmented:
    def __init__(self):
        self.images = pixels(COUNT, 12, 12, 3)
        self.transform = A.Compose([A.RandomCrop(8, 8), A.HorizontalFlip()], seed=3)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.transform(image=self.images[index])["image"].copy()


class Stream(data.IterableDataset):
    def __iter__(self):
        return map(noisy, range(7))


class ByBatch(Samples):
    def __getitems__(self, indices):
        return list(zip(indices, torch.rand(len(indices)), strict=True))


class Shuffler(data.Sampler):
    """It draws for each index, and so between the samples' draws."""

    def __len__(self):
        return COUNT

    def __iter__(self):
        return (np.random.randint(COUNT) for _ in range(COUNT))


def mixing(samples):
    return data.default_collate(samples), np.random.beta(1, 1), torch.rand(())


def reseed(worker):
    np.random.seed(worker)


STEPS = (
    lambda t: t.RandomCrop(12, padding=2),
    lambda t: t.RandomHorizontalFlip(),
    lambda t: t.RandomResizedCrop(12),
    lambda t: t.ColorJitter(0.4, 0.4),
    lambda t: t.RandomApply([t.RandomVerticalFlip()]),
    lambda t: t.RandomRotation(20),
    lambda t: t.Pad(1),
)


def chain_of(steps, library):
    tail = [library.CenterCrop(10), library.PILToTensor()]
    return library.Compose([*(step(library) for step in steps), *tail])


chains = st.builds(
    chain_of, st.lists(st.sampled_from(STEPS), max_size=3), st.sampled_from([v1, v2])
)
leaves = st.sampled_from(
    [
        Held,
        Jittered,
        Augmented,
        lambda: Samples(noisy, COUNT),
        lambda: ByBatch(noisy, COUNT),
        lambda: data.TensorDataset(torch.arange(COUNT)),
    ]
) | chains.map(lambda chain: lambda: vision(datasets.CIFAR10, chain, COUNT))
wrappers = st.sampled_from(
    [
        lambda make: make(),
        lambda make: data.Subset(make(), range(COUNT - 1, -1, -1)),
        lambda make: data.ConcatDataset([make(), make()]),
        lambda make: data.StackDataset(make(), make()),
    ]
)
orders = st.sampled_from(
    [
        dict,
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(9)},
        lambda: {"sampler": data.WeightedRandomSampler([1.0] * COUNT, COUNT)},
        lambda: {"sampler": data.RandomSampler(range(COUNT), True, 40)},
        lambda: {"sampler": Shuffler()},
    ]
)
batching = st.fixed_dictionaries(
    {"batch_size": st.integers(1, 6)},
    optional={"drop_last": st.booleans(), "collate_fn": st.just(mixing)},
) | st.just({"batch_size": None})


def history(loader, stops=(None, None, None)):
    """Each batch, a draw by the step after it, and the generators after each epoch."""
    seed_all(5)
    seen = []
    for stop in stops:
        for batch in islice(loader, stop):
            seen.append((batch, torch.rand(()), np.random.rand()))
        seen.append((global_states(), loader.generator and loader.generator.get_state()))
    return seen


def assert_draws_like_torch(make, arguments=dict, stops=(None, None, None), **more):
    theirs = {**more, "num_workers": 0} if more.get("num_workers", "auto") == "auto" else more
    want = history(TorchLoader(make(), **arguments(), **theirs), stops)
    assert_same(history(DataLoader(make(), **arguments(), **more, rng="torch"), stops), want)


@settings(max_examples=60)
@given(leaves, wrappers, orders, batching, st.sampled_from([0, "auto"]))
def test_without_workers(leaf, wrap, order, batching, workers):
    assert_draws_like_torch(lambda: wrap(leaf), order, **batching, num_workers=workers)


@needs_fork
@pytest.mark.parametrize("persistent", [False, True])
@settings(max_examples=8)
@given(leaves, wrappers, orders, batching, st.sampled_from([None, reseed]), st.integers(1, 3))
def test_with_workers(persistent, leaf, wrap, order, batching, init, prefetch):
    workers = {"num_workers": 3, "persistent_workers": persistent, "prefetch_factor": prefetch}
    assert_draws_like_torch(lambda: wrap(leaf), order, **batching, **workers, worker_init_fn=init)


@needs_fork
@pytest.mark.parametrize("persistent", [False, True])
def test_a_generator_that_the_sampler_and_the_dataset_share(persistent):
    def run(make, **more):
        generator = torch.Generator().manual_seed(0)
        dataset = Samples(lambda i: (i, torch.rand((), generator=generator)))
        workers = {"num_workers": 2, "persistent_workers": persistent}
        return history(make(dataset, 4, True, generator=generator, **workers, **more))

    assert_same(run(DataLoader, rng="torch"), run(TorchLoader))


WORKERS = [{}, {"num_workers": 3}, {"num_workers": 3, "persistent_workers": True}]


@needs_fork
@pytest.mark.parametrize("workers", WORKERS)
def test_epochs_that_are_broken_off(workers):
    assert_draws_like_torch(Held, stops=(1, None, 3, 2), batch_size=1, shuffle=True, **workers)


@pytest.mark.parametrize("workers", WORKERS)
def test_a_stream(workers):
    assert_draws_like_torch(Stream, batch_size=2, **workers)


@pytest.mark.parametrize("workers", WORKERS)
def test_files_are_still_cached(workers, tmp_path):
    folder = photo_folder(tmp_path, chain_of(STEPS[1:4], v1))
    want = history(TorchLoader(folder, 4, True, **workers))
    loader = DataLoader(folder, 4, True, rng="torch", cache="50MB", **workers)
    assert_same(history(loader), want)
    assert loader.stats().cache_hits == len(folder)


@pytest.mark.spot_checked
def test_spot_checks_leave_no_trace(tmp_path):
    folder = photo_folder(tmp_path, chain_of(STEPS[1:4], v1))
    assert_draws_like_torch(lambda: folder, batch_size=3, shuffle=True)


def test_auto_takes_workers_until_a_sample_draws():
    with eager_workers():
        quiet = DataLoader(Samples(with_pid), 2, rng="torch")
        assert {int(pid) for _, pids in quiet for pid in pids} != {os.getpid()}
        rare = Samples(lambda i: np.random.rand() if i in (15, 20) else 0.0)
        assert_draws_like_torch(lambda: rare, batch_size=2)


def test_opencvs_draws():
    dataset = Samples(lambda i: cv2.randn(np.zeros(3, np.float32), 0, 1))
    epochs = []
    for loader in (TorchLoader(dataset, 4), DataLoader(dataset, 4, rng="torch")):
        cv2.setRNGSeed(1)
        epochs.append(history(loader))
    assert_same(*epochs)


@needs_fork
def test_a_worker_that_crashes_is_replaced_with_its_generators(tmp_path):
    class Crashing(Held):
        def __getitem__(self, index):
            if index == 9 and os.path.exists(flag := tmp_path / "crash"):
                os.remove(flag)
                os._exit(1)
            return super().__getitem__(index)

    want = history(TorchLoader(Crashing(), 2, num_workers=2))
    (tmp_path / "crash").touch()
    assert_same(history(DataLoader(Crashing(), 2, num_workers=2, rng="torch")), want)
    assert not (tmp_path / "crash").exists()


def test_a_skipped_sample_keeps_its_draws():
    def fails(index):
        value = np.random.rand()
        if index == 2:
            raise OSError
        return value

    seed_all()
    want = np.delete(np.random.rand(6), 2).tolist()
    seed_all()
    with pytest.warns(RuntimeWarning, match="Skipped"):
        got = list(DataLoader(Samples(fails, 6), 3, rng="torch", on_error="skip"))
    assert torch.cat(got).tolist() == want


@pytest.mark.spot_checked
def test_a_seeded_cnn_ends_with_torchs_weights(shared_data):
    recipe = v1.Compose([v1.RandomResizedCrop(32), v1.RandomHorizontalFlip(), v1.ToTensor()])
    folder = datasets.ImageFolder(shared_data / "photos", recipe)
    photos, nn = data.Subset(folder, range(0, len(folder), len(folder) // 48)), torch.nn

    def weights(make, **arguments):
        seed_all()
        layers = nn.Conv2d(3, 4, 5, 3), nn.ReLU(), nn.Dropout(), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(400, len(folder.classes)))
        optimiser, loader = torch.optim.SGD(model.parameters(), 0.1), make(photos, 8, **arguments)
        for images, labels in (batch for _ in range(3) for batch in loader):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
        return list(model.state_dict().values())

    for workers in WORKERS[:2]:
        want = weights(TorchLoader, shuffle=True, **workers)
        assert_same(weights(DataLoader, shuffle=True, rng="torch", **workers), want)


def stored(state):
    torch.save(state, buffer := io.BytesIO())
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("taken", [1, 4, 9, None])
def test_a_checkpoint_resumes_exactly(workers, taken):
    def steps(batches):
        return [(batch, torch.rand(())) for batch in batches]

    seed_all()
    loader = DataLoader(Held(), 2, True, rng="torch", **workers)
    steps(loader)
    steps(islice(batches := iter(loader), taken))
    state = stored(loader.state_dict())
    want = steps(batches) + steps(loader)
    seed_all(1)
    resumed = DataLoader(Held(), 2, True, rng="torch", **workers)
    resumed.load_state_dict(without_checksum(state))  # no check of format 2 may refuse it
    resumed.load_state_dict(state)
    assert_same((steps(resumed) if taken else []) + steps(resumed), want)


@needs_fork
def test_the_sample_of_format_2_resumes():
    seed_all()
    want = list(TorchLoader(Held(), 2, True, num_workers=2))[3:]
    seed_all(1)
    loader = DataLoader(Held(), 2, True, num_workers=2, rng="torch")
    loader.load_state_dict(state := torch.load(FORMAT_2, weights_only=True))
    assert state["format"] == 2
    assert_same(list(loader), want)


@pytest.mark.parametrize(
    ("dataset", "before", "after", "said"),
    [
        (Held(), {"num_workers": 2}, {"num_workers": 3}, "num_workers=2 with num_workers=3"),
        (Held(), {}, {"rng": "stoker"}, 'saved with rng="torch"'),
        (Held(), {"rng": "stoker"}, {}, 'saved with rng="stoker"'),
        (Samples(lambda i: cv2.randu(np.zeros(1), 0, 1), COUNT), {}, {}, "OpenCV's generator"),
    ],
)
def test_a_checkpoint_says_what_it_cannot_restore(dataset, before, after, said):
    loader = DataLoader(dataset, 2, **{"rng": "torch", **before})
    next(batches := iter(loader))
    resumed = DataLoader(dataset, 2, **{"rng": "torch", **after})
    with pytest.warns(RuntimeWarning, match=said):
        resumed.load_state_dict(loader.state_dict())
        assert len(list(resumed)) == len(list(batches))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_streams_persistent_workers_keep_their_generators_between_epochs():
    loader = DataLoader(Stream(), 2, num_workers=2, persistent_workers=True, rng="torch")
    list(loader)
    state, want = loader.state_dict(), list(loader)
    loader.load_state_dict(state)
    assert_same(list(loader), want)


class OneSided(data.IterableDataset):
    def __iter__(self):
        return map(noisy, range(20 * data.get_worker_info().id))


@pytest.mark.parametrize("stop", [1, 5, None])
def test_a_break_after_one_workers_stream_has_run_out_is_announced(stop):
    loader = DataLoader(OneSided(), 2, num_workers=2, persistent_workers=True, rng="torch")
    list(islice(loader, stop))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert len(list(loader)) == 10
    assert any("had run out" in str(each.message) for each in caught) == (stop is not None)


def test_the_variable_sets_the_default_and_a_seed_overrides_it(monkeypatch):
    with pytest.raises(ValueError, match="seed="):
        DataLoader(Held(), seed=0, rng="torch")
    monkeypatch.setenv("STOKER_RNG", "torch")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (DataLoader(Held()).rng, DataLoader(Held(), rng="stoker").rng) == ("torch", "stoker")
    with pytest.warns(RuntimeWarning, match="STOKER_RNG"):
        assert DataLoader(Held(), seed=0).rng == "stoker"
    monkeypatch.setenv("STOKER_RNG", "numpy")
    with pytest.raises(ValueError, match="STOKER_RNG"):
        DataLoader(Held())


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=needs_fork)])
def test_verify_compares_random_samples_with_torch_and_says_so(workers):
    verdict = stoker.verify(DataLoader(Held(), 4, True, num_workers=workers))
    assert verdict and "not torch's batches" in str(verdict) and 'rng="torch"' in str(verdict)
    verdict = stoker.verify(DataLoader(Held(), 4, True, num_workers=workers, rng="torch"))
    assert verdict and "equal torch's too" in str(verdict)
