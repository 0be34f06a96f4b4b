"""The format of `state_dict()`, and whether a checkpoint fits a loader.

Its "place" is where an unfinished epoch stands, or None between epochs: see `Progress.place`.
"own" has what the user's sampler and Dataset save, and the generators that the next order is to be
drawn from.
`damage.SCHEMAS` lists the fields of each format.
"""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

from torch.utils.data import IterableDataset

from stoker.notices import warn
from stoker.order import damage
from stoker.order.snapshots import SamplerSources
from stoker.order.stateful.samplers import without_place
from stoker.order.streams import batches_to_replay, carried_over
from stoker.order.torch_draws import with_globals

FORMAT = max(damage.SCHEMAS)


def length_of(dataset: Any) -> int | None:
    # A stream's length may depend on the rank, and asking for it may read all of it.
    if not isinstance(dataset, IterableDataset):
        with suppress(TypeError, NotImplementedError):
            return len(dataset)
    return None


def describe(dataset: Any) -> dict[str, Any]:
    return {"class": type(dataset).__name__, "length": length_of(dataset)}


def read(state: Any) -> dict[str, Any]:
    """A checked copy, which later changes to the user's own cannot reach."""
    names = state.keys() if isinstance(state, Mapping) else set()
    if not names & {"format", "place"}:
        raise ValueError(
            f"load_state_dict takes what a stoker.DataLoader's state_dict() gave, but got "
            f"{list(state) if isinstance(state, Mapping) else state!r:.200}."
        )
    version = state.get("format")
    if type(version) is int and version > FORMAT:
        raise ValueError(
            f"This checkpoint has format {version}, and this version of Stoker reads up to "
            f"format {FORMAT}. Upgrade Stoker."
        )
    if type(version) is not int or version not in damage.SCHEMAS:
        raise damage.damaged(
            f"its format is {version!r:.50}, and load_state_dict takes what a stoker.DataLoader's "
            "state_dict() gave"
        )
    fields = damage.without_checksum(state)
    return deepcopy({name: fields[name] for name in damage.SCHEMAS[FORMAT]})


def check_generators(
    state: Mapping[str, Any], sampler: Any, generator: Any, held: Mapping[str, Any]
) -> None:
    """Whether the loader's generators take their saved states. `held` are the Dataset's."""
    place, draws = state["place"], state["draws"]
    of_order = [state["held"], place and place["outset"]]
    of_order += [state["own"]["globals"]]
    readers = place["streams"]["readers"] if place and place["streams"] else []
    of_order += [each["saved"]["generators"] for each in readers if each and each["saved"]]
    for states in filter(None, of_order):
        damage.check_generators(states, SamplerSources(sampler, 3, generator).generators)
    if draws:
        of_workers = draws["workers"]["states"] if draws["workers"] else []
        for states in filter(None, [draws["generators"], *of_workers]):
            damage.check_generators(states, with_globals(held))


def check_origin(state: Mapping[str, Any], dataset: Any, seed: int | None) -> None:
    theirs, ours = state["dataset"], describe(dataset)
    if theirs != ours:
        raise ValueError(
            f"This checkpoint is from another Dataset: {_in_words(theirs)}, where the loader has "
            f"{_in_words(ours)}. To go on with other data, call loader.set_epoch({state['epoch']}) "
            "in place of load_state_dict."
        )
    if state["seed"] != seed:
        raise ValueError(
            f"This checkpoint was saved with seed={state['seed']}, but the loader has seed={seed}. "
            "Give it the same."
        )


def at_the_start_of(epoch: int, state: Mapping[str, Any], dataset: Any) -> dict[str, Any]:
    """The checkpoint, without what was left of its own epoch."""
    carried = carried_over(state["place"]["streams"]) if state["place"] else state["carried"]
    sampler = state["own"]["sampler"]
    own = {**state["own"], "sampler": sampler and without_place(sampler)}
    if state["dataset"]["class"] != type(dataset).__name__:
        # Lightning may have been given other data for the new epoch.
        own["dataset"] = own["workers"] = None
    return {**state, "epoch": epoch, "place": None, "carried": carried, "own": own}


def fitted(place: dict[str, Any], layout: dict[str, Any]) -> dict[str, Any]:
    """Check that the loader can resume at this place, which another rank may have saved."""

    def require(name: str, what: str, fix: str = "Give the loader the same") -> None:
        if place[name] != layout[name]:
            raise ValueError(
                f"This checkpoint is from the middle of an epoch with {what} {place[name]!r}, but "
                f"the loader has {layout[name]!r}. {fix}, or skip the rest of that epoch by giving "
                "loader.set_epoch() the next one's number."
            )

    require("order", "the sampler")
    require("sharded", "sharding set to")
    if not layout["sharded"]:
        require("ranks", "a rank count of", "Without shard=, resume on as many ranks")
    if place["beyond"]:
        for name in ("rank", "ranks", "batch_size"):
            require(name, f"in_order=False and {name}")
    if place["streams"]:
        require("readers", "an IterableDataset and a worker count of")
        require("batch_size", "an IterableDataset and a batch size of")
    if place["rank"] != layout["rank"] and not layout["sharded"]:
        place = _from_another_rank(place, layout)
    if place["streams"] and (count := batches_to_replay(place["streams"])):
        warn(
            f"Resuming an IterableDataset by reading {count:,} batches again and dropping them. "
            "That is exact only if it gives the same samples as before. To skip that reading, give "
            "it state_dict() and load_state_dict() methods."
        )
    return place


def _from_another_rank(place: dict[str, Any], layout: dict[str, Any]) -> dict[str, Any]:
    """Only the number of batches carries over, and the order if the sampler knows its rank."""
    if layout["ranked"]:
        return {**place, "mark": ""}
    warn(
        f"Rank {layout['rank']} is resuming from rank {place['rank']}'s checkpoint, without "
        "shard=. It skips as many batches, of an order that may not be the one it had. Save "
        "state_dict() on each rank."
    )
    streams = place["streams"] and {
        **place["streams"],
        "readers": [
            p and {**p, "saved": None, "ended": False} for p in place["streams"]["readers"]
        ],
    }
    return {**place, "mark": "", "outset": None, "streams": streams}


def _in_words(described: dict[str, Any]) -> str:
    length = "" if described["length"] is None else f" of {described['length']:,} samples"
    return f"a {described['class']!r}{length}"
