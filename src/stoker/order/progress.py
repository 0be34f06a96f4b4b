"""How much of an epoch the user has been given."""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stoker.order.snapshots import SamplerSnapshot
from stoker.order.tasks import Task


class Progress:
    def __init__(self, number: int, seed: int, base_seed: int, snapshot: SamplerSnapshot) -> None:
        self.number, self.seed, self.base_seed, self.snapshot = number, seed, base_seed, snapshot
        self.layout: dict[str, Any] = {}  # see `Sampling.layout`
        self.asked = self.complete = self.closed = False  # `asked`: for a first batch
        self.carried: dict[str, Any] | None = None  # a stream's state from the epoch before
        self.last: Task | None = None  # it and all before it have been handed over
        self.streams: Callable[[], dict[str, Any] | None] = lambda: None
        # At a position: the sampler's own state, and that of a map-style Dataset in each worker.
        self.sampler: Callable[[int], dict[str, Any] | None] = lambda _: None
        self.copies: Callable[[int], list[Any] | None] = lambda _: None
        self.on_complete: Callable[[], None] = lambda: None
        self.resumed: dict[str, Any] = {"done": 0, "mark": "", "beyond": []}
        # For a consumer that takes each batch a step early: the place before the latest.
        self.keeps_last_place = False
        self.last_place: dict[str, Any] | None = None
        self._beyond: dict[int, Task] = {}  # handed over out of order, by their first position
        self._in_order = True

    def note_out_of_turn(self, task: Task) -> None:
        self._beyond[task.span.start], self._in_order = task, False
        while self.done in self._beyond:
            self.last = self._beyond.pop(self.done)

    def close(self) -> None:
        self.closed = True
        if last := self.last:
            # Its indices are a view, which would keep the whole epoch's order in memory.
            self.last = Task((), last.positions, last.key, step=last.span)

    def take_back(self, last: Task | None) -> None:
        """The latest batch never reached the user, so `last` is the last again."""
        if self._in_order:
            self.last = last

    @property
    def done(self) -> int:
        return self.last.span.stop if self.last else int(self.resumed["done"])

    def place(self) -> dict[str, Any]:
        """Where a checkpoint resumes. The keys are a stored format.

        "outset" is the sampler's state before it drew the order, "done" counts positions, "mark"
        names the last index, and "beyond" lists the later batches that came out of order.
        """
        # An IterableDataset's place is in "streams" alone.
        done = 0 if self.layout["readers"] else self.done
        # A resumed epoch may not have reached those that its checkpoint listed.
        beyond = {*self._beyond, *(start for start in self.resumed["beyond"] if start >= done)}
        return {
            **self.layout,
            "seed": self.seed,
            "base_seed": self.base_seed,
            "outset": self.snapshot.state,
            "done": done,
            "mark": mark_of(self.last.span.last) if self.last else self.resumed["mark"],
            "beyond": sorted(beyond),
            "streams": self.streams() or self.resumed.get("streams"),
        }


def mark_of(index: Any) -> str:
    """Short text that tells one index from another, and is the same in every process."""
    if isinstance(index, str):
        return index[-64:]
    if isinstance(index, (list, tuple)):
        return ",".join(map(mark_of, index[-4:]))
    with suppress(TypeError):
        return str(operator.index(index))
    return ""
