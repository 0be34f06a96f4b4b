"""Proof, contents included, that workers' copy of a Dataset is still what the Dataset is."""

import ctypes
import gc
import os
import sys
import zlib
from operator import is_
from typing import Any

import numpy as np
import torch

from stoker.memory.pages import extent
from stoker.plan.kinds import ATOMS, CONTAINERS
from stoker.plan.reach import Reach
from stoker.plan.steps import Unsupported

# With more than this to read, forking new workers is cheaper.
_MAX_BYTES, _MAX_ENTRIES = 32 << 20, 300_000
# Code that uses these can reach what no walk finds.
_DYNAMIC = {"eval", "exec", "globals", "import_module", "__import__", "modules"}
# Libraries keep their settings as globals of these.
SETTINGS = (
    ("PIL.Image", "MAX_IMAGE_PIXELS"),
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"),
    ("torchvision", "_image_backend"),
    ("torchvision.tv_tensors._torch_function_helpers", "_TORCHFUNCTION_SUBCLASS"),
)


class Fingerprint:
    """Covers what a `Watch` leaves out. Raises `Unsupported` if that cannot be done cheaply."""

    def __init__(self, found: Reach) -> None:
        if found.sealed or found.names & _DYNAMIC:
            raise Unsupported("some of the Dataset's state cannot be seen")
        if found.user_modules and found.names & {"getattr", "vars", "__dict__"}:
            raise Unsupported("the code may look up a module's globals by name")
        self._found = found
        self._objects, self._values = self._read()

    def matches(self) -> bool:
        try:
            objects, values = self._read()
        except Unsupported:
            return False
        same = len(objects) == len(self._objects) and all(map(is_, objects, self._objects))
        return same and values == self._values

    def _read(self) -> tuple[list[Any], list[Any]]:
        found = self._found
        objects, lengths = _entries([container for _, container in found.bulk])
        for owner in found.libraries:
            objects += vars(owner).values()
        objects += [vars(sys.modules[m]).get(name) for m, name in SETTINGS if m in sys.modules]
        objects += torch.utils.data._utils.collate.default_collate_fn_map.values()
        ambient = [
            dict(os.environ),
            os.getcwd(),
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
        ]
        return objects, [*ambient, lengths, *_checksums([array for _, array in found.arrays])]


def _entries(containers: list[Any]) -> tuple[list[Any], list[int]]:
    """All that lies in the containers, at any depth, with each container's length."""
    entries: list[Any] = []
    lengths: list[int] = []
    while containers:
        lengths += map(len, containers)
        if sum(lengths) > _MAX_ENTRIES:
            raise Unsupported("there are too many entries to compare")
        level = gc.get_referents(*containers)
        if not set(map(type, level)) <= {*ATOMS, *CONTAINERS}:
            raise Unsupported("a long container holds objects")
        entries += level
        # The collector passes over a dict's keys if they are all strings.
        entries += [key for each in containers if type(each) is dict for key in each]
        containers = [each for each in level if type(each) not in ATOMS]
    return entries, lengths


def _checksums(arrays: list[Any]) -> list[int]:
    if any(isinstance(each, np.ndarray) and each.dtype.hasobject for each in arrays):
        objects = [e for a in arrays if getattr(a, "dtype", None) == np.dtype("O") for e in a.flat]
        if not ATOMS.issuperset(map(type, objects)):
            raise Unsupported("an array holds objects")
    # A file mapped for reading is the same memory in every process.
    regions = [extent(each) for each in arrays if getattr(each, "mode", None) != "r"]
    if sum(size for _, size in regions) > _MAX_BYTES:
        raise Unsupported("there are too many bytes to compare")
    return [zlib.crc32((ctypes.c_char * size).from_address(at)) for at, size in regions if size]
