"""Pins batches, or copies them to a device, one batch ahead of the step where it can."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from stoker.plan.coded import Coded
from stoker.plan.intraop import keep_this_thread_single
from stoker.run import devices
from stoker.run.nested import map_leaves

# Gives the batch, on the thread and the stream that will use it.
Finish = Callable[[], Any]
# A tensor, which is kept so that its id stays its own, and its copy on the device.
Sent = dict[int, tuple[torch.Tensor, torch.Tensor]]


class Delivery:
    """What a loader keeps for one setting of `device` and `pin_memory`."""

    def __init__(self, device: torch.device | None, pin: bool) -> None:
        self.setting = (device, pin)
        self.device = device
        self.is_remote = device is not None and devices.is_remote(device)
        self._module: Any = None
        if device and devices.has_streams(device):
            self._module = getattr(torch, device.type)
            # Memory that is freed goes back to its stream's pool, so the stream must last.
            self._stream = self._module.Stream(device)
        self.pins = self._module is not None or (pin and not self.is_remote)
        self._index = device.index if device and self._module else None
        if self.pins:
            # Now, or the tuner would take CUDA's start for the Dataset's doing.
            devices.Pinned().empty((1,), torch.uint8)
            self._index = (
                torch.accelerator.current_device_index() if not self._module else self._index
            )

    @property
    def gains_from_a_lead(self) -> bool:
        return self.pins or self.is_remote

    def prepare_thread(self) -> None:
        keep_this_thread_single()
        if self._index is not None:
            torch.accelerator.set_device_index(self._index)

    def begin(self, batch: Any) -> Finish:
        """Any thread may call this. It runs none of the user's code but `pin_memory` methods."""
        if not self._module:
            return partial(self._arrive, pin_memory(batch) if self.pins else batch, {})
        sent: Sent = {}
        with self._module.stream(self._stream):
            map_leaves(partial(self._send, sent), batch)
            event = self._stream.record_event()
        return partial(self._wait_for, event, batch, sent)

    def _send(self, sent: Sent, leaf: Any) -> Any:
        tensor = leaf.codes if type(leaf) is Coded else leaf
        plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
        if plain and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized):
            # A copy from pageable memory would block, and from a lease could outlive it.
            staged = tensor if tensor.is_pinned() else _pinned_copy(tensor)
            sent[id(tensor)] = tensor, staged.to(self.device, non_blocking=True)
        return leaf

    def _wait_for(self, event: Any, batch: Any, sent: Sent) -> Any:
        stream = self._module.current_stream(self.device)
        stream.wait_event(event)
        for _, tensor in sent.values():
            # Or the side stream could write the next batch here while the step still reads it.
            tensor.record_stream(stream)
        return self._arrive(batch, sent)

    def _arrive(self, batch: Any, sent: Sent) -> Any:
        def place(leaf: Any) -> Any:
            if type(leaf) is Coded:
                return leaf.table.apply(place(leaf.codes))
            moved = sent[id(leaf)][1] if id(leaf) in sent else leaf.to(self.device)
            # Some classes move themselves in place.
            return leaf if moved is None else moved

        return batch if self.device is None else map_leaves(place, batch)


def _pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Laid out as `.to(device)` would lay it out. `.pin_memory()` refuses an expanded tensor."""
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


class Lead:
    """One epoch's hand-overs. A batch that is ready early begins its way on a thread."""

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._thread: ThreadPoolExecutor | None = None
        self._early: tuple[Any, Future[Finish]] | None = None

    def deliver(self, batch: Any, peek: Callable[[], tuple[Any] | None]) -> Any:
        delivery, early, self._early = self._delivery, self._early, None
        finish = early[1].result() if early and early[0] is batch else delivery.begin(batch)
        batch = finish()
        if delivery.gains_from_a_lead and (following := peek()):
            self._thread = self._thread or ThreadPoolExecutor(
                1, "stoker-transfer", delivery.prepare_thread
            )
            self._early = (following[0], self._thread.submit(delivery.begin, following[0]))
        return batch

    def close(self) -> None:
        self._early = None
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)
