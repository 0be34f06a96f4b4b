"""The two ways in which a fast path declines, and notes on the errors that reach the user."""

import sys


class Unsupported(Exception):
    """No fast path is proven for this. The message says why, for `explain()`."""


class FallBack(Exception):
    """This batch must take the plain path: an index is out of range, or the data has moved."""


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        vars(error).setdefault("__notes__", []).append(note)
        # Python 3.10 prints no notes, but it prints a cause.
        cause = RuntimeError(note)
        cause.__cause__ = error.__cause__ or error.__context__
        error.__cause__ = cause
