"""Puts off the known operations that have succeeded before, and gives handles for them."""

import warnings
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from stoker.adapters.pillow import pixels_behind
from stoker.cache.cache import CacheClient
from stoker.cache.codec import build
from stoker.compiler.recorded.keyed import keeping, results
from stoker.compiler.recorded.keyed.arguments import are_plain, frozen
from stoker.compiler.recorded.keyed.forcing import Forcer
from stoker.compiler.recorded.keyed.keys import key_of_call
from stoker.compiler.recorded.keyed.nodes import (
    DeferredCall,
    Evaluator,
    Expression,
    Handle,
    Note,
    Notes,
    run,
    value_of,
)
from stoker.compiler.recorded.keyed.opened import FILES, OpenedImage, file_behind
from stoker.compiler.recorded.keyed.sites import CallSite
from stoker.compiler.recorded.modes import Modes, process_facts
from stoker.compiler.recorded.warned import Warnings, digest_of_filters
from stoker.compiler.recorded.whole.reads import READERS
from stoker.compiler.spot_check import SpotCheck
from stoker.errors import Unsupported
from stoker.ops.image.lazy import STEADY_FORMATS
from stoker.ops.op import Access, Decoding, Effect, Form, Op
from stoker.ops.records import records_named
from stoker.state.kinds import ABSENT

# What `apply` returns if the call is to be made for real.
AS_IT_IS: Any = object()
_MOST_ROOTS = 16
# About what it costs to follow a handle through the code that it is given to.
_HANDLE_SECONDS = 5e-4
_SMALL_BYTES = 256  # such as a list of an image's sides
_NO_STAMPS: list[Any] = []


class Callee(NamedTuple):
    name: str  # it goes into keys; `explain()` shows it up to the first space
    function: Callable[..., Any]
    # The record for a call with these real arguments, if there is one.
    choose: Callable[[list[Any], dict[str, Any]], Op | None]
    is_sure: bool = False  # it decodes a whole file, which is worth keeping whatever was drawn
    borrows: bool = False  # as all of its records do


