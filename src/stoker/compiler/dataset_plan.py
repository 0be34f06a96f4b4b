"""A plan's graph: what each part of a Dataset gives, and how to write a whole batch of it."""

import types
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.cache.cache import CacheClient
from stoker.compiler.spot_check import SpotCheck
from stoker.compiler.steps import AS_IS, COMPILED, Step
from stoker.errors import FallBack
from stoker.kernels.wrappers import Selection
from stoker.ops.image.lookup import LookupTable
from stoker.state.kinds import ABSENT as ABSENT
from stoker.state.reach import Variable
from stoker.state.snapshot import Snapshot
from stoker.state.walk import identity_fields, walk_data

Indices = NDArray[np.int64]


class Runtime(NamedTuple):
    """What the compiled parts of a single sample work with."""

    spot_check: SpotCheck
    cache_client: CacheClient | None

    @staticmethod
    def idle() -> "Runtime":
        """For a stand-in that is only looked at."""
        return Runtime(SpotCheck(), None)


_OF_FUNCTIONS = ("__code__", "__defaults__")


class Binding(NamedTuple):
    """A name whose value a plan depends on."""

    namespace: Any
    name: str
    value: Any
    owner: Any = None  # the class or the closure's cell, if it is not in a plain dict


@dataclass(frozen=True)
class Column:
    """One tensor of a batch. `origin` is the samples' own type, which collation goes by."""

    origin: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    of_numpy: bool = field(default=False, repr=False, compare=False)  # an "int" that is NumPy's


class InPlace(NamedTuple):
    """A column whose samples are `view[rows]`, after the moves of `recipe` if there is one."""

    view: Any  # a NumPy array; with a recipe, of uint8 images with their channels first
    rows: Indices
    recipe: Any = None


# A field of strings. Its `out` is a list.
TEXT = Column("str", (), torch.uint8)


def columns_of(outline: Any) -> list[Column]:
    if isinstance(outline, Column):
        return [outline]
    parts = outline.values() if isinstance(outline, dict) else outline
    return [column for part in parts for column in columns_of(part)]


def assemble(outline: Any, tensors: Iterator[Any]) -> Any:
    if isinstance(outline, list):
        return [tuple(next(tensors)) if p is TEXT else assemble(p, tensors) for p in outline]
    if isinstance(outline, dict):
        return {name: assemble(part, tensors) for name, part in outline.items()}
    return next(tensors)


class Fill(Selection):
    """Some samples of a batch, and the kernel calls that will write the batch."""

    __slots__ = ("calls", "context", "parts", "size")

    def __init__(
        self, indices: Indices, rows: Indices | None, size: int, calls: list[int], context: Any
    ) -> None:
        Selection.__init__(self, indices, rows)
        self.context = context  # only if a node is `renders` or `caches`
        self.size = size  # of the whole batch
        self.calls = calls
        self.parts: tuple[Any, ...] = ()

    def keep(self, value: Any) -> Any:
        """Keep it alive until the calls have been made."""
        self.parts += (value,)
        return value

    def part(self, indices: Indices, rows: Indices | None) -> "Fill":
        """For an inner Dataset. Its arrays, which must be contiguous, live as long as this does."""
        return self.keep(Fill(indices, rows, self.size, self.calls, self.context))  # type: ignore[no-any-return]


def twin_of(dataset: Any, /, **changes: Any) -> Any:
    """A shallow copy, unless its `__del__` would clean up after the original."""
    if hasattr(dataset, "__del__"):
        return dataset
    twin = object.__new__(type(dataset))
    vars(twin).update(vars(dataset), **changes)
    return twin


class DatasetPlan:
    """A Dataset that is called as it is. Subclasses are those that Stoker knows more about."""

    outline: Any = None  # columns in lists and dicts; None if whole batches cannot be written
    unknown = True  # it runs code that Stoker knows nothing of
    random = False  # its known code draws
    words = 0  # the most that one sample draws
    uneven = False  # some samples draw fewer
    on_disk = False
    renders = False  # it needs the photo kernels
    draws_alone = False  # it replays a sample's draws from the first word on, by itself
    caches = False  # it reads files through the cache
    gil_bound = False  # so much of its work is Python that only processes could share it
    users = False  # it is read from the user's code, which is not known beyond what was traced
    taken: Sequence[Binding] = ()
    expensive = False  # a sample takes the plain path far longer than a kernel call

    def __init__(self, dataset: Any, why: str = "") -> None:
        self.dataset = dataset
        self.why = why  # why there is no outline

    def attributes(self) -> list[Any]:
        """The objects, dicts and lists whose attributes or entries this was planned from."""
        return []

    def depends_on(self) -> list[Any]:
        """The objects whose content, at any depth, this was planned from."""
        return []

    def signature(self) -> Hashable:
        """Equal for two nodes that run the same kernels in the same way."""
        return None

    def fill(self, fill: Fill, outs: Sequence[torch.Tensor], words: int) -> None:
        """Add calls that write `outs`, a column each. `words` points to uint32 [word, row]."""
        raise FallBack

    def tables(self) -> list[LookupTable | None]:
        """For each column, what `fill` leaves to be looked up if its `out` is of bytes."""
        return [None] * len(columns_of(self.outline))

    def in_place(self, indices: Indices) -> list[InPlace | None]:
        """For each column, where these samples lie, if that is in one array."""
        return [None] * len(columns_of(self.outline))

    def stand_in(self, runtime: Runtime) -> Any:
        """A Dataset that gives the same samples, with what can be compiled per sample."""
        return self.dataset

    def steps(self, why: str | None) -> list[Step]:
        """`why` says what keeps the whole plan from batches; None if nothing does."""
        name = f"{type(self.dataset).__name__}[i]"
        kind = "opaque" if self.unknown else "pure"
        if why is None:
            return [Step(name, kind, COMPILED)]  # type: ignore[arg-type]
        return [Step(name, kind, AS_IS, self.why or why)]  # type: ignore[arg-type]


def guard_for(node: DatasetPlan) -> Snapshot:
    """What a node was planned from. Large arrays and long lists are read in place."""
    reach = walk_data(node.depends_on())
    for each in node.attributes():
        if isinstance(each, (dict, list, tuple)):
            reach.holders.append(("dataset", each))
        else:
            reach.namespaces.append(("dataset", vars(each)))
            reach.fields += identity_fields("dataset", each)
    taken = {(id(each.namespace), each.name): each for each in node.taken}.values()
    reach.variables += [Variable(each.name, each.namespace, each.name) for each in taken]
    for function in (each.value for each in taken if type(each.value) is types.FunctionType):
        reach.fields += [(name, partial(getattr, function, name)) for name in _OF_FUNCTIONS]
    return Snapshot(reach, large_writes=False)
