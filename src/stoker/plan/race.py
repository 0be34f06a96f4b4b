"""Times a new plan's batches against the plain path, which wins on small or scattered work."""

from collections.abc import Callable
from math import inf
from time import perf_counter

from stoker.order.tasks import Task
from stoker.plan.plain import PlainPath

_BATCHES, _ROWS, _TRIES = 8, 32, 3
# A race is run only for times a sample in this range. The plain path is never quicker than its low
# end, and above its high end a batch's fixed costs do not matter.
_CLOSE_SECONDS = (1.5e-6, 2e-4)
_MARGIN, _CLEAR_MARGIN = 0.9, 3


class Race:
    """Collects the times of a plan's first batches, and then tries the plain path against them."""

    def __init__(self) -> None:
        self._times: list[float] = []  # for one sample

    def is_over(self, task: Task, seconds: float) -> bool:
        """Take in a compiled batch's time."""
        self._times.append(seconds / len(task.positions))
        return len(self._times) >= _BATCHES

    def plain_wins(self, compiled: Callable[[Task], object], plain: PlainPath, task: Task) -> bool:
        """Both load the task's samples again, so that neither pays for touching them first."""
        usual, rows = sorted(self._times)[_BATCHES // 4], task.part(0, _ROWS)
        if not _CLOSE_SECONDS[0] < usual < _CLOSE_SECONDS[1]:
            return False
        try:
            to_beat, best = min(usual, _seconds_a_sample(compiled, task)), inf
            for attempt in range(_TRIES):
                best = min(best, _seconds_a_sample(plain.run, rows))
                if attempt and best > _CLEAR_MARGIN * to_beat:
                    return False
            # A plan is dropped for good, so one stall on a busy host must not decide it.
            again = (_seconds_a_sample(compiled, task) for _ in range(_TRIES))
            return best < _MARGIN * to_beat and best < _MARGIN * min(again)
        except Exception:
            return False


def _seconds_a_sample(run: Callable[[Task], object], task: Task) -> float:
    began = perf_counter()
    run(task)
    return (perf_counter() - began) / len(task.positions)
