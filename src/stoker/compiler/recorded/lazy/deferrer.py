"""The runtime for samples that cannot be kept whole: it keeps their deterministic start.

All of the user's Python runs, so nothing needs to be known of what it reads or writes. Only calls
that the table knows are put off, and their keys cover all of their inputs.
"""

import operator
import types
from abc import ABCMeta
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.adapters.torch import CALL_HOOKS, global_hook_count
from stoker.cache.cache import CacheClient
from stoker.cache.codec import class_named
from stoker.compiler.batch.image_files import Reader
from stoker.compiler.datasets.vision import is_pillow_loader
from stoker.compiler.frontend.objects import class_attribute
from stoker.compiler.primitives import Method
from stoker.compiler.recorded.hooks import OPERATORS, Hooks, Ready
from stoker.compiler.recorded.lazy.following import Following
from stoker.compiler.recorded.lazy.fusion import Fusion
from stoker.compiler.recorded.lazy.graph import AS_IT_IS, Callee, KeyedGraph
from stoker.compiler.recorded.lazy.nodes import Handle
from stoker.compiler.recorded.lazy.opened import OpenedImage
from stoker.compiler.recorded.lazy.results import attributes_in, size_of
from stoker.compiler.spot_check import SpotCheck
from stoker.errors import Unsupported
from stoker.ops.image.rules import flatten, identify, library_change
from stoker.ops.libraries.pillow import CONVERT
from stoker.ops.objects import object_type
from stoker.ops.op import Access, Decoding, Effect, Op
from stoker.ops.records import ROUTINES, Records, is_library_value, records_named
from stoker.state.code import is_users
from stoker.state.kinds import ABSENT, ATOMS, BOUND_METHODS, is_image

_HANDLES = frozenset({Handle, OpenedImage})
_NATIVE = frozenset({types.BuiltinFunctionType, type, np.ufunc})
_NUMBERS = frozenset({int, float, bool, np.int64, np.float32, np.float64})
_SUBSCRIPTED = frozenset({list, tuple, dict, str, np.ndarray, torch.Tensor})
# A call on less than this is not worth a key, unless it reads or decodes.
_LEAST_BYTES = 4096
_FOLDER_ITEM = ("torchvision.datasets.folder", "DatasetFolder.__getitem__")


class _MethodOf(NamedTuple):
    handle: Handle
    name: str


