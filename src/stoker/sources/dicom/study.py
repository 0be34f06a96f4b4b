"""Finds a study's series, and notices when its files change."""

import os
import re
import time
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.cache.keys import is_settled, stamps_of
from stoker.cache.released import Shape
from stoker.sources.dicom.headers import PREAMBLE_BYTES, Header, read_header
from stoker.sources.dicom.order import in_order

_FILES_NAMED = 4
_CODE = re.compile(r"[0-9A-Fa-f]{6,}")
_DIGITS = re.compile(r"[0-9]+")


class Series(NamedTuple):
    slices: NDArray[np.int32]  # in order: the number of a file, and of a frame in it
    shapes: tuple[tuple[Shape, int], ...]  # each shape that occurs, with a file that has it
    raws: NDArray[np.float64]  # for each slice, the fields of a `RawLayout`


@dataclass(frozen=True, eq=False)
class Study:
    path: str
    names: tuple[str, ...] | None
    series: tuple[Series, ...]
    # Every file and folder that the scan saw, as a change to any could change the series.
    files: tuple[bytes, ...]
    stamps: tuple[bytes | None, ...]
    folders: tuple[tuple[str, tuple[int, ...] | None], ...]

    def is_unchanged(self) -> bool:
        if not all(stamp and stamp == _folder_stamp(folder) for folder, stamp in self.folders):
            return False
        return None not in self.stamps and _stamps(self.files) == self.stamps


# Newer scans of changed studies. They are kept here, as a Dataset that changed itself would not be
# allowed in workers.
_renewed: "weakref.WeakKeyDictionary[Study, Study]" = weakref.WeakKeyDictionary()


def current(original: Study) -> Study:
    """The study as its files are now."""
    study = _renewed.get(original, original)
    if not study.is_unchanged():
        study = _renewed[original] = scan(study.path, study.names)
    return study


def scan(path: str, names: tuple[str, ...] | None) -> Study:
    finder = _SeriesFinder(path)
    series = tuple(finder.series(name) for name in names or [None])
    files, stamps = tuple(map(os.fsencode, finder.stamps)), tuple(finder.stamps.values())
    return Study(path, names, series, files, stamps, tuple(finder.folders.items()))


class _SeriesFinder:
    def __init__(self, path: str) -> None:
        self.stamps: dict[str, bytes | None] = {}
        self.folders: dict[str, tuple[int, ...] | None] = {}
        self._path = path
        self._headers: dict[str, Header | None] = {}
        if os.path.isdir(path):
            self.folders[path] = _folder_stamp(path)

    def series(self, name: str | None) -> Series:
        frames = in_order(headers := self._pick(name))
        if len(frozenset().union(*(header.mirrored for header in headers))) > 1:
            raise ValueError(
                f"The series of {next(h.path for h in headers if h.mirrored)!r} is MONOCHROME1 "
                "with a rescale that differs between slices, so no one mirroring keeps equal "
                "values equal. Convert it to MONOCHROME2."
            )
        numbers = {path: number for number, path in enumerate(self.stamps)}
        slices = np.array([(numbers[header.path], n) for header, n in frames], np.int32)
        shapes = {header.shape: numbers[header.path] for header, _ in frames}
        return Series(slices, tuple(shapes.items()), np.array([header.raw for header, _ in frames]))

    def _pick(self, name: str | None) -> list[Header]:
        place = self._path if name is None else os.path.join(self._path, name)
        described = name is not None and not os.path.isdir(place)
        if described:
            place = self._path
        headers = self._images_in(place)
        if not headers:
            raise ValueError(f"There is no DICOM image in {place!r}. Check the path.")
        if described and not (headers := [each for each in headers if each.description == name]):
            raise ValueError(
                f"The study {place!r} has no sub-folder {name!r}, and no series with that "
                "SeriesDescription. Check series=, or leave the study out."
            )
        firsts = list({header.series: header.path for header in headers}.values())
        if len(firsts) > 1:
            which = f" described as {name!r}" if described else ""
            fix = "Move each into a sub-folder of its own, and name those in series=."
            if not described:
                fix = "Pass series= with the sub-folders or SeriesDescriptions to use."
            raise ValueError(
                f"{place!r} holds {len(firsts)} series{which}, with files such as "
                f"{', '.join(map(repr, firsts[:_FILES_NAMED]))}. {fix}"
            )
        return headers

    def _images_in(self, place: str) -> list[Header]:
        files = self._walk(place) if os.path.isdir(place) else [place]
        new = [file for file in files if file not in self._headers]
        # Stamped first, so that a write during the reading is seen later.
        self.stamps.update(zip(new, _stamps(tuple(map(os.fsencode, new))), strict=True))
        self._headers.update((file, read_header(file)) for file in new)
        headers = [header for file in files if (header := self._headers[file])]
        if len(headers) < len(files):
            _refuse_emptied_slices([file for file in files if not self._headers[file]], headers)
        return headers

    def _walk(self, folder: str) -> list[str]:
        self.folders.setdefault(folder, _folder_stamp(folder))
        files = []
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                files += self._walk(entry.path)
            # A broken link is a slice that is missing, and so must fail.
            elif entry.is_file() or not os.path.exists(entry.path):
                files.append(entry.path)
        return files


def _refuse_emptied_slices(strays: list[str], headers: list[Header]) -> None:
    """A slice that has lost its content is no DICOM file, so only its name shows it is missing."""
    patterns = {_DIGITS.sub("0", header.path) for header in headers}
    bare = {os.path.dirname(header.path) for header in headers if _has_no_suffix(header.path)}
    for path in strays:
        name = os.path.basename(path)
        is_code = _has_no_suffix(path) and os.path.dirname(path) in bare and _CODE.fullmatch(name)
        if (is_code or _DIGITS.sub("0", path) in patterns) and _is_blank(path):
            raise ValueError(
                f"{path!r} is named like the slices beside it, but is empty or cut short. "
                "Copy it again, or move it out of the study."
            )


def _has_no_suffix(path: str) -> bool:
    return "." not in os.path.basename(path)


def _is_blank(path: str) -> bool:
    """Too short, or still the zeros that an interrupted copy reserved."""
    with open(path, "rb") as file:
        head = file.read(PREAMBLE_BYTES)
    return len(head) < PREAMBLE_BYTES or not any(head)


def _stamps(files: tuple[bytes, ...]) -> tuple[bytes | None, ...]:
    # An empty file never gets a stamp, but cannot change and stay empty.
    return tuple([value if size else b"" for size, value in stamps_of(files)])


def _folder_stamp(folder: str) -> tuple[int, ...] | None:
    try:
        found = os.stat(folder)
    except OSError:
        return None
    changed = found.st_ctime_ns
    settled = is_settled(time.time_ns(), changed, changed)
    return (found.st_ino, found.st_mtime_ns, changed) if settled else None
