"""torch's Datasets that are made of other Datasets."""

from collections.abc import Hashable, Sequence
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import Any

import numpy as np
import torch

from stoker.compiler.batch.context import SubBatch
from stoker.compiler.dataset_plan import DatasetPlan, Indices, InPlace, Schema, Traits, columns_of
from stoker.compiler.datasets.rows import index_type_of, int_array
from stoker.compiler.steps import Step
from stoker.errors import FallBack, Unsupported
from stoker.ops.image.lookup import LookupTable

_PART_LISTS = ("datasets", "tensors", "cumulative_sizes")
_FIRST_INDICES = 256
_FEW_PARTS = 16
# Writing to one part costs about as much as this many rows on the plain path.
_ROWS_A_PART = 3


class WrapperPlan(DatasetPlan):
    def __init__(self, dataset: Any, parts: Sequence[DatasetPlan]) -> None:
        super().__init__(dataset)
        self.parts = parts
        self.traits = reduce(or_, {part.traits for part in parts})
        self.bindings = [each for part in parts for each in part.bindings]
        try:
            for part in parts:
                if part.schema is None:
                    raise Unsupported(part.why)
            self.schema = self._plan_batches()
        except Unsupported as reason:
            self.why = str(reason)

    def _plan_batches(self) -> Schema | None:
        raise NotImplementedError

    def attributes(self) -> list[Any]:
        own = vars(self.dataset)
        lists = [own[name] for name in _PART_LISTS if type(own.get(name)) in (list, dict)]
        inner = (each for part in dict.fromkeys(self.parts) for each in part.attributes())
        return [self.dataset, *lists, *inner]

    def depends_on(self) -> list[Any]:
        return [each for part in dict.fromkeys(self.parts) for each in part.depends_on()]

    def signature(self) -> Hashable:
        return type(self), *(part.signature() for part in self.parts)

    def steps(self, why: str | None) -> list[Step]:
        why = why and (self.why or why)
        # Many like parts are listed once.
        inner = dict.fromkeys(tuple(part.steps(why)) for part in self.parts)
        return [self._own_step(why), *(step for steps in inner for step in steps)]


class SubsetPlan(WrapperPlan):
    """`Subset`, and so `random_split`."""

    def _plan_batches(self) -> Schema | None:
        try:
            if type(self.dataset.indices) not in (range, list, tuple, np.ndarray, torch.Tensor):
                raise Unsupported
            first = self.dataset.indices[:_FIRST_INDICES]
            int_array(first)
        except (Unsupported, TypeError, LookupError):
            raise Unsupported("the Subset's indices are not plain integers") from None
        self._index_type = index_type_of(first) if self.traits.traced else None
        if self.traits.traced and self._index_type is None:
            raise Unsupported("the Subset's indices are of several types")
        return self.parts[0].schema

    def _inner(self, indices: Indices) -> Indices:
        """They are looked up for each batch, as the program may shuffle them in place."""
        held = self.dataset.indices
        try:
            if type(held) is range:
                if not -len(held) <= indices.min() <= indices.max() < len(held):
                    raise FallBack
                return held.start + indices % len(held) * held.step  # type: ignore[no-any-return]
            if type(held) in (list, tuple):
                picked = list(map(held.__getitem__, indices.tolist()))
            else:
                picked = held[torch.from_numpy(indices) if type(held) is torch.Tensor else indices]
            if self._index_type and index_type_of(picked) is not self._index_type:
                raise FallBack
            return int_array(picked)
        except (IndexError, Unsupported):
            raise FallBack from None

    def fill(self, batch: SubBatch, outs: Sequence[torch.Tensor], words: int) -> None:
        self.parts[0].fill(batch.part(self._inner(batch.indices), batch.rows), outs, words)

    def tables(self) -> list[LookupTable | None]:
        return self.parts[0].tables()

    def in_place(self, indices: Indices) -> list[InPlace | None]:
        return self.parts[0].in_place(self._inner(indices))


class StackPlan(WrapperPlan):
    """`TensorDataset` and `StackDataset`: every part gives one field of each sample."""

    def _plan_batches(self) -> Schema | None:
        traits = [part.traits for part in self.parts]
        drawing = [each for each in traits if each.random_words]
        crowded = self.traits.seeds_itself and sum(each.random for each in traits) > 1
        if crowded or any(each.uneven_words for each in drawing[:-1]):
            raise Unsupported("where a field's draws begin depends on the sample")
        self.traits = self.traits._replace(random_words=sum(t.random_words for t in drawing))
        edges = list(accumulate((len(columns_of(p.schema)) for p in self.parts), initial=0))
        # Each part's columns, and the bytes of a row's random words that come before its own.
        before = accumulate((4 * each.random_words for each in traits), initial=0)
        self._layout = list(zip(self.parts, map(slice, edges, edges[1:]), before, strict=False))
        schemas = [part.schema for part in self.parts if part.schema]
        names = vars(self.dataset).get("datasets")
        return dict(zip(names, schemas, strict=True)) if isinstance(names, dict) else schemas

    def fill(self, batch: SubBatch, outs: Sequence[torch.Tensor], words: int) -> None:
        for part, columns, before in self._layout:
            part.fill(batch, outs[columns], words + before * batch.size)

    def tables(self) -> list[LookupTable | None]:
        return [table for part in self.parts for table in part.tables()]

    def in_place(self, indices: Indices) -> list[InPlace | None]:
        return [place for part in self.parts for place in part.in_place(indices)]


class ConcatPlan(WrapperPlan):
    """`ConcatDataset`: each part writes the rows of the samples that it owns."""

    def _plan_batches(self) -> Schema | None:
        schema = self.parts[0].schema
        if any(repr(part.schema) != repr(schema) for part in self.parts):
            raise Unsupported("the parts' samples differ in shape or type")
        self._ends = int_array(self.dataset.cumulative_sizes)
        self._starts = np.append(0, self._ends[:-1])
        if len(self._ends) != len(self.parts) or (self._ends < self._starts).any():
            raise Unsupported("cumulative_sizes does not match the parts")
        counts = {part.traits.random_words for part in self.parts}
        self.traits |= Traits(uneven_words=len(counts) > 1)
        return schema

    def tables(self) -> list[LookupTable | None]:
        columns = zip(*(part.tables() for part in self.parts), strict=True)
        return [each[0] if len({t and t.key for t in each}) == 1 else None for each in columns]

    def fill(self, batch: SubBatch, outs: Sequence[torch.Tensor], words: int) -> None:
        indices, total = batch.indices, self._ends[-1]
        if indices.min() < 0:
            indices = np.where(indices < 0, indices + total, indices)
            if indices.min() < 0:
                raise FallBack
        owners = self._ends.searchsorted(indices, side="right")
        counts = np.bincount(owners).tolist()
        if len(counts) > len(self.parts):
            raise FallBack
        touched = len(counts) - counts.count(0)
        if touched > max(_FEW_PARTS, batch.count // _ROWS_A_PART) and not self.traits.expensive:
            raise FallBack
        order = owners.argsort(kind="stable")
        local = (indices - self._starts[owners])[order]
        rows = order if batch.rows is None else batch.rows[order]
        start = 0
        for part, count in zip(self.parts, counts, strict=False):
            if count:
                own = slice(start, start := start + count)
                part.fill(batch.part(local[own], rows[own]), outs, words)
