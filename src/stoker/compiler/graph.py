"""What a traced `__getitem__` does for one index: a list of calls, each on earlier results.

Nodes and graphs never change. A pass is a function that returns a new graph.
"""

import enum
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, final

from stoker.compiler.frontend.source import line_of
from stoker.ops.op import Effect, Op

# The example of a node that draws, which is not run while a plan is made.
NO_EXAMPLE: Any = object()


class Site(NamedTuple):
    """A line of the user's source."""

    filename: str
    line: int

    @property
    def text(self) -> str:
        text = line_of(self.filename, self.line)
        return text if len(text) <= 60 else f"{text[:57]}..."

    def __str__(self) -> str:
        return f"{os.path.basename(self.filename)}:{self.line} `{self.text}`"


class Scope(enum.IntEnum):
    """How long a node's value holds."""

    VIEW = enum.auto()  # as long as the plan's guards; it is a part of the Dataset's own data
    FOLDED = enum.auto()  # as long as the plan's guards; it was computed, once
    BATCH = enum.auto()  # for every index, but it comes from data that is too large to guard
    SAMPLE = enum.auto()


@final
@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One call: `function(*args, **options)`. An argument is a node, or any other Python value."""

    op: Op  # what is known of the function
    function: Callable[..., Any]
    args: tuple[Any, ...]
    site: Site
    options: Mapping[str, Any] = field(default_factory=dict)
    effect: Effect = Effect.PURE  # the op's, or a stronger one that its input passes on
    example: Any = NO_EXAMPLE  # its value for the index that was traced
    scope: Scope = Scope.SAMPLE
    fixed: bool = False  # its type, shape and dtype are the same for every index
    optional: bool = False  # if nothing uses it, leaving it out hides no error

    @cached_property
    def constant(self) -> bool:
        return self.scope <= Scope.FOLDED

    @cached_property
    def operands(self) -> tuple[Any, ...]:
        return *self.args, *self.options.values()

    @cached_property
    def inputs(self) -> list["Node"]:
        return [each for each in self.operands if type(each) is Node]

    @cached_property
    def varying(self) -> list["Node"]:
        return [each for each in self.inputs if not each.constant]

    def evaluate(self, value_of: Callable[["Node"], Any]) -> Any:
        args, options = self._mapped(value_of)
        return self.function(*args, **options)

    def _mapped(self, change: Callable[["Node"], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple(change(each) if type(each) is Node else each for each in self.args)
        return args, {n: change(v) if type(v) is Node else v for n, v in self.options.items()}


@dataclass(frozen=True, eq=False)
class Graph:
    index: Node
    nodes: tuple[Node, ...]  # in the order in which the function runs them
    result: Node

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in (self.index, *self.nodes)}
        for node in self.nodes:
            for source in node.inputs:
                users[source].append(node)
        return users

    @cached_property
    def reads(self) -> list[Node]:
        return [node for node in self.nodes if node.effect is Effect.READ]

    def rewrite(self, new: Mapping[Node, Node], obsolete: Collection[Node] = ()) -> "Graph":
        """Put `new[node]` in the place of each node, and drop what is then not needed.

        A replacement's inputs may be nodes of this graph, or further new ones. The `obsolete`
        nodes are dropped too if nothing uses them, as the replacements raise their errors.
        """
        built: dict[Node, Node] = {self.index: self.index}
        for node in self.nodes:
            _build(node, new, built)
        droppable = {built[node] for node in obsolete}
        needed, kept = {built[self.result]}, []
        for node in reversed(list(dict.fromkeys(built.values()))[1:]):
            if node in needed or not (node.optional or node.constant or node in droppable):
                kept.append(node)
                needed.update(node.inputs)
        return Graph(self.index, tuple(reversed(kept)), built[self.result])

    def verify(self) -> None:
        """Raise if the graph breaks a rule that the back ends rely on."""
        seen = {self.index}
        for number, node in enumerate(self.nodes, 1):
            runs_in_place = node.effect >= Effect.DRAW
            rules = {
                "occurs twice": node in seen,
                "uses a node that does not come before it": not seen.issuperset(node.inputs),
                "has a weaker effect than its op": node.effect < node.op.effect,
                "outlasts an input": node.scope < Scope.SAMPLE
                and any(each.scope > max(node.scope, Scope.FOLDED) for each in node.inputs),
                "has an effect, but does not run for each sample": node.effect > Effect.PURE
                and (node.optional or node.scope < Scope.SAMPLE),
                "was run while the plan was made": runs_in_place and node.example is not NO_EXAMPLE,
            }
            for fault in filter(rules.get, rules):
                raise AssertionError(f"%{number} {fault}\n{self}")
            seen.add(node)
        if self.result not in seen:
            raise AssertionError(f"the result is not in the graph\n{self}")

    def __str__(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate((self.index, *self.nodes))}

        def spell(value: Any) -> str:
            return names.get(value, "%?") if type(value) is Node else _describe(value)

        lines = [f"%0 = index  # {_describe(self.index.example, values=False)}"]
        for node in self.nodes:
            args = [*map(spell, node.args), *(f"{n}={spell(v)}" for n, v in node.options.items())]
            notes = [_describe(node.example, values=False), node.effect.name, node.scope.name]
            notes = [note.lower() for note in notes if note not in ("", "PURE", "SAMPLE")]
            call = f"{names[node]} = {node.op.target}({', '.join(args)})"
            lines.append(f"{call}  # {', '.join(notes)}" if notes else call)
        return "\n".join([*lines, f"return {spell(self.result)}"])


def _build(node: Node, new: Mapping[Node, Node], built: dict[Node, Node]) -> Node:
    """The node as it is in the rewritten graph. `built` gets each node after its inputs."""
    if node not in built and node in new:
        built[node] = _build(new[node], new, built)
    elif node not in built:
        args, options = node._mapped(lambda each: _build(each, new, built))
        is_same = all(built[each] is each for each in node.inputs)
        built[node] = node if is_same else replace(node, args=args, options=options)
    return built[node]


def _describe(value: Any, values: bool = True) -> str:
    if values and type(value) in (int, float, bool, str, type(None)):
        return f"{value!r:.40}"
    if values and type(value) is tuple and len(value) < 10:
        return f"({', '.join(map(_describe, value))})"
    if hasattr(type(value), "dtype") and hasattr(type(value), "shape"):
        return f"{getattr(value, 'dtype', 'frame')}{list(value.shape)}"
    return "" if value is NO_EXAMPLE else type(value).__name__


def example_of(value: Any) -> Any:
    return value.example if type(value) is Node else value


def is_constant(value: object) -> bool:
    return type(value) is not Node or value.constant


def is_folded(value: object) -> bool:
    return type(value) is Node and value.scope is Scope.FOLDED


def needed_for(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The nodes that `roots` are made from, inputs first. It does not look behind a `stop`."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> Iterator[Node]:
        return iter(() if stop(node) else node.inputs)

    for root in roots:
        stack = [(root, visit(root))]
        while stack:
            if (inner := next((n for n in stack[-1][1] if n not in found), None)) is None:
                found[stack.pop()[0]] = None
            else:
                stack.append((inner, visit(inner)))
    return list(found)
