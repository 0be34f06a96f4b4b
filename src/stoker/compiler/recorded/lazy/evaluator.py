"""Gives keyed values by way of the kernels: images stay in the cache, and tails take one pass."""

from typing import Any

from stoker.cache.store import Entry
from stoker.compiler.recorded.fused.arrays import LazyArray, LazyArrays
from stoker.compiler.recorded.fused.images import LazyImages
from stoker.compiler.recorded.keyed.nodes import Expression
from stoker.compiler.recorded.keyed.results import ARRAY_NAMES
from stoker.state.kinds import ABSENT

# The libraries are done with a smaller result before a kernel could be started.
_LEAST_BYTES = 64 * 1024


class KernelEvaluator:
    def __init__(self, images: LazyImages, arrays: LazyArrays) -> None:
        self._images, self._arrays = images, arrays

    def unpack(self, entry: Entry) -> Any:
        return self._images.unpack(entry)

    def compute(self, node: Expression) -> Any:
        # A view must lie in its base's memory.
        tail = None if node.note.is_view else self.tail_of(node)
        return self._images.adopt(node.compute()) if tail is None else tail.compute()

    def adopt(self, value: Any) -> Any:
        return self._images.adopt(value)

    def tail_of(self, node: Expression) -> LazyArray | None:
        """The node as a look-up of an ancestor's bytes; None if it is more than that."""
        return self._tail_of(node) if node.note.nbytes >= _LEAST_BYTES else None

    def _tail_of(self, node: Expression) -> LazyArray | None:
        is_tail = node.op.is_per_value and len(node.inputs) == 1 and node.value is ABSENT
        function, args, options, _ = node.call
        if not is_tail or node.has_entry or Expression in map(type, options.values()):
            return None
        [parent] = node.inputs
        given: Any = self._tail_of(parent)
        # Only bytes can begin one, and they take less room than what is made of them.
        is_smaller = parent.note.nbytes < node.note.nbytes or parent.note.cls not in ARRAY_NAMES
        if given is None and is_smaller:
            given = parent.get()
        if given is None:
            return None
        args = [given if each is parent else each for each in args]
        return self._arrays.apply(node.op, function, args, options)  # type: ignore[no-any-return]
