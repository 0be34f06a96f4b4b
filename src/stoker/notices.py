"""Warnings that a loader gives once for each topic, even if a worker saw the cause."""

import warnings


def reseeded_message(what: str) -> str:
    return (
        f"{what} is reseeded alike for each epoch, as if to get the same samples each time. Stoker "
        "seeds every sample itself, so they will differ from epoch to epoch. To keep them the "
        'same, pass rng="torch", or pass seed= and call loader.set_epoch(0) before each epoch.'
    )


class Notices:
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
            warnings.warn(message, RuntimeWarning, stacklevel=2)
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
