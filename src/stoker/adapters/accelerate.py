"""Accelerate's wrappers around a loader, and its functions that build a new one."""

import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

MODULE = "accelerate.data_loader"
# Each reads the attributes of the loader that it is given, and builds torch's loader from them.
_REBUILDERS = ("prepare_data_loader", "skip_first_batches")


def wrapper_in(prepared: Any) -> Any:
    """The object that holds the loader. Under XLA there is one more wrapper around it."""
    inner = getattr(prepared, "__dict__", {}).get("_loader")
    return inner if "base_dataloader" in getattr(inner, "__dict__", ()) else prepared


def inner_loader(loader: Any) -> Any:
    """The DataLoader inside one that Accelerate has prepared, or else `loader` itself."""
    return getattr(wrapper_in(loader), "__dict__", {}).get("base_dataloader", loader)


def batches_a_step(wrapper: Any) -> int:
    """How many of the loader's batches the wrapper reads for each that it gives."""
    # Only the wrapper that loads on rank 0 for all ranks has these attributes.
    own = vars(wrapper)
    reads_for_all = "split_batches" in own and not (own["split_batches"] or own.get("submesh_tp"))
    return int(wrapper.state.num_processes) if reads_for_all else 1


def intercept_rebuilding() -> None:
    """Have Accelerate leave the rebuilding of a loader to its `_stoker_rebuild`, if it has one.

    The functions are changed in place, as the Trainer and scripts have imported them by name.
    """
    for name in _REBUILDERS:
        function = getattr(sys.modules[MODULE], name)
        if not isinstance(function, FunctionType) or function.__closure__:
            # Another library has wrapped it, and such a wrapper cannot be given other code.
            setattr(sys.modules[MODULE], name, partial(_rebuild, function))
            continue
        original = FunctionType(function.__code__, function.__globals__, name)
        original.__defaults__ = function.__defaults__
        original.__kwdefaults__ = function.__kwdefaults__
        original.__annotations__ = function.__annotations__
        function.__code__, function.__defaults__ = _forward.__code__, None
        function.__kwdefaults__ = {"_to": partial(_rebuild, original)}
        vars(function)["__wrapped__"] = original


def _forward(*arguments: Any, _to: Callable[..., Any], **keywords: Any) -> Any:
    return _to(*arguments, **keywords)


def _rebuild(function: Any, /, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
    def build(loader: Any) -> Any:
        return function(loader, *arguments, **keywords)

    own = getattr(inner_loader(dataloader), "_stoker_rebuild", None)
    return own(dataloader, build) if own else build(dataloader)
