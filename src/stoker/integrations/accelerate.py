"""Accelerate wraps a torch loader that it builds itself. This swaps in one of Stoker's."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils import data

from stoker.adapters.accelerate import inner_loader, wrapper_in
from stoker.arguments import Extras
from stoker.integrations.wrapper import WrapperMethods
from stoker.loader import DataLoader
from stoker.notices import warn
from stoker.order.plain_data import digest
from stoker.order.stateful.datasets import dataset_state, has_map_state
from stoker.run.disabled import is_disabled

# Accelerate reads "auto" as 0 workers, and torch then refuses any values but these.
_FOR_WORKERS = {
    "prefetch_factor": None,
    "persistent_workers": False,
    "multiprocessing_context": None,
    "timeout": 0,
}
_COPIED = ("collate_fn", "pin_memory", "worker_init_fn", "generator", "in_order")
_SHARDED_TWICE = (
    "shard= would split the data a second time: Accelerate already gives each rank its share."
)


class _InnerLoader(DataLoader[Any]):
    """Takes its epoch number from Accelerate's wrapper, which tells it only to samplers."""

    _wrapper: "weakref.ref[Any] | None" = None
    _iteration: int | None = None
    # A digest of the Dataset's own state. None if the wrapper has not saved it before this batch.
    state_after_reading: str | None = None

    def __iter__(self) -> Any:
        if self._wrapper and (wrapper := self._wrapper()) is not None:
            # The wrapper does not count an epoch that the loop broke off, but Stoker does. So its
            # number is taken only when the user has changed it.
            last, progress = self._iteration, self._schedule.progress
            if last is None or wrapper.iteration != last + bool(progress and progress.complete):
                self._schedule.set_epoch(wrapper.iteration)
            self._iteration = wrapper.iteration
        batches = super().__iter__()
        return self._noting_state(batches) if has_map_state(self.dataset) else batches

    def _noting_state(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            if self.state_after_reading is not None:
                self.state_after_reading = digest(dataset_state(self.dataset))
            yield batch

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self._wrapper and (wrapper := self._wrapper()) is not None:
            wrapper.iteration = state["epoch"]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_wrapper": None}


def prepare(accelerator: Any, *objects: Any) -> Any:
    """`accelerator.prepare(*objects)`, except that a loader with `shard=` is an error."""
    for each in objects:
        if isinstance(each, DataLoader):
            refuse_shard(each._extras.shard)
    return accelerator.prepare(*objects)


def skip_first_batches(loader: data.DataLoader[Any], count: int) -> Any:
    """The same as `accelerate.skip_first_batches`."""
    import accelerate

    return accelerate.skip_first_batches(loader, count)


def rebuild(given: Any, build: Callable[[Any], Any]) -> Any:
    """What Accelerate's `build` makes of a Stoker loader, prepared or not, with Stoker's inside."""
    loader, wrapper = inner_loader(given), wrapper_in(given)
    options, schedule = options_of(loader), loader._schedule
    if loader is not given:
        wrapper.base_dataloader = _for_accelerate(loader)
        try:
            built = build(given)
        finally:
            wrapper.base_dataloader = loader
    elif schedule.was_loaded:
        raise ValueError(
            "Accelerate builds a new loader from this one, which would lose the state that it was "
            "given. Call load_state_dict on the loader that prepare returns."
        )
    else:
        built = build(_for_accelerate(loader))
    if hasattr(wrapper_in(built), "iteration"):
        if inner_loader(built) is built:
            message = (
                "This version of Accelerate has built torch's loader in the place of Stoker's, "
                "without Stoker's own arguments. Upgrade to Accelerate 1.0 or later."
            )
            warn(message)
            return built
        if options["shard"]:
            message = f"{_SHARDED_TWICE} So it has no effect, and can be left out."
            warn(message)
        built = take_over(built, options | {"shard": None})
        # Older versions of Accelerate start again from epoch 0 when they skip batches.
        count = wrapper_in(built).iteration = getattr(wrapper, "iteration", 0)
        if schedule.progress is None and (
            loader is given or vars(loader).get("_iteration") == count
        ):
            # This number was set before the loader was prepared, and the wrapper does not know it.
            inner = inner_loader(built)
            inner._schedule.set_epoch(schedule.next_epoch)
            inner._iteration = count
        return built
    # Batches are being skipped in a loader that was never prepared, so nothing counts its epochs.
    if options["shard"]:
        raise ValueError(
            "skip_first_batches cannot count one rank's batches under shard=. Resume with the "
            "loader's state_dict() and load_state_dict() instead."
        )
    built = take_over(built, options)
    inner_loader(built)._schedule.set_epoch(schedule.next_epoch)
    return built


def options_of(loader: DataLoader[Any]) -> dict[str, Any]:
    names = ("num_workers", *_FOR_WORKERS)
    return {name: getattr(loader, name) for name in names} | loader._extras._asdict()


def refuse_shard(shard: str | None) -> None:
    if shard:
        raise ValueError(f"{_SHARDED_TWICE} Leave it out.")


def take_over(built: Any, options: Mapping[str, Any]) -> Any:
    """Replace the torch loader that Accelerate has built by a Stoker loader with `options`."""
    wrapper, base = wrapper_in(built), inner_loader(built)
    arguments = {name: getattr(base, name) for name in (*_COPIED, *_FOR_WORKERS)}
    if isinstance(base.dataset, data.IterableDataset):
        arguments.update(batch_size=base.batch_size, drop_last=base.drop_last)
    elif base.batch_sampler is not None:
        arguments["batch_sampler"] = base.batch_sampler
    else:
        arguments.update(batch_size=None, sampler=base.sampler)
    inner = _InnerLoader(base.dataset, **{**arguments, "num_workers": base.num_workers, **options})
    # Accelerate and the Trainer read these from the loader that was made for them.
    vars(inner).update(sampler=base.sampler, batch_size=base.batch_size, drop_last=base.drop_last)
    if base is built:
        return inner
    wrapper.base_dataloader = inner
    if hasattr(wrapper, "iteration"):
        inner._wrapper = weakref.ref(wrapper)
        WrapperMethods(wrapper).install()
    wrapper.dl_state_dict = None if is_disabled() else inner.state_dict()
    return built


def _for_accelerate(loader: DataLoader[Any]) -> data.DataLoader[Any]:
    """A loader of torch's with the same attributes."""
    torchs: data.DataLoader[Any] = object.__new__(data.DataLoader)
    own = {name: value for name, value in vars(loader).items() if name not in Extras._fields}
    vars(torchs).update(own, num_workers=int(loader.num_workers))
    if not torchs.num_workers:
        vars(torchs).update(_FOR_WORKERS)
    return torchs


_Wrapped = _InnerLoader  # its name in the pickles of version 0.1.0
