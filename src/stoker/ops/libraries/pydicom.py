"""pydicom: a file, its pixels, its elements, and the look-up tables that they describe."""

import sys
from functools import partial
from typing import Any

from stoker.adapters.pydicom import pixels_test, set_pixels
from stoker.errors import Unsupported
from stoker.ops import op
from stoker.ops.libraries.conditions import is_file_object, versions
from stoker.ops.objects import objects
from stoker.ops.op import Decoding, Effect
from stoker.ops.values import Family

_DECODERS = versions("pillow pyjpegls pylibjpeg pylibjpeg-libjpeg pylibjpeg-openjpeg python-gdcm")
_OPTIONS = (
    *("use_DS_decimal", "use_DS_numpy", "use_IS_numpy", "datetime_conversion"),
    *("use_none_as_empty_text_VR_value", "replace_un_with_known_vr", "convert_wrong_length_to_UN"),
)


def _settings() -> tuple[object, ...]:
    config = sys.modules["pydicom.config"]
    options = (getattr(config, name, None) for name in _OPTIONS)
    return *options, config.settings.reading_validation_mode, *_DECODERS()


def _attach(dataset: Any, pixels: Any) -> None:
    if pixels_test.failure:
        raise Unsupported(pixels_test.failure)
    set_pixels(dataset, pixels)


def _is_keyword(_dataset: object, name: str) -> bool:
    return name[:1].isupper()


def _names_element(_dataset: object, key: object = None, *_: object, **__: object) -> bool:
    """Given any other string, `get` returns the attribute of that name."""
    return not isinstance(key, str) or _is_keyword(_dataset, key)


function = partial(op.function, traced=False, settings=_settings)
read = partial(op.function, "pydicom", "dcmread", effect=Effect.READ, decoding=Decoding.LAZY_DICOM)

_READ = "force=True, stop_before_pixels=False"
read(
    f"io.BytesIO(Path(dicom.filename).read_bytes()), {_READ}",
    when=is_file_object,
    aliases=True,
    traced=False,
)
read(f"dicom.filename, {_READ}")
read("dicom.filename, specific_tags=['Rows'], force=False, stop_before_pixels=True", traced=False)
op.attribute(Family.DICOM, "pixel_array", "dicom", attach=_attach, settings=_settings)
op.attribute(Family.DICOM, "*", "dicom, 'Rows'", when=_is_keyword, settings=_settings)
op.attribute(Family.DICOM, "file_meta", "dicom", traced=False)

# An item of a sequence, or a file's `file_meta`.
ITEM = objects("pydicom.dataset.Dataset")
op.attribute(ITEM, "*", "dicom.file_meta, 'TransferSyntaxUID'", when=_is_keyword)
for _owner, _one, _name in (
    (Family.DICOM, "dicom", "Rows"),
    (ITEM, "dicom.file_meta", "TransferSyntaxUID"),
):
    _method = partial(op.method, _owner, traced=False, settings=_settings)
    _method(
        "get",
        *(f"{_one}, '{_name}', 0", f"{_one}, (0x28, 0x10), default=None"),
        aliases=True,
        when=_names_element,
    )
    _method("__getitem__", f"{_one}, '{_name}'", aliases=True)
    _method("__contains__", f"{_one}, 'WindowCenter'")
op.attribute(objects("pydicom.DataElement"), "value VR VM keyword", "dicom['Rows']")

# Version 3 keeps the same functions under their old names in `pixel_data_handlers`.
_TABLES = partial(function, "pydicom.pixels.processing", aliases=True)
_PIXELS = ("dicom.pixel_array, dicom", "arr=dicom.pixel_array, ds=windowed")
_TABLES("apply_modality_lut", *_PIXELS)
_TABLES("apply_windowing apply_voi", "ints, windowed, 1", "arr=ints, ds=dicom, index=0")
_TABLES(
    "apply_voi_lut",
    *_PIXELS,
    "ints, windowed, 1, False",
    "ints, windowed, index=1, prefer_lut=True",
)
_TABLES("convert_color_space", "pixels, 'YBR_FULL', 'RGB'", "pixels, current='RGB', desired='RGB'")

# The values of elements. The numbers are floats and ints that remember their spelling.
for _name, _base in (("DSfloat", float), ("ISfloat", float), ("IS", int)):
    objects(
        f"pydicom.valuerep.{_name}",
        state=partial(lambda base, number: (base(number), str(number)), _base),
    )
objects("pydicom.uid.UID", state=str.__str__)
VALUES = objects("pydicom.multival.ConstrainedList")  # `MultiValue` and `Sequence`
op.method(VALUES, "__getitem__", "windowed.WindowCenter, 0", aliases=True)
op.method(VALUES, "__iter__", "windowed.WindowCenter", aliases=True)
op.method(VALUES, "__len__", "windowed.WindowCenter")
op.method(VALUES, "__contains__", "windowed.WindowCenter, 40")
