"""The internals of the wrappers that Accelerate puts around a loader."""

from typing import Any


def wrapper_in(prepared: Any) -> Any:
    """The object that holds the loader. Under XLA there is one more wrapper around it."""
    inner = getattr(prepared, "__dict__", {}).get("_loader")
    return inner if "base_dataloader" in getattr(inner, "__dict__", ()) else prepared


def inner_loader(loader: Any) -> Any:
    """The DataLoader inside one that Accelerate has prepared, or else `loader` itself."""
    return getattr(wrapper_in(loader), "__dict__", {}).get("base_dataloader", loader)
