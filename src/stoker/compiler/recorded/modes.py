"""The settings of this thread and process that any operation may depend on."""

import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.adapters.torch import global_hook_count, print_options
from stoker.cache.facts import library_of


class Modes(NamedTuple):
    """Those that a sample may change for a few of its lines."""

    float_errors: Any  # as `np.geterr` gives them
    dtype: torch.dtype
    is_inference: bool
    autocast: torch.dtype | None

    @staticmethod
    def now() -> "Modes":
        return Modes(*_read_modes())

    def hold(self) -> bool:
        return _read_modes() == self

    @contextmanager
    def applied(self) -> Iterator[None]:
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            with (
                np.errstate(**self.float_errors),
                torch.inference_mode(self.is_inference),
                torch.autocast("cpu", self.autocast, enabled=self.autocast is not None),
            ):
                yield
        finally:
            torch.set_default_dtype(dtype)


def _read_modes() -> tuple[Any, ...]:
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    return np.geterr(), torch.get_default_dtype(), torch.is_inference_mode_enabled(), autocast


def process_facts() -> str:
    """They go into keys. A sample may format an array, so the print options count too."""
    errors, *modes = _read_modes()
    printing = (*np.get_printoptions().values(), *print_options())
    return _machine() + ascii((*errors.values(), *modes, global_hook_count(), *printing))


@cache
def _machine() -> str:
    versions = (library_of("stoker"), sys.version_info[:2], np.__version__, torch.__version__)
    return ascii((*versions, platform.machine(), torch.backends.cpu.get_cpu_capability()))
