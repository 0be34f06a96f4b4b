"""Seeds random generators for a sample, and puts them back as they were."""

import ctypes
import pickle
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from stoker.adapters.cpython import python_memory
from stoker.adapters.numpy import bit_generator_of, numpy_memory
from stoker.order.seeds import NUMPY, OPENCV, PYTHON, TORCH, SeedTable, rng_id_of

GENERATOR_TYPES = (torch.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
# NumPy's `Generator` draws too, but its state is its bit generator's.
DRAWING_TYPES = (*GENERATOR_TYPES, np.random.Generator)
# By their ids in `seeds`. The functions of `np.random` and `random` are methods of these.
GLOBALS: tuple[Any, ...] = (
    torch.default_generator,
    *(cast(Any, method).__self__ for method in (np.random.get_state, random.getstate)),
)

Restore = Callable[[], object]

# The C half of `random.seed`: the same numbers for an int, a tenth cheaper.
_seed_python = random.Random.__mro__[1].seed  # type: ignore[attr-defined]
_PCG_SPREAD = 0x2360ED051FC65DA44385DF649FCCF645
_PCG_INCREMENT = 0x5851F42D4C957F2D14057B7EF767814F


class Generators:
    """Some of the global generators, and those that the user's objects hold, by path.

    Use it as a context manager: on exit every generator is as it was on entry.
    """

    def __init__(
        self,
        held: Mapping[str, Any],
        rng_ids: Collection[int] = (TORCH, NUMPY, PYTHON),
        twins: Mapping[str, str] | None = None,
    ) -> None:
        """`twins` maps the path of a held generator to that of another, whose seeds it takes."""
        self.rng_ids = sorted(rng_ids)
        # In the order of their seeds. OpenCV's is not an object.
        self.by_row: list[Any] = [
            *(None if n == OPENCV else GLOBALS[n] for n in self.rng_ids),
            *held.values(),
        ]
        self._all = [each for each in self.by_row if each is not None]
        self.has_python = random.Random in map(type, self._all)
        self._rows = (*self.rng_ids, *(rng_id_of((twins or {}).get(path, path)) for path in held))
        self.seeders = [
            *map(_GLOBAL_SEEDERS.__getitem__, self.rng_ids),
            *map(_seeder, held.values()),
        ]
        self._tables: dict[int, SeedTable] = {}
        self._saved: list[Restore] = []

    def table(self, key: int, purpose: int) -> SeedTable:
        table = self._tables.get(purpose)
        if table is None or table.key != key:
            table = self._tables[purpose] = SeedTable(key, purpose, self._rows)
        return table

    def seeds(self, key: int, purpose: int, positions: range) -> list[list[int]]:
        """For each position, the argument of `seed`."""
        return self.table(key, purpose).at(positions).T.tolist()  # type: ignore[no-any-return]

    def seed(self, seeds: Sequence[int]) -> None:
        for seed_one, seed in zip(self.seeders, seeds, strict=False):
            seed_one(seed)

    def snapshot(self) -> Restore:
        """Return a function that puts every generator back in its present state."""
        restores = list(map(save, self._all))
        if OPENCV in self.rng_ids:
            restores.append(_save_opencv())
        return lambda: [restore() for restore in restores]

    def states(self) -> list[Any]:
        """The generators' states, for comparing."""
        return [access_to(generator).read() for generator in self._all]

    def __enter__(self) -> None:
        self._saved.append(self.snapshot())

    def __exit__(self, *_: object) -> None:
        self._saved.pop()()


def _seed_global_python(seed: int) -> None:
    _seed_python(GLOBALS[PYTHON], seed)
    GLOBALS[PYTHON].gauss_next = None


@cache
def _opencv() -> Any:
    return import_module("cv2")


def seed_opencv(seed: int) -> None:
    """OpenCV takes a signed 32-bit number."""
    _opencv().setRNGSeed(seed - (seed >> 31 << 32))


def _save_opencv() -> Restore:
    """OpenCV's state cannot be read, so it is restored by seeding it with a number drawn now."""
    drawn = _opencv().randu(np.zeros(1, np.int32), 0, (1 << 31) - 1)
    return partial(seed_opencv, int(drawn.flat[0]))


_GLOBAL_SEEDERS: dict[int, Callable[[int], object]] = {
    TORCH: GLOBALS[TORCH].manual_seed,
    NUMPY: GLOBALS[NUMPY].seed,
    PYTHON: _seed_global_python,
    OPENCV: seed_opencv,
}


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def assign(generator: Any, state: Any) -> None:
    """Undoes `state_of`. For JSON, it takes lists in place of tuples and of torch's tensor."""
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(tuple(tuple(part) if type(part) is list else part for part in state))
    elif isinstance(generator, torch.Generator) and type(state) is list:
        generator.set_state(torch.tensor(state, dtype=torch.int64, device="cpu").view(torch.uint8))
    else:
        generator.set_state(state)


class StateAccessor(NamedTuple):
    """The quickest way to read and write a generator's state. It is valid in this process only."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


def save(generator: Any) -> Restore:
    """Return a function that puts the generator back in its present state."""
    if type(generator) is torch.Generator:
        return partial(generator.set_state, generator.get_state())
    read, write = access_to(generator)
    return partial(write, read())


def access_to(generator: Any) -> StateAccessor:
    return _access(generator, bit_generator_of(generator))


@lru_cache(maxsize=4096)
def _access(generator: Any, bits: Any) -> StateAccessor:
    cls = type(generator)
    if isinstance(generator, torch.Generator):

        def read_torch() -> bytes:
            state = generator.get_state()
            return ctypes.string_at(state.data_ptr(), state.nbytes)

        def write_torch(state: bytes) -> None:
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

        return StateAccessor(read_torch, write_torch)
    if cls is np.random.RandomState and (memory := numpy_memory(generator, bits)):
        words, spare = memory

        def write_numpy(state: tuple[bytes, bytes]) -> None:
            words[:], spare[:] = state

        return StateAccessor(lambda: (words.tobytes(), spare.tobytes()), write_numpy)
    if cls is random.Random and (python := python_memory(generator)):

        def write_python(state: tuple[bytes, float | None]) -> None:
            python[:], generator.gauss_next = state

        return StateAccessor(lambda: (python.tobytes(), generator.gauss_next), write_python)
    return StateAccessor(
        lambda: pickle.dumps(state_of(generator)),
        lambda state: assign(generator, pickle.loads(state)),
    )


def _seeder(generator: Any) -> Callable[[int], object]:
    if isinstance(generator, torch.Generator):
        return generator.manual_seed
    bits = bit_generator_of(generator)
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
