"""The folder that Stoker keeps its own files in, and how to install its extras."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def cache_home() -> Path:
    if chosen := os.environ.get("STOKER_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stoker"


def remember_directory(directory: Path) -> None:
    """Note a disk cache's place, so that `stoker cache` finds it."""
    path = os.fsencode(directory)
    with suppress(OSError, RuntimeError):
        folder = cache_home() / "directories"
        folder.mkdir(parents=True, exist_ok=True)
        note = folder / hashlib.sha256(path).hexdigest()[:16]
        if not note.exists():
            note.write_bytes(path)


def remembered_directories() -> list[Path]:
    notes = cache_home().glob("directories/*")
    return sorted(Path(os.fsdecode(path)) for note in notes if (path := note.read_bytes()))


def how_to_install(extra: str) -> str:
    return f'Install it with pip install "/path/to/stoker[{extra}]", or from Stoker\'s git URL.'
