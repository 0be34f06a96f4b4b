"""Chooses which value to keep, among those that lead to one that real code needs."""

from math import inf

from stoker.cache.codec import Encoded
from stoker.compiler.recorded.keyed.nodes import Expression
from stoker.errors import Unsupported
from stoker.ops.op import Decoding, Effect
from stoker.state.kinds import ABSENT

# What a byte in the cache is taken to cost, in seconds of each epoch. It is many times the cost of
# copying it, so a conversion to floats is done again, and a filter or a resize is not.
_SECONDS_A_BYTE = 5e-9
# A value that is not decoded from a file must at least save what its key and its copy cost.
_LEAST_SECONDS, _LEAST_A_BYTE = 4e-5, 1e-9
# So must a decoded one of this size, as an uncompressed file is read about as fast as it is copied.
_LARGE_BYTES = 128 << 10


def choose(target: Expression, room: float) -> tuple[Expression, Encoded] | None:
    """None if nothing more is worth keeping. `room` is the cache's bytes for each sample."""
    lineage, needed = target.lineage(), _needed(target, None)
    total = sum(node.note.seconds for node in needed)
    decoders = set(filter(decodes, needed))
    price = _SECONDS_A_BYTE if any(node.has_entry for node in lineage) else _LEAST_A_BYTE

    def cost(node: Expression) -> float:
        still_needed, size = _needed(target, node), node.note.nbytes
        saved = total - sum(each.note.seconds for each in still_needed)
        if decoders.issubset(still_needed) and (decoders or saved < _LEAST_SECONDS + size * price):
            return inf
        if (size > _LARGE_BYTES and saved < size * _LEAST_A_BYTE) or _is_tail(node):
            return inf
        # If not every sample will fit, those that do should save the most for each byte.
        return (size * _SECONDS_A_BYTE - saved) * min(room / size, 1)

    held = (n for n in needed if n.value is not ABSENT and n.note.nbytes)
    for value, node in sorted(((cost(node), node) for node in held), key=lambda pair: pair[0]):
        try:
            if value < inf and not (encoded := Encoded(node.value)).has_aliases():
                return node, encoded
        except Unsupported:
            continue
    return None


def decodes(node: Expression) -> bool:
    is_read = node.op.effect is Effect.READ and node.op.decoding is not Decoding.RAW
    return is_read or (node.op.decodes and node.note.seconds > _LEAST_SECONDS)


def _is_tail(node: Expression) -> bool:
    """Whether it is only a conversion of a far smaller value, which takes one pass to redo."""
    start = node
    while start.op.is_per_value and len(start.inputs) == 1:
        [start] = start.inputs
    is_keepable = start.note.nbytes > 0 and start.op.decoding is Decoding.VALUE
    return is_keepable and 4 * start.note.nbytes <= node.note.nbytes


def _needed(target: Expression, kept: Expression | None) -> list[Expression]:
    """The nodes that must be computed for the target, if one more is in the cache."""
    return [node for node in target.lineage(kept) if node is not kept and not node.has_entry]
