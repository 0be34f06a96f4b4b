"""What a walk of a Dataset has found."""

import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker.state.code import package_of
from stoker.state.handles import HandleType
from stoker.state.kinds import Kind, kind_of


class Hazard(NamedTuple):
    """An object that is not safe in another process."""

    path: str
    what: str
    shares_offset: bool = False

    def __str__(self) -> str:
        return f"{self.path} is {self.what}"


def hazard_of(path: str, cls: type) -> Hazard | None:
    kind, name = kind_of(cls), f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    if kind is Kind.OPEN_FILE:
        return Hazard(path, f"an open {name}", shares_offset=True)
    if kind is Kind.NATIVE:
        return Hazard(path, f"a {name}, which is not known to be safe in another process")
    return None


class Variable(NamedTuple):
    """A name in a module, a class or an instance."""

    path: str
    namespace: Any
    name: str
    owner: Any = None  # the module or class, where another process could import it


@dataclass
class Reach:
    """What the walk has found. Most of it is listed with its path."""

    generators: dict[str, Any] = field(default_factory=dict)  # other than the global ones
    parts: dict[str, str] = field(default_factory=dict)  # each one's part of a ConcatDataset
    global_generators: list[Any] = field(default_factory=list)  # those that an object holds
    hazards: list[Hazard] = field(default_factory=list)
    handles: list[tuple[str, Any, HandleType]] = field(default_factory=list)
    sealed: bool = False  # something is safe to copy, but its contents cannot be seen

    # The code.
    functions: list[types.FunctionType] = field(default_factory=list)  # those that were entered
    classes: list[type] = field(default_factory=list)
    user_modules: bool = False
    names: set[str] = field(default_factory=set)
    global_names: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    libraries: list[Any] = field(default_factory=list)  # modules and classes that were not entered
    modules: set[str] = field(default_factory=set)  # all installed modules that it uses

    # The state.
    holders: list[tuple[str, Any]] = field(default_factory=list)  # short containers
    namespaces: list[tuple[str, Any]] = field(default_factory=list)  # objects' attributes
    variables: list[Variable] = field(default_factory=list)
    fields: list[tuple[str, Callable[[], Any]]] = field(default_factory=list)  # each with a getter
    arrays: list[tuple[str, Any]] = field(default_factory=list)
    frames: list[tuple[str, Any]] = field(default_factory=list)
    caches: list[tuple[str, Any]] = field(default_factory=list)
    bulk: list[tuple[str, Any]] = field(default_factory=list)  # long containers

    @property
    def packages(self) -> set[str]:
        return set(map(package_of, self.modules))

    def add_generator(self, path: str, generator: Any, part: str) -> None:
        while path in self.generators:
            path += "'"
        self.generators[path], self.parts[path] = generator, part

    def hazard(self) -> Hazard | None:
        """The first thing that, as it is now, is not safe in another process."""
        for path, value, handle in () if self.hazards else self.handles:
            if what := handle.unsafe_as(value):
                return Hazard(path, what)
        return next(iter(self.hazards), None)
