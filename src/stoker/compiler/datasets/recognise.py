"""Recognises library Datasets, by the class whose unpatched `__getitem__` they use."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from stoker.compiler.dataset_plan import ABSENT, Column, DatasetPlan
from stoker.compiler.datasets.arrow import Arrow
from stoker.compiler.datasets.rows import Numbers, Rows, expected_index_type, int_array
from stoker.compiler.datasets.traced import TracedDataset
from stoker.compiler.datasets.vision import Folder, InMemory, is_pillow_loader
from stoker.compiler.datasets.wrappers import ConcatPlan, StackPlan, SubsetPlan
from stoker.compiler.frontend.objects import class_attribute
from stoker.errors import Unsupported
from stoker.patches import patch_on

_TORCH, _VISION = "torch.utils.data.dataset", "torchvision.datasets"
# What the library's `__getitem__` methods read. A subclass that defines one has code of its own.
_READ = {
    *("data", "targets", "labels", "transform", "target_transform", "compat"),
    *("samples", "loader"),
    *("tensors", "dataset", "datasets", "indices", "cumulative_sizes"),
    *("__getitems__", "__getattribute__", "__getattr__", "__len__", "__slots__"),
}
_INTEGERS = (int, np.int64, np.int32)
_NARROW = ("bool", "uint8", "uint16", "uint32", "int8", "int16", "int32")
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


def _written(dataset: Any) -> DatasetPlan:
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
        return _written(dataset)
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
    node = DatasetPlan(dataset, why)
    node.unknown = False
    return node


def _rows(data: Any) -> DatasetPlan:
    try:
        return Rows(data)
    except Unsupported as reason:
        return _known(data, str(reason))


def _parts(datasets: Any) -> list[DatasetPlan]:
    if type(datasets) not in (list, tuple, dict) or not datasets:
        raise Unsupported("its parts are not in a list, tuple or dict")
    return [_part(part) for part in (datasets.values() if type(datasets) is dict else datasets)]


def _int_labels(labels: Any) -> DatasetPlan:
    """For `int(labels[i])`. Like all data, they are read afresh for each batch."""
    if getattr(labels, "dtype", None) in (torch.int64, np.int64) and labels.ndim == 1:
        return Rows(labels, "int")
    if type(labels) in (list, tuple):
        is_plain = labels and (type(labels[0]) is torch.Tensor or isinstance(labels[0], _INTEGERS))
    else:
        is_plain = labels.ndim == 1 and str(labels.dtype).removeprefix("torch.") in _NARROW
    if not is_plain:
        raise Unsupported("the labels are not plain integers")

    def look_up(indices: list[int]) -> list[int]:
        if type(labels) not in (list, tuple):
            return list(map(int, labels[indices].tolist()))
        picked = list(map(labels.__getitem__, indices))
        return picked if set(map(type, picked)) == {int} else int_array(picked).tolist()

    return Numbers(look_up, Column("int", (), torch.int64))


def _labels(labels: Any) -> DatasetPlan:
    """For `labels[i]`."""
    if type(labels) not in (list, tuple):
        return Rows(labels)
    if not labels or type(labels[0]) not in (int, np.int64):
        raise Unsupported("the labels are not plain integers")
    column = Column("int", (), torch.int64, of_numpy=type(labels[0]) is np.int64)
    return Numbers(lambda indices: list(map(labels.__getitem__, indices)), column)


def _images(
    dataset: Any, holder: type, axes: str, labels: Callable[[], DatasetPlan]
) -> DatasetPlan:
    if type(dataset.data) is not holder:
        raise Unsupported(f"its data is not a {holder.__name__}")
    if type(vars(dataset).get("targets", vars(dataset).get("labels"))) not in _BUILT_IN:
        raise Unsupported("its labels are not in a list, tensor or array")
    return InMemory(dataset, axes, labels)


def _qmnist(dataset: Any) -> DatasetPlan:
    def labels() -> DatasetPlan:
        targets = dataset.targets
        if type(targets) is not torch.Tensor or targets.ndim != 2 or not targets.numel():
            raise Unsupported("the labels are not a table")
        return _int_labels(targets[:, 0]) if dataset.compat else Rows(targets)

    return _images(dataset, torch.Tensor, "hw", labels)


def _folder(dataset: Any) -> DatasetPlan:
    # A loader of the user's own can be read, as a part of the library's `__getitem__`.
    return Folder(dataset) if is_pillow_loader(dataset.loader) else _written(dataset)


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
    is_crowd = _MANY_PARTS < len(dataset.datasets) > len(dataset) / _LONG_PART
    if is_crowd and not _part(dataset.datasets[0]).caches:
        raise Unsupported("its parts are too many and too small to be worth planning")
    return ConcatPlan(dataset, _parts(dataset.datasets))


_FORWARDING = ("Subset", "StackDataset")
_RULES: dict[str, Callable[[Any], DatasetPlan]] = {
    f"{_TORCH}.TensorDataset": _tensors,
    f"{_TORCH}.StackDataset": lambda d: StackPlan(d, _parts(d.datasets)),
    f"{_TORCH}.ConcatDataset": _concatenation,
    f"{_TORCH}.Subset": _subset,
    f"{_VISION}.mnist.MNIST": lambda d: _images(
        d, torch.Tensor, "hw", lambda: _int_labels(d.targets)
    ),
    f"{_VISION}.folder.DatasetFolder": _folder,
    f"{_VISION}.mnist.QMNIST": _qmnist,
    f"{_VISION}.cifar.CIFAR10": lambda d: _images(d, np.ndarray, "hwc", lambda: _labels(d.targets)),
    f"{_VISION}.svhn.SVHN": lambda d: _images(d, np.ndarray, "chw", lambda: _int_labels(d.labels)),
}
