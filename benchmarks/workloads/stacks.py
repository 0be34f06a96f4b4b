"""Workloads for resuming, and for Hugging Face's `datasets`."""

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
    Unavailable,
    Workload,
    contender,
    scratch,
    torch_sweep,
)
from benchmarks.workloads.scale import first_wait
from stoker import DataLoader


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
    "resume": partial(resume, False),
    "resume-distributed": partial(resume, True),
    "resume-every-step": every_step,
    "datasets-torch": partial(arrow, "torch"),
    "datasets-lists": partial(arrow, None),
}
