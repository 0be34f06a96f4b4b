"""The standard library's small modules that turn text or bytes into other values."""

import sys
from functools import partial

from stoker.ops import op
from stoker.ops.objects import objects

# Unicode's tables and the syntax of literals change with Python's version.
function = partial(op.function, traced=False, settings=lambda: (sys.version_info[:2],))
decoder = partial(function, decodes=True)

function("unicodedata", "normalize is_normalized", "'NFD', text + 'é'")
function("unicodedata", "category combining bidirectional east_asian_width", "text[0]")
function("unicodedata", "name", "text[0], ''")
function("html", "unescape", "text + '&amp;'")
function("html", "escape", "text + '<', False", "text, quote=True")
decoder("ast", "literal_eval", "repr(mapping)")

_BASE64 = "base64.b64encode(row.tobytes())"
decoder("base64", "b64decode", f"{_BASE64}, None, True", f"{_BASE64}, altchars=None, validate=True")
decoder("base64", "urlsafe_b64decode standard_b64decode decodebytes", _BASE64)
function("base64", "b64encode urlsafe_b64encode", "row.tobytes()")
decoder("zlib", "decompress", "zlib.compress(row), 15", "zlib.compress(row), wbits=15, bufsize=99")
function("zlib", "crc32 adler32", "row.tobytes(), 1")
decoder("gzip", "decompress", "gzip.compress(row.tobytes(), mtime=0)")

function("struct", "calcsize", "f'{count}f'")
function("struct", "pack", "'<5i', *numbers")
function("struct", "unpack", "'<6f', row.tobytes()")
function("struct", "unpack_from", "'<f', row.tobytes(), 4", "'<f', row.tobytes(), offset=8")
function("struct", "Struct", "f'{count}f'")
STRUCT = objects("struct.Struct", state=lambda layout: layout.format)
op.method(STRUCT, "pack", "struct.Struct('5i'), *numbers")
op.method(STRUCT, "unpack", "struct.Struct('6f'), row.tobytes()")
op.method(
    STRUCT,
    "unpack_from",
    *("struct.Struct('f'), row.tobytes(), 4", "struct.Struct('f'), row.tobytes(), offset=4"),
)
op.attribute(STRUCT, "size format", "struct.Struct('f')")
