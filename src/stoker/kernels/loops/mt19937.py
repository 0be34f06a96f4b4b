"""The whole states that NumPy's and Python's Mersenne Twisters have after a seed."""

from typing import Any

import numpy as np

from stoker.kernels.layout import TWISTER_WORDS as _WORDS
from stoker.kernels.loops.intrinsics import allocate, helper, pointer, release

# Seeding is a serial chain, so this many samples advance side by side in vector registers.
_LANES = 32
# Python starts from this seed's state, and then mixes the real seed in.
_PYTHON_START = 19650218


@helper
def _seed_as_numpy(chain: Any, state: Any) -> None:
    for word in range(_WORDS):
        for lane in range(_LANES):
            value = state[word * _LANES + lane] = chain[lane]
            chain[lane] = (value ^ (value >> 30)) * 1812433253 + word + 1


@helper
def _seed_as_python(chain: Any, seeds: Any, start: Any, state: Any) -> None:
    for lane in range(_LANES):
        chain[lane] = start[0]
    for word in range(1, _WORDS):
        fixed = start[word]
        for lane in range(_LANES):
            value = chain[lane]
            chain[lane] = (fixed ^ ((value ^ (value >> 30)) * 1664525)) + seeds[lane]
            state[word * _LANES + lane] = chain[lane]
    for lane in range(_LANES):
        value = chain[lane]
        chain[lane] = (state[_LANES + lane] ^ ((value ^ (value >> 30)) * 1664525)) + seeds[lane]
        state[_LANES + lane] = chain[lane]
    for turn in range(2, _WORDS + 1):
        word = turn if turn < _WORDS else 1
        for lane in range(_LANES):
            mixed = (chain[lane] ^ (chain[lane] >> 30)) * 1566083941
            chain[lane] = (state[word * _LANES + lane] ^ mixed) - word
            state[word * _LANES + lane] = chain[lane]
    for lane in range(_LANES):
        state[lane] = 0x80000000


def mt19937(seeds_at: int, count: int, for_python: int, out_at: int) -> int:
    """Write `out[sample]`, uint32: the words, and the cursor where that generator keeps it."""
    scratch = allocate(4 * (_LANES * (_WORDS + 2) + _WORDS))
    if not scratch:
        return 1
    chain, own = pointer(scratch, np.uint32), pointer(scratch + 4 * _LANES, np.uint32)
    state = pointer(scratch + 8 * _LANES, np.uint32)
    start = pointer(scratch + 4 * _LANES * (_WORDS + 2), np.uint32)
    seeds, out = pointer(seeds_at, np.uint32), pointer(out_at, np.uint32)
    start[0] = _PYTHON_START
    for word in range(1, _WORDS if for_python else 0):
        start[word] = (start[word - 1] ^ (start[word - 1] >> 30)) * 1812433253 + word
    for first in range(0, count, _LANES):
        used = min(_LANES, count - first)
        for lane in range(_LANES):
            chain[lane] = own[lane] = seeds[first + min(lane, used - 1)]
        if for_python:
            _seed_as_python(chain, own, start, state)
        else:
            _seed_as_numpy(chain, state)
        for lane in range(used):
            row = (first + lane) * (_WORDS + 1)
            out[row + (0 if for_python else _WORDS)] = _WORDS
            for word in range(_WORDS):
                out[row + for_python + word] = state[word * _LANES + lane]
    release(scratch)
    return 0
