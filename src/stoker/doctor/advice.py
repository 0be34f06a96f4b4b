"""Which changes to a loader are worth a trial, and their ranking by what the trials measured."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from stoker.doctor.instructions import Instruction
from stoker.doctor.measure import gpu
from stoker.doctor.measure.copies import has_worker_init, keeps_iterator
from stoker.doctor.measure.trials import Change
from stoker.doctor.measurements import Advice, Breakdown, Loop, Trial
from stoker.doctor.source_lines import is_users_file
from stoker.memory.limits import cores

# Smaller gains are within the noise of a short trial.
_LEAST_GAIN = 1.1
_MOST_ADVICE = 4
_MOST_WORKERS = 32


def changes_to_try(
    loader: Any, loop: Loop, breakdown: Breakdown | None, can_split: bool
) -> Iterator[Change]:
    """`can_split` is false for an IterableDataset that every worker would read in full."""
    workers, persistent = loop.num_workers, loader.persistent_workers
    # A trial that cannot gain could only win by noise.
    starts_matter = loop.turnover_seconds > loop.epoch_seconds / 20 and not keeps_iterator(loader)
    has_workers, has_init = workers not in (0, "auto"), has_worker_init(loader)
    # Without workers, worker_init_fn would no longer be called. A library's is written for that.
    needs_workers = has_workers and has_init and not _is_librarys(loader.worker_init_fn)
    may_go_without = not needs_workers and (can_split or workers in (0, 1))
    # Another number of workers would change what such a Dataset gives.
    counts = _counts(loop, breakdown) if can_split else [1] if not has_workers else []
    counts = [count for count in dict.fromkeys(counts) if count != workers]
    if loop.library == "torch" and workers:
        yield Change("stoker", {})
    if workers != "auto" and may_go_without:
        yield Change("stoker", {"num_workers": "auto"})
    if loop.library == "torch" and counts and has_init and not has_workers:
        yield Change("stoker", {"num_workers": counts[-1]})
    if loop.library == "stoker":
        extras = loader._extras
        if not (extras.compile and extras.cache):
            yield Change("stoker", {"compile": True, "cache": extras.cache or "auto"})
        if extras.overlap_epochs is not True and starts_matter:
            yield Change("stoker", {"overlap_epochs": True})
    for count in counts:
        yield Change(loop.library, {"num_workers": count})
    if has_workers and starts_matter and not persistent:
        yield Change(loop.library, {"persistent_workers": True})
    if loop.library == "torch" and workers and may_go_without:
        unset = {"persistent_workers": False} if persistent else {}
        yield Change("torch", {"num_workers": 0, **unset})
    if gpu.in_use() and not loader.pin_memory:
        yield Change(loop.library, {"pin_memory": True})


def _is_librarys(function: Any) -> bool:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return code is not None and not is_users_file(code.co_filename)


def with_persistent_workers(loader: Any, loop: Loop, trials: list[Trial]) -> Iterator[Change]:
    """The best new number of workers once more, without their start in every epoch."""
    counted = [
        each
        for each in trials
        if each.library == loop.library and each.arguments.get("num_workers", 0) not in (0, "auto")
    ]
    if counted and not (loader.persistent_workers or keeps_iterator(loader)):
        best = min(counted, key=lambda trial: trial.epoch_seconds)
        if "persistent_workers" not in best.arguments:
            yield Change(best.library, best.arguments | {"persistent_workers": True})


def _counts(loop: Loop, breakdown: Breakdown | None) -> list[int]:
    # A model on the CPU needs cores too.
    counts = [max(cores() // 2, 1)] if loop.step_cores > 1.25 else []
    counts.append(cores())
    if breakdown and breakdown.blocked_share > 0.5:
        # A worker that is blocked leaves its core to another.
        counts.append(round(cores() / max(1 - breakdown.blocked_share, 1 / 8)))
    return [min(count, _MOST_WORKERS) for count in counts]


def changes_to_sweep(can_split: bool, slow_storage: bool) -> Iterator[Change]:
    most = min(cores() * (8 if slow_storage else 2), _MOST_WORKERS) if can_split else 1
    counts = [0, *(1 << power for power in range(most.bit_length()))]
    pins = (False, True) if gpu.in_use() else (False,)
    for count, pin, persistent in product(counts, pins, (False, True)):
        if count or not persistent:
            arguments = {"num_workers": count, "pin_memory": pin, "persistent_workers": persistent}
            yield Change("torch", arguments)
    for pin in pins:
        auto = {"num_workers": "auto", "pin_memory": pin, "persistent_workers": False}
        yield Change("stoker", auto)


def ranked(loop: Loop, baseline: Trial, tried: list[tuple[Instruction, Trial]]) -> list[Advice]:
    # The loop and the trial of the same loader differ by noise, and a change must beat both.
    now = min(baseline.epoch_seconds, loop.epoch_seconds)
    better = [
        Advice(how.text, how.place or loop.place, loop.epoch_seconds / trial.epoch_seconds, trial)
        for how, trial in tried
        if trial.epoch_seconds * _LEAST_GAIN < now
        and not any(_makes_needless(other, trial) for _, other in tried)
    ]
    return sorted(better, key=lambda each: -each.gain)[:_MOST_ADVICE]


def _makes_needless(smaller: Trial, trial: Trial) -> bool:
    """Whether a part of a change does about as well as all of it."""
    is_part = (
        smaller.library == trial.library and smaller.arguments.items() < trial.arguments.items()
    )
    is_close = smaller.epoch_seconds < trial.epoch_seconds * _LEAST_GAIN
    return bool(smaller.arguments) and is_part and is_close
