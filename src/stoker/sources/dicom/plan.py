"""Writes a batch of volumes by copying their slices from the cache."""

from collections.abc import Hashable
from contextlib import suppress

import numpy as np
import torch

from stoker.cache.store import Entry
from stoker.compiler.dataset_plan import Column, Fill, Indices
from stoker.compiler.steps import AS_IS, CACHED, COMPILED, Step
from stoker.errors import FallBack, Unsupported
from stoker.ops.image.rules import name_of
from stoker.sources.dicom.study import current
from stoker.sources.dicom.volume import Volume
from stoker.sources.node import SourcePlan, copy_pieces, places


class Volumes(SourcePlan):
    # pydicom parses in Python, so slices that are not cached need processes.
    gil_bound = True

    def _plan_images(self) -> Column:
        self._studies = self.dataset._studies
        try:
            settings = self._settings = self.dataset._settings()
            self.draws_alone = settings.random
            self.random |= settings.random
            shapes = set(map(settings.shape_of, self._studies))
        except ValueError as error:
            raise Unsupported(str(error)) from None
        if self._transforms:
            raise Unsupported(f"{name_of(self._transforms[0])} needs each sample")
        if len(shapes) > 1:
            raise Unsupported("the studies differ in shape")
        self._shape = shapes.pop()
        return Column("tensor", self._shape, torch.float32)

    def signature(self) -> Hashable:
        return super().signature(), self._settings

    def _reading_steps(self, why: str | None) -> list[Step]:
        name = "decode and resize each slice" if self.dataset.size else "decode each slice"
        kind, how = "random" if self.draws_alone else "pure", AS_IS if why else COMPILED
        return [Step("choose slices", kind, how), Step(name, "pure", CACHED)]  # type: ignore[arg-type]

    def _write(self, fill: Fill, indices: Indices, out: torch.Tensor, words: int) -> Indices:
        rows = range(fill.count) if fill.rows is None else fill.rows.tolist()
        volumes: dict[int, Volume] = {}
        for number, (index, row) in enumerate(zip(indices.tolist(), rows, strict=True)):
            generator = (
                torch.Generator().manual_seed(fill.context.seed(row)) if self.random else None
            )
            # The plain path raises it, in its turn and with its notes.
            with suppress(ValueError, OSError):
                volumes[number] = Volume(current(self._studies[index]), self._settings, generator)
        if any(volume.shape != self._shape for volume in volumes.values()):
            raise FallBack
        keys = [key for volume in volumes.values() for key in volume.keys]
        if len(volumes) < fill.count or not fill.context.has(self, fill, out, keys):
            self._copy(fill, volumes, out)
        return indices

    def _copy(self, fill: Fill, volumes: dict[int, Volume], out: torch.Tensor) -> None:
        fetched: dict[int, list[Entry]] = {}
        for number, volume in volumes.items():
            with suppress(ValueError, OSError):
                fetched[number] = volume.fetch(fill.context.cache_client)
        depth, zeros = self._shape[0], np.zeros(self._shape[1:], np.float32)
        size, addresses = zeros.nbytes, []
        for number, entries in fetched.items():
            planes = [zeros.ctypes.data] * depth
            for start, (_, address, length, _) in zip(volumes[number].starts, entries, strict=True):
                planes[start : start + length // size] = range(address, address + length, size)
            if len(planes) != depth:
                raise FallBack
            addresses += planes
        if fetched:
            copy_pieces(fill, addresses, places(fill, [*fetched], depth), size, out)
        hits = sum(not volumes[number].decoded for number in fetched)
        fill.context.note(fill, hits, [n for n in range(fill.count) if n not in fetched])
