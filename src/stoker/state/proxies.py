"""Subclasses that take the place, in a worker, of lists and dicts that are too long to walk.

Reading an entry of a list writes to its reference count, so a forked worker ends up with its own
copy of every page. A packed proxy avoids that by making equal entries from one shared string. A
watching proxy notices writes, to itself and to the entries that were read from it.
"""

from array import array
from collections.abc import Callable, Iterator
from itertools import accumulate
from operator import itemgetter
from typing import Any

from stoker.state.kinds import ATOMS
from stoker.state.protection import Protection
from stoker.state.reach import Reach
from stoker.state.snapshot import Snapshot, same_objects
from stoker.state.walk import walk_data

_PACK_FROM = 50_000
Reader = Callable[[int], Any]


class WriteLog:
    """The writes that the proxies have seen, and the entries that were read since the last task."""

    def __init__(self) -> None:
        self.written: str | None = None
        self.protects = True
        self.lengths: list[tuple[Any, int]] = []
        self._flat: list[tuple[str, Any, list[Any]]] = []
        self._deep: dict[int, tuple[str, Snapshot, Protection]] = {}

    def watch_entry(self, path: str, entry: object) -> None:
        if type(entry) in (dict, list, tuple):
            parts = _parts_of(entry)
            if ATOMS.issuperset(map(type, parts)):
                self._flat.append((path, entry, parts))
                return
        if id(entry) not in self._deep:
            found = walk_data([entry])
            found.holders += found.bulk
            snapshot = Snapshot(found)
            protection = Protection(found, snapshot)
            if self.protects:
                protection.apply()
            self._deep[id(entry)] = (path, snapshot, protection)

    def change(self) -> str | None:
        """The path of a container that was written to, or None. It forgets the entries read."""
        flat, deep, self._flat, self._deep = self._flat, self._deep, [], {}
        for path, snapshot, protection in deep.values():
            protection.lift()
            if snapshot.change():
                self.written = path
        for proxy, length in self.lengths:
            if len(proxy) != length:
                self.written = proxy.path
        for path, entry, parts in flat:
            if not same_objects(_parts_of(entry), parts):
                self.written = path
        return self.written


def _parts_of(entry: Any) -> list[Any]:
    return [*entry, *entry.values()] if type(entry) is dict else list(entry)


def _logging_writes(base: type, names: str) -> type:
    """A subclass whose writing methods note the write, and stop the use of a packed copy."""

    def noted(method: Callable[..., Any]) -> Callable[..., Any]:
        def write(self: Any, *arguments: Any, **options: Any) -> Any:
            self.reader = None
            if self.write_log:
                self.write_log.written = self.path
            return method(self, *arguments, **options)

        return write

    members: dict[str, Any] = {name: noted(getattr(base, name)) for name in names.split()}
    members["__reduce_ex__"] = lambda self, _: (base, (base(self),))
    return type(base.__name__, (base,), {**members, "path": "", "write_log": None, "reader": None})


_WRITES = "__setitem__ __delitem__ clear pop"
_LoggedList: Any = _logging_writes(
    list, f"{_WRITES} __iadd__ __imul__ append extend insert remove reverse sort"
)
_LoggedDict: Any = _logging_writes(dict, f"{_WRITES} __ior__ popitem update")


class _ListProxy(_LoggedList):  # type: ignore[misc]
    def __getitem__(self, index: Any) -> Any:
        if self.reader and type(index) is int and 0 <= index < len(self):
            return self.reader(index)
        entry: Any = list.__getitem__(self, index)
        if self.write_log and type(entry) not in ATOMS:
            self.write_log.watch_entry(self.path, entry)
        return entry


class _DictProxy(_LoggedDict):  # type: ignore[misc]
    def __getitem__(self, key: Any) -> Any:
        entry: Any = dict.__getitem__(self, key)
        if type(entry) not in ATOMS:
            self.write_log.watch_entry(self.path, entry)
        return entry

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        dict.setdefault(self, key, default)
        return self[key]


# What each proxy stands for.
PROXIED: dict[type, type] = {_ListProxy: list, _DictProxy: dict}


class ContainerProxies:
    """They are made before a fork, so that the workers share them, and installed after it."""

    def __init__(self, found: Reach, watching: bool, packing: bool) -> None:
        self.write_log = WriteLog()
        self._originals = found.bulk  # kept, as freeing one would write to every entry
        self._proxies: dict[int, Any] = {}
        # Code that asks for an exact type would notice a subclass.
        if "type" in found.global_names:
            return
        for path, container in found.bulk:
            is_list = type(container) is list
            reader = _pack(container) if packing and is_list else None
            if reader or (watching and type(container) in (list, dict)):
                proxy = self._proxies[id(container)] = (_ListProxy if is_list else _DictProxy)(
                    container
                )
                proxy.path, proxy.reader = path, reader
                self.write_log.lengths.append((proxy, len(proxy)))
                proxy.write_log = self.write_log if watching else None

    def install(self, found: Reach) -> None:
        """Put each proxy wherever its original is held. `found` is the worker's own walk."""
        if not self._proxies:
            return
        for holder, key, value in list(_references(found)):
            if (proxy := self._proxies.get(id(value))) is not None:
                if isinstance(holder, type):
                    setattr(holder, key, proxy)
                else:
                    holder[key] = proxy
        found.bulk = [each for each in found.bulk if id(each[1]) not in self._proxies]


def _references(found: Reach) -> Iterator[tuple[Any, Any, Any]]:
    for _, holder in (*found.holders, *found.namespaces):
        if type(holder) in (dict, list):
            pairs = holder.items() if type(holder) is dict else enumerate(holder)
            yield from ((holder, key, value) for key, value in pairs)
    for _, namespace, name, owner in found.variables:
        yield (owner if isinstance(owner, type) else namespace), name, namespace.get(name)


def _pack(entries: list[Any]) -> Reader | None:
    """A reader for a long list of strings, or of equal tuples of strings and ints."""
    if len(entries) < _PACK_FROM or type(entries[0]) not in (str, tuple):
        return None
    if type(entries[0]) is str:
        return _pack_column(entries)
    if set(map(type, entries)) != {tuple} or len(widths := set(map(len, entries))) != 1:
        return None
    readers = []
    for column in range(widths.pop()):
        if (reader := _pack_column(list(map(itemgetter(column), entries)))) is None:
            return None
        readers.append(reader)
    return lambda index: tuple([reader(index) for reader in readers])


def _pack_column(values: list[Any]) -> Reader | None:
    kinds = set(map(type, values))
    if kinds == {int} and min(values) >= -(1 << 63) and max(values) < 1 << 63:
        return array("q", values).__getitem__
    if kinds != {str}:
        return None
    text, ends = "".join(values), array("q", accumulate(map(len, values), initial=0))
    return lambda index: text[ends[index] : ends[index + 1]]
