"""Workloads for a GPU, for resuming, and for Hugging Face's `datasets`."""

import time
from collections import deque
from functools import partial
from importlib.util import find_spec
from itertools import islice

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from benchmarks.harness import (
    BEST_TORCH,
    Target,
    TorchLoader,
    Unavailable,
    Workload,
    contender,
    scratch,
    torch_sweep,
)
from benchmarks.scale import first_wait
from benchmarks.unknown_code import Windows
from stoker import Cache, DataLoader


def big_gpu(batch_size=28, batches=12):
    if not torch.cuda.is_available():
        raise Unavailable("needs a GPU")
    series = torch.randn(1440 + batch_size * batches - 1, 3969)
    dataset, model = Windows(series, 1440), torch.nn.LSTM(3969, 128, batch_first=True).cuda()
    optimiser = torch.optim.SGD(model.parameters(), 0.01)

    def train(loader):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for windows in loader:
            optimiser.zero_grad()
            model(windows.cuda(non_blocking=True))[0][:, -1].square().mean().backward()
            optimiser.step()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    ours = partial(contender, loader_class=DataLoader, dataset=dataset, device="cuda")
    order = {"batch_size": batch_size, "shuffle": True}
    pinned = torch_sweep(dataset, batch_size, (0, 2, 4), shuffle=True, pin_memory=True)
    for each in pinned:
        each.name += " pinned"
    return Workload(
        [
            ours("stoker", **order),
            ours("stoker on_device", cache=Cache(on_device=True), **order),
            *torch_sweep(dataset, batch_size, (0, 2), shuffle=True),
            *pinned,
            contender("CUDA tensors", TorchLoader, Windows(series.cuda(), 1440), **order),
        ],
        [Target("stoker", BEST_TORCH, 1), Target("stoker on_device", "CUDA tensors", 1)],
        train,
        verified_batches=1,
    )


class Resuming:
    """A new loader for each epoch, which begins `done` batches in."""

    def __init__(self, make, done):
        self.make, loader = make, make()
        deque(islice(loader, done), 0)
        self.state = loader.state_dict()

    def __iter__(self):
        loader = self.make()
        loader.load_state_dict(self.state)
        return iter(loader)


def resume(distributed, count=10_000_000, batch_size=256):
    rows = torch.zeros(count, 4)

    def make():
        order = {"sampler": DistributedSampler(rows, 1, 0)} if distributed else {"shuffle": True}
        return DataLoader(rows, batch_size, **order)

    return Workload(
        [
            contender("at the last batch", Resuming, make, count // batch_size),
            contender("at the start", Resuming, make, 0),
        ],
        [Target("at the last batch", "at the start", 1, allowance=1.0)],
        first_wait,
        has_footprint=False,
    )


class Saving:
    def __init__(self, *arguments):
        self.loader = DataLoader(*arguments)

    def __iter__(self):
        return (self.loader.state_dict() for _ in self.loader)


def every_step(steps=10_000):
    arguments = (torch.zeros(50 * steps, 4), 50, True)
    return Workload(
        [contender("saving", Saving, *arguments), contender("stoker", DataLoader, *arguments)],
        samples=steps,
        has_footprint=False,
    )


def arrow(form):
    if not find_spec("datasets"):
        raise Unavailable("needs the package `datasets`")
    import datasets

    datasets.disable_progress_bars()
    generator = np.random.default_rng(0)
    columns = {
        "input_ids": generator.integers(0, 30_000, (20_000, 128)),
        "label": generator.integers(0, 2, 20_000),
    }
    datasets.Dataset.from_dict(columns).save_to_disk(scratch() / f"arrow-{form}")
    dataset = datasets.load_from_disk(scratch() / f"arrow-{form}").with_format(form)
    return Workload(
        [
            contender("stoker", DataLoader, dataset, 32, True),
            contender("stoker w=0", DataLoader, dataset, 32, True, num_workers=0),
            *torch_sweep(dataset, 32, (0, 2), shuffle=True),
        ],
        [Target("stoker", BEST_TORCH, 1), Target("stoker w=0", "torch w=0", 1)],
        verified_batches=20,
        samples=20_000,
    )


WORKLOADS = {
    "big-gpu": big_gpu,
    "resume": partial(resume, False),
    "resume-distributed": partial(resume, True),
    "resume-every-step": every_step,
    "datasets-torch": partial(arrow, "torch"),
    "datasets-lists": partial(arrow, None),
}
