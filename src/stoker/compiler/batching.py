"""The batching rules: how to do a call on a stack of samples at once, with the same bits."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from stoker.compiler import primitives
from stoker.compiler.graph import Node, example_of, is_constant
from stoker.compiler.guards import ARRAYS, is_small, may_copy
from stoker.errors import FallBack
from stoker.memory.leases import NUMPY_DTYPES, TORCH_DTYPES
from stoker.ops.op import ELEMENTWISE_RULES, BatchRule, Effect
from stoker.ops.values import ARRAY_FAMILIES, Family, family_of
from stoker.state.compare import difference

_OPERATORS = {
    BatchRule.ADD: operator.add,
    BatchRule.SUBTRACT: operator.sub,
    BatchRule.MULTIPLY: operator.mul,
    BatchRule.DIVIDE: operator.truediv,
}
_DISTINCT_SIZES = (2, 3, 4, 5, 6, 7)
EXACT_IN_FLOAT64 = 1 << 53


class BatchStep(NamedTuple):
    kind: Literal["same", "layout", "values"]  # "same" only copies, or changes the library
    apply: Callable[[Any], Any]  # takes and gives a stack: a tensor if the sample is one
    # For a look-up table: a stack of the 256 bytes, whose other axes are broadcast.
    on_table: Callable[[Any], Any] | None = None
    rule: BatchRule | None = None  # set if it adds, subtracts, multiplies or divides by one operand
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
    is_plain = family_of(value) is Family.ARRAY and value.dtype in TORCH_DTYPES
    return value.dtype if is_plain else None


def stack_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()[None]
    return np.array(value, dtype_of(value))[None]


def batch_steps(node: Node) -> list[BatchStep] | None:
    """What to do to a stack of the node's one varying input. It is tried on the example first."""
    has_rule = node.op.batch or _wraps(node)
    if not has_rule or node.effect is not Effect.PURE or len(node.varying) != 1:
        return None
    for each in filter(is_constant, node.operands):
        if type(example_of(each)) not in ARRAYS and not may_copy(each):
            return None
    before, after = node.varying[0].example, node.example
    if (
        dtype_of(before) is None
        or dtype_of(after) is None
        or (type(after) is list and not _wraps(node))
    ):
        return None
    try:
        steps = _steps(node, before, after)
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


def _wraps(node: Node) -> bool:
    """Whether it is `[number]`."""
    return node.op is primitives.LIST and len(node.args) == 1


def _dense(stack: Any) -> Any:
    """Strides do not matter here, as the batch is written afterwards."""
    if isinstance(stack, torch.Tensor):
        return torch.empty(stack.shape, dtype=stack.dtype).copy_(stack)
    return np.array(stack)


def _steps(node: Node, before: Any, after: Any) -> list[BatchStep] | None:
    rule, source, shape = node.op.batch, node.varying[0], tuple(np.shape(after))
    if _wraps(node):
        return [_reshape(shape)]
    if rule in ELEMENTWISE_RULES:
        return _arithmetic(node, before, after) if family_of(before) in ARRAY_FAMILIES else None
    if not node.args or node.args[0] is not source:
        return None
    if rule in (BatchRule.CONVERT, BatchRule.ASTYPE):
        cast = _cast(dtype_of(before), dtype_of(after), rule is BatchRule.ASTYPE)
        return [cast] if shape == np.shape(before) else [cast, _reshape(shape)]
    match rule if family_of(before) in ARRAY_FAMILIES else None:
        case BatchRule.RESHAPE if before.dtype == after.dtype:
            return [_reshape(shape)]
        case BatchRule.PERMUTE:
            # The call shows its order of axes on an array whose sizes all differ.
            sizes = _DISTINCT_SIZES[: before.ndim]
            probe = torch.empty(sizes) if isinstance(before, torch.Tensor) else np.empty(sizes)
            turned = node.evaluate(lambda each: probe if each is source else each.example)
            return [_permute([sizes.index(size) for size in turned.shape])]
        case BatchRule.INDEX:
            return [_index(example_of(node.args[1]), len(shape))]
        case BatchRule.TO_TENSOR if type(before) is np.ndarray:
            return _to_tensor(before, after)
        case BatchRule.NORMALIZE if before.ndim == 3 and before.dtype.itemsize >= 4:
            return _normalize(node.function, before.dtype)
    return None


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
    """Where the libraries' ways for one number and for many could differ, the batch falls back."""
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


def _arithmetic(node: Node, before: Any, after: Any) -> list[BatchStep] | None:
    source = node.varying[0]
    others = [example_of(each) for each in node.operands if each is not source]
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
    for other in others if node.op.batch in (BatchRule.ADD, BatchRule.MULTIPLY) else ():
        if not is_small(other):
            unguarded.append(other)
        elif _has_nan(other):
            return None

    def apply(stack: Any) -> Any:
        if unguarded and any(map(_has_nan, unguarded)):
            raise FallBack
        return node.evaluate(lambda each: stack if each is source else each.example)

    rule = node.op.batch
    if rule not in _OPERATORS or node.args[0] is not source or len(others) != 1:
        return [BatchStep("values", apply, None, None, tuple(others))]

    def on_table(table: Any) -> Any:
        """In place it could not grow along the operand's axes, so it is made anew and cast back."""
        made = _OPERATORS[rule](table, *others)
        return _cast(dtype_of(made), after.dtype).apply(made)

    return [BatchStep("values", apply, on_table if node.op.writes else None, rule, tuple(others))]


def _is_float(dtype: Any) -> bool:
    return bool(dtype.is_floating_point if type(dtype) is torch.dtype else dtype.kind == "f")


def _has_nan(values: Any) -> bool:
    if type(values) is list:
        return any(map(_has_nan, values))
    largest = values.max() if type(values) in ARRAYS else values
    return bool(largest != largest)


def _to_tensor(before: Any, after: torch.Tensor) -> list[BatchStep]:
    layout = _permute([2, 0, 1]) if before.ndim == 3 else _reshape((1, *before.shape))
    steps = [layout, _cast(before.dtype, after.dtype)]
    scaled = BatchStep("values", partial(torch.div, other=255))
    return [*steps, scaled] if before.dtype == np.uint8 else steps


def _normalize(transform: Any, dtype: torch.dtype) -> list[BatchStep] | None:
    if not (is_small(transform.mean) and is_small(transform.std)):
        return None
    mean, std = (
        torch.as_tensor(each, dtype=dtype).reshape(-1, 1, 1).clone()
        for each in (transform.mean, transform.std)
    )
    return [
        BatchStep("values", partial(torch.sub, other=mean), None, BatchRule.SUBTRACT, (mean,)),
        BatchStep("values", partial(torch.div, other=std), None, BatchRule.DIVIDE, (std,)),
    ]
