"""Every seed as a function of the epoch's seed and a position.

This file defines the random numbers that users see. They must never change; `test_seeds.py`
pins them.
"""

import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# Each generator has an id, and so seeds of its own. These are the ids of the global ones.
TORCH, NUMPY, PYTHON, OPENCV = 0, 1, 2, 3

# What is being seeded.
SAMPLE, GETITEMS, COLLATE, SAMPLER = 0, 1, 2, 3

_MASK = (1 << 64) - 1
_BLOCK = 1024


def mix(*values: int) -> int:
    """Hash integers to 64 bits, with SplitMix64's steps."""
    state = 0
    for value in values:
        state = (state + value + 0x9E3779B97F4A7C15) & _MASK
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _MASK
        state ^= state >> 31
    return state


def epoch_seed(seed: int, epoch: int) -> int:
    """An epoch's seed, in the range of torch's `base_seed`."""
    return mix(seed, epoch) >> 1


def rng_id_of(path: str) -> int:
    """The id of a generator that the Dataset holds at `path`."""
    return 1 << 32 | zlib.crc32(path.encode(errors="replace"))


class SeedTable:
    """The 32-bit seeds of some generators, by position. Within an epoch none gets a seed twice."""

    def __init__(self, key: int, purpose: int, rng_ids: Sequence[int]) -> None:
        self.key = key
        keys = np.array([[mix(key, purpose, rng_id)] for rng_id in rng_ids], np.uint64).reshape(
            -1, 1
        )
        self._low = keys.astype(np.uint32)
        self._high = (keys >> np.uint64(32)).astype(np.uint32)
        # One attribute, so that threads can share the table.
        self._known = range(0), self._low

    def at(self, positions: range) -> NDArray[np.uint32]:
        """One row for each generator, and one column for each position."""
        start, step, count = positions.start, positions.step, len(positions)
        known, block = self._known
        if step != known.step or start not in known or start + (count - 1) * step not in known:
            known = range(start, start + max(count, _BLOCK) * step, step)
            block = self._compute(known)
            self._known = known, block
        first = (start - known.start) // step
        return block[:, first : first + count]

    def _compute(self, positions: range) -> NDArray[np.uint32]:
        wide = np.arange(positions.start, positions.stop, positions.step, dtype=np.uint64)
        folded = (wide + (wide >> np.uint64(32)) * np.uint64(0x9E3779B9)).astype(np.uint32)
        return _scramble(_scramble(folded + self._low) ^ self._high)


def _scramble(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finaliser, a bijection on 32 bits."""
    words ^= words >> 16
    words *= np.uint32(0x85EBCA6B)
    words ^= words >> 13
    words *= np.uint32(0xC2B2AE35)
    words ^= words >> 16
    return words
