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
from stoker.doctor.instructions import Instruction, Instructor
from stoker.doctor.measure import gpu
from stoker.doctor.measure.breakdown import break_down
from stoker.doctor.measure.copies import generators_kept, has_one_shot_sampler, is_stream
from stoker.doctor.measure.loops import loops_of
from stoker.doctor.measure.machine import wait_for_idle_workers
from stoker.doctor.measure.simulated import SimulatedStep
from stoker.doctor.measure.trials import Change, TrialRunner
from stoker.doctor.measure.watch import Watch, WatchedLoader
from stoker.doctor.measurements import Advice, Breakdown, Finding, Loop, MemoryUse, Trial
from stoker.doctor.report import Profile
from stoker.memory.limits import available_bytes, cores

T = TypeVar("T")

_MOST_CONFIRMED = 2


@dataclass(frozen=True)
class TrialOptions:
    trial_seconds: float = 1.5  # 0: no trials
    sweep: bool = False
    latency: float = 0.0
    announce: Callable[[str], object] = str
    script: str | None = None  # what follows `python`, without the script's own arguments
    ranks: int = 1

    def __post_init__(self) -> None:
        if self.trial_seconds < 0 or self.latency < 0:
            raise ValueError(
                "trial_seconds and latency should be 0 or more, but got "
                f"{self.trial_seconds} and {self.latency}"
            )
        if self.latency and not self.sweep:
            raise ValueError("latency is added only in the sweep, so pass sweep=True too")
        if self.sweep and not self.trial_seconds:
            raise ValueError("the sweep is made of trials, so pass trial_seconds above 0")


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
    others = watch.other_programs
    busy = [others.share() if others else None]
    found = list(findings.about_data_parallel(watch.data_parallel))
    examiner = _Examiner(loops[0][0], loop, options)
    with generators_kept(loader), warnings.catch_warnings():
        # The loop has shown the user's warnings already, and those of a trial are not theirs.
        warnings.simplefilter("ignore")
        examiner.run()
        for watched, each in loops:
            found += findings.about_order(watched, each)
            found += examiner.about_other(watched.loader, each) if each is not loop else []
    busy.append(others.share() if others else None)
    bottleneck, words = verdict.judge(loop, examiner.breakdown)
    found += findings.about_stream(loop, examiner.repeats, waits=bottleneck != "model")
    found += verdict.about_own_code(bottleneck, examiner.breakdown)
    found += findings.about_wrapper(loop)
    found += verdict.about_cores(loop)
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
        trials=examiner.trials,
        busy_share=max((share for share in busy if share is not None), default=None),
    )


def _slow_loader_first(loops: list[tuple[Any, Loop]]) -> list[tuple[Any, Loop]]:
    """Training comes first, unless the run has waited much longer for another loader."""
    waits = [loop.batches * loop.wait_seconds for _, loop in loops]
    total = sum(waits) + sum(loop.batches * loop.step_seconds for _, loop in loops)
    worst = waits.index(max(waits))
    is_minor = loops[0][1].wait_share < verdict.MODEL_BOUND or waits[worst] > 3 * waits[0]
    if is_minor and waits[worst] >= verdict.MODEL_BOUND * total:
        return [loops[worst], *loops[:worst], *loops[worst + 1 :]]
    return loops


