"""Numbers a loader's epochs, draws each one's seed as torch's iterators do, and resumes them."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from stoker.notices import warn
from stoker.order import checkpoints
from stoker.order.generators import save
from stoker.order.progress import Progress, mark_of
from stoker.order.ranks import SeedAgreement, world
from stoker.order.samplers import Sampling, open_cursor, with_inner
from stoker.order.seeds import epoch_seed, mix
from stoker.order.snapshots import SamplerSnapshot, SamplerSources, epochs_of
from stoker.order.stateful.datasets import (
    KeptCopies,
    LoadedCopies,
    dataset_state,
    for_checkpoint,
    has_map_state,
)
from stoker.order.stateful.generators import StandIn, note_later_epoch
from stoker.order.stateful.loaded import LoadedStates
from stoker.order.stateful.samplers import SamplerReader, between_epochs
from stoker.order.streams import carried_over
from stoker.order.tasks import Cursor, draw_seed
from stoker.order.torch_draws import TorchDraws, WorkerDraws


@dataclass(frozen=True)
class Epoch:
    cursor: Cursor
    progress: Progress
    kept: KeptCopies
    worker_draws: WorkerDraws | None = None
    # Pulls to make once the workers have started. torch's workers copy the Dataset before the
    # sampler runs, and the two may share a generator.
    pulls_due: int = 0
    reuses_workers: bool = False  # torch's would be those of the last epoch, and not be reseeded
    loaded_copies: LoadedCopies | None = None  # for the workers, from a checkpoint
    is_resumed: bool = False  # it goes on from a checkpoint's place


@dataclass(frozen=True)
class _Loaded:
    """A place that the next epoch is to begin at."""

    place: dict[str, Any]
    told: list[int]  # the samplers' epoch numbers when it was loaded


class Schedule:
    """A loader's epochs. Released loaders are pickled with this class and its attributes."""

    def __init__(self) -> None:
        self.next_epoch = 0
        self.persistent_seed: int | None = None
        self.progress: Progress | None = None  # of the latest epoch
        self.alone = False  # it is a copy, which the other ranks know nothing of
        self.was_loaded = False
        self._loaded: _Loaded | None = None
        self._carried: dict[str, Any] | None = None
        self._agreement: SeedAgreement | None = None
        self._reminded = False
        self._was_saved = False  # with the global generators
        self.draws = TorchDraws()
        self.kept = KeptCopies()
        self._states: LoadedStates | None = None
        self._reader: SamplerReader | None = None  # of the latest epoch

    def __getstate__(self) -> dict[str, Any]:
        own = {"progress": None, "_agreement": None, "draws": copy.copy(self.draws)}
        loaded = {"_loaded": self._unused(), "_states": self._unused_states(), "_reader": None}
        return {**vars(self), **own, **loaded, "kept": KeptCopies()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Released loaders were pickled without the newer attributes.
        vars(self).update({**vars(Schedule()), **state})

    @property
    def resumes(self) -> bool:
        """Whether a checkpoint's place is waiting for its first batch."""
        return self._unused() is not None

    def set_epoch(self, number: int) -> None:
        loaded = self._unused()
        resumes = self.progress.number if self.progress else self.next_epoch
        self._loaded = loaded if number == resumes else None
        self._states = states = self._unused_states()
        if states and number != resumes:
            self._states = states.for_another_epoch()
        if self.progress and self.progress.asked:
            self._carried = None
        self.next_epoch, self.progress = number, None

    def begin_no_earlier_than(self, number: int, first: bool) -> None:
        """For a framework that counts epochs itself, and may open an iterator and not use it."""
        if self._unused():
            return
        if first:
            self.next_epoch = max(self.next_epoch, number)
        elif self.progress and not self.progress.asked:
            self.next_epoch = self.progress.number

    def begin_elsewhere(self, sampling: Sampling) -> Progress:
        """For an epoch whose order is drawn by torch's own iterator, inside `drawing()`."""
        place = self._place_to_resume(sampling)
        snapshot = SamplerSnapshot(SamplerSources(None))
        progress = self.progress = Progress(self.next_epoch, 0, 0, snapshot)
        progress.layout, progress.resumed = sampling.layout(), place or progress.resumed
        self.next_epoch += 1
        return progress

    def drawing(self) -> AbstractContextManager[Any]:
        """In this context, the global generators are those of a checkpoint that has them."""
        return self._stand_in() or nullcontext()

    def begin(self, sampling: Sampling) -> Epoch:
        place = self._place_to_resume(sampling)
        stand_in = self._stand_in()
        with stand_in or nullcontext():
            return self._begin(sampling, place, stand_in)

    def _stand_in(self) -> StandIn | None:
        states = self._unused_states()
        return states.globals.stand_in() if states and states.globals else None

    def _begin(
        self, sampling: Sampling, place: dict[str, Any] | None, stand_in: StandIn | None
    ) -> Epoch:
        number, states = self.next_epoch, self._states
        snapshot = SamplerSnapshot(sampling.sources(), place and place["outset"])
        agreement = self._agree(sampling)
        reuses_workers = sampling.persistent and self.persistent_seed is not None
        was_read, own_place = bool(self._reader and self._reader.steps), None
        reader = self._reader = self._reader_for(sampling)
        if reader:
            snapshot.open = reader.open
            saved = states and states.sampler_for(sampling.sampler, bool(place), was_read)
            if saved and saved["place"]:
                own_place = reader, saved
            elif saved:
                reader.begin_from(saved)
        if place:
            early, seed, base_seed = None, place["seed"], place["base_seed"]
        else:
            early, seed, base_seed = self._draw(sampling, snapshot, agreement)
        progress = Progress(number, seed, base_seed, snapshot)
        progress.layout = sampling.layout()
        if reader:
            reader.attach(progress)
        progress.resumed = place or progress.resumed
        if self.progress and self.progress.asked:
            self._carried = None
        progress.carried = self._carried
        if agreement:
            progress.on_complete = partial(agreement.complete, number, sampling.may_shuffle)
        key = mix(seed, 0 if sampling.shard else progress.layout["rank"])
        cursor, mark = open_cursor(sampling, progress, key, early, own_place)
        if stand_in:
            cursor.draw_within(stand_in)
        if place and mark is not None and place["mark"] not in ("", mark):
            warn(
                "The sampler does not give the order that it gave before the checkpoint, so the "
                "rest of this epoch may repeat or miss samples. Pass seed=, or give the sampler "
                "state_dict() and load_state_dict() methods that hold all that its order depends "
                "on, with its position."
            )
        if agreement and not place and (first := cursor.peek()):
            agreement.compare_order(number, mark_of(first.span.last))
        if agreement:
            agreement.began(number)
        worker_draws = None
        if sampling.torch_rng:
            self.draws.check_workers(sampling.drawing_workers or 0, bool(place))
        if count := sampling.drawing_workers:
            # Each worker must have run exactly the tasks that torch's would have by now.
            cursor.reads_ahead = False
            worker_draws = self.draws.workers_for(count, progress.done, bool(place), reuses_workers)
        self.draws.began(progress)
        pulls_due = sampling.prefetch if worker_draws else 0
        for _ in range(sampling.prefetch - pulls_due):
            cursor.pull()
        if not self.alone:
            self._remind_of_set_epoch(sampling)
        self.next_epoch, self.progress = number + 1, progress
        copies = states.copies if states else None
        return Epoch(
            cursor,
            progress,
            self.kept,
            worker_draws,
            pulls_due,
            reuses_workers,
            copies,
            bool(place),
        )

    def _reader_for(self, sampling: Sampling) -> SamplerReader | None:
        """For a sampler that may have a state of its own, or whose iterator may."""
        if sampling.readers or sampling.is_known:
            return None
        ranks = sampling.shard.ranks if sampling.shard else 1
        broken_off = bool(self._reader and self._reader.is_broken_off)
        return SamplerReader(sampling.sampler, sampling.batched, ranks, broken_off, self.was_loaded)

    def guess_next(self, sampling: Sampling) -> Cursor | None:
        """The next epoch's order if nothing draws before it begins. Leaves no trace."""
        inner = sampling.inner
        if inner is None:
            return None
        if type(inner) is DistributedSampler and inner.epoch == self.next_epoch - 1:
            sampler = with_inner(sampling.sampler, sampling.batched, epoch=self.next_epoch)
            sampling = replace(sampling, sampler=sampler)
        own = getattr(inner, "generator", None)
        generators = (torch.default_generator, sampling.generator, own)
        restores = [save(generator) for generator in generators if generator is not None]
        trial = copy.copy(self)
        trial.alone, trial._loaded, trial._states = True, None, None
        try:
            cursor = trial.begin(sampling).cursor
            cursor.pull()
        finally:
            for restore in restores:
                restore()
        return cursor if cursor.reads_ahead else None

    def state(self, sampling: Sampling, one_back: bool, may_move_on: bool) -> dict[str, Any]:
        """With `one_back`, the latest batch counts as not handed over.

        With `may_move_on`, a resume may leave out the rest of this epoch.
        """
        progress, loaded = self.progress, self._unused()
        epoch, place = self.next_epoch, loaded.place if loaded else None
        if progress and not progress.complete:
            epoch = progress.number
            place = place or (one_back and progress.last_place) or progress.place()
        carried = None if place else self._carried
        if progress and progress.complete:
            carried = carried_over(progress.streams())
        held = SamplerSources(sampling.sampler, 0, sampling.generator)
        return {
            "format": checkpoints.FORMAT,
            "dataset": checkpoints.describe(sampling.dataset),
            "seed": sampling.seed,
            "epoch": epoch,
            "persistent_seed": self.persistent_seed,
            "rank": world()[0],
            "held": held.capture(with_globals=False),
            "place": place,
            "carried": carried,
            "own": self._own_states(sampling, place, may_move_on),
        }

    def _own_states(
        self, sampling: Sampling, place: dict[str, Any] | None, may_move_on: bool
    ) -> dict[str, Any]:
        """The checkpoint's "own" field."""
        states, progress, reader = self._unused_states(), self.progress, self._reader
        drawn_from = {}
        is_drawn = place and (place["readers"] or place["done"] or place["outset"] is not None)
        if may_move_on or not is_drawn:
            drawn_from = sampling.globals_to_save().capture()
            self._was_saved |= bool(drawn_from)
            drawn_from |= states.globals.in_force() if states and states.globals else {}
        if states:
            sampler, workers = states.sampler, states.copies.states if states.copies else None
        elif place and progress:
            sampler, workers = progress.sampler(place["done"]), progress.copies(place["done"])
        else:
            sampler, workers = None, self.kept.states()
        if not (sampler or place or sampling.readers):
            sampler = between_epochs(sampling.sampler, bool(reader and reader.is_broken_off))
        dataset = dataset_state(sampling.dataset) if has_map_state(sampling.dataset) else None
        return {
            "globals": drawn_from or None,
            "sampler": sampler,
            "dataset": for_checkpoint(dataset),
            "workers": workers and [for_checkpoint(each) for each in workers],
        }

    def load(self, state: Mapping[str, Any], sampling: Sampling) -> None:
        is_own_rank = state["rank"] == world()[0]
        self._states = LoadedStates.load(state, sampling, is_own_rank)
        self._reader = None
        if is_own_rank or sampling.shard:
            held = SamplerSources(sampling.sampler, 0, sampling.generator)
            held.restore(state["held"], told_epochs=False)
            self.persistent_seed, self._carried = state["persistent_seed"], state["carried"]
        self.was_loaded = True
        self.next_epoch, self.progress = state["epoch"], None
        self._loaded = state["place"] and _Loaded(state["place"], epochs_of(sampling.sampler))

    def let_go(self, progress: Progress, before: Progress | None) -> None:
        """End an epoch. If it was a peek from inside another's loop, that one is current again."""
        progress.close()
        if self.progress is progress and before and not before.closed:
            is_peek = not progress.complete and progress.done <= before.done
            self.progress = before if is_peek else progress

    def _unused(self) -> _Loaded | None:
        """The loaded checkpoint, until a batch is asked for, however often `iter()` is called."""
        return None if self.progress and self.progress.asked else self._loaded

    def _unused_states(self) -> LoadedStates | None:
        return None if self.progress and self.progress.asked else self._states

    def _place_to_resume(self, sampling: Sampling) -> dict[str, Any] | None:
        self._states = self._unused_states()
        if self._was_saved and not (self.alone or self._states):
            note_later_epoch()
        loaded = self._loaded = self._unused()
        if loaded is None:
            return None
        if self.progress:
            self.next_epoch, self.progress = self.progress.number, None
        if epochs_of(sampling.sampler) not in (loaded.told, loaded.place["told"]):
            # The user has moved the sampler on to another epoch.
            self._loaded, self._states = None, self._states and self._states.for_another_epoch()
            self.next_epoch += 1
            return None
        return checkpoints.fitted(loaded.place, sampling.layout())

    def _draw(
        self, sampling: Sampling, snapshot: SamplerSnapshot, agreement: SeedAgreement | None
    ) -> tuple[Any, int, int]:
        """The sampler's iterator if it has been begun, the epoch's seed and torch's base seed."""
        number = self.next_epoch
        if sampling.seed is not None:
            seed = epoch_seed(sampling.seed, number)
            return None, seed, seed
        if sampling.persistent and self.persistent_seed is not None:
            return None, epoch_seed(self.persistent_seed, number), self.persistent_seed
        # torch calls iter() before it draws the seed, and with workers once more after it.
        early = None
        if sampling.inner is None and not sampling.shard:
            early = snapshot.follow(sampling.sampler)
        seed = base_seed = draw_seed(sampling.generator)
        if agreement:
            seed = agreement.seed(number, seed, sampling.may_shuffle)
            # Under torch each rank's workers have seeds of their own.
            base_seed = base_seed if sampling.torch_rng else seed
        if sampling.persistent:
            self.persistent_seed = seed
            seed = epoch_seed(seed, number)
        return None if sampling.prefetch else early, seed, base_seed

    def _agree(self, sampling: Sampling) -> SeedAgreement | None:
        if self.alone or not sampling.shard or sampling.shard.ranks == 1:
            return None
        identity = checkpoints.describe(sampling.dataset)
        if self._agreement is None:
            self._agreement = SeedAgreement(f"{identity['class']}/{sampling.shard.exact}")
        size = sampling.batch_size
        self._agreement.require(
            f"loader/{self.next_epoch}",
            f"{identity['length']} samples, batch_size={size}, seed={sampling.seed}",
        )
        return self._agreement

    def _remind_of_set_epoch(self, sampling: Sampling) -> None:
        inner, last = sampling.inner, self.progress
        if self._reminded or type(inner) is not DistributedSampler or not inner.shuffle:
            return
        if last and last.complete and last.layout["told"] == [inner.epoch]:
            self._reminded = True
            warn(
                f"The DistributedSampler is still at epoch {inner.epoch}, so this epoch has the "
                'order of the last. Call loader.set_epoch(epoch), or use shard="even" instead.'
            )
