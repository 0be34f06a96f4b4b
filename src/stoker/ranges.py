"""Labels Stoker's stages with ranges, which `torch.profiler` shows in its traces."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.autograd import profiler

from stoker.adapters.torch import may_be_profiling

_UNWATCHED = nullcontext()


def stage(name: str) -> AbstractContextManager[Any]:
    # A range costs as much as a small batch, even when nothing records it.
    if may_be_profiling():
        return profiler.record_function(f"stoker.{name}")
    return _UNWATCHED
