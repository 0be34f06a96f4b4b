"""`python -m benchmarks.soak`: many epochs, some abandoned, with workers killed at random.

It fails if a batch is wrong, or if memory, descriptors or the number of processes grow.
"""

import argparse
import random
import sys
import time
from contextlib import suppress

import psutil
import torch

from benchmarks.footprint import family_memory
from stoker import DataLoader

_ALLOWED_GROWTH_MB = 24


class Labelled:
    def __len__(self):
        return 96

    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.full((30_000,), float(index)), index


def run_epoch(loader, chance, me):
    stop = chance.choice([None, None, chance.randrange(len(loader))])
    seen, kept = [], []
    for number, (values, labels) in enumerate(loader):
        seen += labels.tolist()
        if chance.random() < 0.2:
            kept.append((values, labels))
        if chance.random() < 0.03 and (children := me.children()):
            with suppress(psutil.NoSuchProcess):
                chance.choice(children).kill()
        if number == stop:
            break
    assert len(set(seen)) == len(seen) and (stop is not None or len(seen) == 96), seen
    assert all((values == labels[:, None]).all() for values, labels in kept)
    return loader.stats().restarts


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--epochs", type=int, default=1000)
    epochs = parser.parse_args().epochs
    settings = [
        {},
        {"num_workers": 3},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "seed": 0, "overlap_epochs": True},
    ]
    loaders = [DataLoader(Labelled(), 8, True, **each) for each in settings]
    chance, me, readings, restarts = random.Random(0), psutil.Process(), [], 0
    for epoch in range(1, epochs + 1):
        restarts += run_epoch(loaders[epoch % len(loaders)], chance, me)
        if epoch % max(epochs // 10, 1) == 0:
            # A whole quiet epoch each, so that every reading finds all kept workers alive.
            for loader in loaders:
                for _ in loader:
                    pass
            readings.append((family_memory(me) / 1e6, me.num_fds(), len(me.children())))
            print(
                f"epoch {epoch}: %.0f MB, %d descriptors, %d workers," % readings[-1],
                restarts,
                "restarts",
            )
    early, late = (
        [max(column) for column in zip(*part, strict=True)] for part in (readings[:5], readings[5:])
    )
    flat = late[0] <= early[0] + _ALLOWED_GROWTH_MB and late[1] <= early[1] and late[2] <= early[2]
    print("flat" if flat else "GROWING")
    return int(not flat)


if __name__ == "__main__":
    sys.exit(main())
