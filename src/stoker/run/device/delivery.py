"""Pins batches, or copies them to a device, one batch ahead of the step where it can."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from stoker.adapters.torch import pin_memory
from stoker.kernels.intraop import keep_this_thread_single
from stoker.ops.image.lookup import EncodedTensor
from stoker.run.device import devices
from stoker.run.device.nested import map_leaves

# Gives the batch, on the thread and the stream that will use it.
Finish = Callable[[], Any]

# The loop may be ahead of the device by this many batches or this many bytes, whichever is more.
_QUEUED_BATCHES, _QUEUED_BYTES = 2, 128 << 20
# Small batches share one event, as each takes microseconds to record.
_MARK_BYTES = 8 << 20


class Delivery:
    """What a loader keeps for one setting of `device` and `pin_memory`."""

    def __init__(self, device: torch.device | None, pin: bool) -> None:
        self.setting = (device, pin)
        self.device = device
        self.is_remote = device is not None and devices.is_remote(device)
        self._module: Any = None
        if device and devices.has_streams(device):
            self._module = getattr(torch, device.type)
            self._stream = devices.copy_stream(device)
        # Events that the device passes as it gets to a batch, each with the bytes sent up to it.
        self._queued: deque[tuple[Any, int]] = deque()
        self._queued_bytes = self._unmarked_bytes = 0
        self.pins = self._module is not None or (pin and not self.is_remote)
        self._index = device.index if device and self._module else None
        if self.pins:
            # Now, or the tuner would take CUDA's start for the Dataset's doing.
            devices.Pinned().empty((1,), torch.uint8)
            self._index = (
                torch.accelerator.current_device_index() if not self._module else self._index
            )

    @property
    def gains_from_prefetching(self) -> bool:
        return self.pins or self.is_remote

    def prepare_thread(self) -> None:
        keep_this_thread_single()
        if self._index is not None:
            torch.accelerator.set_device_index(self._index)

    def begin(self, batch: Any) -> Finish:
        """Any thread may call this. It runs none of the user's code but `pin_memory` methods."""
        if not self._module:
            return partial(self._arrive, pin_memory(batch) if self.pins else batch)
        sent: list[torch.Tensor] = []
        with self._module.stream(self._stream):
            batch = map_leaves(partial(self._send, sent), batch)
            copied = self._stream.record_event()
        return partial(self._wait_for, copied, batch, sent)

    def wait_for_room(self) -> None:
        """Wait for the device if the loop is far ahead of it, as each queued batch holds memory."""
        queued = self._queued
        while len(queued) > _QUEUED_BATCHES and self._queued_bytes > _QUEUED_BYTES:
            reached, size = queued.popleft()
            self._queued_bytes -= size
            reached.synchronize()

    def _send(self, sent: list[torch.Tensor], leaf: Any) -> Any:
        if type(leaf) is EncodedTensor:
            return EncodedTensor(self._send(sent, leaf.codes), leaf.table)
        plain = type(leaf) is torch.Tensor and leaf.is_cpu and leaf.layout == torch.strided
        if not plain or leaf.requires_grad or leaf.is_nested or leaf.is_quantized:
            return leaf
        if devices.Pinned.owns(leaf):
            moved = leaf.to(self.device, non_blocking=True)
        elif leaf.is_pinned():
            # The user's own buffer, which may be written again as soon as this returns.
            moved = leaf.to(self.device)
        else:
            # A copy from pageable memory would block, and from a lease could outlive it.
            moved = _pinned_copy(leaf).to(self.device, non_blocking=True)
        sent.append(moved)
        return moved

    def _wait_for(self, copied: Any, batch: Any, sent: list[torch.Tensor]) -> Any:
        stream = self._module.current_stream(self.device)
        stream.wait_event(copied)
        for tensor in sent:
            # Or the side stream could write the next batch here while the step still reads it.
            tensor.record_stream(stream)
            self._unmarked_bytes += tensor.nbytes
        if self._unmarked_bytes >= _MARK_BYTES:
            self._queued.append((stream.record_event(), self._unmarked_bytes))
            self._queued_bytes += self._unmarked_bytes
            self._unmarked_bytes = 0
        return self._arrive(batch)

    def _arrive(self, batch: Any) -> Any:
        return batch if self.device is None else map_leaves(self._place, batch)

    def _place(self, leaf: Any) -> Any:
        if type(leaf) is EncodedTensor:
            return leaf.table.apply(leaf.codes.to(self.device))
        moved = leaf.to(self.device)
        # Some classes move themselves in place.
        return leaf if moved is None else moved


def _pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Laid out as `.to(device)` would lay it out. `.pin_memory()` refuses an expanded tensor."""
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


class DevicePrefetcher:
    """One epoch's hand-overs. A batch that is ready early begins its way on a thread."""

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._thread: ThreadPoolExecutor | None = None
        self._early: tuple[Any, Future[Finish]] | None = None
        self.wait_for_room = delivery.wait_for_room

    def deliver(self, batch: Any, peek: Callable[[], tuple[Any] | None]) -> Any:
        delivery, early, self._early = self._delivery, self._early, None
        finish = early[1].result() if early and early[0] is batch else delivery.begin(batch)
        batch = finish()
        if delivery.gains_from_prefetching and (following := peek()):
            self._thread = self._thread or ThreadPoolExecutor(
                1, "stoker-transfer", delivery.prepare_thread
            )
            self._early = (following[0], self._thread.submit(delivery.begin, following[0]))
        return batch

    def close(self) -> None:
        self._early = None
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)
