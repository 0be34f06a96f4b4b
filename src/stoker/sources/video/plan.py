"""Writes a batch of frames or clips from the cache, with the transforms that a kernel can do."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from stoker.cache.released import PLANES_META
from stoker.compiler.batch.context import SubBatch
from stoker.compiler.dataset_plan import Column, Indices, Traits
from stoker.compiler.steps import CACHED, Step
from stoker.errors import FallBack, Unsupported
from stoker.kernels.wrappers import ALL_MEMORY, Selection, address_of
from stoker.memory.pages import bytes_at
from stoker.ops.image.pixels import pixels_kernel
from stoker.ops.image.recipe import Recipe
from stoker.ops.image.rules import name_of
from stoker.ops.image.transforms import apply_to_recipe
from stoker.sources.arguments import Size
from stoker.sources.plan import SourcePlan, copy_pieces, pieces_in, run_now
from stoker.sources.video.frames import ClipLayout, FrameRequest, fetch


class Frames(SourcePlan):
    """The plan for `VideoFrames`."""

    def _plan_images(self) -> Column:
        dataset = self.dataset
        try:
            self._layout: ClipLayout = dataset._layout()
        except ValueError as error:
            raise Unsupported(str(error)) from None
        self._videos, self._starts = dataset._videos, dataset._starts
        sizes = {self._layout.size} if self._layout.size else {video.size for video in self._videos}
        if len(sizes) > 1:
            raise Unsupported("the videos differ in size")
        if self._change:
            raise Unsupported(self._change)
        self._size: Size = sizes.pop()
        recipe = self._recipe = _recipe_for(self._size, self._transforms)
        self.traits |= Traits(random_words=len(recipe.moduli))
        clip = (dataset.clip_length,) if dataset.clip_length else ()
        return Column("tensor", (*clip, 3, recipe.height, recipe.width), recipe.table.dtype)

    def signature(self) -> Hashable:
        return super().signature(), self._layout, self._recipe.table_key, self._recipe.moves

    def _reading_steps(self, how: str) -> list[Step]:
        return [
            Step(
                "decode and resize" if self.dataset.size else "decode",
                "pure",
                CACHED,
                built_in=True,
            )
        ]

    def _write(self, batch: SubBatch, indices: Indices, out: torch.Tensor, words: int) -> Indices:
        owners: Indices = self._starts.searchsorted(indices, "right") - 1
        clips = list(map(self._layout.frames_of, (indices - self._starts[owners]).tolist()))
        requests: dict[int, FrameRequest] = {}
        for owner in set(owners.tolist()):
            # The plain path raises it, in its turn and with its notes.
            with suppress(ValueError, OSError):
                requests[owner] = FrameRequest(self._videos[owner], self._layout)
        samples = list(zip(map(requests.get, owners.tolist()), clips, strict=True))
        for request, clip in samples:
            if request:
                request.want(clip)
        keys = [request.keys[n] if request else None for request, clip in samples for n in clip]
        if not batch.is_written(self.signature(), out, keys):
            fetch(requests.values(), batch.context.cache_client, batch.context.threads)
            self._copy(batch, samples, out, words)
        return owners

    def _copy(
        self,
        batch: SubBatch,
        samples: list[tuple[FrameRequest | None, range]],
        out: torch.Tensor,
        words: int,
    ) -> None:
        meta, size = PLANES_META.pack(3, *self._size), 3 * self._size[0] * self._size[1]
        addresses, read, unread, hits = [], [], [], 0
        for row, (request, clip) in zip(batch.row_list(), samples, strict=True):
            if request is None or not all(map(request.found.__contains__, clip)):
                unread.append(row)
                continue
            for entry in map(request.found.__getitem__, clip):
                if entry.meta != meta or entry.size != size:
                    raise FallBack
                addresses.append(entry.address)
            read.append(row)
            hits += request.decoded.isdisjoint(clip)
        if read:
            to = pieces_in(read, self._layout.length)
            if self._transforms:
                self._transform(batch, addresses, to, out, words)
            else:
                copy_pieces(batch, addresses, to, size, out)
        batch.report(hits, unread)

    def _transform(
        self, batch: SubBatch, addresses: list[int], to: Indices, out: torch.Tensor, words: int
    ) -> None:
        recipe, (height, width), length = self._recipe, self._size, self._layout.length
        if count := self.traits.random_words:
            # All frames of a clip get the same draws.
            drawn = np.frombuffer(bytes_at(words, 4 * count * batch.size), np.uint32)
            words = address_of(drawn := drawn.repeat(length))
        plane, frames = recipe.height * recipe.width, Selection(np.array(addresses, np.int64), to)
        strides, out_strides = (1, height * width, width, 1), (plane, recipe.width, 1)
        pixels = pixels_kernel(recipe, ALL_MEMORY, strides, out_strides)
        call = pixels.call(0, frames, out, words, batch_size=batch.size * length)
        run_now(batch, call, frames.count, 3 * plane * out.itemsize)


def _recipe_for(size: Size, transforms: list[Any]) -> Recipe:
    ramp = torch.arange(256, dtype=torch.uint8).repeat(3, 1, 1)
    recipe = Recipe(3, size[0], size[1], ramp, (f"a uint8 tensor, {torch.get_default_dtype()}",))
    recipe, count = apply_to_recipe(recipe, transforms)
    if count < len(transforms):
        raise Unsupported(f"{name_of(transforms[count])}: it is not compiled for tensors")
    return recipe
