"""Separates time that a thread was blocked on input from time that it was kept off its core."""

import sys

from stoker.run.timing import Cost, Stopwatch


class Meter:
    """Measures once, from its creation."""

    def __init__(self) -> None:
        self._switches = _voluntary_switches()
        self._stopwatch = Stopwatch()

    def stop(self) -> Cost:
        cost = self._stopwatch.stop()
        # A hypervisor's pauses look like blocking, but the thread never gave up its core for them.
        never_slept = self._switches is not None and _voluntary_switches() == self._switches
        return Cost(cost.busy) if never_slept else cost


def _voluntary_switches() -> int | None:
    if sys.platform != "linux":
        return None
    import resource

    # Some sandboxes count none at all.
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw or None
