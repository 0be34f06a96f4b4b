"""All of Stoker's warnings: they point at the user's line, and a loader's are not repeated."""

import os
import sys
import threading
import traceback
import warnings
from types import FrameType

# Stoker's folder, and the standard library.
_NOT_THE_USERS = (*(os.path.dirname(file) + os.sep for file in (__file__, os.__file__)), "<frozen")


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the user's innermost line, however many frames of libraries lie in between."""
    callers = _users_frames(sys._getframe(1))
    if not callers and (main := threading.main_thread()) is not threading.current_thread():
        # A library has started this thread, for a loop that runs on the main one.
        callers = _users_frames(sys._current_frames().get(main.ident or 0))
    frame = callers[0] if callers else sys._getframe(1)
    module = frame.f_globals.get("__name__", "<string>")
    shown = frame.f_globals.setdefault("__warningregistry__", {})
    place = frame.f_code.co_filename, frame.f_lineno or 0
    warnings.warn_explicit(message, category, *place, module, shown)


def _users_frames(innermost: FrameType | None) -> list[FrameType]:
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    return [frame for frame in frames if _is_users_file(frame.f_code.co_filename)]


def _is_users_file(name: str) -> bool:
    return not ("-packages" in name or name.startswith(_NOT_THE_USERS))


def reseeded_message(what: str) -> str:
    return (
        f"{what} is reseeded alike for each epoch, as if to get the same samples each time. Stoker "
        "seeds every sample itself, so they will differ from epoch to epoch. To keep them the "
        'same, pass rng="torch", or pass seed= and call loader.set_epoch(0) before each epoch.'
    )


class Notices:
    """Warnings that a loader gives once for each topic, even if a worker saw the cause."""

    def __init__(self) -> None:
        self.given: set[str] = set()  # topics
        self.held_back: list[tuple[str, str]] | None = None  # in a worker: to be sent to the loader
        self.saw_thread_draw = False
        self._reseeded: tuple[int, dict[str, int]] = (0, {})

    def give(self, topic: str, message: str) -> None:
        if topic in self.given:
            return
        self.given.add(topic)
        if self.held_back is None:
            warn(message)
        else:
            self.held_back.append((topic, message))

    def take(self) -> tuple[tuple[str, str], ...]:
        taken, self.held_back = tuple(self.held_back or ()), []
        return taken

    def compare_reseeded(self, base_seed: int, digests: dict[str, int]) -> None:
        """Warn if `worker_init_fn` gives a generator the same state in two epochs."""
        (last_seed, last), self._reseeded = self._reseeded, (base_seed, digests)
        for name, _ in sorted(digests.items() & last.items()) if base_seed != last_seed else ():
            self.give("reseeded", reseeded_message(f"In worker_init_fn, {name}"))
