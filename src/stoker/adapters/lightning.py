"""The internals of Lightning's training loop."""

import sys
from typing import Any

from stoker.adapters.selftest import self_test

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FIT_LOOPS = ("_FitLoop", "_TrainingEpochLoop")


@self_test("lightning", "its training loop")
def loop_test() -> bool:
    modules = (sys.modules[name] for each in PACKAGES if (name := f"{each}.loops") in sys.modules)
    # A loop needs a trainer only once it runs.
    loops = [getattr(module, _FIT_LOOPS[0])(None) for module in modules]
    return all(
        type(loop.epoch_loop).__name__ == _FIT_LOOPS[1]
        and loop._data_fetcher is None
        and loop.epoch_progress.current.processed == 0
        and loop.epoch_loop.batch_progress.is_last_batch is False
        for loop in loops
    )


def is_fit_loop(loop: Any) -> bool:
    return not loop_test.failure and type(loop).__name__ in _FIT_LOOPS


def fetched_batches(fit_loop: Any) -> list[Any]:
    """The batches that the loop has taken from the loader, and not yet trained on."""
    return getattr(getattr(fit_loop, "_data_fetcher", None), "batches", [])
