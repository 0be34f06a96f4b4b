"""Vector code, written as Python expressions that emit LLVM's instructions.

Numba has no spelling for shuffles or for a fused multiply-add, and its loop vectoriser is slow to
compile and easily put off. Everything here runs while a kernel is being compiled.
"""

import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stoker.kernels.store import processor

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
_NAMES = {F32: "f32", F64: "f64"}


def has_features(*names: str) -> bool:
    return {f"+{name}" for name in names} <= set(processor()[1].split(","))


# How many 32-bit numbers a loop works on at once.
LANES = 16 if has_features("avx512bw") else 8
_HAS_FMA = has_features("fma") or platform.machine().lower() in ("aarch64", "arm64")


_Binary = Callable[["Value", Any], "Value"]


def _operator(for_integers: str, for_floats: str = "", swapped: bool = False) -> _Binary:
    def apply(self: "Value", other: Any) -> "Value":
        first, second = self.alike(other)[:: -1 if swapped else 1]
        emit = getattr(self.builder, for_floats if self.is_float else for_integers)
        return self.new(emit(first.ir, second.ir))

    return apply


def _comparison(sign: str) -> _Binary:
    def apply(self: "Value", other: Any) -> "Value":
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.new(emit(sign, *(each.ir for each in self.alike(other))))

    return apply


class Value:
    """A number or a vector. Bytes are unsigned, and wider integers are signed."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value
        self.lanes: int = getattr(value.type, "count", 0)
        self.kind = value.type.element if self.lanes else value.type
        self.is_float = self.kind in _NAMES

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __lshift__, __rshift__ = _operator("", "fdiv"), _operator("shl"), _operator("ashr")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def new(self, value: Any) -> "Value":
        return Value(self.builder, value)

    def constant(self, kind: Any, numbers: Any) -> "Value":
        """One number, or a vector of them."""
        if not isinstance(numbers, Iterable):
            return self.new(kind(numbers))
        numbers = list(numbers)
        return self.new(ir.VectorType(kind, len(numbers))(numbers))

    def alike(self, *others: Any) -> list["Value"]:
        """This and the others, with Python's numbers and scalars spread over the same lanes."""
        values = [n if isinstance(n, Value) else self.constant(self.kind, n) for n in others]
        lanes = max(each.lanes for each in (self, *values))
        return [each.splat(lanes) for each in (self, *values)]

    def splat(self, lanes: int) -> "Value":
        if self.lanes or not lanes:
            return self
        empty = ir.VectorType(self.kind, lanes)(None)
        return self.new(self.builder.insert_element(empty, self.ir, I32(0))).pick([0] * lanes)

    def to(self, kind: Any) -> "Value":
        """Convert as C does."""
        if self.is_float:
            name = "fpext" if kind == F64 else "fptrunc" if kind == F32 else "fptosi"
        elif kind in _NAMES:
            name = "uitofp" if self.kind == I8 else "sitofp"
        else:
            name = (
                "trunc" if kind.width < self.kind.width else "zext" if self.kind == I8 else "sext"
            )
        return self.new(getattr(self.builder, name)(self.ir, _type(kind, self.lanes)))

    def bits_as(self, kind: Any, lanes: int) -> "Value":
        return self.new(self.builder.bitcast(self.ir, _type(kind, lanes)))

    def pick(self, picks: Iterable[int], second: "Value | None" = None) -> "Value":
        """Lanes by their numbers, which run on into `second`."""
        order = self.constant(I32, picks).ir
        return self.new(self.builder.shuffle_vector(self.ir, (second or self).ir, order))

    def where(self, condition: "Value", otherwise: Any) -> "Value":
        first, second, condition = self.alike(otherwise, condition)
        return self.new(self.builder.select(condition.ir, first.ir, second.ir))

    def at_least(self, bound: Any) -> "Value":
        return self.where(self > bound, bound)

    def at_most(self, bound: Any) -> "Value":
        return self.where(self < bound, bound)

    def clipped(self) -> "Value":
        """The nearest bytes, without any fraction."""
        return self.at_least(0).at_most(255).to(I32).to(I8)

    def any(self) -> "Value":
        return self.bits_as(ir.IntType(self.lanes), 0).differs(0)

    def call(self, name: str, *others: Any, returns: Any = None) -> "Value":
        """An intrinsic of LLVM's. By default it returns the type of its first argument."""
        values = [each.ir for each in (self, *others)]
        signature = ir.FunctionType(returns or self.ir.type, [each.type for each in values])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return self.new(self.builder.call(function, values))

    def math(self, name: str, *others: Any) -> "Value":
        first, *rest = self.alike(*others)
        return first.call(
            f"{name}.{f'v{first.lanes}' * bool(first.lanes)}{_NAMES[self.kind]}", *rest
        )

    def times_plus(self, factor: Any, term: Any, is_fused: bool) -> "Value":
        """If it is fused, it is rounded once. No library fuses on a processor that cannot."""
        return self.math("fma", factor, term) if is_fused and _HAS_FMA else self * factor + term

    def pointer(self, kind: Any, lanes: int = 0) -> "Value":
        return self.new(self.builder.inttoptr(self.ir, _type(kind, lanes).as_pointer()))

    def load(self, kind: Any, lanes: int = 0) -> "Value":
        """What lies at this address."""
        return self.new(self.builder.load(self.pointer(kind, lanes).ir, align=1))

    def save(self, value: "Value") -> None:
        """Write to this address."""
        self.builder.store(value.ir, self.pointer(value.kind, value.lanes).ir, align=1)


