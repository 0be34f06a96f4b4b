"""What is known about torch's own samplers, and how `seed=` applies to any sampler."""

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch.utils import data

from stoker.adapters.samplers import ORDERING, SEEDABLE, SKIPPING, WRAPPING, is_one_of, unwrapped
from stoker.adapters.torch import function_modes
from stoker.order.generators import Generators
from stoker.order.progress import Progress, mark_of
from stoker.order.ranks import ALL, Shard, world
from stoker.order.seeds import SAMPLER, mix
from stoker.order.sharding import Entrance, ShardedTasks, as_batches, as_tasks
from stoker.order.snapshots import SamplerSnapshot, SamplerSources, chain_of, epochs_of
from stoker.order.stateful.samplers import SamplerReader
from stoker.order.tasks import ArrayCursor, Cursor, SamplerCursor, Task, each_within
from stoker.patches import patch_on

_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_TORCH_SAMPLERS = (*_RANDOM_SAMPLERS, data.SequentialSampler, data.DistributedSampler)


@dataclass(frozen=True)
class Sampling:
    """The loader's arguments that decide an epoch's order."""

    dataset: Any
    sampler: Any
    batched: bool
    generator: torch.Generator | None
    seed: int | None
    persistent: bool
    prefetch: int  # how many tasks torch's loader would pull at `iter()`; 0 without workers
    readers: int  # how many copies of a stream are read; 0 for a Dataset with indices
    shard: Shard | None
    torch_rng: bool = False
    drawing_workers: int | None = 0  # with rng="torch": how many have their own generators

    @property
    def seeded(self) -> bool:
        """Whether the order comes from the epoch's seed, and not from the global generators."""
        return self.seed is not None or self.shard is not None

    @cached_property
    def inner(self) -> Any:
        """See `torch_sampler_in`."""
        return torch_sampler_in(self.sampler, self.batched)

    @cached_property
    def is_known(self) -> bool:
        """Whether the sampler is torch's, or one of a framework's that is known as well."""
        return self.inner is not None or _draws_at_its_ends(self.sampler)

    @property
    def may_shuffle(self) -> bool:
        """Whether the order can depend on the epoch's seed."""
        return type(self.inner) not in (data.SequentialSampler, range)

    @property
    def batch_size(self) -> int | None:
        """None if the user's own batch sampler makes the batches."""
        if not self.batched:
            return 1
        is_torchs = self.inner is not None or _batches_as_torch(self.sampler)
        return self.sampler.batch_size if is_torchs else None

    @property
    def drop_last(self) -> bool:
        return self.batched and getattr(self.sampler, "drop_last", False) is True

    def sharded_length(self) -> int:
        shard, size = self.shard or ALL, self.batch_size
        count = len(self.sampler.sampler if self.batched and size else self.sampler)
        return shard.batches(count, size or 1, self.drop_last)

    def globals_to_save(self) -> SamplerSources:
        """The global generators that an epoch's seed and order are drawn from."""
        is_own = not (self.seeded or self.readers) and self.inner is None
        drawn_from = 0 if self.seed is not None or self.torch_rng else 3 if is_own else 1
        return SamplerSources(None, drawn_from)

    def sources(self) -> SamplerSources:
        # Of the global generators, torch's samplers use only the first, and others may use all.
        count = 0 if self.seeded or self.readers else 3 if self.inner is None else 1
        return SamplerSources(self.sampler, count)

    def layout(self) -> dict[str, Any]:
        """What a position in the epoch depends on, for a checkpoint."""
        inner = self.sampler.sampler if self.batched and self.batch_size else self.sampler
        rank, ranks = world()
        told_rank = own_rank(self.sampler)
        return {
            "order": type(inner).__name__,
            "batch_size": self.batch_size,
            "sharded": self.shard is not None,
            "even": bool(self.shard and self.shard.ranks > 1 and not self.shard.exact),
            "ranked": told_rank is not None,
            "rank": rank if told_rank is None else told_rank,
            "ranks": _attribute(self.sampler, "num_replicas", "num_processes") or ranks,
            "readers": self.readers,
            "told": epochs_of(self.sampler),  # by `set_epoch`
        }


