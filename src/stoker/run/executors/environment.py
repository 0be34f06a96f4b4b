"""Carries to a worker that is not forked what a fork would have inherited."""

import os
import sys
from abc import ABCMeta
from collections.abc import Callable, Mapping
from enum import Enum
from types import FunctionType
from typing import Any

import torch

from stoker import patches
from stoker.adapters.torch import collate
from stoker.run.executors.code_versions import CodeVersions
from stoker.run.executors.defaults import Defaults, is_plain
from stoker.run.executors.definitions import SCRIPT, look_up
from stoker.state.code import is_users, package_of
from stoker.state.kinds import Kind, kind_of
from stoker.state.reach import Reach
from stoker.state.settings import SETTINGS, image_modules, unknown_packages

_PILLOW_REGISTRY = ("ID", "OPEN", "EXTENSION", "MIME", "DECODERS")
_ABSENT = object()


class Environment:
    """What a fork would inherit: the environment, settings, and globals that the code uses."""

    def __init__(self, found: Reach, variables: Mapping[str, str | None] | None = None) -> None:
        """`variables` take the place of the whole environment. None among them means unset."""
        self._whole = variables is None
        self._environment = dict(os.environ if variables is None else variables)
        self._torch = (torch.get_default_dtype(), torch.is_grad_enabled())
        self._leaves = dict(collate.default_collate_fn_map)
        settings = [(sys.modules[name], key) for name, key in SETTINGS if name in sys.modules]
        pillow = sys.modules.get("PIL.Image")
        if pillow and any(not f.__module__.startswith("PIL.") for f, _ in pillow.OPEN.values()):
            settings += [(pillow, name) for name in _PILLOW_REGISTRY]
        # What lies in `__main__` or in a local scope is pickled by value, and needs none of this.
        slots = [(s.owner, s.name) for s in found.variables if s.owner and is_imported(s.owner)]
        names = (
            *settings,
            *slots,
            *_library_settings(found),
            *_image_settings(found),
            *patches.patches_seen(),
        )
        self._values = [
            (owner, name, vars(owner)[name])
            for owner, name in names
            if name in vars(owner) and not _is_definition(owner, name)
        ]
        self._defaults = Defaults(found, [value for _, _, value in self._values])
        self.code = CodeVersions(found)

    def apply(self) -> Callable[[], None]:
        """Returns a function that puts back the variables and globals, for the next Dataset."""
        unset = dict.fromkeys(os.environ if self._whole else ())
        variables = {**unset, **self._environment}
        torch.set_default_dtype(self._torch[0])
        torch.set_grad_enabled(self._torch[1])
        leaves = collate.default_collate_fn_map
        before = (
            {name: os.environ.get(name) for name in variables},
            {kind: leaves.get(kind) for kind in self._leaves},
            [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in self._values],
        )
        _assign(variables, self._leaves, self._values)
        put_back_defaults = self._defaults.apply([value for _, _, value in self._values])

        def put_back() -> None:
            put_back_defaults()
            _assign(*before)

        return put_back


def _assign(variables: Any, leaves: Any, values: list[tuple[Any, str, Any]]) -> None:
    known_leaves = collate.default_collate_fn_map
    table: Any
    for table, entries in (os.environ, variables), (known_leaves, leaves):
        for key, entry in entries.items():
            if entry is None:
                table.pop(key, None)
            else:
                table[key] = entry
    for owner, name, value in values:
        # A metaclass may forbid assignment. One in C has to be told of it.
        is_guarded = isinstance(owner, type) and type(type(owner).__setattr__) is FunctionType
        if value is not _ABSENT:
            (type.__setattr__ if is_guarded else setattr)(owner, name, value)
        elif name in vars(owner):
            (type.__delattr__ if is_guarded else delattr)(owner, name)


def _library_settings(found: Reach) -> list[tuple[Any, str]]:
    """Public plain data in the modules that the code uses. In a known library, it must name it."""
    unknown = unknown_packages(found)
    used = [name for name in found.modules if package_of(name) not in sys.stdlib_module_names]
    return [
        (module, name)
        for module in filter(None, map(sys.modules.get, sorted(used)))
        for is_unknown in [package_of(module.__name__) in unknown]
        for name, value in list(vars(module).items())
        if (is_unknown or name in found.names) and name[0] != "_" and is_plain(value)
    ]


def _image_settings(found: Reach) -> list[tuple[Any, str]]:
    """In the image libraries: the user's functions, and classes' data such as a filter's."""
    modules = image_modules(found)
    classes = [
        cls
        for module in modules
        for cls in list(vars(module).values())
        if issubclass(type(cls), type) and cls.__module__ == module.__name__ and is_imported(cls)
    ]
    return [
        (owner, name)
        for owner in (*modules, *classes)
        for name, value in list(vars(owner).items())
        if _is_users_function(value)
        or (type(owner) in (type, ABCMeta) and name[0] != "_" and is_plain(value))
    ]


def _is_users_function(value: Any) -> bool:
    if type(value) is not FunctionType:
        return False
    # By its package, as what `dataclass` and the like generate is in no file.
    package = getattr(sys.modules.get(package_of(value.__module__)), "__file__", None)
    return value.__module__ in SCRIPT or bool(package and is_users(value.__module__, package, ""))


def is_imported(owner: Any) -> bool:
    """Whether another process gets this class or module by importing it."""
    if isinstance(owner, type):
        # A named tuple that a function made has no "<locals>" in its name.
        found = look_up(owner.__module__, owner.__qualname__)
        return found is owner or owner.__module__ == "builtins"
    return owner.__name__ not in SCRIPT


def _is_definition(owner: Any, name: str) -> bool:
    """Whether importing makes this value anyway, or it is a handle that each process opens."""
    value = vars(owner)[name]
    if kind_of(type(value)) is Kind.OPEN_FILE:
        return True
    if isinstance(owner, type) and issubclass(owner, Enum):
        is_bookkeeping = name.startswith("_") and name.endswith("_")
        if is_bookkeeping or name in owner.__members__:
            return True
    if type(value) is torch.jit.ScriptFunction:
        return bool(value.qualified_name == f"__torch__.{owner.__name__}.{name}")
    if isinstance(value, (property, staticmethod, classmethod)) or hasattr(type(value), "__set__"):
        return not isinstance(value, (staticmethod, classmethod)) or value.__qualname__.endswith(
            f"{owner.__name__}.{name}"
        )
    qualified = f"{owner.__qualname__}.{name}" if isinstance(owner, type) else name
    try:
        return (
            callable(value)
            and getattr(value, "__qualname__", None) == qualified
            and getattr(value, "__module__", None) == getattr(owner, "__module__", owner.__name__)
        )
    except ImportError:
        # It stands in for a package that is not installed, as MONAI's `optional_import` does.
        return True
