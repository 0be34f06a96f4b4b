"""What a DICOM file's header says about its frames.

Nothing that pydicom says is passed on, as its messages may quote the header.
"""

import math
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple, TypeVar

from stoker.cache.released import Shape
from stoker.sources.arguments import MAX_PIXELS, library
from stoker.sources.dicom.raw import RawLayout, locate

T = TypeVar("T")
Vector = tuple[float, ...]

MAX_FRAMES = 1 << 16
PREAMBLE_BYTES = 132
_SUFFIXES = (".dcm", ".dicom", ".ima")
# A file without the usual preamble begins with an element of one of these groups.
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00")
_SERIES_UID, _INSTANCE_NUMBER = 0x0020000E, 0x00200013
_PER_FRAME, _SHARED = "PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"


class Header(NamedTuple):
    path: str
    series: bytes
    description: str
    instance: int | None
    shape: Shape  # of one frame
    positions: list[Vector | None]  # one for each frame
    orientations: list[Vector | None]
    origin: Vector | None  # the file's own position, whatever its number of frames
    mirrored: frozenset[Any]  # the rescales of its frames, if they are MONOCHROME1
    raw: RawLayout


class UnreadableFile(Exception):
    """Its message must quote nothing from the file, which may name a patient."""


def pydicom() -> Any:
    return library("pydicom", "dicom")


def attempt(path: str, fault: str, read: Callable[[], T]) -> T:
    """Call `read`. Any failure becomes an error that names the file, but quotes nothing from it."""
    fix = "Copy it again, or move it out of the study."
    try:
        return read()
    except UnreadableFile as error:
        cause = str(error)
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise
        cause = f"{fault} ({type(error).__name__}). {fix}"
    # Raised out here, so that the error does not carry pydicom's as its context.
    raise ValueError(f"Cannot read the DICOM file {path!r}: {cause}")


def read_header(path: str) -> Header | None:
    """None for a file that is not a DICOM image."""
    return attempt(path, "its header is damaged or cut short", lambda: _read(path))


def of_frame(data: Any, frame: int, sequence: str) -> Any:
    """The item of an enhanced file's `sequence` that applies to a frame, if there is one."""
    for name, number in ((_PER_FRAME, frame), (_SHARED, 0)):
        if (groups := data.get(name)) and (items := groups[number].get(sequence)):
            return items[0]
    return None


def _read(path: str) -> Header | None:
    with open(path, "rb") as file:
        head = file.read(PREAMBLE_BYTES)
        claimed = head[128:] == b"DICM" or path.lower().endswith(_SUFFIXES)
        if not (claimed or (head[:2] in _FIRST_GROUPS and head[3:4] == b"\0")):
            return None
        file.seek(0)
        try:
            data = pydicom().dcmread(file, stop_before_pixels=True, force=True)
        except Exception:
            if claimed:
                raise
            return None
        if "Rows" in data and "BitsAllocated" in data:
            return _describe(path, data, file)
    kind = data.file_meta.get("MediaStorageSOPClassUID") or data.get("SOPClassUID")
    # A report or a DICOMDIR has no image either, but says what it is.
    is_other = kind and len(data) and "Image Storage" not in kind.name
    if is_other or not (claimed or kind):
        return None
    raise EOFError


def _describe(path: str, data: Any, file: BinaryIO) -> Header:
    rows, columns, frames = int(data.Rows), int(data.Columns), int(data.get("NumberOfFrames") or 1)
    if not (0 < rows * columns <= MAX_PIXELS and 0 < frames <= MAX_FRAMES):
        raise UnreadableFile(
            f"it claims {frames:,} frames of {rows}x{columns}, and the limits are {MAX_FRAMES:,} "
            f"frames of {MAX_PIXELS:,} pixels. Move it out of the study."
        )
    colour = data.get("SamplesPerPixel") == 3 or is_palette(data)
    positions, orientations = [], []
    for frame in range(frames):
        place = of_frame(data, frame, "PlanePositionSequence") or (data if frames == 1 else {})
        plane = of_frame(data, frame, "PlaneOrientationSequence") or data
        positions.append(_vector(place.get("ImagePositionPatient"), 3))
        orientations.append(_vector(plane.get("ImageOrientationPatient"), 6))
    series, number = _raw(data, _SERIES_UID), _raw(data, _INSTANCE_NUMBER)
    instance = int(number) if number.lstrip(b"+-").isdigit() else None
    description = str(data.get("SeriesDescription") or "").strip()
    shape = (3 if colour else 1, rows, columns)
    origin = _vector(data.get("ImagePositionPatient"), 3)
    is_mirrored = data.get("PhotometricInterpretation") == "MONOCHROME1"
    mirrored = frozenset(rescale_of(scale_of(data, n)) for n in range(frames * is_mirrored))
    raw = locate(file, data, rescale_of(data)) if frames == 1 else RawLayout()
    places = (positions, orientations, origin)
    return Header(path, series, description, instance, shape, *places, mirrored, raw)


def scale_of(data: Any, frame: int) -> Any:
    return of_frame(data, frame, "PixelValueTransformationSequence") or data


def rescale_of(scale: Any) -> tuple[float, float]:
    slope, intercept = scale.get("RescaleSlope"), scale.get("RescaleIntercept")
    return 1.0 if slope in (None, "") else float(slope), float(intercept or 0)


def _raw(data: Any, tag: int) -> bytes:
    """Left as bytes: pydicom would warn of a malformed value, and quote it."""
    return bytes(getattr(data.get_item(tag), "value", None) or b"").strip(b"\0 ")


def is_palette(data: Any) -> bool:
    return bool(data.get("PhotometricInterpretation") == "PALETTE COLOR")


def _vector(values: Any, length: int) -> Vector | None:
    if not values:
        return None
    vector = tuple(map(float, values))
    if len(vector) != length or not all(map(math.isfinite, vector)):
        raise ValueError
    return vector
