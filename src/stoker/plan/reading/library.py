"""The allow-list: library operations whose result depends on their arguments alone.

`name/n` takes at most n positional arguments, as the next would be an output buffer. A name with
`*` may return its argument's memory. torch's sums are left out: their last bit depends on threads.
"""

import enum
import pathlib
import sys
import types
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.plan.kinds import ATOMS, Kind, is_image, kind_of

_FUNCTIONS = {
    "builtins": "len int float bool str abs min* max* round divmod format slice range isinstance",
    "math": "floor ceil sqrt log exp",
    "os": "fspath",
    "os.path": "join basename dirname splitext split normpath",
    "pathlib": "Path",
    "numpy": """array/2 stack/2 concatenate/2 hstack vstack dstack zeros ones full eye arange
        zeros_like ones_like clip/3 where pad/3 repeat tile sqrt/1 log/1 log1p/1 exp/1 abs/1
        maximum/2 minimum/2 mean/2 std/2 min/2 max/2 sum/2 argmax/2 nan_to_num/1 float32*
        float64* int64* int32* uint8* asarray*/2 ascontiguousarray* transpose*
        expand_dims* squeeze* reshape*/2 moveaxis* swapaxes* flip*""",
    "torch": """tensor as_tensor*/2 from_numpy* FloatTensor*/1 LongTensor*/1 Tensor*/1 stack cat
        zeros ones full eye arange clamp is_tensor unsqueeze* squeeze* permute* reshape*
        flatten*""",
    "torch.nn.functional": "one_hot",
    "cv2": "cvtColor/2 resize/2 flip/2 equalizeHist/1 GaussianBlur/3 threshold/4 copyMakeBorder/6",
    "PIL.Image": "fromarray*",
    "PIL.ImageOps": "exif_transpose/1 grayscale",
    "torchvision.utils": "_Image_fromarray*",
    "torchvision.transforms.functional": "to_tensor* pil_to_tensor resize* normalize/3",
}
_READERS = {
    "cv2": "imread/2",
    "numpy": "load/1",
    "PIL.Image": "open/1",
    "torchvision.io": "read_image/3 decode_image/3",
    "torchvision.datasets.folder": "pil_loader default_loader",
    "pydicom": "dcmread/1 read_file/1",
}
_ARRAY = """astype/1 copy/0 item tolist clip/2 mean/1 std/1 min/1 max/1 sum/1 argmax/1 repeat
    flatten/0 ravel*/0 reshape* transpose* swapaxes* squeeze*"""
_TENSOR = """clone item tolist size dim div mul add sub clamp clip abs repeat flip min* max* float*
    double* half* long* int* bool* byte* to*/1 type*/1 permute* transpose* t* unsqueeze* squeeze*
    view* reshape* flatten* contiguous* detach* expand*"""
_IMAGE = "convert resize crop copy rotate transpose split getchannel"
_PANDAS = "to_numpy*/1 astype*/1 tolist to_list item drop/1"
_PATH = "joinpath with_suffix with_name as_posix"
_ATTRIBUTES = {
    "array": "shape ndim dtype size T",
    "tensor": "shape ndim dtype T",
    "image": "size width height mode",
    "pandas": "values iloc loc at iat shape index columns",
    "path": "name stem suffix parent parts",
}
# Keywords that write, move to a device, or read other than plainly.
_FORBIDDEN = {
    *("out", "dst", "inplace", "in_place", "copy", "order", "device", "pin_memory", "key"),
    *("requires_grad", "mmap_mode", "allow_pickle", "overwrite_input", "like", "defer_size"),
}
_PLAIN = (
    *(slice, range, tuple, list, dict, set, frozenset, OrderedDict, type(...), torch.Size),
    *(np.ndarray, np.memmap, torch.dtype, torch.memory_format, type(pathlib.Path())),
)
PLAIN_TYPES = frozenset({*ATOMS, *_PLAIN, *np.sctypeDict.values()})
IMMUTABLE = (
    *ATOMS,
    np.number,
    np.bool_,
    np.dtype,
    torch.dtype,
    pathlib.PurePath,
    range,
    torch.Size,
)


class Known(NamedTuple):
    name: str
    aliases: bool = False
    most: int = 99
    reads: bool = False

    def takes(self, count: int, options: Any) -> bool:
        return count <= self.most and _FORBIDDEN.isdisjoint(options)


