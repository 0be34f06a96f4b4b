"""Calls a function as it is, but with cached readers and fused transforms under their usual names.

The function's own code runs, in a copy whose globals and `self` answer with substitutes. No module
or object is changed, so no other code sees them.
"""

import builtins
import dis
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import torch

from stoker.compiler.cached_readers import READER_MODULES, cached_reader
from stoker.compiler.dataset_plan import Runtime
from stoker.compiler.frontend.objects import class_attribute, is_readable
from stoker.compiler.sample.chains import Chain
from stoker.ops.image.rules import flatten, identify, is_known, library_change
from stoker.ops.op import Decoding
from stoker.ops.table import function_records
from stoker.ops.values import PLAIN_TYPES
from stoker.state.code import is_users, names_in, only_reads_attributes
from stoker.state.snapshot import same_objects

# Code that uses these could tell a substitute from the real thing, or needs the real globals.
_REVEALING = {"globals", "type", "id", "vars", "eval", "exec", "locals"}
# Decoding ahead of time is right only for code that wants the pixels as the file describes them.
_RELABELS_DICOM = {"file_meta", "TransferSyntaxUID", "decompress"}
_MOST_CELLS = 64


class Substitutes:
    def __init__(
        self, dataset: Any, names: Callable[[], set[str]], runtime: Runtime | None, inner: Any
    ) -> None:
        """`names` gives those in the code; `inner`, the stand-in of a held Dataset or None."""
        self._package = type(dataset).__module__.partition(".")[0]
        self._runtime, self._inner = runtime, inner
        self._names = names
        self._made: dict[Any, tuple[Any, Any]] = {}
        self._cells: dict[int, tuple[types.CellType, types.CellType]] = {}  # each with its copy
        self.readers: set[str] = set()
        self.fuses = False

    def getitem_of(self, dataset: Any) -> Callable[[Any], Any]:
        function = class_attribute(type(dataset), "__getitem__")
        if type(function) is not types.FunctionType:
            return partial(type(dataset).__getitem__, dataset)
        return self.of(types.MethodType(function, dataset))  # type: ignore[no-any-return]

    def follow_closures(self) -> None:
        """Before each sample, as a variable may have been rebound since its cell was copied."""
        for cell, copied in list(self._cells.values()):
            with suppress(ValueError):
                copied.cell_contents = self.of(cell.cell_contents)

    def of(self, value: Any) -> Any:
        kind = type(value)
        if kind in PLAIN_TYPES or kind is torch.Tensor:
            return value
        key = (id(value.__func__), id(value.__self__)) if kind is types.MethodType else id(value)
        if key not in self._made:
            if not (
                callable(value) or isinstance(value, (types.ModuleType, torch.utils.data.Dataset))
            ):
                return value
            # Noted first, so that a function which calls itself comes to an end.
            self._made[key] = (value, value)
            self._made[key] = (value, self._make(value))
        original, made = self._made[key]
        if len(self._made) > 1024:
            del self._made[key]
        return value if made is original else made

    def _make(self, value: Any) -> Any:
        if reader := cached_reader(value):
            op = function_records(value)[0]
            if op.decoding is Decoding.LAZY_DICOM and not _wants_pixels(self._names()):
                return value
            self.readers.add(op.target)
            return reader
        if isinstance(value, types.ModuleType):
            users = is_users(value.__name__, vars(value).get("__file__"), self._package)
            return _Forwarder(value, self) if users or value.__name__ in READER_MODULES else value
        if type(value) is types.FunctionType:
            return self._copy(value, None)
        if type(value) is types.MethodType:
            owner, copied = value.__self__, self._copy(value.__func__, value.__self__)
            if copied is value.__func__:
                return value
            hidden = not isinstance(owner, type) and only_reads_attributes(copied.__code__)
            return types.MethodType(copied, _Forwarder(owner, self) if hidden else owner)
        if isinstance(value, torch.utils.data.Dataset):
            stand_in = self._inner(value)
            return (
                value if stand_in is None else _Forwarder(value, self, getitem=stand_in.__getitem__)
            )
        if identify(value)[1] and any(map(is_known, flatten(value))) and not library_change():
            self.fuses = True
            return _Forwarder(value, self, call=_Fused(value, self._runtime))
        method = class_attribute(type(value), "__call__")
        if not isinstance(value, type) and is_readable(method, self._package):
            bound = types.MethodType(method, value)
            return (
                value if self.of(bound) is bound else _Forwarder(value, self, call=self.of(bound))
            )
        return value

    def _copy(self, function: Any, owner: Any) -> Any:
        if not is_readable(function, self._package):
            return function
        code, names = function.__code__, names_in(function.__code__)
        reveals = _REVEALING.intersection(names.globals) or _compares_identities(code)
        if reveals or names.stored & {*names.globals, *code.co_freevars}:
            return function
        cells = tuple(map(self._cell, function.__closure__ or ()))
        if not self._gains(function, owner) and same_objects(
            [*cells], [*(function.__closure__ or ())]
        ):
            return function
        copied = types.FunctionType(
            code,
            _Globals(function.__globals__, self),
            function.__name__,
            function.__defaults__,
            cells,
        )
        copied.__kwdefaults__, copied.__dict__ = function.__kwdefaults__, vars(function)
        return copied

    def _cell(self, cell: types.CellType) -> types.CellType:
        try:
            content = cell.cell_contents
        except ValueError:
            return cell
        if self.of(content) is content or len(self._cells) > _MOST_CELLS:
            return cell
        return self._cells.setdefault(id(cell), (cell, types.CellType(self.of(content))))[1]

    def _gains(self, function: Any, owner: Any) -> bool:
        """Whether any name in the function leads to a substitute. A copy is a little slower."""
        names = names_in(function.__code__)
        found = [function.__globals__.get(name) for name in names.globals]
        found += map(sys.modules.get, names.imports)
        if owner is not None and only_reads_attributes(function.__code__):
            held = getattr(owner, "__dict__", {})
            found += (held[name] for name in names.all if name in held)
            classes = type(owner).__mro__
            members = [
                vars(cls)[name] for cls in classes for name in names.all if name in vars(cls)
            ]
            found += (
                m.__get__(owner) for m in members if type(m) in (types.FunctionType, staticmethod)
            )
        seen = set()
        for value in found:
            if (
                isinstance(value, types.ModuleType)
                and id(value) not in seen
                and self.of(value) is not value
            ):
                seen.add(id(value))
                found += (vars(value)[name] for name in names.all if name in vars(value))
        rest = [value for value in found if not isinstance(value, types.ModuleType)]
        return any([self.of(value) is not value for value in rest])  # noqa: C419


