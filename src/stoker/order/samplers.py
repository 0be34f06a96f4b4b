"""What is known about torch's own samplers, and how `seed=` applies to any sampler."""

import copy
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch.utils import data

from stoker.order.generators import Generators
from stoker.order.seeds import SAMPLER, mix
from stoker.order.tasks import ArrayCursor, Cursor, SamplerCursor
from stoker.stock import patch_on

_DRAWING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_STOCK = (*_DRAWING, data.SequentialSampler, data.DistributedSampler)


def stock_inner(sampler: Any, batched: bool) -> Any:
    """The sampler of single indices, if it and its batching are torch's own; else None."""
    if batched:
        if type(sampler) is not data.BatchSampler or patch_on(sampler):
            return None
        sampler = sampler.sampler
    if type(sampler) is range or (type(sampler) in _STOCK and not patch_on(sampler)):
        return sampler
    return None


def with_inner(sampler: Any, batched: bool, **changes: Any) -> Any:
    """A copy of a stock sampler, whose inner sampler has other attributes."""
    if batched:
        outer = copy.copy(sampler)
        outer.sampler = with_inner(sampler.sampler, False, **changes)
        return outer
    inner = copy.copy(sampler)
    vars(inner).update(changes)
    return inner


def open_cursor(sampler: Any, batched: bool, key: int, order_seed: int | None) -> Cursor:
    """Start on a sampler. With `order_seed`, its draws come from that seed."""
    inner = stock_inner(sampler, batched)
    if inner is None:
        source = iter(sampler) if order_seed is None else _seeded(sampler, order_seed)
        return SamplerCursor(source, key, batched, reads_ahead=False)
    if order_seed is not None and type(inner) in _DRAWING:
        private = torch.Generator().manual_seed(mix(order_seed, SAMPLER))
        sampler = with_inner(sampler, batched, generator=private)
        inner = sampler.sampler if batched else sampler
    shuffles = type(inner) is data.RandomSampler
    one_draw = shuffles and not inner.replacement and 0 < len(inner) <= len(inner.data_source)
    if one_draw or type(inner) is data.SequentialSampler:
        size, drop_last = (sampler.batch_size, sampler.drop_last) if batched else (1, False)
        return ArrayCursor(inner, size, drop_last, key)
    # This one goes on drawing from the user's generator, so reading ahead would show.
    visible = shuffles and inner.generator is not None and order_seed is None
    return SamplerCursor(iter(sampler), key, batched, reads_ahead=not visible)


def rank_of(sampler: Any) -> int:
    """The rank that a sharding sampler serves, else this process's rank."""
    for _ in range(4):
        attributes = getattr(sampler, "__dict__", {})
        for name in ("rank", "process_index"):
            if type(attributes.get(name)) is int:
                return int(attributes[name])
        sampler = attributes.get("batch_sampler", attributes.get("sampler"))
    distributed = torch.distributed
    return (
        distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
    )


def _seeded(sampler: Any, seed: int) -> Iterator[Any]:
    """Run an unknown sampler with the global generators seeded for each of its steps."""
    generators = Generators({})
    source = None
    end = object()
    for step in count():
        with generators:
            generators.seed(generators.seeds(seed, SAMPLER, range(step, step + 1))[0])
            if source is None:
                source = iter(sampler)
            indices = next(source, end)
        if indices is end:
            return
        yield indices
