"""Times a loader's first batch from its first samples, so that workers need not wait for it."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from stoker.order.tasks import Task
from stoker.plan.plan import Plan
from stoker.ranges import stage
from stoker.run.executors.jobs import Mode, bytes_in, perform
from stoker.run.timing import Cost, Stopwatch

# The share of the batch that is timed for the forecast.
_TIMED_SHARE = 16


def can_forecast(plan: Plan, task: Task) -> bool:
    """Whether the batch is loaded sample by sample, and so is the same if it is cut."""
    return len(task.positions) > 1 and not (
        plan.choice.compiled or plan.in_background or plan.plain.whole
    )


def run_with_forecast(
    plan: Plan, task: Task, forecast: Callable[[Cost, int], None]
) -> tuple[Any, Cost]:
    """The batch and its cost. On the way, `forecast` is given its likely cost and bytes.

    The first sample pays for imports and the like, so it is left out of the costs.
    """
    size, stopwatch = len(task.positions), Stopwatch()
    known = 1 if size < 4 else 1 + max(size // _TIMED_SHARE, 1)
    loaded, total = [], Cost()
    with stage("samples"):
        for start, stop in pairwise(sorted({0, 1, known, size})):
            stopwatch.start()
            loaded.append(perform(plan, Mode.LOAD, task.part(start, stop)))
            cost = stopwatch.stop()
            if stop == known:
                scale = size / (stop - start)
                forecast(cost.times(scale), int(bytes_in(loaded[-1][0]) * scale))
            if start:
                total = total.plus(cost.times(size / (size - 1)))
        stopwatch.start()
        with stage("collate"):
            batch = perform(plan, Mode.JOIN, task, loaded)
    return batch, total.plus(stopwatch.stop())
