"""Steps on one sample's array that give the same bits when done to a stack of them at once."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from stoker.compiler.collate import TORCH_DTYPES
from stoker.compiler.frontend.dependencies import ARRAYS, is_small
from stoker.compiler.graph import Effect, Term, example_of, is_constant, may_copy
from stoker.errors import FallBack
from stoker.memory.leases import NUMPY_DTYPES
from stoker.ops.image.rules import identify
from stoker.ops.library import family_of, signatures
from stoker.state.compare import difference

# With the arguments that each rule knows, counting the array itself.
_CASTS = signatures("""builtins.int/1 builtins.float/1 .item/1 .astype/2:dtype .copy/1 .clone/1
    .detach/1 .contiguous/1 .numpy/1 .float/1 .double/1 .half/1 .long/1 .int/1 .bool/1 .byte/1
    .to/2:dtype .type/2:dtype numpy.array/2:dtype,ndmin numpy.asarray/2:dtype
    numpy.ascontiguousarray/2:dtype numpy.float32/1 numpy.float64/1 numpy.int64/1 numpy.int32/1
    numpy.uint8/1 torch.tensor/1:dtype torch.as_tensor/2:dtype torch.from_numpy/1
    torch.FloatTensor/1 torch.LongTensor/1 torch.Tensor/1""")
_RESHAPES = signatures(""".reshape/n:shape .view/n:size .flatten/3:start_dim,end_dim .ravel/1
    .squeeze/n:axis,dim .unsqueeze/2:dim numpy.reshape/2:shape,newshape numpy.squeeze/2:axis
    numpy.expand_dims/2:axis torch.reshape/2:shape torch.flatten/3:start_dim,end_dim
    torch.squeeze/2:dim torch.unsqueeze/2:dim""")
_PERMUTES = signatures(""".permute/n:dims .transpose/n:dim0,dim1 .swapaxes/3 .t/1
    numpy.transpose/2:axes numpy.moveaxis/3:source,destination numpy.swapaxes/3:axis1,axis2
    torch.permute/2:dims""")
_ARITHMETIC = signatures("""add/2 sub/2 mul/2 truediv/2 neg/1 .add/2 .sub/2 .mul/2 .div/2 .abs/1
    numpy.abs/1 .clip/3:min,max .clamp/3:min,max numpy.clip/3:a_min,a_max,min,max
    torch.clamp/3:min,max gt/2 ge/2 lt/2 le/2 eq/2 ne/2""")
_RULES = {
    **_CASTS,
    **_RESHAPES,
    **_PERMUTES,
    **_ARITHMETIC,
    **signatures("getitem/2 getattr/2 transform/2 make_list/1"),
}
_DISTINCT_SIZES = (2, 3, 4, 5, 6, 7)
EXACT_IN_FLOAT64 = 1 << 53


class BatchStep(NamedTuple):
    kind: Literal["same", "layout", "values"]  # "same" only copies, or changes the library
    apply: Callable[[Any], Any]  # takes and gives a stack: a tensor if the sample is one
    on_table: Callable[[Any], Any] | None = None  # for a stack whose other axes are broadcast
    constant: tuple[str, Any] = ("", None)
    operands: tuple[Any, ...] = ()  # the arrays and numbers that it reads, each time it is applied


def dtype_of(value: Any) -> Any:
    """A tensor's dtype, or the NumPy dtype for anything else; None if it is not plain numbers."""
    if isinstance(value, torch.Tensor):
        dense = value.layout == torch.strided and not value.is_nested and family_of(value)
        return (
            value.dtype
            if dense and (value.dtype in NUMPY_DTYPES or value.dtype == torch.bfloat16)
            else None
        )
    if type(value) in (int, float, bool):
        return np.dtype({int: np.int64, float: np.float64, bool: np.bool_}[type(value)])
    if type(value) is list and value and len({type(each) for each in value}) == 1:
        return dtype_of(value[0]) if isinstance(value[0], (int, float, np.generic)) else None
    # torch converts such a scalar through Python's float, which changes a NaN's bits.
    if type(value) is np.float16:
        return None
    is_plain = family_of(value) == "array" and value.dtype in TORCH_DTYPES
    return value.dtype if is_plain else None


def stack_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()[None]
    return np.array(value, dtype_of(value))[None]


