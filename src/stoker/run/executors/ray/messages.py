"""What a loader and its actors say to each other."""

import enum
import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle

from stoker.cache.cache import Cache
from stoker.order.tasks import Task
from stoker.plan.errors import Skipped
from stoker.run.executors.jobs import Mode
from stoker.run.executors.transport import Parcel, unpack
from stoker.run.timing import Cost


class Terms(NamedTuple):
    """All that an actor is told along with a bundle."""

    number: int
    actors: int
    base_seed: int
    auto: bool
    cache: Cache | None
    cache_number: int


class Order(NamedTuple):
    serial: int
    epoch: int
    mode: Mode
    task: Task
    omit: frozenset[int]  # positions that crash, or that are for other actors
    stays: bool  # the result is for another actor to join, so it is not sent back


class Outcome(enum.Enum):
    DONE = enum.auto()
    RAISED = enum.auto()
    UNSENDABLE = enum.auto()
    REFUSED = enum.auto()  # the node cannot run this work
    OUTDATED = enum.auto()  # a new actor might: this one imported the code some time ago
    DROPPED = enum.auto()  # it was abandoned, or samples to join went with their actor


class Crate(NamedTuple):
    """A pickle, and the large arrays that it points into."""

    pickled: bytes
    arrays: Any

    def open(self, classes: Sequence[type]) -> Any:
        """The arrays of the result lie in `arrays`, which must be writable."""
        no_mapping: Any = None
        return unpack(Parcel(None, self.pickled, 0), no_mapping, classes, self.arrays.__getitem__)


class Reply(NamedTuple):
    outcome: Outcome
    content: Any = None  # a Crate, or a reference to one, for DONE and RAISED; else the reason
    size: int = 0
    cost: Cost = Cost()
    skipped: tuple[Skipped, ...] = ()  # without their indices, which the loader has
    lookups: tuple[int, int] = (0, 0)
    position: int = -1  # of the sample that raised
    change: str | None = None  # what a sample has changed


def in_order(
    task: Task, crates: Sequence[Crate], rows: Sequence[Sequence[int]], classes: Sequence[type]
) -> tuple[list[Any], list[Any]]:
    """The samples of a batch's parts, and their indices. `rows` has each crate's places."""
    samples: dict[int, Any] = {}
    for crate, own in zip(crates, rows, strict=True):
        samples.update(zip(own, crate.open(classes), strict=True))
    indices, places = list(task.index_list()), sorted(samples)
    return [samples[row] for row in places], [indices[row] for row in places]


def write_order(order: Order, classes: Sequence[type]) -> bytes:
    """Not left to Ray, which would hand over read-only indices, and new copies of classes."""
    file = io.BytesIO()
    pickler = _OrderPickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.numbers = {id(cls): number for number, cls in enumerate(classes)}
    pickler.dump(order)
    return file.getvalue()


def read_order(message: bytes, classes: Sequence[type]) -> Order:
    unpickler = _OrderUnpickler(io.BytesIO(message))
    unpickler.classes = classes
    return unpickler.load()  # type: ignore[no-any-return]


class _OrderPickler(cloudpickle.Pickler):  # type: ignore[misc]
    numbers: dict[int, int]

    def persistent_id(self, value: Any) -> int | None:
        return self.numbers.get(id(value))


class _OrderUnpickler(pickle.Unpickler):
    classes: Sequence[type]

    def persistent_load(self, number: Any) -> type:
        return self.classes[number]  # type: ignore[no-any-return]
