"""One reader's pass over an `IterableDataset`, and its place in it."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from stoker.adapters.datasets import forget_loaded_place, may_have_shuffle_buffer
from stoker.adapters.torch import fetcher_for
from stoker.order.plain_data import digest
from stoker.order.snapshots import SamplerSnapshot, SamplerSources
from stoker.order.stateful.budget import SavingBudget
from stoker.order.stateful.datasets import dataset_state
from stoker.order.stateful.holders import Unsaved, is_stateful, load_state, save_states


class Stream:
    """Wraps torch's fetcher. A place in it is a count of batches, and the last state saved."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None,
        collate: Callable[[Any], Any],
        drop_last: bool,
        place: dict[str, Any] | None,
        in_worker: bool,
    ) -> None:
        self._dataset, self._in_worker = dataset, in_worker
        self._indices = None if batch_size is None else range(batch_size)
        self._sources = SamplerSources(None, shared=3)
        self._saved = (place and place["saved"]) or self._without_own_state()
        self._sent, self._budget = False, SavingBudget()
        self._batches, own = self._saved["batches"], self._saved["own"]
        self._open = partial(fetcher_for, dataset, batch_size is not None, drop_last=drop_last)
        self._loaded = "dataset" in own
        self._may_restart = self._loaded and not (place and place["batches"])
        is_late = self._loaded and not _loads_before_iter(dataset, own["dataset"])
        snapshot = SamplerSnapshot(self._sources, self._saved["generators"])
        if place and in_worker:
            snapshot.rewind()
        # The program's generators are put back, unless it is the user's own state that sets them.
        with snapshot.rewound() if place and not in_worker else nullcontext():
            self.fetcher = self._open(collate)
            if place and not own:
                self._catch_up(place)
        if place and own:
            self._load_after_iter(own, is_late)
            with self._sources.globals_kept() if not in_worker else nullcontext():
                self._catch_up(place)
        # Until its first batch, a Dataset's state may still be that of the epoch before.
        self._is_saved = bool(place) or not is_stateful(self.fetcher.dataset_iter)

    def fetch(self) -> Any:
        self._is_saved = False
        may_restart, self._may_restart = self._may_restart, False
        try:
            batch = self.fetcher.fetch(self._indices)
        except StopIteration:
            if not may_restart:
                raise
            # The loaded state stood at the last epoch's end, so the Dataset is read from its start.
            forget_loaded_place(self._dataset)
            self._sources.restore(self._saved["generators"] if self._in_worker else {})
            self._saved, self._sent = self._without_own_state(), False
            self.fetcher = self._open(self.fetcher.collate_fn)
            batch = self.fetcher.fetch(self._indices)
        finally:
            if self._loaded:
                forget_loaded_place(self._dataset)
        self._batches += 1
        return batch

    def place(self) -> dict[str, Any]:
        """In a worker, `saved` is None where it is the same as the last time."""
        if not self._in_worker or self._budget.allows():
            with self._budget:
                self._save()
        saved = None if self._sent else self._saved
        self._sent = self._in_worker
        return {"batches": self._batches, "ended": self.fetcher.ended, "saved": saved}

    def next_epochs_start(self) -> dict[str, Any]:
        """What a persistent worker takes into the next epoch, once it has run out."""
        own = {} if may_have_shuffle_buffer(self._dataset) else dataset_state(self._dataset)
        own = {} if isinstance(own, Unsaved) else own
        return {"batches": 0, "own": own, "generators": self._sources.capture()}

    def _load_after_iter(self, own: dict[str, Any], is_late: bool) -> None:
        dataset, iterator = self._dataset, self.fetcher.dataset_iter
        if "iterator" in own:
            load_state(iterator, own["iterator"])
        if is_late:
            load_state(dataset, own["dataset"])
        elif self._loaded and iterator is dataset:
            # `__iter__` may have reset it. Between epochs, it is meant to.
            is_due = self._batches or (self._saved["generators"] and not self._in_worker)
            if is_due and digest(dataset_state(dataset)) != digest({"dataset": own["dataset"]}):
                load_state(dataset, own["dataset"])

    def _without_own_state(self) -> dict[str, Any]:
        return {"batches": 0, "own": {}, "generators": self._sources.capture()}

    def _catch_up(self, place: dict[str, Any]) -> None:
        self.fetcher.ended = place["ended"]
        while self._batches < place["batches"] and not place["ended"]:
            try:
                self.fetch()
            except StopIteration:
                raise RuntimeError(
                    f"The checkpoint is {place['batches']} batches into an IterableDataset that "
                    f"now ends after {self._batches}. Resume with the data that it was saved with."
                ) from None
        self._batches = place["batches"]

    def _save(self) -> None:
        if self._is_saved or may_have_shuffle_buffer(self._dataset):
            return
        self._is_saved = True
        iterator = self.fetcher.dataset_iter
        holders = {"dataset": self._dataset}
        if iterator is not self._dataset:
            holders["iterator"] = iterator
        own = save_states({name: each for name, each in holders.items() if is_stateful(each)})
        # Loading must not depend on it. A resume replays, and says so.
        if own and not isinstance(own, Unsaved):
            generators = self._sources.capture() if self._in_worker else {}
            generators = generators if self._batches else self._saved["generators"]
            self._saved = {"batches": self._batches, "own": own, "generators": generators}
            self._sent = False


def _loads_before_iter(dataset: Any, state: Any) -> bool:
    """A Dataset that is its own iterator may be ready for its state only after `__iter__`."""
    try:
        load_state(dataset, state)
    except Exception:
        if not hasattr(dataset, "__next__"):
            raise
        return False
    return True


class StreamPlaces:
    """The places of a stream's workers, as of the batches that have been handed over."""

    def __init__(self, count: int, resumed: dict[str, Any] | None) -> None:
        self.readers: list[Any] = list(resumed["readers"]) if resumed else [None] * count
        self.turn: int = resumed["turn"] if resumed else 0

    def begin_with(self, carried: list[Any], with_generators: bool) -> None:
        """Take in what persistent workers bring from the last epoch. `seed=` reseeds them."""
        for worker, saved in enumerate(carried):
            if saved and not self.readers[worker] and (saved["own"] or with_generators):
                saved = saved if with_generators else {**saved, "generators": {}}
                self.readers[worker] = {"batches": 0, "ended": False, "saved": saved}

    def note(self, worker: int, place: dict[str, Any]) -> None:
        self.readers[worker] = {**place, "saved": place["saved"] or self.readers[worker]["saved"]}
        self.turn = worker + 1

    def state(self) -> dict[str, Any]:
        return {"readers": list(self.readers), "turn": self.turn}


def carried_over(streams: dict[str, Any] | None) -> dict[str, Any] | None:
    """Where the next epoch starts, for a stream that has kept state in the calling thread."""
    saved = streams and streams["readers"][0] and streams["readers"][0]["saved"]
    if not saved or saved["generators"] or "dataset" not in saved["own"]:
        return None
    saved = {"batches": 0, "own": {"dataset": saved["own"]["dataset"]}, "generators": {}}
    return {"batches": 0, "ended": False, "saved": saved}


def batches_to_replay(streams: dict[str, Any]) -> int:
    places = (place for place in streams["readers"] if place and not place["ended"])
    return sum(p["batches"] - (p["saved"]["batches"] if p["saved"] else 0) for p in places)