def _batches_as_torch(sampler: Any) -> bool:
    return type(sampler) is data.BatchSampler and not patch_on(sampler)


def torch_sampler_in(sampler: Any, batched: bool) -> Any:
    """The sampler of single indices, if it and its batching are torch's own; else None."""
    if batched:
        if not _batches_as_torch(sampler):
            return None
        sampler = sampler.sampler
    if type(sampler) is range or (type(sampler) in _TORCH_SAMPLERS and not patch_on(sampler)):
        return sampler
    return None


def _draws_at_its_ends(sampler: Any) -> bool:
    """Whether all of its effects fall in its first step, and in the step in which it runs out."""
    sampler = unwrapped(sampler, WRAPPING)
    sampler = sampler.sampler if _batches_as_torch(sampler) else sampler
    if isinstance(sampler, data.RandomSampler) and not _is_one_draw(sampler):
        return False
    if is_one_of(sampler, SEEDABLE + ORDERING):
        return not patch_on(sampler)
    return torch_sampler_in(sampler, False) is not None


def _is_one_draw(sampler: data.RandomSampler) -> bool:
    return not sampler.replacement and 0 < sampler.num_samples <= len(sampler.data_source)


def with_inner(sampler: Any, batched: bool, **changes: Any) -> Any:
    """A copy of one of torch's samplers, whose inner sampler has other attributes."""
    if is_one_of(sampler, SKIPPING):
        outer = copy.copy(sampler)
        outer.batch_sampler = with_inner(sampler.batch_sampler, batched, **changes)
        return outer
    if batched:
        outer = copy.copy(sampler)
        outer.sampler = with_inner(sampler.sampler, False, **changes)
        return outer
    inner = copy.copy(sampler)
    vars(inner).update(changes)
    return inner


