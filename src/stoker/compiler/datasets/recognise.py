"""Recognises library Datasets, by the class whose unpatched `__getitem__` they use."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from stoker.compiler.dataset_plan import ABSENT, Column, DatasetPlan, Traits
from stoker.compiler.datasets.arrow import Arrow
from stoker.compiler.datasets.rows import Numbers, Rows, expected_index_type
from stoker.compiler.datasets.traced import TracedDataset
from stoker.compiler.datasets.vision import Folder, InMemory, is_pillow_loader
from stoker.compiler.datasets.wrappers import ConcatPlan, StackPlan, SubsetPlan
from stoker.compiler.frontend.objects import class_attribute
from stoker.errors import Unsupported
from stoker.patches import patch_on

_TORCH, _VISION = "torch.utils.data.dataset", "torchvision.datasets"
# What the library's `__getitem__` methods read. A subclass that defines one has code of its own.
_READ = {
    *("data", "targets", "transform", "target_transform", "compat"),
    *("samples", "loader"),
    *("tensors", "dataset", "datasets", "indices", "cumulative_sizes"),
    *("__getitems__", "__getattribute__", "__getattr__", "__len__", "__slots__"),
}
# Past this many parts, planning and guarding them pays only if they are long or read files.
_MANY_PARTS, _LONG_PART = 128, 3000
_BUILT_IN = (tuple, list, dict, str, int, float, torch.Tensor, np.ndarray)


# The parts planned so far, and the type of the indices that the present one is given.
_seen: ContextVar[dict[tuple[int, type], DatasetPlan]] = ContextVar("seen")
_index_type: ContextVar[type] = ContextVar("index type", default=int)


def recognise(dataset: Any, index_type: type = int) -> DatasetPlan:
    """The plan for a Dataset. It runs none of the user's code."""
    token = _seen.set({})
    try:
        return _part(dataset, index_type)
    finally:
        _seen.reset(token)


def register(cls: type, rule: Callable[[Any], DatasetPlan]) -> None:
    """For Stoker's own Datasets, which lie in a layer above. The rule may raise `Unsupported`."""
    _RULES[f"{cls.__module__}.{cls.__qualname__}"] = rule


def _part(dataset: Any, index_type: type | None = None) -> DatasetPlan:
    """Many `Subset`s may share one Dataset, which is planned once."""
    token = _index_type.set(index_type or _index_type.get())
    try:
        seen, key = _seen.get(), (id(dataset), _index_type.get())
        if key not in seen:
            seen[key] = _recognise(dataset)
        return seen[key]
    finally:
        _index_type.reset(token)


def _traced(dataset: Any) -> DatasetPlan:
    if isinstance(dataset, torch.utils.data.IterableDataset):
        return DatasetPlan(dataset, "a stream has no indices to plan for")
    if (
        "__getitems__" in getattr(dataset, "__dict__", ())
        or class_attribute(type(dataset), "__getitems__") is not ABSENT
    ):
        return DatasetPlan(dataset, "it has a __getitems__ of its own")
    return TracedDataset(dataset, _index_type.get(), recognise)


def _subset(dataset: Any) -> DatasetPlan:
    return SubsetPlan(dataset, [_part(dataset.dataset, expected_index_type(dataset.indices))])


def _recognise(dataset: Any) -> DatasetPlan:
    cls = type(dataset)
    if cls in (torch.Tensor, np.ndarray, np.memmap):
        return _rows(dataset)
    if cls is range or (cls in (list, tuple) and dataset and type(dataset[0]) in _BUILT_IN):
        return _known(dataset, f"a {cls.__name__}'s items are collated one by one")
    owner = next((base for base in cls.__mro__ if "__getitem__" in vars(base)), cls)
    rule = _RULES.get(f"{owner.__module__}.{owner.__qualname__}")
    if f"{owner.__module__}.{owner.__qualname__}" == "datasets.arrow_dataset.Dataset":
        return _by_rule(Arrow, dataset)
    if rule is None:
        return _traced(dataset)
    if patch := patch_on(dataset, owner):
        return DatasetPlan(dataset, f"{patch} is patched")
    for base in cls.__mro__:
        if base not in owner.__mro__ and (names := _READ.intersection(vars(base))):
            return DatasetPlan(dataset, f"{base.__name__} defines {min(names)}")
    if "__getitems__" in vars(dataset) or (
        owner.__name__ not in _FORWARDING and hasattr(cls, "__getitems__")
    ):
        return DatasetPlan(dataset, "it has a __getitems__ of its own")
    return _by_rule(rule, dataset)


