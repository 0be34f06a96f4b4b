"""Regular expressions. A match holds its subject, which may be a buffer that can change."""

import locale
import sys
from functools import partial

from stoker.ops import op
from stoker.ops.objects import objects


def _settings() -> tuple[object, ...]:
    """Which characters are letters depends on Python's Unicode tables, or on the locale."""
    return sys.version_info[:2], locale.setlocale(locale.LC_CTYPE)


def _replaces_with_text(
    _pattern: object = None, repl: object = None, *_: object, **__: object
) -> bool:
    return isinstance(repl, (str, bytes))


PATTERN = objects("re.Pattern", state=lambda pattern: (pattern.pattern, pattern.flags))
MATCH = objects("re.Match")
function = partial(op.function, "re", traced=False, settings=_settings)
method = partial(op.method, PATTERN, settings=_settings)

_FIND = ("r'\\d+|a.*', text, re.I", "pattern='(a).*', string=text, flags=0")
function("compile", "text, re.I", "pattern=text, flags=0", aliases=True)
function("escape", "text")
function("search match fullmatch finditer", *_FIND, aliases=True)
function("findall", *_FIND)
function("split", "'_', text, 1, 0", "pattern='_', string=text, maxsplit=1, flags=0")
function(
    "sub subn",
    "r'\\d', '#', text, 1, 0",
    "pattern='(a)', repl=r'\\1\\1', string=text, count=1, flags=0",
    when=_replaces_with_text,
)

_FIND = ("pattern, text, 0, 20", "pattern, string=text, pos=2, endpos=20")
method("search match fullmatch finditer", *_FIND, aliases=True)
method("findall", *_FIND)
method("split", "pattern, text, 1", "pattern, string=text, maxsplit=1")
method(
    "sub subn",
    *("pattern, '#', text, 1", "pattern, repl='', string=text, count=1"),
    when=_replaces_with_text,
)
op.attribute(PATTERN, "pattern flags groups", "pattern")

_FOUND = "pattern.search(text)"
op.method(MATCH, "group", f"{_FOUND}, *(0, 'id')")
op.method(MATCH, "groups groupdict", f"{_FOUND}, ''", f"{_FOUND}, default=0", aliases=True)
op.method(MATCH, "start end span __getitem__", f"{_FOUND}, 1")
op.method(MATCH, "expand", f"{_FOUND}, r'\\1'")
op.attribute(MATCH, "string pos endpos lastindex lastgroup", _FOUND)
