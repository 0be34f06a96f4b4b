"""The plain path: seed the generators, call the Dataset, collate. It defines every batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import repeat
from operator import is_
from typing import Any

from torch.utils.data import StackDataset, Subset, default_collate

from stoker.cache.cache import CacheClient
from stoker.cache.scope import CacheScope, current
from stoker.errors import add_note
from stoker.order.seeds import COLLATE, GETITEMS
from stoker.order.tasks import Task
from stoker.patches import patch_on
from stoker.plan import errors
from stoker.plan.errors import Skipped
from stoker.plan.seeding import Seeding
from stoker.ranges import stage

_UNSEEDED = nullcontext()


class EmptyBatch:
    """Stands in place of a batch whose samples were all skipped."""


class Abandoned(Exception):
    """Nobody wants this batch any more."""


@dataclass(frozen=True)
class Workload:
    """What a loader does to turn indices into a batch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    compile: bool = True
    skip_errors: bool = False
    seeded: bool = True  # False where the user has declared the code not random
    cache_client: CacheClient | None = None
    as_it_is: bool = False  # no whole-batch plan was found, so a worker looks for none
    index_type: type = int  # what the sampler is expected to give
    torch_rng: bool = False  # samples draw from the generators as they stand
    is_sent: bool = False  # batches go to a device, which may be sent bytes in place of floats
    # The generators that share a seed. A worker is told, as its copies may have drawn since.
    twins: Mapping[str, str] | None = None

    def is_same_as(self, other: "Workload") -> bool:
        return all(map(is_, vars(self).values(), vars(other).values()))


def takes_batches(dataset: Any) -> bool:
    """Whether a `__getitems__` does work of its own. torch's wrappers only pass indices on."""
    method = getattr(dataset, "__getitems__", None)
    if not method:
        return False
    function = getattr(method, "__func__", None)
    if function is Subset.__getitems__ and not patch_on(dataset, Subset):
        return takes_batches(dataset.dataset)
    is_stack = function is getattr(StackDataset, "__getitems__", None)
    if is_stack and not patch_on(dataset, StackDataset):
        parts = dataset.datasets
        return any(map(takes_batches, parts.values() if isinstance(parts, dict) else parts))
    return True


class PlainPath:
    """Loads a task's samples one by one, and collates them."""

    def __init__(
        self,
        work: Workload,
        collate: Callable[[Any], Any] | None = None,
        for_samples: Seeding | None = None,
        for_collate: Seeding | None = None,
    ) -> None:
        """Without a `Seeding`, that step draws from the generators as they stand."""
        self.skipped: list[Skipped] = []
        self.omit: frozenset[int] = frozenset()  # positions that have crashed a worker
        self.wanted: Callable[[], bool] | None = None  # asked before each sample
        self.current: Any = [-1]  # the position being loaded, to name in a hang or a crash
        self.dataset, self.seeding = work.dataset, for_samples
        self._work, self.for_collate = work, for_collate
        self._collate = collate or work.collate_fn
        self._puts_back = True
        # A StackDataset loads field by field, which shows in the order of torch's draws.
        as_torch = work.torch_rng and not work.skip_errors
        has_any = bool(getattr(work.dataset, "__getitems__", None))
        # Whether the Dataset takes a batch's indices in one call, so that it cannot be split.
        self.takes_batches = work.batched and (has_any if as_torch else takes_batches(work.dataset))
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._scope = CacheScope(self._work.cache_client, {})

    def forgo_isolation(self) -> None:
        """For a worker, where nothing else draws, and there is no state to put back."""
        self._puts_back = False

    def run(self, task: Task) -> Any:
        loaded = self.load(task)
        with stage("collate"):
            return self.collate(task, *loaded)

    def load(self, task: Task) -> tuple[Any, Any]:
        """The task's samples, and the indices of those that were not skipped."""
        outer, current.scope, seeding = current.scope, self._scope, self.seeding
        try:
            if seeding and seeding.unseeded and (loaded := self._load_watched(task, seeding)):
                return loaded
            with self._isolation(seeding):
                return self._load(task)
        finally:
            current.scope = outer

    def _load_watched(self, task: Task, seeding: Seeding) -> tuple[Any, Any] | None:
        """None if a sample drew from a generator that was thought to be out of its reach."""
        mark, skipped = seeding.mark(), len(self.skipped)
        try:
            with self._isolation(seeding):
                loaded = self._load(task)
        except Exception:
            if not seeding.undo_stray_draws(mark):
                raise
        else:
            if not seeding.undo_stray_draws(mark):
                return loaded
        del self.skipped[skipped:]
        return None

    def _isolation(self, seeding: Seeding | None) -> AbstractContextManager[None]:
        return seeding if seeding and self._puts_back and not seeding.is_idle else _UNSEEDED

    def _load(self, task: Task) -> tuple[Any, Any]:
        indices, dataset = task.index_list(), self.dataset
        forward = self._work.batched and getattr(dataset, "__getitems__", None)
        if self.takes_batches and not self.omit:
            try:
                self._seed_batch(task, GETITEMS, self.seeding)
                return self._load_batch(indices), indices
            except Exception as error:
                if not self._work.skip_errors:
                    add_note(error, f"Stoker: raised by __getitems__({indices!r:.200}).")
                    raise
        progress, wanted, omit, seeding = self.current, self.wanted, self.omit, self.seeding
        seeds: Iterator[None] = repeat(None)
        if seeding and not seeding.is_idle:
            seeds = seeding.for_samples(task, indices)
        samples, dropped = [], set()
        for index, position, _ in zip(indices, task.positions, seeds, strict=False):
            progress[0] = position
            if wanted and not wanted():
                raise Abandoned
            if omit and position in omit:
                dropped.add(position)
                continue
            try:
                sample = forward([index])[0] if forward else dataset[index]
                if sample is None and self._drops_none():
                    raise ValueError("the Dataset returned None")
                samples.append(sample)
            except Exception as error:
                if not self._work.skip_errors:
                    errors.name_sample(error, index, self._work.batched)
                    raise
                self.skipped.append(errors.skipped(error, index, position))
                dropped.add(position)
        if seeding and not dropped:
            seeding.check_twins()
        if dropped:
            kept = zip(indices, task.positions, strict=False)
            return samples or EmptyBatch, [index for index, at in kept if at not in dropped]
        return samples, indices

    def _load_batch(self, indices: Any) -> Any:
        return self.dataset.__getitems__(indices)

    def collate(self, task: Task, samples: Any, indices: Any) -> Any:
        if samples is EmptyBatch:
            return EmptyBatch
        try:
            with self._isolation(self.for_collate):
                self._seed_batch(task, COLLATE, self.for_collate)
                return self._collate(samples if self._work.batched else samples[0])
        except Exception as error:
            if self._work.collate_fn is default_collate and isinstance(samples, list):
                clearer = errors.collation_error(error, samples, list(indices))
                if clearer is not error:
                    raise clearer from error
            add_note(error, f"Stoker: raised while collating samples {indices!r:.200}.")
            raise

    def _drops_none(self) -> bool:
        return self._work.skip_errors and self._work.collate_fn is default_collate

    def _seed_batch(self, task: Task, purpose: int, seeding: Seeding | None) -> None:
        self.current[0] = -1
        if seeding and not seeding.is_idle:
            seeding.for_batch(task, purpose)
