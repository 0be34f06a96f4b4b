"""The internals of Ray that keep a local cluster to this machine."""

import sys
from typing import Any

from stoker.adapters.selftest import self_test


@self_test("ray", "its settings for a local cluster")
def loopback_test() -> bool:
    return all(hasattr(owner, name) for owner, name, _ in _patches())


def loopback_patches() -> list[tuple[Any, str, Any]]:
    """Each is an object, the name of its attribute, and the value for that."""
    loopback_test.require()
    return _patches()


def _patches() -> list[tuple[Any, str, Any]]:
    internals = sys.modules["ray"]._private
    return [
        (internals.ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, it asks cloud metadata addresses.
        (internals.node.Node, "start_api_server", lambda *_, **__: None),
    ]
