"""torch's functions, and the methods and attributes of its tensors."""

from functools import partial

import numpy as np
import torch

from stoker.ops import op
from stoker.ops.objects import objects
from stoker.ops.op import Access, BatchRule, Effect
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

# All that follows is for recorded runs alone.
function, method = partial(function, traced=False), partial(method, traced=False)
functional, attribute = partial(functional, traced=False), partial(attribute, traced=False)
in_place = partial(in_place, traced=False)


def _stays_on_cpu(*args: object, requires_grad: object = False, **options: object) -> bool:
    device = options.get("device")
    is_cpu = device is None or (type(device) in (str, torch.device) and str(device) == "cpu")
    return is_cpu and requires_grad is False


def _converts_on_cpu(_tensor: object, *targets: object, **options: object) -> bool:
    """The first target may be a device, and a number is a GPU's."""
    first = targets[0] if targets else None
    is_device = not isinstance(first, (torch.dtype, torch.Tensor))
    return _stays_on_cpu(**options) and (not is_device or _stays_on_cpu(device=first))


def _is_any_data(first: object = None) -> bool:
    return type(first) is tuple or _is_data(first)


# Settings and types
query = partial(op.function, effect=Effect.QUERY, traced=False)
query("torch", "get_default_dtype is_grad_enabled get_num_threads", "")
query("torch.jit", "is_scripting is_tracing", "")
query("torch.compiler", "is_compiling", "")
op.function("torch._C", "_log_api_usage_once", "'stoker'", traced=False)
function("device", "'cpu'", when=lambda name=None: type(name) is str and name == "cpu")
op.attribute(objects("torch.device", state=str), "type index", "tensor.device")
op.attribute(
    objects("torch.dtype", state=str),
    "is_floating_point is_complex is_signed itemsize",
    "tensor.dtype",
)
function("finfo", "torch.float32")
function("iinfo", "torch.uint8")
op.attribute(objects("torch.finfo", state=repr), "min max bits eps tiny", "torch.finfo(torch.half)")
op.attribute(objects("torch.iinfo", state=repr), "min max bits", "torch.iinfo(torch.uint8)")
function("Size", "numbers")
function("is_floating_point is_complex numel", "tensor", access=Access.SHAPE)
method(
    "is_floating_point is_complex ndimension nelement element_size", "tensor", access=Access.SHAPE
)
attribute("device is_cuda is_cpu requires_grad layout", "tensor", access=Access.TYPE)

# Conversions
_ON_CPU = "dtype=torch.float, device='cpu'"
on_cpu = partial(function, when=_stays_on_cpu)
on_cpu("tensor", f"data=numbers, {_ON_CPU}, requires_grad=False", f"floats, {_ON_CPU}")
on_cpu("as_tensor", f"floats, {_ON_CPU}", f"data=floats, {_ON_CPU}", aliases=True)
on_cpu("asarray", f"floats, {_ON_CPU}", aliases=True)
function(
    "Tensor FloatTensor LongTensor", "tuple(numbers)", when=lambda first=None: type(first) is tuple
)
function(
    "DoubleTensor HalfTensor IntTensor ShortTensor ByteTensor CharTensor BoolTensor",
    *("numbers", "tuple(numbers)"),
    when=_is_any_data,
    aliases=True,
)
function("frombuffer", "bytearray(row), dtype=torch.uint8, count=8, offset=4", aliases=True)
method(
    "to",
    *("tensor, 'cpu', torch.half", "tensor, tensor.double()"),
    f"tensor, {_ON_CPU}, non_blocking=True, copy=True, memory_format=torch.contiguous_format",
    when=_converts_on_cpu,
    aliases=True,
)
method("cpu bfloat16 char", "tensor", aliases=True)
method("type", "tensor")
method("type_as view_as reshape_as expand_as", "tensor, tensor", aliases=True)
method("contiguous clone", "tensor, memory_format=torch.contiguous_format", aliases=True)
function("clone", "tensor")
attribute("data real mT", "tensor")
attribute("imag", "tensor + 1j")
function("real imag view_as_real conj", "tensor + 1j", aliases=True)
function("view_as_complex", "tensor.view(-1, 2)", aliases=True)

# New tensors. `empty` has no record, as its values are whatever was in memory.
on_cpu("zeros ones", f"count, *(2,), {_ON_CPU}, requires_grad=False", "size=(2,)")
on_cpu("zeros_like ones_like", f"tensor, {_ON_CPU}")
on_cpu("full", f"(count,), 7, {_ON_CPU}", "size=(2,), fill_value=7")
on_cpu("full_like", f"tensor, 7, {_ON_CPU}", "tensor, fill_value=7")
on_cpu("eye", f"count, 9, {_ON_CPU}")
on_cpu("arange", f"count, 20, 2, {_ON_CPU}", "start=1, end=9, step=2")
on_cpu("linspace logspace", f"number, 3, 5, {_ON_CPU}", "start=0, end=1, steps=5", threaded=True)
on_cpu(
    "hann_window hamming_window blackman_window",
    *("count, False", f"window_length=8, periodic=True, {_ON_CPU}"),
    threaded=True,
)
method("new_zeros new_ones", "tensor, *(2, 3), dtype=torch.long", "tensor, size=(2,)")
method("new_full", "tensor, (2,), 7, dtype=torch.long", "tensor, size=(2,), fill_value=7")
method("new_tensor", "tensor, numbers, dtype=torch.long")

