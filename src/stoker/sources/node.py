"""What the plans of both Datasets share: labels, transforms, and the copy into a batch."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from stoker.compiler.dataset_plan import Column, DatasetPlan, Fill, Indices
from stoker.compiler.datasets.rows import Numbers, Rows
from stoker.compiler.sample.chains import chains_in
from stoker.compiler.steps import AS_IS, CACHED, COMPILED, Step
from stoker.errors import FallBack, Unsupported
from stoker.kernels.threads import KernelRunner
from stoker.kernels.wrappers import Call, Gather, Selection
from stoker.ops.image.rules import flatten, is_known, library_change, name_of, rule_for

_NUMBERS = {int: torch.int64, float: torch.float64, bool: torch.bool}


class SourcePlan(DatasetPlan):
    """Without an outline, the Dataset's own `__getitem__` reads through the cache."""

    caches = expensive = True

    def __init__(self, dataset: Any, cls: Any) -> None:
        if type(dataset) is not cls:
            raise Unsupported(f"it is a subclass of {cls.__name__}")
        super().__init__(dataset)
        self._transforms = flatten(dataset.transform)
        known = list(filter(is_known, self._transforms))
        self._change = library_change() if known else None
        self.unknown = len(known) < len(self._transforms) or self._change is not None
        self.random = any(rule_for(transform).random for transform in known)
        self._labels: DatasetPlan | None = None
        try:
            column = self._plan_images()
            if dataset.labels is not None:
                self._labels = _labels_node(dataset.labels)
        except Unsupported as reason:
            self.why = str(reason)
        else:
            self.outline = [column, self._labels.outline] if self._labels else column

    def _plan_images(self) -> Column:
        raise NotImplementedError

    def _write(self, fill: Fill, indices: Indices, out: torch.Tensor, words: int) -> Indices:
        """Write the images, and return the number of each sample's label."""
        raise NotImplementedError

    def _reading_steps(self, why: str | None) -> list[Step]:
        return [Step("decode", "pure", CACHED)]

    def attributes(self) -> list[Any]:
        return [self.dataset, *chains_in(self.dataset.transform)]

    def depends_on(self) -> list[Any]:
        # A size or a window may be a list.
        public = (each for name, each in vars(self.dataset).items() if name[0] != "_")
        short = [each for each in public if type(each) is list and len(each) <= 4]
        return [*self._transforms, *short] if self.outline else []

    def signature(self) -> Hashable:
        return repr(self.outline), self._labels and self._labels.signature()

    def fill(self, fill: Fill, outs: Sequence[torch.Tensor], words: int) -> None:
        length = len(self.dataset)
        if fill.indices.min() < -length or fill.indices.max() >= length:
            raise FallBack
        owners = self._write(fill, fill.indices % length, outs[0], words)
        if self._labels:
            self._labels.fill(fill.part(owners, fill.rows), outs, 0)

    def steps(self, why: str | None) -> list[Step]:
        why = why and (self.why or why)
        how, name = AS_IS if why else COMPILED, f"{type(self.dataset).__name__}[i]"
        transforms = (self._transform_step(each, how) for each in self._transforms)
        return [Step(name, "pure", how, why or ""), *self._reading_steps(why), *transforms]

    def _transform_step(self, transform: Any, how: str) -> Step:
        name = name_of(transform)
        try:
            random = rule_for(transform).random
        except Unsupported as reason:
            return Step(name, "opaque", how, str(reason))
        if self._change:
            return Step(name, "opaque", how, self._change)
        return Step(name, "random" if random else "pure", how)


def _labels_node(labels: Any) -> DatasetPlan:
    if type(labels) not in (list, tuple):
        return Rows(labels)
    kinds = set(map(type, labels))
    if len(kinds) != 1 or not kinds <= _NUMBERS.keys():
        raise Unsupported("the labels are not an array, a tensor or Python numbers of one type")

    def look_up(numbers: list[int]) -> list[Any]:
        if max(numbers) >= len(labels):
            raise FallBack
        return [labels[number] for number in numbers]

    kind = kinds.pop()
    return Numbers(look_up, Column(kind.__name__, (), _NUMBERS[kind]))


def places(fill: Fill, numbers: list[int], pieces: int) -> Indices:
    """Where the pieces of some samples go, in a batch whose rows have that many each."""
    rows = np.array(numbers, np.int64) if fill.rows is None else fill.rows[numbers]
    return (rows[:, None] * pieces + np.arange(pieces)).reshape(-1)


def copy_pieces(
    fill: Fill, addresses: list[int], to: Indices, size: int, out: torch.Tensor
) -> None:
    gather, pieces = Gather.by_address(size), Selection(np.array(addresses, np.int64), to)
    run_now(fill, gather.call(pieces, out), pieces.count, size)


def run_now(fill: Fill, call: Call, count: int, size: int) -> None:
    """Not left to `fill.calls`, as pieces that no cache holds live only as long as the caller."""
    if KernelRunner(size, fill.context.threads).run([*call], count):
        raise FallBack
