"""Train a small classifier on (200, 200, 200) volumes: 50 slices of each of four MRI sequences.

FOLDER holds <study>/<sequence>/*.dcm, and labels.csv with a line "study,label" for each study.
If it does not exist, it is filled with phantoms, half of which have a bright spot.
"""

import argparse
import csv
import time
from pathlib import Path

import numpy as np
import pydicom
import torch
from torch import nn

import stoker

# The brightness of a phantom's shell, its inside and its spot.
SEQUENCES = {
    "FLAIR": (300, 450, 950),
    "T1w": (800, 500, 250),
    "T1wCE": (750, 400, 1000),
    "T2w": (200, 650, 900),
}


def write_series(folder, volume):
    folder.mkdir(parents=True)
    series = pydicom.uid.generate_uid()
    for depth, image in enumerate(volume):
        data = pydicom.Dataset()
        data.SOPClassUID, data.SeriesInstanceUID = pydicom.uid.MRImageStorage, series
        data.ImagePositionPatient = [0, 0, 3 * depth]
        data.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        data.set_pixel_data(image, "MONOCHROME2", 16)
        data.save_as(folder / f"Image-{depth}.dcm", enforce_file_format=True)


def make_studies(folder, count, slices):
    random = np.random.default_rng(0)
    for number in range(count):
        spot = random.uniform(-0.25, 0.25, 3)
        for name, (shell, inside, bright) in SEQUENCES.items():
            depth = slices * (3 if name == "T2w" else 5) // 4
            z, y, x = np.ogrid[-0.8 : 0.8 : depth * 1j, -1:1:128j, -1.2:1.2:128j]
            radius = np.sqrt(x**2 + y**2 + z**2)
            in_spot = (x - spot[0]) ** 2 + (y - spot[1]) ** 2 + (z - spot[2]) ** 2 < number % 2 / 9
            volume = np.select([in_spot, radius < 0.82, radius < 0.92], [bright, inside, shell])
            volume += random.integers(0, 60, volume.shape)
            write_series(folder / f"{number:05}" / name, volume.astype(np.uint16))
    (folder / "labels.csv").write_text("".join(f"{n:05},{n % 2}\n" for n in range(count)))


def train(folder, size, slices, epochs):
    rows = list(csv.reader((folder / "labels.csv").read_text().splitlines()))
    studies = stoker.sources.DicomVolumes(
        [folder / study for study, _ in rows],
        series=list(SEQUENCES),
        size=(size, size),
        slices=slices,
        sampling="random",
        window=(500, 1000),
        labels=[int(label) for _, label in rows],
    )
    loader = stoker.DataLoader(studies, batch_size=2, shuffle=True)
    model = nn.Sequential(
        nn.Unflatten(1, (len(SEQUENCES), slices)),  # a channel for each sequence
        *(nn.Conv3d(len(SEQUENCES), 16, (2, 8, 8), (2, 8, 8)), nn.ReLU()),
        *(nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(16, 2)),
    )
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for epoch in range(1, epochs + 1):
        began, total = time.perf_counter(), 0.0
        for volumes, labels in loader:
            loss = nn.functional.cross_entropy(model(volumes), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item()
        seconds = time.perf_counter() - began
        print(f"Epoch {epoch}: loss {total / len(loader):.3f}, {seconds:.1f} s")
    print(loader.explain())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--studies", type=int, default=8, help="how many to generate")
    parser.add_argument("--size", type=int, default=200)
    parser.add_argument("--slices", type=int, default=50, help="of each sequence")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    if not arguments.folder.exists():
        make_studies(arguments.folder, arguments.studies, arguments.slices)
    train(arguments.folder, arguments.size, arguments.slices, arguments.epochs)
