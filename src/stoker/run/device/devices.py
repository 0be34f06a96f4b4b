"""Which devices there are, and memory that they can copy from while the host goes on."""

from functools import cache
from typing import Any

import torch

from stoker.memory.leases import Allocator
from stoker.notices import warn

_OWNED = "made_by_stoker"


class Pinned(Allocator):
    """torch's pool reuses a block only after every copy from it has ended, whoever began it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def device_selected(self) -> Any:
        """A context for each use of pinned memory. A new thread is on GPU 0, and would start it."""
        return module_of(self.device).device(self.device.index)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        with self.device_selected():
            tensor = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
        vars(tensor.untyped_storage())[_OWNED] = True
        return tensor

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Laid out as `.to(device)` would lay it out. `.pin_memory()` refuses an expanded one."""
        with self.device_selected():
            return torch.empty_like(tensor, pin_memory=True).copy_(tensor)

    @staticmethod
    def owns(tensor: torch.Tensor) -> bool:
        """Whether the tensor lies in memory from `empty`, which was made for one batch."""
        return _OWNED in vars(tensor.untyped_storage())


class AllocationSpans:
    """A context for the code that allocates on a device for a transfer, on any thread."""

    def __init__(self) -> None:
        self.begun = self.ended = 0

    def __enter__(self) -> None:
        self.begun += 1

    def __exit__(self, *_: object) -> None:
        self.ended += 1


allocating = AllocationSpans()


def pinned_size(size: int) -> int:
    """torch's pool rounds each block up to a power of two."""
    return 1 << (size - 1).bit_length() if size else 0


def bytes_held_by(tensor: torch.Tensor) -> int:
    size = tensor.numel() * tensor.element_size()
    is_pinned = type(tensor) is torch.Tensor and can_send(tensor) and Pinned.owns(tensor)
    return pinned_size(size) if is_pinned else size


def can_send(tensor: torch.Tensor) -> bool:
    """Whether a copy of its bytes is all that `.to(device)` would make."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and tensor.is_cpu and not tensor.requires_grad


def module_of(device: torch.device) -> Any:
    return getattr(torch, device.type)


@cache
def copy_stream(device: torch.device) -> Any:
    """Freed memory is reused only by the stream that allocated it, so all loaders share one."""
    return module_of(device).Stream(device)


def is_remote(device: torch.device) -> bool:
    """Whether batches have to be copied to get there."""
    return device.type != "cpu"


def has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def device_for(name: Any) -> torch.device:
    """The device that `device=` means now. Without an index, that is the current one."""
    try:
        device = torch.device(f"cuda:{name}" if type(name) is int else name)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'device should be a torch.device or a name such as "cuda:0", but got {name!r}'
        ) from None
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    module: Any = getattr(torch, device.type, None)
    count = module.device_count() if hasattr(module, "device_count") else 0
    if (device.index or 0) >= count:
        raise RuntimeError(
            f"device={name!r} is not there: torch {torch.__version__} sees {count} {device.type} "
            "devices. Check the driver and CUDA_VISIBLE_DEVICES, or leave out device=."
        )
    return device


def with_index(device: torch.device) -> torch.device:
    if device.index is not None or not has_streams(device):
        return device
    return torch.device(device.type, module_of(device).current_device())


def device_to_pin_for(device: torch.device | None, pin: bool) -> torch.device | None:
    """From `device=` and `pin_memory=`. None if nothing is pinned."""
    if device and is_remote(device):
        return device if has_streams(device) else None
    accelerator = torch.accelerator.current_accelerator() if pin else None
    return accelerator and torch.device(accelerator.type, torch.accelerator.current_device_index())


def can_pin() -> bool:
    if not torch.accelerator.is_available():
        problem = "no accelerator is found"
    elif getattr(torch.accelerator.current_accelerator(), "type", None) == "mps":
        problem = "not supported on MPS"
    else:
        return True
    message = f"'pin_memory' argument is set as true but {problem}, so memory won't be pinned."
    warn(message, UserWarning)
    return False
