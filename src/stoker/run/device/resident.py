"""`Cache(on_device=True)`: a plan's data kept on the device, and batches gathered there."""

from math import prod
from typing import Any

import numpy as np
import torch

from stoker.compiler.dataset_plan import TEXT, Column, Indices, InPlace, columns_of
from stoker.errors import FallBack, Unsupported
from stoker.kernels.wrappers import torch_words
from stoker.memory.leases import NUMPY_DTYPES, Buffers
from stoker.memory.limits import free_bytes_on
from stoker.memory.pages import bytes_at, extent
from stoker.ops.image.lookup import LookupTable
from stoker.ops.image.recipe import Recipe
from stoker.order.tasks import Task
from stoker.plan.batches import BatchWriter
from stoker.plan.plain import Workload
from stoker.run.device.coordinates import coordinates
from stoker.run.device.devices import Pinned, has_streams
from stoker.units import spell_bytes

_CHUNK_BYTES, _MAX_CHUNK = 64 << 20, 1 << 16
# The model needs room too.
_DEVICE_SHARE = 0.9


class ResidentData:
    """Raises `Unsupported` if batches cannot be made on the device, `MemoryError` if it is full."""

    def __init__(
        self,
        writer: BatchWriter,
        work: Workload,
        device: torch.device,
        limit: int | None,
        threads: int,
    ) -> None:
        root = self._root = writer.root
        if root.traits.threaded:
            raise Unsupported("the last bit of its samples may depend on the number of threads")
        self._work, self._device = work, device
        self._length, self._tables = len(work.dataset), root.tables()
        self._columns = columns_of(root.schema)
        self._writer = BatchWriter(root, work, Buffers(), self._tables, writer.convert)
        try:
            self._places = self._choose_places()
            sizes = list(map(self._size_of, self._columns, self._tables, self._places))
            self.bytes = sum(sizes)
            self._check_room(limit)
            self._kept = self._copy_over(threads)
        except FallBack:
            raise Unsupported("some of its samples must be loaded one at a time") from None
        except torch.OutOfMemoryError as error:
            raise self._refusal("it ran out of memory") from error
        # At most one column draws. These are the bytes that it is padded with: [fill, channel].
        codes = next((p.recipe.as_codes for p in self._places if p and p.recipe), None)
        self._fills = codes.table[:, 0, 256:].T.to(device) if codes else ()

    def run(self, task: Task) -> Any:
        indices = self._writer.indices(task)
        # What the user's own code makes of a negative index is for it to say.
        if indices.min() < 0 or indices.max() >= self._length:
            raise FallBack
        rows, outs = self._send(indices), []
        for kept, place in zip(self._kept, self._places, strict=True):
            out: Any
            if type(kept) is list:
                out = [kept[index] for index in indices.tolist()]
            elif place is None:
                out = kept.index_select(0, rows)
            else:
                out = kept.index_select(0, self._send(place.rows[indices]))
                out = self._moved(out, place.recipe, task) if place.recipe else out.contiguous()
            outs.append(out)
        return self._writer.assemble(outs)

    def _choose_places(self) -> list[InPlace | None]:
        """A column's source is kept in place of its samples if it draws, or they overlap."""
        places = self._root.in_place(np.arange(self._length, dtype=np.int64))
        for number, place in enumerate(places):
            column, table = self._columns[number], self._tables[number]
            if place is None:
                continue
            if place.recipe:
                is_bytes = table or column.dtype == torch.uint8
                keeps = bool(is_bytes and place.recipe.as_codes and place.recipe.moduli)
            else:
                keeps = extent(place.view)[1] < self._size_of(column, table, None)
            places[number] = place if keeps and min(place.view.strides) >= 0 else None
        drawing = [place.recipe for place in places if place and place.recipe]
        words = [len(recipe.moduli) for recipe in drawing]
        traits = self._root.traits
        if traits.random and (traits.seeds_itself or words != [traits.random_words]):
            raise Unsupported("only random crops and flips of images in memory can run there")
        return places

    def _size_of(self, column: Column, table: LookupTable | None, place: InPlace | None) -> int:
        if place:
            return extent(place.view)[1]
        each = prod(column.shape) * (1 if table else column.dtype.itemsize)
        return 0 if column is TEXT else self._length * each

    def _check_room(self, limit: int | None) -> None:
        free = free_bytes_on(self._device)
        if limit is not None and self.bytes > limit:
            raise self._refusal(f"the cache's size is {spell_bytes(limit)}")
        if free is not None and self.bytes > free * _DEVICE_SHARE:
            raise self._refusal(f"{spell_bytes(free)} is free there")

    def _refusal(self, why: str) -> MemoryError:
        return MemoryError(
            f"Cache(on_device=True) needs {spell_bytes(self.bytes)} on {self._device}, but {why}. "
            "Leave out on_device: batches are then copied there while the step runs."
        )

    def _copy_over(self, threads: int) -> list[Any]:
        columns = list(zip(self._columns, self._tables, self._places, strict=True))
        kept = [self._room_for(*each) for each in columns]
        # Overlapping samples would take far longer to write out than their source takes to copy.
        left_out = [n for n, place in enumerate(self._places) if place and not place.recipe]
        each = sum(8 * prod(c.shape) for n, c in enumerate(self._columns) if n not in left_out)
        chunk = min(max(_CHUNK_BYTES // max(each, 1), 1), _MAX_CHUNK)
        writer = BatchWriter(self._root, self._work, Buffers(), self._tables, left_out=left_out)
        writer.index_type = None
        for start in range(0, self._length, chunk):
            positions = range(start, min(start + chunk, self._length))
            indices = np.arange(start, positions.stop, dtype=np.int64)
            if (draft := writer.write(Task(indices, positions, 0, True), threads)) is None:
                raise FallBack
            if draft.context.unread:
                raise Unsupported(f"sample {start + min(draft.context.unread)} cannot be read")
            for room, out, place in zip(kept, draft.outs, self._places, strict=True):
                if place is None:
                    room[start : positions.stop] = out
        return kept

    def _room_for(self, column: Column, table: LookupTable | None, place: InPlace | None) -> Any:
        if column is TEXT:
            return [""] * self._length
        dtype = torch.uint8 if table else column.dtype
        if place is None:
            return torch.empty((self._length, *column.shape), dtype=dtype, device=self._device)
        view = place.view
        if NUMPY_DTYPES[dtype] != view.dtype or any(s % view.itemsize for s in view.strides):
            raise FallBack
        span = torch.frombuffer(bytes_at(*extent(view)), dtype=dtype).to(self._device, copy=True)
        return span.as_strided(view.shape, [stride // view.itemsize for stride in view.strides])

    def _send(self, array: Indices) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if not has_streams(self._device):
            return tensor.to(self._device)
        # From pageable memory, the copy would wait for all that the device has yet to do.
        return Pinned(self._device).copy_of(tensor).to(self._device, non_blocking=True)

    def _moved(self, images: torch.Tensor, recipe: Recipe, task: Task) -> torch.Tensor:
        """Pad, crop and flip on the device, with the draws that the kernel would make."""
        words = torch_words(self._writer.seeds(task), len(recipe.moduli))
        ys, xs = map(self._send, coordinates(recipe, words))
        ys, xs = ys[:, None, :, None], xs[:, None, None, :]
        count, channels, _, width = images.shape
        out = images.gather(2, ys.clamp(min=0).expand(count, channels, -1, width))
        out = out.gather(3, xs.clamp(min=0).expand(count, channels, recipe.height, -1))
        outermost = torch.minimum(ys, xs)
        for number, fill in enumerate(self._fills):
            out = torch.where(outermost == -1 - number, fill[:, None, None], out)
        return out.contiguous()
