"""Real checkpoints of every kind, and the ways to damage each of their fields."""

import random
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from support import Samples, noisy, seed_all
from torch.utils import data

from stoker import DataLoader


class Holding:
    def __init__(self):
        self.rng, self.epoch = np.random.default_rng(3), 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.roll(self.rng.permutation(9), self.epoch).tolist())


class Drawing(Samples):
    def __init__(self):
        super().__init__(lambda index: (noisy(index), self.rng.random()), 9)
        self.rng = np.random.default_rng(1)


class Lines(data.IterableDataset):
    def __iter__(self):
        return map(noisy, range(7))


class Bookmarked(data.IterableDataset):
    read = 0

    def __iter__(self):
        while self.read < 7:
            self.read += 1
            yield self.read, random.random() if data.get_worker_info() else 0.0
        self.read = 0

    def state_dict(self):
        return {"read": np.int64(self.read)}

    def load_state_dict(self, state):
        self.read = int(state["read"])


class Bookmarking:
    read = passes = 0

    def __iter__(self):
        while self.read < 9:
            self.read += 1
            yield (self.read + self.passes) % 9
        self.read, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"read": self.read, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Tallying:
    """Each sample tells how many this copy of the Dataset has given."""

    def __init__(self, length=9):
        self.length, self.given = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.given += 1
        return index, self.given

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def loader_of(dataset=None, **arguments):
    dataset = Samples(noisy, 9) if dataset is None else dataset
    return DataLoader(dataset, 2, **{"num_workers": 0, "compile": False, **arguments})


class Kind(NamedTuple):
    make: Any
    taken: int | None = 2  # batches of the second epoch; None for all


KINDS = {
    "shuffled": Kind(partial(loader_of, shuffle=True)),
    "seed": Kind(partial(loader_of, shuffle=True, seed=7)),
    "shard": Kind(partial(loader_of, shuffle=True, shard="even")),
    "own sampler": Kind(lambda: loader_of(sampler=Holding())),
    "distributed": Kind(lambda: loader_of(sampler=data.DistributedSampler(range(9), 2, 1))),
    "epoch's end": Kind(
        lambda: loader_of(shuffle=True, generator=torch.Generator().manual_seed(5)), None
    ),
    "next epoch": Kind(partial(loader_of, shuffle=True), None),
    "sampler's state": Kind(lambda: loader_of(sampler=Bookmarking())),
    "Dataset's state in workers": Kind(lambda: loader_of(Tallying(), num_workers=2), 3),
    "replayed stream": Kind(lambda: loader_of(Lines())),
    "stream": Kind(lambda: loader_of(Bookmarked())),
    "stream's end": Kind(lambda: loader_of(Bookmarked()), None),
    "data pipe": Kind(
        lambda: loader_of(data.datapipes.iter.IterableWrapper(range(9)).shuffle(), shuffle=True)
    ),
    "torch's draws": Kind(lambda: loader_of(Drawing(), shuffle=True, rng="torch")),
    "workers": Kind(partial(loader_of, shuffle=True, num_workers=2, persistent_workers=True)),
    "stream in workers": Kind(lambda: loader_of(Bookmarked(), num_workers=2), 3),
    "torch's draws in workers": Kind(lambda: loader_of(Drawing(), num_workers=2, rng="torch"), 3),
}


def checkpoint_of(kind):
    seed_all()
    loader = kind.make()
    list(loader)
    loader.set_epoch(1)
    list(islice(batches := iter(loader), kind.taken))
    state = loader.state_dict()
    batches.close(), loader.close()
    return state


def without_checksum(state):
    """The checkpoint in format 1, or with rng="torch" in format 2."""
    return {**state, "rank": state["rank"][0], "format": 2 if "draws" in state else 1}


def mutations(value, rng, path=()):
    """The path of a field, what was done to it, and the whole value with that change."""
    for how, changed in _changes(value, rng):
        yield path, how, changed
    if isinstance(value, dict):
        for name, part in value.items():
            yield (*path, name), "deleted", {k: v for k, v in value.items() if k != name}
            for *change, changed in mutations(part, rng, (*path, name)):
                yield *change, {**value, name: changed}
    elif isinstance(value, (list, tuple)):
        count = len(value)
        # Of a generator's 625 words, the ends and one between.
        for at in range(count) if count < 9 else (0, rng.randrange(1, count - 1), count - 1):
            before, after = value[:at], value[at + 1 :]
            yield (*path, at), "deleted", before + after
            for *change, changed in mutations(value[at], rng, (*path, at)):
                yield *change, before + type(value)([changed]) + after


def _changes(value, rng):
    if value is not None:
        yield "blanked", None
    yield "retyped", 1 if isinstance(value, str) else "1"
    yield "retyped", [value] if not isinstance(value, list) else {0: value}
    if isinstance(value, bool):
        yield "changed", not value
    elif isinstance(value, (int, float)):
        yield from (("changed", value + 1), ("changed", value - 1))
        yield "retyped", float(value) if isinstance(value, int) else complex(value)
    elif isinstance(value, str):
        yield "changed", value + "1"
    elif isinstance(value, bytes):
        at = rng.randrange(len(value))
        yield "changed", value[:at] + bytes([value[at] ^ 1]) + value[at + 1 :]
    elif isinstance(value, torch.Tensor):
        changed = value.clone()
        changed[rng.randrange(len(value))] ^= 1
        yield from (("changed", changed), ("retyped", value.float()))
    if isinstance(value, (str, bytes, list, tuple, torch.Tensor)) and len(value):
        yield "truncated", value[: len(value) // 2]
    elif isinstance(value, dict) and value:
        yield "truncated", dict(islice(value.items(), len(value) // 2))