def _type(kind: Any, lanes: int) -> Any:
    return ir.VectorType(kind, lanes) if lanes else kind


class MutableValue:
    """A value that a loop or a branch may change."""

    def __init__(self, first: Value) -> None:
        self._builder = first.builder
        self._slot = cgutils.alloca_once(first.builder, first.ir.type)
        self.set(first)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)


@contextmanager
def loop(stop: Value, step: int = 1) -> Iterator[Value]:
    builder = stop.builder
    with cgutils.for_range_slice(builder, I64(0), stop.ir, I64(step)) as (index, _):
        yield stop.new(index)
        last = builder.block
    # Unrolling these wide loops gains nothing, and takes most of the time to compile.
    hint = builder.module.add_metadata(["llvm.loop.disable_nonforced"])
    node = builder.module.add_metadata([str(len(builder.module.metadata)), hint])
    node.operands = (node, hint)
    last.terminator.set_metadata("llvm.loop", node)


def cases(number: Value, choices: Sequence[int]) -> Iterator[int]:
    """Emits a `for` loop's body once for each choice, as a branch. The last is also the default."""
    builder = number.builder
    *blocks, after = (builder.append_basic_block() for _ in range(len(choices) + 1))
    switch = builder.switch(number.ir, blocks[-1])
    for choice, block in zip(choices, blocks, strict=True):
        switch.add_case(number.kind(choice), block)
        builder.position_at_end(block)
        yield choice
        builder.branch(after)
    builder.position_at_end(after)


def either(flag: Value) -> Iterator[bool]:
    return map(bool, cases(flag.differs(0), (1, 0)))


def joined(vectors: Sequence[Value]) -> Value:
    """One after another. Their number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return first.pick(range(2 * first.lanes), second)


def zipped(vectors: Sequence[Value]) -> Value:
    """The first lane of each of up to four vectors, then the second of each, and so on."""
    count, lanes = len(vectors), vectors[0].lanes
    whole = joined([*vectors, vectors[-1]] if count == 3 else vectors)
    return whole.pick(each * lanes + lane for lane in range(lanes) for each in range(count))


def procedure(emit: Callable[..., None]) -> Any:
    """Makes a function of `Value`s callable from Numba, with its arguments as one tuple."""

    @intrinsic
    def typed(_: Any, kinds: Any) -> Any:
        def lower(context: Any, builder: Any, _: Any, arguments: Any) -> None:
            values = []
            for value, kind in zip(cgutils.unpack_tuple(builder, arguments[0]), kinds, strict=True):
                wide = kind if isinstance(kind, types.Float) else types.int64
                values.append(Value(builder, context.cast(builder, value, kind, wide)))
            emit(*values)

        return types.void(kinds), lower

    return typed
