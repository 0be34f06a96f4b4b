"""Sorts values into the families that operations are recorded for."""

import enum
import pathlib
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from stoker.state.kinds import ATOMS, Kind, is_image, kind_of


class Family(enum.Enum):
    """A kind of plain value: using one runs no code of the user's."""

    ARRAY = "numpy.ndarray"  # NumPy's scalars too
    TENSOR = "torch.Tensor"
    IMAGE = "PIL.Image.Image"
    PANDAS = "pandas"  # frames, series and their indexers
    DICOM = "pydicom.Dataset"
    PATH = "pathlib.Path"
    STR = "str"
    DICT = "dict"
    SEQUENCE = "list"  # tuples too
    OTHER = "object"


ARRAY_FAMILIES = (Family.ARRAY, Family.TENSOR)
PIXEL_FAMILIES = (*ARRAY_FAMILIES, Family.IMAGE)
PLAIN_TYPES = frozenset(
    {
        *ATOMS,
        *np.sctypeDict.values(),
        *(slice, range, tuple, list, dict, set, frozenset, OrderedDict, type(...), torch.Size),
        *(np.ndarray, np.memmap, torch.dtype, torch.memory_format, type(pathlib.Path())),
    }
)
# The packages whose classes are plain values, and whose methods can be in the table.
TYPE_PACKAGES = ("builtins", "numpy", "torch", "PIL", "pathlib", "pandas")
_IMMUTABLE = (
    *ATOMS,
    *(np.number, np.bool_, np.dtype, torch.dtype, torch.Size, pathlib.PurePath, range),
)
_BY_TYPE = {
    str: Family.STR,
    dict: Family.DICT,
    OrderedDict: Family.DICT,
    list: Family.SEQUENCE,
    tuple: Family.SEQUENCE,
    np.ndarray: Family.ARRAY,
    np.memmap: Family.ARRAY,
    type(pathlib.Path()): Family.PATH,
}


def family_of(value: Any) -> Family | None:
    """None if using the value may run unknown code."""
    cls = type(value)
    if cls in PLAIN_TYPES:
        return Family.ARRAY if isinstance(value, np.generic) else _BY_TYPE.get(cls, Family.OTHER)
    if cls is torch.Tensor:
        return Family.TENSOR if value.is_cpu and not value.requires_grad else None
    package = cls.__module__.partition(".")[0]
    if package == "pandas" and (kind_of(cls) is not Kind.PYTHON or is_indexer(value)):
        return Family.PANDAS
    if package == "PIL" and is_image(value):
        return Family.IMAGE
    if package == "pydicom" and cls.__name__ == "FileDataset":
        return Family.DICOM
    if isinstance(value, type) or cls is type(torch.FloatTensor):
        return Family.OTHER if value.__module__.partition(".")[0] in TYPE_PACKAGES else None
    is_named_tuple = isinstance(value, tuple) and (hasattr(cls, "_fields") or package == "torch")
    if is_named_tuple and cls.__getitem__ is tuple.__getitem__:
        return Family.OTHER
    return Family.OTHER if isinstance(value, (np.dtype, enum.Enum)) else None


def is_indexer(value: object) -> bool:
    """Whether it is what a frame's `iloc`, `loc`, `iat` or `at` gives."""
    return type(value).__module__ == "pandas.core.indexing"


def is_immutable(value: Any) -> bool:
    if type(value) in ATOMS:
        return True
    if type(value) is tuple:
        return len(value) < 64 and all(map(is_immutable, value))
    if type(value) is slice:
        return is_immutable((value.start, value.stop, value.step))
    return isinstance(value, _IMMUTABLE)


def nbytes_of(value: Any) -> int:
    """The size of an array, a tensor or an image; 0 for anything else."""
    if family_of(value) is Family.IMAGE:
        return int(value.height * value.width * len(value.getbands()))
    return int(value.nbytes) if family_of(value) in ARRAY_FAMILIES else 0