def batch_step(term: Term) -> list[BatchStep] | None:
    """What to do to a stack of the term's one varying input. It is tried on the example first."""
    rule = _RULES.get(term.name)
    if not (rule and rule.fits(term.args, term.options)):
        return None
    if term.effect is not Effect.PURE or len(term.varying) != 1:
        return None
    given = (*term.args[term.name == "transform" :], *term.options.values())
    for each in filter(is_constant, given):
        if type(example_of(each)) not in ARRAYS and not may_copy(each):
            return None
    before, after = term.varying[0].example, term.example
    if (
        dtype_of(before) is None
        or dtype_of(after) is None
        or (type(after) is list and not _wraps(term))
    ):
        return None
    try:
        steps = _steps(term, before, after)
        if not steps or (
            all(step.kind == "same" for step in steps) and np.shape(before) == np.shape(after)
        ):
            return steps
        stack = stack_of(before)
        for step in steps:
            stack = step.apply(stack)
    except Exception:
        return None
    return None if difference(_dense(stack), _dense(stack_of(after))) else steps


def _wraps(term: Term) -> bool:
    """Whether it is `[number]`."""
    return term.name == "make_list" and len(term.args) == 1


def _dense(stack: Any) -> Any:
    """Strides do not matter here, as the batch is written afterwards."""
    if isinstance(stack, torch.Tensor):
        return torch.empty(stack.shape, dtype=stack.dtype).copy_(stack)
    return np.array(stack)


def _steps(term: Term, before: Any, after: Any) -> list[BatchStep] | None:
    name, source, shape = term.name, term.varying[0], tuple(np.shape(after))
    is_array = family_of(before) in ("array", "tensor")
    if name == "transform":
        return _transform_steps(term.args[0], before, after)
    if _wraps(term):
        return [_reshape(shape)]
    if name in _CASTS and term.args[0] is source:
        flat = [_reshape(shape)] if shape != np.shape(before) else []
        return [_cast(dtype_of(before), dtype_of(after), name == ".astype"), *flat]
    if not is_array:
        return None
    if name in _RESHAPES and term.args[0] is source and before.dtype == after.dtype:
        return [_reshape(shape)]
    if name in _PERMUTES or (name, *map(str, term.args[1:2])) == ("getattr", "T"):
        sizes = _DISTINCT_SIZES[: before.ndim]
        probe = torch.empty(sizes) if isinstance(before, torch.Tensor) else np.empty(sizes)
        turned = term.call(lambda each: probe if each is source else each.example)
        return [_permute([sizes.index(size) for size in turned.shape])]
    if name == "getitem" and term.args[0] is source:
        return [_index(example_of(term.args[1]), len(shape))]
    return _arithmetic(term, before, after) if name in _ARITHMETIC else None


def _reshape(shape: tuple[int, ...]) -> BatchStep:
    return BatchStep(
        "layout", lambda stack: stack.reshape(len(stack), *shape), _uniform(len(shape))
    )


def _permute(order: list[int]) -> BatchStep:
    axes = (0, *(axis + 1 for axis in order))

    def apply(stack: Any) -> Any:
        return stack.permute(axes) if isinstance(stack, torch.Tensor) else stack.transpose(axes)

    return BatchStep("layout", apply, apply)


def _index(key: Any, ndim: int) -> BatchStep:
    parts = key if type(key) is tuple else (key,)
    if not all(type(part) in (int, slice, type(None), type(...)) for part in parts):
        raise ValueError("only plain indexing keeps the first axis first")
    return BatchStep("layout", operator.itemgetter((slice(None), *parts)), _uniform(ndim))


def _uniform(ndim: int) -> Callable[[Any], Any]:
    """It fails if the table differs along any axis, as it would then have to be laid out too."""
    return lambda table: table.reshape(len(table), *[1] * ndim)


