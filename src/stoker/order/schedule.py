"""Numbers a loader's epochs, and draws each one's seed as torch's iterators do."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from stoker.order.generators import save
from stoker.order.samplers import open_cursor, rank_of, stock_inner, with_inner
from stoker.order.seeds import epoch_seed, mix
from stoker.order.tasks import Cursor, SamplerCursor, draw_seed


@dataclass(frozen=True)
class Sampling:
    """The loader's arguments that decide an epoch's order."""

    sampler: Any
    batched: bool
    generator: torch.Generator | None
    seed: int | None
    persistent: bool
    prefetch: int  # how many tasks torch's loader would pull at `iter()`; 0 without workers
    stream: bool


@dataclass(frozen=True)
class Epoch:
    number: int
    seed: int
    base_seed: int  # what torch would seed its workers from
    cursor: Cursor


class Schedule:
    def __init__(self) -> None:
        self.next_epoch = 0
        self.persistent_seed: int | None = None

    def begin(self, sampling: Sampling) -> Epoch:
        number = self.next_epoch
        self.next_epoch += 1
        sampler, batched = sampling.sampler, sampling.batched
        early = None
        if sampling.seed is not None:
            base_seed = seed = epoch_seed(sampling.seed, number)
        elif sampling.persistent and self.persistent_seed is not None:
            base_seed = self.persistent_seed
            seed = epoch_seed(base_seed, number)
        else:
            # torch calls iter() before it draws the seed, and with workers once more after it.
            if stock_inner(sampler, batched) is None:
                early = iter(sampler)
            base_seed = seed = draw_seed(sampling.generator)
            if sampling.persistent:
                self.persistent_seed = base_seed
                seed = epoch_seed(base_seed, number)
        key = mix(seed, rank_of(sampler))
        if early is not None and not sampling.prefetch:
            sampler = _Started(early)
        cursor: Cursor
        if sampling.stream:
            cursor = SamplerCursor(iter(sampler), key, batched, reads_ahead=True)
        else:
            cursor = open_cursor(sampler, batched, key, None if sampling.seed is None else seed)
        for _ in range(sampling.prefetch):
            cursor.pull()
        return Epoch(number, seed, base_seed, cursor)

    def guess_next(self, sampling: Sampling) -> Cursor | None:
        """The next epoch's order if nothing draws before it begins. Leaves no trace."""
        inner = stock_inner(sampling.sampler, sampling.batched)
        if inner is None:
            return None
        if type(inner) is DistributedSampler and inner.epoch == self.next_epoch - 1:
            sampler = with_inner(sampling.sampler, sampling.batched, epoch=self.next_epoch)
            sampling = replace(sampling, sampler=sampler)
        generators = (
            torch.default_generator,
            sampling.generator,
            getattr(inner, "generator", None),
        )
        restores = [save(generator) for generator in generators if generator is not None]
        try:
            cursor = copy.copy(self).begin(sampling).cursor
            cursor.pull()
        finally:
            for restore in restores:
                restore()
        return cursor if cursor.reads_ahead else None


class _Started:
    """Stands for a sampler whose `iter()` has been called already."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __iter__(self) -> Any:
        return self._source
