"""Notices the warnings that a piece of code gives, and changes nothing about them."""

import re
import warnings
from contextlib import suppress
from typing import Any, cast

from xxhash import xxh3_64_hexdigest

_NOTHING = "(?!)"


class _Filter(tuple[Any, ...]):
    """A class of its own tells it from the program's filters. A copy of it matches nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (("ignore", re.compile(_NOTHING), Warning, None, 0),)


class _Listener:
    """It takes the place of a filter's regular expression."""

    pattern = _NOTHING  # for code that sets the same filters again, as scikit-learn does

    def __init__(self, heard: list[Any], answer: bool) -> None:
        self._heard, self._answer = heard, answer

    def match(self, text: str) -> bool:
        self._heard.append(text)
        return self._answer


class Warnings:
    """While it is entered, the first filter is one that is asked about each warning, and declines.

    `catch_warnings` would not do: it makes Python show again what it has shown once.
    """

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._modules: list[str] = []
        categories = self._categories = list[type]()

        class Listening(type):
            def __subclasscheck__(cls, category: type) -> bool:
                categories.append(category)
                return True

        text, module = _Listener(self._texts, True), _Listener(self._modules, False)
        self._filter = _Filter(("ignore", text, Listening("Any", (Warning,), {}), module, 0))

    def __enter__(self) -> None:
        self.forget()
        self._filters = cast(list[Any], warnings.filters)
        self._filters.insert(0, self._filter)

    def __exit__(self, *_: object) -> None:
        with suppress(ValueError):
            self._filters.remove(self._filter)

    def forget(self) -> None:
        if self._texts:
            del self._texts[:], self._modules[:], self._categories[:]

    @property
    def were_given(self) -> bool:
        return bool(self._texts)

    def shown(self) -> str | None:
        """The first that the program's filters do not ignore."""
        for text, module, category in zip(
            self._texts, self._modules, self._categories, strict=False
        ):
            actions = (
                action
                for action, texts, kind, modules, line in self._filters[:]
                if type(texts) is not _Listener and issubclass(category, kind) and not line
                if _matches(texts, text) and _matches(modules, module)
            )
            if next(actions, "default") != "ignore":
                return f"{category.__name__}: {text:.80}"
        return None


def digest_of_filters() -> str:
    own = [each for each in warnings.filters if type(each) is tuple]
    return xxh3_64_hexdigest(ascii(own).encode())


def _matches(pattern: Any, text: str) -> bool:
    return pattern is None or (pattern == text if type(pattern) is str else pattern.match(text))
