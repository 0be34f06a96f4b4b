"""tifffile."""

import io
import os
import sys
from typing import Any

from stoker.ops.libraries.conditions import is_path, versions
from stoker.ops.op import Effect, function


def is_one_tiff(source: Any = None, /, *_: object, **__: object) -> bool:
    """A name may be a pattern, and microscopes' formats spread a series over several files."""
    if type(source) is io.BytesIO and not source.closed:
        source = io.BytesIO(source.getvalue()[source.tell() :])
    elif not is_path(source) or {"*", "?"} & set(str(source)) or not os.path.isfile(source):
        return False
    try:
        with sys.modules["tifffile"].TiffFile(source) as tiff:
            return not (
                tiff.is_micromanager or tiff.is_ndtiff or "FileName" in (tiff.ome_metadata or "")
            )
    except Exception:
        return False


_FILE = "saved(tifffile.imwrite, '.tif', pixels)"
function(
    "tifffile",
    "imread",
    *(
        f"{_FILE}, key=0, maxworkers=1",
        f"io.BytesIO(Path({_FILE}).read_bytes()), series=0, level=0",
    ),
    effect=Effect.READ,
    when=is_one_tiff,
    settings=versions("imagecodecs"),
    traced=False,
)
