"""The actors of this process. An actor takes seconds to start, so all loaders share them."""

import warnings
import weakref
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from xxhash import xxh3_128

from stoker.cache.cache import Cache
from stoker.run.executors.ray import connection
from stoker.run.executors.ray.actor import Actor
from stoker.run.executors.ray.bundle import Bundle
from stoker.run.executors.ray.connection import ClusterNode, library
from stoker.run.executors.ray.routing import actors_by_node

_CONTROL = "control"

_fleets: dict[Any, "ActorPool"] = {}


@dataclass(eq=False)
class ActorHandle:
    """One actor, as the loader sees it."""

    node: ClusterNode
    handle: Any
    greeting: Future[str]
    dead: bool = False

    @property
    def ready(self) -> bool:
        return not self.dead and self.greeting.done() and not self.greeting.exception()

    def interrupt(self, method: str, *arguments: Any) -> Any:
        """A call that does not queue behind the work."""
        return getattr(self.handle, method).options(concurrency_group=_CONTROL).remote(*arguments)

    def end(self) -> None:
        if not self.dead:
            self.dead = True
            library().kill(self.handle)


class ActorPool:
    def __init__(self) -> None:
        self._identity = connection.identity()
        # No CPUs are reserved: idle actors would keep the cluster's other work from starting.
        remote = library().remote(num_cpus=0, concurrency_groups={_CONTROL: 1})
        self._class = remote(Actor)
        self._seats: dict[ClusterNode, list[ActorHandle]] = {}
        self._sent: weakref.WeakKeyDictionary[Any, tuple[bytes, Any]] = weakref.WeakKeyDictionary()
        self.caches: weakref.WeakKeyDictionary[Cache, int] = weakref.WeakKeyDictionary()
        self.numbers = count(1)

    @property
    def connected(self) -> bool:
        """To be checked before any call, as Ray would start a new cluster for it."""
        return connection.identity() == self._identity

    def seats(self, wanted: int) -> list[ActorHandle]:
        """That many actors on the nodes that live. Those that are new may still be starting."""
        nodes, chosen = connection.live_nodes(), []
        for node in self._seats.keys() - set(nodes):
            for seat in self._seats.pop(node):
                seat.dead = True
        for node, share in actors_by_node(nodes, wanted).items():
            seats = self._seats.setdefault(node, [])
            seats += [self._start(node, slot) for slot in range(len(seats), share)]
            for slot, seat in enumerate(seats[:share]):
                seats[slot] = self._start(node, slot) if seat.dead else seat
            chosen += seats[:share]
        return chosen

    def ship(self, bundle: Bundle, sender: Any) -> Any:
        """A reference to the bundle. It is sent only if it is not the sender's last one."""
        rest = (vars(bundle.versions), bundle.folder, bundle.import_paths, bundle.sources)
        digest = xxh3_128(bundle.pickled)
        digest.update(ascii(rest).encode())
        if sender not in self._sent or self._sent[sender][0] != digest.digest():
            self._sent[sender] = (digest.digest(), library().put(bundle))
        return self._sent[sender][1]

    def _start(self, node: ClusterNode, slot: int) -> ActorHandle:
        strategies = library().util.scheduling_strategies
        there = strategies.NodeAffinitySchedulingStrategy(node.id, soft=False)
        handle = self._class.options(scheduling_strategy=there).remote(node.id, slot == 0)
        return ActorHandle(node, handle, handle.greet.remote().future())


def fleet() -> ActorPool:
    connection.connect()
    if (key := connection.identity()) not in _fleets:
        _fleets.clear()
        _fleets[key] = ActorPool()
    return _fleets[key]


def warn_of_other_processors(seats: list[ActorHandle]) -> None:
    own = torch.backends.cpu.get_cpu_capability()
    for seat in seats:
        if seat.ready and seat.greeting.result() != own:
            warnings.warn(
                f"torch runs its {seat.greeting.result()} code on {seat.node} and its {own} code "
                "here, so the last bits of floats may differ. Set ATEN_CPU_CAPABILITY to the "
                "lower of the two everywhere.",
                RuntimeWarning,
                stacklevel=2,
            )
