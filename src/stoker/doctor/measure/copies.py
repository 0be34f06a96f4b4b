"""Copies of a loader, as torch's or as Stoker's, that can be run without disturbing it."""

import copy
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.arguments import is_pipe
from stoker.compiler.steps import CACHED, COMPILED, FUSED
from stoker.doctor.measure import gpu
from stoker.doctor.source_lines import is_users_file
from stoker.kernels.native import all_ready, kernels, photo_kernels
from stoker.loader import Auto, DataLoader
from stoker.order.generators import DRAWING_TYPES, Generators
from stoker.order.snapshots import chain_of
from stoker.state.kinds import Kind, kind_of
from stoker.state.walk import walk

_CONTEXT = "_DataLoader__multiprocessing_context"
_SETTINGS = (
    *("dataset", "batch_size", "drop_last", "sampler", "batch_sampler", "generator", "collate_fn"),
    *("num_workers", "prefetch_factor", "persistent_workers", "timeout", "worker_init_fn"),
    *("pin_memory", "pin_memory_device", "in_order", _CONTEXT),
    *("_dataset_kind", "_IterableDataset_len_called"),
)
_TORCHS_ITERATORS = ("_iterator", "_assigned_iterator", "_persistent")
_WRAPPERS = (data.Dataset, data.Sampler)


def settings_of(loader: data.DataLoader[Any]) -> dict[str, Any]:
    """The attributes that torch's loader works from."""
    return {name: getattr(loader, name) for name in _SETTINGS if hasattr(loader, name)}


def wait_for_kernels(loader: DataLoader[Any]) -> None:
    """Until they are compiled the Dataset's own code runs, and would be timed in their place."""
    # A recorded run fuses torchvision's transforms, which shows only once it has run.
    may_fuse = "torchvision.transforms" in sys.modules and not all_ready()
    if any(step.how in (COMPILED, FUSED, CACHED) for step in loader.explain().steps) or may_fuse:
        kernels.wait()
        if photo_kernels.asked_for:
            photo_kernels.wait()


def is_stream(loader: data.DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, data.IterableDataset)


def has_worker_init(loader: data.DataLoader[Any]) -> bool:
    """Other than Lightning's, which Stoker does without."""
    return as_stoker(loader)._options(quiet=True).custom_init


def has_one_shot_sampler(loader: data.DataLoader[Any]) -> bool:
    """Whether the sampler is an iterator, or holds one that it does not make anew."""
    samplers = chain_of(loader._index_sampler)
    if any(isinstance(each, Iterator) for each in (loader.sampler, loader.batch_sampler)):
        return True
    held = (item for each in samplers for item in getattr(each, "__dict__", {}).items())
    names = {name for name, value in held if isinstance(value, Iterator)}
    return bool(names and names - walk(sampler=loader._index_sampler).stored)


def copied_samplers(loader: data.DataLoader[Any]) -> dict[str, Any]:
    """A sampler may count its epochs or shuffle its own lists. These read the same Dataset."""
    copies = {id(loader.dataset): loader.dataset}
    names = ("sampler", "batch_sampler")
    return {name: _detached(getattr(loader, name), copies, deep=True) for name in names}


def keeps_iterator(loader: data.DataLoader[Any]) -> bool:
    """Whether a subclass takes all its epochs from one iterator, over a sampler that repeats."""
    held = (value for name, value in vars(loader).items() if name not in _TORCHS_ITERATORS)
    # Some make that iterator only once the loop starts, but their sampler has no length before.
    repeats = not isinstance(loader._index_sampler, Sized) and (
        type(loader).__len__ not in (data.DataLoader.__len__, DataLoader.__len__)
        and type(loader).__iter__ not in (data.DataLoader.__iter__, DataLoader.__iter__)
    )
    return repeats or any(isinstance(value, Iterator) for value in held)


def shut_down(loader: data.DataLoader[Any]) -> None:
    loader._iterator = None
    if isinstance(loader, DataLoader):
        loader.close()


def as_torch(loader: data.DataLoader[Any], **changes: Any) -> data.DataLoader[Any]:
    twin: data.DataLoader[Any] = object.__new__(data.DataLoader)
    vars(twin).update(_detached_settings(loader, changes), _iterator=None)
    twin.num_workers = int(twin.num_workers)
    if twin.num_workers:
        twin.prefetch_factor = twin.prefetch_factor or 2
    else:
        twin.timeout = 0
    return twin


