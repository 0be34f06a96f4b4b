"""Workloads over data that is already in memory."""

from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset, random_split
from torchvision import datasets, transforms
from torchvision.transforms import v2

from benchmarks.harness import (
    Contender,
    Target,
    TorchLoader,
    Unavailable,
    Workload,
    contender,
    torch_sweep,
    trainer,
)
from stoker import DataLoader
from stoker.cli import demo_data


class ByHand:
    """The loop that an expert writes: one permutation, and a function of each slice of it."""

    def __init__(self, count, batch_size, make_batch):
        self.count, self.batch_size, self.make_batch = count, batch_size, make_batch

    def __iter__(self):
        return map(self.make_batch, torch.randperm(self.count).split(self.batch_size))


def fashion_mnist():
    if (found := demo_data.fashion_mnist()) is None:
        raise Unavailable("needs Fashion-MNIST (Debian: dataset-fashion-mnist)")
    return found[0]


def against_torch(dataset, batch_size, ratio, peers=(), counts=(0, 2), verified_batches=None):
    return Workload(
        [
            contender("stoker", DataLoader, dataset, batch_size, shuffle=True),
            *torch_sweep(dataset, batch_size, counts, shuffle=True),
            *peers,
        ],
        [Target("stoker", "torch w=0", ratio), *(Target("stoker", each.name, 1) for each in peers)],
        verified_batches=verified_batches,
    )


def mnist(batch_size, counts=(0,)):
    dataset = fashion_mnist()

    def make_batch(indices):
        images = dataset.data.index_select(0, indices).unsqueeze(1).float()
        return images.div_(255).sub_(0.286).div_(0.353), dataset.targets[indices]

    by_hand = contender("by hand", ByHand, len(dataset), batch_size, make_batch)
    return against_torch(dataset, batch_size, 100, [by_hand], counts, verified_batches=10)


def mnist_respelled():
    dataset = fashion_mnist()
    steps = [v2.ToImage(), v2.ToDtype(torch.float16, scale=True), v2.Normalize([0.286], [0.353])]
    dataset.transform = v2.Compose(steps)
    return against_torch(random_split(dataset, [20_000, 40_000])[0], 500, 100, (), (0,), 10)


def table():
    features, labels = torch.randn(500_000, 64), torch.randint(10, (500_000,))

    def select(indices):
        return features.index_select(0, indices), labels.index_select(0, indices)

    def with_tensordict():
        from tensordict import TensorDict

        rows = TensorDict(x=features, y=labels, batch_size=[len(labels)])
        return ByHand(len(labels), 1024, rows.__getitem__)

    peers = [
        contender("index_select by hand", ByHand, len(labels), 1024, select),
        Contender("tensordict", with_tensordict, needs="tensordict"),
    ]
    return against_torch(TensorDataset(features, labels), 1024, 60, peers, verified_batches=50)


def random_cifar(count):
    """torchvision's CIFAR10 class over random images, laid out as it lays out the real ones."""
    steps = [
        transforms.RandomCrop(32, padding=4),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.491, 0.482, 0.447), (0.247, 0.243, 0.262)),
    ]
    dataset, generator = object.__new__(datasets.CIFAR10), np.random.default_rng(0)
    datasets.VisionDataset.__init__(dataset, "", transform=transforms.Compose(steps))
    dataset.data = generator.integers(0, 256, (count, 3, 32, 32), np.uint8).transpose(0, 2, 3, 1)
    dataset.targets = generator.integers(0, 10, count).tolist()
    return dataset


def cifar():
    return against_torch(random_cifar(20_000), 256, 50, verified_batches=10)


def train():
    dataset = fashion_mnist()
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    consume = trainer(model)
    limit = Contender("one repeated batch", lambda: [next(iter(TorchLoader(dataset, 500)))] * 120)
    ours = contender("stoker", DataLoader, dataset, 500, shuffle=True)
    contenders = [ours, *torch_sweep(dataset, 500, (0, 2), shuffle=True), limit]
    return Workload(contenders, consume=consume, verified_batches=10)


WORKLOADS = {
    "mnist": partial(mnist, 500, (0, 2)),
    "mnist-64": partial(mnist, 64),
    "mnist-60000": partial(mnist, 60_000),
    "mnist-v2-half-split": mnist_respelled,
    "table": table,
    "cifar": cifar,
    "train": train,
}