# Layout
function("concatenate", "[tensor, tensor], 0", "[tensor], dim=1", "[tensor], axis=1")
function("stack cat", "tensors=[tensor, tensor], dim=1")
function("dstack column_stack", "[tensor, tensor]")
function("atleast_1d atleast_2d atleast_3d", "tensor", aliases=True)
function("meshgrid", "tensor[0], *[tensor[1]], indexing='ij'", aliases=True)
function("broadcast_tensors", "tensor, *[tensor[0]]", aliases=True)
function("split", "tensor, 2, 1", "tensor, split_size_or_sections=[1, 3], dim=0", aliases=True)
method("split", "tensor, 2, 1", "tensor, split_size=[1, 3], dim=0", aliases=True)
method("unfold", "tensor, 1, 2, 2", "tensor, dimension=1, size=2, step=1", aliases=True)
method("tile", "tensor, *(2, 1)")
function("tile", "tensor, (2, 1)")
function("where", "condition=tensor > 0.5, input=tensor, other=0")
method("where", "tensor, tensor > 0.5, 0")
op.function(
    "torch.nn.utils.rnn",
    "pad_sequence",
    "[tensor, tensor[:2]], True, 1",
    "[tensor, tensor[:2]], batch_first=True, padding_value=1, padding_side='left'",
    traced=False,
)

_PLACES = "torch.tensor(ints % 4)"
for _record in (function, method):
    _view, _threaded = partial(_record, aliases=True), partial(_record, threaded=True)
    _view("chunk tensor_split", "tensor, 2, 1", "tensor, 2, dim=0")
    _view("unbind", "tensor, 1", "tensor, dim=0")
    _view("narrow", "tensor, 1, 1, 2", "tensor, dim=0, start=1, length=2")
    _view("select swapaxes swapdims moveaxis", "tensor, 0, 1")
    _view("unflatten", "tensor, 1, (2, 3)")
    _view("broadcast_to", "tensor, (2, 4, 6)")
    _view("ravel diagonal", "tensor")
    _record("fliplr flipud diag argwhere", "tensor")
    _record("index_select", f"tensor, 0, {_PLACES}[0]", f"tensor, dim=1, index={_PLACES}[0]")
    _record("gather", f"tensor, 0, {_PLACES}", f"tensor, dim=1, index={_PLACES}")
    _record("masked_select", "tensor, tensor > 0.5")
    _record("nonzero", "tensor, as_tuple=True")
    _record("sort argsort", "tensor, 0, True", "tensor, dim=1, descending=True, stable=True")
    _record("topk", "tensor, 2, 0", "tensor, k=2, dim=1, largest=False")
    _record(
        "unique",
        f"{_PLACES}, sorted=True, return_inverse=True, return_counts=True, dim=0",
        when=lambda _, sorted=True, **__: sorted is True,
    )
    _record("unique_consecutive", f"{_PLACES}, return_inverse=True, return_counts=True")
    _record("bincount", f"{_PLACES}[0], minlength=9")
    _record("count_nonzero", "tensor, 0", "tensor, dim=1")
    _record("median", *_DIM)
    _record(
        "min max argmin argmax amin amax any all",
        "tensor, 0, True",
        "tensor, axis=1, keepdims=True",
        aliases=True,
    )
    _record("equal", "tensor, tensor")
    _record("isclose allclose", "tensor, tensor, rtol=0, atol=1")
    _record("logical_and logical_or logical_xor", "tensor, tensor")
    _record("bitwise_and bitwise_or bitwise_xor", f"{_PLACES}, 1")
    _record("bitwise_not", _PLACES)
    _record("clamp_min clamp_max", "tensor, 0.5")
    _record("trunc square relu", "tensor")
    _record("multiply divide true_divide subtract", "tensor, 2")
    _record("masked_fill", "tensor, mask=torch.tensor(mask), value=0")
    _record("diff", "tensor, 1, 0", "tensor, n=1, dim=1")
    _threaded("round", "tensor, decimals=1")
    _threaded("floor_divide remainder fmod atan2 hypot", "tensor, tensor + 1")
    _threaded(
        "rsqrt reciprocal expm1 exp2 tan asin acos atan sinh cosh erf angle", "tensor", aliases=True
    )
    _threaded("deg2rad rad2deg", "tensor")
    _threaded(
        "sum mean prod nansum nanmean",
        "tensor, 0, True",
        "tensor, dim=0, keepdim=True, dtype=torch.double",
        "tensor, axis=1, keepdims=True",
    )
    _threaded(
        "std var",
        "tensor, 0, unbiased=False, keepdim=True",
        "tensor, dim=1, correction=0",
        "tensor, axis=1, keepdims=True",
    )
    _threaded("cumsum cumprod log_softmax", "tensor, 0", "tensor, dim=1, dtype=torch.double")
    _threaded("quantile", "tensor, 0.5, 0", "tensor, q=0.5, dim=1, keepdim=True")
    _threaded("norm", "tensor, 2, 0", "tensor, p=1, dim=1, keepdim=True")
    _threaded("matmul mm", "tensor, tensor.T")
    _threaded("bmm", "tensor[None], tensor.T[None]")
    _threaded("dot outer", "tensor[0], tensor[1]")
    _threaded("inverse det", "tensor[:, :4]")
    _threaded("lerp", "tensor, tensor + 1, 0.3")
    _threaded("scatter", f"tensor, 0, {_PLACES}, 2")
    _threaded(
        "stft",
        "torch.tensor(wave), 64, 16, 64, torch.hann_window(64), return_complex=True",
        "torch.tensor(wave), n_fft=64, hop_length=16, win_length=64, window=torch.ones(64), "
        "center=False, pad_mode='reflect', normalized=True, onesided=True, return_complex=True",
    )
