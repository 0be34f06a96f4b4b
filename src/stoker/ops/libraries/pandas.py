"""pandas' frames and series. `compiler/passes/pandas_lookups.py` makes look-ups in them fast."""

import os
import sys
from functools import partial
from typing import Any

from stoker.ops import op
from stoker.ops.libraries.conditions import is_file, is_file_object, is_path, versions
from stoker.ops.op import Access, BatchRule, Effect
from stoker.ops.values import Family

method = partial(op.method, Family.PANDAS)
attribute = partial(op.attribute, Family.PANDAS)


def _is_label(frame: object, name: str) -> bool:
    return not hasattr(type(frame), name) and not name.startswith("_")


BY_POSITION = attribute("iloc iat", "frame", access=Access.TYPE)
BY_LABEL = attribute("loc at", "frame", access=Access.TYPE)
attribute("shape index columns", "frame", access=Access.SHAPE)
attribute("values", "series", batch=BatchRule.CONVERT)
[COLUMN] = attribute("*", "frame, 'a'", "series, 'a'", when=_is_label)

_DTYPE = ("series, 'f4'", "frame, dtype='f8'")
method("to_numpy", *_DTYPE, aliases=True, batch=BatchRule.CONVERT)
method("to_numpy", "series, 'f4', na_value=0", "series, dtype='f8'", aliases=True)
method("astype", *_DTYPE, aliases=True, batch=BatchRule.ASTYPE)
method("tolist to_list item", "series[:1]")
[DROP] = method(
    "drop",
    "series, 'a'",
    "frame, labels='a', axis=1",
    "frame, index=0, columns='a', errors='raise'",
    aliases=True,
)

# All that follows is for recorded runs alone. Any result may share columns, or the objects in them,
# with its arguments. No example may show `inplace`, or an argument that names a method.
function = partial(op.function, "pandas", traced=False, aliases=True)
method = partial(method, traced=False, aliases=True)
_ENGINES = versions("pyarrow fastparquet")


def _reader_settings() -> tuple[object, ...]:
    options = sys.modules["pandas"].options
    infers = getattr(getattr(options, "future", None), "infer_string", None)
    return infers, options.mode.string_storage, options.io.parquet.engine, *_ENGINES()


def _is_one_file(path: Any = None, /, **_: object) -> bool:
    """A folder is read as one table."""
    return is_file_object(path) or (is_path(path) and os.path.isfile(path))


reader = partial(function, effect=Effect.READ, aliases=False, settings=_reader_settings)
_CSV = "saved(frame.to_csv, '.csv')"
reader(
    "read_csv read_table",
    f"{_CSV}, sep=',', header=0, index_col=0, usecols=[0, 1], dtype='f4', nrows=2, engine='c'",
    f"{_CSV}, delimiter=',', header=None, names=list('wxyz'), skiprows=1, encoding='utf-8', "
    "na_values=['-'], keep_default_na=False, comment='#', skipinitialspace=True, low_memory=False",
    when=is_file,
)
reader(
    "read_parquet",
    "saved(frame.to_parquet, '.parquet'), engine='pyarrow', columns=['a']",
    when=_is_one_file,
)
function(
    "DataFrame", "floats", "data=floats[:, :2], index=list('abcd'), columns=['x', 'y'], dtype='f8'"
)
function("Series", "row", "data=numbers, index=list('abcde'), dtype='f4', name='a'")
function("concat", "[frame, frame], axis=1, ignore_index=True")
function("isna notna", "number", "series")
function("to_numeric", "series, errors='coerce'")

attribute("dtype name size ndim empty", "series", traced=False)
attribute("dtypes T", "frame", traced=False)
method("copy", "frame, deep=True")
method("to_numpy", "frame, 'f4', copy=True", "series, dtype='f8', copy=False")
method("to_dict", "series", "frame, 'records'", "frame, orient='list'")
method("get", "series, 'a', 0", "frame, 'z', default=None")
method("keys items iterrows transpose abs isna notna isnull notnull", "frame")
method("itertuples", "frame, index=False, name=None")
method("unique nunique to_frame argmax argmin", "series")
method("head tail round", "frame, 2")
method("squeeze", "frame[:1]", "frame[:1], axis=0")
method("isin", "series, [0.5]")
method("between", "series, 0.2, 0.8")
method("clip", "frame, 0.2, 0.8", "series, lower=0.2, upper=0.8")
method("eq ne lt le gt ge add sub mul div", "series, 0.5", "frame, frame.a, axis=0")
method("map", "series, {0.5: 1}", when=lambda _, table=None: type(table) is dict)
method("replace", "series, 0.5, 1", "frame, {0.5: 1}")
method("fillna", "frame, 0", "series, value=0")
method("ffill bfill cumsum", "series", "frame, axis=0")
method("dropna", "series", "frame, axis=0, how='any', subset=['a']")
method("drop_duplicates", "series", "frame, subset=['a'], keep='last'")
method("shift diff", "series, 1", "frame, periods=2")
method("reset_index", "frame, drop=True")
method("set_index", "frame, 'a'")
method("reindex", "series, ['a', 'z']", "frame, index=[0, 9], columns=['a'], fill_value=0")
method("rename", "frame, columns={'a': 'z'}")
method(
    "sort_values",
    "series, ascending=False",
    "frame, 'a'",
    "frame, by=['a'], kind='stable', ignore_index=True",
)
method("sort_index", "frame, axis=1, ascending=False")
method("value_counts", "series, normalize=True, sort=False")
method("min max sum mean median idxmin idxmax", "series", "frame, 1", "frame, axis=0, skipna=True")
method("std var", "series", "frame, 1", "frame, axis=0, skipna=True, ddof=0")
method("count any all", "series", "frame, axis=1")
method("quantile", "series, 0.5", "frame, q=0.5")
method("get_loc", "series.index, 'a'")
