"""Chooses between threads and processes for a compiled plan over files, by timing epochs of each.

Threads start at once and copy nothing. But they run some Python for each sample, and a step that
holds the GIL keeps them from that.
"""

# Processes are tried if threads are this much slower than the cores allow, and kept if they win
# by that much.
_SLOWER, _FASTER = 1.15, 1.07
# A step that is less of the time than this cannot be what holds the threads up.
_STEP_SHARE = 1 / 3


class WorkerKind:
    def __init__(self) -> None:
        self.is_processes = False
        self._epochs = 0
        self._on_threads: float | None = None  # the pace before the trial

    def saw_epoch(self, pace: float, step: float, load: float, cores: int) -> None:
        """All are seconds a batch. `step` and `load` count only the time on a core."""
        self._epochs += 1
        if self._on_threads is None:
            # The first epoch fills the cache, so no later one could be compared with it.
            is_held_up = pace > _SLOWER * max(step, (step + load) / cores)
            if self._epochs > 1 and is_held_up and step > _STEP_SHARE * pace:
                self.is_processes, self._on_threads, self._epochs = True, pace, 0
        elif self._epochs == 2:
            # Their first epoch has paid for starting them.
            self.is_processes = pace * _FASTER < self._on_threads
