"""Times a new plan's batches against the plain path, which wins on small or scattered work."""

from time import perf_counter

from stoker.order.tasks import Task
from stoker.plan.plain import PlainPath

_BATCHES, _ROWS, _TRIES = 8, 32, 3
# The plain path takes longer than the first of these for any sample. Above the second, a batch's
# fixed costs do not matter.
_CLOSE_SECONDS = (1.5e-6, 2e-4)
_MARGIN, _CLEAR_MARGIN = 0.9, 3


class Race:
    def __init__(self) -> None:
        self._times: list[float] = []  # for one sample

    def is_over(self, task: Task, seconds: float) -> bool:
        """Take in a compiled batch's time."""
        self._times.append(seconds / len(task.positions))
        return len(self._times) >= _BATCHES

    def plain_wins(self, plain: PlainPath, task: Task) -> bool:
        """It loads some of the task's samples again, which compiled code allows."""
        compiled, rows = sorted(self._times)[_BATCHES // 4], task.part(0, _ROWS)
        if not _CLOSE_SECONDS[0] < compiled < _CLOSE_SECONDS[1]:
            return False
        for attempt in range(_TRIES):
            began = perf_counter()
            try:
                plain.collate(rows, *plain.load(rows))
            except Exception:
                return False
            ratio = (perf_counter() - began) / len(rows.positions) / compiled
            if ratio < _MARGIN or (attempt and ratio > _CLEAR_MARGIN):
                return ratio < _MARGIN
        return False
