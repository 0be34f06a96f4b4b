"""`STOKER_DISABLE=1`: torch's own iterator, with what can be kept of Stoker's arguments."""

import copy
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data

from stoker.notices import warn
from stoker.run.device.delivery import Delivery, Transfer
from stoker.run.device.devices import device_to_pin_for

REASON = "STOKER_DISABLE=1, so torch's own iterator loads the batches"


def is_disabled() -> bool:
    return os.environ.get("STOKER_DISABLE", "").lower() not in ("", "0", "false", "no")


def warn_ignored(what: str) -> None:
    warn(f"STOKER_DISABLE=1 is set, so {what}.")


def torch_iterator(loader: Any) -> Iterator[Any]:
    """As `iter()` of torch's loader, which keeps the iterator of persistent workers."""
    if not loader.num_workers:
        if loader.timeout and repr(loader.num_workers) == "auto":
            loader = copy.copy(loader)
            loader.timeout = 0
    elif loader.persistent_workers:
        if loader._assigned_iterator is None:
            loader._assigned_iterator = data.DataLoader._get_iterator(loader)
        else:
            loader._assigned_iterator._reset(loader)
        return loader._assigned_iterator  # type: ignore[no-any-return]
    return data.DataLoader._get_iterator(loader)


class TorchIteratorWrapper:
    """Moves the batches of torch's iterator to the device, and calls `batch_transform`."""

    def __init__(
        self, batches: Any, device: torch.device | None, transform: Callable[[Any], Any] | None
    ) -> None:
        self._batches, self._transform = batches, transform
        self._delivery = Delivery(device, device_to_pin_for(device, pin=False))

    def __iter__(self) -> "TorchIteratorWrapper":
        return self

    def __next__(self) -> Any:
        self._delivery.wait_for_room()
        batch = Transfer(self._delivery, next(self._batches)).begin().finish()
        return batch if self._transform is None else self._transform(batch)

    def __len__(self) -> int:
        return len(self._batches)
