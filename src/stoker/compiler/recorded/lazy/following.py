"""Learns which Python functions lead to a gain. The others run as they are, which is quicker."""

import sys
import types
from typing import Any

from stoker.compiler.recorded.rewrite import Rewritten
from stoker.state.kinds import is_image

# A function that has led to no gain in this many calls is then followed only now and then.
_TRIES, _NOW_AND_THEN = 8, 64
# One that is given an image may choose among many operations, of which only a few gain.
_TRIES_WITH_IMAGE = 64
# A gain is forgotten after this many calls in which one was looked for and not found.
_CREDIT = 16


class FollowedCode:
    __slots__ = ("credit", "new", "visits")

    def __init__(self, new: Rewritten | None) -> None:
        self.new = new  # None if it cannot be rewritten
        self.visits = 0
        self.credit = 0  # how many more calls it may be watched in without a gain


class Following:
    def __init__(self) -> None:
        self.is_learning = True  # a gain in this sample is credited to the functions that it is in
        self.forget()

    def forget(self) -> None:
        # By the ids of the original code and of the rewritten one, which the runtime keeps alive.
        self.seen: dict[int, FollowedCode] = {}
        self._running: dict[int, FollowedCode] = {}

    def add(self, code: types.CodeType, new: Rewritten | str) -> FollowedCode:
        followed = self.seen[id(code)] = FollowedCode(None if isinstance(new, str) else new)
        if followed.new:
            self._running[id(followed.new.code)] = followed
        return followed

    def visit(self, followed: FollowedCode, has_handle: bool, args: Any) -> bool:
        """Whether to follow this call."""
        visits = followed.visits = followed.visits + 1
        is_promising = has_handle or followed.credit > 0
        if followed.credit:
            followed.credit -= self.is_learning
        is_early = visits <= _TRIES_WITH_IMAGE and (visits <= _TRIES or any(map(is_image, args)))
        if is_early or not (is_promising or visits % _NOW_AND_THEN):
            self.is_learning = is_promising = True
        return is_promising

    @staticmethod
    def credit(followed: FollowedCode) -> None:
        followed.credit = _CREDIT

    def credit_callers(self) -> None:
        frame: Any = sys._getframe(1) if self.is_learning else None
        while frame:
            if followed := self._running.get(id(frame.f_code)):
                self.credit(followed)
            frame = frame.f_back
