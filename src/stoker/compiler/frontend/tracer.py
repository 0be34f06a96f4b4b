"""Turns each operation into a value, if it is the same for every sample, or else into a node."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, final

from stoker.compiler import primitives
from stoker.compiler.frontend.aliases import Aliases
from stoker.compiler.frontend.folding import fold, guard_constants, has_fixed_form
from stoker.compiler.frontend.objects import Lookups
from stoker.compiler.graph import NO_EXAMPLE, Node, Scope, Site, example_of
from stoker.compiler.guards import Guards
from stoker.errors import Unsupported
from stoker.ops.libraries.python import GETITEM
from stoker.ops.op import Effect, Op
from stoker.ops.values import ARRAY_FAMILIES, PIXEL_FAMILIES, Family, family_of, is_immutable

# What an expression gives: a node, a local container, or a real object of the user's program.
Value = Any
Options = Mapping[str, Value]
Function = Callable[..., Any]

_MAX_NODES = 1500


class CannotTrace(Unsupported):
    """The message names the user's line, the cause, and what to change."""


class BadExample(CannotTrace):
    """The index that was tried fails. Another may not."""


@final
class LocalContainer:
    """A list or dict that the traced function has made. Its items may be nodes."""

    def __init__(self, items: Any) -> None:
        self.items = items


@final
class LocalTuple(tuple[Value, ...]):
    """A tuple that the traced function has made."""


TRACED = (Node, LocalContainer, LocalTuple)
_BUILDERS: dict[type, tuple[Op, Function]] = {
    LocalTuple: (primitives.TUPLE, primitives.make_tuple),
    list: (primitives.LIST, primitives.make_list),
    dict: (primitives.DICT, primitives.make_dict),
}


def local_items(value: Value) -> Any:
    """What a local container or tuple holds; None for any other value."""
    if type(value) is LocalContainer:
        return value.items
    return value if type(value) is LocalTuple else None


