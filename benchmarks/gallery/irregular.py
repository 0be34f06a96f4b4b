"""Random draws, loops, branches on the data and state, inside `__getitem__` itself."""

import random

import cv2
import numpy as np
import torch
from PIL import Image

from benchmarks.gallery.arrays import Rows, Series
from benchmarks.gallery.images import Files, PathsAndLabels
from benchmarks.gallery.materials import exhibit


@exhibit("start kept")
class InlineFlip(Files):
    def __getitem__(self, index):
        image = cv2.resize(cv2.imread(self.paths[index]), (self.size, self.size))
        if random.random() < 0.5:
            image = image[:, ::-1].copy()
        return torch.from_numpy(image).permute(2, 0, 1), self.labels[index]


@exhibit("start kept")
class ConvertIfNeeded(Files):
    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        if image.mode != "RGB":
            image = image.convert("RGB")
        return self.transform(image), self.labels[index]


@exhibit("start kept")
class RetryOnError(Files):
    def read(self, index):
        with open(self.paths[index], "rb") as file:
            return Image.open(file).convert("RGB")

    def __getitem__(self, index):
        try:
            image = self.read(index)
        except OSError:
            image = self.read((index + 1) % len(self))
        return self.transform(image), self.labels[index]


@exhibit("start kept")
class Mixup(Files):
    def __init__(self, m):
        super().__init__(m)
        self.base = PathsAndLabels(m)

    def __getitem__(self, index):
        image, label = self.base[index]
        if np.random.rand() < 0.3:
            image = 0.7 * image + 0.3 * self.base[np.random.randint(len(self.base))][0]
        return image, label


@exhibit("kept")
class Clips(Files):
    def __getitem__(self, index):
        frames = []
        for path in self.paths[index // 4 * 4 :][:4]:
            frames.append(cv2.resize(cv2.imread(path, 0), (self.size, self.size)))
        return np.stack(frames)


@exhibit("as it is")
class Noisy(Rows):
    def __getitem__(self, index):
        return self.X[index] + np.random.randn(64).astype(np.float32), self.y[index]


@exhibit("as it is")
class RandomWindow(Series):
    def __getitem__(self, _):
        start = random.randrange(self.count)
        return torch.from_numpy(self.series[start : start + self.seq_len])


@exhibit("as it is")
class OwnCache(Rows):
    def __init__(self, m):
        super().__init__(m)
        self.cache = {}

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = torch.tensor(np.sort(self.X[index]))
        return self.cache[index], self.y[index]
