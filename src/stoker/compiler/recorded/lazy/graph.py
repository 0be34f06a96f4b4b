"""Gives known operations keys, puts off those that have succeeded before, and forces handles."""

import marshal
import os
import weakref
from collections.abc import Callable
from functools import partial
from math import inf
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from stoker.cache.cache import CacheClient
from stoker.cache.codec import build
from stoker.cache.content import Content, is_constant_type, path_stamp
from stoker.cache.scope import scope_now
from stoker.compiler.recorded.lazy import keeping, results
from stoker.compiler.recorded.lazy.nodes import (
    DeferredCall,
    Expression,
    Handle,
    Note,
    Notes,
    Remade,
    changed_meanwhile,
    copy_of,
    run,
    value_of,
)
from stoker.compiler.recorded.lazy.opened import FILES, load_through_cache, open_file
from stoker.compiler.recorded.lazy.sites import CallSite
from stoker.compiler.recorded.report import Recording
from stoker.compiler.recorded.warned import Warnings
from stoker.compiler.recorded.whole.reads import READERS, process_facts
from stoker.compiler.spot_check import SpotCheck
from stoker.compiler.steps import CACHED, Step
from stoker.errors import Unsupported
from stoker.ops.op import Access, Decoding, Effect, Op
from stoker.ops.records import records_named
from stoker.state.compare import difference
from stoker.state.kinds import ABSENT, ATOMS

# What `apply` returns if the call is to be made for real.
AS_IT_IS: Any = object()
_MOST_ROOTS = 16
_MOST_KEYED_BYTES = 64 << 20


class Callee(NamedTuple):
    name: str  # it goes into keys; `explain()` shows it up to the first space
    function: Callable[..., Any]
    # The record for a call with these real arguments, if there is one.
    choose: Callable[[list[Any], dict[str, Any]], Op | None]
    is_sure: bool = False  # it decodes a whole file, which is worth keeping whatever was drawn


class OpenedImage(Handle):
    """For `Image.open`. What has been done to it decides the state that it is forced in."""

    __slots__ = ("file", "is_closed", "is_loaded")

    def __init__(self, node: Expression, file: Any) -> None:
        super().__init__(node)
        self.file, self.is_closed, self.is_loaded = file, False, False

    @property
    def is_usable(self) -> bool:
        """Whether it is still lazy, and its pixels can be had."""
        is_closed = self.is_closed or (self.file and self.file.closed)
        return self.value is ABSENT and (self.is_loaded or not is_closed)

    def open_its_file(self) -> None:
        """Before the pixels may be read, so that the user's own file moves as it would."""
        node, file = self.node, self.file
        if node.value is ABSENT and file and not (file.closed or self.is_loaded):
            position = file.tell()
            node.value = node.call.function(file, *node.call.args[1:], **node.call.options)
            file.seek(position)


