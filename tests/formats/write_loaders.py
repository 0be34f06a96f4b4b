"""Writes a sample of pickled loaders, with the files that they read and the batches that they give.

Run it with a release's `src` and `tests` on PYTHONPATH: `python write_loaders.py loaders-X.zip`.
A sample is never written again: it stands for the pickles that users of that release hold.
"""

import os
import pickle
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from media import write_series, write_video
from support import epoch, picture, seed_all
from torchvision import datasets, transforms

import stoker

# Loaders hold absolute paths. This one leads to wherever the sample is unpacked and used.
HERE = Path("/proc/self/cwd")


def write_files():
    for number in range(8):
        path = HERE / "photos" / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(9, 10, number).save(path)
    # Lossless and in RGB, so that every version of FFmpeg gives the same frames.
    write_video(HERE / "video.mkv", 6, "ffv1", (8, 8), {"pixel_format": "bgr0"})
    for number in range(3):
        write_series(HERE / "studies" / str(number), 2, number, (4, 4))


def loaders():
    rows = torch.utils.data.TensorDataset(torch.arange(24.0).view(12, 2), torch.arange(12))
    steps = [transforms.RandomCrop(4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    photos = datasets.ImageFolder(HERE / "photos", transforms.Compose(steps))
    video = stoker.sources.VideoFrames(HERE / "video.mkv", clip_length=2, labels=[7])
    studies = sorted((HERE / "studies").iterdir())
    volumes = stoker.sources.DicomVolumes(studies, slices=1, sampling="random", labels=[0, 1, 0])
    cache = stoker.Cache("10MB", HERE / "cache")
    generator = torch.Generator().manual_seed(5)
    yield "new", stoker.DataLoader(rows, 4, True)
    in_mid_epoch = {
        "auto": stoker.DataLoader(photos, 2, True),
        "generator": stoker.DataLoader(rows, 4, True, num_workers=0, generator=generator),
        "seed-and-cache": stoker.DataLoader(photos, 2, True, seed=3, cache=cache),
        "workers": stoker.DataLoader(photos, 2, True, num_workers=2, seed=3, cache="10MB"),
        "persistent": stoker.DataLoader(photos, 2, True, num_workers=1, persistent_workers=True),
        "options": stoker.DataLoader(
            rows, 5, True, device="cpu", seed=1, shard="even", on_error="skip", compile=False
        ),
        "video": stoker.DataLoader(video, 2, True, seed=3),
        "dicom": stoker.DataLoader(volumes, 2, True, seed=3),
    }
    for name, loader in in_mid_epoch.items():
        list(loader)
        batches = iter(loader)
        next(batches)
        yield name, loader
    resumed = stoker.DataLoader(photos, 2, True, seed=3)
    resumed.load_state_dict(in_mid_epoch["seed-and-cache"].state_dict())
    yield "resumed", resumed


def main(target):
    warnings.filterwarnings("ignore", ".*[Pp]ickl")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_files()
        seed_all()
        pickles = {name: pickle.dumps(loader) for name, loader in loaders()}
        for name, content in pickles.items():
            copy = pickle.loads(content)
            Path(f"{name}.pickle").write_bytes(content)
            torch.save([epoch(copy, seed) for seed in (0, 1)], f"{name}.pt")
            copy.close()
        shutil.rmtree("cache", ignore_errors=True)
        shutil.make_archive(str(target.with_suffix("")), "zip")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
