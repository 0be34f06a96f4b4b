"""Reads a loader's first batches through a copy, and leaves the loader and the generators alone."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils import data

from stoker.adapters.accelerate import inner_loader
from stoker.doctor.measure.copies import (
    as_itself,
    generators_kept,
    has_one_shot_sampler,
    iterating,
    shut_down,
)
from stoker.loader import DataLoader
from stoker.order.generators import DRAWING_TYPES, Generators
from stoker.order.seeds import OPENCV
from stoker.run.device.devices import device_for, with_index
from stoker.state.draws import rng_ids_in
from stoker.state.reach import Reach
from stoker.state.walk import walk

# None of these changes a batch. Without them the copy fills no cache and compiles nothing.
_SWITCHED_OFF: dict[str, Any] = dict.fromkeys(
    ("compile", "cache", "overlap_epochs", "progress"), False
)


class LoaderReader:
    """Takes a DataLoader, or an object that wraps one, as timm's `PrefetchLoader` does."""

    def __init__(self, given: object) -> None:
        given = inner_loader(given)
        self._wrapper = None if isinstance(given, data.DataLoader) else given
        self.loader: data.DataLoader[Any] = _loader_in(given)
        self.notes: list[str] = []
        loader = self.loader
        # A subclass or a wrapper may hold transforms and generators of its own.
        own = {
            name: value
            for name, value in vars(loader).items()
            if name != "cache" and (not name.startswith("_") or isinstance(value, DRAWING_TYPES))
        }
        if isinstance(loader, DataLoader):
            own["batch_transform"] = loader._extras.batch_transform
        self.reach = walk(**{"dataset": loader.dataset, **own, "loader": self._wrapper})
        self._refuse_what_would_be_used_up()

    def read(self, take: Callable[[Iterator[Any]], None]) -> None:
        """Call `take` with an iterator over the next epoch."""
        with ExitStack() as stack:
            stack.enter_context(generators_kept(self.loader))
            stack.enter_context(Generators(self.reach.generators))
            stack.enter_context(_new_generators_dropped(self.reach))
            device = self._device()
            if device and device.type not in ("cpu", "meta"):
                # Its generator counts even if nothing has used the device yet.
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
            if OPENCV not in rng_ids_in(self.reach):
                self._read(take)
            elif self.loader.num_workers:
                # The samples draw in the workers, which may hang if another thread forks them.
                self._note_opencv_outside_workers()
                self._read(take)
            elif hazard := walk(dataset=self.loader.dataset).hazard():
                self.notes.append(
                    "If the Dataset draws from OpenCV's generator, the preview has moved it on. "
                    f"To prevent that it would load on another thread, but {hazard}."
                )
                self._read(take)
            else:
                # OpenCV's generator cannot be saved, but each thread has its own.
                _call_on_new_thread(partial(self._read, take))

    def _note_opencv_outside_workers(self) -> None:
        transform = getattr(self.loader, "batch_transform", None)
        if OPENCV in rng_ids_in(walk(batch_transform=transform)):
            self.notes.append(
                "If batch_transform uses OpenCV's random numbers, the preview has moved its "
                "generator on."
            )

    def _read(self, take: Callable[[Iterator[Any]], None]) -> None:
        twin = self._copy_of_loader()
        try:
            with iterating(self._wrapped(twin)) as batches:
                take(batches)
        finally:
            shut_down(twin)

    def _copy_of_loader(self) -> Any:
        twin, cls = as_itself(self.loader), type(self.loader)
        if type(twin).__iter__ is not cls.__iter__:
            self.notes.append(
                f"{cls.__name__} cannot be copied safely, so its own __iter__ was not run. "
                "Anything that it does to the batches is missing here."
            )
        if isinstance(twin, DataLoader):
            # A preview on one rank must not wait for the others.
            twin._schedule.alone = True
            twin._given = twin._given._replace(**_SWITCHED_OFF)
            if type(twin) is DataLoader:
                vars(twin).update(_SWITCHED_OFF)
        return twin

    def _wrapped(self, twin: data.DataLoader[Any]) -> Any:
        if self._wrapper is None:
            return twin
        wrapper = object.__new__(type(self._wrapper))
        for name, value in vars(self._wrapper).items():
            vars(wrapper)[name] = twin if inner_loader(value) is self.loader else value
        return wrapper

    def _device(self) -> torch.device | None:
        if isinstance(self.loader, DataLoader) and self.loader._extras.device is not None:
            return with_index(device_for(self.loader._extras.device))
        return None

    def _refuse_what_would_be_used_up(self) -> None:
        if has_one_shot_sampler(self.loader):
            raise TypeError(
                "preview would use up the loader's sampler, which is an iterator or holds one. "
                "Pass a list, or a Sampler that starts anew in __iter__."
            )
        if isinstance(self.loader.dataset, data.IterDataPipe) and not self.loader.num_workers:
            raise TypeError(
                "preview cannot copy a DataPipe, and reading it would end an epoch that is under "
                "way. Give the loader num_workers=1, so that a worker reads a copy."
            )
        held = [("loader", vars(self._wrapper))] if self._wrapper is not None else []
        if isinstance(self.loader.dataset, data.IterableDataset) and not self.loader.num_workers:
            held += (each for each in self.reach.namespaces if each[0].startswith("dataset"))
        for path, attributes in held:
            for name, value in attributes.items():
                rewinds = hasattr(type(value), "seek") and "seek" in self.reach.names
                starts_anew = rewinds or name in self.reach.stored
                is_dataset = issubclass(type(value), data.Dataset)
                if issubclass(type(value), Iterator) and not (starts_anew or is_dataset):
                    raise TypeError(
                        f"preview would take samples from {path}.{name}, an iterator that can be "
                        "read only once, and training would miss them. Create it in __iter__."
                    )


def _loader_in(given: Any) -> data.DataLoader[Any]:
    if isinstance(given, data.DataLoader):
        return given
    attributes = getattr(given, "__dict__", {}) if isinstance(given, Iterable) else {}
    held = [each for each in attributes.values() if isinstance(each, data.DataLoader)]
    if len(held) != 1:
        raise TypeError(
            f"preview takes a DataLoader, but got a {type(given).__qualname__}. For a Dataset, "
            "call stoker.preview(stoker.DataLoader(dataset))."
        )
    return inner_loader(held[0])  # type: ignore[no-any-return]


@contextmanager
def _new_generators_dropped(reach: Reach) -> Iterator[None]:
    """A transform that makes its generator when it is first called gets its attributes back."""
    saved = [(attributes, dict(attributes)) for _, attributes in reach.namespaces]
    try:
        yield
    finally:
        for attributes, before in saved:
            new = (value for name, value in attributes.items() if value is not before.get(name))
            if any(issubclass(type(value), DRAWING_TYPES) for value in new):
                attributes.clear()
                attributes.update(before)


def _call_on_new_thread(work: Callable[[], None]) -> None:
    caller = threading.current_thread()
    # The loader warns of other threads whose code draws, unless their names mark them as its own.
    # This one only waits.
    name, caller.name = caller.name, "stoker-preview-caller"
    try:
        with ThreadPoolExecutor(1, "stoker-preview", _same_gpu()) as thread:
            thread.submit(work).result()
    finally:
        caller.name = name


def _same_gpu() -> Callable[[], None] | None:
    """What a new thread must call for "cuda" to mean the GPU that it means on this one."""
    if not torch.cuda.is_initialized():
        return None
    index = torch.cuda.current_device()
    return lambda: torch.cuda.set_device(index)
