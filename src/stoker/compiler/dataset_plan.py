"""The plan for one Dataset: what its samples are made of, and how to write a batch of them."""

import types
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from stoker.compiler.batch.context import Indices as Indices
from stoker.compiler.batch.context import SubBatch
from stoker.compiler.steps import AS_IS, COMPILED, Kind, Step
from stoker.errors import FallBack
from stoker.ops.image.lookup import LookupTable
from stoker.ops.image.recipe import Recipe
from stoker.state.kinds import ABSENT as ABSENT
from stoker.state.reach import Variable
from stoker.state.snapshot import Snapshot
from stoker.state.walk import identity_fields, walk_data

_OF_FUNCTIONS = ("__code__", "__defaults__")


class Binding(NamedTuple):
    """A name whose value a plan depends on."""

    namespace: Any
    name: str
    value: Any
    owner: Any = None  # the class or the closure's cell, if it is not in a plain dict


class Traits(NamedTuple):
    """What is true of a Dataset's samples. `a | b` is true of a mixture of two Datasets."""

    unknown: bool = False  # it runs code that Stoker knows nothing of
    traced: bool = False  # it is read from source, so it is known only for the traced index type
    random: bool = False  # its known code draws from torch's generator
    random_words: int = 0  # the most 32-bit words that a kernel draws for one sample
    uneven_words: bool = False  # some samples draw fewer
    seeds_itself: bool = False  # it draws from the sample's seed, so no field may draw before it
    on_disk: bool = False  # it reads a mapped file
    renders: bool = False  # it needs the photo kernels
    caches: bool = False  # it reads files through the cache
    fetches: bool = False  # it reads from archives, or downloads
    downloads: bool = False  # through a client of the user's
    gil_bound: bool = False  # so much of its work is Python that only processes could share it
    threaded: bool = False  # its results may depend on the number of intra-op threads
    expensive: bool = False  # a sample takes the plain path far longer than a kernel call

    @property
    def may_fetch(self) -> bool:
        return self.fetches or self.unknown

    def __or__(self, other: "Traits") -> "Traits":
        return Traits._make(map(max, self, other))


@dataclass(frozen=True)
class Column:
    """One tensor of a batch. `origin` is the samples' own type, which collation goes by."""

    origin: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    of_numpy: bool = field(default=False, repr=False, compare=False)  # an "int" that is NumPy's


# A batch's columns, nested as the batch is.
Schema = Column | list["Schema"] | dict[Any, "Schema"]
# A field of strings. It is written to a list.
TEXT = Column("str", (), torch.uint8)


class InPlace(NamedTuple):
    """A column whose samples are `view[rows]`, after the moves of `recipe` if there is one."""

    view: NDArray[Any]  # with a recipe, of uint8 images with their channels first
    rows: Indices
    recipe: Recipe | None = None


def columns_of(schema: Schema | None) -> list[Column]:
    if isinstance(schema, Column):
        return [schema]
    parts = schema.values() if isinstance(schema, dict) else schema or ()
    return [column for part in parts for column in columns_of(part)]


def assemble(schema: Schema | None, outs: Iterator[Any]) -> Any:
    """Nest a value for each column into a batch."""
    if isinstance(schema, list):
        return [tuple(next(outs)) if part is TEXT else assemble(part, outs) for part in schema]
    if isinstance(schema, dict):
        return {name: assemble(part, outs) for name, part in schema.items()}
    return next(outs)


class DatasetPlan:
    """A Dataset that is called as it is. Subclasses are those that Stoker knows more about."""

    schema: Schema | None = None  # None if whole batches cannot be written
    traits = Traits(unknown=True)
    bindings: Sequence[Binding] = ()

    def __init__(self, dataset: Any, why: str = "") -> None:
        self.dataset = dataset
        self.why = why  # why there is no schema

    def attributes(self) -> list[Any]:
        """The objects, dicts and lists whose attributes or entries this was planned from."""
        return []

    def depends_on(self) -> list[Any]:
        """The objects whose content, at any depth, this was planned from."""
        return []

    def signature(self) -> Hashable:
        """Equal for two plans that run the same kernels in the same way."""
        return None

    def fill(self, batch: SubBatch, outs: Sequence[torch.Tensor], words: int) -> None:
        """Write `outs`, one for each column: now, or by adding to `batch.calls`.

        `words` is the address of the random words, as uint32 [word, row]. It raises `FallBack` or
        `Unsupported` for a batch that must take the plain path.
        """
        raise FallBack

    def tables(self) -> list[LookupTable | None]:
        """For each column, the table from bytes to its values, if `fill` can write just bytes."""
        return [None] * len(columns_of(self.schema))

    def in_place(self, indices: Indices) -> list[InPlace | None]:
        """For each column, where these samples lie, if that is in one array."""
        return [None] * len(columns_of(self.schema))

    def steps(self, why: str | None) -> list[Step]:
        """`why` says what keeps the whole plan from batches; None if nothing does."""
        return [self._own_step(why, "opaque" if self.traits.unknown else "pure")]

    def _own_step(self, why: str | None, kind: Kind = "pure") -> Step:
        name = f"{type(self.dataset).__name__}[i]"
        return Step(name, kind, AS_IS, self.why or why) if why else Step(name, kind, COMPILED)


def guard_for(plan: DatasetPlan) -> Snapshot:
    """What it was planned from. Large arrays and long lists are read in place."""
    reach = walk_data(plan.depends_on())
    for each in plan.attributes():
        if isinstance(each, (dict, list, tuple)):
            reach.holders.append(("dataset", each))
        else:
            reach.namespaces.append(("dataset", vars(each)))
            reach.fields += identity_fields("dataset", each)
    bindings = {(id(each.namespace), each.name): each for each in plan.bindings}.values()
    reach.variables += [Variable(each.name, each.namespace, each.name) for each in bindings]
    for function in (each.value for each in bindings if type(each.value) is types.FunctionType):
        reach.fields += [(name, partial(getattr, function, name)) for name in _OF_FUNCTIONS]
    return Snapshot(reach, large_writes=False)
