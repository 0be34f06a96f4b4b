"""pandas' frames and series. `compiler/passes/pandas_lookups.py` makes look-ups in them fast."""

from functools import partial

from stoker.ops import op
from stoker.ops.op import Access, BatchRule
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
