"""The line for each loader that `stoker run` prints when the script ends."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import util
from time import perf_counter
from typing import Any

from torch.utils import data

from stoker.arguments import is_auto
from stoker.cli.launch import RunOptions
from stoker.compiler.steps import FUSED, printable
from stoker.loader import DataLoader
from stoker.memory.finalizers import Finalizer
from stoker.order.ranks import world
from stoker.run.iterator import EpochRun
from stoker.run.stats import Stats
from stoker.units import duration, spell_bytes, spell_count

# A loop that waits for more of its time than this, with no workers, is told how to get some.
_LONG_WAIT = 0.2
_TELLING_APART = ("sampler", "batch_size", "num_workers")


class LoaderLine:
    """The totals of one loader, and of those that the script makes again in the same way."""

    def __init__(self, subject: str, explains: bool) -> None:
        self.subject, self.first_used = subject, perf_counter()
        self.loaders = 0
        self.why_not = self.remark = self.explanation = ""
        self._explains, self._process = explains, os.getpid()
        self._total, self._how = Stats(), ""
        self._cache_is_on = self._may_gain_by_workers = False
        self._open: dict[EpochRun, Finalizer] = {}

    def follow(self, twin: DataLoader[Any]) -> Any:
        """`iter(twin)`. The epoch is added to the totals once its iterator is let go."""
        for run, end in list(self._open.items()):
            # The new epoch restarts a persistent iterator, and resets the cache's counts.
            if run is getattr(twin._iterator, "_run", None):
                end()
            else:
                self._add_lookups(twin, run)
        batches = iter(twin)
        self._open[batches._run] = Finalizer(batches, partial(self._add, twin, batches._run), True)
        return batches

    def finish(self) -> None:
        for end in list(self._open.values()):
            end()

    def _add(self, twin: DataLoader[Any], run: EpochRun) -> None:
        if self._open.pop(run, None) is None or os.getpid() != self._process:
            return
        total, stats = self._total, run.stats
        # Closing would count the time since the last batch, which the loop spent elsewhere.
        total.seconds += stats.seconds
        run.close()
        total.batches += stats.batches
        total.wait_seconds += stats.wait_seconds
        self._add_lookups(twin, run)
        if self._how and not stats.batches:
            return
        self._how, self._cache_is_on = _how_it_ran(twin, stats), twin.cache is not False
        is_fixed = not (twin.num_workers or is_auto(twin.num_workers) or twin.rng == "torch")
        self._may_gain_by_workers = is_fixed and not isinstance(twin.dataset, data.IterableDataset)
        if self._explains:
            self.explanation = str(twin.explain())

    def _add_lookups(self, twin: DataLoader[Any], run: EpochRun) -> None:
        if twin._resources.stats is run.stats:
            total, stats = self._total, twin.stats()
            total.cache_hits += stats.cache_hits
            total.cache_misses += stats.cache_misses
            total.cache_bytes = max(total.cache_bytes, stats.cache_bytes)

    def __str__(self) -> str:
        subject = self.subject + (f", made {self.loaders:,} times" if self.loaders > 1 else "")
        if not self._how:
            return f"{subject}: stayed torch's, as {self.why_not}."
        if not self._total.batches:
            return f"{subject}: ran on Stoker, and gave no batch."
        total, cache = self._total, "nothing cached" if self._cache_is_on else "cache off"
        if lookups := total.cache_hits + total.cache_misses:
            cache = f"cache {spell_bytes(total.cache_bytes)}, {total.cache_hits / lookups:.0%} hits"
        remark = self.remark
        if self._may_gain_by_workers and total.wait_share > _LONG_WAIT and total.wait_seconds > 1:
            remark = "Try --workers auto."
        batches = spell_count(total.batches, "batch", "batches")
        wait = f"{duration(total.wait_seconds)} for {batches}"
        return (
            f"{subject}: ran on Stoker, {self._how}; {cache}; "
            f"the loop waited {total.wait_share:.0%} of the time ({wait}). {remark}"
        ).rstrip()


def _how_it_ran(twin: DataLoader[Any], stats: Stats) -> str:
    plan, recording = twin._resources._plan, twin._resources.spot_check.recording
    workers = spell_count(stats.workers, "worker", "workers")
    where = f"with {workers}" if stats.workers else "without workers"
    if plan and plan.choice.compiled:
        return f"compiled, {where}"
    is_fused = any(step.how == FUSED for step in recording.steps.values())
    return f"{'partly' if is_fused else 'not'} compiled, {where}"


@dataclass
class _Tracked:
    made: float
    line: LoaderLine | None = None


class RunReport:
    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._lines: list[LoaderLine] = []
        self._latest: dict[tuple[Any, ...], LoaderLine] = {}
        self._tracked: dict[int, _Tracked] = {}  # by the id of each living loader
        self._unseen: dict[int, LoaderLine] = {}  # likewise, those that may bypass Stoker
        self._rank = 0
        # Unlike `atexit`, this also runs in processes that `torch.multiprocessing` has forked.
        util.Finalize(None, self.show, exitpriority=0)

    def note_made(self, loader: Any, may_bypass: bool) -> None:
        """With `may_bypass`, it gets a line even if it never asks for an iterator of torch's."""
        self._unseen.pop(id(loader), None)
        self._track(loader)
        if may_bypass:
            line = self._unseen[id(loader)] = LoaderLine(_subject(loader), False)
            name = type(loader).__name__
            line.why_not = f"it was never used, or {name} loads without torch's iterator"

    def line_for(self, loader: Any) -> LoaderLine:
        tracked = self._track(loader)
        if tracked.line is None:
            self._unseen.pop(id(loader), None)
            sampler, *sizes = (getattr(loader, name, None) for name in _TELLING_APART)
            key = (subject := _subject(loader), type(loader), type(sampler), *sizes)
            line = self._latest.get(key)
            # Loaders that were both made before either was used are two, however alike.
            if line is None or line.first_used > tracked.made:
                line = self._latest[key] = LoaderLine(subject, self._options.explain)
                self._lines.append(line)
            line.loaders += 1
            tracked.line = line
        # At exit the process group is gone.
        self._rank = self._rank or world()[0]
        return tracked.line

    def _track(self, loader: Any) -> _Tracked:
        if id(loader) not in self._tracked:
            self._tracked[id(loader)] = _Tracked(perf_counter())
            Finalizer(loader, partial(self._forget, id(loader)))
        return self._tracked[id(loader)]

    def _forget(self, number: int) -> None:
        self._tracked.pop(number, None)
        if line := self._unseen.pop(number, None):
            self._lines.append(line)

    def show(self) -> None:
        lines, self._lines, self._unseen = [*self._lines, *self._unseen.values()], [], {}
        if self._rank or (os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "0")) != "0":
            return
        unused = set()
        for line in lines:
            line.finish()
            if (self._options.quiet and not line.explanation) or str(line) in unused:
                continue
            if not line.loaders:
                unused.add(str(line))
            print(printable(f"stoker: {line}"), file=sys.stderr)
            if line.explanation:
                print(f"\n{line.explanation}\n", file=sys.stderr)


def _subject(loader: Any) -> str:
    dataset, size, place = loader.dataset, "", vars(loader).get("_stoker_place")
    if not isinstance(dataset, data.IterableDataset):
        with suppress(Exception):
            size = f" of {spell_count(len(dataset), 'sample', 'samples')}"
    return f"{type(dataset).__name__}{size}" + (f" at {place}" if place else "")
