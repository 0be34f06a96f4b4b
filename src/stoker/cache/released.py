"""The entries of `ImageFolder`, `VideoFrames` and `DicomVolumes`, as version 0.1.0 wrote them.

They are raw pixels with a few integers for their `meta`. Users' disks hold such entries, so these
layouts and the facts that name their computations must stay. Any new kind of entry uses `codec`.
"""

import platform
import struct
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from stoker.cache.keys import Computation
from stoker.cache.store import Entry
from stoker.memory.pages import bytes_at

Shape = tuple[int, int, int]  # planes, height, width

# An image's height, width and channels, whether it lies in planes, and how many transforms it has
# been through. Pillow's `info` may follow, as `codec` writes it.
IMAGE_META = struct.Struct("<5q")
# The `Shape` of a video's frame or of a DICOM slice.
PLANES_META = struct.Struct("<3q")


def planes_computation(about: str, *facts: object) -> Computation:
    # Scaling rounds differently from one set of vector instructions to the next.
    machine = (platform.machine(), torch.backends.cpu.get_cpu_capability())
    return Computation.of(about, about, facts, machine)


def pack_planes(planes: NDArray[Any]) -> Entry:
    planes = np.ascontiguousarray(planes)
    return Entry(PLANES_META.pack(*planes.shape), planes.ctypes.data, planes.nbytes, planes)


def view_planes(entry: Entry, dtype: DTypeLike) -> NDArray[Any]:
    """This makes no copy, so the caller must hold on to the entry."""
    shape = PLANES_META.unpack(entry.meta)
    return np.frombuffer(bytes_at(entry.address, entry.size), dtype).reshape(shape)
