"""The script or module that `stoker run` and `stoker doctor` are given."""

import builtins
import os
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any


class NotAScript(ValueError):
    """The message names the fix."""


@dataclass(frozen=True)
class Script:
    target: str
    is_module: bool
    arguments: list[str]

    @classmethod
    def parse(cls, words: list[str], is_module: bool) -> "Script":
        if not words:
            raise NotAScript("Name a script (train.py ARGS) or a module (-m package.train ARGS).")
        target, *arguments = words
        if not is_module and not os.path.exists(target):
            fix = "For a module, put -m before its name."
            if target.startswith("python"):
                fix = f"Leave out {target!r}, and start with the script."
            elif target == "torchrun":
                fix = "Put torchrun first: torchrun OPTIONS -m stoker COMMAND train.py ARGS."
            raise NotAScript(f"There is no file {target!r}. {fix}")
        return cls(target, is_module, arguments)

    @property
    def words(self) -> list[str]:
        """What follows `python`."""
        return [*(["-m"] if self.is_module else []), self.target, *self.arguments]

    def run_here(self) -> None:
        """Run it as Python would. Unlike runpy, leave it as `__main__`: workers may need it."""
        is_file = not self.is_module and os.path.isfile(self.target)
        folder = os.path.dirname(os.path.realpath(self.target)) if is_file else self.target
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.getcwd() if self.is_module else os.path.abspath(folder)
        sys.argv[:] = ["-m" if self.is_module else self.target, *self.arguments]
        loader: Any
        if is_file:
            main, path = ModuleType("__main__"), os.path.abspath(self.target)
            loader = SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __loader__=loader, __cached__=None)
            code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
        else:
            spec = self._spec()
            main, loader = module_from_spec(spec), spec.loader
            code, main.__name__ = loader.get_code(spec.name), "__main__"
            if self.is_module:
                sys.argv[0] = str(spec.origin)
        vars(main)["__builtins__"] = builtins
        sys.modules["__main__"] = main
        exec(code, vars(main))

    def _spec(self) -> ModuleSpec:
        try:
            if self.is_module:
                spec = find_spec(self.target)
            else:
                spec = PathFinder.find_spec("__main__", [os.path.abspath(self.target)])
            if spec and spec.submodule_search_locations is not None:
                spec = find_spec(f"{self.target}.__main__")
        except ModuleNotFoundError as error:
            if not f"{self.target}.".startswith(f"{error.name}."):
                raise
            spec = None
        if spec is None:
            raise NotAScript(
                f"Python finds nothing to run in {self.target!r}. Check the name and the working "
                "directory; a package or a folder needs a __main__.py."
            )
        return spec
