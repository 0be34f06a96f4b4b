"""`stoker.profile`: the doctor, called from code."""

import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils import data

from stoker.doctor.examine import TrialOptions, examine
from stoker.doctor.measure.copies import (
    as_itself,
    generators_kept,
    has_one_shot_sampler,
    keeps_iterator,
    shut_down,
)
from stoker.doctor.measure.watch import Watch
from stoker.doctor.measure.wrappers import loader_in, with_loader
from stoker.doctor.origins.trace import LoaderOrigin, origin_of_existing
from stoker.doctor.report import Profile

_MOST_EPOCHS = 10


def profile(
    loader: Iterable[Any],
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
        loader: torch's or Stoker's, or an object that wraps one, as Accelerate's `prepare` returns.
        batches: the most to watch.
        seconds: the longest to watch.
        trial_seconds: about how long to time each other setting for, in each of two passes; 0
            tries none.
        sweep: also measure torch's loader over its settings, beside Stoker.
        latency: seconds that the sweep adds to each sample, as remote storage would.
    """
    inner = loader_in(loader)
    if inner is None:
        raise TypeError(
            "profile takes torch's or Stoker's DataLoader, or an object that wraps one, but got a "
            f"{type(loader).__qualname__}"
        )
    if step is not None and not callable(step):
        raise TypeError(f"step should be a function that takes a batch, but got {step!r:.60}")
    if batches < 2 or seconds <= 0:
        raise ValueError(
            f"batches should be at least 2 and seconds above 0, but got {batches} and {seconds}"
        )
    options = TrialOptions(trial_seconds, sweep, latency, script=_script())
    if has_one_shot_sampler(inner):
        raise TypeError("profile needs a sampler that can be read more than once, not an iterator")
    watch = Watch(batches, seconds)
    copy = _WatchedCopy(inner, origin_of_existing(loader, inner), watch)
    outer = with_loader(loader, copy)
    with generators_kept(inner):
        try:
            watch.watch_model()
            for epoch in range(_MOST_EPOCHS):
                if hasattr(copy.sampler, "set_epoch"):
                    copy.sampler.set_epoch(epoch)
                for batch in outer:
                    if step is not None:
                        step(batch)
                    if watch.full:
                        break
                if watch.full:
                    break
        finally:
            watch.close()
            copy.close()
    for watched in watch.watched.values():
        watched.loader = inner
    report = examine(watch, f"a loader of {type(inner.dataset).__name__}", options)
    if report is None:
        raise ValueError("the loader gave no batch, so there is nothing to profile")
    return report


def _script() -> str | None:
    """What follows `python` in the command, without its arguments. None in a notebook."""
    main = sys.modules["__main__"]
    if not hasattr(main, "__file__"):
        return None
    spec = getattr(main, "__spec__", None)
    return f"-m {spec.name.removesuffix('.__main__')}" if spec else shlex.quote(sys.argv[0])


class _WatchedCopy:
    """A copy of a loader whose epochs are watched. It takes the loader's place in a wrapper."""

    def __init__(self, loader: Any, origin: LoaderOrigin, watch: Watch) -> None:
        self._twin: data.DataLoader[Any] = as_itself(loader)
        self._origin, self._watch = origin, watch
        self._original = loader
        self._kept: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self._watch.iterate(self._twin, self._origin, self._start, stand_in=self)

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._twin, name)

    def close(self) -> None:
        self._kept = None
        shut_down(self._twin)

    def _start(self) -> Iterator[Any]:
        if not keeps_iterator(self._original):
            return iter(self._twin)
        # The copy is of the base class, and would go on for ever.
        self._kept = iter(self._twin) if self._kept is None else self._kept
        return islice(self._kept, len(self))