class Deferrer(Hooks):
    def __init__(self, records: Records, client: CacheClient | None, spot_check: SpotCheck) -> None:
        super().__init__(records)
        self.graph = KeyedGraph(client, spot_check)
        self._following = Following()
        self.graph.on_gain = self._following.credit_callers
        self.fusion = Fusion(self.graph, self, spot_check)
        self._operators: dict[str, Callee] = {}
        self._attributes: dict[str, Callee] = {}

    def run(self, load: Callable[[], Any], has_drawn: Callable[[], bool] | None) -> Any:
        """Load one sample."""
        self._following.is_learning = has_drawn is not None
        self.graph.begin_sample(has_drawn)
        sample = load()
        self.graph.end_sample()
        return sample

    def real(self, value: Any) -> Any:
        return self.graph.force(value) if type(value) in _HANDLES else value

    use = test = operand = mapping = real

    def iterate(self, value: Any, pattern: Any) -> Any:
        return self.graph.force(value) if type(value) in _HANDLES else value

    def reals(self, values: Any) -> Any:
        if type(values) is dict:
            return values and {name: self.real(each) for name, each in values.items()}
        return values if _HANDLES.isdisjoint(map(type, values)) else tuple(map(self.real, values))

    # Calls

    def bind(self, function: Any, /, *args: Any, **options: Any) -> Callable[[], Any]:
        kind = type(function)
        is_on_numbers = _NUMBERS.issuperset(map(type, args)) and not options
        if is_on_numbers and kind in _NATIVE and self._is_trivial(function, kind):
            return partial(function, *args)
        if kind is _MethodOf:
            return partial(self._on_handle, function.handle, function.name, args, options)
        if kind in _HANDLES:
            return partial(self._on_handle, function, "__call__", args, options)
        if kind not in ROUTINES and len(args) == 1 and not options:
            is_transform = identify(function)[1] or kind is torch.nn.Sequential
            if is_transform and self._may_fuse(args[0]):
                return partial(self.fusion.apply, flatten(function), args[0])
        return self._bind(function, args, options)

    @staticmethod
    def _is_trivial(function: Any, kind: type) -> bool:
        """Whether a native call on numbers has nothing to keep, as it is no method of data."""
        owner = type(function.__self__ if kind is types.BuiltinFunctionType else None)
        return owner not in (np.ndarray, torch.Tensor) and not object_type(owner)

    def bind_step(self, transform: Any, value: Any) -> Callable[[], Any]:
        """For a step that `Fusion` does not know."""
        return self._bind(transform, (value,), {})

    def _bind(self, function: Any, args: Any, options: Any) -> Callable[[], Any]:
        kind = type(function)
        given = (*args, *options.values()) if options else args
        has_handle = not _HANDLES.isdisjoint(map(type, given))
        if function is operator.getitem and len(args) == 2:
            return partial(self.item, args[0], args[1], False)
        if has_handle and function is isinstance and len(args) == 2:
            return partial(self._isinstance, *args)
        records = self.records.of_function(function)
        if records and (ready := self._known(records, function, args, options, has_handle)):
            return ready
        if kind is types.FunctionType:
            if ready := self._python(function, args, options, has_handle):
                return ready
        elif kind is partial:
            return self.bind(
                function.func, *function.args, *args, **{**function.keywords, **options}
            )
        elif kind in BOUND_METHODS:
            owner, name = function.__self__, getattr(function, "__name__", "")
            if ready := self._method(owner, name, args, options, has_handle):
                return ready
            if kind is types.MethodType:
                return self._bind(function.__func__, (owner, *args), options)
        elif object_type(kind):
            if ready := self._method(function, "__call__", args, options, has_handle):
                return ready
        elif type(method := class_attribute(kind, "__call__")) is types.FunctionType:
            if method is not torch.nn.Module.__call__:
                return self._bind(method, (function, *args), options)
            if not (any(map(vars(function).get, CALL_HOOKS)) or global_hook_count()):
                return self._bind(function.forward, args, options)
        if has_handle:
            args, options = self.reals(args), self.reals(options)
        return Hooks.bind(self, function, *args, **options)

    def _may_fuse(self, value: Any) -> bool:
        has_pixels = type(value) in _HANDLES or is_image(value)
        is_usual = has_pixels and self.graph.modes.hold()
        return is_usual and not self.records.objection_to(library_change)

    def _python(self, function: Any, args: Any, options: Any, has_handle: bool) -> Ready:
        code, following = function.__code__, self._following
        if not (has_handle or following.has_seen(code) or self._may_lead_to_gain(function, args)):
            return None
        if isinstance(new := self.rewritten(function), str):
            return None
        if not following.visit(code, new.code, has_handle and _names_a_handle(code, args, options)):
            return None
        if len(args) == 2 and self._is_folder_item(function, args[0]):
            following.credit(new.code)
            return partial(self._folder_item, args[0], self.real(args[1]))
        if has_handle and not new.takes_handles:
            args, options = self.reals(args), self.reals(options)
        return partial(self.copy_of(function, new), *args, **options)

    def _may_lead_to_gain(self, function: Any, args: Any) -> bool:
        """Rewriting takes milliseconds, and a library's work on real pixels is mostly native."""
        is_own = is_users(function.__globals__.get("__name__"), function.__code__.co_filename, "")
        return is_own or not self.graph.has_escaped or any(map(is_image, args))

    def _is_folder_item(self, function: Any, dataset: Any) -> bool:
        if (function.__module__, function.__qualname__) != _FOLDER_ITEM:
            return False
        return is_pillow_loader(dataset.loader) and not self.records.objection_to(library_change)

    def _folder_item(self, dataset: Any, index: Any) -> Any:
        """`DatasetFolder.__getitem__`, with the cache entries that its whole batches use."""
        path, target = dataset.samples[index]
        reader = Reader(dataset.loader, 3, converts=True)
        sample = self.real(self.fusion.apply(flatten(dataset.transform), path, reader))
        if dataset.target_transform is not None:
            target = self.call(dataset.target_transform, target)
        return sample, target

    def _method(self, owner: Any, name: str, args: Any, options: Any, has_handle: bool) -> Ready:
        if type(owner) in ATOMS or type(owner) in (list, dict) or not is_library_value(owner):
            return None
        records = self.records.of_method(owner, name)
        if not records or name in getattr(owner, "__dict__", ()):
            return None
        return self._known(records, Method(name), (owner, *args), options, has_handle)

    def _known(
        self, records: list[Op], function: Any, args: Any, options: Any, has_handle: bool
    ) -> Ready:
        first, root = records[0], None
        if first.polyfill:
            real = (self.reals(args), self.reals(options))
            op = self.records.choose(records, *real)
            if op and op.polyfill:
                # Its gain may come after its callers have returned, as with an audio decoder.
                self._following.credit_callers()
                return self._bind(op.polyfill, *real)
            return None
        if has_handle and first.effect is Effect.DRAW:
            op = self.records.choose([each for each in records if each.with_handles], args, options)
            return self._bind(op.with_handles, args, options) if op else None
        if first.access is Access.ENTRIES or first.effect > Effect.READ:
            return None
        if not (has_handle and any(map(_is_lazy, (*args, *options.values())))):
            is_costly = any(map(_IS_COSTLY, records))
            if not (is_costly or (args and self._is_large(self.real(args[0]), args))):
                return None
            args, options = self.reals(args), self.reals(options)
            root = self.records.choose(records, args, options)
            if root is None or root.writes or (root.aliases and not is_costly):
                return None
        op = root or first
        is_sure = op.decodes or (op.effect is Effect.READ and op.decoding is not Decoding.RAW)
        callee = Callee(first.target, function, partial(self.records.choose, records), is_sure)
        return partial(self._apply, callee, args, options, root)

    @staticmethod
    def _is_large(first: Any, args: Any) -> bool:
        if type(first) in ATOMS:
            return False
        if type(first) in (np.ndarray, torch.Tensor) or is_image(first):
            return size_of(first) >= _LEAST_BYTES
        kind = object_type(type(first))
        return bool(kind and kind.state) and len(args) > 1

    def _apply(self, callee: Callee, args: Any, options: Any, root: Op | None = None) -> Any:
        result = self.graph.apply(callee, args, options, root)
        if result is AS_IT_IS:
            return callee.function(*self.reals(tuple(args)), **self.reals(options))
        return result

    def _on_handle(self, handle: Handle, name: str, args: Any, options: Any) -> Any:
        if _is_lazy(handle):
            decodes = type(handle) is OpenedImage and name == CONVERT.name
            callee = Callee(name, Method(name), partial(self._choose_method, name), decodes)
            if (result := self.graph.apply(callee, (handle, *args), options)) is not AS_IT_IS:
                return result
        return self.bind(getattr(self.real(handle), name), *args, **options)()

    def _choose_method(self, name: str, args: Any, options: Any) -> Op | None:
        return self.records.choose(self.records.of_method(args[0], name), args, options)

    def _isinstance(self, value: Any, classes: Any) -> bool:
        cls = _class_of(value)
        kinds = classes if type(classes) is tuple else (classes,)
        if cls and all(type(each).__instancecheck__ in _PLAIN_CHECKS for each in kinds):
            return issubclass(cls, classes)
        return isinstance(self.real(value), self.real(classes))

    # Syntax

    def attribute(self, value: Any, name: str) -> Any:
        if type(value) not in _HANDLES:
            return getattr(value, name)
        # Pillow may change an image's form as it loads it.
        if value.value is ABSENT and not getattr(value, "is_loaded", False):
            node = value.node
            if name in (known := attributes_in(node.note.cls, node.note.form)):
                node.notes.has_small = True
                return known[name]
        if (callee := self._attributes.get(name)) is None:
            choose = partial(self._choose_attribute, name)
            callee = self._attributes[name] = Callee(name, operator.attrgetter(name), choose)
        return self._apply(callee, (value,), {})

    def _choose_attribute(self, name: str, args: Any, _: Any) -> Op | None:
        return self.records.of_attribute(args[0], name)

    def method(self, value: Any, name: str) -> Any:
        return _MethodOf(value, name) if type(value) in _HANDLES else getattr(value, name)

    def item(self, value: Any, key: Any, is_literal: bool) -> Any:
        kind = type(value)
        if kind in _HANDLES:
            return self._operation("getitem", value, key)
        key = self.real(key)
        if kind in _SUBSCRIPTED:
            return value[key]
        if object_type(kind):
            ready = self._method(value, "__getitem__", (key,), {}, False)
            return ready() if ready else value[key]
        method = class_attribute(kind, "__getitem__")
        if type(method) is types.FunctionType:
            return self._bind(method, (value, key), {})()
        return value[key]

    def operate(self, name: str, *operands: Any) -> Any:
        if type(operands[0]) in _HANDLES or type(operands[-1]) in _HANDLES:
            return self._operation(name, *operands)
        return OPERATORS[name](*operands)

    def _operation(self, name: str, *operands: Any) -> Any:
        if (callee := self._operators.get(name)) is None:
            choose = partial(self._choose_operator, name)
            callee = self._operators[name] = Callee(name, OPERATORS[name], choose)
        return self._apply(callee, operands, {})

    def _choose_operator(self, name: str, args: Any, options: Any) -> Op | None:
        if object_type(type(args[0])) and name in ("getitem", "contains"):
            return self._choose_method(f"__{name}__", args, options)
        records = records_named(f"operator.{name}")
        return self.records.choose(records, args, options) if all(map(_is_operand, args)) else None

    def contains(self, member: Any, container: Any) -> bool:
        if type(container) in _HANDLES:
            return bool(self._operation("contains", container, member))
        return self.real(member) in container

    def split(self, value: Any, count: int) -> Any:
        if _class_of(value) is tuple and value.node.note.form == count:
            return [self._operation("getitem", value, number) for number in range(count)]
        return self.real(value)

    def target(self, value: Any) -> Any:
        if type(value) not in _HANDLES:
            return value
        return _Item(self, value) if _is_lazy(value) else value.value

    def updated(self, value: Any) -> Any:
        return self.real(value)

    def manager(self, value: Any, takes_handles: bool) -> Any:
        if type(value) is OpenedImage and takes_handles and _is_lazy(value):
            return _Closing(value)
        return self.real(value)


