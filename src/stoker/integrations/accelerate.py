"""Accelerate wraps a torch loader that it builds itself. This swaps in one of Stoker's."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch.utils import data

from stoker.arguments import Extras
from stoker.loader import DataLoader

# Accelerate reads "auto" as 0 workers, and torch then refuses any values but these.
_FOR_WORKERS = {
    "prefetch_factor": None,
    "persistent_workers": False,
    "multiprocessing_context": None,
    "timeout": 0,
}
_COPIED = ("collate_fn", "pin_memory", "worker_init_fn", "generator", "in_order")


class _InnerLoader(DataLoader[Any]):
    """Takes its epoch number from Accelerate's wrapper, which tells it only to samplers."""

    _wrapper: "weakref.ref[Any] | None" = None
    _iteration: int | None = None

    def __iter__(self) -> Any:
        if self._wrapper and (wrapper := self._wrapper()) is not None:
            # The wrapper does not count an epoch that the loop broke off, but Stoker does. So its
            # number is taken only when the user has changed it.
            last, progress = self._iteration, self._schedule.progress
            if last is None or wrapper.iteration != last + bool(progress and progress.complete):
                self._schedule.set_epoch(wrapper.iteration)
            self._iteration = wrapper.iteration
        return super().__iter__()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self._wrapper and (wrapper := self._wrapper()) is not None:
            wrapper.iteration, wrapper.dl_state_dict = state["epoch"], self.state_dict()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_wrapper": None}


def prepare(accelerator: Any, *objects: Any) -> Any:
    """`accelerator.prepare(*objects)`, in which Stoker's loaders stay Stoker's."""
    loaders = {n: each for n, each in enumerate(objects) if _is_unprepared(each)}
    if any(loader._schedule.was_loaded for loader in loaders.values()):
        raise ValueError(
            "prepare would lose the state that this loader was given. Call load_state_dict on "
            "the loader that prepare returns."
        )
    given = [_for_accelerate(each) if n in loaders else each for n, each in enumerate(objects)]
    prepared = accelerator.prepare(*given)
    for number, loader in loaders.items():
        take_over(prepared if len(objects) == 1 else prepared[number], options_of(loader))
    return prepared


def skip_first_batches(loader: data.DataLoader[Any], count: int) -> Any:
    """`accelerate.skip_first_batches`, for a loader that `prepare` has given."""
    from accelerate import skip_first_batches as skip

    inner = getattr(loader, "base_dataloader", None)
    if not isinstance(inner, _InnerLoader):
        raise TypeError(
            "skip_first_batches takes a loader that stoker.integrations.prepare has given, but "
            f"got a {type(loader).__name__}."
        )
    loader.base_dataloader = _for_accelerate(inner)
    try:
        rest = skip(loader, count)
    finally:
        loader.base_dataloader = inner
    return take_over(rest, options_of(inner))


def options_of(loader: DataLoader[Any]) -> dict[str, Any]:
    names = ("num_workers", *_FOR_WORKERS)
    return {name: getattr(loader, name) for name in names} | loader._extras._asdict()


def take_over(prepared: Any, options: Mapping[str, Any]) -> Any:
    """Put a Stoker loader with `options` inside a prepared one."""
    if options.get("shard"):
        raise ValueError(
            "shard= would split the data a second time: Accelerate already gives each rank its "
            "share. Leave it out."
        )
    # Under XLA there is one more wrapper.
    wrapper = vars(prepared).get("_loader", prepared)
    base = wrapper.base_dataloader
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
    inner._wrapper = weakref.ref(wrapper)
    wrapper.base_dataloader, wrapper.dl_state_dict = inner, inner.state_dict()
    return prepared


def _is_unprepared(value: object) -> bool:
    # A prepared loader claims the class of the one inside it.
    return issubclass(type(value), DataLoader)


def _for_accelerate(loader: DataLoader[Any]) -> data.DataLoader[Any]:
    """A loader of torch's with the same attributes."""
    torchs: data.DataLoader[Any] = object.__new__(data.DataLoader)
    own = {name: value for name, value in vars(loader).items() if name not in Extras._fields}
    vars(torchs).update(own, num_workers=int(loader.num_workers))
    if not torchs.num_workers:
        vars(torchs).update(_FOR_WORKERS)
    return torchs


_Wrapped = _InnerLoader  # its name in the pickles of version 0.1.0
