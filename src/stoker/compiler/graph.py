"""What a traced function does for one index: a list of calls, each on earlier results."""

import enum
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker.compiler.frontend.dependencies import is_small
from stoker.compiler.frontend.source import line_of
from stoker.errors import Unsupported
from stoker.ops.library import is_immutable

UNKNOWN: Any = object()


class Effect(enum.Enum):
    PURE = enum.auto()
    READS = enum.auto()  # a pure function of the file that its first argument names
    DRAWS = enum.auto()  # a known transform that draws, or comes after one
    OPAQUE = enum.auto()


class Site(NamedTuple):
    filename: str
    line: int

    @property
    def text(self) -> str:
        text = line_of(self.filename, self.line)
        return text if len(text) <= 60 else f"{text[:57]}..."

    def __str__(self) -> str:
        return f"{os.path.basename(self.filename)}:{self.line}"


class NoPlan(Unsupported):
    """The message names the user's line, the cause, and what to change."""


@dataclass(eq=False, repr=False)
class Term:
    op: Callable[..., Any]
    args: tuple[Any, ...]  # terms, or values that are the same for every sample
    options: dict[str, Any]
    site: Site
    name: str = ""  # "numpy.clip", ".astype" or "add", where it is a known operation
    effect: Effect = Effect.PURE
    example: Any = UNKNOWN  # its value for one index
    owner: "Term | None" = None  # the term whose memory it may lie in; None for the Dataset's
    constant: bool = False  # its example stands for every sample, while the plan's guard holds
    derived: bool = False  # a constant that was computed, and so is not the Dataset's own data
    per_batch: bool = False  # the same for every index, but read from data too large to guard
    fixed: bool = False  # its type, shape and dtype do not depend on the index
    optional: bool = False  # if nothing uses it, leaving it out hides no error
    overwritten: bool = False
    exposed: bool = False  # unknown code has been given its memory
    users: list["Term"] = field(default_factory=list)

    @property
    def inputs(self) -> list["Term"]:
        return [each for each in (*self.args, *self.options.values()) if type(each) is Term]

    @property
    def varying(self) -> list["Term"]:
        return [each for each in self.inputs if not each.constant]

    def call(self, value_of: Callable[["Term"], Any]) -> Any:
        arguments = [value_of(each) if type(each) is Term else each for each in self.args]
        if not self.options:
            return self.op(*arguments)
        options = {n: value_of(v) if type(v) is Term else v for n, v in self.options.items()}
        return self.op(*arguments, **options)

    def become(self, name: str, op: Callable[..., Any], *args: Any) -> None:
        """Get the same value another way."""
        self.name, self.op, self.args, self.options = name, op, args, {}


def example_of(value: Any) -> Any:
    return value.example if type(value) is Term else value


def is_constant(value: Any) -> bool:
    return type(value) is not Term or value.constant


def may_copy(value: Any) -> bool:
    """Whether a plan may keep a constant's content, as the guard would notice a change to it."""
    return (type(value) is Term and value.derived) or is_small(example_of(value))


def needed_for(roots: Iterable[Term], stop: Callable[[Term], bool] = lambda _: False) -> list[Term]:
    """The terms that `roots` are made from, inputs first, without going behind a `stop`."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> Iterator[Term]:
        return iter(() if stop(term) else term.inputs)

    for root in roots:
        stack = [(root, visit(root))]
        while stack:
            if (inner := next((t for t in stack[-1][1] if t not in found), None)) is None:
                found[stack.pop()[0]] = None
            else:
                stack.append((inner, visit(inner)))
    return list(found)


@dataclass(frozen=True)
class Method:
    """Calls a method of its first argument."""

    name: str

    def __call__(self, value: Any, *arguments: Any, **options: Any) -> Any:
        return getattr(value, self.name)(*arguments, **options)


class UnlikeExample(Exception):
    """This sample is not like the one that was traced, so the user's own function must load it."""


def expect(value: Any, truth: bool) -> None:
    if bool(value) is not truth:
        raise UnlikeExample


def make_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def make_list(*items: Any) -> list[Any]:
    return list(items)


def make_dict(*items: Any) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def make_text(*parts: str) -> str:
    return "".join(parts)


def unpack(values: Any, count: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != count:
        many = "too many" if len(items) > count else "not enough"
        raise ValueError(f"{many} values to unpack (expected {count}, got {len(items)})")
    return items


def invoke(function: Any, /, *arguments: Any, **options: Any) -> Any:
    return function(*arguments, **options)


class Unchanging:
    """`x += y`, where x was a number or a string in the example. An array would be written to."""

    def __init__(self, op: Any) -> None:
        self.op = op

    def __call__(self, target: Any, other: Any) -> Any:
        if not is_immutable(target):
            raise UnlikeExample
        return self.op(target, other)
