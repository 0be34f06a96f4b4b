"""json. No example shows a hook or a class, which would run other code."""

from functools import partial

from stoker.ops import op
from stoker.ops.libraries.conditions import is_file_object
from stoker.ops.op import Effect

function = partial(op.function, "json", traced=False)

_TEXT = "json.dumps(mapping)"
function("load", f"io.StringIO({_TEXT}), strict=False", effect=Effect.READ, when=is_file_object)
[LOADS] = function("loads", _TEXT, f"{_TEXT}.encode(), strict=False", decodes=True)
function(
    "dumps",
    "mapping, indent=1, sort_keys=True, ensure_ascii=False, allow_nan=True, separators=(',', ':')",
)
