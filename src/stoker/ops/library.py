"""The allow-list: library operations whose result depends on their arguments alone.

`name/2:a,b` takes at most two arguments by position (`n` for any number), and the keywords `a` and
`b`. Any other argument might write, move to a device or change a layout, and makes the call
unknown. A name with `*` may return its argument's memory. torch's sums are left out: their last bit
depends on threads.
"""

import enum
import pathlib
import sys
import types
from collections import OrderedDict
from collections.abc import Iterable, Sized
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.state.kinds import ATOMS, Kind, is_image, kind_of

_REDUCES = "axis,keepdims,dtype"
_FUNCTIONS = {
    "builtins": """len/1 int/2:base float/1 bool/1 str/3:encoding abs/1 min*/n:default
        max*/n:default round/2:ndigits divmod/2 format/2 slice/3 range/3 isinstance/2""",
    "math": "floor/1 ceil/1 sqrt/1 log/2 exp/1",
    "os": "fspath/1",
    "os.path": "join/n basename/1 dirname/1 splitext/1 split/1 normpath/1",
    "pathlib": "Path/n",
    "numpy": f"""array/2:dtype,ndmin stack/2:axis,dtype concatenate/2:axis,dtype hstack/1:dtype
        vstack/1:dtype dstack/1 zeros/2:shape,dtype ones/2:shape,dtype
        full/3:shape,fill_value,dtype eye/4:N,M,k,dtype arange/4:start,stop,step,dtype
        zeros_like/2:dtype,shape ones_like/2:dtype,shape clip/3:a_min,a_max,min,max where/3
        pad/3:pad_width,mode,constant_values,end_values,reflect_type,stat_length
        repeat/3:repeats,axis tile/2:reps sqrt/1:dtype log/1:dtype log1p/1:dtype exp/1:dtype
        abs/1:dtype maximum/2:dtype minimum/2:dtype mean/2:{_REDUCES} std/2:{_REDUCES},ddof
        min/2:axis,keepdims max/2:axis,keepdims sum/2:{_REDUCES} argmax/2:axis,keepdims
        nan_to_num/1:nan,posinf,neginf float32*/1 float64*/1 int64*/1 int32*/1 uint8*/1
        asarray*/2:dtype ascontiguousarray*/2:dtype transpose*/2:axes expand_dims*/2:axis
        squeeze*/2:axis reshape*/2:shape,newshape moveaxis*/3:source,destination
        swapaxes*/3:axis1,axis2 flip*/2:axis""",
    "torch": """tensor/1:dtype as_tensor*/2:dtype from_numpy*/1 FloatTensor*/1 LongTensor*/1
        Tensor*/1 stack/2:dim,axis cat/2:dim,axis zeros/n:size,dtype ones/n:size,dtype
        full/2:size,fill_value,dtype eye/2:dtype arange/3:start,end,step,dtype clamp/3:min,max
        is_tensor/1 unsqueeze*/2:dim squeeze*/2:dim permute*/2:dims reshape*/2:shape
        flatten*/3:start_dim,end_dim""",
    "torch.nn.functional": "one_hot/2:num_classes",
    "cv2": """cvtColor/2:code resize/2:dsize,fx,fy,interpolation flip/2:flipCode equalizeHist/1
        GaussianBlur/3:ksize,sigmaX,sigmaY,borderType threshold/4:thresh,maxval,type
        copyMakeBorder/6:top,bottom,left,right,borderType,value""",
    "PIL.Image": "fromarray*/2:mode",
    "PIL.ImageOps": "exif_transpose/1 grayscale/1",
    "torchvision.utils": "_Image_fromarray*/2:mode",
    "torchvision.transforms.functional": """to_tensor*/1 pil_to_tensor/1 normalize/3:mean,std
        resize*/5:size,interpolation,max_size,antialias""",
}
_READERS = {
    "cv2": "imread/2:flags",
    "numpy": "load/1",
    "PIL.Image": "open/1:mode,formats",
    "torchvision.io": """read_image/3:mode,apply_exif_orientation
        decode_image/3:mode,apply_exif_orientation""",
    "torchvision.datasets.folder": "pil_loader/1 default_loader/1",
    "pydicom": "dcmread/1:force,stop_before_pixels read_file/1:force,stop_before_pixels",
}
_ARRAY = f"""astype/1:dtype copy/0 item/n tolist/0 clip/2:min,max mean/1:{_REDUCES}
    std/1:{_REDUCES},ddof min/1:axis,keepdims max/1:axis,keepdims sum/1:{_REDUCES}
    argmax/1:axis,keepdims repeat/2:repeats,axis flatten/0 ravel*/0 reshape*/n transpose*/n
    swapaxes*/2 squeeze*/1:axis"""
