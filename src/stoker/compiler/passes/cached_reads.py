"""Puts one cached call in the place of a file's reader and the pure calls that follow it."""

import operator

from stoker.compiler.batching import batch_steps
from stoker.compiler.cached_read import CachedRead
from stoker.compiler.graph import Graph, Node, example_of, is_constant, is_folded, needed_for
from stoker.compiler.guards import Guards, may_copy
from stoker.compiler.primitives import CACHED_READ, CONTAINER_OPS, TRANSFORMS
from stoker.errors import Unsupported
from stoker.ops.libraries.python import GETITEM
from stoker.ops.op import Effect, Form
from stoker.ops.values import Family, family_of, is_immutable, nbytes_of

# A call with no whole-batch form is cached too, if it makes the entry at most this much larger.
_GROWTH = 4


def cache_reads(graph: Graph, guards: Guards) -> Graph:
    # Each rewrite makes new nodes, so the reads are found by their number.
    for number in range(len(graph.reads)):
        graph = _cache(graph, graph.reads[number], guards)
    return graph


def _cache(graph: Graph, reader: Node, guards: Guards) -> Graph:
    """One large value is kept, at the `cut`. Sizes and other small values are kept beside it."""
    derived = _derived_from(reader, graph)
    small = [node for node in derived if is_immutable(node.example)]
    large = [node for node in derived if node not in small]

    def is_used_outside(node: Node, inside: list[Node]) -> bool:
        return node is graph.result or any(user not in inside for user in graph.users[node])

    exits = [node for node in large if is_used_outside(node, derived)]

    def after(cut: Node | None) -> list[Node]:
        """The large values that would still be computed for each sample."""
        needed = needed_for(exits, lambda node: node is cut or node not in large)
        return [node for node in needed if node in large and node is not cut]

    cut = _best_cut([node for node in large if reader not in after(node)])
    if cut is None and exits:
        return graph
    still_computed = after(cut)
    replaced = [node for node in derived if node not in still_computed]
    outputs = [cut] if cut and exits else []
    outputs += [node for node in small if is_used_outside(node, replaced)]
    needed = set(needed_for(replaced))
    inside = [node for node in derived if node in needed]
    try:
        function = CachedRead(inside, outputs)
    except Unsupported:
        return graph
    for each in (each for node in inside for each in node.operands):
        if is_constant(each) and not is_folded(each):
            guards.content(example_of(each))

    example = outputs[0].example if len(outputs) == 1 else ()
    read = Node(CACHED_READ, function, reader.args[:1], reader.site, {}, Effect.READ, example)
    new = {reader: read}
    for number, output in enumerate(outputs):
        part = Node(GETITEM, operator.getitem, (read, number), output.site, example=output.example)
        new[output] = read if len(outputs) == 1 else part
    return graph.rewrite(new, obsolete=[node for node in replaced if node not in new])


def _derived_from(reader: Node, graph: Graph) -> list[Node]:
    """The reader, and the nodes that depend on nothing else that varies."""
    found = [reader]
    for node in graph.nodes[graph.nodes.index(reader) + 1 :]:
        is_pure = node.effect is Effect.PURE and node.op is not TRANSFORMS and not node.op.threaded
        # The sample's own tuple or dict stays, so that each field is a column of the batch.
        is_pure = is_pure and not (node is graph.result and node.op in CONTAINER_OPS)
        if is_pure and node.varying and set(node.varying) <= set(found) and _may_freeze(node):
            found.append(node)
    return found


def _may_freeze(node: Node) -> bool:
    """Whether a guard would notice a change to the constants that a `CachedRead` copies."""
    parameters = [vars(node.function)] if node.op.form is Form.TRANSFORM else []
    return all(map(may_copy, filter(is_constant, (*parameters, *node.operands))))


def _best_cut(candidates: list[Node]) -> Node | None:
    """The last of the smallest, or a later one that saves a slow call for a few more bytes."""
    sized = [(node, size) for node in candidates if (size := _cached_bytes(node.example))]
    least, best = min((size for _, size in sized), default=0), None
    for node, size in sized:
        is_quick = size > least and (node.op.image or batch_steps(node))
        if best is None or (size <= _GROWTH * least and not is_quick):
            best = node
    return best


def _cached_bytes(value: object) -> int:
    """0 if the cache could not give it back as it is, such as an image that has its file open."""
    is_file = family_of(value) is Family.IMAGE and type(value).__name__ != "Image"
    return 0 if is_file else nbytes_of(value)
