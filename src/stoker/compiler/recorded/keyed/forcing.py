"""Gives handles their real values, and keeps in the cache the values that are worth it."""

from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import Any

from stoker.cache.cache import CacheClient
from stoker.compiler.recorded.handles import Lazy
from stoker.compiler.recorded.keyed import keeping
from stoker.compiler.recorded.keyed.nodes import Evaluator, Expression, Handle
from stoker.compiler.recorded.keyed.opened import OpenedImage, load_through_cache
from stoker.compiler.recorded.modes import Modes
from stoker.compiler.spot_check import SpotCheck
from stoker.compiler.steps import CACHED, Step
from stoker.ops.op import Decoding
from stoker.state.compare import difference
from stoker.state.kinds import ABSENT

# About what a hit takes, of which the spot check gets its share.
_CHECKED_SECONDS = 2e-4


class Forcer:
    """`KeyedGraph` adds the making of handles."""

    def __init__(
        self, client: CacheClient | None, spot_check: SpotCheck, evaluator: Evaluator
    ) -> None:
        self.client, self._spot_check, self._report = client, spot_check, spot_check.recording
        self._evaluator = evaluator
        self.room = 0.0  # the cache's bytes for each sample
        self.modes = Modes.now()  # calls are put off only under these
        self.may_keep = True
        self.kept_bytes = self.gains = 0
        self.keeping_seconds = 0.0
        # Of the latest sample:
        self.has_escaped = False  # a handle was forced
        self.was_refused = False  # the cache was full
        self.found_bytes, self.saved_seconds = 0, 0.0

    def force(self, handle: Lazy) -> Any:
        """Under the modes that held when its calls were put off."""
        with nullcontext() if self.modes.hold() else self.modes.applied():
            return self._force(handle) if isinstance(handle, Handle) else handle.force()

    def _force(self, handle: Handle) -> Any:
        if handle.value is not ABSENT:
            return handle.value
        node, self.has_escaped = handle.node, True
        if node.note.is_view:
            assert handle.base is not None
            base = self._force(handle.base)
            if handle.value is ABSENT:
                handle.value = node.view_of(base)
        elif type(handle) is OpenedImage:
            handle.value = self._opened(handle)
        else:
            self.settle(node)
            handle.value = node.take()
        if handle.attached:
            _, attach, kept = handle.attached
            attach(handle.value, self._force(kept))
        # From now on the value may be written to, so its views can no longer be put off.
        for reference in handle.views:
            if (view := reference()) is not None:
                self._force(view)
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
        node.is_settled, lineage = True, node.lineage()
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
        while chosen := keeping.choose(node, self.room):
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
            self.saved_seconds += node.seconds_to_compute
        if has_room:
            self.gains += 1
            node.site.root.gains += 1
            node.notes.is_worthwhile = True
            if not node.site.is_reported:
                node.site.is_reported = True
                self._report.add(Step(", ".join(node.site.names()), "pure", CACHED))

    def _check(self, node: Expression) -> None:
        """Now and then, compare a kept value with what the library gives."""
        if self._spot_check.is_due(_CHECKED_SECONDS, node.seconds_to_compute):

            def compare() -> str | None:
                return difference(node.get(), node.compute(), node.op.target)

            if found := self._spot_check.check("handles", compare):
                self._spot_check.fail(found)
                node.value = node.compute()
