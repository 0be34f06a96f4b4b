"""Keeps a sampler's own state for each batch that was read ahead, and resumes from it.

Most samplers keep their position in their state, and go on from it once it is loaded. Some keep
only weights or an epoch number, and would begin the epoch again. Others draw as they go, from
generators that their state may lack. So an epoch watches what a step does. The first kind is then
resumed directly, and the others are run again from the state that they had at the epoch's start.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import Any

from torch.utils.data import BatchSampler

from stoker.notices import warn
from stoker.order.generators import access_to
from stoker.order.plain_data import NotPlain, digest, flatten, revive
from stoker.order.progress import Progress
from stoker.order.sharding import Entrance
from stoker.order.snapshots import SamplerSources
from stoker.order.stateful.budget import SavingBudget
from stoker.order.stateful.holders import Unsaved, is_stateful, load_state, save_states
from stoker.order.stateful.writes import StateWrites
from stoker.order.tasks import last_of
from stoker.patches import patch_on

_END = object()


def holder_in(sampler: Any) -> Any:
    """The sampler whose state counts: the one inside torch's `BatchSampler`, or else this one."""
    is_torchs = getattr(type(sampler), "__iter__", None) is BatchSampler.__iter__
    only_batches = is_torchs and not (is_stateful(sampler) or patch_on(sampler))
    return sampler.sampler if only_batches else sampler


def between_epochs(sampler: Any, broken_off: bool) -> dict[str, Any] | None:
    """The sampler's part of a checkpoint. See `damage.SCHEMAS` for the fields."""
    holder = holder_in(sampler)
    if not is_stateful(holder):
        return None
    return _saved(holder, save_states({"sampler": holder}), broken_off)


def _saved(holder: Any, start: Any, broken_off: bool, place: Any = None) -> dict[str, Any] | None:
    for state in (start, place and place["state"]):
        if isinstance(state, Unsaved):
            state.warn()
            return None
    name = type(holder).__name__
    return {"class": name, "start": start, "broken_off": broken_off, "place": place}


def fits(saved: dict[str, Any], sampler: Any) -> bool:
    return bool(saved["class"] == type(holder_in(sampler)).__name__)


def without_place(saved: dict[str, Any]) -> dict[str, Any]:
    """For a run that leaves out the rest of the checkpoint's epoch."""
    if not (place := saved["place"]):
        return saved
    start = {name: state for name, state in place["state"].items() if name == "sampler"}
    broken_off = not place["ended"] and place["moves"] is not False
    return {**saved, "start": start, "broken_off": broken_off, "place": None}


def load_start(saved: dict[str, Any], sampler: Any) -> None:
    if "sampler" in saved["start"]:
        load_state(holder_in(sampler), saved["start"]["sampler"])


class _Opener:
    def __init__(self, begin: Callable[[], Iterator[Any]]) -> None:
        self._begin = begin

    def __iter__(self) -> Iterator[Any]:
        return self._begin()


class _BatchSamplerView:
    """Stands in for a `BatchSampler` in its `__iter__`, which hides the sampler's iterator."""

    def __init__(self, batch_sampler: Any, begin: Callable[[], Iterator[Any]]) -> None:
        self._batch_sampler, self.sampler = batch_sampler, _Opener(begin)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch_sampler, name)


