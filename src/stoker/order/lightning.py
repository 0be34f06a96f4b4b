"""Where Lightning's training loop is. It neither numbers a loader's epochs nor runs them out."""

import sys
import weakref
from typing import Any

from stoker.adapters.lightning import PACKAGES, fetched_batches, is_fit_loop

# A subclass of the loader may stand in between.
_OWN = ("__iter__", "load_state_dict")


class FitLoop:
    def __init__(self, loop: Any) -> None:
        self._loop = weakref.ref(loop)

    @staticmethod
    def calling() -> "FitLoop | None":
        """The loop, if it is what has called a loader."""
        if not any(name in sys.modules for name in PACKAGES):
            return None
        frame: Any = sys._getframe(1)
        while frame:
            module = str(frame.f_globals.get("__name__"))
            is_lightning = module.startswith(PACKAGES)
            if not (is_lightning or module.startswith("stoker.") or frame.f_code.co_name in _OWN):
                return None
            # Reading a frame's variables keeps them alive, so the user's are left alone.
            owner = frame.f_locals.get("self") if is_lightning and ".loops." in module else None
            if type(owner).__name__.endswith("Loop"):
                return FitLoop(owner.trainer.fit_loop) if owner and is_fit_loop(owner) else None
            frame = frame.f_back
        return None

    @property
    def epoch(self) -> int:
        """The number of the epoch that the next batch belongs to."""
        loop: Any = self._loop()
        epochs = loop.epoch_progress.current
        ran_out = epochs.ready > epochs.processed and loop.epoch_loop.batch_progress.is_last_batch
        return int(epochs.processed + ran_out)

    @property
    def is_mid_epoch(self) -> bool:
        loop: Any = self._loop()
        batches = loop.epoch_loop.batch_progress
        return bool(batches.current.ready and not batches.is_last_batch)

    @property
    def holds_a_batch(self) -> bool:
        """From a loader without a length, it takes each batch one step early."""
        return bool(fetched_batches(self._loop()))
