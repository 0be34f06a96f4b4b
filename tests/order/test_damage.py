"""A damaged or edited checkpoint gets a clear error, and an intact one does not."""

import copy
import io
import json
import pickle
import random
import warnings
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import settings
from mutations import (
    KINDS,
    Bookmarked,
    Bookmarking,
    checkpoint_of,
    loader_of,
    mutations,
    without_checksum,
)
from support import assert_same, full_text, global_states, seed_all

from stoker import DataLoader
from stoker.order import schedule
from stoker.order.plain_data import digest
from stoker.state.compare import difference

FORMATS = Path(__file__).parents[1] / "formats"
ADVICE = "set_epoch|Upgrade Stoker|Give it the same|takes what a stoker.DataLoader's state_dict"


@cache
def real(name):
    return checkpoint_of(KINDS[name])


def resumed(name, state):
    seed_all(3)
    loader = KINDS[name].make()
    loader.load_state_dict(state)
    return list(loader)


@pytest.mark.parametrize("name", KINDS)
def test_every_change_is_refused_and_leaves_the_loader_as_it_was(name):
    def run(states):
        seed_all()
        first = next(batches := iter(loader := KINDS[name].make()))
        for state in states:
            with pytest.raises(ValueError, match=ADVICE):
                loader.load_state_dict(state)
        return first, loader.state_dict(), global_states(), list(batches)

    changed = [state for *_, state in mutations(real(name), random.Random(0))]
    assert len(changed) > 60
    assert_same(run(changed), run([]))


def is_possible(path, how):
    """Whether `state_dict()` could have given the changed checkpoint too."""
    in_generators = path[-1] in ("held", "generator", "dataset.rng") or path[-2:-1] == ("held",)
    return how in ("changed", "blanked") or "own" in path or in_generators


@pytest.mark.parametrize("name", [name for name in KINDS if "'s state" not in name])
def test_without_a_checksum_only_a_possible_value_goes_unnoticed(name):
    def outcome(state):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return resumed(name, state), {str(each.message)[:30] for each in caught}

    rng, old, loader = random.Random(0), without_checksum(real(name)), KINDS[name].make()
    changes, accepted = list(mutations(old, rng)), []
    for path, how, state in changes:
        try:
            loader.load_state_dict(state)
            accepted.append((path, how, state))
        except ValueError as error:
            assert "checkpoint" in str(error) or "load_state_dict takes" in str(error)
    assert len(accepted) < len(changes) / 3
    want, usual = outcome(old)
    # Starting workers is slow.
    count = settings().max_examples // (40 if loader.num_workers else 8)
    for path, how, state in rng.sample(accepted, min(count, len(accepted))):
        try:
            got, warned = outcome(state)
        except Exception as error:
            assert "checkpoint" in full_text(error), (path, how)
        else:
            assert is_possible(path, how) or warned - usual or not difference(got, want), path


def changed(state, path, value):
    part = state = copy.deepcopy(state)
    for name in path[:-1]:
        part = part[name]
    part[path[-1]] = value
    return state


READER = ("place", "streams", "readers", 0)


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("shuffled", ("place", "done"), "4", r"state\['place'\]\['done'\] is '4'.*type int"),
        ("shuffled", ("place", "done"), -1, "is -1, which is out of range"),
        ("shuffled", ("dataset",), {}, r"state\['dataset'\]\['class'\] is missing"),
        ("shuffled", ("place", "seed"), 1, "do not go together"),
        ("shuffled", ("place", "outset"), None, "the generator of its order is missing"),
        ("shuffled", ("place", "outset", "torch"), torch.zeros(3), "'torch' does not fit"),
        ("shuffled", ("place", "beyond"), [0], "do not lie ahead"),
        ("seed", ("epoch",), 2, "do not go together"),
        ("shard", ("place", "base_seed"), 2, "do not go together"),
        ("stream", (*READER, "batches"), 1, "ahead of its place"),
        ("stream", (*READER, "saved", "own"), {}, "the Dataset's state is missing"),
        ("stream in workers", READER[:-1], [None], "1 places in the Dataset, not 2"),
        ("torch's draws", ("format",), 1, "which format 1 does not"),
        ("torch's draws", ("draws", "generators", "<numpy>", "state", "pos"), 625, "position"),
    ],
)
def test_the_error_names_the_fault(name, path, value, message):
    loader, state = KINDS[name].make(), changed(without_checksum(real(name)), path, value)
    seed_all()
    before = loader.state_dict(), global_states()
    with pytest.raises(ValueError, match=f"checkpoint is damaged.*{message}.*set_epoch"):
        loader.load_state_dict(state)
    assert_same((loader.state_dict(), global_states()), before)


def saved_and_loaded(state, **options):
    torch.save(state, buffer := io.BytesIO())
    buffer.seek(0)
    return torch.load(buffer, weights_only=True, **options)