def base_copy(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A `stoker.DataLoader`, not a subclass, that shows no progress and involves no other rank."""
    twin: DataLoader[Any] = object.__new__(DataLoader)
    twin.__setstate__({**loader.__getstate__(), **loader._extras._asdict(), "progress": False})
    twin._schedule.alone = True
    return twin


def as_stoker(loader: data.DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    twin = base_copy(loader) if isinstance(loader, DataLoader) else DataLoader(loader.dataset)
    if changes.get("num_workers") == "auto":
        changes["num_workers"] = Auto()
    vars(twin).update(_detached_settings(loader, changes))
    return twin


def as_itself(loader: data.DataLoader[Any]) -> Any:
    """A copy of the same class if that is safe, as its `__iter__` may change the batches."""
    # A subclass that keeps one endless iterator would share it with its copy.
    if hasattr(loader, "__del__") or keeps_iterator(loader):
        return as_stoker(loader) if isinstance(loader, DataLoader) else as_torch(loader)
    twin = copy.copy(loader)
    vars(twin).update(_detached_settings(loader, {}))
    # Under `stoker run`, the copy must not share the original's engine.
    vars(twin).pop("_stoker_twin", None)
    twin._iterator = None
    return twin


@contextmanager
def iterating(loader: data.DataLoader[Any]) -> Iterator[Any]:
    """Ends torch's workers on an error, which would otherwise keep them alive in a cycle."""
    batches = iter(loader)
    try:
        yield batches
    except BaseException:
        if hasattr(batches, "_shutdown_workers"):
            batches._shutdown_workers()
        raise


@contextmanager
def generators_kept(loader: data.DataLoader[Any]) -> Iterator[None]:
    """On exit, every generator that the loader could draw from is as it was on entry."""
    parts = {name: getattr(loader, name) for name in ("dataset", "collate_fn", "generator")}
    parts["batch_transform"] = getattr(loader, "batch_transform", None)
    with ExitStack() as stack:
        stack.enter_context(Generators(walk(**parts, sampler=loader._index_sampler).generators))
        if torch.cuda.is_initialized():
            devices = {torch.cuda.current_device(), gpu.models_device()} - {None}
            stack.enter_context(torch.random.fork_rng(devices))
        yield


def _detached_settings(loader: data.DataLoader[Any], changes: dict[str, Any]) -> dict[str, Any]:
    settings, copies = {**settings_of(loader), **changes}, {}  # type: ignore[var-annotated]
    for name in ("dataset", "sampler", "batch_sampler"):
        settings[name] = _detached(settings[name], copies, deep=name != "dataset")
    collate = settings["collate_fn"]
    if kind_of(type(collate)) is Kind.PYTHON and not isinstance(collate, type):
        settings["collate_fn"] = _detached(collate, copies)
    return settings


def _detached(value: object, copies: dict[int, Any], deep: bool = False) -> Any:
    """A shallow copy of a Dataset or sampler and of those that it wraps.

    Counters, memos and files that are opened on first use then end up in the copy. With `deep`,
    so does a sampler's shuffling of its own arrays and buckets.
    """
    if id(value) in copies:
        return copies[id(value)]
    if not hasattr(value, "__dict__") or is_pipe(value):
        return value
    try:
        # Not `copy.copy`: `__getstate__` may drop handles, and `__getattr__` may recurse.
        twin = object.__new__(type(value))
    except TypeError:
        return value
    # A copy's `__del__` could close the original's files.
    if hasattr(value, "__del__") or getattr(value, "__slots__", None):
        return value
    copies[id(value)] = twin
    for name, each in vars(value).items():
        if isinstance(each, _WRAPPERS) or name in ("dataset", "sampler", "batch_sampler"):
            each = _detached(each, copies, deep and not isinstance(each, data.Dataset))
        elif type(each) is list and each and isinstance(each[0], _WRAPPERS):
            each = [
                _detached(part, copies, deep and isinstance(part, data.Sampler)) for part in each
            ]
        elif deep:
            each = _part_of_sampler(each, copies)
        elif type(each) in (list, dict, set):
            each = copy.copy(each)
        vars(twin)[name] = each
    return twin


def _part_of_sampler(value: Any, copies: dict[int, Any]) -> Any:
    """A copy of arrays, containers and the user's own helper objects. Generators stay shared."""
    cls = type(value)
    if id(value) in copies or cls in (int, float, str):
        return copies.get(id(value), value)
    if cls is np.ndarray or (cls is torch.Tensor and not value.requires_grad):
        copies[id(value)] = value.copy() if cls is np.ndarray else value.clone()
    elif cls in (list, deque, dict, defaultdict, set):
        twin = copies[id(value)] = copy.copy(value)
        if cls is not set:
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                if type(each) not in (int, float, str):
                    twin[key] = _part_of_sampler(each, copies)
    elif not isinstance(value, (type, torch.nn.Module, data.DataLoader, *DRAWING_TYPES)):
        file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
        if cls.__module__ == "__main__" or (file and is_users_file(file)):
            return _detached(value, copies, deep=not isinstance(value, data.Dataset))
    return copies.get(id(value), value)
