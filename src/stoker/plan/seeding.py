"""Seeds the global generators for one sample after another, by copying in their states.

A kernel works the states out side by side, where NumPy and Python take 7 µs for one. Where they
keep them is found by looking, and used only if the result is what their own `seed` gives.
"""

import ctypes
import random
import struct
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from stoker.kernels.layout import TWISTER_WORDS
from stoker.kernels.native import address_of, kernels
from stoker.memory.pages import bytes_at
from stoker.order.generators import GLOBALS, Generators, twister_memory
from stoker.order.seeds import NUMPY, PYTHON, SAMPLE, TORCH

_BYTES = 4 * (TWISTER_WORDS + 1)
_CHUNK, _FEWEST = 64, 8
# Loading the kernels costs as much as seeding this many samples.
_WORTH_LOADING = 10_000
_NO_SPARE = bytes(16)
_seeded = [0]


class _Places(NamedTuple):
    numpy: memoryview
    spare: memoryview  # NumPy's flag and value for a normal that it has drawn and not given out
    python: memoryview


def seeded_in_turn(
    generators: Generators, key: int, positions: range, quick: bool
) -> Iterator[None]:
    """Each step seeds the generators for the next position."""
    _seeded[0] += len(positions)
    quick = quick and len(positions) >= _FEWEST
    quick = quick and (kernels.loaded or (_seeded[0] > _WORTH_LOADING and kernels.ready()))
    if quick and _is_exact() and (places := _places_in(GLOBALS[NUMPY], GLOBALS[PYTHON])):
        return _copying(generators, generators.table(key, SAMPLE).at(positions), places)
    return map(generators.seed, generators.seeds(key, SAMPLE, positions))


def _copying(generators: Generators, table: Any, places: _Places) -> Iterator[None]:
    (numpy, spare, python), for_python = places, GLOBALS[PYTHON]
    seed_torch, seed_held = GLOBALS[TORCH].manual_seed, generators.holds and generators.seed_held
    for first in range(0, table.shape[1], _CHUNK):
        part = table[:, first : first + _CHUNK]
        numpy_states, python_states = _states(part[NUMPY], False), _states(part[PYTHON], True)
        held, at = seed_held and iter(part[PYTHON + 1 :].T.tolist()), 0
        for seed in part[TORCH].tolist():
            seed_torch(seed)
            numpy[:], python[:] = numpy_states[at : at + _BYTES], python_states[at : at + _BYTES]
            spare[:], for_python.gauss_next, at = _NO_SPARE, None, at + _BYTES
            if seed_held and held:
                seed_held(next(held))
            yield None


def _states(seeds: Any, for_python: bool) -> memoryview:
    out = np.empty(len(seeds) * _BYTES, np.uint8)
    if kernels.twisters(seeds.tobytes(), len(seeds), int(for_python), address_of(out)):
        raise MemoryError
    return out.data


def _places_in(for_numpy: Any, for_python: Any) -> _Places | None:
    offsets, words = _offsets(), twister_memory(for_numpy._bit_generator)
    if offsets is None or words is None:
        return None
    return _Places(
        bytes_at(ctypes.addressof(words), _BYTES),
        bytes_at(id(for_numpy) + offsets[0], len(_NO_SPARE)),
        bytes_at(id(for_python) + offsets[1], _BYTES),
    )


@cache
def _offsets() -> tuple[int, int] | None:
    if sys.implementation.name != "cpython":
        return None
    for_numpy, for_python = np.random.RandomState(1), random.Random(1)
    for_numpy.standard_normal()
    *words, cursor = for_python.getstate()[1]
    wanted = (
        (for_numpy, struct.pack("id", 1, for_numpy.get_state()[4])),  # type: ignore[index]
        (for_python, struct.pack(f"i{TWISTER_WORDS}I", cursor, *words)),
    )
    found = [ctypes.string_at(id(each), type(each).__basicsize__).find(b) for each, b in wanted]
    return None if min(found) < 0 else (found[0], found[1])


@cache
def _is_exact() -> bool:
    for_numpy, for_python = np.random.RandomState(1), random.Random(1)
    places = _places_in(for_numpy, for_python)
    for seed in (0, 0xFEDCBA98) if places else ():
        assert places
        for_numpy.standard_normal()
        seeds = np.array([seed], np.uint32)
        places.numpy[:], places.python[:] = _states(seeds, False), _states(seeds, True)
        places.spare[:] = _NO_SPARE
        same = for_numpy.standard_normal(3) == np.random.RandomState(seed).standard_normal(3)
        if not same.all() or for_python.getstate() != random.Random(seed).getstate():
            return False
    return places is not None
