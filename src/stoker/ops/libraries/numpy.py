"""NumPy's functions, and the methods and attributes of its arrays."""

import locale
import zipfile
from functools import partial
from typing import Any

import numpy as np

from stoker.errors import Unsupported
from stoker.ops import op
from stoker.ops.libraries.conditions import (
    all_of,
    argument_is,
    first_bytes,
    is_file,
    is_file_object,
    is_path,
    open_file,
)
from stoker.ops.objects import objects
from stoker.ops.op import Access, BatchRule, Decoding, Effect
from stoker.ops.values import Family

function = partial(op.function, "numpy")
method = partial(op.method, Family.ARRAY)
attribute = partial(op.attribute, Family.ARRAY)

reader = partial(function, effect=Effect.READ, decoding=Decoding.RAW)
_NPY, _NPZ = "saved(numpy.save, '.npy', floats)", "saved(numpy.savez, '.npz', floats, ints)"
# This comes first, as an archive goes on reading from the file object that it was given.
reader(
    "load",
    *(f"io.BytesIO(Path({each}).read_bytes()), allow_pickle=False" for each in (_NPY, _NPZ)),
    when=all_of(is_file_object, argument_is(None, "allow_pickle", False)),
    aliases=True,
    traced=False,
)
reader("load", _NPY)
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

# All that follows is for recorded runs alone.
function, method = partial(function, traced=False), partial(method, traced=False)
reader, attribute = partial(reader, traced=False), partial(attribute, traced=False)
linalg = partial(op.function, "numpy.linalg", traced=False, threaded=True)


def _is_plain_npy(start: bytes) -> bool:
    """Whether its header names no object dtype. A field's name may make the answer a wrong no."""
    header, end, _ = start[10:].partition(b"\n")
    return start.startswith(b"\x93NUMPY\x01") and bool(end) and b"O" not in header


def _unpickles_nothing(
    path: Any = None, /, *_: object, allow_pickle: object = False, **__: object
) -> bool:
    """Unpickling can run any code, but most files that are loaded that way hold only numbers."""
    if allow_pickle is False:
        return True
    start = first_bytes(path, 1024)
    if not start.startswith(b"PK\x03\x04"):
        return _is_plain_npy(start)
    try:
        with zipfile.ZipFile(path) as archive:
            return all(_is_plain_npy(archive.open(each).read(1024)) for each in archive.infolist())
    except Exception:
        return False


def _archive_state(archive: Any) -> object:
    if archive.allow_pickle:
        raise Unsupported("the archive was opened with allow_pickle=True")
    if archive.zip is None or type(archive.zip.filename) is not str:
        raise Unsupported("the archive is closed, or is not a file with a name")
    return open_file(archive.zip.filename, archive.zip.fp.fileno())


# Files
reader(
    "load",
    *(f"{_NPY}, None, allow_pickle=True", f"{_NPZ}, allow_pickle=True, encoding='latin1'"),
    f"{_NPZ}, mmap_mode=None, allow_pickle=False",
    when=all_of(is_path, argument_is(1, "mmap_mode", None), _unpickles_nothing),
)
ARCHIVE, _OPENED = objects("numpy.lib.npyio.NpzFile", state=_archive_state), f"numpy.load({_NPZ})"
op.method(ARCHIVE, "__getitem__ __contains__", f"{_OPENED}, 'arr_0'")
op.method(ARCHIVE, "get", f"{_OPENED}, 'arr_0', None", f"{_OPENED}, 'a', 0", aliases=True)
op.method(ARCHIVE, "__enter__ __iter__ keys values items", _OPENED, aliases=True)
op.method(ARCHIVE, "__len__", _OPENED)
op.method(ARCHIVE, "close", _OPENED, writes=True)
op.method(ARCHIVE, "__exit__", f"{_OPENED}, None, None, None", writes=True)
op.attribute(ARCHIVE, "files", _OPENED)

