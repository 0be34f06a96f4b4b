"""Replaces look-ups in a pandas frame, at tens of microseconds each, with ones in its blocks."""

import operator
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from stoker.adapters.pandas import columns_in
from stoker.compiler import graph as t
from stoker.compiler.batch.blocks import Position, Row, Text, casts_for
from stoker.compiler.frontend.dependencies import is_frame
from stoker.compiler.frontend.folding import release_frames
from stoker.compiler.frontend.trace import Trace
from stoker.compiler.graph import Effect, Method, Term, example_of, is_constant
from stoker.ops.library import Signature, is_immutable
from stoker.state.compare import difference

_INDEXERS = {
    "_iLocIndexer": "iloc",
    "_iAtIndexer": "iloc",
    "_LocIndexer": "loc",
    "_AtIndexer": "loc",
}
_TO_DTYPE = Signature(2, frozenset({"dtype"}))
_CASTS = dict.fromkeys((".to_numpy", ".astype", "numpy.array", "numpy.asarray"), _TO_DTYPE)
_RULES = {
    **_CASTS,
    "getitem": Signature(2),
    "getattr": Signature(2),
    ".drop": Signature(2, frozenset({"labels", "axis", "index", "columns"})),
}


class _Part(NamedTuple):
    """Some of a frame or a series: one row or all of them, and one column or several."""

    frame: Any
    columns: Any  # a position, or an array of them
    key: Term | None = None  # what picks the row
    by_position: bool = True
    casts: tuple[Any, ...] = ()  # the dtypes that it has been through


def simplify(trace: Trace, rows_too: bool) -> bool:
    """Returns whether anything changed. Unknown code must not be given `rows_too`'s arrays."""
    if "pandas" not in sys.modules:
        return False
    rewriter = _Rewriter(trace, rows_too)
    for term in list(trace.terms):
        rule = _RULES.get(term.name)
        if rule and rule.fits(term.args, term.options) and term.effect is Effect.PURE:
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                rewriter.visit(term)
    if rewriter.changed:
        trace.tidy()
    release_frames(trace.terms)
    return rewriter.changed


