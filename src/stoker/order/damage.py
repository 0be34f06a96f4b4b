"""Finds damage in a checkpoint: by its checksum, and in older formats by its fields alone."""

import re
from collections.abc import Mapping
from numbers import Integral
from reprlib import repr as brief
from typing import Any, NamedTuple

import torch

from stoker.order.generators import assign, save, state_of
from stoker.order.plain_data import digest, flatten, revive
from stoker.order.seeds import epoch_seed
from stoker.order.snapshots import GLOBAL_NAMES
from stoker.order.torch_draws import with_globals


class Maybe(NamedTuple):
    """In a schema: this, or None."""

    schema: Any


# A schema is a type, a range of integers, a list of one schema for all items, or a dict of fields.
_COUNT = _SEED = range(1 << 63)
_READER = {
    "batches": _COUNT,
    "ended": bool,
    "saved": Maybe({"batches": _COUNT, "own": dict, "generators": dict}),
}
_PLACE = {
    "order": str,
    "batch_size": Maybe(_COUNT),
    "sharded": bool,
    "even": bool,
    "ranked": bool,
    "rank": int,
    "ranks": int,
    "readers": _COUNT,
    "told": [int],
    "seed": _SEED,
    "base_seed": _SEED,
    "outset": Maybe(dict),
    "done": _COUNT,
    "mark": str,
    "beyond": [_COUNT],
    "streams": Maybe({"readers": [Maybe(_READER)], "turn": _COUNT}),
}
_FIELDS = {
    "format": int,
    "dataset": {"class": str, "length": Maybe(_COUNT)},
    "seed": Maybe(int),
    "epoch": int,
    "persistent_seed": Maybe(_SEED),
    "rank": _COUNT,
    "held": dict,
    "place": Maybe(_PLACE),
    "carried": Maybe(_READER),
}
_DRAWS = {
    "generators": dict,
    "workers": Maybe({"states": [Maybe(dict)], "turn": _COUNT}),
    "lost": [str],
}
_SAMPLER = {
    "class": str,
    "start": dict,  # its state before the epoch
    "broken_off": bool,  # that state is from the middle of an earlier epoch
    "place": Maybe(
        {
            "position": _COUNT,  # it may lie before the loader's place
            "steps": _COUNT,
            "ended": bool,
            "state": dict,
            "moves": Maybe(bool),
            "draws": bool,
            "drawn": dict,
            "first": str,
            "head": list,
        }
    ),
}
_OWN = {
    "globals": Maybe(dict),
    "sampler": Maybe(_SAMPLER),
    "dataset": Maybe(dict),
    "workers": Maybe([Maybe(dict)]),
}
SCHEMAS: dict[int, dict[str, Any]] = {
    1: _FIELDS,
    2: {**_FIELDS, "draws": _DRAWS},
    3: {**_FIELDS, "draws": Maybe(_DRAWS)},  # once `without_checksum` has taken that out
    4: {**_FIELDS, "draws": Maybe(_DRAWS), "own": _OWN},  # likewise
}
_MT19937_WORDS = 624
_RANK_AND_CHECKSUM = re.compile(r"([0-9]{1,18}):(.*)")


def damaged(fault: str) -> ValueError:
    return ValueError(
        f"This checkpoint is damaged or has been edited: {fault}. Load an unchanged one, or call "
        "loader.set_epoch(epoch) in place of load_state_dict to begin an epoch anew."
    )


def with_checksum(state: dict[str, Any]) -> dict[str, Any]:
    """The checksum and "own" share the rank's field, because of `torch.distributed.checkpoint`.

    That takes each field from a rank of its own choice, but keeps a tuple whole. It also loads only
    what has every field of a new loader's state, so there must be none that format 1 lacks.
    """
    fields = {name: state[name] for name in _FIELDS}
    draws = {"draws": state["draws"]} if state["draws"] else {}
    return {**fields, **draws, "rank": (state["rank"], _checksum_of(state), state["own"])}