class Tracer:
    # A download is taken to be a photo of this size.
    download_size = (640, 480)

    def __init__(self, index: object) -> None:
        self.lookups, self.guards, self.aliases = Lookups(), Guards(), Aliases()
        self.site = Site("", 0)
        self.index = Node(primitives.INDEX, int, (), self.site, example=index, fixed=True)
        self.nodes: list[Node] = []
        self.has_fetched = False

    def refuse(
        self, cause: str, advice: str = "", error: type[Exception] = CannotTrace
    ) -> NoReturn:
        raise error(f"{self.site}: {cause}" + (f". {advice}" if advice else ""))

    def known(
        self, op: Op, function: Function, args: Sequence[Value], options: Options | None = None
    ) -> Value:
        """A call that is in the table. It is refused all the same if an argument may hide code."""
        options = options or {}
        if not all(map(self.is_plain, (*args, *options.values()))):
            if op.writes and type(args[0]) is not Node:
                self.refuse("it writes to the Dataset's own data")
            self.refuse_call(function)
        if op.writes:
            return self._write(op, function, args)
        return self.record(op, function, args, options)

    def record(
        self, op: Op, function: Function, args: Sequence[Value], options: Options | None = None
    ) -> Value:
        """Run a pure call or a read on the example. An immutable constant needs no node."""
        node = self._node(op, function, args, options or {}, escapes=False)
        is_pure = op.effect is Effect.PURE
        try:
            node = replace(node, example=node.evaluate(example_of))
        except Exception as error:
            always = is_pure and not node.varying
            self.refuse(f"it raises {error!r:.80}", error=CannotTrace if always else BadExample)
        if not (is_pure or _is_decoded(node.example)):
            self.refuse("it does not give an image or an array", error=BadExample)
        if is_pure and not (node.varying or op.threaded) and (scope := fold(node, self.guards)):
            if is_immutable(node.example):
                return node.example
            return self._add(replace(node, scope=scope, fixed=has_fixed_form(node)))
        is_guarded = guard_constants(node, self.guards)
        if is_pure and all(each.scope is Scope.BATCH for each in node.varying):
            return self._add(replace(node, scope=Scope.BATCH))
        return self._add(replace(node, fixed=is_guarded and has_fixed_form(node)))

    def download(
        self, op: Op, function: Function, args: Sequence[Value], options: Options, example: bytes
    ) -> Node:
        """Its body. No request is made now."""
        self.has_fetched = True
        return self._add(replace(self._node(op, function, args, options, False), example=example))

    def fetch(self, op: Op, function: Function) -> LocalContainer:
        """The dict that `function` reads for the index. Every sample must have the same keys."""
        node = self._node(op, function, (self.index,), {}, escapes=False)
        try:
            node = self._add(replace(node, example=node.evaluate(example_of)))
        except Exception as error:
            refusal = CannotTrace if isinstance(error, OSError) else BadExample
            raise refusal(f"reading a sample raises {type(error).__name__}") from None
        self.has_fetched, parts = True, {}
        for name, value in node.example.items():
            part = Node(GETITEM, operator.getitem, (node, name), self.site, optional=True)
            parts[name] = self._add(replace(part, example=value))
        return LocalContainer(parts)

    def refuse_call(self, function: Any) -> NoReturn:
        name = getattr(function, "__name__", None) or getattr(function, "name", None)
        self.refuse(
            f"{name or type(function).__name__} has no whole-batch form with these arguments"
        )

    def transform(self, op: Op, transform: Function, value: Node) -> Node:
        """One of torchvision's transforms that has an image rule."""
        self.lift(value)
        self.guards.content(transform)
        is_drawn, in_place = value.effect is Effect.DRAW, vars(transform).get("inplace")
        has_pixels = self.is_plain(value) and family_of(value.example) in PIXEL_FAMILIES
        if not (is_drawn or has_pixels) or (in_place and not self.aliases.owners.get(value)):
            self.refuse_call(transform)
        if op.effect is Effect.PURE and not (is_drawn or in_place):
            return self.record(op, transform, (value,))  # type: ignore[no-any-return]
        node = self._add(Node(op, transform, (value,), self.site, effect=Effect.DRAW))
        self.aliases.owners[node] = self.aliases.owners.get(value)
        if in_place:
            self.aliases.overwrite(value)
        return node

    def _write(self, op: Op, function: Function, args: Sequence[Value]) -> Value:
        target = args[0]
        if type(target) is not Node or not self.aliases.owners.get(target):
            self.refuse("it writes to the Dataset's own data", "Make a copy first")
        if family_of(target.example) not in ARRAY_FAMILIES:
            self.refuse(f"it changes a {type(target.example).__name__} in place")
        result = self.record(op, primitives.OnCopy(function), args)
        self.aliases.overwrite(target, result)
        return result

    def is_plain(self, value: Value) -> bool:
        if type(value) is Node:
            return value.example is not NO_EXAMPLE and family_of(value.example) is not None
        if type(value) not in TRACED:
            return family_of(value) is not None
        items = local_items(value)
        return all(map(self.is_plain, items.values() if type(items) is dict else items))

    def is_fixed(self, value: Value) -> bool:
        """Whether it is a node whose type, shape and dtype are its example's."""
        return type(value) is Node and value.fixed

    def lift(self, value: Value, escapes: bool = False) -> Value:
        """A node, or a value with no node inside it. If it `escapes`, the user will own it."""
        if type(value) is Node and value in self.aliases.overwritten:
            self.refuse("it uses memory that was changed in place under another name")
        if type(value) not in (LocalContainer, LocalTuple):
            return value
        items = local_items(value)
        flat = [part for pair in items.items() for part in pair] if type(items) is dict else items
        node = self._node(*_BUILDERS[type(items)], flat, {}, escapes)
        if not node.inputs and (type(value) is LocalTuple or not escapes):
            return node.evaluate(example_of)
        if all(each.example is not NO_EXAMPLE for each in node.inputs):
            node = replace(node, example=node.evaluate(example_of))
        node = replace(node, scope=Scope.SAMPLE if node.varying else Scope.VIEW, optional=True)
        return self._add(node)

    def assume(self, condition: Node) -> bool:
        """Go on as the example does. A sample that differs is left to the user's own function."""
        if any(node.effect is Effect.DRAW for node in self.nodes):
            self.refuse("a test on a sample comes after a step that is random")
        self.record(primitives.EXPECT, primitives.expect, (condition, condition.example))
        return bool(condition.example)

    def _node(
        self, op: Op, function: Function, args: Sequence[Value], options: Options, escapes: bool
    ) -> Node:
        named = {name: self.lift(value, escapes) for name, value in options.items()}
        lifted = tuple(self.lift(each, escapes) for each in args)
        # Unpacking has checked that each part is there.
        is_part = op is GETITEM and type(lifted[0]) is Node and lifted[0].op is primitives.UNPACK
        return Node(op, function, lifted, self.site, named, op.effect, optional=is_part)

    def _add(self, node: Node) -> Node:
        if len(self.nodes) > _MAX_NODES:
            self.refuse("it takes too many steps")
        self.nodes.append(node)
        self.aliases.add(node)
        return node


def _is_decoded(value: object) -> bool:
    """Readers give None or a lazy archive for some files, which says nothing of the others."""
    if type(value) is tuple:
        return any(map(_is_decoded, value))
    return family_of(value) in (*PIXEL_FAMILIES, Family.DICOM)
