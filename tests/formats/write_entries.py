"""Writes a zip of the cache entries of recorded runs: `python write_entries.py NAME.zip`."""

import random
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import stoker


class Whole:
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return {"ids": list(range(20)), "x": torch.ones(2, 3).T, "name": f"sample {index}"}


class Start(Whole):
    def __getitem__(self, index):
        return np.asarray(Image.open(self.path).convert("L")) + random.randrange(2)


class Declared(Whole):
    @stoker.cached
    def __getitem__(self, index):
        return self.path.stat().st_size > 0, np.arange(300)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(sys.argv[1], "w", 8) as archive:
        Image.new("RGB", (300, 200), (7, 7, 7)).save(picture := Path(folder, "0.png"))
        time.sleep(0.1)
        for cls in (Whole, Start, Declared):
            cache = stoker.Cache(directory=(directory := Path(folder, cls.__name__)))
            loader = stoker.DataLoader(cls(picture), collate_fn=list, num_workers=0, cache=cache)
            for _ in range(3):
                list(loader)
            for entry in directory.glob("*/*/??/*"):
                archive.write(entry, entry.relative_to(folder))
