"""Warns of what Stoker's seeding overrides: the user's reseeding, and another thread's draws."""

import pickle
import threading
import time
import zlib
from collections.abc import Collection
from typing import Any

from stoker.notices import Notices, reseeded_message
from stoker.order.generators import GLOBALS, access_to
from stoker.order.seeds import NUMPY, PYTHON
from stoker.state.draws import rng_ids_in_other_threads

NAMES = {NUMPY: "NumPy's global generator", PYTHON: "the generator of `random`"}
# While the calling thread sleeps this long, only another can move a generator.
_WATCH_SECONDS = 0.02
# The latest state that any loader has seen each of these in, and how often that has changed.
_seen: dict[int, tuple[Any, int]] = {}


def digests_of(held: dict[str, Any], rng_ids: Collection[int] = NAMES) -> dict[str, int]:
    """Checksums of generators' states, to compare between processes."""
    named = {name: GLOBALS[each] for each, name in NAMES.items() if each in rng_ids} | held
    states = {name: pickle.dumps(access_to(each).read()) for name, each in named.items()}
    return {name: zlib.crc32(state) for name, state in states.items()}


class Reseeding:
    """Warns if the user reseeds a generator to the same state for each epoch.

    Samples put generators back, so an equal state alone proves nothing. The generator must also
    have been in another state in between, or be another object.
    """

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._last: dict[str, tuple[Any, Any]] = {}
        self._seed: int | None = None

    def begin_epoch(self, seed: int, rng_ids: frozenset[int], held: dict[str, Any]) -> None:
        now: dict[str, tuple[Any, Any]] = {}
        for rng_id, name in NAMES.items():
            state = access_to(GLOBALS[rng_id]).read()
            before, changes = _seen.get(rng_id, (state, 0))
            _seen[rng_id] = (state, changes + (state != before))
            if rng_id in rng_ids:
                now[name] = _seen[rng_id]
        now.update((path, (access_to(each).read(), each)) for path, each in held.items())
        for name, (state, history) in now.items() if seed != self._seed else ():
            if (
                name in self._last
                and self._last[name][0] == state
                and self._last[name][1] != history
            ):
                self._notices.give("reseeded", reseeded_message(name))
        self._last, self._seed = now, seed


def shared_with_threads(
    rng_ids: frozenset[int], notices: Notices
) -> tuple[frozenset[int], frozenset[int]]:
    """The global generators that another thread's code names, and those that it is seen to move.

    It warns if any of them is among the `rng_ids` that are seeded.
    """
    named, name = rng_ids_in_other_threads() if threading.active_count() > 1 else (frozenset(), "")
    if not named & rng_ids:
        return named, frozenset()
    readers = {rng_id: access_to(GLOBALS[rng_id]).read for rng_id in named}
    before = {rng_id: read() for rng_id, read in readers.items()}
    if "thread" not in notices.given or notices.saw_thread_draw:
        time.sleep(_WATCH_SECONDS)
    moved = frozenset(rng_id for rng_id, read in readers.items() if read() != before[rng_id])
    notices.saw_thread_draw |= bool(moved)
    effect = (
        "takes random numbers from a global generator, so Stoker no longer seeds that generator "
        "for each sample. As with torch's loader, a run cannot then be repeated"
        if moved
        else "seems to take random numbers from a global generator that Stoker seeds for each "
        "sample. That would change the samples, and tie the thread's numbers to their seeds"
    )
    notices.give(
        "thread",
        f"The thread {name!r} {effect}. Give that thread a generator of its own, or pass "
        'num_workers=2 or rng="torch".',
    )
    return named, moved
