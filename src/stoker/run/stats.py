"""What `stats()` and `skipped` return, and the progress bar."""

from dataclasses import dataclass
from time import perf_counter

from stoker.compiler.tables import TextTable
from stoker.notices import warn
from stoker.plan.errors import Skipped
from stoker.units import duration, spell_bytes, spell_count

_MAX_SKIP_WARNINGS = 20


@dataclass(slots=True)
class Stats:
    """One epoch, so far. Times are in seconds. It prints as a table, in a notebook too."""

    epoch: int = 0
    batches: int = 0
    samples: int = 0
    seconds: float = 0.0  # from `iter()` to the latest `next()`
    wait_seconds: float = 0.0  # of those, inside the loader
    first_wait_seconds: float = 0.0  # for the first batch, `iter()` included
    longest_wait_seconds: float = 0.0
    workers: int = 0
    restarts: int = 0  # workers that died and were replaced
    skipped: int = 0
    batches_ahead: int = 0  # begun during the epoch before, and used
    peak_bytes_in_flight: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    cache_bytes: int = 0  # in memory, for all loaders that share the cache

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds if self.seconds else 0.0

    @property
    def wait_share(self) -> float:
        return self.wait_seconds / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> TextTable:
        """Rows about what did not happen are left out."""
        waited = f"{duration(self.wait_seconds)}, {self.wait_share:.0%} of the time"
        rows = [
            (
                "Loaded",
                f"{spell_count(self.batches, 'batch', 'batches')}, {_samples(self.samples)}",
            ),
            ("Time", f"{duration(self.seconds)}, {self.samples_per_second:,.0f} samples/s"),
            ("Waiting for data", waited),
            ("Wait for the first batch", duration(self.first_wait_seconds)),
            ("Longest wait", duration(self.longest_wait_seconds)),
            ("Workers", str(self.workers)),
        ]
        if self.restarts:
            rows.append(("Workers that died", f"{self.restarts}, replaced"))
        if self.skipped:
            rows.append(("Skipped", f"{_samples(self.skipped)}, listed in loader.skipped"))
        if self.batches_ahead:
            rows.append(
                ("Started an epoch early", spell_count(self.batches_ahead, "batch", "batches"))
            )
        if self.peak_bytes_in_flight:
            rows.append(("Batches at workers", f"up to {spell_bytes(self.peak_bytes_in_flight)}"))
        if lookups := self.cache_hits + self.cache_misses:
            share = f"{self.cache_hits / lookups:.0%}"
            rows.append(("Found in the cache", f"{self.cache_hits:,} of {lookups:,}, {share}"))
            rows.append(("Cache memory", spell_bytes(self.cache_bytes)))
        return TextTable((f"Epoch {self.epoch}", ""), rows)


def _samples(number: int) -> str:
    return spell_count(number, "sample", "samples")


class SkipLog:
    """The samples that one epoch has dropped."""

    def __init__(self, stats: Stats, warned: set[str]) -> None:
        """`warned` has the warnings that the loader has given so far."""
        self.entries: list[Skipped] = []
        self._stats, self.warned = stats, warned

    def add(self, skipped: list[Skipped]) -> None:
        for each in sorted(skipped, key=lambda each: each.position):
            self.entries.append(each)
            self._stats.skipped += 1
            message = f"Skipped {each}."
            if message not in self.warned and len(self.warned) < _MAX_SKIP_WARNINGS:
                self.warned.add(message)
                last = len(self.warned) == _MAX_SKIP_WARNINGS
                where = "Further ones are listed only in" if last else "It is listed in"
                warn(f"{message} {where} loader.skipped.")


class ProgressBar:
    """Drawn on standard error by the calling thread: a thread of its own is unsafe at a fork."""

    def __init__(self, epoch: int, total: int | None) -> None:
        from rich import progress
        from rich.console import Console

        self._progress = progress.Progress(
            progress.TextColumn(f"Epoch {epoch}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.description}"),
            console=Console(stderr=True),
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._progress.add_task("", total=total)
        self._drawn = 0.0
        self._progress.start()

    def show(self, stats: Stats, last: bool = False) -> None:
        if last or perf_counter() - self._drawn > 0.1:
            text = f"{stats.samples_per_second:,.0f} samples/s, waiting {stats.wait_share:.0%}"
            self._progress.update(self._task, completed=stats.batches, description=text)
            (self._progress.stop if last else self._progress.refresh)()
            self._drawn = perf_counter()
