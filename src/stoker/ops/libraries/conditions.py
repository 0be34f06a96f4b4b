"""What several libraries' records share. A condition never raises, whatever it is given."""

import contextlib
import io
import os
import pathlib
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from stoker.errors import Unsupported
from stoker.ops.objects import File


def is_file_object(first: object = None, /, *_: object, **__: object) -> bool:
    return isinstance(first, io.IOBase)


def is_path(first: object = None, /, *_: object, **__: object) -> bool:
    return isinstance(first, (str, pathlib.PurePath))


def is_file(first: object = None, /, *_: object, **__: object) -> bool:
    return is_path(first) or is_file_object(first)


def has_suffix(path: object, suffixes: str) -> bool:
    return is_path(path) and str(path).lower().endswith(tuple(suffixes.split()))


def first_bytes(path: Any, count: int) -> bytes:
    """Empty unless it is a regular file, as reading a pipe would take its data."""
    with contextlib.suppress(OSError, ValueError):
        if is_path(path) and os.path.isfile(path):
            with open(path, "rb", buffering=0) as file:
                return file.read(count)
    return b""


def argument_is(position: int | None, name: str, *allowed: object) -> Callable[..., bool]:
    """A condition: this argument is left out, or is one of `allowed`."""

    def holds(*args: object, **options: object) -> bool:
        is_positional = position is not None and position < len(args)
        value = args[position or 0] if is_positional else options.get(name, allowed[0])
        return any(type(value) is type(each) and value == each for each in allowed)

    return holds


def all_of(*conditions: Callable[..., object]) -> Callable[..., bool]:
    return lambda *args, **options: all(each(*args, **options) for each in conditions)


def versions(packages: str) -> Callable[[], tuple[object, ...]]:
    """Settings: the versions of what a library works through, which it may import only later."""
    return lambda: tuple(map(_version, packages.split()))


@cache
def _version(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def open_file(path: Any, descriptor: int) -> File:
    """For the state of an object that keeps a file open, and goes on reading it if replaced."""
    with contextlib.suppress(OSError):
        if os.path.samestat(os.stat(path), os.fstat(descriptor)):
            return File(path)
    raise Unsupported("its file has been moved or replaced since it was opened")


def refuse_own_methods(value: object, but: str = "") -> None:
    """The table looks a method up in the class, and would miss one that the object overrides."""
    own = (name for name, each in vars(value).items() if callable(each) and name != but)
    if any(hasattr(type(value), name) for name in own):
        raise Unsupported("one of its methods has been replaced")


def with_side_files(path: Any, candidates: Iterable[str]) -> list[Any]:
    """For `files=`. The folder's listing stands for the candidates that are not there yet."""
    return [path, *filter(os.path.exists, candidates), os.path.dirname(path) or "."]
