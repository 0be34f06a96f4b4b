"""What a variable of rewritten code may hold in place of a value."""

from collections.abc import Callable
from typing import Any, NoReturn

from stoker.state.kinds import ABSENT


class Lazy:
    """The base of all handles. Only rewritten code ever holds one, in a local variable."""

    __slots__ = ("__weakref__", "value")

    def __init__(self) -> None:
        self.value: Any = ABSENT  # until it is forced

    def force(self) -> Any:
        """Set the value, and return it."""
        raise NotImplementedError

    def _leaked(self, *_: object) -> NoReturn:
        raise RuntimeError(
            "Code that inspects the call stack has used a value of your Dataset's that Stoker had "
            "not computed yet. Pass compile=False, and please report this."
        )

    __bool__ = __eq__ = __array__ = _leaked  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]


class LazyContainer(Lazy):
    """A new tuple, list or dict that has handles in it, as in `return image, mask`."""

    __slots__ = ("_real", "parts")

    def __init__(self, parts: Any, real: Callable[[Any], Any]) -> None:
        super().__init__()
        self.parts, self._real = parts, real

    def append(self, part: Any) -> bool:
        """Take a handle into a list. False for anything else, which needs the real list.

        Another container is refused too, as it might hold this one.
        """
        if (
            is_taken := type(self.parts) is list
            and isinstance(part, Lazy)
            and type(part) is not LazyContainer
        ):
            self.parts.append(part)
        return is_taken

    def force(self) -> Any:
        self.value = mapped(self.parts, lambda _, part: self._real(part))
        return self.value


def mapped(parts: Any, function: Callable[[Any, Any], Any]) -> Any:
    """A container like this one, of `function(key, part)`."""
    if type(parts) is dict:
        return {key: function(key, part) for key, part in parts.items()}
    return type(parts)(map(function, range(len(parts)), parts))
