"""What `explain()` returns. `wording` has the words in which its fields are printed."""

from dataclasses import dataclass, field
from typing import Literal

from stoker.compiler.tables import TextTable
from stoker.compiler.tables import printable as printable
from stoker.compiler.wording import kind_label, label, reworded

Kind = Literal["pure", "random", "opaque"]

COMPILED = "compiled, whole batch"
FUSED = "compiled, per sample"
CACHED = "cached"
AS_IS = "as it is, per sample"
FROM_SHARD = "read from the shard"

_WORKERS = {
    "processes": ("worker process", "worker processes"),
    "threads": ("worker thread", "worker threads"),
    "actors": ("Ray actor", "Ray actors"),
}


@dataclass(frozen=True)
class Step:
    """One step of loading: its name, its kind, how it runs, and why it is not faster."""

    name: str
    kind: Kind
    how: str
    why: str = ""  # why it is not faster
    # The Dataset's own code does it this way, so it needs neither a stand-in nor a kernel.
    built_in: bool = field(default=False, repr=False, compare=False)


@dataclass(frozen=True, repr=False)
class Explanation:
    """How each step of loading runs, and where. It prints as a table, in a notebook too."""

    steps: tuple[Step, ...]
    workers: int
    executor: str  # "calling thread", "processes", "threads" or "actors"
    reason: str
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self._table().text()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> TextTable:
        header = ["Step", "Kind", "Runs", "Why it is not faster"]
        rows = [
            [step.name, kind_label(step.kind, step.why), label(step.how), reworded(step.why)]
            for step in self.steps
        ]
        if not any(step.why for step in self.steps):
            header, rows = header[:-1], [row[:-1] for row in rows]
        below = [f"Runs {self._where()}: {self.reason}.", *self.notes]
        hows = [step.how for step in self.steps]
        if hows[:1] == [AS_IS] and (CACHED in hows or FUSED in hows):
            below.insert(0, "The cached and compiled steps are calls that the first step makes.")
        return TextTable(header, rows, below)

    def _where(self) -> str:
        if not self.workers:
            return "without workers"
        one, several = _WORKERS[self.executor]
        return f"in {self.workers} {one if self.workers == 1 else several}"
