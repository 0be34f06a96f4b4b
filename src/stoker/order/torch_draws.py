"""Under `rng="torch"`, a place in an epoch includes the state of every generator."""

from collections.abc import Mapping
from typing import Any

from stoker.notices import warn
from stoker.order.generators import GLOBALS, Generators, assign, state_of
from stoker.order.plain_data import flatten, revive
from stoker.order.progress import Progress
from stoker.order.snapshots import GLOBAL_NAMES

# By path, or for a global generator by its name.
States = dict[str, Any]
# A checkpoint may be a few batches behind, as a device or Lightning may hold some.
_POSITIONS_KEPT = 4


def capture(held: Mapping[str, Any]) -> States:
    return {name: state_of(generator) for name, generator in with_globals(held).items()}


def restore(states: States, held: Mapping[str, Any]) -> list[str]:
    """Returns the names of the saved generators that are not there."""
    generators = with_globals(held)
    for name in states.keys() & generators.keys():
        assign(generators[name], states[name])
    return sorted(states.keys() - generators.keys())


def with_globals(held: Mapping[str, Any]) -> dict[str, Any]:
    return {**{f"<{n}>": each for n, each in zip(GLOBAL_NAMES, GLOBALS, strict=True)}, **held}


def inexact(what: str) -> str:
    return (
        f'With rng="torch", Stoker cannot restore {what}. The order is right, but the samples '
        "may draw other numbers than in an unbroken run."
    )


def warn_inexact(what: str) -> None:
    warn(inexact(what))


class WorkerDraws:
    """Each worker's state after its last batch that the user has got; None before any.

    One of these follows the workers' generators, and another their copies of a map-style Dataset.
    """

    def __init__(self, states: list[States | None], turn: int = 0) -> None:
        self.states, self.turn = states, turn  # `turn` is the next worker
        self._by_position: dict[int, tuple[list[States | None], int]] = {}

    def begin_epoch(self, position: int) -> None:
        self._by_position = {position: (self.states, self.turn)}

    def note(self, worker: int, states: States, position: int | None = None) -> None:
        """The worker's states after the batch that ends at `position`."""
        self.states = [states if n == worker else old for n, old in enumerate(self.states)]
        self.turn = worker + 1
        if position is not None:
            self._by_position[position] = (self.states, self.turn)
            if len(self._by_position) > _POSITIONS_KEPT:
                del self._by_position[next(iter(self._by_position))]

    def catch_up(self, reports: list[tuple[int, States]]) -> None:
        """Take in batches that persistent workers finished after the last epoch was broken off."""
        for report in reports:
            self.note(*report)
        self.turn = 0
        self.begin_epoch(0)

    def at(self, position: int) -> list[States | None]:
        return self._by_position.get(position, (self.states, self.turn))[0]

    def saved(self, position: int | None) -> dict[str, Any]:
        """At a position, or with None at the end of the epoch."""
        states, turn = self._by_position.get(position, (self.states, self.turn))  # type: ignore[arg-type]
        return {"states": flatten(states), "turn": 0 if position is None else turn}


class TorchDraws:
    """Saves and restores the generators' part of one loader's checkpoint."""

    def __init__(self) -> None:
        self.workers: WorkerDraws | None = None
        self._draws: Mapping[str, Any] | None = None
        self._epoch: Progress | None = None  # the one that began last with `_draws` loaded
        self._left_at: Any = None  # the states that `load` gave the generators

    def state(
        self,
        held: Mapping[str, Any],
        place: dict[str, Any] | None,
        persistent: bool,
        lost: list[str],
    ) -> dict[str, Any]:
        """`lost` says what a resume will not be able to restore."""
        if self._loaded and (place or self._left_at):
            return dict(self._loaded)
        workers = self.workers if place or persistent else None
        saved = workers and workers.saved(place["done"] if place else None)
        return {"generators": flatten(capture(held)), "workers": saved, "lost": lost}

    def load(self, draws: Mapping[str, Any], held: Mapping[str, Any], mid_epoch: bool) -> None:
        """Between epochs it restores at once, as the program may reseed before `iter()`."""
        for what in draws["lost"]:
            warn_inexact(what)
        self._draws, self._epoch, self._left_at, self.workers = draws, None, None, None
        if not mid_epoch:
            self._restore(held)
            self._left_at = _comparable(held)

    def begin_epoch(self, held: Mapping[str, Any], resumes: bool) -> None:
        """Before the epoch's seed is drawn, or its workers start."""
        if self._loaded and resumes:
            self._restore(held)
        elif self._left_at and self._left_at != _comparable(held):
            warn(
                "The random generators have been drawn from or reseeded since load_state_dict "
                'restored them. With rng="torch" the run resumes exactly only if the saved run did '
                "the same at this point: call load_state_dict last, after the model is built."
            )
        self._left_at = None

    def workers_for(
        self, count: int, position: int, resumes: bool, reuses_workers: bool
    ) -> WorkerDraws:
        """`reuses_workers` is true for persistent workers after their first epoch."""
        saved = self._loaded["workers"] if self._loaded and (resumes or reuses_workers) else None
        if saved and len(saved["states"]) == count:
            self.workers = WorkerDraws(revive(saved["states"]), saved["turn"])
        elif reuses_workers and self.workers and len(self.workers.states) == count:
            self.workers.turn = 0
        else:
            self.workers = WorkerDraws([None] * count)
        self.workers.begin_epoch(position)
        return self.workers

    def check_workers(self, count: int, resumes: bool) -> None:
        saved = self._loaded and self._loaded["workers"]
        before = len(saved["states"]) if saved else 0
        if self._loaded and (resumes or saved) and before != count:
            warn_inexact(f"the generators of num_workers={before} with num_workers={count}")

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    def forget_loaded(self) -> None:
        self._draws = self._epoch = self._left_at = None

    def began(self, progress: Progress) -> None:
        self._draws, self._epoch = self._loaded, (self._loaded and progress) or None

    @property
    def _loaded(self) -> Mapping[str, Any] | None:
        """The loaded states, until a batch is asked for, however often `iter()` is called."""
        return None if self._epoch and self._epoch.asked else self._draws

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_draws": self._loaded, "_epoch": None, "workers": None}

    def _restore(self, held: Mapping[str, Any]) -> None:
        assert self._loaded
        if missing := restore(revive(self._loaded["generators"]), held):
            warn_inexact(f"{missing[0]}, which the Dataset does not hold now")


def _comparable(held: Mapping[str, Any]) -> list[Any]:
    return Generators(held).states()