def _wants_pixels(names: set[str]) -> bool:
    return "pixel_array" in names and names.isdisjoint(_RELABELS_DICOM)


@lru_cache(maxsize=1024)
def _compares_identities(code: types.CodeType) -> bool:
    """Whether it has an `is` with anything but a constant."""
    steps = pairwise(dis.get_instructions(code))
    inner = (each for each in code.co_consts if type(each) is types.CodeType)
    return any(b.opname == "IS_OP" and a.opname != "LOAD_CONST" for a, b in steps) or any(
        map(_compares_identities, inner)
    )


class _Fused:
    def __init__(self, transform: Any, runtime: Runtime | None) -> None:
        self._transform, self._runtime = transform, runtime
        self._parts: list[Any] = []
        self._chain: Any = None

    def __call__(self, *values: Any, **options: Any) -> Any:
        from PIL import Image

        if (
            len(values) != 1
            or options
            or not isinstance(values[0], Image.Image)
            or not self._runtime
        ):
            return self._transform(*values, **options)
        parts = flatten(self._transform)
        if self._chain is None or not same_objects(parts, self._parts):
            self._parts, self._chain = parts, Chain(parts, self._runtime.spot_check)
        return self._chain(values[0])


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any], substitutes: Substitutes) -> None:
        def imported(*arguments: Any) -> Any:
            return substitutes.of(builtins.__import__(arguments[0], real, *arguments[2:]))

        def parent(*arguments: Any) -> Any:
            if not arguments:
                frame = sys._getframe(1)
                arguments = (
                    frame.f_locals["__class__"],
                    frame.f_locals[frame.f_code.co_varnames[0]],
                )
            return _Forwarder(super(*map(_real, arguments)), substitutes)

        own = {**vars(builtins), "__import__": imported, "super": parent}
        super().__init__(__name__=real.get("__name__"), __builtins__=own)
        self._real, self._of = real, substitutes.of

    def __missing__(self, name: str) -> Any:
        return self._of(self._real[name])


class _Forwarder:
    """An object whose attributes are its own, or their substitutes."""

    __slots__ = ("parts",)

    def __init__(
        self, real: Any, substitutes: Substitutes, call: Any = None, getitem: Any = None
    ) -> None:
        object.__setattr__(
            self, "parts", (real, substitutes.of, real if call is None else call, getitem)
        )

    def __getattribute__(self, name: str) -> Any:
        real, of, _, getitem = _parts(self)
        return getitem if getitem and name == "__getitem__" else of(getattr(real, name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_real(self), name, _real(value))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return _parts(self)[2](*arguments, **options)

    def __getitem__(self, key: Any) -> Any:
        getitem = _parts(self)[3]
        return getitem(key) if getitem else _real(self)[key]

    def __len__(self) -> int:
        return len(_real(self))

    def __bool__(self) -> bool:
        return bool(_real(self))

    def __iter__(self) -> Any:
        return iter(_real(self))

    def __eq__(self, other: Any) -> Any:
        return _real(self) == _real(other)

    def __hash__(self) -> int:
        return hash(_real(self))

    def __repr__(self) -> str:
        return repr(_real(self))


_parts = vars(_Forwarder)["parts"].__get__


def _real(value: Any) -> Any:
    return _parts(value)[0] if type(value) is _Forwarder else value
