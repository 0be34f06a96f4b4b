"""The result of a known operation, as a key and a way to compute it, and the handle that names it.

An `Expression` is a node that never changes, and no code of the user's sees its value. A `Handle`
is what a variable holds. When real code needs it, it is *forced*: it takes its node's value.
"""

import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from stoker.cache.cache import CacheClient
from stoker.cache.codec import Encoded, array_in, pack, parse_once, to_json, unpack
from stoker.cache.content import path_stamp
from stoker.cache.keys import Computation, Key
from stoker.cache.store import Entry
from stoker.compiler.recorded.handles import Lazy
from stoker.compiler.recorded.keyed.sites import CallSite
from stoker.errors import Unsupported
from stoker.ops.op import Decoding, Op
from stoker.state.kinds import ABSENT

FORMAT = "handles 1"
_NOTES = Computation.of("which operations have succeeded", FORMAT)
_VALUES = Computation.of("the deterministic start of samples", FORMAT)
_MOST_NOTES = 96


class Note(NamedTuple):
    """What is remembered of an operation that has succeeded, as JSON."""

    key: str  # the node's
    target: str
    record: int  # which of the target's
    seconds: float
    small: Any = None  # `[node]` for a result that is kept in the note itself
    cls: str = ""
    form: Any = None  # as `form_of` gives it
    nbytes: int = 0
    is_view: bool = False  # it is, or shares memory with, its first argument
    position: int | None = None  # of the open file that it has read from
    loads: bool = False  # it makes Pillow decode an opened image
    filters: str = ""  # if it gives a warning: a digest of the filters, which ignore it


class Notes:
    """Those of all operations that start from one file or value. They are one cache entry."""

    def __init__(self, client: CacheClient, root: bytes) -> None:
        self._client, self._key = client, _key(_NOTES, root)
        entry = client.find(self._key, is_hit=False)
        self.by_call: dict[str, Any] = parse_once(entry.meta) if entry else {}
        self.were_found = entry is not None
        self.has_news = self.is_worthwhile = self.lacks_room = self.has_small = False
        self.root: Expression | None = None

    def add(self, call: str, note: Note) -> bool:
        if len(self.by_call) >= _MOST_NOTES:
            return False
        self.by_call[call], self.has_news = note, True
        return True

    def save(self) -> None:
        if self.has_news and (self.is_worthwhile or self.were_found) and not self.lacks_room:
            self._client.keep_encoded(self._key, to_json(self.by_call))


def _key(computation: Computation, digest: bytes) -> Key:
    return computation.key(b"", b"node", digest)  # type: ignore[return-value]


class DeferredCall(NamedTuple):
    """Its arguments are nodes, and copies of the others."""

    function: Callable[..., Any]
    args: list[Any]
    options: dict[str, Any]
    stamps: list[tuple[Any, bytes]]  # of the files that it reads


class Evaluator(Protocol):
    """Gives a node's value in the quickest way."""

    def unpack(self, entry: Entry) -> Any: ...

    def compute(self, node: "Expression") -> Any: ...

    def adopt(self, value: Any) -> Any:
        """For a value that the sample has made in another way."""