_IS_COSTLY = operator.attrgetter("reads_or_decodes")
_PLAIN_CHECKS: tuple[object, ...] = (type.__instancecheck__, ABCMeta.__instancecheck__)


def _is_lazy(value: Any) -> bool:
    return type(value) in _HANDLES and value.value is ABSENT


def _names_a_handle(code: types.CodeType, args: Any, options: Any) -> bool:
    """One that goes into `*args` or `**options` is forced as soon as the function begins."""
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return not _HANDLES.isdisjoint(map(type, (*args[: code.co_argcount], *map(options.get, names))))


def _is_operand(value: Any) -> bool:
    return is_library_value(value) or type(value) is slice


def _class_of(value: Any) -> type | None:
    try:
        return class_named(value.node.note.cls) if _is_lazy(value) else None
    except Unsupported:
        return None


class _Item:
    """Takes the place of a handle that an assignment writes to."""

    __slots__ = ("parts",)
    parts: tuple[Deferrer, Handle]

    def __init__(self, runtime: Deferrer, handle: Handle) -> None:
        object.__setattr__(self, "parts", (runtime, handle))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts[0]._operation("setitem", self.parts[1], key, value)

    def __delitem__(self, key: Any) -> None:
        del self.parts[0].real(self.parts[1])[key]

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.parts[0].real(self.parts[1]), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.parts[0].real(self.parts[1]), name)


class _Closing(NamedTuple):
    """For `with Image.open(path) as image`."""

    handle: OpenedImage

    def __enter__(self) -> OpenedImage:
        return self.handle

    def __exit__(self, *error: Any) -> None:
        handle = self.handle
        if handle.value is not ABSENT:
            handle.value.__exit__(*error)
            return
        handle.is_closed, image = True, handle.node.value
        if image is not ABSENT and image.tile:
            # Its file is opened again if a call that was put off needs it.
            handle.node.value = ABSENT
            image.__exit__(*error)