_TABLE = "saved(numpy.savetxt, '.txt', floats)"
_COLUMNS = "dtype='f4', comments='#', delimiter=' ', usecols=(0, 2), unpack=True, max_rows=2"
text_reader = partial(
    function,
    effect=Effect.READ,
    when=is_file,
    settings=lambda: (locale.getpreferredencoding(False),),
)
text_reader(
    "loadtxt", f"{_TABLE}, 'f4'", f"{_TABLE}, {_COLUMNS}, skiprows=1, ndmin=2, encoding='utf-8'"
)
text_reader(
    "genfromtxt",
    f"{_TABLE}, 'f4', skip_footer=1, missing_values='-', filling_values=0, autostrip=True",
    f"{_TABLE}, {_COLUMNS}, skip_header=1, names=None, ndmin=2, encoding='utf-8'",
)
_BYTES = "bytearray(floats.tobytes())"
function(
    "frombuffer", f"{_BYTES}, 'u1', 9, 4", f"{_BYTES}, dtype='f4', count=2, offset=4", aliases=True
)
function(
    "fromstring", "'1 2', 'i8', sep=' '", "str(count), dtype='f4', count=1, sep=','", decodes=True
)
function("fromiter", "numbers, 'f4', 3", "numbers, dtype='i8', count=-1")

# Types
DTYPE = objects("numpy.dtype", state=repr)
function("dtype", "'f4'", "numpy.uint8", aliases=True)
op.attribute(DTYPE, "name kind char itemsize type str names", "floats.dtype")
function("iinfo", "numpy.uint8", "ints.dtype")
function("finfo", "numpy.float32", "floats.dtype")
op.attribute(objects("numpy.iinfo", state=repr), "min max bits", "numpy.iinfo('u1')")
op.attribute(
    objects("numpy.finfo", state=lambda limits: str(limits.dtype)),
    "min max bits eps tiny resolution",
    "numpy.finfo('f4')",
)
function("issubdtype can_cast promote_types", "floats.dtype, numpy.float64")
function("result_type", "floats, *(ints, 'f4')")
function("isscalar ndim shape size iscomplexobj isrealobj", "floats", "number")
function("uint16 uint32 uint64 complex64 complex128", "count", "ints", aliases=True)
function(np.bool_.__name__, "count", "ints", aliases=True)

# Conversions. With `copy=False` these share memory, and write nothing.
function(
    "array",
    "floats, 'f4', copy=None, order='C', subok=False, ndmin=1",
    "object=numbers, dtype='f4'",
    aliases=True,
)
function("asarray asanyarray", "floats, 'f4', 'C'", "a=floats, dtype='f8', order='F'", aliases=True)
function("asarray", "floats, dtype='f4', copy=None", aliases=True)
function("asfortranarray", *_DTYPE, aliases=True)
function(
    "require", "floats, 'f4', 'C'", "floats, dtype='f8', requirements=['C', 'W']", aliases=True
)
function("copy", "floats, 'F'", "floats, order='C'")
method(
    "astype",
    "floats, 'f4', copy=False",
    "ints, dtype='f4', order='C', casting='unsafe'",
    aliases=True,
)
method("copy flatten tobytes", "floats, 'F'", "floats, order='C'")
method("view", "floats, 'u1'", "floats, dtype='i4'", aliases=True)
method("byteswap", "ints")
method("conj conjugate", "floats", aliases=True)
function("real imag", "floats", aliases=True)
attribute("real imag", "floats")
attribute("nbytes itemsize", "floats", access=Access.SHAPE)

