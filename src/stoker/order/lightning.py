"""Reads where Lightning's loop is, as it neither tells a loader the epoch nor exhausts it."""

import sys
import weakref
from typing import Any

from stoker.adapters.lightning import PACKAGES, fetched_batches, is_fit_loop

# The frames of a loader subclass's methods, which may lie between Lightning and Stoker.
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
        """Lightning takes each batch one step early from a loader that has no length."""
        return bool(fetched_batches(self._loop()))