_TENSOR = """clone/0 item/0 tolist/0 size/1:dim dim/0 div/1:other,rounding_mode mul/1:other
    add/1:other,alpha sub/1:other,alpha clamp/2:min,max clip/2:min,max abs/0 repeat/n flip/n:dims
    min*/2:dim,keepdim max*/2:dim,keepdim float*/0 double*/0 half*/0 long*/0 int*/0 bool*/0 byte*/0
    to*/1:dtype type*/1:dtype permute*/n:dims transpose*/2:dim0,dim1 t*/0 unsqueeze*/1:dim
    squeeze*/n:dim view*/n:size reshape*/n:shape flatten*/2:start_dim,end_dim contiguous*/0
    detach*/0 expand*/n:size numpy*/0"""
_IMAGE = """convert/5:mode,matrix,dither,palette,colors resize/4:size,resample,box,reducing_gap
    crop/1:box copy/0 rotate/6:angle,resample,expand,center,translate,fillcolor
    transpose/1:method split/0 getchannel/1:channel"""
_PANDAS = """to_numpy*/1:dtype,na_value astype*/1:dtype tolist/0 to_list/0 item/0
    drop/1:labels,axis,index,columns,errors"""
_PATH = "joinpath/n with_suffix/1:suffix with_name/1:name as_posix/0"
_TEXT = " ".join(f"{name}/n:sep,maxsplit,keepends" for name in vars(str) if name[0] != "_")
_ATTRIBUTES = {
    "array": "shape ndim dtype size T",
    "tensor": "shape ndim dtype T",
    "image": "size width height mode",
    "pandas": "values iloc loc at iat shape index columns",
    "path": "name stem suffix parent parts",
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


class Signature(NamedTuple):
    """The arguments that a rule knows. A call with any other is not covered by it."""

    most: int = sys.maxsize  # by position
    keywords: frozenset[str] = frozenset()

    def fits(self, args: Sized, options: Iterable[str]) -> bool:
        return len(args) <= self.most and self.keywords.issuperset(options)


class Known(NamedTuple):
    name: str
    aliases: bool = False
    signature: Signature = Signature()
    reads: bool = False


def signatures(words: str) -> dict[str, Signature]:
    """From words such as `clip/3:min,max`."""
    found = {}
    for word in words.split():
        name, arguments = word.split("/")
        most, _, keywords = arguments.partition(":")
        names = frozenset(filter(None, keywords.split(",")))
        found[name] = Signature(sys.maxsize if most == "n" else int(most), names)
    return found


def _parse(prefix: str, words: str, reads: bool = False) -> dict[str, Known]:
    return {
        name.rstrip("*"): Known(f"{prefix}.{name.rstrip('*')}", "*" in name, signature, reads)
        for name, signature in signatures(words).items()
    }


_BY_MODULE = [(module, _parse(module, words)) for module, words in _FUNCTIONS.items()]
_BY_MODULE += [(module, _parse(module, words, True)) for module, words in _READERS.items()]
_METHODS = {
    "array": _parse("", _ARRAY),
    "tensor": _parse("", _TENSOR),
    "image": _parse("", _IMAGE),
    "pandas": _parse("", _PANDAS),
    "path": _parse("", _PATH),
    "str": _parse("", _TEXT),
    "dict": _parse("", "get*/2"),
    "sequence": _parse("", "index/3 count/1"),
}
# The functions under those names when they were last looked at, and the table made from them.
_found: tuple[list[Any], dict[int, Known]] = ([], {})


def known_functions() -> dict[int, Known]:
    """By the function's id. One that somebody has put in a library's module is not among them."""
    global _found
    functions: list[Any] = []
    for module, names in _BY_MODULE:
        namespace = vars(sys.modules[module]) if module in sys.modules else {}
        functions += map(namespace.get, names)
    earlier, table = _found
    if len(earlier) != len(functions) or not all(map(is_, earlier, functions)):
        entries = ((module, *entry) for module, names in _BY_MODULE for entry in names.items())
        table = {
            id(function): known
            for function, (module, name, known) in zip(functions, entries, strict=True)
            if _is_own(function, module, name)
        }
        _found = (functions, table)
    return table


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
        return "path" if isinstance(value, pathlib.PurePath) else _FAMILIES.get(cls, "plain")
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


_FAMILIES: dict[Any, str] = {
    str: "str",
    dict: "dict",
    OrderedDict: "dict",
    list: "sequence",
    tuple: "sequence",
}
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
    if type(value) in ATOMS:
        return True
    if type(value) is tuple:
        return len(value) < 64 and all(map(is_immutable, value))
    if type(value) is slice:
        return is_immutable((value.start, value.stop, value.step))
    return isinstance(value, IMMUTABLE)
