"""Loads compiled kernels as C functions, and has the missing ones compiled in the background."""

import atexit
import ctypes
import os
import platform
import subprocess
import sys
import tempfile
import threading
import time
from array import array
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import IO, Any

from stoker.kernels import store
from stoker.kernels.layout import GROUPS

_RECHECK_SECONDS = 0.05


class Build:
    """Some files in the kernel store. A process of `build.py` makes those that are missing."""

    may_compile = True

    def __init__(self, names: Collection[str], *arguments: str) -> None:
        """`arguments` tell the builder what to make."""
        self._names, self._arguments = names, arguments
        self.loaded = False
        self.failure: str | None = None
        self._builder: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None
        self._checked = -_RECHECK_SECONDS
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def ready(self) -> bool:
        """Whether the files are loaded. If not, they are on their way or `failure` is set."""
        if self.loaded or self.failure or time.monotonic() - self._checked < _RECHECK_SECONDS:
            return self.loaded
        with self._lock:
            try:
                self._advance()
            except (OSError, ImportError, RuntimeError) as error:
                self.failure = f"{type(error).__name__}: {error}"
            self._checked = time.monotonic()
        return self.loaded

    def wait(self) -> bool:
        """Block until they are ready or have failed."""
        if not self.ready() and self._builder:
            self._builder[0].wait()
        self._checked = -_RECHECK_SECONDS
        return self.ready()

    @property
    def asked_for(self) -> bool:
        return self._checked > 0

    def _advance(self) -> None:
        if self.loaded or (self._builder and self._builder[0].poll() is None):
            return
        codes = {name: store.read(store.folder(), name) for name in self._names}
        log = self._end_builder()
        if None not in codes.values():
            self.load(codes)
            self.loaded = True
        elif log is not None:
            raise RuntimeError(f"the compiler stopped: {log}")
        elif self.may_compile:
            self._start_builder()

    def load(self, codes: dict[str, Any]) -> None:
        """Take in the files' contents, by name."""
        raise NotImplementedError

    def _start_builder(self) -> None:
        # The user's Numba settings, such as NUMBA_DISABLE_JIT, are meant for the user's code.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
        home = str(Path(__file__).parents[2])
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*sys.path[1:], home]))
        log = tempfile.TemporaryFile()  # noqa: SIM115
        arguments = (str(os.getpid()), str(store.folder()), *self._arguments)
        process = subprocess.Popen(
            [sys.executable, "-m", "stoker.kernels.build", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=store.folder(),
            env=environment,
            # Ctrl-C is not meant for it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self._builder = (process, log)
        atexit.register(self._end_builder)

    def _end_builder(self) -> str | None:
        """Stop the builder if one was started, and return its last line."""
        if self._builder is None:
            return None
        (process, log), self._builder = self._builder, None
        with process, log:
            process.kill()
            log.seek(0)
            return log.read().decode(errors="replace").strip().rpartition("\n")[2]

    def _after_fork(self) -> None:
        self._builder, self._lock = None, threading.Lock()


class Kernels(Build):
    """C functions of addresses and int64s, which release the GIL. `wrappers` calls them."""

    dispatch: Callable[..., int]
    gather: Callable[..., int]
    draws: Callable[..., int]
    mt19937: Callable[..., int]
    pixels: Callable[..., int]
    render: Callable[..., int]
    resize_plane: Callable[..., int]
    stamps: Callable[..., int]
    contents: Callable[..., int]

    def __init__(self, group: str) -> None:
        super().__init__(GROUPS[group], group)
        self._arities = GROUPS[group]
        self.addresses: dict[str, int] = {}

    @property
    def has_fma(self) -> bool:
        on_arm = platform.machine().lower() in ("aarch64", "arm64")
        return on_arm or "+fma" in store.processor()[1].split(",")

    def load(self, codes: dict[str, Any]) -> None:
        import llvmlite.binding as llvm

        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), store.target_machine())
        for code in codes.values():
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        for path, arity in self._arities.items():
            name = path.partition(".")[2]
            address = self.addresses[name] = self._engine.get_function_address(store.symbol(path))
            if not address:
                raise RuntimeError(f"kernel {name} did not link")
            prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * arity)
            setattr(self, name, prototype(address))


def function_table(library: ctypes.CDLL, names: Sequence[str]) -> "array[int]":
    return array("q", [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names])


kernels, photo_kernels = Kernels("arrays"), Kernels("photos")


def all_ready() -> bool:
    return kernels.ready() & photo_kernels.ready()
