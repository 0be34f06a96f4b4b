"""Uses in which a loader's own set-up, and not the loading, could take most of the time."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, islice

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from benchmarks.harness import Contender, Target, TorchLoader, Unavailable, Workload
from stoker import DataLoader

# What the contract allows on top of torch's time, in seconds.
EACH_ITER, ONCE, EACH_SEEDED_SAMPLE = 1e-3, 0.5, 10e-6


class Rows:
    def __init__(self, count):
        self.x, self.y = np.random.rand(count, 16).astype(np.float32), np.arange(count)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return torch.from_numpy(self.x[index]), self.y[index]


class Embedded(Rows):
    """It holds a model, and runs one layer of it."""

    def __init__(self, count):
        super().__init__(count)
        layers = (torch.nn.TransformerEncoderLayer(256, 4) for _ in range(12))
        self.model = torch.nn.Sequential(torch.nn.Linear(16, 256), *layers).eval()

    def __getitem__(self, index):
        with torch.no_grad():
            return self.model[0](torch.from_numpy(self.x[index]))


class Table:
    def __init__(self, count):
        self.frame = import_module("pandas").DataFrame(np.random.rand(count, 30))

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        return self.frame.iloc[index].to_numpy()[:-1].astype(np.float32)


class Passes:
    """An epoch that takes some batches from each of several `iter()` calls."""

    def __init__(self, loaders, batches):
        self.loaders, self.batches = loaders, batches

    def __iter__(self):
        return chain.from_iterable(islice(each, self.batches) for each in self.loaders())


def within_bound(make, iters=1, seeded=0):
    """`make` takes the loader's class, and gives what is iterated in an epoch."""
    allowance = EACH_ITER * iters + EACH_SEEDED_SAMPLE * seeded
    contenders = [
        Contender("stoker", partial(make, DataLoader)),
        Contender("torch", partial(make, TorchLoader)),
    ]
    targets = [
        Target("stoker", "torch", 0.9, allowance),
        Target("stoker", "torch", 0.9, allowance + ONCE, epoch=0),
    ]
    return Workload(contenders, targets, verified_batches=4, has_footprint=False)


def again_and_again(dataset, iters, batches, seeded=0, **arguments):
    def make(loader_class):
        loader = loader_class(dataset, **arguments)
        return Passes(lambda: [loader] * iters, batches)

    return within_bound(make, iters, seeded)


def many_loaders():
    datasets = [Rows(40) for _ in range(100)]

    def make(loader_class):
        return Passes(lambda: (loader_class(each, 8, True) for each in datasets), None)

    return within_bound(make, len(datasets))


def many_parts():
    dataset = ConcatDataset([Rows(120) for _ in range(2000)])
    return again_and_again(dataset, 5, 200, batch_size=64, shuffle=True)


def library(name):
    if not find_spec(name.partition(".")[0]):
        raise Unavailable(f"needs {name}, which is not installed")
    return import_module(name)


def graphs():
    pyg = library("torch_geometric.data")
    dataset = pyg.InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(
        [
            pyg.Data(x=torch.rand(20 + n % 20, 8), edge_index=torch.randint(20, (2, 60)))
            for n in range(2000)
        ]
    )
    arguments = {"batch_size": 64, "shuffle": True, "collate_fn": pyg.Batch.from_data_list}
    return again_and_again(dataset, 1, None, len(dataset), **arguments)


def volumes():
    monai = library("monai")
    steps = [monai.transforms.RandSpatialCrop((24, 24, 24)), monai.transforms.RandFlip(0.5)]
    arrays = list(torch.rand(64, 1, 32, 32, 32))
    dataset = monai.data.Dataset(arrays, monai.transforms.Compose(steps))
    return again_and_again(dataset, 1, None, len(dataset), batch_size=4, shuffle=True)


WORKLOADS = {
    "overheads-iter": lambda: again_and_again(Rows(5000), 500, 1, batch_size=16, shuffle=True),
    "overheads-loaders": many_loaders,
    "overheads-model": lambda: again_and_again(Embedded(256), 20, None, 5120, batch_size=32),
    "overheads-frame": lambda: again_and_again(Table(1_000_000), 50, 2, batch_size=32),
    "overheads-parts": many_parts,
    "overheads-pyg": graphs,
    "overheads-monai": volumes,
}
