"""Replaces look-ups in a pandas frame, at tens of microseconds each, with ones in its blocks."""

import operator
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from stoker.adapters.pandas import columns_in
from stoker.compiler import primitives
from stoker.compiler.graph import Graph, Node, example_of, is_constant, needed_for
from stoker.compiler.guards import Guards, is_frame, may_copy
from stoker.compiler.passes.pandas_blocks import Position, Row, Text, casts_for
from stoker.ops.libraries.numpy import ASTYPE
from stoker.ops.libraries.pandas import BY_LABEL, BY_POSITION, COLUMN, DROP
from stoker.ops.libraries.python import GETITEM
from stoker.ops.op import BatchRule, Form, Op
from stoker.ops.values import Family, family_of, is_immutable, is_indexer
from stoker.state.compare import difference

_INDEXERS = (*BY_POSITION, *BY_LABEL)
_CASTS = (BatchRule.CONVERT, BatchRule.ASTYPE)


class _FramePart(NamedTuple):
    """Some of a frame or a series: one row or all of them, and one column or several."""

    frame: Any
    columns: Any  # a position, or an array of them
    key: Node | None = None  # what picks the row
    by_position: bool = True
    casts: tuple[Any, ...] = ()  # the dtypes that it has been through


def replace_lookups(graph: Graph, guards: Guards) -> Graph:
    if "pandas" not in sys.modules:
        return graph
    rewriter = _Rewriter(graph, guards)
    for node in graph.nodes:
        if node.op in (GETITEM, COLUMN, DROP, *_INDEXERS) or node.op.batch in _CASTS:
            # Each of these errors means that the node stays as it is.
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                rewriter.visit(node)
    return graph.rewrite(rewriter.new, rewriter.obsolete)


def release_frames(graph: Graph) -> Graph:
    """Let go of the views that pandas made for examples, or it would copy at the next write."""
    views = (node for node in graph.nodes if is_frame(node.example) or is_indexer(node.example))
    return graph.rewrite({n: replace(n, example=_no_rows()) for n in views if not n.constant})


@cache
def _no_rows() -> object:
    return sys.modules["pandas"].Series([], dtype=float)


