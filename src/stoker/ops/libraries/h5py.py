"""h5py, for files that are open for reading only and keep all their data in themselves."""

import sys
from functools import partial
from itertools import accumulate
from typing import Any

from stoker.errors import Unsupported
from stoker.ops import op
from stoker.ops.libraries.conditions import (
    all_of,
    argument_is,
    is_path,
    open_file,
    refuse_own_methods,
)
from stoker.ops.objects import objects
from stoker.ops.op import Decoding, Effect


def _is_whole(node: Any, *_: object) -> bool:
    """A dataset's values may lie in other files."""
    try:
        is_dataset = isinstance(node, sys.modules["h5py"].Dataset)
        return not (is_dataset and (node.is_virtual or node.external))
    except Exception:
        return False


def _is_read_only(node: Any, *_: object) -> bool:
    """The mode is "r+" if this process also has the file open for writing."""
    return bool(node) and node.file.mode == "r"


def _stays_in_file(group: Any, name: object = None, *_: object, **__: object) -> bool:
    """Only a hard link is sure not to lead to another file."""
    if not isinstance(name, str) or not _is_read_only(group):
        return False
    try:
        for start in filter(None, accumulate(name.split("/"), "{}/{}".format)):
            link = group.get(start, getlink=True)
            if not isinstance(link, sys.modules["h5py"].HardLink):
                return link is None
        return _is_whole(group[name])
    except Exception:
        return False


def _state(node: Any) -> tuple[object, ...]:
    if not node:
        raise Unsupported("the HDF5 file is closed")
    file = node.file
    if file.mode != "r" or file.swmr_mode:
        raise Unsupported("the HDF5 file is open for writing, or to follow a writer")
    if file.driver != "sec2" or node.name is None or not _is_whole(node):
        raise Unsupported("the HDF5 data is not in one ordinary file")
    refuse_own_methods(node)
    return open_file(file.filename, file.id.get_vfd_handle()), node.name


op.function(
    "h5py",
    "File",
    *(
        "hdf5.filename, 'r'",
        "hdf5.filename, mode='r', libver='latest', rdcc_nbytes=9999, rdcc_nslots=7",
    ),
    "saved(write_hdf5, '.h5', floats), swmr=True, locking=False",
    effect=Effect.READ,
    decoding=Decoding.RAW,
    when=all_of(is_path, argument_is(1, "mode", "r")),
    settings=lambda: (sys.modules["h5py"].version.hdf5_version,),
    traced=False,
)
# A `File` is a `Group` too.
GROUP, DATASET = objects("h5py.Group", state=_state), objects("h5py.Dataset", state=_state)
ATTRIBUTES = objects("h5py.AttributeManager")
holding = partial(op.method, aliases=True)

holding(GROUP, "__getitem__", "hdf5, 'g/x'", "hdf5, '/g'", when=_stays_in_file)
holding(GROUP, "get", "hdf5, 'g/x', None", "hdf5, 'y', default=0", when=_stays_in_file)
op.method(GROUP, "__contains__", "hdf5, 'g'", "hdf5, 'y/z'", when=_stays_in_file)
holding(GROUP, "__enter__ __iter__ keys", "hdf5", when=_is_read_only)
op.method(GROUP, "__len__", "hdf5", when=_is_read_only)
op.method(GROUP, "close", "hdf5", writes=True)
op.method(GROUP, "__exit__", "hdf5, None, None, None", writes=True)
op.attribute(GROUP, "attrs name", "hdf5['g']", when=_is_read_only)
KEYS = objects("h5py._hl.base.KeysViewHDF5")
holding(KEYS, "__iter__", "hdf5.keys()")
op.method(KEYS, "__len__", "hdf5.keys()")

op.method(DATASET, "__getitem__", "hdf5['g/x'], 1", "hdf5['g/x'], ()", when=_is_whole)
holding(DATASET, "__iter__", "hdf5['g/x']", when=_is_whole)
op.method(DATASET, "__len__ len", "hdf5['g/x']")
op.attribute(DATASET, "shape ndim size dtype attrs name", "hdf5['g/x']")

op.method(ATTRIBUTES, "__getitem__ __contains__", "hdf5['g'].attrs, 'label'")
holding(ATTRIBUTES, "get", "hdf5['g'].attrs, 'label', 0", "hdf5.attrs, 'label', default=0")
holding(ATTRIBUTES, "__iter__ keys", "hdf5['g'].attrs")
