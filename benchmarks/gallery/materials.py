"""The data that the gallery's Datasets are made from."""

from functools import cached_property

import numpy as np
import pandas as pd
from PIL import Image

GALLERY = {}


def exhibit(runs):
    """`runs` is how it should be loaded: in "whole" batches, "kept", "start kept" or "as it is"."""

    def register(cls):
        cls.runs = runs
        GALLERY[cls.__name__] = cls
        return cls

    return register


class Materials:
    def __init__(self, folder, photos, rows, files, side):
        self.folder, self.rows, self.files, self.side = folder, rows, files, side
        self._photos = photos

    def random(self, *shape, dtype=np.float32):
        return np.random.default_rng(0).standard_normal(shape).astype(dtype)

    def integers(self, high, *shape, dtype=np.int64):
        return np.random.default_rng(1).integers(0, high, shape, dtype=dtype)

    @cached_property
    def table(self):
        table = pd.DataFrame(self.random(self.rows, 12, dtype=float)).add_prefix("f")
        return table.assign(target=self.integers(2, self.rows))

    @cached_property
    def catalogue(self):
        """A row for each of `files` images, with a mask and an array beside each."""
        names = [f"{number:05}" for number in range(self.files)]
        for number, name in enumerate(names):
            photo = self._photos[number % len(self._photos)]
            (self.folder / f"{name}.jpg").write_bytes(photo.read_bytes())
            with Image.open(photo) as image:
                mask = image.convert("L").point(lambda level: 255 * (level > 128))
            mask.save(self.folder / f"{name}.png", compress_level=1, icc_profile=None)
            np.save(self.folder / f"{name}.npy", self.random(64, 128) + number)
        return pd.DataFrame({"image_id": names, "label": self.integers(5, self.files)})

    @cached_property
    def paths(self):
        return [f"{self.folder}/{name}.jpg" for name in self.catalogue.image_id]

    @cached_property
    def labels(self):
        return self.catalogue.label.tolist()
