"""Train a small classifier on shuffled frames, straight from FOLDER/<class>/*.mp4.

If FOLDER does not exist, it is filled with videos of moving shapes.
"""

import argparse
import time
from pathlib import Path

import av
import numpy as np
import torch
from torch import nn
from torchvision.transforms import v2

import stoker

SHAPES = {
    "disc": lambda x, y: np.hypot(x, y) < 45,
    "ring": lambda x, y: abs(np.hypot(x, y) - 40) < 7,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) < 60,
}


def make_videos(folder, frames):
    random, (y, x) = np.random.default_rng(0), np.ogrid[:240, :320]
    for name, inside in SHAPES.items():
        (folder / name).mkdir(parents=True)
        for number in range(4):
            colour, phase = random.integers(120, 256, 3), random.uniform(0, 6)
            with av.open(str(folder / name / f"{number}.mp4"), "w") as video:
                stream = video.add_stream("libx264", rate=25, width=320, height=240)
                for angle in phase + np.arange(frames) / 4:
                    picture = np.full((240, 320, 3), 30, np.uint8)
                    picture[inside(x - 160 - 90 * np.cos(angle), y - 120 - 50 * np.sin(angle))] = (
                        colour
                    )
                    video.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
                video.mux(stream.encode())


def train(folder, size, epochs):
    paths = sorted(folder.glob("*/*.mp4"))
    classes = sorted({path.parent.name for path in paths})
    frames = stoker.sources.VideoFrames(
        paths,
        size=(size, size),
        labels=[classes.index(path.parent.name) for path in paths],
        transform=v2.Compose([v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]),
    )
    loader = stoker.DataLoader(frames, batch_size=32, shuffle=True)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 5, 2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5, 2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, len(classes))),
    )
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(1, epochs + 1):
        began, right = time.perf_counter(), 0
        for images, labels in loader:
            scores = model(images)
            optimiser.zero_grad()
            nn.functional.cross_entropy(scores, labels).backward()
            optimiser.step()
            right += (scores.argmax(1) == labels).sum().item()
        seconds = time.perf_counter() - began
        print(f"Epoch {epoch}: training accuracy {right / len(frames):.0%}, {seconds:.1f} s")
    print(loader.explain())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--frames", type=int, default=100, help="in each generated video")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.folder.exists():
        make_videos(arguments.folder, arguments.frames)
    train(arguments.folder, arguments.size, arguments.epochs)