def without_checksum(state: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of an intact checkpoint of a known format."""
    version, fields = state["format"], {"draws": None, **state}
    fields["own"] = dict.fromkeys(_OWN)
    if version >= 3:
        fields["rank"], checksum, fields["own"] = _parts_of_rank(state)
        if checksum != _checksum_of(fields):
            _check_schema(fields, SCHEMAS[version], "state")
            raise damaged("its contents do not match its checksum")
        return fields
    _check_schema(state, SCHEMAS[version], "state")
    if version == 1 and "draws" in state:
        raise damaged("it has state['draws'], which format 1 does not")
    _check_consistent(state)
    return fields


def _parts_of_rank(state: Mapping[str, Any]) -> tuple[Any, ...]:
    field = state.get("rank")
    if state["format"] > 3 and isinstance(field, (tuple, list)) and len(field) == 3:
        _check_schema(field[1], str, "its checksum")
        return tuple(field)
    if state["format"] == 3 and (parts := _RANK_AND_CHECKSUM.fullmatch(str(field))):
        return int(parts[1]), parts[2], dict.fromkeys(_OWN)
    raise damaged("its checksum is missing")


def _checksum_of(state: Mapping[str, Any]) -> str:
    """Of Stoker's own fields only, as Accelerate adds one."""
    return digest({name: state[name] for name in SCHEMAS[state["format"]] if name in state})


def check_generators(states: Mapping[str, Any], generators: Mapping[str, Any]) -> None:
    """Give each generator its saved state on trial, and put it back."""
    for name in sorted(states.keys() & generators.keys()):
        generator, state = generators[name], states[name]
        restore = save(generator)
        try:
            _try_state(generator, state)
        except Exception as error:
            raise ValueError(
                f"This checkpoint is damaged, or from a loader with other generators: its state "
                f"for {name!r} does not fit a {type(generator).__name__} ({error}). Load an "
                "unchanged one into a loader like the one that saved it, or call "
                "loader.set_epoch(epoch) in place of load_state_dict to begin an epoch anew."
            ) from error
        finally:
            restore()
    for name, epoch in states.items():
        if str(name).endswith(":epoch"):
            _check_schema(epoch, int, f"the sampler's {name!r}")


def _try_state(generator: Any, state: Any) -> None:
    assign(generator, revive(state))
    if isinstance(generator, torch.Generator):
        return
    # NumPy and Python make up for missing parts, and convert those of other types.
    taken = state_of(generator)
    spare = getattr(generator, "gauss_next", None)  # Python takes anything for it
    if digest(flatten(taken)) != digest(flatten(revive(state))) or not isinstance(
        spare, float | None
    ):
        raise ValueError("a part is missing or of another type")
    is_mt19937 = isinstance(taken, dict) and taken.get("bit_generator") == "MT19937"
    if is_mt19937 and not 0 <= taken["state"]["pos"] <= _MT19937_WORDS:
        raise ValueError("its position is out of range")  # NumPy would read outside its memory


def _check_schema(value: Any, schema: Any, path: str) -> None:
    if isinstance(schema, Maybe):
        if value is not None:
            _check_schema(value, schema.schema, path)
    elif isinstance(schema, dict):
        _check_schema(value, dict, path)
        for name, part in schema.items():
            if name not in value:
                raise damaged(f"{path}[{name!r}] is missing")
            _check_schema(value[name], part, f"{path}[{name!r}]")
    elif isinstance(schema, list):
        _check_schema(value, list, path)
        for number, item in enumerate(value):
            _check_schema(item, schema[0], f"{path}[{number}]")
    elif isinstance(schema, range):
        _check_schema(value, int, path)
        if int(value) not in schema:
            raise damaged(f"{path} is {brief(value)}, which is out of range")
    else:
        is_int = isinstance(value, Integral) and not isinstance(value, bool)
        if not (is_int if schema is int else isinstance(value, schema)):
            raise damaged(f"{path} is {brief(value)}, and should be of type {schema.__name__}")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise damaged(fault)


def _check_consistent(state: Mapping[str, Any]) -> None:
    """What one field says of another, which is all there is to go by without a checksum."""
    place, draws = state["place"], state.get("draws")
    if place and place["readers"]:
        _check_streams(place)
    elif place:
        _check_order(state, place)
    if state["carried"]:
        _require(state["carried"]["saved"], "the Dataset's state is missing")
        _check_reader(state["carried"])
    if draws:
        workers = draws["workers"] or {"states": [], "turn": 0}
        _require(workers["turn"] <= len(workers["states"]), "it is a missing worker's turn")
        for states in (draws["generators"], *workers["states"]):
            is_whole = states is None or with_globals({}).keys() <= states.keys()
            _require(is_whole, "a generator is missing")


def _check_order(state: Mapping[str, Any], place: Mapping[str, Any]) -> None:
    seed, base_seed, epoch = place["seed"], place["base_seed"], int(state["epoch"])
    disagree = "its seeds and its epoch's number do not go together"
    if state["seed"] is not None:
        _require(seed == base_seed == epoch_seed(state["seed"], epoch), disagree)
    elif not (place["sharded"] and state.get("draws")):  # there, each rank has its own base seed
        _require(seed in (base_seed, epoch_seed(base_seed, epoch)), disagree)
        _require(state["persistent_seed"] in (None, base_seed), disagree)
    has_drawn = place["outset"] is not None or (place["done"] and place["order"] == "RandomSampler")
    if has_drawn and state["seed"] is None and not place["sharded"]:
        _require("torch" in (place["outset"] or ()), "the generator of its order is missing")
    _require(place["streams"] is None, "it has a place in an IterableDataset, but is not from one")
    beyond = place["beyond"]
    is_ahead = beyond == sorted(set(beyond)) and min(beyond, default=place["done"]) >= place["done"]
    _require(is_ahead, "the batches that came early do not lie ahead of its place")


def _check_streams(place: Mapping[str, Any]) -> None:
    _require(place["streams"], "its place in the IterableDataset is missing")
    readers = place["streams"]["readers"]
    # A DataPipe has no seed of Stoker's, and one place for all of its workers.
    count = 1 if place["seed"] == 0 else place["readers"]
    _require(len(readers) == count, f"it has {len(readers)} places in the Dataset, not {count}")
    _require(place["streams"]["turn"] <= count, "it is a missing worker's turn")
    for reader in filter(None, readers):
        _check_reader(reader)


def _check_reader(reader: Mapping[str, Any]) -> None:
    if not (saved := reader["saved"]):
        return
    own = saved["own"]
    _require(saved["batches"] <= reader["batches"], "the Dataset's state is ahead of its place")
    is_whole = own.keys() <= {"dataset", "iterator"} and (own or not saved["batches"])
    _require(is_whole, "the Dataset's state is missing")
    _require(saved["generators"].keys() in (set(), set(GLOBAL_NAMES)), "a generator is missing")
    try:
        revive(own)
    except (TypeError, ValueError, IndexError) as error:
        raise damaged(f"an array in the Dataset's state cannot be read ({error})") from error
