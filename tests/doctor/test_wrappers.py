"""The doctor sees inside loaders, Datasets and transforms that wrap others."""

import time
from itertools import count

import pytest
import torch
from PIL import Image
from support import TorchLoader, assert_same, seed_all, workers_of
from torch.utils import data
from torchvision import datasets, transforms

import stoker


def stages_of(dataset):
    report = stoker.profile(TorchLoader(dataset, 2, collate_fn=len), trial_seconds=0, batches=4)
    stages = sorted(report.breakdown.stages, key=lambda stage: -stage.seconds)
    return report, [stage.name for stage in stages]


class Slow:
    def __call__(self, image):
        return pause(image)


def pause(image):
    done = time.thread_time() + 0.005
    while time.thread_time() < done:
        Image.new("L", (300, 300))
    return image


class Chain:
    def __init__(self, *steps):
        self.steps = steps

    def __call__(self, image):
        for step in self.steps:
            image = step(image)
        return image


@pytest.mark.parametrize(("step", "name"), [(Slow(), "Slow"), (pause, "pause")])
def test_the_steps_inside_a_users_own_chain_are_named(step, name):
    chain = Chain(transforms.Compose([Chain(step), transforms.ToTensor()]))
    _, names = stages_of(datasets.FakeData(8, (3, 8, 8), transform=chain))
    assert names[0] == name
    assert "ToTensor" in names


def test_the_datasets_inside_others_are_named():
    class Pairs(data.Dataset):
        def __init__(self, source):
            self.source = source

        def __len__(self):
            return len(self.source)

        def __getitem__(self, index):
            return self.source[index], self.source[0]

    report, names = stages_of(Pairs(data.Subset(datasets.FakeData(8, (3, 500, 500)), range(6))))
    assert report.loop.dataset == "Pairs of Subset of FakeData"
    assert "FakeData.__getitem__" in names


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        for batch in self.loader:
            time.sleep(0.03)
            yield -batch


def test_a_wrappers_batches_reach_the_step_and_its_own_time_is_told():
    seen, wrapper = [], Prefetcher(TorchLoader(range(40)))
    report = stoker.profile(wrapper, seen.append, batches=12, trial_seconds=0)
    assert [each.item() for each in seen] == [-number for number in range(12)]
    assert report.loop.wrapper == "Prefetcher"
    assert report.loop.wrapper_seconds >= 0.03
    assert "Prefetcher works on each batch" in str(report).partition("Next step")[2]
    assert type(wrapper.loader) is TorchLoader


@pytest.mark.parametrize("cls", [TorchLoader, stoker.DataLoader])
def test_a_prepared_loader_is_profiled_and_left_as_it_was(cls):
    accelerate = pytest.importorskip("accelerate")

    def run(profiled):
        seed_all()
        loader = cls(torch.arange(24), 4, shuffle=True)
        loader = accelerate.data_loader.prepare_data_loader(loader, None, 1, 0)
        if profiled:
            report = stoker.profile(loader, batches=8, trial_seconds=0.001)
            assert report.loop.library == ("torch" if cls is TorchLoader else "stoker")
            assert (report.loop.wrapper, report.loop.epoch_batches) == ("DataLoaderShard", 6)
            assert report.loop.place.source.startswith("loader = cls(")
            assert not [note for note in report.notes if "Gave up" in note]
        return list(loader), list(loader)

    assert_same(run(profiled=True), run(profiled=False))


class Endless(TorchLoader):
    """Takes all epochs from one iterator, to start its workers only once."""

    class Repeating:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            return (batch for _ in count() for batch in self.sampler)

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        object.__setattr__(self, "batch_sampler", self.Repeating(self.batch_sampler))
        self.iterator = self._get_iterator()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return (next(self.iterator) for _ in range(len(self)))


def test_a_loader_with_one_endless_iterator_has_epochs_and_needs_no_persistent_workers():
    loader = Endless(range(12), 2)
    report = stoker.profile(loader, batches=20, trial_seconds=0.001)
    assert (report.loop.loader_class, report.loop.epoch_batches) == ("Endless", 6)
    assert len(report.trials) > 1
    assert not [each for each in report.trials if "persistent_workers" in each.arguments]
    assert not [note for note in report.notes if "Gave up" in note]
    assert next(iter(loader)).tolist() == [0, 1]
    assert not workers_of()
