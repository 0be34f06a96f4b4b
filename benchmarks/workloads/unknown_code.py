"""Workloads whose Dataset no plan follows, so that only the workers and the tuner can help."""

import time
from functools import cache, partial

import numpy as np
import torch

from benchmarks.harness import (
    BEST_TORCH,
    Contender,
    Target,
    TorchLoader,
    Workload,
    contender,
    scratch,
    shared,
    torch_sweep,
)
from stoker import DataLoader


def opaque(function):
    """Marks a function as unknown code: it has no source, so Stoker can only call it."""
    function.__code__ = function.__code__.replace(co_filename="<no source>")
    return function


class Spinning:
    """Each sample is a loop of a fixed length."""

    def __init__(self, seconds, count):
        self.count, self.turns = count, 100_000
        best = min(self._time_one() for _ in range(20))
        self.turns = round(self.turns * seconds / best)

    def _time_one(self):
        began = time.perf_counter()
        self[0]
        return time.perf_counter() - began

    def __len__(self):
        return self.count

    @opaque
    def __getitem__(self, index):
        total = index
        for turn in range(self.turns):
            total ^= turn
        return np.full(16, total, np.float32), index


def spinning(seconds, count, batch_size):
    dataset = Spinning(seconds, count)
    seeding = 10e-6 * count + 150e-6 * count / batch_size
    ours = partial(DataLoader, dataset, batch_size, shuffle=True)
    return Workload(
        [
            Contender("stoker", ours),
            Contender("stoker w=0", partial(ours, num_workers=0)),
            Contender("stoker w=2", partial(ours, num_workers=2)),
            *torch_sweep(dataset, batch_size, (0, 2, 4), shuffle=True),
        ],
        [
            Target("stoker w=0", "torch w=0", 0.9, seeding),
            Target("stoker w=2", "torch w=2", 0.9, seeding / 2),
            Target("stoker", BEST_TORCH, 0.9, seeding / 2),
        ],
        verified_batches=4,
    )


class Sleeping:
    def __len__(self):
        return 18

    def __getitem__(self, index):
        time.sleep(0.05)
        return torch.full((8,), index)


def first_batch():
    """The time is the wait for an epoch's first batch, `iter()` included."""

    def consume(loader):
        began, waits = time.perf_counter(), []
        for _ in loader:
            waits.append(time.perf_counter() - began)
            time.sleep(0.2)
        return waits[0]

    common = {"dataset": Sleeping(), "batch_size": 3, "shuffle": True, "num_workers": 3}
    return Workload(
        [
            contender("stoker", DataLoader, **common),
            contender("stoker persistent", DataLoader, **common, persistent_workers=True),
            contender("stoker overlap", DataLoader, **common, seed=0, overlap_epochs=True),
            contender("torch", TorchLoader, **common),
            contender("torch persistent", TorchLoader, **common, persistent_workers=True),
        ],
        [
            Target("stoker", "torch", 2),
            Target("stoker persistent", "torch persistent", 2),
            Target("stoker overlap", "torch", 20),
        ],
        consume,
    )


class SlowFrames:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import cv2

        time.sleep(0.01)
        image = cv2.resize(cv2.imread(self.paths[index]), (224, 224))
        return torch.from_numpy(image).permute(2, 0, 1).float() / 255


@cache
def frame_files():
    import cv2

    video, paths = cv2.VideoCapture(str(shared("video/one-by-one-person-detection.mp4"))), []
    while (frame := video.read()[1]) is not None:
        paths.append(f"{scratch()}/{len(paths):05}.jpg")
        cv2.imwrite(paths[-1], frame)
    return paths


def latency():
    dataset = SlowFrames(frame_files())

    class WithSpdl:
        def __iter__(self):
            from spdl.pipeline import PipelineBuilder

            builder = PipelineBuilder().add_source(torch.randperm(len(dataset)).tolist())
            builder = builder.pipe(dataset.__getitem__, concurrency=32).aggregate(32)
            pipeline = builder.pipe(torch.stack).add_sink(4).build(num_threads=33)
            with pipeline.auto_stop():
                yield from pipeline

    return Workload(
        [
            contender("stoker", DataLoader, dataset, 32, shuffle=True),
            contender("stoker persistent", DataLoader, dataset, 32, True, persistent_workers=True),
            contender("stoker threads", DataLoader, dataset, 32, True, executor="threads"),
            *torch_sweep(dataset, 32, (8, 16, 32), shuffle=True),
            Contender("spdl", WithSpdl, needs="spdl"),
        ],
        [Target("stoker", BEST_TORCH, 0.9, epoch=1), Target("stoker", BEST_TORCH, 0.9)],
        verified_batches=2,
    )


class Windows:
    def __init__(self, series, length):
        self.series, self.length = series, length

    def __len__(self):
        return len(self.series) - self.length + 1

    def __getitem__(self, index):
        return self.series[index : index + self.length]


class UnknownWindows(Windows):
    @opaque
    def __getitem__(self, index):
        return self.series[index : index + self.length]


def big(kind, ratio, batch_size=28, batches=6):
    dataset = kind(torch.randn(1440 + batch_size * batches - 1, 3969), 1440)

    class Copying:
        """The limit: the same bytes into one buffer, which no loader may reuse so freely."""

        def __init__(self):
            self.buffer = torch.empty(batch_size, 1440, 3969)

        def __iter__(self):
            for indices in torch.randperm(len(dataset)).split(batch_size):
                for row, index in zip(self.buffer, indices.tolist(), strict=True):
                    row.copy_(dataset[index])
                yield self.buffer

    return Workload(
        [
            contender("stoker", DataLoader, dataset, batch_size, shuffle=True),
            contender("stoker w=2", DataLoader, dataset, batch_size, shuffle=True, num_workers=2),
            *torch_sweep(dataset, batch_size, (0, 2), shuffle=True),
            Contender("copy_", Copying),
        ],
        [Target(name, BEST_TORCH, ratio) for name in ("stoker", "stoker w=2")]
        + [Target("stoker", "copy_", 0.75)] * (kind is Windows),
        verified_batches=1,
    )


WORKLOADS = {
    "opaque-10us": partial(spinning, 10e-6, 64_000, 64),
    "opaque-1ms": partial(spinning, 1e-3, 1280, 32),
    "opaque-20ms": partial(spinning, 20e-3, 96, 8),
    "first-batch": first_batch,
    "latency": latency,
    "big-unknown": partial(big, UnknownWindows, 2),
}
