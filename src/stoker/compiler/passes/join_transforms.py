"""Makes one node of known transforms in a row, so that a back end can fuse them."""

from dataclasses import replace

from stoker.compiler.graph import NO_EXAMPLE, Graph, Node
from stoker.compiler.primitives import TRANSFORMS, apply_in_turn
from stoker.ops.op import Effect
from stoker.state.kinds import is_image


def join_transforms(graph: Graph) -> Graph:
    runs: dict[Node, Node] = {}
    joined: list[Node] = []
    # A run cannot reach back past another run, or past anything with an effect.
    previous = graph.index
    for node in graph.nodes:
        if node.op.image:
            source, effect, args = node.args[0], node.effect, None
            if source is previous and source in runs and graph.users[source] == [node]:
                earlier = runs.pop(source)
                transforms, image = earlier.args
                args, effect = ((*transforms, node.function), image), max(effect, earlier.effect)
                joined.append(source)
            elif source.example is NO_EXAMPLE or is_image(source.example):
                args = ((node.function,), source)
            if args:
                runs[node] = replace(
                    node, op=TRANSFORMS, function=apply_in_turn, args=args, effect=effect
                )
        if node in runs or node.effect is not Effect.PURE:
            previous = node
    return graph.rewrite(runs, obsolete=joined)
