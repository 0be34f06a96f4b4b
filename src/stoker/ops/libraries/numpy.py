"""NumPy's functions, and the methods and attributes of its arrays."""

from functools import partial

from stoker.ops import op
from stoker.ops.op import Access, BatchRule, Decoding, Effect
from stoker.ops.values import Family

function = partial(op.function, "numpy")
method = partial(op.method, Family.ARRAY)
attribute = partial(op.attribute, Family.ARRAY)

reader = partial(function, effect=Effect.READ, decoding=Decoding.RAW)
reader("load", "saved(numpy.save, '.npy', floats)")
_RAW = "saved(Path.write_bytes, '.bin', floats.tobytes())"
reader("fromfile", f"{_RAW}, 'f4', 9", f"{_RAW}, dtype='f4', count=9, offset=4")


def _has_number_bounds(_array: object, *bounds: object, **named: object) -> bool:
    """With an array for a bound, which of 0.0 and -0.0 is kept depends on the loop."""
    return not any(getattr(each, "ndim", type(each) is list) for each in (*bounds, *named.values()))


# Conversions
_DTYPE = ("floats, 'f8'", "ints, dtype='f4'")
convert = partial(function, batch=BatchRule.CONVERT)
convert("array", *_DTYPE, "numbers, ndmin=2")
convert("asarray ascontiguousarray", *_DTYPE, aliases=True)
convert("float32 float64 int64 int32 int16 int8 uint8", "count", "ints", aliases=True)
convert("copy", "floats")
function("float16", "floats", aliases=True)
[ASTYPE] = method("astype", *_DTYPE, batch=BatchRule.ASTYPE)
method("copy", "floats", batch=BatchRule.CONVERT)
method("item", "floats[0, 0]", batch=BatchRule.CONVERT)
method("item", "floats, *(1, 2)")
method("tolist", "floats")

# Layout
_RESHAPE = {"batch": BatchRule.RESHAPE, "aliases": True}
_PERMUTE = {"batch": BatchRule.PERMUTE, "aliases": True}
function("reshape", "floats, -1", "floats, shape=(2, -1)", **_RESHAPE)
function("expand_dims", "floats, 0", "floats, axis=-1", **_RESHAPE)
function("transpose", "floats", "pixels, (2, 0, 1)", "pixels, axes=(1, 0, 2)", **_PERMUTE)
function("moveaxis", "pixels, -1, 0", "pixels, source=0, destination=1", **_PERMUTE)
function("atleast_1d atleast_2d atleast_3d", "row", **_RESHAPE)
method("reshape", "floats, *(2, -1)", **_RESHAPE)
method("flatten", "floats", batch=BatchRule.RESHAPE)
method("transpose", "pixels, *(2, 0, 1)", **_PERMUTE)
attribute("T", "floats", batch=BatchRule.PERMUTE)
attribute("shape ndim dtype size", "floats", access=Access.SHAPE)
for _record in (function, method):
    _record("squeeze", "floats[None], 0", "floats[None], axis=0", **_RESHAPE)
    _record("ravel", "floats", **_RESHAPE)
    _record("swapaxes", "pixels, 0, 2", **_PERMUTE)
    _record("repeat", "floats, 2, 0", "floats, repeats=2, axis=1")
    _record("take", "floats, [0, 2], 1", "floats, indices=1, axis=0")
function("swapaxes", "pixels, axis1=0, axis2=1", **_PERMUTE)
function("flip", "floats, 0", "floats, axis=1", aliases=True)
function("fliplr flipud", "floats", aliases=True)
function("rot90", "pixels, 1, (0, 1)", "pixels, k=2, axes=(1, 0)", aliases=True)
function("broadcast_to", "row, (2, 6)", "row, shape=(2, 6)", aliases=True)
function("roll", "floats, 1, 0", "floats, shift=2, axis=1")
function("tile", "floats, 2", "row, reps=(2, 1)")
function("tril triu", "floats, 1", "floats, k=-1")
function("delete", "floats, 0, 1", "floats, 0, axis=0")
function("append", "floats, floats, 0", "floats, values=floats, axis=1")
function("stack concatenate", "[row, row], 0", "[floats, floats], axis=1, dtype='f8'")
function("hstack vstack", "[floats, floats], dtype='f8'")
function("dstack column_stack", "[row, row]")
function(
    "pad",
    *("floats, 1, 'edge'", "floats, pad_width=2, constant_values=7"),
    *("row, 2, mode='linear_ramp', end_values=1", "row, 2, 'reflect', reflect_type='odd'"),
    "row, 2, 'mean', stat_length=2",
)

