"""Replays the first words that torch's CPU generator, a Mersenne Twister, gives after a seed."""

import numpy as np

from stoker.kernels.loops.intrinsics import allocate, helper, pointer, release

# Output k depends on words k, k + 1 and k + 397 of the seeded state.
_SHIFT = 397
# Seeding is a serial chain, so this many samples advance side by side in vector registers.
_LANES = 64


@helper
def _output(first: int, second: int, far: int) -> int:
    joined = (first & 0x80000000) | (second & 0x7FFFFFFF)
    word = far ^ (joined >> 1) ^ (0x9908B0DF if joined & 1 else 0)
    word ^= word >> 11
    word ^= (word << 7) & 0x9D2C5680
    word ^= (word << 15) & 0xEFC60000
    return word ^ (word >> 18)


def draws(seeds_at: int, count: int, words: int, out_at: int, start: int, stop: int) -> int:
    """Write `out[word, sample]`, uint32, for `count` samples."""
    scratch = allocate(4 * _LANES * (words + 2))
    if not scratch:
        return 1
    seeds, out = pointer(seeds_at, np.uint32), pointer(out_at, np.uint32)
    state, early = pointer(scratch, np.uint32), pointer(scratch + 4 * _LANES, np.uint32)
    for first in range(start, stop, _LANES):
        used = min(_LANES, stop - first)
        for lane in range(_LANES):
            state[lane] = seeds[first + min(lane, used - 1)]
        for step in range(_SHIFT + words):
            if step <= words:
                for lane in range(_LANES):
                    early[step * _LANES + lane] = state[lane]
            if step >= _SHIFT:
                word = step - _SHIFT
                for lane in range(used):
                    at = word * _LANES + lane
                    out[word * count + first + lane] = _output(
                        early[at], early[at + _LANES], state[lane]
                    )
            for lane in range(_LANES):
                state[lane] = (state[lane] ^ (state[lane] >> 30)) * 1812433253 + step + 1
    release(scratch)
    return 0
