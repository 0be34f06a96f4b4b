"""torch's functions, and the methods and attributes of its tensors."""

from functools import partial

import numpy as np
import torch

from stoker.ops import op
from stoker.ops.op import Access, BatchRule
from stoker.ops.values import Family

function = partial(op.function, "torch")
functional = partial(op.function, "torch.nn.functional", threaded=True)
method = partial(op.method, Family.TENSOR)
attribute = partial(op.attribute, Family.TENSOR)


def _is_data(first: object = None) -> bool:
    """Given a number instead, `torch.Tensor` returns uninitialised memory."""
    return type(first) in (list, np.ndarray, torch.Tensor)


def _is_dtype(_tensor: object, target: object = None, dtype: object = None) -> bool:
    """`to` and `type` also take devices."""
    return isinstance(dtype if target is None else target, (torch.dtype, type(torch.FloatTensor)))


# Conversions
_CONVERT = {"batch": BatchRule.CONVERT, "aliases": True}
function("tensor", "floats", "numbers, dtype=torch.float", batch=BatchRule.CONVERT)
function("as_tensor", "floats", "count, dtype=torch.long", **_CONVERT)
function("from_numpy", "floats", **_CONVERT)
function("Tensor FloatTensor", "floats", "numbers", when=_is_data, **_CONVERT)
function("LongTensor", "ints", "numbers", when=_is_data, **_CONVERT)
method("float double half long int short bool byte detach contiguous numpy", "tensor", **_CONVERT)
method("to type", "tensor, torch.long", "tensor, dtype=torch.float", when=_is_dtype, **_CONVERT)
method("clone item", "tensor[0, 0]", batch=BatchRule.CONVERT)
method("tolist", "tensor")
[IS_TENSOR] = function("is_tensor", "tensor", access=Access.TYPE)

# Layout
_RESHAPE = {"batch": BatchRule.RESHAPE, "aliases": True}
_PERMUTE = {"batch": BatchRule.PERMUTE, "aliases": True}
attribute("shape ndim dtype", "tensor", access=Access.SHAPE)
attribute("T", "tensor", batch=BatchRule.PERMUTE)
method("size", "tensor, 0", "tensor, dim=1", access=Access.SHAPE)
method("dim numel", "tensor", access=Access.SHAPE)
method("view", "tensor, *(2, -1)", "tensor, size=(24,)", **_RESHAPE)
method("reshape", "tensor, *(2, -1)", "tensor, shape=(24,)", **_RESHAPE)
method("squeeze", "tensor[None, None], *(0, 1)", "tensor[None], dim=0", **_RESHAPE)
method("permute", "tensor, *(1, 0)", "tensor, dims=(1, 0)", **_PERMUTE)
method("expand", "tensor, *(2, 4, 6)", "tensor, size=(2, 4, 6)", aliases=True)
method("repeat", "tensor, *(2, 1)")
method("flip", "tensor, *(0, 1)", "tensor, dims=[1]")
function("reshape", "tensor, (2, -1)", "tensor, shape=(24,)", **_RESHAPE)
function("squeeze", "tensor[None], 0", "tensor[None], dim=0", **_RESHAPE)
function("permute", "tensor, (1, 0)", "tensor, dims=(1, 0)", **_PERMUTE)
function("flip", "tensor, [0]", "tensor, dims=[1]")
function("stack cat concat", "[tensor, tensor], 0", "[tensor], dim=1", "[tensor], axis=1")
function("hstack vstack", "[tensor, tensor]")

# New tensors
function("zeros ones", "count, *(2,)", "size=(2,), dtype=torch.long")
function("zeros_like ones_like", "tensor, dtype=torch.long")
function("full", "(count,), 7", "size=(2,), fill_value=7, dtype=torch.float")
function("full_like", "tensor, 7", "tensor, fill_value=7, dtype=torch.long")
function("eye", "count, 9, dtype=torch.long")
function("arange", "count, 20, 2", "start=1, end=9, step=2, dtype=torch.float")
function("linspace", "number, 9, 5", "number, 9, steps=5, dtype=torch.double", threaded=True)

