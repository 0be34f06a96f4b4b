"""Tests a reliance on another library's internals once, before its first use."""

import platform
import sys
from collections.abc import Callable
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

SELF_TESTS: "list[SelfTest]" = []


class SelfTest:
    """Where there is another way, ask for `failure`. Where there is none, call `require`."""

    def __init__(self, library: str, subject: str, test: Callable[[], object]) -> None:
        """`test` returns whether it passed, or raises. It must leave no trace in the program."""
        self.library, self.subject, self.test = library, subject, test
        self.has_run = False
        self._failure: str | None = None
        SELF_TESTS.append(self)

    @property
    def failure(self) -> str | None:
        # There is no lock, which a fork could inherit held. Two threads may both run the test.
        if not self.has_run:
            self._failure = self._run()
            self.has_run = True
        return self._failure

    def require(self) -> None:
        if self.failure:
            raise RuntimeError(
                f"{self.failure}. Stoker has no other way here: upgrade Stoker, or install an "
                f"earlier version of {self.library}."
            )

    def _run(self) -> str | None:
        try:
            if self.test():
                return None
            detail = "a wrong result"
        except Exception as error:
            detail = f"{type(error).__name__}: {error}"
        version = getattr(sys.modules.get(self.library), "__version__", "")
        version = platform.python_version() if self.library == "Python" else version
        return f"{self.library} {version} failed Stoker's self-test of {self.subject} ({detail})"


class Private(SelfTest):
    """A private name that only has to be there, given as "module:name". Call it, or `get` it."""

    def __init__(self, library: str, path: str) -> None:
        self._look_up = cache(partial(resolve_name, path))
        super().__init__(library, path, lambda: self._look_up() is not None)

    def get(self) -> Any:
        """What the name was bound to when it was first asked for."""
        self.require()
        return self._look_up()

    def __call__(self, *arguments: Any) -> Any:
        return self.get()(*arguments)


def self_test(library: str, subject: str) -> Callable[[Callable[[], object]], SelfTest]:
    return partial(SelfTest, library, subject)


def failures() -> list[str]:
    """The failures among the tests that this process has needed so far."""
    return [each.failure for each in SELF_TESTS if each.has_run and each.failure]
