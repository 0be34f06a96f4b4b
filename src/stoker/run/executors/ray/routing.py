"""Which node gets which actors, and which samples."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from stoker.compiler.datasets.rows import int_array
from stoker.compiler.recorded.decorator import cached
from stoker.errors import Unsupported
from stoker.order.tasks import Task
from stoker.run.executors.ray.connection import ClusterNode
from stoker.state.reach import Reach


def actors_by_node(nodes: Sequence[ClusterNode], count: int) -> dict[ClusterNode, int]:
    """In proportion to the CPUs. A larger count only ever adds to a node's share."""
    shares = {node: 0 for node in nodes if node.cpus}
    if not shares:
        raise RuntimeError(
            'executor="ray" found no node with CPUs in the Ray cluster. Add one, and with an '
            "autoscaler keep it up through min_workers."
        )
    for _ in range(count):
        shares[min(shares, key=lambda node: (shares[node] / node.cpus, -node.cpus))] += 1
    return {node: share for node, share in shares.items() if share}


def positions_by_node(
    task: Task, weights: Mapping[ClusterNode, int]
) -> dict[ClusterNode, list[int]]:
    """Rendezvous hashing: when a node comes or goes, the others keep the samples they had."""
    salts = np.array([[xxh3_64_intdigest(node.id.encode())] for node in weights], np.uint64)
    uniform = ((_scramble(_keys(task) ^ salts) >> np.uint64(12)) + 0.5) / (1 << 52)
    winners = (np.log(uniform) / np.array([[weight] for weight in weights.values()])).argmax(0)
    positions = np.asarray(task.positions)
    shares = {node: positions[winners == number].tolist() for number, node in enumerate(weights)}
    return {node: own for node, own in shares.items() if own}


def uses_cached(found: Reach) -> bool:
    """Whether the code calls `stoker.cached`. Look-ups would show that too late."""
    return cached.__module__ in found.modules


def _keys(task: Task) -> NDArray[np.uint64]:
    try:
        return int_array(task.indices).view(np.uint64)
    except Unsupported:
        texts = (ascii(index).encode() for index in task.indices)
        return np.array(list(map(xxh3_64_intdigest, texts)), np.uint64)


def _scramble(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
