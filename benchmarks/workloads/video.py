"""Shuffled frames straight from a video, beside seeking with OpenCV and a dump to JPEG files."""

import os
import shutil
from functools import cache, partial

import numpy as np
import torch
from torchvision.transforms import v2

from benchmarks.harness import (
    BEST_TORCH,
    Contender,
    Target,
    TorchLoader,
    Workload,
    cold,
    drain,
    scratch,
    shared,
    torch_sweep,
    warm_only,
)
from benchmarks.workloads.indexing import indexing
from stoker.sources import VideoFrames

SIZE, BATCH = 224, 32
# An epoch of seeking takes minutes, so a part of one is timed and scaled.
SEEKING_BATCHES = 3


def to_tensor(picture):
    import cv2

    picture = cv2.cvtColor(cv2.resize(picture, (SIZE, SIZE)), cv2.COLOR_BGR2RGB)
    return torch.from_numpy(picture).permute(2, 0, 1).float() / 255


class Seeking(torch.utils.data.Dataset):
    def __init__(self, path, count):
        import cv2

        self.capture, self.count = cv2.VideoCapture(str(path)), count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        import cv2

        self.capture.set(cv2.CAP_PROP_POS_FRAMES, index)
        return to_tensor(self.capture.read()[1])


class Dumped(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(map(str, folder.iterdir()))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import cv2

        return to_tensor(cv2.imread(self.paths[index]))


class Sequential:
    """The same work in the file's order, which is the least that decoding can cost."""

    def __init__(self, path):
        self.path = path

    def __iter__(self):
        import av

        scaler = av.video.reformatter.VideoReformatter()
        with av.open(str(self.path)) as container:
            for frame in container.decode(video=0):
                picture = scaler.reformat(frame, SIZE, SIZE, "rgb24", threads=1).to_ndarray()
                yield np.multiply(picture, 1 / 255, dtype=np.float32)


@cache
def dump(path):
    import cv2

    folder, capture, number = scratch() / f"dump-{path.stem}", cv2.VideoCapture(str(path)), 0
    folder.mkdir()
    while (read := capture.read())[0]:
        cv2.imwrite(str(folder / f"{number:05}.jpg"), read[1])
        number += 1
    return folder


def seeking(path, count):
    sampler = torch.utils.data.RandomSampler(range(count), num_samples=SEEKING_BATCHES * BATCH)
    return TorchLoader(Seeking(path, count), BATCH, sampler=sampler)


def scaled(loader):
    if isinstance(getattr(loader, "dataset", None), Seeking):
        return drain(loader) * len(loader.dataset) / len(loader.sampler)
    return drain(loader)


def video(name, uncached):
    path = shared(f"video/{name}")
    frames = VideoFrames(path, size=(SIZE, SIZE), transform=v2.ToDtype(torch.float32, scale=True))
    seeker = Contender("OpenCV seeking", partial(seeking, path, len(frames)))
    if uncached:
        contenders = [warm_only("stoker", frames, BATCH, cache=False), seeker]
        return Workload(contenders, [Target("stoker", seeker.name, 1)], scaled, 1, len(frames))
    dumped = torch_sweep(Dumped(dump(path)), BATCH, (0, 2, 3), shuffle=True)
    for each in dumped:
        each.name = f"JPEG dump, {each.name}"
    contenders = [
        warm_only("stoker", frames, BATCH),
        cold("stoker cold", frames, BATCH),
        Contender("one sequential pass", partial(Sequential, path)),
        seeker,
        *dumped,
    ]
    targets = [Target("stoker cold", "one sequential pass", 0.7), Target("stoker", BEST_TORCH, 15)]
    return Workload(contenders, targets, scaled, 1, len(frames))


@cache
def copies(count):
    folder = scratch() / f"videos-{count}"
    folder.mkdir()
    first = shutil.copyfile(shared("video/bottle-detection.mp4"), folder / "0.mp4")
    for number in range(1, count):
        os.link(first, folder / f"{number}.mp4")
    return folder


WORKLOADS = {
    "video": partial(video, "one-by-one-person-detection.mp4", False),
    "video-uncached": partial(video, "one-by-one-person-detection.mp4", True),
    "video-sparse": partial(video, "bottle-detection.mp4", False),
    "video-sparse-uncached": partial(video, "bottle-detection.mp4", True),
    "video-index": partial(indexing, lambda count: partial(VideoFrames, copies(count))),
}