# New arrays
function("zeros ones", "count, 'f4'", "shape=3, dtype='i8'")
function("zeros_like ones_like", "floats, 'i8'", "floats, dtype='f8', shape=2")
function("full", "count, 7, 'f4'", "shape=2, fill_value=7, dtype='f4'")
function("full_like", "floats, 7, 'i8'", "floats, fill_value=7, dtype='f8'")
function("eye", "count, 9, 1, 'f4'", "N=2, M=3, k=1, dtype='f4'")
function("arange", "count, 20, 2, 'f4'", "start=1, stop=9, step=2, dtype='f4'")
function("linspace", "number, 9, 5", "number, 9, num=5, endpoint=False, dtype='f4'")

# Arithmetic
_ONE, _TWO = ("floats", "ints"), ("floats, 2", "ints, row")
function("absolute negative square sqrt floor ceil rint trunc", *_ONE, batch=BatchRule.ELEMENTWISE)
function("add", *_TWO, batch=BatchRule.ADD)
function("subtract", *_TWO, batch=BatchRule.SUBTRACT)
function("multiply", *_TWO, batch=BatchRule.MULTIPLY)
function("divide", *_TWO, batch=BatchRule.DIVIDE)
_CLIP = ("floats, 0.2, 0.8", "ints, min=2, max=7")
_BY_NUMBERS = {"batch": BatchRule.ELEMENTWISE, "when": _has_number_bounds}
function("clip", *_CLIP, "floats, a_min=0.5, a_max=None", **_BY_NUMBERS)
method("clip", *_CLIP, **_BY_NUMBERS)
function(
    "clip",
    "floats, a_min=row, a_max=None",
    "floats, min=row, max=1",
    "floats, row, 1",
    keeps_form=True,
)
method("clip", "floats, min=row, max=1", "floats, row, 1", keeps_form=True)
function("absolute sqrt cbrt exp exp2 expm1 log log2 log10 log1p", "ints, dtype='f4'")
function("sin cos tan sinh cosh tanh arcsin arccos arctan deg2rad rad2deg", "floats, dtype='f8'")
function("sinc", "floats", "ints")
function("sign reciprocal isnan isinf isfinite logical_not", "floats")
function("maximum minimum power remainder floor_divide arctan2 hypot", "floats, row, dtype='f8'")
function("logical_and logical_or logical_xor", "mask, True")
function("nan_to_num", "floats, nan=0, posinf=1, neginf=-1")
function("where", "mask, floats, 0")
function("interp", "floats, [0, 1], [2, 5]")
function("digitize isin", "ints, [2, 5]")
function("diff", "floats, 1, 0", "floats, n=0, axis=1", aliases=True)
function("sort", "floats, 0", "floats, axis=1, kind='stable'")
function("unique nonzero flatnonzero bincount", "ints[0]")

# Reductions
_AXIS = ("floats, 0", "floats, axis=1, keepdims=True")
for _record in (function, method):
    _record("min max argmin argmax any all", *_AXIS)
    _record("sum mean prod", *_AXIS, "ints, dtype='f4'")
    _record("std var", *_AXIS, "floats, dtype='f8', ddof=1")
    _record("cumsum argsort", "floats, 0", "floats, axis=1")
    _record("round", "floats, 1", "ints, decimals=0", aliases=True)
function("amin amax median ptp count_nonzero nanmin nanmax nansum nanmean nanstd", *_AXIS)
function("percentile quantile", "floats, 0.5, 0", "floats, q=0.5, axis=1, keepdims=True")