# Layout
view = partial(function, aliases=True)
view("reshape", "floats, -1, 'F'", "floats, shape=-1, order='F'")
method("reshape", "floats, *(6, 4), order='F'", aliases=True)
method("ravel", "floats, 'F'", "floats, order='K'", aliases=True)
view("expand_dims squeeze", "a=floats[None], axis=0")
view("rollaxis", "pixels, 2, 0", "pixels, axis=2, start=1")
view("split array_split", "floats, 2, 1", "floats, indices_or_sections=[1], axis=0")
view("hsplit vsplit", "floats, 2")
view("dsplit", "pixels, 3")
view("broadcast_arrays ix_", "ints[0], *[ints[1]]")
view("meshgrid", "row, *[row], indexing='ij', sparse=True")
view("diag diagflat", "floats, 1", "row, k=1")
view("trim_zeros", "row, 'b'", "row, trim='f'")
op.function(
    "numpy.lib.stride_tricks",
    "sliding_window_view",
    *("row, 2, 0", "floats, window_shape=2, axis=1"),
    aliases=True,
    traced=False,
)
function("pad", "array=floats, pad_width=1, mode='constant', constant_values=0")
function("insert", "floats, 1, 0, 0", "floats, 1, values=7, axis=1")
function("resize", "floats, (2, 3)", "row, new_shape=9")
function("take", "floats, [0, 9], 1, mode='clip'", "floats, indices=[9], axis=0, mode='wrap'")
function("take_along_axis", "floats, ints % 4, 0", "floats, ints % 4, axis=1")
function("compress", "mask[0], floats, 1", "mask[0], floats, axis=1")
function("block", "[[floats, floats]]")
function("kron", "floats, ints")

# New arrays. `empty` has no record, as its values are whatever was in memory.
function("zeros ones", "count, 'f4', 'F'", "shape=3, dtype='i8', order='C'")
function("identity", "count, 'f4'", "count, dtype='f4'")
function("tri", "count, 3, 0", "count, M=2, k=1, dtype='f4'")
function("indices", "(count, 2)", "(2, 2), dtype='f4', sparse=True")
function(
    "linspace",
    "number, 9, 5, False",
    "start=0, stop=row, num=3, endpoint=True, retstep=True, dtype='f4', axis=1",
)
function("logspace geomspace", "number, 3, 5", "number, 3, num=5, endpoint=False, dtype='f4'")
function("hanning hamming blackman bartlett", "count")
function("tril_indices triu_indices", "count, 1", "count, k=1, m=3")
function("unravel_index", "count, (4, 6)", "ints, shape=(4, 6)")
function("ravel_multi_index", "(count, 1), (9, 6)", "(count, 1), dims=(9, 6)")

# Arithmetic
function("fabs positive signbit isposinf isneginf conjugate", "floats")
function("degrees radians arcsinh arctanh", "floats")
function("angle", "floats, True", "floats, deg=False")
function("unwrap", "row", "floats, axis=0")
function("add subtract multiply divide", "floats, 2, dtype='f8'")
function("fmax fmin fmod float_power copysign logaddexp heaviside divmod", "floats, row")
function("equal not_equal less less_equal greater greater_equal", "floats, row")
function("bitwise_and bitwise_or bitwise_xor left_shift right_shift gcd lcm", "ints, 3")
function("invert", "ints")
view("around", "floats, 1", "ints, decimals=0")
function("isclose allclose", "floats, row, 0.1, 0.1", "floats, row, rtol=0, atol=1, equal_nan=True")
function("array_equal", "floats, floats", "floats, row, equal_nan=True")
function(
    "nan_to_num",
    "floats, True, 0, 1, -1",
    "floats, copy=True, nan=0, posinf=1, neginf=-1",
    when=argument_is(1, "copy", True),
)
function("select", "[mask], [floats], 1", "[mask], [floats], default=1")
function("interp", "floats, [0, 1], [2, 5], 0, 9", "x=row, xp=[0, 1], fp=[2, 5], left=0, right=9")
function("gradient", "floats, *(2,), axis=0, edge_order=2")
view("diff", "row, n=1, axis=0, prepend=0, append=1")
function("cross", "floats[:, :3], row[:3]", "floats[:3], floats[1:], axis=0")
function("outer polyval", "row, row")
function("trace", "floats")
function("packbits", "mask, 0", "mask, axis=1, bitorder='little'")
function("unpackbits", "grey, 0", "grey, axis=1, count=3, bitorder='little'")

