"""Tracks which traced values share memory, so that a write through one of them is not missed."""

from stoker.compiler.graph import NO_EXAMPLE, Node, example_of
from stoker.compiler.primitives import CONTAINER_OPS
from stoker.memory.leases import NUMPY_DTYPES
from stoker.ops.op import BatchRule
from stoker.ops.values import ARRAY_FAMILIES, Family, family_of, is_immutable


class Aliases:
    def __init__(self) -> None:
        # The node that made the memory which each node may lie in. None means the Dataset's own.
        self.owners: dict[Node, Node | None] = {}
        self.overwritten: set[Node] = set()  # changed in place, under another name

    def add(self, node: Node) -> None:
        self.owners[node] = self._owner(node)

    def _owner(self, node: Node) -> Node | None:
        if node.op in CONTAINER_OPS:
            return node if all(map(self.owners.get, node.inputs)) else None
        if node.op.writes:
            return node  # it is given a copy
        if not node.op.aliases:
            # A new list may still hold the Dataset's objects, as `self.rows[i] + [0]` does.
            holds = _holds_objects(node.example) and any(map(_holds_objects, node.args))
            return None if holds else node
        source, *others = [*filter(_has_memory, node.args)] or [node]
        if others and not node.op.batch and family_of(node.example) in ARRAY_FAMILIES:
            return None  # it may be any of them, as in `max(a, b)`
        if type(source) is not Node:
            return None
        if source is node or _changes_dtype(node, source):
            return node
        if source.op in CONTAINER_OPS:
            is_array = family_of(node.example) in ARRAY_FAMILIES
            is_new_array = is_array and node.op.batch is BatchRule.CONVERT
            return node if is_new_array else None
        return self.owners.get(source)

    def overwrite(self, target: Node, result: Node | None = None) -> None:
        """`target` has been written to. Only `result` stands for its new content."""
        for node, owner in self.owners.items():
            is_stale = owner is self.owners[target] and node is not result and _is_mutable(node)
            may_hold = node.op in CONTAINER_OPS or (owner is None and _is_mutable(node))
            if is_stale or (may_hold and self.overwritten.intersection(node.inputs)):
                self.overwritten.add(node)


def _is_mutable(node: Node) -> bool:
    return node.example is not NO_EXAMPLE and not is_immutable(node.example)


def _has_memory(value: object) -> bool:
    is_data = type(value) is Node or family_of(value) not in (None, Family.OTHER)
    return is_data and not is_immutable(example_of(value))


def _holds_objects(value: object) -> bool:
    example = example_of(value)
    is_array = family_of(example) is Family.ARRAY
    return type(example) in (list, tuple) or (is_array and example.dtype.hasobject)


def _changes_dtype(node: Node, source: Node) -> bool:
    """Then it copies. Only a fixed source is sure to have another dtype for every sample."""
    ends = (source.example, node.example)
    if not (node.op.batch is BatchRule.CONVERT and source.fixed):
        return False
    if not all(family_of(each) in ARRAY_FAMILIES for each in ends):
        return False
    before, after = (str(NUMPY_DTYPES.get(each.dtype, each.dtype)) for each in ends)
    return before != after
