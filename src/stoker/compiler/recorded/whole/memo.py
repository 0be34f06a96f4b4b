"""Whole samples in the cache, each with the reads that it depends on.

An entry's key is the Dataset's name and the index. The name only keeps different Datasets apart,
and nothing rests on it: an entry is used only if its reads give the facts that they once gave.
Its `meta` is `[context, own steps, their digest, the sample's node]`. A context is an entry too.
"""

import json
import os
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from stoker.cache.cache import CacheClient
from stoker.cache.codec import Encoded, build, inline, to_json
from stoker.cache.keys import Computation, Key
from stoker.cache.store import Entry, Store
from stoker.compiler.recorded.whole.reads import Context, Reads, digest_of
from stoker.errors import Unsupported
from stoker.memory.pages import bytes_at
from stoker.state.walk import BULK

FORMAT = "sample memo 1"
_CONTEXTS = Computation.of("what kept samples have read", FORMAT)
# One key may have this many entries in use, as when a Dataset takes turns between some sizes.
_CANDIDATES = 4
# With this many entries that were replaced before any use, a sample is not kept again.
_WASTED = 2
_MOST_CONTEXTS = 4096
_parse = json.JSONDecoder().raw_decode


class Kept(NamedTuple):
    node: Any  # its description, as `codec` writes it
    entry: Entry

    @property
    def data(self) -> memoryview:
        return bytes_at(self.entry.address, self.entry.size)

    def build(self) -> Any:
        return build(self.node, self.data)


class SampleMemo:
    def __init__(self, dataset: Any, client: CacheClient, may_share: bool) -> None:
        """With `may_share`, no code that could write to a sample is given it before it is copied."""
        self.dataset, self._client = dataset, client
        about = f"{type(dataset).__name__}[i]"
        self._computation = Computation.of(about, FORMAT, name_of_dataset(dataset), may_share)
        self._contexts: dict[str, Context] = {}
        self._checked: dict[str, Context | None] = {}

    def forget_checks(self) -> None:
        """Other code has run, and may have changed what the samples share."""
        self._checked.clear()

    def find(self, index: Any) -> Kept | None:
        if (key := self._key(index)) is None:
            return None
        entry, left = self._client.find(key, is_hit=False), _CANDIDATES
        while entry:
            name, steps, digest, node = _parse(entry.meta.decode())[0]
            context = self._checked[name] if name in self._checked else self._check(name)
            store = entry.owner if type(entry.owner) is Store else None
            if context and context.own_digest(steps) == digest:
                if store:
                    store.note_use(entry)
                return Kept(node, entry)
            left -= 1
            entry = store.find(key.digest, False, before=entry) if store and left else None
        return None

    def keeps_changing(self, index: Any) -> bool:
        """Whether its latest entries were all out of date before they were used."""
        key, store, entry = self._key(index), self._client.store, None
        if not (key and store):
            return False
        for _ in range(_WASTED):
            if (entry := store.find(key.digest, False, before=entry)) is None or store.was_used(
                entry
            ):
                return False
        return True

    def keep(self, index: Any, sample: Encoded, reads: Reads) -> bool:
        """Returns whether there was room."""
        if (key := self._key(index)) is None:
            return False
        name, client = reads.context_name, self._client
        context = _context_key(name)
        if not (
            client.find(context, is_hit=False)
            or client.keep_encoded(context, to_json(reads.shared))
        ):
            return False
        meta = to_json([name, reads.own, digest_of(reads.own_facts), sample.root])
        return client.keep_encoded(key, meta, sample) is not None

    def _key(self, index: Any) -> Key | None:
        try:
            part = b"%d" % index if type(index) is int else to_json(inline(index))
        except Unsupported:
            return None
        return self._computation.key(b"", b"sample", part)

    def _check(self, name: str) -> Context | None:
        context = self._contexts.get(name)
        if context is None and (entry := self._client.find(_context_key(name), is_hit=False)):
            if len(self._contexts) >= _MOST_CONTEXTS:
                self._contexts.clear()
            context = self._contexts[name] = Context(self.dataset, json.loads(entry.meta), name)
        found = self._checked[name] = context if context and context.holds() else None
        return found


def _context_key(name: str) -> Key:
    return _CONTEXTS.key(b"", b"context", name.encode())  # type: ignore[return-value]


def name_of_dataset(dataset: Any) -> tuple[Any, ...]:
    """Its class, and the lengths and folders of what it holds. A label or a setting is no part."""
    facts, level = set(), [dataset]
    for _ in range(4):
        for each in level:
            if isinstance(each, PurePath) or (type(each) is str and each.startswith(("/", "."))):
                facts.add(os.path.dirname(each) if "." in os.path.basename(each) else str(each))
            elif (
                isinstance(each, (list, np.ndarray))
                and getattr(each, "ndim", 1)
                and len(each) > BULK
            ):
                facts.add(str(len(each)))
        level = [part for each in level[:32] for part in _first_parts(each)]
    return type(dataset).__qualname__, *sorted(facts)


def _first_parts(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return list(islice(value, 1))
    with suppress(AttributeError):
        if hasattr(type(value), "__getitem__") and type(value).__dictoffset__:
            return list(islice(object.__getattribute__(value, "__dict__").values(), 64))
    return []
