"""Helpers for writing intrinsics as LLVM vector code, which Numba has no spelling for."""

from collections.abc import Callable, Iterable
from inspect import signature
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stoker.kernels.store import processor

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
Vector = ir.VectorType


def has_feature(name: str) -> bool:
    return f"+{name}" in processor()[1].split(",")


def procedure(emit: Callable[..., None]) -> Any:
    """Makes `emit(builder, *values)` an intrinsic that is called with one tuple of numbers."""

    @intrinsic
    def typed(_: Any, values: Any) -> Any:
        def lower(context: Any, builder: Any, _: Any, arguments: Any) -> None:
            given = zip(cgutils.unpack_tuple(builder, arguments[0]), values, strict=True)
            emit(builder, *(_widened(context, builder, *each) for each in given))

        assert len(values) == len(signature(emit).parameters) - 1
        return types.void(values), lower

    return typed


def _widened(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    is_float = isinstance(kind, types.Float)
    return value if is_float else context.cast(builder, value, kind, types.int64)


def offset(builder: Any, address: Any, step: Any, times: Any = 1) -> Any:
    step, times = (I64(each) if type(each) is int else each for each in (step, times))
    return builder.add(address, builder.mul(step, times))


def load(builder: Any, kind: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def save(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def pick(builder: Any, first: Any, second: Any, picks: Iterable[int]) -> Any:
    picks = list(picks)
    return builder.shuffle_vector(first, second, Vector(I32, len(picks))(picks))


def splat(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(Vector(value.type, lanes)(None), value, I32(0))
    return pick(builder, single, single, [0] * lanes)


def zipped(builder: Any, vectors: list[Any]) -> Any:
    """The first element of each vector, then the second of each, and so on."""
    count, lanes = len(vectors), vectors[0].type.count
    while len(vectors) > 2:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [pick(builder, *pair, range(2 * pair[0].type.count)) for pair in pairs]
    order = (each * lanes + lane for lane in range(lanes) for each in range(count))
    return pick(builder, vectors[0], vectors[-1], order)


def call_llvm(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)
