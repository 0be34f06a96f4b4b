"""Workloads that train on a GPU. The limit of each is its step on one batch that stays there."""

import time
from functools import partial

import torch
from torch import nn
from torchvision import datasets, models, transforms

from benchmarks.harness import (
    BEST_TORCH,
    Contender,
    Target,
    TorchLoader,
    Unavailable,
    Workload,
    contender,
    torch_sweep,
    warm_only,
)
from benchmarks.workloads import in_memory, photos
from benchmarks.workloads.unknown_code import Windows
from stoker import Cache
from stoker.memory.limits import cores


def need_a_gpu():
    if not torch.cuda.is_available():
        raise Unavailable("needs a GPU")


def to_gpu(batch):
    tensors = [batch] if isinstance(batch, torch.Tensor) else batch
    return [tensor.cuda(non_blocking=True) for tensor in tensors]


def trainer(model, loss_of):
    """Times an epoch until the GPU has finished it."""
    optimiser = torch.optim.SGD(model.cuda().parameters(), 0.001)

    def train(loader):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for batch in loader:
            optimiser.zero_grad()
            loss_of(*to_gpu(batch)).backward()
            optimiser.step()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    return train


def classifier(model):
    model.to(memory_format=torch.channels_last)
    torch.backends.cudnn.benchmark = True

    def loss_of(images, labels):
        with torch.autocast("cuda", torch.bfloat16):
            scores = model(images.contiguous(memory_format=torch.channels_last))
            return nn.functional.cross_entropy(scores, labels)

    return trainer(model, loss_of)


def common_contenders(dataset, batch_size, worker_counts):
    """The limit comes first, so that it alone pays for the GPU's first steps."""
    batches = TorchLoader(dataset, batch_size)
    pinned = torch_sweep(dataset, batch_size, worker_counts, shuffle=True, pin_memory=True)
    for each in pinned:
        each.name += " pinned"
    return [
        Contender("one repeated batch", lambda: [to_gpu(next(iter(batches)))] * len(batches)),
        warm_only("stoker", dataset, batch_size, device="cuda"),
        warm_only("stoker pin_memory", dataset, batch_size, pin_memory=True),
        *pinned,
    ]


def on_device(dataset, batch_size):
    cache = Cache(on_device=True)
    return warm_only("stoker on_device", dataset, batch_size, device="cuda", cache=cache)


def big(batch_size=28, batches=12):
    need_a_gpu()
    series = torch.randn(1440 + batch_size * batches - 1, 3969)
    dataset, model = Windows(series, 1440), nn.LSTM(3969, 128, batch_first=True)
    return Workload(
        [
            *common_contenders(dataset, batch_size, (0, 4)),
            on_device(dataset, batch_size),
            *torch_sweep(dataset, batch_size, (0,), shuffle=True),
            contender("CUDA tensors", TorchLoader, Windows(series.cuda(), 1440), batch_size, True),
        ],
        [Target("stoker", BEST_TORCH, 1), Target("stoker on_device", "CUDA tensors", 1)],
        trainer(model, lambda windows: model(windows)[0][:, -1].square().mean()),
        verified_batches=1,
        has_footprint=False,
    )


def images(dataset, batch_size, model, extra=()):
    return Workload(
        [*common_contenders(dataset, batch_size, (max(cores() // 2, 1), cores())), *extra],
        [Target("stoker", BEST_TORCH, 1), Target("stoker pin_memory", BEST_TORCH, 1)],
        classifier(model),
        verified_batches=2,
        samples=len(dataset),
        has_footprint=False,
    )


def cifar(batch_size=512):
    need_a_gpu()
    dataset, model = in_memory.random_cifar(100 * batch_size), models.resnet18(num_classes=10)
    return images(dataset, batch_size, model, [on_device(dataset, batch_size)])


def photo_folder(make_model, batch_size=128):
    need_a_gpu()
    recipe = transforms.Compose(photos.RECIPES["train"])
    dataset = datasets.ImageFolder(photos.photo_folder(64 * batch_size), recipe)
    return images(dataset, batch_size, make_model())


WORKLOADS = {
    "big-gpu": big,
    "cifar-gpu": cifar,
    "photos-gpu": partial(photo_folder, models.resnet50),
    "photos-gpu-resnet18": partial(photo_folder, models.resnet18),
}
