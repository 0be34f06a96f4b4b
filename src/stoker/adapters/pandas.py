"""Where pandas keeps a frame's values. The walk of a Dataset requires `blocks_test` for each."""

import sys
from collections.abc import Iterable
from typing import Any

from stoker.adapters.selftest import Private, self_test

# A block's array, and the column's place in it; None if the array is that column alone.
Source = tuple[Any, int | None]

_options = Private("pandas", "pandas._config.config:_global_config")


@self_test("pandas", "a frame's blocks")
def blocks_test() -> bool:
    frame = sys.modules["pandas"].DataFrame({"a": [1, 2], "b": [0.5, 1.5], "c": [3, 4]})
    frame.iloc[1, 2] = 5
    ((block, place),) = columns_in(frame, [2])
    return block[place].tolist() == [3, 5] and any(each is block for each in frame_arrays(frame))


def columns_in(frame: Any, columns: Iterable[int]) -> list[Source]:
    manager = frame._mgr
    arrays = [block.values for block in manager.blocks]
    if frame.ndim == 1:
        return [(arrays[0], None)]
    numbers, places = manager.blknos[columns].tolist(), manager.blklocs[columns].tolist()
    return [
        (arrays[number], place if arrays[number].ndim == 2 else None)
        for number, place in zip(numbers, places, strict=True)
    ]


def frame_arrays(frame: Any) -> list[Any]:
    """What holds the values of a frame, series or array."""
    if hasattr(type(frame), "attrs"):
        values = (block.values for block in frame._mgr.blocks)
        return [*values, *frame._mgr.axes, frame._attrs, vars(frame).get("_name")]
    parts = (
        getattr(frame, name, None) for name in ("_pa_array", "_ndarray", "_mask", "_sparse_values")
    )
    return [*parts, vars(frame).get("_data")]


def arrow_array(column: Any) -> Any:
    """What holds a column's strings, if Arrow does; None otherwise."""
    return getattr(column, "_pa_array", None)


def pandas_options() -> object:
    """Options that cannot be read never equal the ones before, so workers start afresh."""
    if not hasattr(sys.modules.get("pandas"), "__version__"):
        return None
    return object() if _options.failure else repr(_options.get())