class _Examiner:
    """Runs the user's Dataset again. What fails becomes a note, and the rest is still reported."""

    def __init__(self, watched: WatchedLoader, loop: Loop, options: TrialOptions) -> None:
        self._loader, self._origin = watched.loader, watched.origin
        self._parameter_tensors = watched.parameter_tensors
        self._loop, self._options = loop, options
        self._tried: list[tuple[Instruction, Trial]] = []
        self.breakdown: Breakdown | None = None
        self.baseline: Trial | None = None
        self.repeats: findings.Repeats = "no"
        self.advice: list[Advice] = []
        self.sweep: list[Trial] = []
        self.notes: list[str] = []

    @property
    def trials(self) -> list[Trial]:
        return [self.baseline, *(trial for _, trial in self._tried)] if self.baseline else []

    def run(self) -> None:
        loader, loop, seconds = self._loader, self._loop, self._options.trial_seconds
        if has_one_shot_sampler(loader):
            self.notes.append(
                "The sampler is an iterator, which can be read only once, so nothing was tried. "
                "Give the loader a sampler that can start over, such as a list."
            )
            return
        self.breakdown = self._attempt(
            "timing each stage of loading", partial(break_down, loader, loop.place, seconds or 0.5)
        )
        can_split = not is_stream(loader)
        if not can_split:
            repeats = self._compare_workers(loader)
            self.repeats, can_split = repeats or "no", repeats == "no"
        if not seconds:
            return
        stages = self.breakdown.stages if self.breakdown else []
        transfer = sum(stage.seconds for stage in stages if stage.kind == "transfer")
        wait_for_idle_workers(seconds)
        step = SimulatedStep(loop, transfer, self._parameter_tensors)
        self._runner = TrialRunner(loader, loop, step, seconds)
        waits = verdict.loading_matters(loop)
        if waits or loop.num_workers:
            self.baseline = self._trial(Change(loop.library, {}))
        if waits and self.baseline:
            self._find_advice(self.baseline, can_split)
        if self._options.sweep:
            latency = self._options.latency
            slow = bool(latency or (self.breakdown and self.breakdown.blocked_share > 0.5))
            swept = (
                self._trial(each, latency) for each in advice.changes_to_sweep(can_split, slow)
            )
            self.sweep = list(filter(None, swept))

    def _find_advice(self, baseline: Trial, can_split: bool) -> None:
        loader, loop = self._loader, self._loop
        self._try(advice.changes_to_try(loader, loop, self.breakdown, can_split))
        self._try(advice.with_persistent_workers(loader, loop, self.trials))
        self.advice = advice.ranked(loop, baseline, self._tried)
        # The best of several short trials is likely to have been lucky.
        confirmed: list[Trial] = []
        while self.advice and self.advice[0].trial not in confirmed:
            number = [trial for _, trial in self._tried].index(self.advice[0].trial)
            how = self._tried[number][0]
            run = partial(self._runner.run, how.trial, confirming=True)
            again = self._attempt(f"timing the best again, {setting(*how.trial[:2])}", run)
            if again is None:
                return
            confirmed.append(again)
            self._tried[number] = how, again
            self.advice = advice.ranked(loop, baseline, self._tried)
            if len(confirmed) == _MOST_CONFIRMED:
                return

    def _try(self, changes: Iterator[Change]) -> None:
        """Only what the user can make of the loader is tried."""
        options = self._options
        instructor = Instructor(self._loader, self._origin, options.script, options.ranks)
        for change in changes:
            how = instructor.instruction(change)
            if how is None:
                self.notes.append(
                    f"Did not try {setting(*change[:2])}: the doctor found no option or line of "
                    "yours that would make that change."
                )
            elif trial := self._trial(how.trial):
                self._tried.append((how, trial))

    def about_other(self, loader: Any, loop: Loop) -> Iterator[Finding]:
        if is_stream(loader) and loop.num_workers not in (0, 1, "auto"):
            with generators_kept(loader):
                repeats = self._compare_workers(loader)
            yield from findings.about_stream(loop, repeats or "no", waits=False)

    def _compare_workers(self, loader: Any) -> findings.Repeats | None:
        return self._attempt("comparing two workers", partial(findings.stream_repeats, loader))

    def _trial(self, change: Change, latency: float = 0.0) -> Trial | None:
        run = partial(self._runner.run, change, latency)
        return self._attempt(f"trying {setting(*change[:2])}", run)

    def _attempt(self, what: str, action: Callable[[], T]) -> T | None:
        self._options.announce(what)
        try:
            return action()
        except Exception as error:
            reason = (str(error).strip().splitlines() or [""])[-1]
            self.notes.append(f"Gave up {what}, which raised {type(error).__name__}: {reason:.200}")
            return None


def _caveats(loop: Loop) -> Iterator[str]:
    if loop.epoch_batches is None:
        yield f"The epoch's length is unknown, so epoch times are for {loop.batches:,} batches."
    if len(loop.first_waits) == 1 and loop.turnover_seconds > loop.epoch_seconds / 10:
        yield "Only the first epoch's start was seen, and later ones may be quicker."
    if loop.library == "stoker":
        yield (
            "The stages were timed in the Dataset's own code, without Stoker's speed-ups. Print "
            "loader.explain() to see which of them Stoker compiles or caches."
        )
