"""Which changes to a loader are worth a trial, and their ranking by what the trials measured."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from stoker.doctor.measure import gpu
from stoker.doctor.measure.copies import as_stoker
from stoker.doctor.measurements import Advice, Breakdown, Loop, Trial
from stoker.memory.limits import cores

# Smaller gains are within the noise of a short trial.
_LEAST_GAIN = 1.1
_MOST_ADVICE = 4
_MOST_WORKERS = 32


class Change(NamedTuple):
    library: str
    arguments: dict[str, Any]


def changes_to_try(
    loader: Any, loop: Loop, breakdown: Breakdown | None, can_split: bool
) -> Iterator[Change]:
    """`can_split` is false for a stream that every worker would read in full."""
    workers, persistent = loop.num_workers, loader.persistent_workers
    # A trial that cannot gain could only win by noise.
    starts_matter = loop.turnover_seconds > loop.epoch_seconds / 20
    # Without workers, the user's worker_init_fn would no longer be called.
    has_workers = workers not in (0, "auto")
    needs_workers = has_workers and as_stoker(loader)._options(quiet=True).custom_init
    may_go_without = not needs_workers and (can_split or workers in (0, 1))
    if loop.library == "torch" and workers:
        yield Change("stoker", {})
    if workers != "auto" and may_go_without:
        yield Change("stoker", {"num_workers": "auto"})
    if loop.library == "stoker":
        extras = loader._extras
        if not (extras.compile and extras.cache):
            yield Change("stoker", {"compile": True, "cache": extras.cache or "auto"})
        if extras.overlap_epochs is not True and starts_matter:
            yield Change("stoker", {"overlap_epochs": True})
    # Another number of workers would change what such a stream gives.
    counts = _counts(breakdown) if can_split else [1] if not has_workers else []
    for count in dict.fromkeys([*counts, workers] if has_workers else counts):
        arguments = {"num_workers": count} if count != workers else {}
        if arguments or (starts_matter and not persistent):
            yield Change(
                loop.library, arguments | ({} if persistent else {"persistent_workers": True})
            )
    if loop.library == "torch" and workers and may_go_without:
        unset = {"persistent_workers": False} if persistent else {}
        yield Change("torch", {"num_workers": 0, **unset})
    if gpu.in_use() and not loader.pin_memory:
        yield Change(loop.library, {"pin_memory": True})


def _counts(breakdown: Breakdown | None) -> list[int]:
    counts = [min(cores(), _MOST_WORKERS)]
    if breakdown and breakdown.blocked_share > 0.5:
        # A worker that is blocked leaves its core to another.
        useful = cores() / max(1 - breakdown.blocked_share, 1 / 8)
        counts.append(min(round(useful), _MOST_WORKERS))
    return counts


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


def ranked(loop: Loop, baseline: Trial, trials: list[Trial]) -> list[Advice]:
    # The loop and the trial of the same loader differ by noise, and a change must beat both.
    now = min(baseline.epoch_seconds, loop.epoch_seconds)
    better = [trial for trial in trials if trial.epoch_seconds * _LEAST_GAIN < now]
    better.sort(key=lambda trial: trial.epoch_seconds)
    return [
        Advice(_wording(loop, t), loop.place, loop.epoch_seconds / t.epoch_seconds, t)
        for t in better[:_MOST_ADVICE]
    ]


def _wording(loop: Loop, trial: Trial) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in trial.arguments.items())
    arguments = arguments.replace("'", '"')
    if trial.library != loop.library:
        tail = f", with {arguments}" if arguments else ", with the same arguments"
        return f"Use stoker.DataLoader{tail}."
    if trial.arguments.keys() & {"overlap_epochs"} or trial.arguments.get("persistent_workers"):
        return f"Pass {arguments}, if the data does not change between epochs."
    return f"Pass {arguments}."