function("isin bucketize", "tensor, torch.tensor([0.2, 0.5])")
function("searchsorted", "torch.tensor([0.2, 0.5]), tensor, right=True")
function("einsum", "'ij->ji', *[tensor]", aliases=True, threaded=True)
function("cdist", "tensor, tensor, 1", "tensor, tensor, p=2", threaded=True)

in_place("zero_ abs_ neg_ floor_ ceil_ round_ relu_ sign_", "tensor * 9 - 4")
in_place("t_", "tensor")
in_place("unsqueeze_ squeeze_", "tensor[None], 0", "tensor[None], dim=0")
in_place("transpose_", "tensor, 0, 1")
in_place("copy_", "tensor, tensor + 1")
in_place("clamp_ clip_", "tensor, 0.2, 0.8", "tensor, min=0.2, max=0.8")
in_place("clamp_min_ clamp_max_", "tensor, 0.5")
in_place("nan_to_num_", "tensor / 0, 0", "tensor / 0, nan=0, posinf=1, neginf=-1")
in_place("fill_diagonal_", "tensor, 2")
in_place("tril_ triu_", "tensor, 1", "tensor, diagonal=1")
in_place("index_fill_", f"tensor, 0, {_PLACES}[0], 2")
in_place("sqrt_ exp_ log_ log10_ log1p_ sigmoid_ tanh_", "tensor", threaded=True)
in_place("pow_", "tensor, 1.5", threaded=True)
in_place("add_ sub_", "tensor, tensor, alpha=3", threaded=True)
in_place("div_", "tensor, 0.3, rounding_mode='floor'", threaded=True)
in_place(
    "scatter_",
    f"tensor, 0, {_PLACES}, 2",
    f"tensor, dim=0, index={_PLACES}, value=2",
    f"tensor, 0, {_PLACES}, src=tensor + 1",
    threaded=True,
)

_IMAGES = "tensor[None, None]"
functional("pad", "input=tensor, pad=(1, 1), mode='constant', value=0")
functional(
    "interpolate",
    f"{_IMAGES}, None, 2, 'bilinear', False",
    f"input={_IMAGES}, size=None, scale_factor=2, mode='bicubic', align_corners=True, "
    "recompute_scale_factor=True, antialias=False",
)
functional("softmax log_softmax", "tensor, 0", "tensor, dim=1")
functional("relu sigmoid tanh softplus", "tensor")
functional(
    "avg_pool1d", "tensor, 2, 2, 1", "tensor, kernel_size=2, stride=1, padding=1, ceil_mode=True"
)
functional(
    "avg_pool2d",
    f"{_IMAGES}, 2, 2, 1",
    f"{_IMAGES}, kernel_size=2, stride=1, padding=1, ceil_mode=True",
)
functional(
    "max_pool2d",
    f"{_IMAGES}, 2, 2, 1",
    f"{_IMAGES}, kernel_size=2, stride=1, padding=1, ceil_mode=True",
)
functional(
    "adaptive_avg_pool1d adaptive_avg_pool2d", "tensor[None], 2", "tensor[None], output_size=3"
)
_KERNEL = "bias=None, stride=1, padding='same', dilation=1, groups=1"
functional(
    "conv1d",
    "tensor[None], tensor[None, :, :3]",
    f"tensor[None], weight=tensor[None, :, :3], {_KERNEL}",
)
functional(
    "conv2d", f"{_IMAGES}, {_IMAGES}", f"{_IMAGES}, weight={_IMAGES}[..., :3, :3], {_KERNEL}"
)
functional("unfold", f"{_IMAGES}, 2", f"{_IMAGES}, kernel_size=2, dilation=1, padding=1, stride=2")
functional("pixel_shuffle", "tensor[..., None], 2")
functional("pixel_unshuffle", "tensor[None], 2")
functional(
    "affine_grid",
    "tensor[None, :2, :3], (1, 1, 4, 4), align_corners=False",
    "tensor[None, :2, :3], size=(1, 1, 4, 4), align_corners=True",
)
functional(
    "grid_sample",
    f"{_IMAGES}, tensor.view(1, 4, 3, 2), mode='nearest', padding_mode='border', "
    "align_corners=False",
)
