"""SimpleITK."""

import os
import re
from functools import partial
from typing import Any

from stoker.ops import op
from stoker.ops.libraries.conditions import first_bytes, has_suffix, is_path, with_side_files
from stoker.ops.objects import objects
from stoker.ops.op import Effect

function = partial(op.function, "SimpleITK", traced=False)
# A list of files, or a pattern for their names, does not match.
_DATA_FILE = re.compile(rb"^ElementDataFile *= *(?!LIST)([^\s%]+)\r?\n", re.MULTILINE)


def _files_of(path: Any) -> list[Any] | None:
    """None for the formats, or the files, whose side files are not known."""
    if has_suffix(path, ".nii .nii.gz"):
        # Asked for `a.nii.gz`, the NIfTI library reads the voxels of `a.nii` if there is one.
        return with_side_files(path, [str(path)[:-3]]) if has_suffix(path, ".gz") else [path]
    if has_suffix(path, ".png .jpg .jpeg .bmp .tif .tiff"):
        return [path]
    start = first_bytes(path, 8192)
    if has_suffix(path, ".mha .mhd"):
        if not (found := _DATA_FILE.search(start)):
            return None
        name = os.fsdecode(found[1])
        return (
            [path] if name.upper() == "LOCAL" else [path, os.path.join(os.path.dirname(path), name)]
        )
    if has_suffix(path, ".nrrd"):
        header, end, _ = start.partition(b"\n\n")
        return [path] if end and not re.search(rb"(?im)^data ?file:", header) else None
    return [path] if start[128:132] == b"DICM" else None


def _files(source: Any = None, /, *_: object, **__: object) -> list[Any]:
    """Empty if they are not all known. A list of paths is read as one volume."""
    paths = source if type(source) in (list, tuple) else [source]
    found = [_files_of(path) if is_path(path) else None for path in paths]
    return [] if None in found else [each for files in found for each in files or ()]


_SAVED = "saved(write_volume, '{}', pixels)"
function(
    "ReadImage",
    *(_SAVED.format(suffix) for suffix in (".nii.gz", ".mha", ".mhd")),
    f"{_SAVED.format('.nrrd')}, SimpleITK.sitkFloat32",
    "[dicom.filename], outputPixelType=SimpleITK.sitkInt16",
    effect=Effect.READ,
    when=_files,
    files=_files,
)
function("GetArrayFromImage", "volume")
function("GetArrayViewFromImage", "volume", aliases=True)
function("GetImageFromArray", "pixels, True", "pixels, isVector=False")
function("Cast", "volume, SimpleITK.sitkFloat32", aliases=True)
function("DICOMOrient", "volume, 'RAS'", aliases=True)

IMAGE = objects("SimpleITK.Image")
op.method(
    IMAGE,
    "GetSize GetSpacing GetOrigin GetDirection GetDimension GetWidth GetHeight GetDepth "
    "GetPixelID GetNumberOfComponentsPerPixel GetMetaDataKeys",
    "volume",
)
op.method(IMAGE, "GetMetaData HasMetaDataKey", "SimpleITK.ReadImage(dicom.filename), '0028|0010'")
op.method(IMAGE, "TransformIndexToPhysicalPoint TransformPhysicalPointToIndex", "volume, (1, 2, 1)")
op.method(IMAGE, "SetSpacing SetOrigin", "volume, (1, 2, 3)", writes=True)
op.method(IMAGE, "SetDirection", "volume, (0, 1, 0, 1, 0, 0, 0, 0, 1)", writes=True)
