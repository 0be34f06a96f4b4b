"""What recorded runs have done, for `explain()`. Workers send theirs to their loader."""

from dataclasses import dataclass, field

from stoker.compiler.steps import AS_IS, CACHED, Step

_MOST_STEPS = 40


@dataclass
class Recording:
    steps: dict[tuple[str, str], Step] = field(default_factory=dict)
    whole_bytes: int = 0  # the size of a sample that is kept whole; 0 if none is
    why_not_whole: str = ""
    has_run: bool = False
    # When samples may be watched again, after that has come to nothing. It is `time.monotonic`.
    watch_at: float = 0.0
    defer_at: float = 0.0  # the same for handles
    is_raced: bool = False  # handles have been timed against the plain path
    has_downloads: bool = False  # some have been cached
    # An earlier epoch has cached downloads, so Stoker's own requests may now get them.
    knows_downloads: bool = False
    is_changed: bool = field(default=False, compare=False)

    @property
    def has_kept(self) -> bool:
        return bool(self.whole_bytes) or any(how == CACHED for _, how in self.steps)

    def add(self, step: Step) -> None:
        if (step.name, step.how) not in self.steps and len(self.steps) < _MOST_STEPS:
            self.steps[step.name, step.how], self.is_changed = step, True

    def add_read(self, name: str, why_not_cached: str | None) -> None:
        """For a call that downloads."""
        if (name, AS_IS if why_not_cached else CACHED) not in self.steps:
            self.has_downloads |= not why_not_cached
            cached = Step(name, "pure", CACHED)
            self.add(Step(name, "opaque", AS_IS, why_not_cached) if why_not_cached else cached)

    def begin_epoch(self) -> None:
        self.knows_downloads = self.has_downloads

    def set(self, **facts: object) -> None:
        self.is_changed |= any(getattr(self, name) != fact for name, fact in facts.items())
        vars(self).update(facts)

    def take_news(self) -> "Recording | None":
        is_changed, self.is_changed = self.is_changed, False
        return self if is_changed else None

    def merge(self, news: "Recording") -> None:
        steps = {**self.steps, **news.steps}
        own = {"knows_downloads": self.knows_downloads, "is_changed": False}
        has_downloads = self.has_downloads or news.has_downloads
        vars(self).update(vars(news), steps=steps, has_downloads=has_downloads, **own)