# Sorting, searching and counting
function("argwhere", "mask")
method("nonzero", "mask")
function("digitize", "ints, [2, 5], True", "ints, bins=[2, 5], right=True")
function("isin", "ints, [2, 5], assume_unique=False, invert=True")
function("searchsorted", "[2, 5], ints, 'right'", "[2, 5], v=ints, side='left'")
method("searchsorted", "numpy.sort(row), 0.5, 'right'", "numpy.sort(row), floats, side='left'")
function(
    "unique",
    "ints, True, True, True, 0",
    "ints, return_index=True, return_inverse=True, return_counts=True, axis=None",
)
function("union1d intersect1d setdiff1d setxor1d", "ints, [2, 5]")
function("bincount", "ints[0], row, 12", "ints[0], weights=row, minlength=12")
function("lexsort", "ints")
function("partition argpartition", "floats, 2, 0", "floats, kth=1, axis=1")
view(
    "histogram",
    "floats, 4, (0, 1)",
    "row, bins=row.cumsum(), range=None, density=True, weights=None",
)
for _record in (function, method):
    _record("argsort", "floats, 0, 'stable'", "floats, axis=1, kind='stable'")
    _record("cumprod cumsum", "floats, 0, 'f8'", "floats, axis=1, dtype='f8'")
    _record("sum mean prod std var", "floats, 0, 'f8'")
    _record("diagonal", "floats, 1", "floats, offset=1", aliases=True)
    _record("dot", "floats, row", threaded=True)
function("nanmedian nanvar nanargmin nanargmax nanprod", *_AXIS)
function("average", "floats, 1, row", "floats, axis=1, weights=row, keepdims=True")
function(
    "percentile quantile nanpercentile nanquantile",
    *("floats, 0.5, 0", "floats, q=[0.1, 0.9], axis=1, keepdims=True, method='nearest'"),
)

# In place
method("fill", "floats, 2", writes=True)
method("sort", "floats, 0", "floats, axis=1, kind='stable'", writes=True)
function("fill_diagonal", "floats, 2", "floats, val=2", writes=True)
function("copyto", "floats, row", "floats, 2, casting='unsafe', where=mask", writes=True)
function("putmask place", "floats, mask, [2]", writes=True)
function("put", "floats, [0], 2", writes=True)
function("put_along_axis", "floats, ints % 4, 2, 0", "floats, ints % 4, 2, axis=1", writes=True)

# BLAS and LAPACK share sums out between threads.
blas = partial(function, threaded=True)
blas("matmul inner", "floats, row")
blas("vdot", "row, row")
blas("tensordot", "floats, row, 1", "floats, floats, axes=2")
blas("einsum", "'ij->ji', *[floats]", "'ij,j', floats, row, optimize=True", aliases=True)
blas("convolve correlate", "row, row, 'same'", "row, row, mode='full'")
blas("cov corrcoef", "floats, floats", "floats, rowvar=False")
blas("polyfit", "row, row, 1", "row, row, deg=2")
linalg("norm", "floats, 1, 0", "floats, ord=2, axis=1, keepdims=True")
linalg("inv pinv det eigh eigvalsh", "floats[:, :4]")
linalg("solve", "floats[:, :4], row[:4]")
linalg("svd", "floats, False", "floats, full_matrices=False, compute_uv=False")

fft = partial(op.function, "numpy.fft", traced=False)
fft("fft ifft rfft irfft", "floats, 8, 0", "floats, n=4, axis=1, norm='ortho'")
fft(
    "fft2 ifft2 rfft2 irfft2 fftn ifftn",
    "floats, (4, 4), (0, 1)",
    "floats, s=None, axes=(0, 1), norm='ortho'",
)
fft("fftshift ifftshift", "floats, 0", "floats, axes=(0, 1)")
fft("fftfreq rfftfreq", "count, 0.5", "n=8, d=0.5")
