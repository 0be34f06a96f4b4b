"""`stoker.profile`: the doctor, called from code."""

from collections.abc import Callable
from typing import Any

from torch.utils import data

from stoker.doctor.examine import TrialOptions, examine
from stoker.doctor.measure.copies import as_itself, generators_kept, has_one_shot_sampler, shut_down
from stoker.doctor.measure.watch import Watch
from stoker.doctor.report import Profile
from stoker.doctor.source_lines import assignment_of

_MOST_EPOCHS = 10


def profile(
    loader: data.DataLoader[Any],
    step: Callable[[Any], object] | None = None,
    *,
    batches: int = 300,
    seconds: float = 20.0,
    trial_seconds: float = 1.5,
    sweep: bool = False,
    latency: float = 0.0,
) -> Profile:
    """Call `step(batch)` on a copy of the loader, and tell where the time goes and what would help.

    The loader and all generators are left as they were. What `step` does, such as training, stays.

    Args:
        batches: the most to watch.
        seconds: the longest to watch.
        trial_seconds: about how long each other setting is run, twice; 0 tries none.
        sweep: also measure torch's loader over its settings, beside Stoker.
        latency: seconds that the sweep adds to each sample, as remote storage would.
    """
    if not isinstance(loader, data.DataLoader):
        raise TypeError(
            f"profile takes torch's or Stoker's DataLoader, but got a {type(loader).__qualname__}"
        )
    if step is not None and not callable(step):
        raise TypeError(f"step should be a function that takes a batch, but got {step!r:.60}")
    if batches < 2 or seconds <= 0:
        raise ValueError(
            f"batches should be at least 2 and seconds above 0, but got {batches} and {seconds}"
        )
    options = TrialOptions(trial_seconds, sweep, latency)
    if "base_dataloader" in vars(loader):
        raise TypeError(
            "profile cannot copy Accelerate's loader. Pass the one from before prepare(), or run "
            "the script with `stoker doctor`."
        )
    if has_one_shot_sampler(loader):
        raise TypeError("profile needs a sampler that can be read more than once, not an iterator")
    twin, place, watch = as_itself(loader), assignment_of(loader), Watch(batches, seconds)
    with generators_kept(loader):
        try:
            watch.watch_model()
            for epoch in range(_MOST_EPOCHS):
                if hasattr(twin.sampler, "set_epoch"):
                    twin.sampler.set_epoch(epoch)
                for batch in watch.iterate(twin, place, twin.__iter__):
                    if step is not None:
                        step(batch)
                    if watch.full:
                        break
                if watch.full:
                    break
        finally:
            watch.close()
            shut_down(twin)
    for watched in watch.watched.values():
        watched.loader = loader
    report = examine(watch, f"a loader of {type(loader.dataset).__name__}", options)
    if report is None:
        raise ValueError("the loader gave no batch, so there is nothing to profile")
    return report