def _cast(old: Any, new: Any, by_astype: bool = False) -> BatchStep:
    """Where the libraries' ways for one number and for many could differ, the batch gives up."""
    source, target = (NUMPY_DTYPES.get(each, each) for each in (old, new))
    to_tensor, bounds = isinstance(new, torch.dtype), None
    if source != target:
        if not (isinstance(source, np.dtype) and source.kind in "biuf"):
            raise ValueError("not a plain number")
        if not isinstance(target, np.dtype) or target == np.float16:
            if not (to_tensor and np.can_cast(source, np.float32)):
                raise ValueError("it might be rounded twice")
        elif by_astype and source.kind in "iu" and target.kind != "c":
            pass  # the batch gets the very same cast, which is defined for every integer
        elif target.kind in "iu" and not np.can_cast(source, target):
            bounds = (np.iinfo(target).min, min(np.iinfo(target).max, EXACT_IN_FLOAT64))
        elif target.kind == "f" and source.kind in "iu" and source.itemsize == 8:
            bounds = (-EXACT_IN_FLOAT64, EXACT_IN_FLOAT64)
        elif target.kind == "c":
            raise ValueError("not a plain number")
    # torch's vector loops give a NaN of 16 bits another payload than its scalar ones do.
    checks_nan = to_tensor and source != target and _is_float(old) and _is_float(new)
    checks_nan = checks_nan and 2 in (old.itemsize, new.itemsize)

    def apply(stack: Any) -> Any:
        if bounds and not bounds[0] <= stack.min().item() <= stack.max().item() <= bounds[1]:
            raise FallBack
        if not to_tensor:
            return np.asarray(stack).astype(new, copy=False)
        if not isinstance(stack, torch.Tensor):
            stack = torch.from_numpy(stack if min(stack.strides) >= 0 else stack.copy())
        if checks_nan and _has_nan(stack):
            raise FallBack
        return stack.to(new)

    return BatchStep("same" if source == target else "values", apply)


def _arithmetic(term: Term, before: Any, after: Any) -> list[BatchStep] | None:
    source = term.varying[0]
    others = [
        example_of(each) for each in (*term.args, *term.options.values()) if each is not source
    ]
    for other in others:
        # The libraries choose the type of a sum of two single numbers by other rules.
        is_number = type(other) in (int, float, type(None))
        if not (
            is_number
            or (before.ndim and dtype_of(other) is not None and np.ndim(other) <= before.ndim)
        ):
            return None
    is_half = any(each.dtype.itemsize < 4 and _is_float(each.dtype) for each in (before, after))
    kind = getattr(NUMPY_DTYPES.get(after.dtype, after.dtype), "kind", "f")
    if is_half or (kind == "b" and not before.ndim) or kind == "c" or before.shape != after.shape:
        return None
    # Of two NaNs, which one a sum or a product keeps depends on the loop that the library picks.
    unguarded = []
    for other in others if term.name.lstrip(".") in ("add", "mul") else ():
        if not is_small(other):
            unguarded.append(other)
        elif _has_nan(other):
            return None

    def apply(stack: Any) -> Any:
        if unguarded and any(map(_has_nan, unguarded)):
            raise FallBack
        return term.call(lambda each: stack if each is source else each.example)

    op = getattr(term.op, "op", None)
    if op is not None:
        # A table must be free to grow, so it is not written in place, and is cast back.
        def widened(table: Any) -> Any:
            made = getattr(operator, term.name)(table, *others)
            return _cast(dtype_of(made), after.dtype).apply(made)

        return [BatchStep("values", apply, widened, (term.name, others[0]), tuple(others))]
    is_first = term.args[0] is source and len(others) == 1
    constant = (term.name.lstrip("."), others[0]) if is_first else ("", None)
    return [BatchStep("values", apply, None, constant, tuple(others))]


def _is_float(dtype: Any) -> bool:
    return bool(dtype.is_floating_point if type(dtype) is torch.dtype else dtype.kind == "f")


def _has_nan(values: Any) -> bool:
    if type(values) is list:
        return any(map(_has_nan, values))
    largest = values.max() if type(values) in ARRAYS else values
    return bool(largest != largest)


def _transform_steps(transform: Any, before: Any, after: Any) -> list[BatchStep] | None:
    name = identify(transform)[1]
    if name == "ToTensor" and type(before) is np.ndarray:
        layout = _permute([2, 0, 1]) if before.ndim == 3 else _reshape((1, *before.shape))
        steps = [layout, _cast(before.dtype, after.dtype)]
        scaled = BatchStep("values", partial(torch.div, other=255))
        return [*steps, scaled] if before.dtype == np.uint8 else steps
    if name == "Normalize" and before.ndim == 3 and before.dtype.itemsize >= 4:
        if not (is_small(transform.mean) and is_small(transform.std)):
            return None
        mean, std = (
            torch.as_tensor(each, dtype=before.dtype).reshape(-1, 1, 1).clone()
            for each in (transform.mean, transform.std)
        )
        return [
            BatchStep("values", partial(torch.sub, other=mean), None, ("sub", mean), (mean,)),
            BatchStep("values", partial(torch.div, other=std), None, ("div", std), (std,)),
        ]
    return None