class KeyedGraph(Forcer):
    def __init__(
        self, client: CacheClient | None, spot_check: SpotCheck, evaluator: Evaluator
    ) -> None:
        super().__init__(client, spot_check, evaluator)
        self.warnings = Warnings()
        self.is_repeat = False  # this sample has been loaded before, and kept as far as it could be
        self.on_gain: Callable[[], object] = lambda: None
        self._roots: dict[tuple[str, int], CallSite] = {}
        self._states: dict[str, str] = {}
        self.begin_sample(None)

    def begin_batch(self) -> None:
        self._states.clear()
        self.modes = Modes.now()

    def begin_sample(self, has_drawn: Callable[[], bool] | None) -> None:
        """Without `has_drawn`, each site goes by what earlier samples have shown."""
        self._has_drawn, self._filters = has_drawn, warnings.filters
        self._notes: dict[str, Notes] = {}
        self._counts: dict[str, int] = {}
        self.has_escaped = self.was_refused = False
        self.found_bytes, self.saved_seconds = 0, 0.0

    def end_sample(self) -> None:
        notes, self._notes = self._notes, {}
        for each in notes.values():
            # Only small results were needed, such as a size or a mean, and the notes hold those.
            root = each.root
            is_open = self.may_keep and not (each.is_worthwhile or each.lacks_room)
            if root and each.has_small and is_open and keeping.decodes(root):
                self._count(root, not each.has_news)
            each.root = None
            each.save()

    # Operations

    def apply(self, callee: Callee, args: Any, options: Any, root: Op | None = None) -> Any:
        """The call's result, or a handle for it, or `AS_IT_IS`.

        `root` is the record of a call that has no lazy argument.
        """
        args = list(map(self._lazy_or_real, args))
        options = options and {name: self._lazy_or_real(each) for name, each in options.items()}
        lazy = [each for each in (*args, *options.values()) if isinstance(each, Handle)]
        if self.client is None or not (lazy or root):
            return AS_IT_IS
        site = lazy[0].node.site.child(callee.name) if lazy else self._root(callee)
        site.calls += 1
        if self._has_drawn and not site.follows_draw:
            site.follows_draw, site.is_judged = self._has_drawn(), True
        if site.is_random and site.needs_real:
            return AS_IT_IS
        if root and not lazy and not self._is_worth_a_key(site, root, args):
            return AS_IT_IS
        if not self.modes.hold():
            return AS_IT_IS
        call, stamps = "", _NO_STAMPS
        try:
            if not site.is_random:
                call, stamps = key_of_call(callee.name, site, args, options, root)
        except Unsupported:
            return AS_IT_IS
        if lazy:
            notes = lazy[0].node.notes
        elif not call:
            return AS_IT_IS
        elif call in self._notes:
            notes = self._notes[call]
        else:
            notes = self._notes[call] = Notes(self.client, call.encode())
        if not (lazy or self.may_keep or notes.were_found):
            return AS_IT_IS
        found = notes.by_call.get(call)
        if found and self._holds(note := Note(*found), call):
            site.hits += 1
            return self._result(callee, note, notes, site, args, options, stamps)
        # Any file may be one that no earlier draw has chosen.
        is_repeat = notes.were_found or (self.is_repeat and not (lazy or stamps))
        is_surprise = (
            not found and (site.varies or not lazy) and not any(each.node.is_new for each in lazy)
        )
        site.misses += bool(call and is_repeat and is_surprise)
        result = self._first_run(callee, call, notes, site, args, options, stamps)
        site.needs_real = result is AS_IT_IS and not callee.borrows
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
        return op.effect is Effect.READ or decodes or (site.is_judged and not site.follows_draw)

    def _holds(self, note: Note, call: str) -> bool:
        is_quiet = not note.filters or note.filters == digest_of_filters()
        return is_quiet and note.key == self._node_key(call, note.target)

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
            image = self._evaluator.adopt(each.node.get())
            # A call that was put off has loaded it, and that may change its mode or size.
            if each.is_loaded and image.format not in STEADY_FORMATS:
                image.load()
        inputs, named = list(map(_node_of, args)), {n: _node_of(v) for n, v in options.items()}
        lends = callee.borrows and not is_steady
        values = [e.borrow() if lends and type(e) is Expression else value_of(e) for e in inputs]
        named_values = {name: value_of(each) for name, each in named.items()}
        op = callee.choose(values, named_values)
        if op is None or not _can_be_put_off(op, args, bool(lazy), is_steady):
            return AS_IT_IS
        if not (call or are_plain([v for v in given if not isinstance(v, Handle)])):
            return AS_IT_IS
        is_steady = is_steady or bool(call and op.attach)
        # If the result will not be kept, the pixels are. That of `load` is only a view of them.
        for each in opened if not is_steady or (op.aliases and op.form is Form.METHOD) else ():
            self._cache_pixels(each.node, each.node.get())
        try:
            with self.warnings:
                result, seconds = run(callee.function, op.writes, values, named_values)
        except Unsupported:
            return AS_IT_IS
        if is_steady and (pixels := pixels_behind(result)):
            # What is worth keeping depends on the time that it really takes.
            began = perf_counter()
            pixels.data()
            seconds += perf_counter() - began
        for each in opened:
            each.is_loaded |= not each.node.value.tile
        small = results.small_node(result, op) if not op.writes else None
        shared = [
            number
            for number, each in enumerate((*values, *named_values.values()))
            if not (op.attach or op.writes or small) and results.shares(result, each, op)
        ]
        is_view = shared == [0] and isinstance(args[0], Handle)
        is_steady = is_steady or bool(small and call and site.is_steady(is_sure=True))
        # A reader gives None for a fault that may pass, and an iterator changes as it is used.
        is_odd = (result is None and bool(stamps)) or hasattr(type(result), "__next__")
        if is_steady and (is_view or not shared) and not (is_odd or self._may_warn_later()):
            file = file_behind(args)
            note = Note(
                self._node_key(call, op.target),
                op.target,
                records_named(op.target).index(op),
                seconds,
                small,
                is_view=is_view,
                position=None if file is None or file.closed else file.tell(),
                loads=any(each.is_loaded for each in opened),
                filters=digest_of_filters() if self.warnings.were_given else "",
            )
            if not small:
                cls = f"{type(result).__module__}:{type(result).__qualname__}"
                form, size = results.form_of(result), results.size_of(result)
                note = note._replace(cls=cls, form=form, nbytes=size)
            try:
                made = self._result(callee, note, notes, site, args, options, stamps, result)
            except Unsupported:
                pass
            else:
                notes.add(call, note)
                return made
        if op.writes or op.attach or any(isinstance(given[number], Handle) for number in shared):
            return AS_IT_IS
        for handle in lazy if not small else ():
            self.settle(handle.node)
        return result

    def _may_warn_later(self) -> bool:
        """Whether the latest call gave a warning, unless filters from outside the sample hid it."""
        has_own_filters = warnings.filters is not self._filters
        return self.warnings.were_given and (has_own_filters or bool(self.warnings.shown()))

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
        first: Any = args[0] if args else None
        op = records_named(note.target)[note.record]
        if value is ABSENT:
            if op.writes and not _can_be_put_off(op, args, True, True):
                return AS_IT_IS
            for each in (*args, *options.values()):
                if type(each) is OpenedImage:
                    each.is_loaded |= note.loads
            if note.position is not None and not (file := file_behind(args)).closed:
                file.seek(note.position)
        if site.parent and (note.nbytes > _SMALL_BYTES or note.seconds > _HANDLE_SECONDS):
            site.parent.extended_at = site.parent.results
        if note.small:
            notes.has_small = True
            return build(note.small[0]) if value is ABSENT else value
        if op.attach and not isinstance(first, Handle):
            return AS_IT_IS
        if op.attach and first.attached:
            key, _, kept = first.attached
            return kept if key == note.key else AS_IT_IS
        named = options and {name: frozen(each) for name, each in options.items()}
        call = DeferredCall(callee.function, list(map(frozen, args)), named, stamps)
        node = Expression(op, call, note, notes, site, self.client, self._evaluator)
        node.is_new = value is not ABSENT
        node.value = ABSENT if note.is_view else value
        site.results += 1
        notes.root = notes.root or node
        self.on_gain()
        if op.writes:
            first.node = node
            return None if op.name == "setitem" else first
        if op.decoding is Decoding.LAZY_IMAGE and op.effect is Effect.READ:
            return OpenedImage(node, first if type(first) in FILES else None)
        handle: Handle = Handle(node, first if note.is_view else None)
        if op.attach:
            first.attached = (note.key, op.attach, handle)
        elif note.is_view:
            first.views.append(weakref.ref(handle))
        return handle


def _can_be_put_off(op: Op, args: list[Any], has_lazy: bool, is_steady: bool) -> bool:
    if op.polyfill or op.access is Access.ENTRIES:
        return False
    if op.writes:
        # The handle gets a new node, so nothing else may share its memory.
        target = args[0]
        is_alone = type(target) is Handle and target.base is None
        is_alone = is_alone and not any(view() is not None for view in target.views)
        is_array = is_alone and target.node.note.cls in results.ARRAY_NAMES
        return is_steady and is_array and (op.aliases or op.name == "setitem")
    # What a lazy argument reads by its name would not be in the key.
    return op.effect is Effect.PURE or (op.effect is Effect.READ and not has_lazy)


def _node_of(argument: Any) -> Any:
    return argument.node if isinstance(argument, Handle) else argument