@pytest.mark.parametrize(
    "store",
    [
        lambda state: saved_and_loaded(state, map_location="cpu"),
        lambda state: pickle.loads(pickle.dumps(state)),
        lambda state: json.loads(json.dumps(state, sort_keys=True)),
        lambda state: {**state, "_iterator_finished": False},
    ],
)
@pytest.mark.parametrize("name", ["seed", "shuffled", "next epoch", "own sampler", "stream"])
def test_storing_is_no_damage(store, name):
    assert_same(resumed(name, store(real(name))), resumed(name, real(name)))


class ByShard(Bookmarked):
    def state_dict(self):
        return {"read": self.read, "offsets": {0: (3, 4), None: 1.5}}


def test_json_may_change_tuples_and_keys_in_a_streams_state():
    next(batches := iter(loader := loader_of(ByShard())))
    (again := loader_of(ByShard())).load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert_same(list(again), list(batches))


def sharded():
    return DataLoader(range(8), 2, shuffle=True, seed=0, shard="even", num_workers=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("written", [without_checksum, dict])
def test_torchs_distributed_checkpoint_loads_between_epochs(tmp_path, written):
    list(loader := sharded())
    dcp.save({"loader": written(loader.state_dict())}, checkpoint_id=tmp_path)
    dcp.load({"loader": (again := sharded())}, checkpoint_id=tmp_path)
    assert_same(list(again), list(loader))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_distributed_checkpoint_carries_the_next_order_and_a_samplers_state(tmp_path):
    def make():
        return loader_of(sampler=Bookmarking())

    list(loader := make())
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    want = list(loader)
    dcp.load({"loader": (again := make())}, checkpoint_id=tmp_path)
    assert_same(list(again), want)


def test_each_field_may_come_from_another_rank_between_epochs(monkeypatch):
    """So `torch.distributed.checkpoint` shares out the writing."""
    list(loader := sharded())
    first = loader.state_dict()
    monkeypatch.setattr(schedule, "world", lambda: (1, 2))
    second, want = loader.state_dict(), list(loader)
    assert first != second
    for name in first:
        (again := sharded()).load_state_dict({**first, name: second[name]})
        assert_same(list(again), want)


def test_a_change_after_loading_has_no_effect():
    loader, state = KINDS["shuffled"].make(), copy.deepcopy(real("shuffled"))
    loader.load_state_dict(state)
    state["place"]["done"] = 0
    state["place"]["outset"]["torch"].reverse()
    assert_same(list(loader), resumed("shuffled", real("shuffled")))


def odd_values():
    grid = torch.arange(6.0).view(2, 3)
    numbers = [None, True, 1, 1.0, -0.0, 0.0, float("nan"), 1 << 70, [1 << 70], [1], (2,), [True]]
    texts = ["1", "é\ud800", b"", b"1", {1: 2}, {"1": 3}, {(1, None): []}, np.str_("a")]
    tensors = [grid, grid.T, grid.view(3, 2), grid[0, 0], grid[:0], grid.bfloat16(), grid > 1]
    return [*numbers, *texts, *tensors, grid.to_sparse(), (grid * 1j).conj(), grid.numpy()]


class Odd(Bookmarked):
    def state_dict(self):
        return {**super().state_dict(), "odd": odd_values()}


def test_values_that_differ_have_other_checksums():
    values = [each for each in odd_values() if not isinstance(each, (np.ndarray, np.generic))]
    assert len({digest(each) for each in values}) == len(values)


SINCE_FORMAT_4 = ("next epoch", "sampler's state", "Dataset's state in workers")
PINNED = {
    "odd state": (lambda: loader_of(Odd()), 2),
    **{name: KINDS[name] for name in ("shuffled", "own sampler", "torch's draws")},
    **{name: KINDS[name] for name in SINCE_FORMAT_4},
}


def written_run(name):
    """`checkpoint-4.pt` holds this for each name."""
    make, taken = PINNED[name]
    seed_all()
    list(islice(batches := iter(loader := make()), taken))
    state = saved_and_loaded(loader.state_dict())
    return {"state": state, "rest": list(batches if taken else loader)}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", PINNED)
def test_formats_3_and_4_open_as_they_were_stored_and_as_they_are_written(name):
    runs = [(4, written_run(name))]
    for version in (4,) if name in SINCE_FORMAT_4 else (3, 4):
        stored = torch.load(FORMATS / f"checkpoint-{version}.pt", weights_only=True)
        runs.append((version, stored[name]))
    for version, run in runs:
        seed_all(9)
        assert run["state"]["format"] == version
        (loader := PINNED[name][0]()).load_state_dict(run["state"])
        assert_same(list(loader), run["rest"])


def test_a_change_to_format_3_is_refused():
    state = torch.load(FORMATS / "checkpoint-3.pt", weights_only=True)["own sampler"]["state"]
    loader = KINDS["own sampler"].make()
    for *_, mutated in mutations(state, random.Random(0)):
        with pytest.raises(ValueError, match=ADVICE):
            loader.load_state_dict(mutated)