class _Rewriter:
    def __init__(self, graph: Graph, guards: Guards) -> None:
        self._graph, self._guards = graph, guards
        self._pandas = sys.modules["pandas"]
        self._parts: dict[Node, _FramePart] = {}
        self._positions: dict[tuple[int, Node], Node] = {}
        self.new: dict[Node, Node] = {}
        self.obsolete: set[Node] = set()

    def visit(self, node: Node) -> None:
        source, *others = node.args
        part = self._part_of(source)
        if part is None:
            return None
        key = others[0] if others else None
        if node.op is GETITEM and part.key is None and not is_constant(key):
            return self._note(node, self._row(part, source, key))
        for each in node.operands[1:]:
            self._guard(each)
        if node.op in _INDEXERS:
            self._parts[node] = part
        elif node.op.batch in _CASTS:
            holder = example_of(source)
            if family_of(node.example) not in (Family.ARRAY, Family.PANDAS):
                raise TypeError("it leaves NumPy and pandas")
            if node.example.shape != holder.shape:
                raise ValueError("it adds an axis")
            if node.op.form is Form.FUNCTION and type(holder) is self._pandas.DataFrame:
                raise ValueError("it goes through a dtype that the result does not show")
            self._note(node, self._cast(part, node.example.dtype))
        else:
            columns = self._columns(node, part, source, example_of(key))
            self._note(node, part._replace(columns=columns))
        return None

    def _part_of(self, source: Any) -> _FramePart | None:
        if type(source) is Node and source in self._parts:
            return self._parts[source]
        if is_constant(source) and type(frame := example_of(source)) is self._pandas.Series:
            return _FramePart(frame, 0)
        if is_constant(source) and type(frame) is self._pandas.DataFrame:
            is_simple = frame.columns.is_unique and frame.columns.nlevels == 1
            return _FramePart(frame, np.arange(frame.shape[1])) if is_simple else None
        return None

    def _guard(self, key: Any) -> None:
        """Have the plan depend on a key that it resolves once. A list may be of any length."""
        value = example_of(key)
        if not is_constant(key):
            raise LookupError("it depends on the sample")
        if may_copy(key):
            self._guards.content(value)
        elif type(value) is tuple:
            for each in value:
                self._guard(each)
        elif type(value) is list and all(map(is_immutable, value)):
            self._guards.entries(value)
        else:
            raise LookupError("it may change unseen")

    def _row(self, part: _FramePart, source: Any, key: Any) -> _FramePart:
        """What `source[key]` is, where the key depends on the sample."""
        if type(example_of(source)) is self._pandas.DataFrame:
            raise LookupError("it picks a column")
        way = _way_of(source)
        if key.op is primitives.TUPLE:
            key, column = key.args
            self._guard(column)
            part = part._replace(columns=self._pick(part, example_of(column), way))
        if type(key) is not Node or type(key.example) not in (int, np.int64, str):
            raise LookupError("it is not one row")
        if way != "iloc" and not _is_simple(part.frame.index, key):
            raise LookupError("a label may stand for several rows")
        return part._replace(key=key, by_position=way == "iloc")

    def _columns(self, node: Node, part: _FramePart, source: Any, key: Any) -> Any:
        """Those that are left after a step that is the same for every sample."""
        if part.key is None and len(node.example) != len(part.frame):
            raise LookupError("it leaves rows out")
        if node.op is DROP:
            return self._pick(part, node.example.axes[-1], "loc")
        if part.key is not None:
            return self._pick(part, key, _way_of(source))
        if type(example_of(source)) is self._pandas.DataFrame:
            if type(key) is slice or np.asarray(key).dtype == bool:
                raise LookupError("it picks rows")
            return self._pick(part, key, "loc")
        if not (type(key) is tuple and type(key[0]) is slice and key[0] == slice(None)):
            raise LookupError("it picks rows")
        _, key = key
        return self._pick(part, key, _way_of(source))

    def _pick(self, part: _FramePart, key: Any, way: str) -> Any:
        if not np.ndim(part.columns):
            raise LookupError("there is only one column")
        labels = part.frame.columns
        if way == "iloc":
            picked = part.columns[key]
        elif type(key) is str and (place := labels.get_loc(key)) in part.columns:
            picked = np.int64(operator.index(place))
        else:
            places = self._pandas.Series(part.columns, labels[part.columns])
            picked = np.asarray((places.loc if way == "loc" else places)[key])
        if picked.ndim > 1:
            raise LookupError("it adds an axis")
        return picked

    def _cast(self, part: _FramePart, dtype: Any) -> _FramePart:
        if part.key is None and dtype.kind != "f":
            # A value in any row could make the cast of a whole table fail.
            sources = columns_in(part.frame, np.atleast_1d(part.columns))
            if part.casts or not all(_holds(dtype, each.dtype) for each, _ in sources):
                raise ValueError("it depends on the other rows")
        elif dtype.kind == "O" and part.casts[-1].kind != "O":
            raise ValueError("NumPy's numbers become Python's")
        return part._replace(casts=(*part.casts, dtype))

    def _note(self, node: Node, part: _FramePart) -> None:
        if part.key is None:
            self._parts[node] = part
        elif not np.ndim(part.columns):
            self._replace_cell(node, part)
        else:
            part = self._parts[node] = part._replace(casts=(*part.casts, node.example.dtype))
            numeric = type(node.example) is np.ndarray and node.example.dtype.kind in "biuf"
            converted = [user.op.batch for user in self._graph.users[node]] == [BatchRule.ASTYPE]
            if numeric and not converted:
                row = Row(columns_in(part.frame, part.columns), part.casts, *node.example.strides)
                self._replace(node, part, _call(node, primitives.ROW, row, self._position(part)))

    def _replace_cell(self, node: Node, part: _FramePart) -> None:
        ((block, place),) = columns_in(part.frame, [int(part.columns)])
        column = block if place is None else block[place]
        position = self._position(part)
        if type(column) is not np.ndarray or column.dtype == object:
            is_text = isinstance(column.dtype, self._pandas.StringDtype)
            if (is_text or column.dtype == object) and all(c.kind == "O" for c in part.casts):
                look_up = Text(column) if is_text else column.__getitem__
                self._replace(node, part, _call(node, primitives.CELL, look_up, position))
            return
        casts = casts_for(column.dtype, part.casts)
        if not any(cast.bounds for cast in casts):
            cell = _call(node, GETITEM, operator.getitem, column, position)
            for cast in casts:
                cell = _call(node, ASTYPE, primitives.Method("astype"), cell, cast.dtype)
            self._replace(node, part, cell)

    def _replace(self, node: Node, part: _FramePart, new: Node) -> None:
        if difference(new.example, node.example) is None:
            fixed = new.op is not primitives.CELL  # a column of objects may hold anything
            self.new[node] = replace(new, fixed=fixed, optional=node.optional)
            before = needed_for(node.inputs, stop=lambda each: each is part.key)
            self.obsolete.update(old for old in before if old is not part.key)
            self._guards.form(part.frame)

    def _position(self, part: _FramePart) -> Node:
        assert part.key
        if part.by_position:
            return part.key
        index, key = part.frame.index, part.key
        if (id(index), key) not in self._positions:
            self._positions[id(index), key] = _call(key, primitives.POSITION, Position(index), key)
        return self._positions[id(index), key]


def _call(like: Node, op: Op, function: Any, *args: object) -> Node:
    """A new node, with the line and the scope of `like`."""
    example = function(*map(example_of, args))
    return Node(op, function, args, like.site, example=example, scope=like.scope, optional=True)


def _way_of(source: Any) -> str:
    """How it reads a key: as `iloc` or `loc` does, or as a series' own brackets do."""
    if type(source) is Node and source.op in BY_LABEL:
        return "loc"
    return "[]" if is_frame(example_of(source)) else "iloc"


def _holds(dtype: Any, source: Any) -> bool:
    """Whether values of `source` reach an array of `dtype` unchanged."""
    if "O" in (dtype.kind, source.kind):
        return bool(dtype.kind == source.kind)
    return bool(np.can_cast(source, dtype))


def _is_simple(index: Any, key: Node) -> bool:
    kind = "O" if type(key.example) is str else "i"
    return bool(index.nlevels == 1 and index.dtype.kind == kind and index.is_unique)
