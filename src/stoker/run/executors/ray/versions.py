"""The versions of libraries and imported code, which a node must share to give the same bits."""

import sys
import types
from contextlib import suppress
from importlib import import_module

from xxhash import xxh3_64_intdigest

from stoker.compiler.frontend.source import essence
from stoker.state.kinds import ATOMS
from stoker.state.reach import Reach

# Other libraries decode or compute through these, without the Dataset's code naming them.
_UNDERNEATH = ("PIL", "av", "cv2", "pydicom", "scipy", "torchvision")


class Versions:
    def __init__(self, found: Reach) -> None:
        owners = (
            each.__module__ if isinstance(each, type) else each.__name__ for each in found.libraries
        )
        self._needed = sorted({"stoker", "torch", "numpy", *(n.partition(".")[0] for n in owners)})
        versions = {name: _version(name) for name in (*self._needed, *_UNDERNEATH)}
        self._versions = {name: version for name, version in versions.items() if version}
        self._code = _digests(found)

    def other_library(self) -> str | None:
        """On a node, describe a library whose version is not the loader's."""
        for name, wanted in self._versions.items():
            if name in self._needed:
                with suppress(ImportError):
                    import_module(name)
            if (version := _version(name)) not in (wanted, None):
                return f"it has {name} {version}, and this process has {name} {wanted}"
        return None

    def other_code(self, found: Reach) -> str | None:
        """On a node, name a function that was imported from another version of its file."""
        for name, digests in _digests(found).items():
            if not set(digests).issubset(self._code.get(name, digests)):
                return name
        return None


def _version(name: str) -> str | None:
    version = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
    # A build for CPUs on the nodes goes with one for CUDA here.
    return str(version).partition("+")[0] if isinstance(version, str) else None


def _constants_of(function: types.FunctionType) -> list[object]:
    """The numbers and strings among its defaults, and in a decorator's closure."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if "__wrapped__" in vars(function) or "<locals>" not in function.__qualname__:
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                values.append(cell.cell_contents)
    flat = (each if type(each) is tuple else [each] for each in values)
    return [value for each in flat for value in each if type(value) in ATOMS]


def _digests(found: Reach) -> dict[str, list[int]]:
    """Lambdas share a name, so each name has several."""
    digests: dict[str, set[int]] = {}
    for function in found.functions:
        code = function.__code__
        # An import hook that rewrites code, such as pytest's, adds names that no source can have.
        if all(name.replace(".", "").isidentifier() for name in code.co_names if name):
            facts = (essence(code), _constants_of(function))
            name = f"{function.__module__}.{function.__qualname__}"
            digests.setdefault(name, set()).add(xxh3_64_intdigest(ascii(facts).encode()))
    return {name: sorted(each) for name, each in digests.items()}
