"""The actors of this process. An actor takes seconds to start, so all loaders share them."""

import weakref
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from xxhash import xxh3_128

from stoker.cache.cache import Cache
from stoker.notices import warn
from stoker.run.executors.ray import connection
from stoker.run.executors.ray.actor import Actor
from stoker.run.executors.ray.bundle import Bundle
from stoker.run.executors.ray.connection import ClusterNode, library
from stoker.run.executors.ray.routing import actors_by_node

_CONTROL = "control"

_pools: dict[Any, "ActorPool"] = {}


@dataclass(eq=False)
class ActorHandle:
    """One actor, as the loader sees it."""

    node: ClusterNode
    remote: Any  # Ray's own handle
    started: Future[str]  # gives the vector instructions that torch uses there
    dead: bool = False

    @property
    def ready(self) -> bool:
        return not self.dead and self.started.done() and not self.started.exception()

    def interrupt(self, method: str, *arguments: Any) -> Any:
        """A call that does not queue behind the work."""
        return getattr(self.remote, method).options(concurrency_group=_CONTROL).remote(*arguments)

    def end(self) -> None:
        if not self.dead:
            self.dead = True
            library().kill(self.remote)


class ActorPool:
    """`numbers` names caches and replicas to the actors. `caches` has each cache's number."""

    def __init__(self) -> None:
        self._identity = connection.identity()
        # No CPUs are reserved: idle actors would keep the cluster's other work from starting.
        self._class = library().remote(num_cpus=0, concurrency_groups={_CONTROL: 1})(Actor)
        self._actors: dict[ClusterNode, list[ActorHandle]] = {}
        self._uploaded: weakref.WeakKeyDictionary[Any, tuple[bytes, Any]] = (
            weakref.WeakKeyDictionary()
        )
        self.caches: weakref.WeakKeyDictionary[Cache, int] = weakref.WeakKeyDictionary()
        self.numbers = count(1)

    @property
    def connected(self) -> bool:
        """To be checked before any call, as Ray would start a new cluster for it."""
        return connection.identity() == self._identity

    def check_connection(self) -> None:
        if not self.connected:
            raise RuntimeError("Ray was shut down in the middle of an epoch. Start it again.")

    def actors(self, wanted: int) -> list[ActorHandle]:
        """That many actors on the nodes that live. Those that are new may still be starting."""
        nodes, chosen = connection.live_nodes(), []
        for node in self._actors.keys() - set(nodes):
            for actor in self._actors.pop(node):
                actor.dead = True
        for node, share in actors_by_node(nodes, wanted).items():
            actors = self._actors.setdefault(node, [])
            actors += [self._start(node, slot) for slot in range(len(actors), share)]
            for slot, actor in enumerate(actors[:share]):
                actors[slot] = self._start(node, slot) if actor.dead else actor
            chosen += actors[:share]
        return chosen

    def upload(self, bundle: Bundle, sender: object) -> Any:
        """A reference to the bundle. It is sent only if it is not the sender's last one."""
        rest = (vars(bundle.versions), bundle.folder, bundle.import_paths, bundle.sources)
        digest = xxh3_128(bundle.pickled)
        digest.update(ascii(rest).encode())
        if sender not in self._uploaded or self._uploaded[sender][0] != digest.digest():
            self._uploaded[sender] = (digest.digest(), library().put(bundle))
        return self._uploaded[sender][1]

    def _start(self, node: ClusterNode, slot: int) -> ActorHandle:
        strategies = library().util.scheduling_strategies
        there = strategies.NodeAffinitySchedulingStrategy(node.id, soft=False)
        # Only the first actor on a node compiles kernels.
        remote = self._class.options(scheduling_strategy=there).remote(node.id, slot == 0)
        return ActorHandle(node, remote, remote.cpu_capability.remote().future())


def actor_pool() -> ActorPool:
    connection.connect()
    if (key := connection.identity()) not in _pools:
        _pools.clear()
        _pools[key] = ActorPool()
    return _pools[key]


def warn_of_other_processors(actors: list[ActorHandle]) -> None:
    own = torch.backends.cpu.get_cpu_capability()
    for actor in actors:
        if actor.ready and actor.started.result() != own:
            warn(
                f"torch runs its {actor.started.result()} code on {actor.node} and its {own} code "
                "here, so the last bits of floats may differ. Set ATEN_CPU_CAPABILITY to the "
                "lower of the two everywhere."
            )
