"""Recognises library Datasets, by the class whose unpatched `__getitem__` they use.

The source reader could read most of them too, but it costs 10 to 20 µs more for each batch, and
several times as much to plan.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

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
# torch's wrappers have a `__getitems__` that only passes the indices on.
_FORWARDING = ("Subset", "StackDataset")
_OWN_GETITEMS = "it has a __getitems__ of its own"


class _Planner(NamedTuple):
    index_type: type  # of the indices that its Datasets are given
    seen: dict[tuple[int, type], DatasetPlan]

    def plan(self, dataset: Any) -> DatasetPlan:
        """Many `Subset`s may share one Dataset, which is planned once."""
        if (key := (id(dataset), self.index_type)) not in self.seen:
            try:
                self.seen[key] = _recognise(dataset, self)
            except (Unsupported, AttributeError) as reason:
                self.seen[key] = DatasetPlan(dataset, str(reason))
        return self.seen[key]

    def parts(self, datasets: Any) -> list[DatasetPlan]:
        if type(datasets) not in (list, tuple, dict) or not datasets:
            raise Unsupported("its parts are not in a list, tuple or dict")
        return list(map(self.plan, datasets.values() if type(datasets) is dict else datasets))


def recognise(dataset: Any, index_type: type = int) -> DatasetPlan:
    """The plan for a Dataset. It runs none of the user's code."""
    return _Planner(index_type, {}).plan(dataset)


def register(cls: type, rule: Callable[[Any, type], DatasetPlan]) -> None:
    """For Stoker's own Datasets, which lie in a layer above.

    The rule is given a Dataset and the type of its indices, and may raise `Unsupported`.
    """
    name = f"{cls.__module__}.{cls.__qualname__}"
    _RULES[name] = lambda dataset, planner: rule(dataset, planner.index_type)


def _recognise(dataset: Any, planner: _Planner) -> DatasetPlan:
    cls = type(dataset)
    if cls in (torch.Tensor, np.ndarray, np.memmap):
        try:
            return Rows(dataset)
        except Unsupported as reason:
            return _known(dataset, str(reason))
    if cls is range or (cls in (list, tuple) and dataset and type(dataset[0]) in _BUILT_IN):
        return _known(dataset, f"a {cls.__name__}'s items are collated one by one")
    owner = next((base for base in cls.__mro__ if "__getitem__" in vars(base)), cls)
    name = f"{owner.__module__}.{owner.__qualname__}"
    if name == "datasets.arrow_dataset.Dataset":
        return Arrow(dataset)
    if name not in _RULES:
        return _traced(dataset, planner)
    if patch := patch_on(dataset, owner):
        raise Unsupported(f"{patch} is patched")
    for base in cls.__mro__:
        if base not in owner.__mro__ and (names := _READ.intersection(vars(base))):
            raise Unsupported(f"{base.__name__} defines {min(names)}")
    inherits = owner.__name__ not in _FORWARDING and hasattr(cls, "__getitems__")
    if inherits or "__getitems__" in vars(dataset):
        raise Unsupported(_OWN_GETITEMS)
    return _RULES[name](dataset, planner)


def _traced(dataset: Any, planner: _Planner) -> DatasetPlan:
    if isinstance(dataset, torch.utils.data.IterableDataset):
        raise Unsupported("a stream has no indices to plan for")
    on_class = class_attribute(type(dataset), "__getitems__") is not ABSENT
    if on_class or "__getitems__" in getattr(dataset, "__dict__", ()):
        raise Unsupported(_OWN_GETITEMS)
    return TracedDataset(dataset, planner.index_type)


def _known(dataset: Any, why: str) -> DatasetPlan:
    """For a container that takes the plain path, but runs no unknown code."""
    plan = DatasetPlan(dataset, why)
    plan.traits = Traits()
    return plan


def _labels(labels: Any, as_int: bool) -> Rows | Numbers | None:
    """For `labels[i]`, or `int` of that. None for unusual labels, which the source reader takes."""
    if type(labels) in (list, tuple):
        kind = type(labels[0]) if labels else None
        return Numbers(labels, kind) if kind is int or (kind is np.int64 and not as_int) else None
    try:
        rows = Rows(labels, "int" if as_int else None)
    except Unsupported:
        return None
    return None if as_int and rows.schema != Column("int", (), torch.int64) else rows


def _mnist(dataset: Any, planner: _Planner) -> DatasetPlan:
    labels = type(dataset.data) is torch.Tensor and _labels(dataset.targets, as_int=True)
    return InMemory(dataset, "hw", labels) if labels else _traced(dataset, planner)


def _qmnist(dataset: Any, planner: _Planner) -> DatasetPlan:
    table, compat = dataset.targets, bool(dataset.compat)
    is_usual = (
        type(dataset.data) is type(table) is torch.Tensor and table.ndim == 2 and table.numel()
    )
    labels = _labels(table[:, 0] if compat else table, as_int=compat) if is_usual else None
    return InMemory(dataset, "hw", labels) if labels else _traced(dataset, planner)


def _cifar(dataset: Any, planner: _Planner) -> DatasetPlan:
    labels = type(dataset.data) is np.ndarray and _labels(dataset.targets, as_int=False)
    return InMemory(dataset, "hwc", labels) if labels else _traced(dataset, planner)


def _folder(dataset: Any, planner: _Planner) -> DatasetPlan:
    # A loader of the user's own can be read, as a part of the library's `__getitem__`.
    return Folder(dataset) if is_pillow_loader(dataset.loader) else _traced(dataset, planner)


def _tensors(dataset: Any, planner: _Planner) -> DatasetPlan:
    if type(dataset.tensors) not in (list, tuple):
        raise Unsupported("its tensors are not in a list or tuple")
    if not all(isinstance(each, (torch.Tensor, np.ndarray)) for each in dataset.tensors):
        raise Unsupported("it holds something other than tensors")
    return StackPlan(dataset, planner.parts(dataset.tensors))


def _subset(dataset: Any, planner: _Planner) -> DatasetPlan:
    inner = planner._replace(index_type=expected_index_type(dataset.indices))
    return SubsetPlan(dataset, [inner.plan(dataset.dataset)])


def _concatenation(dataset: Any, planner: _Planner) -> DatasetPlan:
    parts, length = dataset.datasets, len(dataset)
    # Planning a part costs as much as loading ten of its samples.
    are_tiny = len(parts) > 64 and length < 100 * len(parts)
    are_short = len(parts) > _MANY_PARTS and length < _LONG_PART * len(parts)
    if are_tiny or (are_short and not planner.plan(parts[0]).traits.caches):
        raise Unsupported("its parts are too many and too small to be worth planning")
    return ConcatPlan(dataset, planner.parts(parts))


_RULES: dict[str, Callable[[Any, _Planner], DatasetPlan]] = {
    f"{_TORCH}.TensorDataset": _tensors,
    f"{_TORCH}.StackDataset": lambda d, planner: StackPlan(d, planner.parts(d.datasets)),
    f"{_TORCH}.ConcatDataset": _concatenation,
    f"{_TORCH}.Subset": _subset,
    f"{_VISION}.mnist.MNIST": _mnist,
    f"{_VISION}.mnist.QMNIST": _qmnist,
    f"{_VISION}.cifar.CIFAR10": _cifar,
    f"{_VISION}.folder.DatasetFolder": _folder,
}
