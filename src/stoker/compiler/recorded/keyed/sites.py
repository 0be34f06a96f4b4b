"""Learns which operations give the same value for a sample in every epoch, and so are worth keys.

Nothing here decides what is right. A key covers all of an operation's inputs, so a wrong guess
costs only time or memory.
"""

from typing import Any

# An operation that follows a draw is believed once this many samples have agreed.
_AGREEMENTS = 6
_MOST_FORMS, _MOST_CHILDREN = 256, 64
# Misses, in samples that have been seen before, that show an operation to be random after all.
_MISSES = 16
# A chain of operations that has gained nothing in this many samples is tried only now and then.
_TRIES, _NOW_AND_THEN = 8, 128
_RESULTS = 4 * _AGREEMENTS


class CallSite:
    """One operation, by the operations that lead to its first lazy input."""

    def __init__(self, name: str, parent: "CallSite | None" = None) -> None:
        self.name, self.parent = name, parent
        self.root: CallSite = parent.root if parent else self
        self.calls = self.results = self.hits = self.misses = self.gains = 0
        self.extended_at = 0  # its count of results when a call on one was last worth a key
        self.is_judged = False  # it has been seen whether it follows a draw
        self.follows_draw = self.varies = self.is_reported = False
        self.needs_real = False  # its latest call could not be made on private values
        self._agreements, self._latest = 0, b""
        self._arguments: dict[Any, bytes] = {}
        self._children: dict[str, CallSite] = {}

    def names(self) -> list[str]:
        name = self.name.partition(" ")[0].removeprefix("stoker.ops.libraries.")
        return [*(self.parent.names() if self.parent else ()), name]

    def child(self, name: str) -> "CallSite":
        if (site := self._children.get(name)) is None:
            site = CallSite(name, self)
            if len(self._children) < _MOST_CHILDREN:
                self._children[name] = site
        return site

    @property
    def is_barren(self) -> bool:
        return not self.gains and self.calls > _TRIES and self.calls % _NOW_AND_THEN != 0

    @property
    def is_last(self) -> bool:
        """Whether the latest chains have all ended with it. That is tried again at times."""
        return self.results > self.extended_at + _RESULTS and self.results % _NOW_AND_THEN != 0

    @property
    def is_random(self) -> bool:
        return (self.follows_draw and self.varies) or self.misses > _MISSES + self.hits

    def observe(self, form: Any, arguments: bytes) -> None:
        """`arguments` is a digest of those that are not lazy, and `form` the lazy input's shape."""
        if form in self._arguments:
            self.varies |= self._arguments[form] != arguments
            self._agreements += 1
        elif len(self._arguments) < _MOST_FORMS:
            self._arguments[form] = arguments
            self._agreements += arguments == self._latest
        self._latest = arguments

    def is_steady(self, is_sure: bool) -> bool:
        """Whether its result is worth noting. A draw may also decide whether it runs at all.

        `is_sure` says that this does not matter, as its result is small, or is a decoded file.
        """
        if self.is_random:
            return False
        if not self.follows_draw:
            return True
        is_always_run = self.parent is None or self.calls >= self.parent.results - 1
        return is_sure or (self._agreements >= _AGREEMENTS and is_always_run)
