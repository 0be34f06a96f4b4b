"""Turns a watched loop into a profile: times its stages, tries other settings, and judges."""

import platform
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import psutil
import torch

from stoker.doctor import advice, findings, verdict
from stoker.doctor.display.words import setting
from stoker.doctor.measure import gpu
from stoker.doctor.measure.breakdown import break_down
from stoker.doctor.measure.copies import generators_kept, has_one_shot_sampler, is_stream
from stoker.doctor.measure.loops import loops_of
from stoker.doctor.measure.trials import TrialRunner
from stoker.doctor.measure.watch import Watch
from stoker.doctor.measurements import Advice, Breakdown, Finding, Loop, MemoryUse, Trial
from stoker.doctor.report import Profile
from stoker.memory.limits import available_bytes, cores

T = TypeVar("T")


@dataclass(frozen=True)
class TrialOptions:
    trial_seconds: float = 1.5  # 0: no trials
    sweep: bool = False
    latency: float = 0.0
    announce: Callable[[str], object] = str

    def __post_init__(self) -> None:
        if self.trial_seconds < 0 or self.latency < 0:
            raise ValueError(
                "the trials' seconds and the latency should be 0 or more, but got "
                f"{self.trial_seconds} and {self.latency}"
            )
        if self.latency and not self.sweep:
            raise ValueError("the latency is added only in the sweep, so ask for the sweep too")
        if self.sweep and not self.trial_seconds:
            raise ValueError("the sweep is made of trials, so give them more than 0 seconds")


def examine(watch: Watch, subject: str, options: TrialOptions) -> Profile | None:
    """None if no loader gave a batch."""
    device = gpu.usage()
    watch.close()
    loops = loops_of(watch)
    if not loops:
        return None
    loops = _slow_loader_first(loops)
    resident = psutil.Process().memory_info().rss
    loader, loop = loops[0][0].loader, loops[0][1]
    found = list(findings.about_data_parallel(watch.data_parallel))
    examiner = _Examiner(loader, loop, options)
    with generators_kept(loader), warnings.catch_warnings():
        # The loop has shown the user's warnings already, and those of a trial are not theirs.
        warnings.simplefilter("ignore")
        examiner.run()
        for watched, each in loops:
            found += findings.about_order(watched, each)
            found += examiner.about_other(watched.loader, each) if each is not loop else []
    bottleneck, words = verdict.judge(loop, examiner.breakdown)
    found += findings.about_stream(loop, examiner.repeats, waits=bottleneck != "model")
    found += verdict.about_own_code(bottleneck, examiner.breakdown)
    in_workers = examiner.baseline.worker_bytes if examiner.baseline else None
    return Profile(
        subject=subject,
        versions={
            "stoker": import_module("stoker").__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        cores=cores(),
        bottleneck=bottleneck,
        verdict=words,
        loop=loop,
        other_loops=[each for _, each in loops[1:]],
        breakdown=examiner.breakdown,
        advice=examiner.advice,
        findings=found,
        sweep=examiner.sweep,
        sweep_latency_seconds=options.latency,
        memory=MemoryUse(resident, in_workers, available_bytes()),
        gpu=device,
        notes=[*examiner.notes, *_caveats(loop)],
    )


def _slow_loader_first(loops: list[tuple[Any, Loop]]) -> list[tuple[Any, Loop]]:
    """The longest loop may be the model's, while the run waits for a validation loader."""
    waits = [loop.batches * loop.wait_seconds for _, loop in loops]
    total = sum(waits) + sum(loop.batches * loop.step_seconds for _, loop in loops)
    worst = waits.index(max(waits))
    if loops[0][1].wait_share < verdict.MODEL_BOUND <= waits[worst] / (total or 1):
        return [loops[worst], *loops[:worst], *loops[worst + 1 :]]
    return loops


class _Examiner:
    """Runs the user's Dataset again. What fails becomes a note, and the rest is still reported."""

    def __init__(self, loader: Any, loop: Loop, options: TrialOptions) -> None:
        self._loader, self._loop, self._options = loader, loop, options
        self.breakdown: Breakdown | None = None
        self.baseline: Trial | None = None
        self.repeats: findings.Repeats = "no"
        self.advice: list[Advice] = []
        self.sweep: list[Trial] = []
        self.notes: list[str] = []

    def run(self) -> None:
        loader, loop, seconds = self._loader, self._loop, self._options.trial_seconds
        if has_one_shot_sampler(loader):
            self.notes.append("The sampler can be read only once, so the loop was only watched.")
            return
        self.breakdown = self._attempt(
            "timing each stage", partial(break_down, loader, loop.place, seconds or 0.5)
        )
        can_split = not is_stream(loader)
        if not can_split:
            repeats = self._compare_workers(loader)
            self.repeats, can_split = repeats or "no", repeats == "no"
        if not seconds:
            return
        stages = self.breakdown.stages if self.breakdown else []
        transfer = sum(stage.seconds for stage in stages if stage.kind == "transfer")
        self._runner = TrialRunner(loader, loop, transfer, seconds)
        waits = loop.wait_share >= verdict.MODEL_BOUND
        if waits or loop.num_workers:
            self.baseline = self._trial(advice.Change(loop.library, {}))
        if waits and self.baseline:
            changes = advice.changes_to_try(loader, loop, self.breakdown, can_split)
            trials = list(filter(None, map(self._trial, changes)))
            self.advice = advice.ranked(loop, self.baseline, trials)
            if not self.advice:
                self.notes.append(f"None of {len(trials)} other settings was clearly faster.")
        if self._options.sweep:
            latency = self._options.latency
            slow = bool(latency or (self.breakdown and self.breakdown.blocked_share > 0.5))
            swept = (
                self._trial(each, latency) for each in advice.changes_to_sweep(can_split, slow)
            )
            self.sweep = list(filter(None, swept))

    def about_other(self, loader: Any, loop: Loop) -> Iterator[Finding]:
        if is_stream(loader) and loop.num_workers not in (0, 1, "auto"):
            with generators_kept(loader):
                repeats = self._compare_workers(loader)
            yield from findings.about_stream(loop, repeats or "no", waits=False)

    def _compare_workers(self, loader: Any) -> findings.Repeats | None:
        return self._attempt("comparing two workers", partial(findings.stream_repeats, loader))

    def _trial(self, change: advice.Change, latency: float = 0.0) -> Trial | None:
        return self._attempt(
            f"trying {setting(*change)}", partial(self._runner.run, *change, latency)
        )

    def _attempt(self, what: str, action: Callable[[], T]) -> T | None:
        self._options.announce(what)
        try:
            return action()
        except Exception as error:
            reason = (str(error).strip().splitlines() or [""])[-1]
            self.notes.append(f"Gave up {what}: {type(error).__name__}: {reason:.200}")
            return None


def _caveats(loop: Loop) -> Iterator[str]:
    if loop.epoch_batches is None:
        yield f"The epoch's length is unknown, so epoch times are for {loop.batches:,} batches."
    if len(loop.first_waits) == 1 and loop.turnover_seconds > loop.epoch_seconds / 10:
        yield "Only the first epoch's start was seen, and later ones may be quicker."
    if loop.library == "stoker":
        yield (
            "The stages are those of the Dataset's own code. loader.explain() tells which of them "
            "Stoker compiles or caches."
        )