class KeyedGraph:
    def __init__(
        self, client: CacheClient | None, spot_check: SpotCheck, report: Recording
    ) -> None:
        self.client, self._spot_check, self._report = client, spot_check, report
        self.warnings = Warnings()
        self.find_room: Callable[[], float] = lambda: inf  # the cache's bytes for each sample
        self._room: float | None = None
        self.may_keep = True
        self.is_repeat = False  # this sample has been loaded before, and kept as far as it could be
        self.kept_bytes = self.gains = self.fusions = 0
        self.keeping_seconds = 0.0
        self.on_gain: Callable[[], object] = lambda: None
        self._roots: dict[tuple[str, int], CallSite] = {}
        self._states: dict[str, str] = {}
        self.begin_sample(None)

    def begin_batch(self) -> None:
        self._states.clear()

    def begin_sample(self, has_drawn: Callable[[], bool] | None) -> None:
        """Without `has_drawn`, each site goes by what earlier samples have shown."""
        self._has_drawn = has_drawn
        self._notes: dict[str, Notes] = {}
        self._counts: dict[str, int] = {}
        self.has_escaped = self.was_refused = False
        self.found_bytes, self.saved_seconds = 0, 0.0

    def end_sample(self) -> None:
        notes, self._notes = self._notes, {}
        for each in notes.values():
            # Only small results were needed, such as a size or a mean, and the notes hold those.
            root = each.root
            if root and keeping.decodes(root) and each.has_small and self.may_keep:
                if not (each.is_worthwhile or each.lacks_room):
                    self._count(root, not each.has_news)
            each.root = None
            each.save()

    # Operations

    def apply(self, callee: Callee, args: Any, options: Any, root: Op | None = None) -> Any:
        """The call's result, or a handle for it, or `AS_IT_IS`.

        `root` is the record of a call that has no lazy argument.
        """
        args = [self._lazy_or_real(each) for each in args]
        options = {name: self._lazy_or_real(each) for name, each in options.items()}
        lazy = [each for each in (*args, *options.values()) if isinstance(each, Handle)]
        if self.client is None or not (lazy or root):
            return AS_IT_IS
        site = lazy[0].node.site.child(callee.name) if lazy else self._root(callee)
        site.calls += 1
        if self._has_drawn and not site.follows_draw:
            site.follows_draw = self._has_drawn()
        if site.is_random and site.needs_real:
            return AS_IT_IS
        if not lazy and not self._is_worth_a_key(site, root, args):  # type: ignore[arg-type]
            return AS_IT_IS
        try:
            call, stamps = (
                ("", []) if site.is_random else self._key_of(callee, site, args, options, root)
            )
        except Unsupported:
            return AS_IT_IS
        if lazy:
            notes = lazy[0].node.notes
        elif not call:
            return AS_IT_IS
        elif (notes := self._notes.get(call)) is None:  # type: ignore[assignment]
            notes = self._notes[call] = Notes(self.client, call.encode())
        found = notes.by_call.get(call)
        if found and (note := Note(*found)).key == self._node_key(call, note.target):
            site.hits += 1
            return self._result(callee, note, notes, site, args, options, stamps)
        # Any file may be one that no earlier draw has chosen.
        is_repeat = notes.were_found or (self.is_repeat and not (lazy or stamps))
        is_surprise = (
            not found and (site.varies or not lazy) and not any(each.node.is_new for each in lazy)
        )
        site.misses += bool(call and is_repeat and is_surprise)
        result = self._first_run(callee, call, notes, site, args, options, stamps)
        site.needs_real = result is AS_IT_IS
        return result

    def _lazy_or_real(self, value: Any) -> Any:
        if not isinstance(value, Handle):
            return value
        if type(value) is OpenedImage and not value.is_usable:
            return self.force(value)
        return value if value.value is ABSENT else value.value

    def _root(self, callee: Callee) -> CallSite:
        number = self._counts[callee.name] = self._counts.get(callee.name, 0) + 1
        place = (callee.name, min(number, _MOST_ROOTS))
        return self._roots.get(place) or self._roots.setdefault(place, CallSite(callee.name))

    def _is_worth_a_key(self, site: CallSite, op: Op, args: list[Any]) -> bool:
        if site.is_barren:
            return False
        # A list of texts may be a batch, which a shuffle never repeats.
        decodes = op.decodes and list not in map(type, args[:2])
        return op.effect is Effect.READ or decodes or not site.follows_draw

    def _key_of(
        self,
        callee: Callee,
        site: CallSite,
        args: list[Any],
        options: dict[str, Any],
        root: Op | None,
    ) -> tuple[str, list[Any]]:
        """A digest of the call, and the stamps of the files that it reads."""
        given = [*args, *options.values()]
        lazy = [each for each in given if isinstance(each, Handle)]
        source, stamps = b"", []
        if root and args and type(args[0]) in FILES:
            source, _, stamps = open_file(given.pop(0))
            if args[0].tell():
                raise Unsupported("the file is not at its start")
        elif root and root.effect is Effect.READ:
            stamps = _stamps(root, args, options)
            source = ascii([(os.path.abspath(path), stamp) for path, stamp in stamps]).encode()
            if stamps and args and args[0] is stamps[0][0]:
                source += ascii(given.pop(0)).encode()
        elif root and root.decodes:
            source = self._digest(given[:2])
            del given[:2]
        layout = [isinstance(each, Handle) for each in given]
        real = [each for each, is_lazy in zip(given, layout, strict=True) if not is_lazy]
        others = self._digest([*options, *layout, *real])
        site.observe(lazy[0].node.note.form if lazy else None, others)
        keys = "".join([callee.name, *(each.node.note.key for each in lazy)])
        return xxh3_128_hexdigest(keys.encode() + source + others), stamps

    def _digest(self, values: list[Any]) -> bytes:
        if ATOMS.issuperset(map(type, values)):
            return xxh3_128_digest(marshal.dumps(values, 2))
        return Content(scope_now().memo, most=_MOST_KEYED_BYTES).of(values)

    def _node_key(self, call: str, target: str) -> str:
        if (state := self._states.get(target)) is None:
            state = self._states[target] = READERS["library"](None, target) + process_facts()
        return xxh3_128_hexdigest((call + state).encode())

    def _first_run(
        self,
        callee: Callee,
        call: str,
        notes: Notes,
        site: CallSite,
        args: Any,
        options: Any,
        stamps: Any,
    ) -> Any:
        """Make the call on the nodes' own values, and see what it does."""
        given = (*args, *options.values())
        lazy = [each for each in given if isinstance(each, Handle)]
        opened = [each for each in lazy if type(each) is OpenedImage]
        is_steady = bool(call) and site.is_steady(is_sure=callee.is_sure)
        for each in opened:
            each.open_its_file()
            if not is_steady:
                self._cache_pixels(each.node, each.node.get())
        inputs, named = list(map(_node_of, args)), {n: _node_of(v) for n, v in options.items()}
        values = [value_of(each) for each in inputs]
        named_values = {name: value_of(each) for name, each in named.items()}
        op = callee.choose(values, named_values)
        if op is None or not _can_be_put_off(op, args, bool(lazy), is_steady):
            return AS_IT_IS
        if not (call or _are_plain([v for v in given if not isinstance(v, Handle)])):
            return AS_IT_IS
        is_steady = is_steady or bool(call and op.attach)
        self.warnings.forget()
        result, seconds = run(callee.function, op.writes, values, named_values)
        for each in opened:
            each.is_loaded = not each.node.value.tile
        small = results.small_node(result, op) if not op.writes else None
        shared = [
            number
            for number, each in enumerate((*values, *named_values.values()))
            if not (op.attach or op.writes or small) and results.shares(result, each, op)
        ]
        is_view = shared == [0] and isinstance(args[0], Handle)
        is_steady = (
            is_steady or bool(small and call and site.is_steady(True))
        ) and not self.warnings.shown()
        is_steady = is_steady and (is_view or not shared) and not (result is None and stamps)
        # An iterator or an open file changes as it is used.
        is_steady = is_steady and not hasattr(type(result), "__next__")
        if is_steady:
            file = _file_behind(args)
            position = None if file is None or file.closed else file.tell()
            loads = any(each.is_loaded for each in opened)
            facts = (small, "", None, 0) if small else _facts_of(result)
            note = Note(
                self._node_key(call, op.target),
                op.target,
                records_named(op.target).index(op),
                seconds,
                *facts,
                is_view,
                position,
                loads,
            )
            try:
                made = self._result(callee, note, notes, site, args, options, stamps, result)
            except Unsupported:
                pass
            else:
                notes.add(call, note)
                return made
        if op.writes or op.attach or any(isinstance(given[number], Handle) for number in shared):
            return AS_IT_IS
        for each in lazy if not small else ():
            self.settle(each.node)
        return result

    def _result(
        self,
        callee: Callee,
        note: Note,
        notes: Notes,
        site: CallSite,
        args: list[Any],
        options: dict[str, Any],
        stamps: list[Any],
        value: Any = ABSENT,
    ) -> Any:
        """Without a `value`, the call has been noted before, and is not made now."""
        assert self.client
        first, op = args[0] if args else None, records_named(note.target)[note.record]
        if value is ABSENT:
            if op.writes and not _can_be_put_off(op, args, True, True):
                return AS_IT_IS
            for each in (*args, *options.values()):
                if type(each) is OpenedImage:
                    each.is_loaded |= note.loads
            if note.position is not None and not (file := _file_behind(args)).closed:
                file.seek(note.position)
        if note.small:
            notes.has_small = True
            return build(note.small[0]) if value is ABSENT else value
        if op.attach and not isinstance(first, Handle):
            return AS_IT_IS
        if op.attach and first.attached:  # type: ignore[union-attr]
            key, _, kept = first.attached  # type: ignore[union-attr]
            return kept if key == note.key else AS_IT_IS
        named = {name: _argument(each) for name, each in options.items()}
        call = DeferredCall(callee.function, list(map(_argument, args)), named, stamps)
        node = Expression(op, call, note, notes, site, self.client)
        node.is_new = value is not ABSENT
        node.value = ABSENT if note.is_view else value
        site.results += 1
        notes.root = notes.root or node
        self.on_gain()
        if op.writes:
            first.node = node  # type: ignore[union-attr]
            return None if op.name == "setitem" else first
        if op.decoding is Decoding.LAZY_IMAGE and op.effect is Effect.READ:
            return OpenedImage(node, first if type(first) in FILES else None)
        handle = Handle(node, first if note.is_view else None)
        if op.attach:
            first.attached = (note.key, op.attach, handle)  # type: ignore[union-attr]
        elif note.is_view:
            first.views.append(weakref.ref(handle))  # type: ignore[union-attr]
        return handle

    # Forcing

    def force(self, handle: Handle) -> Any:
        if handle.value is not ABSENT:
            return handle.value
        node, self.has_escaped = handle.node, True
        if node.note.is_view:
            base = self.force(handle.base)  # type: ignore[arg-type]
            if handle.value is ABSENT:
                handle.value = node.view_of(base)
        elif type(handle) is OpenedImage:
            handle.value = self._opened(handle)
        else:
            self.settle(node)
            handle.value = node.take()
        if handle.attached:
            _, attach, kept = handle.attached
            attach(handle.value, self.force(kept))
        # From now on the value may be written to, so its views can no longer be put off.
        for reference in handle.views:
            if (view := reference()) is not None:
                self.force(view)
        return handle.value

    def _opened(self, handle: OpenedImage) -> Any:
        node, file = handle.node, handle.file
        handle.open_its_file()
        is_remade = node.value is ABSENT and file is not None
        image = node.take()
        self._cache_pixels(node, image)
        if handle.is_loaded:
            image.load()
        elif is_remade:
            image.fp.close()
        if handle.is_closed:
            image.__exit__(None, None, None)
        return image

    def _cache_pixels(self, node: Expression, image: Any) -> None:
        if self.may_keep or node.notes.were_found:
            load_through_cache(image, node, partial(self.count_pixels, node))

    def count_pixels(self, node: Expression, size: int, seconds: float) -> None:
        self._count(node, is_hit=size == 0, has_room=size >= 0)
        self.kept_bytes += max(size, 0)
        self.keeping_seconds += seconds
        self.was_refused |= size < 0

    def settle(self, node: Expression) -> None:
        """Real code needs this value: count a hit, or keep the best of those that lead to it."""
        while node.note.is_view:
            node = node.inputs[0]
        if node.is_settled or node.op.decoding is Decoding.LAZY_IMAGE:
            return
        node.is_settled, lineage = True, list(node.lineage())
        kept = [each for each in lineage if each.has_entry]
        for each in kept:
            if not (each.is_new or each.is_counted):
                each.is_counted = True
                self._count(each, True)
                self._check(each)
        if not self.may_keep or (kept and not any(each.is_new for each in lineage)):
            node.notes.lacks_room |= not kept
            return
        node.get()
        began = perf_counter()
        self._room = self._room or self.find_room()
        while chosen := keeping.choose(node, self._room or 1):
            best, value = chosen
            best.is_counted, has_room = True, best.keep(value)
            best.notes.lacks_room |= not has_room
            self._count(best, False, has_room)
            if not has_room:
                self.was_refused = True
                break
            self.kept_bytes += value.size
        self.keeping_seconds += perf_counter() - began

    def _count(self, node: Expression, is_hit: bool, has_room: bool = True) -> None:
        assert self.client
        self.client.count(is_hit, not is_hit)
        if is_hit:
            self.found_bytes += node.note.nbytes
            self.saved_seconds += node.seconds_to_compute()
        if has_room:
            self.gains += 1
            node.site.root.gains += 1
            node.notes.is_worthwhile = True
            if not node.site.is_reported:
                node.site.is_reported = True
                self._report.add(Step(", ".join(node.site.names()), "pure", CACHED))

    def _check(self, node: Expression) -> None:
        """Now and then, compare a kept value with what the library gives."""
        if self._spot_check.is_due(_CHECKED_SECONDS, node.seconds_to_compute()):

            def compare() -> str | None:
                return difference(node.get(), node.compute(), node.op.target)

            if found := self._spot_check.check("handles", compare):
                self._spot_check.fail(found)
                node.value = node.compute()