class _Rewriter:
    def __init__(self, trace: Trace, rows_too: bool) -> None:
        self._trace, self._rows_too = trace, rows_too
        self._pandas = sys.modules["pandas"]
        self._parts: dict[Term, _Part] = {}
        self._positions: dict[tuple[int, Term], Term] = {}
        self.changed = False

    def visit(self, term: Term) -> None:
        source, *others = term.args
        part = self._part_of(source)
        if part is None:
            return None
        holder, key = example_of(source), others[0] if others else None
        if term.name == "getitem" and part.key is None and not is_constant(key):
            return self._note(term, self._row(part, holder, key))
        for each in (*others, *term.options.values()):
            self._spot_check(each)
        if type(term.example).__name__ in _INDEXERS:
            self._parts[term] = part
        elif term.name in _CASTS or (term.name, key) == ("getattr", "values"):
            if term.name.startswith("numpy") and type(holder) is self._pandas.DataFrame:
                raise ValueError("it goes through a dtype that the result does not show")
            self._note(term, self._cast(part, term.example.dtype))
        else:
            columns = self._columns(term, part, holder, example_of(key))
            self._note(term, part._replace(columns=columns))
        return None

    def _part_of(self, source: Any) -> _Part | None:
        if type(source) is Term and source in self._parts:
            return self._parts[source]
        if is_constant(source) and type(frame := example_of(source)) is self._pandas.Series:
            return _Part(frame, 0)
        if is_constant(source) and type(frame) is self._pandas.DataFrame:
            is_simple = frame.columns.is_unique and frame.columns.nlevels == 1
            return _Part(frame, np.arange(frame.shape[1])) if is_simple else None
        return None

    def _spot_check(self, key: Any) -> None:
        """Have the plan depend on a key that it resolves once. A list may be of any length."""
        value = example_of(key)
        if not is_constant(key):
            raise LookupError("it depends on the sample")
        if t.may_copy(key):
            self._trace.depends.content(value)
        elif type(value) is tuple:
            for each in value:
                self._spot_check(each)
        elif type(value) is list and all(map(is_immutable, value)):
            self._trace.depends.entries(value)
        else:
            raise LookupError("it may change unseen")

    def _row(self, part: _Part, holder: Any, key: Any) -> _Part:
        """What `holder[key]` is, where the key depends on the sample."""
        if type(holder) is self._pandas.DataFrame:
            raise LookupError("it picks a column")
        way = _way_of(holder)
        if key.op is t.make_tuple:
            key, column = key.args
            self._spot_check(column)
            part = part._replace(columns=self._pick(part, example_of(column), way))
        if type(key) is not Term or type(key.example) not in (int, np.int64, str):
            raise LookupError("it is not one row")
        if way != "iloc" and not _is_simple(part.frame.index, key):
            raise LookupError("a label may stand for several rows")
        return part._replace(key=key, by_position=way == "iloc")

    def _columns(self, term: Term, part: _Part, holder: Any, key: Any) -> Any:
        """Those that are left after a step that is the same for every sample."""
        if term.name == "getattr" and hasattr(type(holder), key):
            raise LookupError("it is not a column")
        if part.key is None and len(term.example) != len(part.frame):
            raise LookupError("it leaves rows out")
        if term.name == ".drop":
            return self._pick(part, term.example.axes[-1], "loc")
        if part.key is not None:
            return self._pick(part, key, _way_of(holder))
        if type(holder) is self._pandas.DataFrame:
            if type(key) is slice or np.asarray(key).dtype == bool:
                raise LookupError("it picks rows")
            return self._pick(part, key, "loc")
        if not (type(key) is tuple and type(key[0]) is slice and key[0] == slice(None)):
            raise LookupError("it picks rows")
        _, key = key
        return self._pick(part, key, _way_of(holder))

    def _pick(self, part: _Part, key: Any, way: str) -> Any:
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

    def _cast(self, part: _Part, dtype: Any) -> _Part:
        if part.key is None and dtype.kind != "f":
            # A value in any row could make the cast of a whole table fail.
            sources = columns_in(part.frame, np.atleast_1d(part.columns))
            if part.casts or not all(_holds(dtype, each.dtype) for each, _ in sources):
                raise ValueError("it depends on the other rows")
        elif dtype.kind == "O" and part.casts[-1].kind != "O":
            raise ValueError("NumPy's numbers become Python's")
        return part._replace(casts=(*part.casts, dtype))

    def _note(self, term: Term, part: _Part) -> None:
        if part.key is None:
            self._parts[term] = part
        elif not np.ndim(part.columns):
            self._replace_cell(term, part)
        else:
            part = self._parts[term] = part._replace(casts=(*part.casts, term.example.dtype))
            numeric = type(term.example) is np.ndarray and term.example.dtype.kind in "biuf"
            converted = len(term.users) == 1 and term.users[0].name == ".astype"
            if numeric and self._rows_too and not converted:
                row = Row(columns_in(part.frame, part.columns), part.casts)
                position = self._position(term, part)
                if difference(row(position.example), term.example) is None:
                    self._replace(term, part, "row", row, position)

    def _replace_cell(self, term: Term, part: _Part) -> None:
        ((block, place),) = columns_in(part.frame, [int(part.columns)])
        column = block if place is None else block[place]
        position = self._position(term, part)
        if type(column) is not np.ndarray or column.dtype == object:
            is_text = isinstance(column.dtype, self._pandas.StringDtype)
            if (is_text or column.dtype == object) and all(c.kind == "O" for c in part.casts):
                look_up = Text(column) if is_text else column.__getitem__
                if difference(look_up(position.example), term.example) is None:
                    self._replace(term, part, "cell", look_up, position, fixed=False)
            return
        casts = casts_for(column.dtype, part.casts)
        if any(cast.bounds for cast in casts):
            return
        values = [column[position.example]]
        for cast in casts:
            values.append(values[-1].astype(cast.dtype))
        if difference(values[-1], term.example) is None:
            call: Any = ("getitem", operator.getitem, column, position)
            for cast, value in zip(casts, values, strict=False):
                call = (".astype", Method("astype"), self._before(term, value, *call), cast.dtype)
            self._replace(term, part, *call)

    def _replace(self, term: Term, part: _Part, *call: Any, fixed: bool = True) -> None:
        for old in t.needed_for(term.inputs, stop=lambda each: each is part.key):
            old.optional |= old is not part.key
        term.become(*call)
        term.fixed, self.changed = fixed, True
        self._trace.depends.form(part.frame)

    def _before(self, term: Term, example: Any, name: str, op: Any, *args: Any) -> Term:
        new = Term(op, args, {}, term.site, name, example=example, optional=True)
        self._trace.terms.insert(self._trace.terms.index(term), new)
        return new

    def _position(self, term: Term, part: _Part) -> Term:
        assert part.key
        if part.by_position:
            return part.key
        index, key = part.frame.index, part.key
        if (id(index), key) not in self._positions:
            find = Position(index)
            found = self._before(term, find(key.example), "position", find, key)
            self._positions[id(index), key] = found
        return self._positions[id(index), key]


def _way_of(holder: Any) -> str:
    """How it reads a key: as `iloc` or `loc` does, or as a series' own brackets do."""
    return _INDEXERS.get(type(holder).__name__, "[]" if is_frame(holder) else "iloc")


def _holds(dtype: Any, source: Any) -> bool:
    """Whether values of `source` reach an array of `dtype` unchanged."""
    if "O" in (dtype.kind, source.kind):
        return bool(dtype.kind == source.kind)
    return bool(np.can_cast(source, dtype))


def _is_simple(index: Any, key: Term) -> bool:
    kind = "O" if type(key.example) is str else "i"
    return bool(index.nlevels == 1 and index.dtype.kind == kind and index.is_unique)
