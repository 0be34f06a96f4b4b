"""The record of a library's class, whose objects a recorded run uses without looking inside."""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.state.code import package_of
from stoker.state.kinds import per_class


@dataclass(frozen=True, eq=False)
class ObjectType:
    """Its methods and attributes have records of their own. So do the functions that make one."""

    target: str  # "h5py.Dataset"; it covers the subclasses from the same package too
    covers: Callable[[type], bool] | None = None  # only the subclasses for which this is true
    # All that its recorded methods depend on, as plain data, `File`s, `Slow`s and other such
    # objects. It is read for each batch, and raises `Unsupported` with the reason if the object is
    # random or may change unseen. Without it, only an object that the sample made can be used.
    state: Callable[[Any], object] | None = None
    # For one that can be cached: its parts, and an equal object from its class and those parts.
    split: Callable[[Any], object] | None = None
    join: Callable[[Any, Any], object] | None = None


class File(NamedTuple):
    """In an object's state, it stands for the stamp of a file, or of all the files in a folder."""

    path: Any


class Slow(NamedTuple):
    """In an object's state, it stands for `read(owner)`, which is called only once an epoch."""

    read: Callable[[Any], object]
    owner: Any


_TYPES: defaultdict[str, list[ObjectType]] = defaultdict(list)


def objects(target: str, **traits: Any) -> ObjectType:
    """The last part of `target` must be the class's own `__name__`."""
    record = ObjectType(target, **traits)
    _TYPES[target.rpartition(".")[2]].append(record)
    return record


@per_class
def object_type(cls: type) -> ObjectType | None:
    for base in cls.__mro__:
        for record in _TYPES.get(base.__name__, ()):
            module = sys.modules.get(record.target.rpartition(".")[0])
            is_target = module is not None and vars(module).get(base.__name__) is base
            if is_target and package_of(cls.__module__) == package_of(base.__module__):
                return record if record.covers is None or record.covers(cls) else None
    return None