# About what a hit takes, of which the spot check gets its share.
_CHECKED_SECONDS = 2e-4


def _stamps(op: Op, args: list[Any], options: dict[str, Any]) -> list[tuple[Any, bytes]]:
    if not (op.files or args):
        raise Unsupported("its file is given by a keyword")
    is_path = op.files is None and isinstance(args[0], (str, bytes, os.PathLike))
    paths = list(op.files(*args, **options)) if op.files else args[:1] * is_path
    stamps = [(path, path_stamp(path)) for path in paths]
    if (stamps and stamps[0][1] == b"missing") or (args and isinstance(args[0], int)):
        raise Unsupported("it is not a local file")
    return stamps


def _can_be_put_off(op: Op, args: list[Any], has_lazy: bool, is_steady: bool) -> bool:
    if op.polyfill or op.access is Access.ENTRIES:
        return False
    if op.writes:
        # The handle gets a new node, so nothing else may share its memory.
        target = args[0]
        is_alone = type(target) is Handle and target.base is None
        is_alone = is_alone and not any(view() is not None for view in target.views)
        is_array = is_alone and target.node.note.cls in _ARRAY_NAMES
        return is_steady and is_array and (op.aliases or op.name == "setitem")
    # What a lazy argument reads by its name would not be in the key.
    return op.effect is Effect.PURE or (op.effect is Effect.READ and not has_lazy)


