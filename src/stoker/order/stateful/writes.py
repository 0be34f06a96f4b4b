"""Tells what a sampler's own steps change in its state from what the training loop writes there.

The loader reads a sampler ahead. A checkpoint needs the first kind of entry as it was after the
user's last batch, and the second kind as it is now.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from stoker.notices import warn
from stoker.order.plain_data import digest
from stoker.order.stateful.holders import Unsaved

States = dict[str, Any] | Unsaved
# A holder's name and a key of its state; the name alone if that state is not a dict.
Entry = tuple[Any, ...]

_is_precaution = ContextVar("is_precaution", default=False)


@contextmanager
def as_precaution() -> Iterator[None]:
    """For a checkpoint that nobody has asked for yet, and that is checked again if they do."""
    token = _is_precaution.set(True)
    try:
        yield
    finally:
        _is_precaution.reset(token)


class StateWrites:
    """Is shown the states before and after steps, though perhaps not for every step."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._by_steps: set[Entry] = set()
        self._by_loop: set[Entry] = set()
        self._last: dict[Entry, str] | None = None  # None if a step has been missed since
        self._missed_end = False

    def before_step(self, states: States) -> None:
        self._by_loop |= self._take_in(states)

    def after_step(self, states: States) -> bool:
        """Whether the step has changed anything."""
        self._by_steps |= (changed := self._take_in(states))
        return bool(changed)

    def miss_step(self, is_last: bool = False) -> None:
        self._last = None
        # A sampler that runs out may reset anything, which no earlier step would have shown.
        self._missed_end |= is_last

    def merged(self, earlier: States, present: States) -> States:
        """The earlier states, with what the loop has written since."""
        if isinstance(earlier, Unsaved):
            return earlier
        if isinstance(present, Unsaved):
            return present
        # After a resume at an epoch's end, the sampler's iterator is in the checkpoint alone.
        present = {name: present.get(name, state) for name, state in earlier.items()}
        changed = _differences(_digests(earlier), now := _digests(present))
        by_loop = self._by_loop | (set() if self._last is None else _differences(self._last, now))
        taken = set() if self._missed_end else (changed & by_loop) - self._by_steps
        lost = changed - taken - (self._by_steps - by_loop)
        if lost and not _is_precaution.get():
            warn(
                "This checkpoint may lack your loop's latest changes to "
                f"{min(str(entry[-1]) for entry in lost)!r:.80} in the state of {self._name}. The "
                "sampler is read ahead, and Stoker cannot tell those changes from the sampler's "
                "own. Save them yourself, and set them after load_state_dict."
            )
        return {
            name: _with_entries(state, present[name], {e[1:] for e in taken if e[0] == name})
            for name, state in earlier.items()
        }

    def _take_in(self, states: States) -> set[Entry]:
        last, self._last = self._last, _digests(states)
        return set() if last is None else _differences(last, self._last)


def _with_entries(earlier: Any, present: Any, keys: set[Entry]) -> Any:
    if not keys:
        return earlier
    if () in keys:  # the state is not a dict
        return present
    kept = {key: value for key, value in earlier.items() if (key,) not in keys or key in present}
    return kept | {key: value for key, value in present.items() if (key,) in keys}


def _digests(states: States) -> dict[Entry, str]:
    found: dict[Entry, str] = {}
    for name, state in () if isinstance(states, Unsaved) else states.items():
        if type(state) is dict:
            found.update({(name, key): digest(value) for key, value in state.items()})
        else:
            found[name,] = digest(state)
    return found


def _differences(first: dict[Entry, str], second: dict[Entry, str]) -> set[Entry]:
    return {entry for entry, _ in first.items() ^ second.items()}
