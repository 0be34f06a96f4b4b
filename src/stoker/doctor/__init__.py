"""Tools that examine a loader."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stoker.doctor.report import Profile

__all__ = ["Profile"]


def __getattr__(name: str) -> Any:
    # Lazy, as every process under `stoker run` imports this package.
    if name != "Profile":
        raise AttributeError(f"module 'stoker.doctor' has no attribute {name!r}")
    from stoker.doctor.report import Profile

    return Profile
