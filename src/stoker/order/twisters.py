"""Where NumPy's and Python's Mersenne Twisters keep their state.

Copying it takes a fraction of a microsecond, where `get_state` and `set_state` take 160 together.
The place is found by looking, and used only if it holds what the generator itself reports.
"""

import ctypes
import random
import struct
import sys
from functools import cache, lru_cache
from typing import Any

import numpy as np

_WORDS = 624
STATE_BYTES = 4 * (_WORDS + 1)
# NumPy's flag and value for a normal that it has drawn and not given out.
_SPARE = struct.Struct("id")
NO_SPARE = bytes(_SPARE.size)


@lru_cache(maxsize=4096)
def numpy_memory(generator: Any, bits: Any) -> tuple[memoryview, memoryview] | None:
    """The words and the spare normal of a `RandomState` whose bit generator is `bits`."""
    if (offsets := _offsets()) is None or type(bits) is not np.random.MT19937:
        return None
    words, state = _view(bits.ctypes.state_address, STATE_BYTES), bits.state["state"]
    expected = np.append(state["key"], state["pos"]).astype(np.uint32).tobytes()
    return (words, _view(id(generator) + offsets[0], _SPARE.size)) if words == expected else None


def python_memory(generator: random.Random) -> memoryview | None:
    """The cursor and the words. The caller keeps the generator alive."""
    offsets = _offsets()
    return None if offsets is None else _view(id(generator) + offsets[1], STATE_BYTES)


def _view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


@cache
def _offsets() -> tuple[int, int] | None:
    if sys.implementation.name != "cpython":
        return None
    for_numpy, for_python = np.random.RandomState(1), random.Random(1)
    for_numpy.standard_normal()
    *words, cursor = for_python.getstate()[1]
    wanted = (
        (for_numpy, _SPARE.pack(1, for_numpy.get_state()[4])),  # type: ignore[index]
        (for_python, struct.pack(f"i{_WORDS}I", cursor, *words)),
    )
    found = [ctypes.string_at(id(each), type(each).__basicsize__).find(b) for each, b in wanted]
    return None if min(found) < 0 else (found[0], found[1])
