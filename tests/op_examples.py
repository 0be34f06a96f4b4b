"""The names that the examples of an `Op` can use. Any other name is imported as a module."""

import builtins
import itertools
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import torch
from media import write_series
from PIL import Image

from stoker.ops import table

RECORDS = [op for records in table.TABLE.values() for op in records]
_FOLDER = tempfile.TemporaryDirectory()
_SERIAL = itertools.count()


def saved(write, suffix, *arguments):
    """The path of a new file, which `write(path, *arguments)` has made."""
    path = Path(_FOLDER.name, f"{next(_SERIAL)}{suffix}")
    write(path if write is Path.write_bytes else str(path), *arguments)
    return str(path)


def dicom(random):
    folder = Path(_FOLDER.name, str(next(_SERIAL)))
    write_series(folder, 1, int(random.integers(1000)), (4, 4))
    return pydicom.dcmread(str(next(folder.iterdir())))


def pixels(random):
    return random.integers(0, 256, (8, 10, 3), np.uint8)


VALUES = {
    "floats": lambda random: random.random((4, 6), np.float32),
    "row": lambda random: random.random(6, np.float32),
    "ints": lambda random: random.integers(1, 10, (4, 6)),
    "mask": lambda random: random.random((4, 6)) > 0.5,
    "tensor": lambda random: torch.from_numpy(random.random((4, 6), np.float32)),
    "pixels": pixels,
    "grey": lambda random: pixels(random)[..., 0].copy(),
    "image": lambda random: Image.fromarray(pixels(random)),
    "number": lambda random: float(random.random() + 1),
    "count": lambda random: int(random.integers(1, 9)),
    "numbers": lambda random: random.integers(1, 9, 5).tolist(),
    "mapping": lambda random: {"a": int(random.integers(9)), "b": 2},
    "text": lambda random: f"a/cat_{random.integers(99)}.jpg",
    "path": lambda random: Path(f"a/cat_{random.integers(99)}.jpg"),
    "series": lambda random: pd.Series(random.random(3), list("abc")),
    "frame": lambda random: pd.DataFrame(random.random((4, 3)), columns=list("abc")),
    "dicom": dicom,
}


class Names(dict):
    """Each seed gives other values of the same shapes, and each use a new copy."""

    def __init__(self, seed):
        super().__init__(saved=saved, Path=Path)
        self._seed = seed

    def __missing__(self, name):
        if name in VALUES:
            return VALUES[name](np.random.default_rng(self._seed))
        return vars(builtins)[name] if name in vars(builtins) else import_module(name)


def arguments(example, seed):
    return eval(f"(lambda *args, **options: (args, options))({example})", {}, Names(seed))
