"""zarr from version 3, for a local folder that is open for reading only."""

import os
import sys
from functools import partial
from typing import Any

from stoker.errors import Unsupported
from stoker.ops import op
from stoker.ops.libraries.conditions import is_path, refuse_own_methods, versions
from stoker.ops.objects import File, Slow, objects
from stoker.ops.op import Decoding, Effect

# A sample that opens a store depends on all its files, and each hit must look at them.
_MOST_FILES = 256
_CODECS = versions("numcodecs")


def _files(path: Any, **_: object) -> list[str]:
    """Empty if there are too many."""
    found: list[str] = []
    for folder, _folders, names in os.walk(path, followlinks=True):
        found += [folder, *(os.path.join(folder, name) for name in names)]
        if len(found) > _MOST_FILES:
            return []
    return found


def _reads_small_store(path: Any = None, /, *, mode: object = None) -> bool:
    is_reading = type(mode) is str and mode == "r"
    return is_reading and is_path(path) and os.path.isdir(path) and bool(_files(path))


def _old_version() -> str | None:
    return None if hasattr(sys.modules["zarr"], "config") else "zarr is older than version 3"


def _settings() -> tuple[object, ...]:
    return sys.modules["zarr"].config.get("array.order"), *_CODECS()


def _state(node: Any) -> tuple[object, ...]:
    if reason := _old_version():
        raise Unsupported(reason)
    if type(node.store) is not sys.modules["zarr.storage"].LocalStore:
        raise Unsupported("the zarr store is not a local folder")
    if not node.store.read_only:
        raise Unsupported("the zarr store was opened without mode='r'")
    refuse_own_methods(node)
    # The metadata was read when it was opened, and may be older than the files.
    folder = os.path.join(node.store.root, node.path)
    return File(folder), getattr(node, "order", None), Slow(_metadata, node)


def _metadata(node: Any) -> str:
    return repr(node.metadata)


opener = partial(
    op.function,
    "zarr",
    effect=Effect.READ,
    decoding=Decoding.RAW,
    when=_reads_small_store,
    files=_files,
    unless=_old_version,
    settings=_settings,
    traced=False,
)
opener("open open_group", "saved(write_zarr, '.zarr', floats), mode='r'")
opener("open_array", "saved(write_zarr, '.zarr', floats) + '/x', mode='r'")

ARRAY, GROUP = objects("zarr.Array", state=_state), objects("zarr.Group", state=_state)
op.method(
    ARRAY, "__getitem__", "chunks['x'], 1", "chunks['x'], ([0, 2], slice(3))", settings=_settings
)
op.attribute(ARRAY, "shape ndim size dtype chunks", "chunks['x']")
op.method(GROUP, "__getitem__", "chunks, 'x'", aliases=True, settings=_settings)
op.method(GROUP, "__contains__", "chunks, 'y'")
