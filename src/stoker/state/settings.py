"""The settings of the process and of well-known libraries, which any sample may depend on."""

import os
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from stoker.adapters.pandas import pandas_options
from stoker.adapters.torch import collate, global_hook_count
from stoker.adapters.torchvision import TORCHVISION_SETTINGS
from stoker.state.reach import Reach

# Libraries keep their settings as globals of these.
SETTINGS = (
    ("PIL.Image", "MAX_IMAGE_PIXELS"),
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"),
    *TORCHVISION_SETTINGS,
)
# The libraries whose settings `process_settings` covers.
_COVERED = {"stoker", "torch", "torchvision", "numpy", "PIL", "cv2", "pandas"}
# These have none. Albumentations uses them.
_COVERED |= {"pydantic", "simsimd", "stringzilla"}
_IMAGE_MODULES = ("torchvision.transforms", "torchvision.datasets", "torchvision.io", "PIL.")
# Code that uses these can reach what no walk finds.
_DYNAMIC = {"eval", "exec", "globals", "import_module", "__import__", "modules"}


def library_settings() -> list[Any]:
    """The settings that a compiled plan may depend on."""
    opencv = sys.modules.get("cv2")
    return [
        *(getattr(sys.modules.get(module), name, None) for module, name in SETTINGS),
        *collate.default_collate_fn_map.items(),
        global_hook_count(),
        torch.get_default_dtype(),
        opencv is None or opencv.useOptimized(),
    ]


def process_settings() -> list[Any]:
    """The settings that a worker has its own copy of, which would miss a later change."""
    return [
        *library_settings(),
        dict(os.environ),
        os.getcwd(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        np.geterr(),
        pandas_options(),
    ]


def library_namespaces(reach: Reach) -> list[Any]:
    """What the libraries' modules and classes hold, without Python's own bookkeeping."""
    return _members(reach.libraries) + (
        _image_code() if reach.packages & {"torchvision", "PIL"} else []
    )


def _image_code() -> list[Any]:
    """The code that loads and transforms images, most of which the Dataset does not name."""
    modules = [each for name, each in list(sys.modules.items()) if name.startswith(_IMAGE_MODULES)]
    found = [each for module in modules for each in list(vars(module).values()) if callable(each)]
    classes = dict.fromkeys(each for each in found if isinstance(each, type))
    return found + _members(classes)


def _members(owners: Iterable[Any]) -> list[Any]:
    return [
        value
        for owner in owners
        for name, value in list(vars(owner).items())
        if callable(value) or not name.startswith("__")
    ]


def unknown_packages(reach: Reach) -> set[str]:
    """The libraries that the code uses, and that may keep settings anywhere."""
    return reach.packages - _COVERED - sys.stdlib_module_names


def sees_everything(reach: Reach) -> bool:
    """Whether the walk and the settings are all the state that the walked code can read."""
    return not (
        reach.caches
        or reach.sealed
        or reach.names & _DYNAMIC
        or (reach.user_modules and reach.names & {"getattr", "vars", "__dict__"})
    )
