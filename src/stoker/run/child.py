"""One worker process, as the loader sees it."""

import os
import signal
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import psutil

from stoker.memory.arena import own_fork
from stoker.plan.intraop import OneThread
from stoker.run import launch
from stoker.run.jobs import Job, Part
from stoker.run.messages import STACK_SIGNAL, Setup

_GRACE_SECONDS = 1.0
# A longer order could fill the pipe of a busy worker while that worker waits to reply.
_MAX_QUEUED_BYTES = 48 * 1024
_FAULTS = (signal.SIGSEGV, getattr(signal, "SIGBUS", signal.SIGSEGV))


class Child:
    def __init__(self, context: Any, number: int, setup: Setup) -> None:
        self.number = number
        self.parts: deque[Part] = deque()
        self.kept_for: Job | None = None  # it stays free to collate this job
        self._sizes: deque[int] = deque()
        self._auto = setup.auto
        # A fork then has one thread in every library, without starting their pools anew.
        with OneThread(), own_fork():
            self._process, self.connection, self._lifeline = launch.start(context, number, setup)

    @property
    def is_idle(self) -> bool:
        return not (self.parts or self.kept_for)

    def has_room_for(self, order: bytes) -> bool:
        return not self.parts or sum(self._sizes) + len(order) <= _MAX_QUEUED_BYTES

    def send(self, part: Part, order: bytes) -> None:
        self.parts.append(part)
        self._sizes.append(len(order))
        # If it has died, the next poll finds that out.
        with suppress(OSError):
            self.connection.send_bytes(order)

    def answered(self) -> Part:
        self._sizes.popleft()
        return self.parts.popleft()

    def cause_of_death(self) -> tuple[str, bool]:
        """In words, and whether it may have been a write to a protected array."""
        self._process.join(_GRACE_SECONDS)
        code = self._process.exitcode or 0
        faulted = self._auto and code in _FAULTS
        with suppress(ValueError):
            return signal.Signals(code if faulted else -code).name, faulted
        return f"exit code {code}", False

    def stack(self) -> str:
        """Where it is now. It is of no more use afterwards."""
        if STACK_SIGNAL is None:
            return ""
        dumped = b""
        with suppress(OSError):
            os.kill(self._process.pid, STACK_SIGNAL)
            while self.connection.poll(0.1) and (
                more := os.read(self.connection.fileno(), 1 << 16)
            ):
                dumped += more
        return dumped[max(dumped.rfind(b"Stack ("), 0) :].decode(errors="replace")

    def _kill(self) -> None:
        """A sample may be waiting for a program that it started, which goes too."""
        started = []
        with suppress(psutil.Error):
            started = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for process in started:
            with suppress(psutil.Error):
                process.kill()

    @staticmethod
    def stop_all(children: Collection["Child"]) -> None:
        """Idle workers exit by themselves, and so flush their files. Busy ones are killed."""
        for child in children:
            if child.parts:
                child._kill()
            with suppress(OSError):
                child.connection.send_bytes(b"")
        deadline = time.monotonic() + _GRACE_SECONDS
        for child in children:
            child._process.join(max(deadline - time.monotonic(), 0))
            if child._process.exitcode is None:
                child._process.kill()
                child._process.join(_GRACE_SECONDS)
            child.connection.close()
            child._lifeline.close()
            with suppress(ValueError):
                child._process.close()
