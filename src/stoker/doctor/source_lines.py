"""Finds the lines of the user's code that a report points to."""

import ast
import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import FrameType

from stoker.patches import in_stdlib

_STOKER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    source: str

    @classmethod
    def at(cls, file: str, line: int) -> "SourceLine":
        return cls(file, line, linecache.getline(file, line).strip())

    @property
    def short(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def __str__(self) -> str:
        return f"{self.file.removeprefix(os.getcwd() + os.sep)}:{self.line}"


@lru_cache(maxsize=1024)
def is_users_file(name: str) -> bool:
    return not (in_stdlib(name) or "-packages" in name or name.startswith(_STOKER))


def users_frames() -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_users_file(frame.f_code.co_filename) or frame.f_globals.get("__name__") == "__main__":
            yield frame
        frame = frame.f_back


def place_of(frame: FrameType | None) -> SourceLine | None:
    return SourceLine.at(frame.f_code.co_filename, frame.f_lineno) if frame else None


def maker_of_loader() -> SourceLine | None:
    """The line that is constructing a loader, outside any subclass's `__init__`."""
    from torch.utils.data import DataLoader

    for frame in users_frames():
        in_init = frame.f_code.co_name == "__init__"
        if not (in_init and isinstance(frame.f_locals.get("self"), DataLoader)):
            return place_of(frame)
    return None


def assignment_of(value: object) -> SourceLine | None:
    """The latest line before the caller's that assigned this value to one of its variables."""
    for frame in users_frames():
        names = {name for name, each in frame.f_locals.items() if each is value}
        lines = [
            node.lineno
            for node in _nodes(frame.f_code.co_filename)
            if isinstance(node, ast.Name)
            and isinstance(node.ctx, ast.Store)
            and node.id in names
            and frame.f_code.co_firstlineno <= node.lineno <= frame.f_lineno
        ]
        if lines:
            return SourceLine.at(frame.f_code.co_filename, max(lines))
    return None


def only_call_of(name: str, file: str) -> SourceLine | None:
    """The line of a file that calls `name`, unless there are several to choose from."""
    lines = {
        node.lineno
        for node in _nodes(file)
        if isinstance(node, ast.Call)
        and name in (getattr(node.func, "id", None), getattr(node.func, "attr", None))
    }
    return SourceLine.at(file, lines.pop()) if len(lines) == 1 else None


def _nodes(file: str) -> Iterator[ast.AST]:
    # A notebook's cell may hold more than Python.
    with suppress(SyntaxError, ValueError):
        yield from ast.walk(ast.parse("".join(linecache.getlines(file))))
