"""What `explain()` returns."""

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["pure", "random", "opaque"]

COMPILED = "compiled, whole batch"
FUSED = "compiled, per sample"
CACHED = "cached"
AS_IS = "as it is, per sample"
FROM_SHARD = "read from the shard"


@dataclass(frozen=True)
class Step:
    """One row of the table."""

    name: str
    kind: Kind
    how: str
    why: str = ""  # why it is not faster
    # The Dataset's own code does it this way, so it needs neither a stand-in nor a kernel.
    built_in: bool = field(default=False, repr=False, compare=False)


@dataclass(frozen=True, repr=False)
class Explanation:
    """The steps, where they run, and notes. It prints as a table."""

    steps: tuple[Step, ...]
    workers: int
    executor: str  # "calling thread", "processes", "threads" or "actors"
    reason: str
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows = [("Step", "Kind", "Runs", "Why not faster")]
        rows += [(step.name, step.kind, step.how, step.why) for step in self.steps]
        if not any(step.why for step in self.steps):
            rows[0] = (*rows[0][:3], "")
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        lines = ["  ".join([*map(str.ljust, row, widths), row[3]]).rstrip() for row in rows]
        where = f"{self.workers} worker {self.executor}" if self.workers else "the calling thread"
        lines += ["", f"Runs in {where}: {self.reason}.", *self.notes]
        return "\n".join(map(printable, lines))

    __repr__ = __str__


def printable(text: str) -> str:
    """Escape control characters, as names and messages may come from the user's data."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
