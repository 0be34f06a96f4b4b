"""Learns which Python functions lead to a gain. The others run as they are, which is quicker."""

import sys
import types
from typing import Any

from stoker.state.kinds import is_image

# A function that has led to no gain in this many calls is then followed only now and then.
_TRIES, _NOW_AND_THEN = 8, 64
# One that is given an image may choose among many operations, of which only a few gain.
_TRIES_WITH_IMAGE = 64
# A gain is forgotten after this many calls in which one was looked for and not found.
_CREDIT = 16


class Following:
    def __init__(self) -> None:
        self.is_learning = True  # a gain in this sample is credited to the functions that it is in
        self._visits: dict[int, int] = {}  # by the id of the original code
        # By the id of rewritten code: how many more calls it may be watched in without a gain.
        self._credit: dict[int, int] = {}

    def has_seen(self, code: types.CodeType) -> bool:
        return id(code) in self._visits

    def visit(
        self, code: types.CodeType, rewritten: types.CodeType, has_handle: bool, args: Any
    ) -> bool:
        """Whether to follow this call."""
        visits = self._visits[id(code)] = self._visits.get(id(code), 0) + 1
        if credit := self._credit.get(id(rewritten), 0):
            self._credit[id(rewritten)] -= self.is_learning
        is_promising = has_handle or credit > 0
        is_early = visits <= _TRIES or (visits <= _TRIES_WITH_IMAGE and any(map(is_image, args)))
        is_trial = is_early or not (is_promising or visits % _NOW_AND_THEN)
        self.is_learning |= is_trial
        return is_promising or is_trial

    def credit(self, rewritten: types.CodeType) -> None:
        self._credit[id(rewritten)] = _CREDIT

    def credit_callers(self) -> None:
        frame: Any = sys._getframe(1) if self.is_learning else None
        while frame:
            self.credit(frame.f_code)
            frame = frame.f_back
