"""Seeds the generators that a sample can reach, and notices a draw from any other."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from stoker.adapters.cpython import STATE_BYTES, python_memory
from stoker.adapters.numpy import NO_SPARE, bit_generator_of, numpy_memory
from stoker.adapters.selftest import self_test
from stoker.kernels.native import kernels
from stoker.kernels.wrappers import twister_states
from stoker.notices import Notices
from stoker.order.generators import GLOBALS, Generators, Restore, access_to
from stoker.order.seeds import NUMPY, PYTHON, SAMPLE, TORCH
from stoker.order.tasks import Task
from stoker.state.dataset import DatasetState
from stoker.state.draws import EVERY_GLOBAL
from stoker.state.reach import Reach

# A kernel works out generators' states for this many samples at a time, and for no fewer than that.
_CHUNK, _FEWEST = 64, 4
# Loading the kernels costs as much as seeding this many samples.
_WORTH_LOADING = 10_000
# With more held generators than this, it pays to ask which of them each sample can reach.
_FEW_HELD = 24
_seeded = [0]  # samples so far, in this process


def twins_in(reach: Reach) -> dict[str, str]:
    """Twins are held generators in equal states. Each maps to the first, whose seed it takes."""
    if len(reach.generators) < 2:
        return {}
    firsts: dict[Any, str] = {}
    twins = {}
    for path, generator in sorted(reach.generators.items()):
        alike = (reach.parts[path], type(generator), access_to(generator).read())
        if (first := firsts.setdefault(alike, path)) != path:
            twins[path] = first
    return twins


def warn_of_repeat(state: DatasetState, notices: Notices) -> None:
    """A batch is about to be loaded again, which matters only if samples change the Dataset."""
    if path := state.snapshot.rebound():
        notices.give(
            "repeat",
            "A sample took random numbers from a global generator that Stoker had not seeded, so "
            f"its batch is loaded a second time, seeded. {path} has changed: if samples change it, "
            "they do so twice for this batch. To seed every generator from the start, pass "
            "compile=False.",
        )


class Seeding:
    """Seeds generators for each sample. As a context manager, it puts their states back."""

    def __init__(
        self,
        rng_ids: Collection[int] = (),
        held: Mapping[str, Any] | None = None,
        twins: Mapping[str, str] | None = None,
        notices: Notices | None = None,
        held_by: Callable[[Any], list[str]] | None = None,
        quick: bool = False,
    ) -> None:
        """`held_by` gives the paths that one index can reach. `quick` allows a kernel."""
        self._held, self._twins = held or {}, twins or {}
        self._notices, self._quick = notices, quick
        self._held_by = held_by if len(self._held) > _FEW_HELD else None
        self._by_paths: dict[tuple[str, ...], Generators] = {}
        self._saved: list[list[Restore]] = []
        self._last_paths: tuple[str, ...] = ()
        self.on_stray_draw: Callable[[], object] = lambda: None
        self._unwatched = self._left_alone = frozenset[int]()
        self._use(rng_ids)

    def _use(self, rng_ids: Collection[int]) -> None:
        self.rng_ids = frozenset(rng_ids)
        seeded = self.rng_ids - self._left_alone
        self._generators = Generators({} if self._held_by else self._held, seeded, self._twins)
        self.is_idle = not (seeded or self._held)
        self.unseeded = sorted(EVERY_GLOBAL - self.rng_ids - self._unwatched)
        self._readers = [access_to(GLOBALS[rng_id]).read for rng_id in self.unseeded]
        self._numpy_bits = bit_generator_of(GLOBALS[NUMPY])

    def share(self, named: frozenset[int], moved: frozenset[int]) -> None:
        """Make room for another thread, whose code names some generators and has moved some.

        A draw from a named one no longer counts as a sample's. A moved one is no longer seeded, as
        that would make the thread's draws repeat.
        """
        self._unwatched, self._left_alone = named, moved
        self._use(self.rng_ids)

    def widen(self) -> None:
        """From now on, seed every global generator."""
        self._use(self.rng_ids | EVERY_GLOBAL)

    def __enter__(self) -> None:
        self._saved.append([] if self.is_idle else [self._generators.snapshot()])

    def __exit__(self, *_: object) -> None:
        for restore in reversed(self._saved.pop()):
            restore()

    def mark(self) -> list[Any]:
        """The states of the global generators that are not seeded."""
        if bit_generator_of(GLOBALS[NUMPY]) is not self._numpy_bits:
            self._use(self.rng_ids)
        return [read() for read in self._readers]

    def undo_stray_draws(self, mark: list[Any]) -> bool:
        """If something drew from a generator that was not seeded, put it back, and widen."""
        if self.mark() == mark:
            return False
        for rng_id, state in zip(self.unseeded, mark, strict=True):
            access_to(GLOBALS[rng_id]).write(state)
        self.widen()
        self.on_stray_draw()
        return True

    def for_batch(self, task: Task, purpose: int) -> None:
        first = range(task.positions.start, task.positions.start + 1)
        self._generators.seed(self._generators.seeds(task.key, purpose, first)[0])
        if self._held_by:
            self._seed_held(tuple(self._held), task.key, purpose, first)

    def for_samples(self, task: Task, indices: Sequence[Any]) -> Iterator[None]:
        """Each step seeds the generators for the next position."""
        steps = _in_turn(self._generators, task.key, task.positions, self._quick)
        return self._by_part(steps, task, indices) if self._held_by else steps

    def check_twins(self) -> None:
        """Warn if a sample has left twins unequal, as under torch they would then drift apart."""
        if not (self._twins and self._notices) or "twins" in self._notices.given:
            return
        for path in self._last_paths if self._held_by else self._twins:
            pair = [self._held.get(each) for each in (self._twins.get(path, ""), path)]
            if None not in pair and access_to(pair[0]).read() != access_to(pair[1]).read():
                self._notices.give(
                    "twins",
                    f"{self._twins[path]} and {path} are in equal states, so Stoker seeds them "
                    "alike for each sample. A sample took more random numbers from one than from "
                    "the other, so under torch's loader they would drift apart. Here, if both are "
                    "used, their choices are tied, which can bias an augmentation. For torch's own "
                    'random numbers, pass rng="torch". If you gave them one seed, you can also '
                    "give them different seeds or none.",
                )

    def _by_part(self, steps: Iterator[None], task: Task, indices: Sequence[Any]) -> Iterator[None]:
        assert self._held_by
        for index, position, _ in zip(indices, task.positions, steps, strict=False):
            self._last_paths = tuple(self._held_by(index))
            self._seed_held(self._last_paths, task.key, SAMPLE, range(position, position + 1))
            yield None

    def _seed_held(self, paths: tuple[str, ...], key: int, purpose: int, position: range) -> None:
        if paths not in self._by_paths:
            held = {path: self._held[path] for path in paths if path in self._held}
            self._by_paths[paths] = Generators(held, (), self._twins)
        generators = self._by_paths[paths]
        if self._saved:
            self._saved[-1].append(generators.snapshot())
        generators.seed(generators.seeds(key, purpose, position)[0])


def _in_turn(generators: Generators, key: int, positions: range, quick: bool) -> Iterator[None]:
    """Each step seeds for one position. NumPy and Python take 7 µs for that, so a kernel helps."""
    rng_ids = generators.rng_ids
    if NUMPY in rng_ids or generators.has_python:
        _seeded[0] += len(positions)
        quick = quick and len(positions) >= _FEWEST
        quick = quick and (kernels.loaded or (_seeded[0] > _WORTH_LOADING and kernels.ready()))
        if quick and not seeding_test.failure and (memory := _memory_of(GLOBALS[NUMPY])):
            return _copying(generators, generators.table(key, SAMPLE).at(positions), memory)
    elif rng_ids == [TORCH]:
        seeds = generators.table(key, SAMPLE).at(positions)
        if len(seeds) == 1:
            return map(GLOBALS[TORCH].manual_seed, seeds[0].tolist())
    return map(generators.seed, generators.seeds(key, SAMPLE, positions))


def _copying(generators: Generators, table: Any, memory: Any) -> Iterator[None]:
    """Seed NumPy's and Python's generators by copying in the states that a kernel works out."""
    (numpy, spare), rng_ids = memory, generators.rng_ids
    # Albumentations holds one of Python's in each transform.
    pythons = [
        (row, e, words) for row, e in enumerate(generators.by_row) if (words := _words_of(e))
    ]
    copied = [row for row, *_ in pythons] + ([rng_ids.index(NUMPY)] if NUMPY in rng_ids else [])
    rows = [row for row in range(len(table)) if row not in copied]
    seeders = [generators.seeders[row] for row in rows]
    for first in range(0, table.shape[1], _CHUNK):
        part = table[:, first : first + _CHUNK]
        numpy_states = NUMPY in rng_ids and twister_states(part[copied[-1]], for_python=False)
        in_python = [
            (each, words, twister_states(part[row], for_python=True))
            for row, each, words in pythons
        ]
        others, at = list(zip(seeders, part[rows].tolist(), strict=True)), 0
        for number in range(part.shape[1]):
            for seed_one, seeds in others:
                seed_one(seeds[number])
            if numpy_states:
                numpy[:], spare[:] = numpy_states[at : at + STATE_BYTES], NO_SPARE
            for generator, words, states in in_python:
                words[:], generator.gauss_next = states[at : at + STATE_BYTES], None
            at += STATE_BYTES
            yield None


@lru_cache(maxsize=4096)
def _words_of(generator: Any) -> memoryview | None:
    is_stock = type(generator) is type(GLOBALS[PYTHON]) and "seed" not in vars(generator)
    return python_memory(generator) if is_stock else None


def _memory_of(generator: Any) -> tuple[memoryview, memoryview] | None:
    return numpy_memory(generator, bit_generator_of(generator))


@self_test("numpy", "seeding its generators and Python's from compiled code")
def seeding_test() -> bool:
    for seed in (0, 0xFEDCBA98):
        for_numpy, for_python = np.random.RandomState(seed), type(GLOBALS[PYTHON])(seed)
        memory, seeds = _memory_of(for_numpy), np.array([seed], np.uint32)
        if not memory or memory[0] != twister_states(seeds, for_python=False):
            return False
        if python_memory(for_python) != twister_states(seeds, for_python=True):
            return False
    return True
