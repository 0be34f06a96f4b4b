"""Where nibabel keeps the voxels that it has read."""

import sys
from typing import Any

import numpy as np

from stoker.adapters.selftest import self_test


@self_test("nibabel", "an image's cached voxels")
def voxels_test() -> bool:
    image = sys.modules["nibabel"].Nifti1Image(np.zeros((1, 1, 1), np.uint8), np.eye(4))
    voxels = np.ones((1, 1, 1), np.float32)
    set_voxels(image, voxels)
    return image.get_fdata(dtype=np.float32) is voxels


def set_voxels(image: Any, voxels: Any) -> None:
    """Have `get_fdata` return these, when it is asked for their dtype."""
    image._fdata_cache = voxels