# Each of these is both a function and a method.
_DIM = ("tensor, 0", "tensor, dim=1, keepdim=True")
for _record in (function, method):
    _record("unsqueeze", "tensor, 0", "tensor, dim=-1", **_RESHAPE)
    _record("flatten", "tensor, 0, 1", "tensor, start_dim=0, end_dim=1", **_RESHAPE)
    _record("transpose", "tensor, 0, 1", "tensor, dim0=0, dim1=1", **_PERMUTE)
    _record("movedim", "tensor, 0, 1", **_PERMUTE)
    _record("t", "tensor", **_PERMUTE)
    _record("roll", "tensor, 1, 0", "tensor, shifts=1, dims=1")
    _record("rot90", "tensor, 1, (0, 1)", "tensor, k=2, dims=(1, 0)")
    _record("repeat_interleave", "tensor, 2, 0", "tensor, repeats=2, dim=1")
    _record("tril triu", "tensor, 1", "tensor, diagonal=-1")
    _record("add", "tensor, 2", batch=BatchRule.ADD)
    _record("sub", "tensor, 2", batch=BatchRule.SUBTRACT)
    _record("mul", "tensor, 2", batch=BatchRule.MULTIPLY)
    _record("div", "tensor, 2", batch=BatchRule.DIVIDE)
    _record("abs neg", "tensor", batch=BatchRule.ELEMENTWISE)
    _record("clamp clip", "tensor, 0.2, 1", "tensor, min=0.5, max=1", batch=BatchRule.ELEMENTWISE)
    _record("add sub", "tensor, 2, alpha=3", "tensor, other=2", threaded=True)
    _record("mul div maximum minimum eq ne lt le gt ge", "tensor, tensor", "tensor, other=tensor")
    _record("div", "tensor, 0.3, rounding_mode='floor'", "tensor, other=2", threaded=True)
    _record("floor ceil round sign isnan isinf isfinite logical_not nonzero", "tensor")
    _record("nan_to_num", "tensor, 0", "tensor, nan=0, posinf=1, neginf=-1")
    _record("masked_fill", "tensor, torch.tensor(mask), 0")
    _record("min max argmin argmax amin amax any all", *_DIM, aliases=True)
    _record("sum mean std var", *_DIM, threaded=True)
    _record("cumsum softmax", "tensor, 0", "tensor, dim=1", threaded=True)
    _record("sqrt exp log log2 log10 log1p sin cos tanh sigmoid", "tensor", threaded=True)
    _record("pow", "tensor, 1.5", threaded=True)
function("where", "tensor > 0.5, tensor, 0")

in_place = partial(method, writes=True, aliases=True)
in_place("add_", "tensor, 2", batch=BatchRule.ADD)
in_place("sub_", "tensor, 2", batch=BatchRule.SUBTRACT)
in_place("mul_", "tensor, 2", batch=BatchRule.MULTIPLY)
in_place("div_", "tensor, 2", batch=BatchRule.DIVIDE)
in_place("clamp_", "tensor, 0.2, 0.8")
in_place("fill_", "tensor, 2")
in_place("masked_fill_", "tensor, torch.tensor(mask), 0")

functional(
    "one_hot", "torch.tensor(count), 20", "torch.tensor(ints), num_classes=20", threaded=False
)
functional("pad", "tensor, (1, 2), 'constant', 3", "tensor, pad=(1, 1), mode='reflect', value=None")
functional("normalize", "tensor, 2, 0", "tensor, p=1, dim=1, eps=1e-6")
functional(
    "interpolate",
    *("tensor[None, None], (5, 9)", "tensor[None], scale_factor=2"),
    "tensor[None, None], size=3, mode='bilinear', align_corners=False, antialias=True",
)
