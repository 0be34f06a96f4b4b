"""Python imports this at the start of every process under `stoker run`, children included."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    # The script may start a Python of another environment.
    if sys.version_info[:2] >= (3, 10) and find_spec("stoker"):
        from stoker.imports import after_import

        after_import("torch", lambda: import_module("stoker.cli.replace").install())
    # This file hides the system's own.
    ours = sys.modules.pop("sitecustomize")
    try:
        if find_spec("sitecustomize"):
            import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _start()
