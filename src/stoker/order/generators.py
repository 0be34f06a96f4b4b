"""Seeds random generators for a sample, and puts them back as they were."""

import ctypes
import random
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from stoker.order.seeds import NUMPY, PYTHON, TORCH, SeedTable, lane_of

KINDS = (torch.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
GLOBALS: tuple[Any, ...] = (
    torch.default_generator,
    np.random.mtrand._rand,
    random._inst,  # type: ignore[attr-defined]
)

Restore = Callable[[], object]

# The C half of `random.seed`: the same stream for an int, a tenth cheaper.
_seed_python = random.Random.__mro__[1].seed  # type: ignore[attr-defined]
_PCG_SPREAD = 0x2360ED051FC65DA44385DF649FCCF645
_PCG_INCREMENT = 0x5851F42D4C957F2D14057B7EF767814F
_TWISTER_BYTES = 625 * 4


class Generators:
    """The three global generators, and those that the user's objects hold, by path.

    Use it as a context manager: on exit every generator is as it was on entry.
    """

    def __init__(self, held: Mapping[str, Any]) -> None:
        self._all = (*GLOBALS, *held.values())
        self._lanes = (TORCH, NUMPY, PYTHON, *map(lane_of, held))
        self._seed_held = [_seeder(generator) for generator in held.values()]
        self.holds = bool(held)
        self._tables: dict[int, SeedTable] = {}
        self._saved: list[Restore] = []

    def table(self, key: int, purpose: int) -> SeedTable:
        table = self._tables.get(purpose)
        if table is None or table.key != key:
            table = self._tables[purpose] = SeedTable(key, purpose, self._lanes)
        return table

    def seeds(self, key: int, purpose: int, positions: range) -> list[list[int]]:
        """For each position, the argument of `seed`."""
        return self.table(key, purpose).at(positions).T.tolist()  # type: ignore[no-any-return]

    def seed(self, seeds: Sequence[int]) -> None:
        for_torch, for_numpy, for_python = GLOBALS
        for_torch.manual_seed(seeds[0])
        for_numpy.seed(seeds[1])
        _seed_python(for_python, seeds[2])
        for_python.gauss_next = None
        if self.holds:
            self.seed_held(seeds[3:])

    def seed_held(self, seeds: Sequence[int]) -> None:
        for seed_one, seed in zip(self._seed_held, seeds, strict=True):
            seed_one(seed)

    def snapshot(self) -> Restore:
        """Return a function that puts every generator back in its present state."""
        restores = [save(generator) for generator in self._all]
        return lambda: [restore() for restore in restores]

    def states(self) -> list[Any]:
        """The generators' states, for comparing."""
        return [state_of(generator) for generator in self._all]

    def __enter__(self) -> None:
        self._saved.append(self.snapshot())

    def __exit__(self, *_: object) -> None:
        self._saved.pop()()


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def assign(generator: Any, state: Any) -> None:
    """Undoes `state_of`."""
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def save(generator: Any) -> Restore:
    """Return a function that puts the generator back in its present state."""
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return _save_random_state(generator)
    if isinstance(generator, np.random.BitGenerator):
        return partial(setattr, generator, "state", generator.state)
    return partial(generator.set_state, generator.get_state())


def _save_random_state(generator: np.random.RandomState) -> Restore:
    # NumPy's get_state and set_state take 160 µs together; copying the words takes 3.
    memory = twister_memory(generator._bit_generator)
    if memory is not None:
        words = memory.raw
        restore_words = partial(setattr, memory, "raw", words)
        # The rest of the state is one spare normal. Drawing it is the only cheap way to see it.
        spare = generator.standard_normal()
        had_spare = memory.raw == words
        if not had_spare:
            generator.standard_normal()
            restore_words()

            def restore() -> None:
                generator.seed(0)
                restore_words()

            return restore
        key = np.frombuffer(words, np.uint32).tolist()
        state: Any = ("MT19937", key[:-1], key[-1], 1, spare)
        generator.set_state(state)
    else:
        state = generator.get_state(legacy=False)
    return partial(generator.set_state, state)


@lru_cache(maxsize=64)
def twister_memory(bits: Any) -> "ctypes.Array[ctypes.c_char] | None":
    """The words and the cursor of a Mersenne Twister, if they lie where they are expected."""
    if type(bits) is not np.random.MT19937:
        return None
    memory = (ctypes.c_char * _TWISTER_BYTES).from_address(bits.ctypes.state_address)
    state = bits.state["state"]
    expected = np.append(state["key"], state["pos"]).astype(np.uint32).tobytes()
    return memory if memory.raw == expected else None


def _seeder(generator: Any) -> Callable[[int], object]:
    if isinstance(generator, torch.Generator):
        return generator.manual_seed
    bits = getattr(generator, "_bit_generator", None)
    if isinstance(generator, np.random.RandomState) and type(bits) is not np.random.MT19937:
        return lambda seed: generator.set_state(
            np.random.RandomState(type(bits)(seed)).get_state(legacy=False)  # type: ignore[misc, call-arg]
        )
    if isinstance(generator, (np.random.RandomState, random.Random)):
        return generator.seed
    if type(generator) is np.random.MT19937:
        return np.random.RandomState(generator).seed
    if type(generator) in (np.random.PCG64, np.random.PCG64DXSM):
        # Building a PCG64 from a seed takes ten times as long as assigning a state.
        words = {"state": 0, "inc": _PCG_INCREMENT}
        state = {**generator.state, "state": words, "has_uint32": 0, "uinteger": 0}

        def seed_pcg(seed: int) -> None:
            words["state"] = (seed + 1) * _PCG_SPREAD % (1 << 128)
            generator.state = state

        return seed_pcg
    return lambda seed: setattr(generator, "state", type(generator)(seed).state)
