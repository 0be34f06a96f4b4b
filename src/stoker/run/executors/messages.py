"""What the loader and its worker processes say to each other."""

import signal
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker.compiler.spot_check import SpotCheck
from stoker.errors import add_note
from stoker.memory.arena import Block, SharedMapping
from stoker.order.tasks import Task
from stoker.plan.errors import Skipped
from stoker.plan.plain import Work
from stoker.run.executors.environment import Environment
from stoker.run.executors.jobs import Mode, Status
from stoker.run.executors.processes.descriptors import Opened
from stoker.run.executors.transport import Packer, Parcel
from stoker.run.timing import Cost
from stoker.state.proxies import ContainerProxies

# Sent to a worker that hangs, it prints its stack to its connection.
STACK_SIGNAL = getattr(signal, "SIGURG", None)
# On the board, in place of a position.
IDLE = -2
# The board's last entry: orders up to this serial number are not wanted any more.
ABANDONED = -1


_NATIVE_FIELDS = (
    "errno",
    "strerror",
    "filename",
    "code",
    "encoding",
    "object",
    "start",
    "end",
    "reason",
)


@dataclass
class Setup:
    """All that a worker is told at its start."""

    work: Work
    mapping: SharedMapping
    board: Block  # one int64 for each worker: the position that it is loading
    count: int
    base_seed: int
    init: Callable[[int], None] | None
    auto: bool  # the user did not ask for workers, so they must make no difference
    stream: bool
    drop_last: bool
    spot_check: SpotCheck  # so that a worker does not repeat its first checks
    classes: list[type] = field(default_factory=list)
    foreign: dict[int, Opened] = field(default_factory=dict)  # inherited descriptors to let go of
    proxies: ContainerProxies | None = None
    ambient: Environment | None = None


class Order(NamedTuple):
    serial: int
    mode: Mode
    task: Task
    block: Block | None
    loaded: tuple[Parcel, ...] = ()  # for JOIN
    omit: frozenset[int] = frozenset()  # positions that crash
    unprotected: bool = False
    stream: tuple[int, int] = (0, 0)  # which pass over the stream, and its base seed
    place: dict[str, Any] | None = None  # where this worker's stream or generators resume


class Reply(NamedTuple):
    status: Status
    content: Any  # a Parcel for DONE and RAISED
    cost: Cost = Cost()
    skipped: tuple[Skipped, ...] = ()
    lookups: tuple[int, int] = (0, 0)  # the cache's hits and misses
    place: dict[str, Any] | None = None  # after this batch: in a stream, or in torch's draws
    notices: tuple[tuple[str, str], ...] = ()
    reseeded: dict[str, int] | None = None  # what worker_init_fn reseeded, with a digest of each


def pack_error(packer: Packer, error: BaseException, worker: int) -> Parcel:
    """Send the class, arguments and attributes apart, as few exceptions can be unpickled."""
    stack = "".join(traceback.format_exception(error)).rstrip()
    said = set(getattr(error, "__notes__", ()))
    stack = "\n".join(line for line in stack.splitlines() if line not in said)
    add_note(error, f"In worker process {worker}:\n{stack}")
    notes = {"__notes__": getattr(error, "__notes__", [])}
    fields = {name: getattr(error, name) for name in _NATIVE_FIELDS if hasattr(error, name)}
    for state in (error.args, {**fields, **vars(error)}), ((str(error),), notes):
        try:
            return packer.pack((type(error), *state))
        except Exception:
            continue
    return packer.pack((RuntimeError, (stack,), {}))


def rebuild_error(
    cls: Any, arguments: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    native = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = native.__new__(cls, *arguments)
    error.args = arguments
    for note in attributes.pop("__notes__", ()):
        add_note(error, note)
    for name, value in attributes.items():
        if name not in _NATIVE_FIELDS or not hasattr(native, name):
            vars(error)[name] = value
        elif value is not None:
            setattr(error, name, value)
    return error
