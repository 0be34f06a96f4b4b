"""rasterio, for GeoTIFF files. GDAL's other formats may refer to any file, as a VRT does."""

import os
import sys
from functools import partial
from typing import Any

from stoker.ops import op
from stoker.ops.libraries.conditions import all_of, argument_is, first_bytes, with_side_files
from stoker.ops.objects import objects
from stoker.ops.op import Decoding, Effect


def _is_tiff(path: Any = None, /, *_: object, **__: object) -> bool:
    return first_bytes(path, 4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def _files(path: Any, *_: object, **__: object) -> list[Any]:
    """Masks, overviews, metadata and the map's origin may each be in a file of their own."""
    stem = os.path.splitext(path)[0]
    suffixes = (
        ".aux.xml",
        ".aux",
        ".msk",
        ".ovr",
        ".msk.ovr",
        ".tfw",
        ".tifw",
        ".tiffw",
        ".wld",
        ".tab",
    )
    names = (
        f"{start}{case}"
        for start in (path, stem)
        for each in suffixes
        for case in (each, each.upper())
    )
    return with_side_files(path, names)


def _settings() -> tuple[object, ...]:
    rasterio = sys.modules["rasterio"]
    variables = (item for item in os.environ.items() if item[0].startswith(("GDAL_", "GTIFF_")))
    options = rasterio.env.getenv().items() if rasterio.env.hasenv() else ()
    chosen = (item for item in options if item[0].startswith(("GDAL_", "GTIFF_")))
    return rasterio.__gdal_version__, *sorted(variables), *sorted(chosen)


op.function(
    "rasterio",
    "open",
    *("geotiff, 'r'", "geotiff, mode='r'"),
    effect=Effect.READ,
    decoding=Decoding.RAW,
    when=all_of(_is_tiff, argument_is(1, "mode", "r")),
    files=_files,
    settings=_settings,
    traced=False,
)
objects("rasterio.windows.Window", state=lambda window: window.flatten())
op.function(
    "rasterio.windows",
    "Window",
    "count, 1, 2, 2",
    "col_off=0, row_off=1, width=2, height=2",
    traced=False,
)

READER, _OPENED = objects("rasterio.io.DatasetReader"), "rasterio.open(geotiff)"
method = partial(op.method, READER)
method(
    "read",
    f"{_OPENED}, 1, window=rasterio.windows.Window(-1, 0, 4, 4), boundless=True, fill_value=0",
    f"{_OPENED}, indexes=[1], out_shape=(1, 4, 4), "
    "resampling=rasterio.enums.Resampling.bilinear, out_dtype='f4'",
)
method("read_masks", f"{_OPENED}, 1")
method("__enter__", _OPENED, aliases=True)
method("close", _OPENED, writes=True)
method("__exit__", f"{_OPENED}, None, None, None", writes=True)
op.attribute(READER, "width height count shape indexes dtypes nodata res bounds", _OPENED)
