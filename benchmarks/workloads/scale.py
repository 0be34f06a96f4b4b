"""The wait for the first batch as the Dataset grows."""

import time
from functools import partial
from itertools import islice

import torch
from torch.utils.data import TensorDataset

from benchmarks.harness import Target, TorchLoader, Workload, contender
from benchmarks.workloads.unknown_code import opaque
from stoker import DataLoader


class Numbered:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    @opaque
    def __getitem__(self, index):
        return index


class Paths:
    def __init__(self, count):
        self.paths = [f"images/{number:09}.jpg" for number in range(count)]

    def __len__(self):
        return len(self.paths)

    @opaque
    def __getitem__(self, index):
        return len(self.paths[index]) if index % 2 else 0


class FirstBatches:
    def __init__(self, loader_class, *arguments, **options):
        self.loader = loader_class(*arguments, **options)

    def __iter__(self):
        return islice(self.loader, 200)


def first_wait(loader):
    began = time.perf_counter()
    batches = iter(loader)
    next(batches)
    return time.perf_counter() - began


def scale(make_dataset, count, **options):
    arguments = (make_dataset(count), 256, True)
    return Workload(
        [
            contender("stoker", FirstBatches, DataLoader, *arguments, **options),
            contender("torch", FirstBatches, TorchLoader, *arguments, **options),
        ],
        [Target("stoker", "torch", 0.9)],
        first_wait,
    )


KINDS = {
    "tensors": (lambda count: TensorDataset(torch.zeros(count, 4)), {}),
    "workers": (Numbered, {"num_workers": 2}),
    "paths": (Paths, {"num_workers": 2}),
}
WORKLOADS = {
    f"scale-{kind}-{millions}m": partial(scale, make, millions * 10**6, **options)
    for kind, (make, options) in KINDS.items()
    for millions in (1, 10)
}
