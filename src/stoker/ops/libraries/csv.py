"""csv's readers, which hold their argument and read it only as they are iterated."""

import sys
from functools import partial

from stoker.ops import op
from stoker.ops.libraries.conditions import is_file_object
from stoker.ops.op import Decoding, Effect

reader = partial(
    op.function,
    "csv",
    "reader",
    aliases=True,
    traced=False,
    settings=lambda: (sys.modules["csv"].field_size_limit(),),
)
# A dialect's name is left out: what it means depends on what has been registered.
_FORMAT = "delimiter='_', quotechar='|', quoting=0, skipinitialspace=True, escapechar=None"
reader(f"[text, text], {_FORMAT}", when=lambda lines=None, **_: type(lines) in (list, tuple))
reader(
    f"io.StringIO(text), {_FORMAT}", effect=Effect.READ, decoding=Decoding.RAW, when=is_file_object
)
