"""The internals of Hugging Face's `datasets`."""

import sys
from typing import Any

from stoker.adapters.selftest import self_test

READING_METHODS = ("__getitem__", "__getitems__", "_getitem")


def _example() -> Any:
    return sys.modules["datasets"].Dataset.from_dict({"number": [5, 6, 7]})


@self_test("datasets", "a Dataset's table of row numbers")
def rows_test() -> bool:
    rows = row_numbers(_example().select([2, 0])).column(0).to_pylist()
    return rows == [2, 0] and hasattr(sys.modules["datasets"].Dataset, READING_METHODS[-1])


def row_numbers(dataset: Any) -> Any:
    """The table that `shuffle` and `select` leave, or None."""
    return dataset._indices


@self_test("datasets", "an IterableDataset's shuffle buffer")
def buffer_test() -> bool:
    stream = _example().to_iterable_dataset()
    return _shuffles(stream.shuffle(seed=0, buffer_size=2)) and not _shuffles(stream)


def may_have_shuffle_buffer(stream: Any) -> bool:
    """The samples in such a buffer are left out of the stream's state."""
    streams = getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", ())
    return _shuffles(stream) or (isinstance(stream, streams) and bool(buffer_test.failure))


def _shuffles(stream: Any) -> bool:
    held = getattr(stream, "__dict__", {})
    parts = (held.get("_ex_iterable"), held.get("ex_iterable"), *held.get("ex_iterables", ()))
    inner = (part for part in parts if part is not None)
    return type(stream).__name__.startswith("BufferShuffled") or any(map(_shuffles, inner))


def forget_loaded_place(stream: Any) -> None:
    """A stream would otherwise begin every later epoch where `load_state_dict` put it."""
    if getattr(stream, "_starting_state_dict", None):
        stream._starting_state_dict = None