def _parse(prefix: str, words: str, reads: bool = False) -> dict[str, Known]:
    found = {}
    for word in words.split():
        name, _, most = word.partition("/")
        bare = name.rstrip("*")
        found[bare] = Known(f"{prefix}.{bare}", name != bare, int(most or 99), reads)
    return found


_BY_MODULE = [(module, _parse(module, words)) for module, words in _FUNCTIONS.items()]
_BY_MODULE += [(module, _parse(module, words, True)) for module, words in _READERS.items()]
_METHODS = {
    "array": _parse("", _ARRAY),
    "tensor": _parse("", f"{_TENSOR} numpy*/0"),
    "image": _parse("", _IMAGE),
    "pandas": _parse("", _PANDAS),
    "path": _parse("", _PATH),
    "str": _parse("", " ".join(name for name in vars(str) if name[0] != "_")),
    "dict": _parse("", "get*"),
    "sequence": _parse("", "index count"),
}


def known_functions() -> dict[int, Known]:
    """By the function's id. One that somebody has put in a library's module is not among them."""
    found = {}
    for module, names in _BY_MODULE:
        namespace = vars(sys.modules[module]) if module in sys.modules else {}
        for name, known in names.items():
            if name in namespace and _is_own(namespace[name], module, name):
                found[id(namespace[name])] = known
    return found


def _is_own(function: Any, module: str, name: str) -> bool:
    if type(function) is types.FunctionType:
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        return package in (module.partition(".")[0], "posixpath", "ntpath")
    native = isinstance(function, (type, np.ufunc, types.BuiltinFunctionType, type(np.stack)))
    native |= type(function) in (types.MethodDescriptorType, type(torch.FloatTensor))
    return native and function.__name__ in (name, {"abs": "absolute"}.get(name))


def family_of(value: Any) -> str | None:
    """Which kind of plain value this is; None if code of unknown purity may hide in it."""
    cls = type(value)
    if cls in (np.ndarray, np.memmap) or (cls in PLAIN_TYPES and isinstance(value, np.generic)):
        return "array"
    if cls is torch.Tensor:
        return "tensor" if value.is_cpu and not value.requires_grad else None
    if cls in PLAIN_TYPES:
        names: dict[type, str] = {
            str: "str",
            dict: "dict",
            OrderedDict: "dict",
            list: "sequence",
            tuple: "sequence",
        }
        return "path" if isinstance(value, pathlib.PurePath) else names.get(cls, "plain")
    package = cls.__module__.partition(".")[0]
    if package == "pandas" and (kind_of(cls) is not Kind.PYTHON or "Indexer" in cls.__name__):
        return "pandas"
    if package == "PIL" and is_image(value):
        return "image"
    if package == "pydicom" and cls.__name__ == "FileDataset":
        return "dicom"
    if (
        isinstance(value, tuple)
        and cls.__getitem__ is tuple.__getitem__
        and hasattr(cls, "_fields")
    ):
        return "plain"
    if isinstance(value, type) or cls is type(torch.FloatTensor):
        return "plain" if value.__module__.partition(".")[0] in _TYPE_HOMES else None
    return "plain" if isinstance(value, (np.dtype, enum.Enum)) else None


_TYPE_HOMES = ("builtins", "numpy", "torch", "PIL", "pathlib", "pandas")


def known_method(value: Any, name: str) -> Known | None:
    known = _METHODS.get(family_of(value) or "", {}).get(name)
    method = getattr(type(value), name, None)
    if type(method) is types.FunctionType:
        home = str(method.__globals__.get("__name__")).partition(".")[0]
        return known if home in _TYPE_HOMES else None
    return known if method is not None else None


def is_pure_attribute(value: Any, name: str) -> bool:
    family = family_of(value) or ""
    if family == "dicom":
        return name == "pixel_array" or name[0].isupper()
    if family == "pandas" and not hasattr(type(value), name):
        return name[0] != "_"
    return name in _ATTRIBUTES.get(family, "").split()


def is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) < 64 and all(map(is_immutable, value))
    if type(value) is slice:
        return is_immutable((value.start, value.stop, value.step))
    return isinstance(value, IMMUTABLE)
