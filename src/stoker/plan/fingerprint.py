"""Proof, contents included, that workers' copy of a Dataset is still what the Dataset is."""

import ctypes
import os
import sys
import zlib
from typing import Any

import torch

from stoker.memory.pages import extent
from stoker.plan.contents import Contents, same_objects
from stoker.plan.files.scope import SETTINGS
from stoker.plan.reach import Reach
from stoker.plan.steps import Unsupported

# With more than this to read, forking new workers is cheaper.
_MAX_BYTES = 32 << 20
# Code that uses these can reach what no walk finds.
_DYNAMIC = {"eval", "exec", "globals", "import_module", "__import__", "modules"}


class Fingerprint:
    """Covers what `Watch` and `Contents` leave out, or raises `Unsupported`."""

    def __init__(self, found: Reach, contents: Contents) -> None:
        if not contents.complete or found.caches or found.sealed or found.names & _DYNAMIC:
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
        return same_objects(objects, self._objects) and values == self._values

    def _read(self) -> tuple[list[Any], list[Any]]:
        found = self._found
        objects: list[Any] = []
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
        return objects, [*ambient, *_checksums([array for _, array in found.arrays])]


def _checksums(arrays: list[Any]) -> list[int]:
    # A file mapped for reading is the same memory in every process.
    regions = [extent(each) for each in arrays if getattr(each, "mode", None) != "r"]
    if sum(size for _, size in regions) > _MAX_BYTES:
        raise Unsupported("there are too many bytes to compare")
    return [zlib.crc32((ctypes.c_char * size).from_address(at)) for at, size in regions if size]