_ARRAY_NAMES = ("numpy:ndarray", "torch:Tensor")


def _are_plain(values: list[Any]) -> bool:
    """Whether a call that is given these runs no other code. It is quicker than a digest."""
    return all(
        is_constant_type(type(each))
        or type(each) in (np.ndarray, torch.Tensor, slice)
        or (type(each) in (tuple, list) and _are_plain(each))
        for each in values
    )


def _facts_of(result: Any) -> tuple[Any, ...]:
    cls = type(result)
    return (
        None,
        f"{cls.__module__}:{cls.__qualname__}",
        results.form_of(result),
        results.size_of(result),
    )


def _file_behind(args: list[Any]) -> Any:
    first = args[0] if args else None
    return first if type(first) in FILES else first.file if type(first) is OpenedImage else None


def _node_of(argument: Any) -> Any:
    return argument.node if isinstance(argument, Handle) else argument


def _argument(value: Any) -> Any:
    """What a call that is put off keeps of an argument, which may be changed meanwhile."""
    if isinstance(value, Handle):
        return value.node
    if is_constant_type(type(value)) or isinstance(value, (type, slice)):
        return value
    if type(value) in (tuple, list):
        parts = list(map(_argument, value))
        if Remade in map(type, parts):
            return Remade(lambda: type(value)(map(value_of, parts)))
        return type(value)(parts)
    if type(value) in FILES:
        return open_file(value).remade
    try:
        return copy_of(value)
    except Unsupported:
        return Remade(partial(_unchanged, value, Content(scope_now().memo).of(value)))


def _unchanged(value: Any, digest: bytes) -> Any:
    """For a library's object, which is too large to copy."""
    if Content(scope_now().memo).of(value) != digest:
        raise changed_meanwhile(f"a {type(value).__name__}")
    return value
