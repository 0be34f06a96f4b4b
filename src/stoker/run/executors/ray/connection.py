"""Joins a Ray cluster or starts one, and says what it is made of."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any, NamedTuple

from stoker.adapters.ray import loopback_patches
from stoker.home import how_to_install
from stoker.memory.limits import cores
from stoker.order.generators import Generators
from stoker.order.ranks import world

_LOOPBACK_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, it holds on Linux too. Otherwise Ray swaps 127.0.0.1 for a public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}

_started_here: set[tuple[Any, ...] | None] = set()


class ClusterNode(NamedTuple):
    id: str
    host: str
    cpus: float
    store_bytes: int

    def __str__(self) -> str:
        return f"node {self.host} ({self.id[:8]})"


def library() -> Any:
    try:
        return import_module("ray")
    except ModuleNotFoundError as error:
        if error.name != "ray":
            raise
        message = f'executor="ray" needs Ray. {how_to_install("ray")}'
        raise ModuleNotFoundError(message, name="ray") from None


def identity() -> tuple[Any, ...] | None:
    """Tells this connection from one before a `ray.shutdown()` or a fork. None without one."""
    ray = library()
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return os.getpid(), context.get_job_id(), context.get_node_id()


def connect() -> None:
    ray = library()
    if ray.is_initialized():
        return
    # Ray draws its port numbers from the global generator.
    with Generators({}):
        if os.environ.get("RAY_ADDRESS", "local") not in ("", "local"):
            ray.init()
            return
        with on_loopback():
            # On a machine with TPUs, Ray would ask the cloud about them.
            ray.init("local", num_cpus=cores(), resources={"TPU": 0}, include_dashboard=False)
    _started_here.add(identity())


@contextmanager
def on_loopback() -> Iterator[None]:
    """Nodes that are started inside listen on 127.0.0.1, and contact no other host."""
    library()
    with ExitStack() as undo:
        for owner, name, value in loopback_patches():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        for name, text in _LOOPBACK_ENVIRONMENT.items():
            if name in os.environ:
                undo.callback(os.environ.__setitem__, name, os.environ[name])
            undo.callback(os.environ.pop, name, None)
            os.environ[name] = text
        yield


def live_nodes() -> list[ClusterNode]:
    return sorted(
        ClusterNode(
            each["NodeID"],
            each["NodeManagerHostname"],
            each["Resources"].get("CPU", 0),
            int(each["Resources"].get("object_store_memory", 0)),
        )
        for each in library().nodes()
        if each["Alive"]
    )


def own_store_bytes() -> int:
    """The size of the object store that results arrive in."""
    own = library().get_runtime_context().get_node_id()
    return next(node.store_bytes for node in live_nodes() if node.id == own)


def share_of_cpus() -> int:
    """This rank's share of the cluster's CPUs. It starts no cluster to find out."""
    if not (library().is_initialized() or os.environ.get("RAY_ADDRESS")):
        return cores()
    connect()
    cpus = int(sum(node.cpus for node in live_nodes()))
    return max(cpus // (1 if identity() in _started_here else world()[1]), 1)