def _by_rule(rule: Callable[[Any], DatasetPlan], dataset: Any) -> DatasetPlan:
    try:
        return rule(dataset)
    except (Unsupported, AttributeError) as reason:
        return DatasetPlan(dataset, str(reason))


def _known(dataset: Any, why: str) -> DatasetPlan:
    """For a container that takes the plain path, but runs no unknown code."""
    plan = DatasetPlan(dataset, why)
    plan.traits = Traits()
    return plan


def _rows(data: Any) -> DatasetPlan:
    try:
        return Rows(data)
    except Unsupported as reason:
        return _known(data, str(reason))


def _parts(datasets: Any) -> list[DatasetPlan]:
    if type(datasets) not in (list, tuple, dict) or not datasets:
        raise Unsupported("its parts are not in a list, tuple or dict")
    return [_part(part) for part in (datasets.values() if type(datasets) is dict else datasets)]


def _labels(labels: Any, as_int: bool) -> Rows | Numbers:
    """For `labels[i]`, or `int` of that."""
    if type(labels) in (list, tuple):
        kind = type(labels[0]) if labels else None
        if kind is int or (kind is np.int64 and not as_int):
            return Numbers(labels, kind)
    elif not as_int:
        return Rows(labels)
    elif (rows := Rows(labels, "int")).schema == Column("int", (), torch.int64):
        return rows
    raise Unsupported("the labels are not plain integers")


def _in_memory(dataset: Any, holder: type, axes: str, labels: Any, as_int: bool) -> DatasetPlan:
    """Labels in an unusual form are left to the source reader, which costs more for a batch."""
    if type(dataset.data) is not holder:
        raise Unsupported(f"its data is not a {holder.__name__}")
    try:
        plan = _labels(labels, as_int)
    except Unsupported:
        return _traced(dataset)
    return InMemory(dataset, axes, plan)


def _qmnist(dataset: Any) -> DatasetPlan:
    table = dataset.targets
    if type(table) is not torch.Tensor or table.ndim != 2 or not table.numel():
        raise Unsupported("the labels are not a table")
    compat = bool(dataset.compat)
    return _in_memory(dataset, torch.Tensor, "hw", table[:, 0] if compat else table, as_int=compat)


def _folder(dataset: Any) -> DatasetPlan:
    # A loader of the user's own can be read, as a part of the library's `__getitem__`.
    return Folder(dataset) if is_pillow_loader(dataset.loader) else _traced(dataset)


def _tensors(dataset: Any) -> DatasetPlan:
    if type(dataset.tensors) not in (list, tuple):
        raise Unsupported("its tensors are not in a list or tuple")
    parts = _parts(dataset.tensors)
    if any(not isinstance(part.dataset, (torch.Tensor, np.ndarray)) for part in parts):
        raise Unsupported("it holds something other than tensors")
    return StackPlan(dataset, parts)


def _concatenation(dataset: Any) -> DatasetPlan:
    # Planning a part costs as much as loading ten of its samples.
    if len(dataset.datasets) > 64 and len(dataset) < 100 * len(dataset.datasets):
        raise Unsupported("its parts are too many and too small to be worth planning")
    is_too_many = _MANY_PARTS < len(dataset.datasets) > len(dataset) / _LONG_PART
    if is_too_many and not _part(dataset.datasets[0]).traits.caches:
        raise Unsupported("its parts are too many and too small to be worth planning")
    return ConcatPlan(dataset, _parts(dataset.datasets))


_FORWARDING = ("Subset", "StackDataset")
_RULES: dict[str, Callable[[Any], DatasetPlan]] = {
    f"{_TORCH}.TensorDataset": _tensors,
    f"{_TORCH}.StackDataset": lambda d: StackPlan(d, _parts(d.datasets)),
    f"{_TORCH}.ConcatDataset": _concatenation,
    f"{_TORCH}.Subset": _subset,
    f"{_VISION}.mnist.MNIST": lambda d: _in_memory(d, torch.Tensor, "hw", d.targets, as_int=True),
    f"{_VISION}.mnist.QMNIST": _qmnist,
    f"{_VISION}.cifar.CIFAR10": lambda d: _in_memory(d, np.ndarray, "hwc", d.targets, as_int=False),
    f"{_VISION}.folder.DatasetFolder": _folder,
}
