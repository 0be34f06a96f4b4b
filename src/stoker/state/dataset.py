"""The walk of one Dataset. Its loaders share it, and it is repeated when the Dataset changes."""

import weakref
from bisect import bisect_right
from functools import cached_property
from typing import Any

from torch.utils.data import ConcatDataset, Subset, default_collate, default_convert

from stoker.state.draws import rng_ids_in
from stoker.state.reach import Reach
from stoker.state.snapshot import Snapshot
from stoker.state.walk import walk

# Keyed by ids, which is safe as a state keeps its Dataset and collate_fn alive.
_states: "weakref.WeakValueDictionary[tuple[int, int], DatasetState]" = (
    weakref.WeakValueDictionary()
)


class DatasetState:
    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self.dataset, self._collate_fn = dataset, collate_fn
        self.version = 0  # counts the changes that `refresh` has found
        self._walk()

    @staticmethod
    def of(dataset: Any, collate_fn: Any) -> "DatasetState":
        """The shared state for these two, brought up to date."""
        if collate_fn is default_collate or collate_fn is default_convert:
            collate_fn = None
        key = (id(dataset), id(collate_fn))
        if (state := _states.get(key)) is None:
            state = _states[key] = DatasetState(dataset, collate_fn)
        else:
            state.refresh()
        return state

    def refresh(self) -> None:
        if self.snapshot.rebound() or type(self.dataset) is not self._class:
            self.version += 1
            if type(self.dataset) is not self._class or not self.snapshot.take_in_atoms():
                self._walk()

    @cached_property
    def sample_reach(self) -> Reach:
        """What a sample can reach, which leaves out what only `collate_fn` can."""
        return self.reach if self._collate_fn is None else walk(dataset=self.dataset)

    @cached_property
    def sample_rng_ids(self) -> frozenset[int]:
        return rng_ids_in(self.sample_reach)

    @cached_property
    def rng_ids(self) -> frozenset[int]:
        """The global generators that a sample or `collate_fn` can draw from."""
        return rng_ids_in(self.reach)

    @cached_property
    def sample_generators(self) -> list[str]:
        """The paths of the held generators that some sample can reach."""
        return self._paths_in(self.sample_reach)

    def generators_of_sample(self, index: Any) -> list[str]:
        """Under a ConcatDataset, a sample reaches only what its own part does."""
        part, _ = part_with(self.dataset, index)
        if part is self.dataset:
            return self.sample_generators
        if id(part) not in self._by_part:
            found = walk(home=type(self.dataset).__module__, part=part)
            self._by_part[id(part)] = self._paths_in(found)
        return self._by_part[id(part)]

    def _paths_in(self, reach: Reach) -> list[str]:
        paths = (self._paths.get(id(each)) for each in reach.generators.values())
        return [path for path in paths if path]

    def _walk(self) -> None:
        self._class = type(self.dataset)
        self.reach = walk(dataset=self.dataset, collate_fn=self._collate_fn)
        self.snapshot = Snapshot(self.reach, arrays=False)
        self._paths = {id(each): path for path, each in self.reach.generators.items()}
        self._by_part: dict[int, list[str]] = {}
        for name in ("sample_reach", "sample_rng_ids", "rng_ids", "sample_generators"):
            vars(self).pop(name, None)


def part_with(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The innermost Dataset that torch's wrappers pass this index on to, and its own index."""
    try:
        while type(dataset) in (Subset, ConcatDataset):
            if type(dataset) is Subset:
                dataset, index = dataset.dataset, dataset.indices[index]
            else:
                ends = dataset.cumulative_sizes
                index = int(index) + (ends[-1] if index < 0 else 0)
                number = bisect_right(ends, index)
                dataset, index = dataset.datasets[number], index - (number and ends[number - 1])
    except (TypeError, ValueError, LookupError, RuntimeError):
        # A bad index is reported when its sample is loaded.
        pass
    return dataset, index
