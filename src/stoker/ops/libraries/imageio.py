"""imageio, for the formats that it reads with Pillow or tifffile."""

import io
from functools import partial
from typing import Any

from stoker.ops import op
from stoker.ops.image.rules import pillow_change
from stoker.ops.libraries.conditions import has_suffix, versions
from stoker.ops.libraries.pillow import pillow_settings
from stoker.ops.libraries.tifffile import is_one_tiff
from stoker.ops.op import Effect

_PLUGINS = versions("imageio pillow tifffile imagecodecs")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"BM")


def reader_settings() -> tuple[object, ...]:
    return *_PLUGINS(), *pillow_settings()


def _is_encoded(data: Any = None, /, **_: object) -> bool:
    return type(data) is bytes and data.startswith(_SIGNATURES)


def is_one_image(source: Any = None, /, *_: object, **__: object) -> bool:
    """Other formats go to plug-ins that read side files, whole folders or devices."""
    if type(source) is io.BytesIO:
        return not source.closed and source.tell() == 0 and _is_encoded(source.getvalue())
    if has_suffix(source, ".tif .tiff"):
        return is_one_tiff(source)
    return has_suffix(source, ".png .jpg .jpeg .bmp .gif .webp .pgm .ppm")


function = partial(op.function, traced=False, settings=reader_settings, unless=pillow_change)
_FILE = "saved(cv2.imwrite, '.png', pixels)"
_BYTES = "cv2.imencode('.png', pixels)[1].tobytes()"
for _module, _options in (
    ("imageio", "pilmode='L'"),
    ("imageio.v2", "pilmode='L'"),
    ("imageio.v3", "index=0"),
):
    function(
        _module,
        "imread",
        *(f"{_FILE}, {_options}", f"io.BytesIO({_BYTES}), mode='RGB'"),
        "saved(tifffile.imwrite, '.tif', pixels)",
        effect=Effect.READ,
        when=is_one_image,
    )
    function(_module, "imread", f"{_BYTES}, mode='L'", when=_is_encoded, decodes=True)
