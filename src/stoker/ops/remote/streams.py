"""Takes a copy of a reply's body as the user's code reads it, and reads no more than that does."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stoker.state.kinds import per_class


@dataclass
class _Copy:
    left: int
    on_whole: Callable[[bytes], object]
    parts: list[bytes] = field(default_factory=list)


def copy_as_read(stream: Any, length: int, on_whole: Callable[[bytes], object]) -> None:
    """Bytes that are taken otherwise than by `read` are missed, so then the copy is never whole."""
    # A subclass, as a method that is set on the stream would keep it, and its socket, alive.
    stream.__class__, stream._stoker_copy = _copying(type(stream)), _Copy(length, on_whole)


@per_class
def _copying(cls: type) -> type:
    base: Any = cls
    is_botocores = cls.__module__.startswith("botocore")

    def read(self: Any, *args: Any, **options: Any) -> Any:
        copy, chunk = self._stoker_copy, base.read(self, *args, **options)
        copy.parts.append(chunk)
        copy.left -= len(chunk)
        # botocore compares its checksum only once a stream has been read past its end.
        if not copy.left and not (is_botocores and chunk and (args or options)):
            self.__class__, copy.left = cls, -1
            copy.on_whole(b"".join(copy.parts))
            copy.parts.clear()
        return chunk

    def enter(self: Any) -> Any:
        """botocore's gives the stream beneath it."""
        if (inner := base.__enter__(self)) is not self and not self._stoker_copy.parts:
            copy_as_read(inner, self._stoker_copy.left, self._stoker_copy.on_whole)
        return inner

    names = {"__module__": cls.__module__, "__slots__": ()}
    return type(cls)(cls.__name__, (cls,), {**names, "read": read, "__enter__": enter})
