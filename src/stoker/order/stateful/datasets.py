"""The state of a Dataset in the loader's process, and of each worker's copy of it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import IterableDataset

from stoker.notices import warn
from stoker.order.plain_data import digest
from stoker.order.stateful.holders import Unsaved, is_stateful, load_state, save_states

# Where a worker's report has the state of its map-style Dataset, beside its generators' states.
IN_REPORT = "<dataset>"


def has_map_state(dataset: Any) -> bool:
    return is_stateful(dataset) and not isinstance(dataset, IterableDataset)


def dataset_state(dataset: Any) -> dict[str, Any] | Unsaved:
    return save_states({"dataset": dataset} if is_stateful(dataset) else {})


def for_checkpoint(state: Any) -> Any:
    if isinstance(state, Unsaved):
        state.warn()
        return None
    return state


@contextmanager
def loaded_on_trial(dataset: Any, state: dict[str, Any] | None) -> Iterator[None]:
    """Load the state, and undo that if the block raises. The state may decide the length."""
    if not state:
        yield
        return
    before = dataset_state(dataset)
    try:
        load_state(dataset, state["dataset"])
        yield
    except Exception:
        if before and not isinstance(before, Unsaved):
            load_state(dataset, before["dataset"])
        raise


class KeptCopies:
    """Leads to the Dataset's state in workers that wait for the next epoch, while they live."""

    def __init__(self) -> None:
        self._source: weakref.WeakMethod[Callable[[], list[Any] | None]] | None = None

    def follow(self, method: Callable[[], list[Any] | None]) -> None:
        self._source = weakref.WeakMethod(method)

    def states(self) -> list[Any] | None:
        method = self._source() if self._source else None
        return method() if method else None


class LoadedCopies:
    """What a checkpoint holds of the workers' copies, until workers take it."""

    def __init__(self, dataset: Any, states: list[Any], main: dict[str, Any] | None) -> None:
        """`main` is the state that the Dataset had in the loader's process."""
        self.states = states
        self._at_load = digest(dataset_state(dataset))
        # An IterableDataset's worker also saves its generators, and has its state under "own".
        own = (state.get("own", state) for state in states if state)
        self._have_changed = any(digest(state) != digest(main) for state in own if state)

    def is_outdated(self, dataset: Any) -> bool:
        """Whether the program has changed the Dataset since, which restarts persistent workers."""
        return digest(dataset_state(dataset)) != self._at_load

    def for_workers(self, count: int, dataset: Any) -> list[Any] | None:
        if count == len(self.states):
            return list(self.states)
        if self._have_changed:
            warn(
                f"The checkpoint holds the state of {type(dataset).__name__} in each of "
                f"{len(self.states)} worker processes, but this epoch has {count}, so that state "
                f"is not restored. To restore it, pass num_workers={len(self.states)}."
            )
        return None
