"""Which devices there are, and memory that they can copy from while the host goes on."""

import warnings
from functools import cache
from typing import Any

import torch

from stoker.memory.leases import Allocator

_OWNED = "made_by_stoker"


class Pinned(Allocator):
    """torch's pool reuses a block only after every copy from it has ended, whoever began it."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
        vars(tensor.untyped_storage())[_OWNED] = True
        return tensor

    @staticmethod
    def owns(tensor: torch.Tensor) -> bool:
        """Whether the tensor lies in memory from `empty`, which was made for one batch."""
        return _OWNED in vars(tensor.untyped_storage())


@cache
def copy_stream(device: torch.device) -> Any:
    """Freed memory is reused only by the stream that allocated it, so all loaders share one."""
    return getattr(torch, device.type).Stream(device)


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
    return torch.device(device.type, getattr(torch, device.type).current_device())


def can_pin() -> bool:
    if not torch.accelerator.is_available():
        problem = "no accelerator is found"
    elif getattr(torch.accelerator.current_accelerator(), "type", None) == "mps":
        problem = "not supported on MPS"
    else:
        return True
    message = f"'pin_memory' argument is set as true but {problem}, so memory won't be pinned."
    warnings.warn(message, stacklevel=4)
    return False
