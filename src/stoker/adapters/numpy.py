"""The internals of NumPy's legacy generators."""

import struct
from functools import cache, lru_cache
from typing import Any

import numpy as np

from stoker.adapters.cpython import STATE_BYTES, bytes_at, offset_in
from stoker.adapters.selftest import self_test

# Normals are drawn in pairs. This is the second of a pair, after a flag that says it is unused.
_SPARE = struct.Struct("id")
NO_SPARE = bytes(_SPARE.size)


def bit_generator_of(generator: Any) -> Any:
    """None unless it is a `RandomState`."""
    return getattr(generator, "_bit_generator", None)


@cache
def _spare_offset() -> int:
    generator = np.random.RandomState(1)
    generator.standard_normal()
    return offset_in(generator, _SPARE.pack(1, generator.get_state()[4]))  # type: ignore[index]


@self_test("numpy", "a random generator's memory")
def twister_test() -> bool:
    bits = np.random.MT19937(1)
    expected = np.append(bits.state["state"]["key"], bits.state["state"]["pos"]).astype(np.uint32)
    is_found = bit_generator_of(np.random.RandomState(bits)) is bits and _spare_offset() > 0
    return is_found and _words(bits) == expected.tobytes()


@lru_cache(maxsize=4096)
def numpy_memory(generator: Any, bits: Any) -> tuple[memoryview, memoryview] | None:
    """The words and the spare normal of a `RandomState` whose bit generator is `bits`.

    Copying them takes a fraction of a microsecond, where `get_state` and `set_state` take 160.
    """
    if type(bits) is not np.random.MT19937 or twister_test.failure:
        return None
    return _words(bits), bytes_at(id(generator) + _spare_offset(), _SPARE.size)


def _words(bits: Any) -> memoryview:
    return bytes_at(bits.ctypes.state_address, STATE_BYTES)