class SamplerReader:
    """Reads the loader's sampler for one epoch. A step gives one batch's indices."""

    def __init__(
        self, sampler: Any, batched: bool, ranks: int, broken_off: bool, was_loaded: bool
    ) -> None:
        """`broken_off` says whether the sampler stands in the middle of an earlier epoch."""
        self.steps = 0
        self._sampler, self._holder, self._batched = sampler, holder_in(sampler), batched
        self._is_wrapped = self._holder is not sampler
        # Which of a place's counts the sampler's length is in.
        self._unit = "position" if self._is_wrapped and batched else "steps"
        self._head_steps = ranks if ranks > 1 else 0
        self._was_broken_off, self._was_loaded = broken_off, was_loaded
        self._holders = {"sampler": self._holder} if is_stateful(self._holder) else {}
        self._budget = SavingBudget()
        self._start: Any = None  # the state before `iter()`
        self._loaded: dict[str, Any] | None = None  # a checkpoint's place in this epoch
        self._jump: dict[str, Any] | None = None  # the same, if the sampler goes straight there
        self._places: deque[dict[str, Any]] = deque()
        self._head: list[Any] = []  # the first steps, which shard="even" pads with
        self._first = ""  # a digest of the epoch's first step
        self._drawn: dict[str, Any] = {}  # the sampler's generators after its first step
        self._position, self._ended = 0, False
        self._is_at_rest = False  # nothing has been asked of it since its last batch
        self._moves: bool | None = None  # whether a step changes the state; None before the second
        self._writes = StateWrites(type(self._holder).__name__)
        self._draws = False  # whether a step other than the first has drawn random numbers
        self._progress: Any = None

    def attach(self, progress: Progress) -> None:
        self._progress, progress.sampler = weakref.ref(progress), self.saved

    @property
    def is_broken_off(self) -> bool:
        if not self.steps:
            return self._was_broken_off
        return not self._ended and self._moves is not False

    def saved(self, done: int) -> dict[str, Any] | None:
        """The sampler's part of a checkpoint that is taken after `done` positions."""
        if self._start is None:
            return between_epochs(self._sampler, self._was_broken_off)
        if not self._holders:
            return None
        if self._is_at_rest and self._position <= done:
            place: dict[str, Any] | None = self._place()
        else:
            place = last_of(each for each in self._places if each["position"] <= done)
            if place:
                state = self._writes.merged(place["state"], save_states(self._holders))
                place = {**place, "state": state}
        if place:
            kind = {"moves": self._moves, "draws": self._draws, "drawn": self._drawn}
            place = {**place, **kind, "first": self._first, "head": []}
            with suppress(NotPlain):
                place["head"] = flatten(self._head)
        return _saved(self._holder, self._start, self._was_broken_off, place)

    def open(self, _: Any) -> Iterator[Any]:
        """In place of `iter(sampler)`."""
        jump, self._is_at_rest, self._ended = self._jump, False, False
        self._places = deque([jump] if jump else [])
        self._writes.miss_step()
        self._position, self.steps = (jump["position"], jump["steps"]) if jump else (0, 0)
        if not self._loaded:
            self._start = self._sampler_state()
        if not jump:
            self._head, self._drawn = [], {}
        elif "sampler" in jump["state"]:
            load_state(self._holder, jump["state"]["sampler"])
        may_restart = self._was_loaded and "sampler" in self._holders and not jump
        before = self._sources().capture() if may_restart else None
        return self._read(self._iterate(), before)

    def begin_from(self, saved: dict[str, Any]) -> None:
        """Before an epoch that begins at its start, with a state that has been loaded."""
        self._was_broken_off = saved["broken_off"]
        if saved["broken_off"]:
            sources = self._sources()
            before = sources.capture()
            self._use_up_position(saved)
            sources.restore(before)

    def resume(
        self, saved: dict[str, Any], begin: Callable[[], Iterator[Any]]
    ) -> tuple[Iterator[Any], Entrance]:
        """Go to a checkpoint's place. `begin` puts the generators back, and leads to `open`."""
        place = self._loaded = saved["place"]
        self._start, self._was_broken_off = saved["start"], saved["broken_off"]
        self._moves, self._draws, self._first = place["moves"], place["draws"], place["first"]
        length, position = self._length(), place["position"]
        entrance = Entrance(position, place["steps"], revive(place["head"]), is_checked=False)
        if place["ended"]:
            # It had run out, so its state is that for the next epoch.
            load_start(without_place(saved), self._sampler)
            self._places, self.steps, self._ended = deque([place]), place["steps"], True
            self._head = list(entrance.head)
            self._writes.before_step(place["state"])
            return iter(()), entrance
        if self._moves is None:
            # Only one step had been made. A second shows what kind of sampler this is.
            self._replay(saved, begin, position + 1)
        # After its last index, a sampler's state may look like that before its first.
        is_at_end = place[self._unit] == length
        if not self._moves or self._draws or is_at_end:
            source, replayed = self._replay(saved, begin, position)
            is_same = digest(save_states(self._holders)) == digest(place["state"])
            if not (is_same or self._moves):
                # The program changed the state during the epoch, as it may change weights.
                self._load(place)
            # With another batch size it stops elsewhere, and the states cannot be compared.
            if is_same or not self._moves or self._position > position:
                return source, replayed._replace(is_checked=not is_at_end)
        self._jump, self._head, self._drawn = place, list(entrance.head), place["drawn"]
        source = self._checked(begin(), length)
        following = list(islice(source, 1))
        if not following or _digest_of(following[0]) != self._first:
            return chain(following, source), entrance
        # It has begun the epoch again, so what changes in its state is a count and no position.
        self._jump = None
        source, replayed = self._replay(saved, begin, position)
        self._load(place)
        return source, replayed

    def _load(self, place: dict[str, Any]) -> None:
        for name in self._holders.keys() & place["state"].keys():
            load_state(self._holders[name], place["state"][name])

    def _replay(
        self, saved: dict[str, Any], begin: Callable[[], Iterator[Any]], position: int
    ) -> tuple[Iterator[Any], Entrance]:
        """Run the sampler up to that position. The iterator gives its last step once more."""
        load_start(saved, self._sampler)
        self.begin_from(saved)
        source, last, before, reached = begin(), [], (0, 0), (0, 0)
        while reached[0] < position and (step := next(source, _END)) is not _END:
            last, before, reached = [step], reached, (self._position, self.steps)
        return chain(last, source), Entrance(*before, list(self._head))

    def _read(self, source: Iterator[Any], before: dict[str, Any] | None) -> Iterator[Any]:
        step = self._step_after_jump(source) if self._jump else next(source, _END)
        if step is _END and before is not None:
            # The loaded state stood at the end of the last epoch. That is used up now.
            self._sources().restore(before)
            step = next(source := self._iterate(), _END)
        if not self._holders and step is not _END:
            yield step
            # Not `yield from source`: a second `iter()` may reset a sampler.
            yield from map(next, repeat(source))
            return
        self._drawn = self._drawn or self._held_generators()
        generators = self._sources().generators.values()
        readers = [access_to(each).read for each in generators if _has_state(each)]
        while step is not _END:
            yield self._count(step)
            step = self._watched_step(source, readers)
        self._ended = True

    def _step_after_jump(self, source: Iterator[Any]) -> Any:
        """A sampler whose state holds its order need not draw it again, as the first run did."""
        assert self._jump
        self._writes.before_step(self._jump["state"])
        before, step = self._held_generators(), next(source, _END)
        self._writes.after_step(save_states(self._holders))
        after = self._held_generators()
        unused = [name for name in before if digest(before[name]) == digest(after.get(name))]
        if not self._draws:
            self._sources().restore({n: self._drawn[n] for n in unused if n in self._drawn})
        return step

    def _held_generators(self) -> dict[str, Any]:
        sources = SamplerSources(self._sampler)
        states = sources.capture(with_globals=False)
        return {name: states[name] for name in states.keys() & sources.generators.keys()}

    def _count(self, step: Any) -> Any:
        if self._batched and not hasattr(step, "__len__"):
            step = list(step)
        size = len(step) if self._batched else 1
        if not (self.steps or self._first):
            self._first = _digest_of(step)
        if self.steps < self._head_steps and not self._jump:
            self._head.append(list(step) if self._batched else [step])
        self._position, self.steps, self._is_at_rest = self._position + size, self.steps + 1, True
        self._ended = self._is_short(step)
        return step

    def _watched_step(self, source: Iterator[Any], readers: list[Callable[[], Any]]) -> Any:
        places, is_second = self._places, self._moves is None
        if is_noted := is_second or self._budget.allows():
            with self._budget:
                places.append(self._place())
                self._writes.before_step(places[-1]["state"])
        done = progress.done if (progress := self._progress and self._progress()) else 0
        while len(places) > 1 and places[1]["position"] <= done:
            places.popleft()
        self._is_at_rest, before = False, [read() for read in readers]
        step = next(source, _END)
        if step is not _END:
            self._draws = self._draws or before != [read() for read in readers]
        if not is_noted:
            self._writes.miss_step(is_last=step is _END or self._is_short(step))
            return step
        with self._budget:
            has_moved = self._writes.after_step(save_states(self._holders))
        if is_second and step is not _END:
            self._moves = has_moved
        return step

    def _is_short(self, step: Any) -> bool:
        """torch's BatchSampler gives a short batch only once the sampler has run out."""
        return self._is_wrapped and len(step) < self._sampler.batch_size

    def _place(self) -> dict[str, Any]:
        return {**self._counts(), "ended": self._ended, "state": save_states(self._holders)}

    def _counts(self) -> dict[str, int]:
        return {"position": self._position, "steps": self.steps}

    def _iterate(self) -> Iterator[Any]:
        if not self._is_wrapped:
            return self._open_holder()
        view: Any = _BatchSamplerView(self._sampler, self._open_holder)
        return BatchSampler.__iter__(view)

    def _open_holder(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self._holder)
        if is_stateful(iterator):
            # A sampler that is its own iterator may have reset itself, so it is loaded again.
            name = "sampler" if iterator is self._holder else "iterator"
            self._holders[name] = iterator
            if self._jump and name in self._jump["state"]:
                load_state(iterator, self._jump["state"][name])
        return iterator

    def _use_up_position(self, saved: dict[str, Any]) -> None:
        """Leave the sampler as `iter()` would have found it after a `break`.

        Once its state is loaded, it goes on from the break. That is right only if it also does so
        when `iter()` is simply called again, as an endless one may. So both are tried.
        """

        def state_after(*passes: int) -> str | None:
            load_start(saved, self._sampler)
            for steps in passes:
                if len(list(islice(self._sampler, steps))) < steps:
                    return None
            return digest(self._sampler_state())

        after_one, after_two = state_after(1), state_after(2)
        has_position = after_one is None or after_one != after_two
        if has_position and (after_one is None or state_after(1, 1) != after_two):
            state_after(1)
        else:
            load_start(saved, self._sampler)

    def _checked(self, source: Iterator[Any], length: int | None) -> Iterator[Any]:
        assert self._jump
        yield from source
        if self._counts()[self._unit] - self._jump[self._unit] == length:
            warn(
                f"{type(self._holder).__name__} gave a whole epoch after its state was loaded in "
                "mid-epoch, so the samples before the checkpoint may have come twice. Have its "
                "state_dict() hold its position, and its __iter__ go on from there."
            )

    def _length(self) -> int | None:
        with suppress(TypeError, NotImplementedError, OverflowError):
            return len(self._holder if self._batched else self._sampler)
        return None

    def _sampler_state(self) -> dict[str, Any] | Unsaved:
        return save_states({"sampler": self._holder} if "sampler" in self._holders else {})

    def _sources(self) -> SamplerSources:
        return SamplerSources(self._sampler, shared=3)


def _digest_of(step: Any) -> str:
    return digest(repr(step.tolist() if hasattr(step, "tolist") else step))


def _has_state(generator: Any) -> bool:
    with suppress(NotImplementedError):  # random.SystemRandom has none
        access_to(generator).read()
        return True
    return False
