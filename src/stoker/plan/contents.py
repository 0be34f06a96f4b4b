"""A snapshot of what lies in long containers and object arrays, as far as a limit allows."""

import gc
from operator import is_
from typing import Any

import numpy as np

from stoker.plan.kinds import ATOMS, CONTAINERS
from stoker.plan.reach import Reach

# Comparing more than this takes longer than forking new workers.
ENTRIES_AN_EPOCH = 300_000


class Contents:
    def __init__(self, found: Reach, limit: int) -> None:
        objects = [
            (p, a) for p, a in found.arrays if isinstance(a, np.ndarray) and a.dtype.hasobject
        ]
        self.complete = True  # nothing in them can change unseen
        self._snapshots = []
        for path, container in (*found.bulk, *objects):
            entries, lengths, complete = _read(container, limit)
            self._snapshots.append((path, container, limit, entries, lengths))
            self.complete &= complete
            limit -= len(entries)

    def change(self) -> str | None:
        for path, container, limit, entries, lengths in self._snapshots:
            now = _read(container, limit)
            if now[1] != lengths or not same_objects(now[0], entries):
                return path
        return None


def same_objects(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _read(container: Any, limit: int) -> tuple[list[Any], list[int], bool]:
    """The entries at every depth, the containers' lengths, and whether that is all."""
    entries: list[Any] = []
    lengths: list[int] = []
    if isinstance(container, np.ndarray):
        if container.size > limit or container.dtype.names:
            return entries, lengths, False
        container = container.ravel().tolist()
    level, complete = [container], True
    while level:
        lengths += map(len, level)
        if sum(lengths) > limit:
            return entries, lengths, False
        inner = gc.get_referents(*level)
        # The collector passes over a dict's keys if they are all strings.
        entries += [*inner, *(key for each in level if type(each) is dict for key in each)]
        kinds = set(map(type, inner)) - ATOMS
        complete &= kinds.issubset(CONTAINERS)
        level = [each for each in inner if type(each) in CONTAINERS] if kinds else []
    return entries, lengths, complete
