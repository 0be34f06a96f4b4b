"""A drop-in PyTorch DataLoader that gives the same batches, faster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stoker import integrations, sources
    from stoker.cache.cache import Cache
    from stoker.compiler.recorded.decorator import cached
    from stoker.doctor.profiling import profile
    from stoker.doctor.verify import verify
    from stoker.loader import DataLoader
    from stoker.previews.report import preview

__all__ = [
    "Cache",
    "DataLoader",
    "cached",
    "integrations",
    "preview",
    "profile",
    "sources",
    "verify",
]
__version__ = "0.1.0"

_HOMES = {
    "DataLoader": "stoker.loader",
    "verify": "stoker.doctor.verify",
    "profile": "stoker.doctor.profiling",
    "preview": "stoker.previews.report",
    "Cache": "stoker.cache.cache",
    "cached": "stoker.compiler.recorded.decorator",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line and the kernel compiler start without importing torch.
    if name in ("integrations", "sources"):
        return import_module(f"stoker.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
