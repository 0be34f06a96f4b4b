"""The same work as elsewhere, with Datasets that a user has written."""

from functools import cache, partial

import torch
from torch.utils.data import Dataset

from benchmarks.gallery import GALLERY, Materials
from benchmarks.gallery.arrays import PlainPair
from benchmarks.harness import (
    BEST_TORCH,
    Target,
    Workload,
    cold,
    scratch,
    shared,
    torch_sweep,
    warm_only,
)
from benchmarks.workloads import in_memory, overheads, photos, unknown_code


class Frames(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import cv2

        image = cv2.resize(cv2.imread(self.paths[index]), (224, 224))
        return torch.from_numpy(image).permute(2, 0, 1).float() / 255


def frames():
    dataset = Frames(unknown_code.frame_files())
    contenders = [warm_only("stoker", dataset, 32), cold("stoker cold", dataset, 32)]
    contenders += torch_sweep(dataset, 32, (0, 2, 3), shuffle=True)
    targets = [Target("stoker", BEST_TORCH, 15), Target("stoker cold", BEST_TORCH, 1)]
    return Workload(contenders, targets, verified_batches=2, samples=len(dataset))


def table():
    dataset = PlainPair(Materials(scratch(), [], 500_000, 0, 0))
    return in_memory.against_torch(dataset, 1024, 60, counts=(0,), verified_batches=50)


class Photos(Dataset):
    def __init__(self, samples, transform):
        self.samples, self.transform = samples, transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        from PIL import Image

        path, label = self.samples[index]
        return self.transform(Image.open(path).convert("RGB")), label


def own_photos():
    folder = photos.folder("train")
    both = {"stoker": Photos(folder.samples, folder.transform), "stoker, ImageFolder": folder}
    contenders = [
        warm_only(name, dataset, photos.BATCH, cache="2GB") for name, dataset in both.items()
    ]
    contenders += [cold(f"{name} cold", dataset, photos.BATCH) for name, dataset in both.items()]
    # As fast, within the noise between two runs of the same thing.
    targets = [Target(f"stoker{s}", f"stoker, ImageFolder{s}", 0.9) for s in ("", " cold")]
    return Workload(contenders, targets, verified_batches=2, samples=len(folder))


@cache
def materials():
    (scratch() / "gallery").mkdir()
    return Materials(
        scratch() / "gallery", sorted(shared("photos").glob("*/*.jpg")), 16_000, 192, 224
    )


def exhibit(name):
    dataset = GALLERY[name](materials())
    batch_size = 16 if len(dataset) < 1000 else 128
    contenders = [warm_only("stoker", dataset, batch_size, cache="1GB")]
    contenders += torch_sweep(dataset, batch_size, (0, 2), shuffle=True)
    seeding = 10e-6 * len(dataset) + 150e-6 * len(dataset) / batch_size
    allowance = overheads.EACH_ITER + seeding * (dataset.runs != "whole")
    targets = [
        Target("stoker", BEST_TORCH, 0.9, allowance),
        Target("stoker", BEST_TORCH, 0.9, allowance + overheads.ONCE, epoch=0),
    ]
    return Workload(contenders, targets, None, 2, len(dataset))


WORKLOADS = {
    "table-own": table,
    "big": partial(unknown_code.big, unknown_code.Windows, 5),
    "frames": frames,
    "photos-own": own_photos,
}
EXHIBITS = {f"gallery-{name}": partial(exhibit, name) for name in GALLERY}
