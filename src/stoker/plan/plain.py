"""The plain path: seed the generators, call the Dataset, collate. It defines every batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from torch.utils.data import StackDataset, Subset, default_collate

from stoker.memory.cache import Shelf
from stoker.order.generators import Generators
from stoker.order.seeds import COLLATE, GETITEMS
from stoker.order.tasks import Task
from stoker.plan import errors
from stoker.plan.errors import Skipped
from stoker.plan.files.scope import Scope, current
from stoker.plan.seeding import seeded_in_turn
from stoker.ranges import stage
from stoker.stock import patch_on


class Nothing:
    """Stands in place of a batch whose samples were all skipped."""


class Abandoned(Exception):
    """Nobody wants this batch any more."""


@dataclass(frozen=True)
class Work:
    """What a loader does to turn indices into a batch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    compile: bool = True
    skip_errors: bool = False
    seeded: bool = True  # False where the user has declared the code not random
    shelf: Shelf | None = None
    as_it_is: bool = False  # planning has been found to gain nothing, so a worker skips it
    index_type: type = int  # what the sampler is expected to give


def takes_batches(dataset: Any) -> bool:
    """Whether a `__getitems__` does work of its own. torch's wrappers only pass indices on."""
    method = getattr(dataset, "__getitems__", None)
    if not method:
        return False
    function = getattr(method, "__func__", None)
    if function is Subset.__getitems__ and not patch_on(dataset, Subset):
        return takes_batches(dataset.dataset)
    if function is getattr(StackDataset, "__getitems__", None) and not patch_on(
        dataset, StackDataset
    ):
        parts = dataset.datasets
        return any(map(takes_batches, parts.values() if isinstance(parts, dict) else parts))
    return True


class PlainPath:
    def __init__(
        self,
        work: Work,
        held: Mapping[str, Any],
        collate: Callable[[Any], Any] | None = None,
        samples_draw: bool = True,
        collate_draws: bool = True,
    ) -> None:
        self.skipped: list[Skipped] = []
        self.omit: frozenset[int] = frozenset()
        self.wanted: Callable[[], bool] | None = None
        self.current: Any = [-1]  # the position being loaded, for whoever names a hang or a crash
        self._work, self._scope = work, Scope(work.shelf, {})
        self.dataset = work.dataset
        self._collate = collate or work.collate_fn
        self._generators = Generators(held)
        self._seed_samples = work.seeded and samples_draw
        self._seed_collate = work.seeded and collate_draws
        self.isolation: AbstractContextManager[None] = nullcontext()
        if self._seed_samples or self._seed_collate:
            self.isolation = self._generators
        self.whole = work.batched and takes_batches(work.dataset)

    def forgo_isolation(self) -> None:
        self.isolation = nullcontext()

    def run(self, task: Task) -> Any:
        with self.isolation:
            loaded = self.load(task)
            with stage("collate"):
                return self.collate(task, *loaded)

    def load(self, task: Task) -> tuple[Any, Any]:
        """The task's samples, and the indices of those that were not skipped."""
        outer, current.scope = current.scope, self._scope
        try:
            return self._load(task)
        finally:
            current.scope = outer

    def _load(self, task: Task) -> tuple[Any, Any]:
        indices, dataset = task.index_list(), self._work.dataset
        if self.whole and not self.omit:
            try:
                self._seed_batch(task, GETITEMS, self._seed_samples)
                return dataset.__getitems__(indices), indices
            except Exception as error:
                if not self._work.skip_errors:
                    errors.add_note(error, f"Stoker: raised by __getitems__({indices!r:.200}).")
                    raise
        forward = self._work.batched and getattr(dataset, "__getitems__", None)
        board, positions = self.current, task.positions
        seeding: Iterator[None] = repeat(None)
        if self._seed_samples:
            seeding = seeded_in_turn(self._generators, task.key, positions, self._work.compile)
        samples, dropped = [], set()
        for number, (index, _) in enumerate(zip(indices, seeding, strict=False)):
            board[0] = position = positions[number]
            if self.wanted and not self.wanted():
                raise Abandoned
            if position in self.omit:
                dropped.add(number)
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
                dropped.add(number)
        if dropped:
            return samples or Nothing, [i for n, i in enumerate(indices) if n not in dropped]
        return samples, indices

    def collate(self, task: Task, samples: Any, indices: Any) -> Any:
        if samples is Nothing:
            return Nothing
        self._seed_batch(task, COLLATE, self._seed_collate)
        try:
            return self._collate(samples if self._work.batched else samples[0])
        except Exception as error:
            if self._work.collate_fn is default_collate and isinstance(samples, list):
                clearer = errors.collation_error(error, samples, list(indices))
                if clearer is not error:
                    raise clearer from error
            errors.add_note(error, f"Stoker: raised while collating samples {indices!r:.200}.")
            raise

    def _drops_none(self) -> bool:
        return self._work.skip_errors and self._work.collate_fn is default_collate

    def _seed_batch(self, task: Task, purpose: int, needed: bool) -> None:
        self.current[0] = -1
        if needed:
            first = range(task.positions.start, task.positions.start + 1)
            self._generators.seed(self._generators.seeds(task.key, purpose, first)[0])
