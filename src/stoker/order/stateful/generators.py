"""The global generators that a checkpoint holds, so that its next epoch is repeated."""

import random
from typing import Any

import numpy as np
import torch

from stoker.notices import warn
from stoker.order.generators import GLOBALS, access_to, state_of
from stoker.order.plain_data import digest, flatten, revive
from stoker.order.snapshots import GLOBAL_NAMES, SamplerSources

# All three global generators are Mersenne Twisters, which make this many words at a time.
_BLOCK = 624
_MOST_BLOCKS = 2_000  # how far one state is followed in search of another
_AMBIGUOUS = (
    "The global generator is a little past the state that the checkpoint holds, so it decides this "
    "epoch's order. That is right if you have restored it. If not, call load_state_dict once the "
    "model is built, and use no more random numbers before that than the saved run did."
)
# torch's generator when a loader that had been saved in this process last began an epoch.
_at_later_epoch: dict[str, Any] = {}


def note_later_epoch() -> None:
    _at_later_epoch.update(SamplerSources(None, 1).capture())


class SavedGlobals:
    """The global generators of a checkpoint that was taken before its epoch's order was drawn.

    They stand in for the program's while that order is drawn. A generator that the program restores
    or reseeds itself is left to it: it then draws as in the unbroken run, and moves on as there.
    """

    def __init__(self, states: dict[str, Any]) -> None:
        self.states = states
        present = _present_states()
        self._at_load: dict[str, Any] | None = present
        self._seed_at_load = torch.initial_seed()
        self._ran_on = _has_run_on(states.get("torch"), present["torch"])

    def in_force(self) -> dict[str, Any]:
        """The states that the next epoch is to draw from, in place of the program's."""
        if self._at_load is None:
            return self.states
        present, generators = _present_states(), dict(zip(GLOBAL_NAMES, GLOBALS, strict=True))
        states = {}
        for name, saved in self.states.items():
            now, at_load = present[name], self._at_load[name]
            has_moved = digest(now) != digest(at_load)
            is_reseeded = has_moved and _is_just_seeded(generators[name])
            is_reseeded |= name == "torch" and torch.initial_seed() != self._seed_at_load
            is_restored = digest(saved) in (digest(now), digest(at_load))
            if not (is_reseeded or is_restored or _went_past(saved, at_load, now, self._ran_on)):
                states[name] = saved
        return states

    def stand_in(self) -> "StandIn | None":
        """At `iter()`. What it finds then holds for any further `iter()` of the same epoch."""
        self.states, self._at_load = self.in_force(), None
        return StandIn(self.states) if self.states else None


class StandIn:
    """Inside this context, global generators have other states. They go on from use to use."""

    def __init__(self, states: dict[str, Any]) -> None:
        sources = SamplerSources(None, shared=3)
        self._accessors = [access_to(sources.globals[name]) for name in states]
        with sources.globals_kept():
            sources.restore(states)
            self._other = [each.read() for each in self._accessors]
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._swap()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._swap()

    def _swap(self) -> None:
        present = [each.read() for each in self._accessors]
        for each, state in zip(self._accessors, self._other, strict=True):
            each.write(state)
        self._other = present


def _present_states() -> dict[str, Any]:
    return SamplerSources(None, 3).capture()


def _went_past(saved: Any, at_load: Any, now: Any, has_run_on: bool) -> bool:
    """Whether the program has restored the saved state or a later one, and may have drawn since."""
    if not _follows(now, saved):
        return False
    if not _follows(now, at_load):
        return True
    if not has_run_on:
        # It may also have got there by drawing alone.
        warn(_AMBIGUOUS)
    return not has_run_on


def _has_run_on(saved: Any, at_load: Any) -> bool:
    """Whether the process that saved torch's generator has run another epoch, and not rewound."""
    later = _at_later_epoch.get("torch")
    if saved is None or later is None or digest(later) == digest(at_load):
        return False
    return _follows(later, saved) and _follows(at_load, later)


def _is_just_seeded(generator: Any) -> bool:
    """Whether a global generator has drawn nothing since it was given a seed."""
    state = state_of(generator)
    if isinstance(generator, torch.Generator):
        return torch.equal(state, torch.Generator().manual_seed(torch.initial_seed()).get_state())
    if isinstance(generator, random.Random):
        # Seeding leaves this first word, and the position behind the last.
        return bool(state[1][0] == 1 << 31 and state[1][-1] == len(state[1]) - 1)
    if state["bit_generator"] != "MT19937":
        return False
    # Seeding with a number leaves that number as the first word.
    seeded = state_of(np.random.RandomState(state["state"]["key"][0]))
    return digest(flatten(seeded["state"])) == digest(flatten(state["state"]))


def _follows(later: Any, earlier: Any) -> bool:
    """Whether drawing from the state `earlier` soon leads to `later`. Both are flattened."""
    first, second = _twister(revive(earlier)), _twister(revive(later))
    if first is None or second is None:
        return False
    if np.array_equal(first[0], second[0]):
        return second[1] >= first[1]
    blocks = _next_blocks(first[0], _MOST_BLOCKS)[:, :4]
    return bool((blocks == _next_blocks(second[0], 1)[0, :4]).all(axis=1).any())


def _twister(state: Any) -> tuple[Any, int] | None:
    """A generator's words, and how many of them it has used."""
    if isinstance(state, dict):
        is_twister = state["bit_generator"] == "MT19937"
        return (state["state"]["key"], state["state"]["pos"]) if is_twister else None
    if len(state) == 3:
        return state[1][:_BLOCK], state[1][_BLOCK]
    # torch's has the seed, the count of words that are left, and the position; then the words.
    words = torch.as_tensor(state, device="cpu").numpy().view(np.uint64)
    return words[3 : 3 + _BLOCK], _BLOCK - int(words[1] & np.uint64(0xFFFFFFFF))


def _next_blocks(words: Any, count: int) -> Any:
    twister = np.random.MT19937(0)
    key = np.asarray(words, np.uint32)
    twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": _BLOCK}}
    return twister.random_raw((count, _BLOCK))
