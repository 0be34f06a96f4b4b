"""pydicom: a file, its pixels, and its elements by keyword."""

from stoker.ops.op import Decoding, Effect, attribute, function
from stoker.ops.values import Family

function(
    "pydicom",
    "dcmread",
    "dicom.filename, force=True, stop_before_pixels=False",
    effect=Effect.READ,
    decoding=Decoding.LAZY_DICOM,
)
attribute(Family.DICOM, "pixel_array", "dicom")
attribute(Family.DICOM, "*", "dicom, 'Rows'", when=lambda _, name: name[0].isupper())
