"""Where pydicom keeps the pixels that it has decoded."""

import sys
from typing import Any

import numpy as np

from stoker.adapters.selftest import self_test


@self_test("pydicom", "a file's decoded pixels")
def pixels_test() -> bool:
    pydicom = sys.modules["pydicom"]
    if int(pydicom.__version__.partition(".")[0]) < 3:
        raise NotImplementedError("it needs version 3")
    dataset, pixels = pydicom.Dataset(), np.zeros((1, 2), np.uint8)
    dataset.add_new("PixelData", "OB", b"ab")
    set_pixels(dataset, pixels)
    return dataset.pixel_array is pixels


def set_pixels(dataset: Any, pixels: Any) -> None:
    """Have `pixel_array` return these, until an element that they depend on changes."""
    # First, as reading an element for the first time makes pydicom drop its pixels.
    dataset._pixel_id = sys.modules["pydicom.dataset"].get_image_pixel_ids(dataset)
    dataset._pixel_array = pixels
