"""Chooses a sample's slices, and gets them from the cache or from their files."""

import math
import os
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from stoker.cache.cache import CacheClient
from stoker.cache.keys import Key
from stoker.cache.released import Shape, pack_planes
from stoker.cache.store import Entry
from stoker.sources import arguments
from stoker.sources.arguments import Size
from stoker.sources.dicom.pixels import Window, read_frames, slice_computation
from stoker.sources.dicom.study import Study

_SAMPLINGS = ("uniform", "center", "random")


@dataclass(frozen=True)
class SliceSettings:
    size: Size | None
    slices: int | None
    sampling: str
    window: Window | None

    @staticmethod
    def checked(size: object, slices: object, sampling: object, window: object) -> "SliceSettings":
        if sampling not in _SAMPLINGS:
            raise ValueError(f"sampling should be one of {_SAMPLINGS}, but got {sampling!r:.80}")
        count = None if slices is None else arguments.checked_count(slices, "slices")
        return SliceSettings(arguments.checked_size(size), count, sampling, _checked_window(window))

    @property
    def random(self) -> bool:
        return self.sampling == "random" and self.slices is not None

    def shape_of(self, study: Study) -> Shape:
        """The shape of a study's whole sample."""
        planes, sizes = 0, {}
        for series in study.series:
            depths = {shape[0]: file for shape, file in series.shapes}
            if len(depths) > 1:
                fix = "Move one kind out of the series."
                raise ValueError(f"{_two_files(study, depths)} mix colour and grey. {fix}")
            planes += min(depths) * (self.slices or len(series.slices))
            sizes.update({self.size or shape[1:]: file for shape, file in series.shapes})
        if len(sizes) > 1:
            raise ValueError(
                f"{_two_files(study, sizes)} differ in size. Pass size=(height, width)."
            )
        return (planes, *min(sizes))

    def choose(self, count: int, generator: torch.Generator | None) -> Any:
        """An index for the slices to take of a series that has `count`."""
        wanted = self.slices
        if wanted is None or count <= wanted:
            return slice(None)
        if self.sampling == "random":
            drawn = torch.randperm(count, generator=generator, device="cpu")
            return np.sort(drawn.numpy()[:wanted])
        if self.sampling == "center":
            return np.arange(wanted) + (count - wanted) // 2
        return (2 * np.arange(wanted) + 1) * count // (2 * wanted)


class Volume:
    """One sample's slices, drawn with `generator`, or with torch's global one if that is None."""

    def __init__(
        self, study: Study, settings: SliceSettings, generator: torch.Generator | None
    ) -> None:
        self.shape = settings.shape_of(study)
        self.keys: list[Key | None] = []
        self.starts: list[int] = []  # each slice's first plane; the rest is padding
        self.decoded = False
        self._study, self._settings = study, settings
        self._slices: list[tuple[int, int, int]] = []  # file, frame, planes
        self._raws: list[Any] = []
        computation, start = slice_computation(settings.size, settings.window), 0
        for series in study.series:
            planes = series.shapes[0][0][0]
            choice = settings.choose(len(series.slices), generator)
            chosen = series.slices[choice].tolist()
            self._raws.append(series.raws[choice])
            for file, frame in chosen:
                path, stamp = study.files[file], study.stamps[file]
                self.keys.append(computation.key(path, stamp, part=b"\0%d" % frame))
                self._slices.append((file, frame, planes))
            self.starts += range(start, start + planes * len(chosen), planes)
            start += planes * (settings.slices or len(chosen))

    def fetch(self, cache_client: CacheClient | None) -> list[Entry]:
        entries: list[Any] = [cache_client and cache_client.find(key) for key in self.keys]
        missing: dict[int, list[int]] = {}
        for number, entry in enumerate(entries):
            if entry is None:
                missing.setdefault(self._slices[number][0], []).append(number)
        self.decoded = bool(missing)
        raws, settings = np.concatenate(self._raws), self._settings
        for file, numbers in missing.items():
            path = os.fsdecode(self._study.files[file])
            frames = [self._slices[number][1] for number in numbers]
            arrays = read_frames(path, frames, raws[numbers[0]], settings.size, settings.window)
            for number, planes in zip(numbers, arrays, strict=True):
                if planes.shape != (self._slices[number][2], *self.shape[1:]):
                    raise ValueError(
                        f"The pixels of {path!r} do not have the shape that its header gave. "
                        "Copy it again, or move it out of the study."
                    )
                entries[number] = pack_planes(planes)
                if cache_client and (kept := cache_client.keep(self.keys[number], entries[number])):
                    entries[number] = kept
        return entries


def _two_files(study: Study, files: dict[Any, int]) -> str:
    return " and ".join(repr(os.fsdecode(study.files[file])) for file in [*files.values()][:2])


def _checked_window(window: Any) -> Window | None:
    if window is None:
        return None
    pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not (
        pair and all(isinstance(v, Real) and math.isfinite(v) for v in window) and window[1] > 0
    ):
        raise ValueError(
            f"window should be (center, width) with a width above 0, but got {window!r:.80}"
        )
    return float(window[0]), float(window[1])
