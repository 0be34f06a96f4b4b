"""Decides when compiled steps are checked against the library's code, and remembers a failure."""

from collections.abc import Callable, Hashable
from time import perf_counter

from stoker.compiler.recorded.report import Recording
from stoker.notices import Notices, warn

# The share of the compiled steps' time that goes to checking them.
_SHARE = 0.015
_KEPT_SIGNATURES = 256
_FALLBACKS_ALLOWED = 4


class SpotCheck:
    """One for each loader. It is a net for library versions that Stoker has not seen."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self.checks = 0
        self.fallbacks = 0  # batches that a compiled plan left to the plain path
        self.lead = 0  # compiled batches minus fallbacks; far below zero, the plan is dropped
        self.notices = Notices()
        self.recording = Recording()
        self._dropped: dict[int, str] = {}
        self._seen: set[Hashable] = set()
        self._credit = 0.0

    def for_worker(self) -> "SpotCheck":
        spot_check = SpotCheck()
        spot_check.failure, spot_check._credit = self.failure, self._credit
        spot_check._seen = {each for each in self._seen if type(each) is int}
        spot_check._dropped = dict(self._dropped)
        spot_check.recording.merge(self.recording)
        spot_check.recording.knows_downloads = self.recording.knows_downloads
        spot_check.notices.held_back = []
        return spot_check

    def note_fallback(self, signature: int) -> None:
        self.fallbacks += 1
        self.lead -= 1
        if self.lead < -_FALLBACKS_ALLOWED:
            self.drop(signature, "most batches proved unlike the first sample")
            self.lead = 0

    def drop(self, signature: int, why: str) -> None:
        self._dropped[signature] = why

    def why_dropped(self, signature: Callable[[], Hashable]) -> str | None:
        """Why such a plan has proved no faster than the plain path; None if it has not."""
        return self._dropped.get(hash(signature())) if self._dropped else None

    def is_new(self, signature: Hashable) -> bool:
        return signature not in self._seen

    def is_due(self, compiled_seconds: float, check_seconds: float = 0.0) -> bool:
        """Take in a compiled step's time, and say whether there is now time for a check."""
        self._credit += compiled_seconds * _SHARE
        return self._credit > check_seconds

    def check(self, signature: Hashable, find_difference: Callable[[], str | None]) -> str | None:
        began = perf_counter()
        found = find_difference()
        self.checks += 1
        self._credit = min(self._credit, 0) - (perf_counter() - began)
        if found is None:
            if len(self._seen) >= _KEPT_SIGNATURES:
                self._seen.clear()
            self._seen.add(signature)
        return found

    def fail(self, difference: str) -> None:
        if self.failure is None:
            self.failure = f"a spot check failed: {difference}"
            warn(
                f"Stoker's compiled steps disagree with the library's own code ({difference}). "
                "From now on this loader calls dataset[i], one sample at a time, which is slower. "
                "Please report this, with your versions of torch, torchvision and Pillow."
            )
