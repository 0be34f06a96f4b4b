"""The settings of this thread and process that any operation may depend on."""

import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.adapters.torch import dispatch_modes, function_modes, global_hook_count, print_options
from stoker.adapters.torchvision import keeps_tv_tensors
from stoker.cache.facts import library_of


class Modes(NamedTuple):
    """Those that a sample may change for a few of its lines."""

    float_errors: Any  # as `np.geterr` gives them
    dtype: torch.dtype
    is_inference: bool
    autocast: torch.dtype | None
    keeps_tv_tensors: bool
    torch_modes: int  # how many are active, such as `with torch.device(...)`

    @staticmethod
    def now() -> "Modes":
        return Modes(*_read_modes())

    def hold(self) -> bool:
        return _read_modes() == self

    @contextmanager
    def applied(self) -> Iterator[None]:
        now = Modes.now()
        with ExitStack() as stack:
            stack.callback(torch.set_default_dtype, now.dtype)
            torch.set_default_dtype(self.dtype)
            stack.enter_context(np.errstate(**self.float_errors))
            stack.enter_context(torch.inference_mode(self.is_inference))
            is_cast = self.autocast is not None
            stack.enter_context(torch.autocast("cpu", self.autocast, enabled=is_cast))
            if now.keeps_tv_tensors != self.keeps_tv_tensors:
                choose = sys.modules["torchvision.tv_tensors"].set_return_type
                stack.enter_context(choose("TVTensor" if self.keeps_tv_tensors else "Tensor"))
            if now.torch_modes != self.torch_modes:
                stack.enter_context(torch.device("cpu"))
            yield


def _read_modes() -> tuple[Any, ...]:
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    first = (np.geterr(), torch.get_default_dtype(), torch.is_inference_mode_enabled(), autocast)
    return *first, keeps_tv_tensors(), function_modes() + dispatch_modes()


def process_facts() -> str:
    """They go into keys. A sample may format an array, so the print options count too."""
    errors, *modes = _read_modes()
    printing = (*np.get_printoptions().values(), *print_options())
    return _machine() + ascii((*errors.values(), *modes, global_hook_count(), *printing))


@cache
def _machine() -> str:
    versions = (library_of("stoker"), sys.version_info[:2], np.__version__, torch.__version__)
    return ascii((*versions, platform.machine(), torch.backends.cpu.get_cpu_capability()))
