"""What a checkpoint holds beside its place, from `load_state_dict` until the first batch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from stoker.notices import warn
from stoker.order.ranks import world
from stoker.order.samplers import Sampling
from stoker.order.snapshots import told_epochs
from stoker.order.stateful import samplers
from stoker.order.stateful.datasets import LoadedCopies
from stoker.order.stateful.generators import SavedGlobals


@dataclass(frozen=True)
class LoadedStates:
    globals: SavedGlobals | None
    sampler: dict[str, Any] | None
    copies: LoadedCopies | None

    @staticmethod
    def load(state: Mapping[str, Any], sampling: Sampling, is_own_rank: bool) -> "LoadedStates":
        """Between epochs the sampler is loaded at once, as the program may call `set_epoch`."""
        own = state["own"]
        sampler = own["sampler"]
        if sampler and not samplers.fits(sampler, sampling.sampler):
            sampler = None
        if sampler and not sampler["place"]:
            samplers.load_start(sampler, sampling.sampler)
        # Another rank's would keep this rank's generators from moving on as they did.
        drawn_from = SavedGlobals(own["globals"]) if own["globals"] and is_own_rank else None
        workers = own["workers"]
        copies = LoadedCopies(sampling.dataset, workers, own["dataset"]) if workers else None
        return LoadedStates(drawn_from, sampler, copies)

    def for_another_epoch(self) -> "LoadedStates":
        return replace(self, globals=None)

    def sampler_for(self, sampler: Any, resumes: bool, was_read: bool) -> dict[str, Any] | None:
        """The sampler's saved state, at `iter()`. Unless the epoch `resumes`, it has no place.

        `was_read` is true if an earlier `iter()`, which gave no batch, has moved the sampler.
        """
        saved = self.sampler
        if not saved or (resumes if saved["place"] else not was_read):
            return saved
        saved, told = samplers.without_place(saved), told_epochs(sampler)
        samplers.load_start(saved, sampler)
        for each, epoch in told:
            each.epoch = epoch
        return saved


def for_this_rank(state: dict[str, Any], is_sharded: bool) -> dict[str, Any]:
    """The checkpoint, without the states that another rank has saved for its own share."""
    own, rank = state["own"], world()[0]
    if is_sharded or state["rank"] == rank:
        return state
    if own["sampler"] or own["dataset"]:
        warn(
            f"Rank {rank} is resuming from rank {state['rank']}'s checkpoint, without shard=, so "
            f"the state of its {'sampler' if own['sampler'] else 'Dataset'} is not restored. Save "
            "the loader's state_dict() on each rank."
        )
    return {**state, "own": dict.fromkeys(own)}
