"""The arguments that Stoker adds to torch's, and the errors for bad ones."""

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import data

from stoker.cache.cache import Cache
from stoker.notices import warn
from stoker.order.samplers import own_rank
from stoker.run.device.devices import device_for

_CHOICES = {
    "on_error": ("raise", "skip"),
    "shard": (None, "even", "exact"),
    "executor": (None, "threads", "ray"),
    "overlap_epochs": ("auto", True, False),
    "rng": ("stoker", "torch"),
}


class Auto(int):
    """`num_workers="auto"`. It is the int 0 to frameworks that read the attribute."""

    def __repr__(self) -> str:
        return "auto"

    def __copy__(self) -> "Auto":
        return self

    def __deepcopy__(self, memo: Any) -> "Auto":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        warn(
            "A loader's num_workers is being saved, and it is Stoker's \"auto\". torch.load then "
            "fails in a program that has not imported stoker.DataLoader. Save "
            'int(loader.num_workers) or "auto" instead.'
        )
        return Auto, ()


torch.serialization.add_safe_globals([Auto])


def rng_for(given: str | None, seed: Any, executor: Any) -> str:
    """Without the argument, `STOKER_RNG` decides, where the other arguments allow it."""
    if given is not None:
        return given
    chosen = os.environ.get("STOKER_RNG") or "stoker"
    if chosen not in _CHOICES["rng"]:
        raise ValueError(f"STOKER_RNG should be one of {_CHOICES['rng']}, but is {chosen!r}")
    if chosen == "torch" and (conflict := _conflict_with_torch_rng(seed, executor)):
        message = (
            f"STOKER_RNG=torch does not apply to a loader with {conflict}, so its random numbers "
            "are Stoker's. To get torch's, leave that argument out."
        )
        warn(message)
        return "stoker"
    return chosen


def _conflict_with_torch_rng(seed: Any, executor: Any) -> str | None:
    return "seed=" if seed is not None else 'executor="ray"' if executor == "ray" else None


def is_auto(num_workers: Any) -> bool:
    if isinstance(num_workers, str) and num_workers != "auto":
        raise TypeError(f'num_workers should be an int or "auto", but got {num_workers!r}')
    return isinstance(num_workers, (str, Auto))


def is_pipe(dataset: Any) -> bool:
    return isinstance(dataset, (data.IterDataPipe, data.MapDataPipe))


def makes_threads(context: Any) -> bool:
    """Whether a `multiprocessing_context` makes threads, as one of MONAI's does."""
    process = getattr(context, "Process", None)
    return isinstance(process, type) and issubclass(process, threading.Thread)


class Extras(NamedTuple):
    """Pickled loaders hold one, so its name and the order of its fields are fixed."""

    device: Any
    seed: int | None
    compile: bool
    cache: Any
    overlap_epochs: bool | str
    batch_transform: Callable[[Any], Any] | None
    on_error: str
    shard: str | None
    executor: str | None
    progress: bool
    rng: str = "stoker"

    def check(self, dataset: Any, sampler: Any, drop_last: bool) -> None:
        seed, transform, cache = self.seed, self.batch_transform, self.cache
        if seed is not None and (isinstance(seed, bool) or not hasattr(seed, "__index__")):
            raise TypeError(f"seed should be an int or None, but got {seed!r}")
        if transform is not None and not callable(transform):
            raise TypeError(f"batch_transform should be callable, but got {transform!r}")
        if not isinstance(cache, (Cache, bool)):
            Cache(cache)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} should be one of {choices}, but got {value!r}")
        if self.rng == "torch" and (conflict := _conflict_with_torch_rng(seed, self.executor)):
            raise ValueError(
                f'rng="torch" gives the random numbers of torch\'s loader, which has no '
                f"{conflict}. Leave out one of them. To repeat a run, call torch.manual_seed."
            )
        if self.device is not None:
            device_for(self.device)
        elif isinstance(cache, Cache) and cache.on_device:
            raise ValueError('Cache(on_device=True) needs the loader to have a device, as "cuda"')
        is_stream = isinstance(dataset, data.IterableDataset) or is_pipe(dataset)
        if self.on_error == "skip" and is_stream:
            raise ValueError(
                'on_error="skip" needs a map-style Dataset: an IterableDataset cannot go on after '
                "it raises. Catch the error inside its __iter__."
            )
        if self.shard:
            self._check_shard(is_stream, sampler, drop_last)

    def _check_shard(self, is_stream: bool, sampler: Any, drop_last: bool) -> None:
        if is_stream:
            raise ValueError(
                "shard= needs a map-style Dataset: an IterableDataset has no indices to deal out. "
                "Have its __iter__ take this rank's files, and leave out shard=."
            )
        if own_rank(sampler) is not None:
            raise ValueError(
                "shard= would split the data a second time: the sampler already serves one rank. "
                "Leave out one of them. Lightning adds such a sampler unless its Trainer has "
                "use_distributed_sampler=False."
            )
        if self.shard == "exact" and (drop_last or getattr(sampler, "drop_last", None) is True):
            raise ValueError('shard="exact" gives every sample, so it cannot take drop_last=True')
