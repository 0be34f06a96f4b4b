"""Constant folding: which operations on the Dataset's own data may be done once, under guards."""

from typing import Any

import numpy as np
import torch

from stoker.compiler.graph import Node, Scope, example_of, is_constant, is_folded
from stoker.compiler.guards import ARRAYS, CONTAINERS, DICTS, Guards, is_frame, is_small
from stoker.compiler.primitives import UNPACK
from stoker.memory.pages import extent
from stoker.ops.libraries.python import BOOL, GETITEM
from stoker.ops.op import ELEMENTWISE_RULES, Access
from stoker.ops.values import ARRAY_FAMILIES, family_of
from stoker.state.walk import BULK

_NUMBERS = (int, float, bool)


def fold(node: Node, guards: Guards) -> Scope | None:
    """Add guards that make a node with constant arguments a constant. None if there are none."""
    given = node.operands
    borrowed = [example_of(each) for each in given if not is_folded(each)]
    if not all(map(is_small, borrowed[1:])):
        return None
    if given and not is_folded(given[0]) and _guard_outside(node, borrowed[0], guards):
        scope, borrowed = Scope.VIEW, borrowed[1:]
    elif all(map(is_small, borrowed[:1])):
        scope = Scope.FOLDED
    else:
        return None
    for each in borrowed:
        guards.content(each)
    return scope


def _guard_outside(node: Node, data: Any, guards: Guards) -> bool:
    """Whether the node only measures `data`, picks an entry or makes a view. If so, guard that."""
    op = node.op
    if op.access is Access.TYPE:
        return True
    if type(data) not in CONTAINERS:
        is_array = type(data) in ARRAYS
        # While pandas sees a view of a column, it copies the column at every write.
        measures = op.access is Access.SHAPE and not is_frame(node.example)
        # Only a batching rule promises that the values do not decide the view, as in `max(data)`.
        may_be_view = op.aliases and op.batch and not op.writes
        is_view = may_be_view and is_array and _lies_inside(node.example, data)
        if not (is_view or (measures and (is_array or is_frame(data)))):
            return False
        guards.form(data)
    elif op.access is Access.SHAPE or op is BOOL:
        guards.form(data)
    elif op in (GETITEM, UNPACK):
        if len(data) > BULK:
            return False
        guards.entries(data)
    elif op.access is Access.ENTRY and type(data) in DICTS:
        guards.entry(data, example_of(node.args[1]))
    else:
        return False
    return True


def guard_constants(node: Node, guards: Guards) -> bool:
    """For a node that is not folded. Returns whether its constants' shapes are all guarded."""
    guarded = True
    for number, each in enumerate(node.operands):
        if not is_constant(each) or is_folded(each):
            continue
        # What a look-up searches is read anew for each sample.
        value, is_searched = example_of(each), not number and node.op.access is Access.ENTRY
        if not is_searched and is_small(value):
            guards.content(value)
        elif type(value) in ARRAYS:
            guards.form(value)
            # A mask's values decide the result's shape.
            guarded &= is_searched or node.op is not GETITEM
        else:
            guarded = False
    return guarded


def has_fixed_form(node: Node) -> bool:
    """Whether the result's type, shape and dtype follow from those of the arguments."""
    op, varying = node.op, node.varying
    if not all(each.fixed for each in varying):
        return False
    if op is GETITEM:
        data, key = map(example_of, node.args)
        is_row = is_constant(node.args[0]) and type(key) is int
        is_array = isinstance(data, torch.Tensor) or (
            isinstance(data, np.ndarray) and not data.dtype.hasobject
        )
        return is_array and (is_row or is_constant(node.args[1]))
    if not (op.keeps_form or (op.batch and not op.image)):
        return False
    # Elsewhere, an argument after the first is a size or an axis, whose value decides the shape.
    is_elementwise = op.keeps_form or op.batch in ELEMENTWISE_RULES
    if not (is_elementwise or all(map(is_constant, node.operands[1:]))):
        return False
    of_numbers = all(type(example_of(each)) in _NUMBERS for each in (node, *node.operands))
    is_numeric = type(node.example) in _NUMBERS or family_of(node.example) in ARRAY_FAMILIES
    of_arrays = all(family_of(each.example) in ARRAY_FAMILIES for each in varying)
    return of_numbers or (is_numeric and of_arrays)


def _lies_inside(view: Any, data: Any) -> bool:
    if type(view) not in ARRAYS:
        return False
    start, size = extent(data)
    return start <= extent(view)[0] < start + size