class Expression:
    __slots__ = (
        "_entry",
        "call",
        "client",
        "evaluator",
        "inputs",
        "is_counted",
        "is_new",
        "is_settled",
        "note",
        "notes",
        "op",
        "seconds_to_compute",
        "site",
        "value",
    )

    def __init__(
        self,
        op: Op,
        call: DeferredCall,
        note: Note,
        notes: Notes,
        site: CallSite,
        client: CacheClient,
        evaluator: Evaluator,
    ) -> None:
        self.op, self.call, self.note, self.notes, self.site = op, call, note, notes, site
        self.client, self.evaluator = client, evaluator
        self.value: Any = ABSENT
        self.is_new = False  # it had no note
        self.is_settled = False  # what to keep for it has been decided
        self.is_counted = False  # as a hit or a miss
        self._entry: Any = ABSENT
        given = (*call.args, *call.options.values()) if call.options else call.args
        self.inputs: list[Expression] = [each for each in given if type(each) is Expression]
        # By way of each call's first lazy argument.
        before = self.inputs[0].seconds_to_compute if self.inputs else 0
        self.seconds_to_compute: float = note.seconds + before

    def lineage(self, kept: "Expression | None" = None) -> list["Expression"]:
        """Itself and its ancestors, up to those that are in the cache, as `kept` is taken to be."""
        seen, nodes = {self}, [self]
        for node in nodes:
            for each in () if node is kept or node.has_entry else node.inputs:
                if each not in seen:
                    seen.add(each)
                    nodes.append(each)
        return nodes

    @property
    def cache_key(self) -> Key:
        return _key(_VALUES, self.note.key.encode())

    @property
    def entry(self) -> Entry | None:
        # An opened image's entry holds only its pixels.
        if self.note.is_view or self.op.decoding is Decoding.LAZY_IMAGE:
            return None
        if self._entry is ABSENT:
            self._entry = self.client.find(self.cache_key)
        return self._entry  # type: ignore[no-any-return]

    @property
    def has_entry(self) -> bool:
        """A new node is not looked up."""
        return not (self.is_new and self._entry is ABSENT) and self.entry is not None

    def keep(self, value: Encoded) -> bool:
        self._entry = self.client.keep_encoded(self.cache_key, to_json(value.root), value)
        return self._entry is not None

    def get(self) -> Any:
        """The value, which the caller must neither write to nor pass on."""
        if self.value is not ABSENT:
            return self.value
        entry = self.entry
        value = self.evaluator.unpack(entry) if entry else self.evaluator.compute(self)
        # A view would go stale when its base is given away.
        if not self.note.is_view:
            self.value = value
        return value

    def borrow(self) -> Any:
        """Like `get`, for one call that only reads it. An array of bytes stays in the cache."""
        array = array_in(entry) if self.value is ABSENT and (entry := self.entry) else None
        return self.get() if array is None else array

    def take(self) -> Any:
        """The value, for the caller to own."""
        value = self.get()
        if self.op.attach and self.inputs[0].value is not ABSENT:
            return copy_of(value)
        self.value = ABSENT
        return value

    def compute(self) -> Any:
        function, args, options, stamps = self.call
        for path, stamp in stamps:
            try:
                is_same = path_stamp(path) == stamp
            except Unsupported:
                is_same = False
            if not is_same:
                raise changed_meanwhile(repr(path))
        return run(function, self.op.writes, args, options)[0]

    def view_of(self, base: Any) -> Any:
        """The same call, on the real value of its first argument."""
        function, args, options, _ = self.call
        return run(function, False, [base, *args[1:]], options)[0]


def changed_meanwhile(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} changed in the middle of a sample, before Stoker had run an earlier call that "
        "reads it. Change it between samples, or pass cache=False."
    )


def run(function: Any, writes: bool, args: list[Any], options: dict[str, Any]) -> tuple[Any, float]:
    """The result of a call on nodes' values, and its time. One that writes is given a copy."""
    values = [value_of(each) for each in args]
    named = {name: value_of(each) for name, each in options.items()}
    began = perf_counter()
    if writes:
        values[0] = copy_of(values[0])
    result = function(*values, **named)
    if writes and result is not None and result is not values[0]:
        # As for `tensor -= array`, where Python falls back on the array's `__rsub__`.
        raise Unsupported("the operation gives a new value, and writes nothing")
    return values[0] if writes else result, perf_counter() - began


def value_of(argument: Any) -> Any:
    if type(argument) is Expression:
        return argument.get()
    return argument.make() if type(argument) is Remade else argument


class Remade(NamedTuple):
    """An argument that a call uses up, such as an open file."""

    make: Callable[[], Any]


def copy_of(value: Any) -> Any:
    """With the same strides. It raises `Unsupported` for what the cache cannot hold."""
    is_dense = type(value) is np.ndarray and value.flags.c_contiguous and value.flags.aligned
    if is_dense and not value.dtype.hasobject and (copied := value.copy()).strides == value.strides:
        copied.flags.writeable = value.flags.writeable
        return copied
    if type(value) is torch.Tensor and value.is_contiguous():
        return value.clone()
    return unpack(pack(value))


class Handle(Lazy):
    """For a value that has a key. The graph forces it."""

    __slots__ = ("attached", "base", "node", "views")

    def __init__(self, node: Expression, base: "Handle | None" = None) -> None:
        self.node = node
        self.base = base  # it is a view of this one
        self.value = ABSENT
        self.views: list[weakref.ref[Handle]] = []
        # The result that it keeps, as a DICOM file does its pixels, with its key and `Op.attach`.
        self.attached: tuple[str, Callable[[Any, Any], object], Handle] | None = None
