"""Replaces look-ups in a pandas frame, at tens of microseconds each, with look-ups in arrays."""

import operator
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stoker.memory.limits import available_bytes
from stoker.plan.compare import difference
from stoker.plan.reading import terms as t
from stoker.plan.reading.arrays import EXACT_IN_FLOAT64
from stoker.plan.reading.library import family_of
from stoker.plan.reading.terms import Effect, Term, example_of, is_constant
from stoker.plan.reading.trace import Trace

_BY_POSITION = {
    "_iLocIndexer": True,
    "_iAtIndexer": True,
    "_LocIndexer": False,
    "_AtIndexer": False,
}
_TO_ARRAY = (".to_numpy", "numpy.array", "numpy.asarray")
_MEMORY_SHARE = 0.1


class _Row(NamedTuple):
    """Some columns of the row that `key` picks. `casts` are the dtypes that it has been through."""

    frame: Any
    key: Term
    by_position: bool
    columns: list[int]
    casts: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Position:
    """Where a label lies in an index that has each label once."""

    labels: Any
    counts: bool  # they are 0, 1, 2 and so on

    def __call__(self, label: Any) -> int:
        if self.counts and type(label) is int and 0 <= label < len(self.labels):
            return label
        return self.labels.get_loc(label)  # type: ignore[no-any-return]


def simplify(trace: Trace, rows_too: bool) -> bool:
    """Returns whether anything changed. Unknown code must not be given `rows_too`'s arrays."""
    if "pandas" not in sys.modules:
        return False
    rewriter = _Rewriter(trace, rows_too)
    for term in list(trace.terms):
        if term.effect is Effect.PURE and not term.constant:
            with suppress(LookupError, TypeError, ValueError):
                rewriter.visit(term)
    trace.tidy()
    return rewriter.changed


class _Rewriter:
    def __init__(self, trace: Trace, rows_too: bool) -> None:
        self._trace, self._rows_too = trace, rows_too
        self._pandas = sys.modules["pandas"]
        self._rows: dict[Term, _Row] = {}
        self._positions: dict[tuple[int, Term], Term] = {}
        self.changed = False

    def visit(self, term: Term) -> None:
        source: Any = term.args[0] if term.args else None
        if term.name == "getitem" and is_constant(source):
            return self._index(term, example_of(source), term.args[1])
        row = self._rows.get(source) if type(source) is Term else None
        if row is None or term.varying != [source]:
            return None
        labels = row.frame.columns[row.columns]
        key: Any = example_of(term.args[1]) if len(term.args) > 1 else None
        if type(term.example).__name__ == "_iLocIndexer":
            self._rows[term] = row
        elif term.name in (*_TO_ARRAY, ".astype") or (term.name, key) == ("getattr", "values"):
            self._note(term, row._replace(casts=(*row.casts, term.example.dtype)))
        elif term.name in ("getitem", "getattr") and isinstance(
            source.example, self._pandas.Series
        ):
            self._pick(term, row, self._pandas.Series(row.columns, labels)[key])
        elif term.name == "getitem" and family_of(source.example) in ("pandas", "array"):
            self._pick(term, row, np.array(row.columns)[key])
        elif term.name == ".drop":
            self._pick(term, row, self._pandas.Series(row.columns, labels)[term.example.index])
        return None

    def _index(self, term: Term, holder: Any, key: Any) -> None:
        pandas, column = self._pandas, slice(None)
        if type(holder) is pandas.Series:
            table, by_position = holder, False
        elif type(holder).__name__ in _BY_POSITION and getattr(holder, "axis", None) is None:
            table, by_position = holder.obj, _BY_POSITION[type(holder).__name__]
        else:
            return
        if key.op is t.make_tuple and len(key.args) == 2 and is_constant(key.args[1]):
            key, column = key.args[0], example_of(key.args[1])
        index = table.index
        if type(key.example) not in (int, np.int64, str) or not (
            by_position or _is_simple(index, key)
        ):
            return
        frame = table.to_frame() if type(table) is pandas.Series else table
        if type(frame) is pandas.DataFrame and frame.columns.is_unique:
            places = pandas.Series(range(frame.shape[1]), frame.columns)
            picked = (
                0 if frame is not table else (places.iloc if by_position else places.loc)[column]
            )
            self._pick(term, _Row(frame, key, by_position, [], ()), picked)

    def _pick(self, term: Term, row: _Row, picked: Any) -> None:
        if np.ndim(picked):
            casts = (*row.casts, term.example.dtype)
            return self._note(term, row._replace(columns=list(map(int, picked)), casts=casts))
        column = row.frame.iloc[:, int(picked)]
        is_text = isinstance(column.dtype, self._pandas.StringDtype)
        if is_text or _is_numeric(column.dtype) or column.dtype == object:
            self._replace(term, row, _cast(column.to_numpy(object if is_text else None), row.casts))
        return None

    def _note(self, term: Term, row: _Row) -> None:
        self._rows[term] = row
        numeric = type(term.example) is np.ndarray and term.example.dtype.kind in "biuf"
        converted = len(term.users) == 1 and term.users[0].name in (*_TO_ARRAY, ".astype")
        if not (numeric and self._rows_too) or converted:
            return
        # The array is a copy of those columns, and mixed ones pass through another.
        if len(row.frame) * len(row.columns) * 8 > available_bytes() * _MEMORY_SHARE:
            return
        table = row.frame.iloc[:, row.columns]
        dtypes = set(table.dtypes)
        if all(map(_is_numeric, dtypes)) and not (len(dtypes) > 1 and np.dtype(bool) in dtypes):
            # A row of objects converts each value through float64.
            values = table.to_numpy()
            is_wide = any(each.kind in "iu" and each.itemsize == 8 for each in dtypes)
            if not is_wide or max(-float(np.nanmin(values)), np.nanmax(values)) < EXACT_IN_FLOAT64:
                self._replace(term, row, np.ascontiguousarray(_cast(values, row.casts)))

    def _replace(self, term: Term, row: _Row, values: Any) -> None:
        position = self._position(term, row)
        if difference(values[position.example], term.example) is None:
            for old in t.needed_for(term.inputs, stop=lambda each: each is row.key):
                old.optional |= old is not row.key
            term.become("getitem", operator.getitem, values, position)
            term.fixed, self.changed = values.dtype != object, True

    def _position(self, term: Term, row: _Row) -> Term:
        if row.by_position:
            return row.key
        index = row.frame.index
        if (id(index), row.key) not in self._positions:
            counts = index.equals(self._pandas.RangeIndex(len(index)))
            find = Position(index, counts)
            position = Term(
                find, (row.key,), {}, term.site, "position", example=find(row.key.example)
            )
            position.optional = True
            self._trace.terms.insert(self._trace.terms.index(term), position)
            self._positions[id(index), row.key] = position
        return self._positions[id(index), row.key]


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _is_simple(index: Any, key: Term) -> bool:
    kind = "O" if type(key.example) is str else "i"
    return bool(index.nlevels == 1 and index.dtype.kind == kind and index.is_unique)


def _cast(values: Any, dtypes: tuple[Any, ...]) -> Any:
    for dtype in dtypes:
        if dtype.kind != "O" and dtype != values.dtype:
            with np.errstate(all="raise", under="ignore"):
                try:
                    values = values.astype(dtype)
                except FloatingPointError:
                    raise ValueError("some row would not convert") from None
    return values
