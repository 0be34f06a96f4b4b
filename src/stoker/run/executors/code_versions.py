"""Tells whether a worker has imported the same code as the loader's process runs."""

import os
import sys
import types
from contextlib import suppress
from importlib import import_module

import psutil
from xxhash import xxh3_64_intdigest

from stoker.compiler.frontend.source import essence
from stoker.run.executors.defaults import defaults_of
from stoker.run.executors.definitions import SCRIPT, Name, functions_at, name_of
from stoker.state.code import names_in
from stoker.state.kinds import ATOMS
from stoker.state.reach import Reach


class CodeVersions:
    """Made in the loader's process, and asked in the worker's with its own walk."""

    def __init__(self, found: Reach) -> None:
        self._digests, self._began = _digests(found), psutil.Process().create_time()
        self._files = {module: _file_of(module) for module, _ in self._digests}

    def import_edited_modules(self) -> None:
        """A walk would miss one that is imported only inside a function."""
        for module in sorted(self._files.keys() - sys.modules.keys()):
            if self._is_edited(self._files[module]):
                # If it fails, it fails again in the sample that imports it.
                with suppress(Exception):
                    import_module(module)

    def changed_function(self, found: Reach) -> str | None:
        """One that both sides have, with other code or constants."""
        for name, digests in _digests(found).items():
            known = self._digests.get(name, digests)
            if None not in digests | known and not digests <= known:
                return ".".join(name)
        return None

    def added_or_removed_function(self, found: Reach) -> str | None:
        """One that a single side has. Unpickling can do that too, so its file must be edited."""
        for module, function in sorted(_digests(found).keys() ^ self._digests.keys()):
            if self._is_edited(_file_of(module)):
                return f"{module}.{function}"
        return None

    def _is_edited(self, file: str | None) -> bool:
        try:
            return file is not None and os.path.getmtime(file) > self._began
        except OSError:
            return False


def _file_of(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return file if type(file) is str and module not in SCRIPT else None


def _digests(found: Reach) -> dict[Name, set[int | None]]:
    """Lambdas and wrappers share a name, so each has several. None cannot be compared."""
    digests: dict[Name, set[int | None]] = {}
    reached = set(found.functions)
    for function in found.functions:
        code, name, digest = function.__code__, name_of(function), None
        if _is_comparable(code):
            # A wrapper that was put around it after the import has the same name.
            wrappers = len(reached.intersection(functions_at(name)[:-1]))
            facts = (essence(code), _constants_of(function), wrappers)
            digest = xxh3_64_intdigest(ascii(facts).encode())
        digests.setdefault(name, set()).add(digest)
    return digests


def _is_comparable(code: types.CodeType) -> bool:
    # attrs writes a string's hash, which differs by process, into the method that it generates.
    if code.co_name == "__hash__" and code.co_filename.startswith("<"):
        return False
    # An import hook that rewrites code, such as pytest's, adds names that no source can have.
    return all(name.replace(".", "").isidentifier() for name in names_in(code).all if name)


def _constants_of(function: types.FunctionType) -> list[object]:
    """The numbers and strings among its defaults, and in a decorator's closure."""
    code, values = function.__code__, list(defaults_of(function).values())
    if "__wrapped__" in vars(function) or "<locals>" not in function.__qualname__:
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # One that it assigns to, such as a count of calls, is no constant.
            if name not in names_in(code).stored:
                with suppress(ValueError):
                    values.append(cell.cell_contents)
    flat = (each if type(each) is tuple else [each] for each in values)
    return [value for each in flat for value in each if type(value) in ATOMS]