def open_cursor(
    sampling: Sampling,
    progress: Progress,
    key: int,
    begun: Iterator[Any] | None,
    own_place: tuple[SamplerReader, dict[str, Any]] | None,
) -> tuple[Cursor, str | None]:
    """A cursor where the epoch begins or resumes, and the mark of the index before that place.

    `own_place` is for a sampler that resumes by its own state. The mark may then be unknown.
    """
    sampler, batched, snapshot = sampling.sampler, sampling.batched, progress.snapshot
    if sampling.readers:
        # Batches that persistent workers load ahead change their later draws.
        reads_ahead = not sampling.persistent
        return SamplerCursor(as_tasks(as_batches(iter(sampler), batched), key), reads_ahead), None
    inner, start = sampling.inner, progress.done
    # What is left of an epoch after Accelerate has skipped batches must be in that epoch's order.
    whole = unwrapped(sampler, SKIPPING)
    if sampling.seeded and type(drawing := torch_sampler_in(whole, batched)) in _RANDOM_SAMPLERS:
        private = torch.Generator().manual_seed(mix(progress.seed, SAMPLER))
        is_weighted = type(drawing) is data.WeightedRandomSampler
        weights = {"weights": drawing.weights.cpu()} if is_weighted else {}
        sampler = with_inner(sampler, batched, generator=private, **weights)
        inner = torch_sampler_in(sampler, batched)
    shard, size, beyond = sampling.shard or ALL, sampling.batch_size, progress.resumed["beyond"]
    resumes = bool(start or beyond or (begun is None and progress.resumed.get("outset")))
    shuffles = type(inner) is data.RandomSampler
    one_draw = shuffles and _is_one_draw(inner)
    # A change of batch size in mid-epoch is followed, unless ranks have agreed on the size or a
    # checkpoint holds batches that came out of order.
    followed = sampling.sampler if batched and size and shard.ranks == 1 and not beyond else None
    unknown, entrance = inner is None and sampling.seeded, Entrance()
    if own_place:
        reader, saved = own_place

        def begin_again() -> Iterator[Any]:
            snapshot.rewind()
            if unknown:
                return _seeded(sampler, progress.seed, snapshot, reader)
            return snapshot.follow(sampler)

    with sampling.sources().globals_kept() if resumes else nullcontext():
        if own_place:
            begun, entrance = reader.resume(saved, begin_again)
        elif resumes:
            snapshot.rewind()
        if size and not beyond and (one_draw or type(inner) is data.SequentialSampler):
            array = ArrayCursor(
                inner, size, sampling.drop_last, key, snapshot.note, shard, followed
            )
            array.batches_before = start // size // shard.ranks
            return array, mark_of(array.begin(start)) if resumes else None
        if begun is None:
            begun = (
                _seeded(sampler, progress.seed, snapshot) if unknown else snapshot.follow(sampler)
            )
        # torch's samplers draw on the default device, and the generator of `seed=` is the CPU's.
        # A default device is a function mode. torch 2.6's `get_default_device` misses a `with`.
        if sampling.seeded and inner is not None and function_modes():
            begun = each_within(torch.device("cpu"), begun)
        batches = as_batches(begun, batched)
        sharded = ShardedTasks(key, shard, start, sampling.drop_last, entrance)
        if not (resumes or sampling.shard):
            tasks = as_tasks(batches, key)
        else:
            tasks = sharded.samples(batches, size) if size else sharded.batches(batches)
    # This sampler draws from the user's generator as it goes, so it must not be read ahead.
    visible = shuffles and inner.generator is not None and not sampling.seeded
    tasks = _not_yet_handed(tasks, progress) if beyond else tasks
    reads_ahead = sampling.is_known and not visible
    if inner is None and (beyond or sampling.shard):
        reads_ahead = False
    # Batches need cutting again only if they are not read from the BatchSampler just when due.
    rebatches = (reads_ahead or resumes or sampling.shard) and not sampling.drop_last
    cursor = SamplerCursor(tasks, reads_ahead, followed if rebatches else None)
    cursor.batches_before = (start // size if size else sharded.batches_passed) // shard.ranks
    if reads_ahead and inner is None:
        # The last step moves the sampler's generator or its epoch, so it waits until it is due.
        cursor.early_limit = sampler.__len__() - cursor.batches_before - 1
    return cursor, mark_of(sharded.passed) if entrance.is_checked else None


def own_rank(sampler: Any) -> int | None:
    """The rank that a sharding sampler serves."""
    return _attribute(sampler, "rank", "process_index")


def _attribute(sampler: Any, *names: str) -> int | None:
    values = (getattr(each, "__dict__", {}).get(n) for each in chain_of(sampler) for n in names)
    return next((value for value in values if type(value) is int), None)


def _not_yet_handed(tasks: Iterator[Task], progress: Progress) -> Iterator[Task]:
    for task in tasks:
        if task.span.start in progress.resumed["beyond"]:
            progress.note_out_of_turn(task)
        else:
            yield task


def _seeded(
    sampler: Any, seed: int, snapshot: SamplerSnapshot, reader: SamplerReader | None = None
) -> Iterator[Any]:
    """Run an unknown sampler with the global generators seeded for each of its steps.

    `reader` numbers the steps of one that has resumed by its own state. The first after that has
    the seeds of step 0, as the sampler may draw its order again.
    """
    generators = Generators({})
    source = None
    end = object()
    for made in count():
        step = reader.steps if reader and made else made
        with generators:
            generators.seed(generators.seeds(seed, SAMPLER, range(step, step + 1))[0])
            if source is None:
                source = snapshot.follow(sampler)
            indices = next(source, end)
        if indices is end:
            return
        yield indices
