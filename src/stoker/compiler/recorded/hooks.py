"""The methods that rewritten code calls. Here they do only what Python would."""

import operator
import types
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from stoker.compiler.recorded.rewrite import Rewritten, rewritten, with_runtime
from stoker.ops.records import Records, is_rewritable

OPERATORS: dict[str, Any] = vars(operator)
# A call with its arguments bound, or None if it is to be made as it is.
Ready = Callable[[], Any] | None


class Hooks:
    """The base of each runtime. One serves one thread."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self.rewriting_seconds = 0.0
        # By the id of the original code, which the value keeps alive.
        self._codes: dict[int, tuple[Rewritten | str, types.CodeType]] = {}

    def rewritten(self, function: Any) -> Rewritten | str:
        """The function's code for this runtime, or why there is none."""
        code = function.__code__
        if (known := self._codes.get(id(code))) is None:
            began = perf_counter()
            new = rewritten(code) if is_rewritable(function) else "Stoker has no record of it"
            if isinstance(new, Rewritten):
                new = new._replace(code=with_runtime(new.code, self))
            known = self._codes[id(code)] = (new, code)
            self.rewriting_seconds += perf_counter() - began
        return known[0]

    def close(self) -> None:
        """Its code holds it, and the garbage collector cannot see a cycle through code."""
        self._codes.clear()

    @staticmethod
    def copy_of(function: Any, new: Rewritten) -> Callable[..., Any]:
        """It shares the function's globals, defaults and closure."""
        parts = (function.__name__, function.__defaults__, function.__closure__)
        copied = types.FunctionType(new.code, function.__globals__, *parts)
        copied.__kwdefaults__ = function.__kwdefaults__
        return copied

    def bind(self, function: Any, /, *args: Any, **options: Any) -> Callable[[], Any]:
        """`function(*args, **options)`, ready to be called."""
        return partial(function, *args, **options) if callable(function) else lambda: function()

    def call(self, function: Any, /, *args: Any, **options: Any) -> Any:
        return self.real(self.bind(function, *args, **options)())

    def decorator(self, function: Any) -> Callable[[Any], Any]:
        return partial(self.call, function)

    def attribute(self, value: Any, name: str) -> Any:
        return getattr(value, name)

    def method(self, value: Any, name: str) -> Any:
        """An attribute that goes straight to `bind`."""
        return self.attribute(value, name)

    def item(self, value: Any, key: Any, is_literal: bool) -> Any:
        return value[key]

    def slice(self, *bounds: Any) -> Any:
        return slice(*bounds)

    def operate(self, name: str, *operands: Any) -> Any:
        """`name` is that of a function in `operator`."""
        return OPERATORS[name](*operands)

    def contains(self, member: Any, container: Any) -> bool:
        return self.real(member) in self.real(container)

    def same(self, first: Any, second: Any) -> bool:
        return self.real(first) is self.real(second)

    def real(self, value: Any) -> Any:
        """The value that a handle stands for. Any other value is returned as it is."""
        return value

    def reals(self, values: Any) -> Any:
        """The same for a function's `*args` or `**options`."""
        return values

    def use(self, value: Any) -> Any:
        """Python is about to look at all of the value, as to format it or to hash it."""
        return self.real(value)

    def test(self, value: Any) -> Any:
        """Anything that is true if the value is."""
        return self.real(value)

    def operand(self, value: Any) -> Any:
        """The value itself, which `and` or `or` is about to test."""
        return self.real(value)

    def iterate(self, value: Any, pattern: Any) -> Any:
        """Anything with the same entries. Each will be taken apart as `pattern` says."""
        return self.real(value)

    def unpacked(self, value: Any, pattern: Any) -> Any:
        """The value itself, which an assignment is about to take apart."""
        return value

    def split(self, value: Any, count: int) -> Any:
        """The same for `a, b = value`, where the parts may be handles."""
        return self.unpacked(self.real(value), (None,) * count)

    def bundle(self, parts: Any) -> Any:
        """A new tuple, list or dict, whose entries may be handles. It may give one too."""
        return parts

    def mapping(self, value: Any) -> Any:
        """For `**value`."""
        return self.real(value)

    def manager(self, value: Any, takes_handles: bool) -> Any:
        """For `with value`."""
        return self.real(value)

    def target(self, value: Any) -> Any:
        """Anything through which to set or delete an attribute or an item of the value."""
        return self.real(value)

    def updated(self, value: Any) -> Any:
        """The same for `value[key] += other`."""
        return self.target(value)

    def imported(self, module: str, level: int, names: tuple[str, ...]) -> None:
        """An `import` statement has just run."""

    def unwatched(self, what: str) -> None:
        """Python is about to do something that the runtime will not be told of."""
