"""Finds the lines of the user's code that a report points to."""

import ast
import linecache
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from glob import escape, glob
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
    if in_stdlib(name) or "-packages" in name or is_stokers_file(name):
        return False
    return not any(
        name.startswith(each + os.sep) and _is_install_folder(each) for each in sys.path[1:]
    )


def is_stokers_file(name: str) -> bool:
    return name.startswith(_STOKER)


@lru_cache(maxsize=64)
def _is_install_folder(folder: str) -> bool:
    """As `pip install --target` makes one."""
    return bool(folder and glob(os.path.join(escape(folder), "*.dist-info")))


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


def only_call_of(name: str, file: str) -> SourceLine | None:
    """The line of a file that calls `name`, unless there are several to choose from."""
    lines = {
        node.lineno
        for node in ast.walk(syntax_tree(file))
        if isinstance(node, ast.Call)
        and name in (getattr(node.func, "id", None), getattr(node.func, "attr", None))
    }
    return SourceLine.at(file, lines.pop()) if len(lines) == 1 else None


def syntax_tree(file: str) -> ast.AST:
    return _parsed("".join(linecache.getlines(file)))


@lru_cache(maxsize=64)
def _parsed(source: str) -> ast.AST:
    try:
        with warnings.catch_warnings():
            # Python has warned of the file's invalid escapes already.
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError):  # a notebook's cell may hold more than Python
        return ast.Module([], [])
