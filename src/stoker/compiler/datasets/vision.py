"""torchvision's Datasets, which hand a PIL image to their transforms and pair it with a label."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from stoker.cache.keys import PATHS
from stoker.compiler.batch.image_files import Reader
from stoker.compiler.batch.images import FileImages, Stack, stack_column
from stoker.compiler.dataset_plan import (
    Column,
    DatasetPlan,
    Fill,
    Indices,
    InPlace,
    Runtime,
    twin_of,
)
from stoker.compiler.datasets.rows import Numbers
from stoker.compiler.sample.chains import Chain, ReadingChain, chains_in, transform_steps
from stoker.compiler.steps import AS_IS, CACHED, COMPILED, Step
from stoker.errors import FallBack, Unsupported
from stoker.ops.image.lookup import LookupTable
from stoker.ops.image.rules import flatten, is_known, library_change, rule_for
from stoker.patches import patch_in


class _Labelled(DatasetPlan):
    expensive = True

    def __init__(self, dataset: Any, channels: int) -> None:
        super().__init__(dataset)
        if reason := library_change():
            raise Unsupported(reason)
        self._channels = channels
        self._transforms = flatten(dataset.transform)
        known = [transform for transform in self._transforms if is_known(transform)]
        self.unknown = len(known) < len(self._transforms) or dataset.target_transform is not None
        self.random = any(rule_for(transform).random for transform in known)

    def _plan_batches(
        self, images: Callable[[], DatasetPlan], labels: Callable[[], DatasetPlan]
    ) -> None:
        try:
            self._images = images()
            if self.dataset.target_transform is not None:
                raise Unsupported("target_transform needs each sample")
            self._labels = labels()
        except Unsupported as reason:
            self.why = str(reason)
            return
        for name in ("words", "renders", "draws_alone", "gil_bound"):
            setattr(self, name, getattr(self._images, name))
        self.outline = [self._images.outline, self._labels.outline]

    def attributes(self) -> list[Any]:
        return [self.dataset, *chains_in(self.dataset.transform)]

    def depends_on(self) -> list[Any]:
        # One sample at a time, each run of fused transforms watches its own parameters.
        return self._transforms if self.outline else []

    def signature(self) -> Hashable:
        return self._images.signature(), self._labels.signature()

    def fill(self, fill: Fill, outs: Sequence[torch.Tensor], words: int) -> None:
        self._images.fill(fill, outs, words)
        self._labels.fill(fill, outs, 0)

    def tables(self) -> list[LookupTable | None]:
        return [*self._images.tables(), None]

    def in_place(self, indices: Indices) -> list[InPlace | None]:
        return [*self._images.in_place(indices), None]

    def steps(self, why: str | None) -> list[Step]:
        why = why and (self.why or why)
        name = f"{type(self.dataset).__name__}[i]"
        steps = [Step(name, "pure", AS_IS, why) if why else Step(name, "pure", COMPILED)]
        steps += transform_steps(self._transforms, self._channels, not why, self.caches)
        if self.dataset.target_transform is not None:
            steps.append(Step("target_transform", "opaque", AS_IS, "no rule covers it"))
        return steps


class InMemory(_Labelled):
    def __init__(self, dataset: Any, axes: str, labels: Callable[[], DatasetPlan]) -> None:
        stack = Stack(dataset.data, axes)
        super().__init__(dataset, stack.channels)
        self._plan_batches(lambda: stack_column(stack, self._transforms), labels)

    def stand_in(self, runtime: Runtime) -> Any:
        if not any(map(is_known, self._transforms)):
            return self.dataset
        return twin_of(self.dataset, transform=Chain(self._transforms, runtime.spot_check))


class Folder(_Labelled):
    """`DatasetFolder`, and so `ImageFolder` and `ImageNet`, with Pillow as its loader."""

    caches = True

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, 3)
        samples = dataset.samples
        if not isinstance(samples, (list, tuple)) or type(samples).__name__ not in _SEQUENCES:
            raise Unsupported("its samples are not in a list")
        self._reader = Reader(dataset.loader, 3, converts=True)
        labels = Numbers(lambda indices: self._field(indices, 1), Column("int", (), torch.int64))
        self._plan_batches(self._plan_images, lambda: self._checked(labels))

    def _plan_images(self) -> DatasetPlan:
        return FileImages(self._paths, len(self.dataset.samples), self._reader, self._transforms)

    def _checked(self, labels: DatasetPlan) -> DatasetPlan:
        first = self.dataset.samples[0]
        if type(first) not in (tuple, list) or type(first[-1]) is not int:
            raise Unsupported("the labels are not plain integers")
        return labels

    def _paths(self, indices: list[int]) -> list[Any]:
        paths = self._field(indices, 0)
        if not PATHS.issuperset(map(type, paths)):
            raise FallBack
        return paths

    def _field(self, indices: list[int], place: int) -> list[Any]:
        try:
            pairs = list(map(self.dataset.samples.__getitem__, indices))
        except IndexError:
            raise FallBack from None
        if not {tuple, list}.issuperset(map(type, pairs)) or set(map(len, pairs)) != {2}:
            raise FallBack
        return [pair[place] for pair in pairs]

    def stand_in(self, runtime: Runtime) -> Any:
        chain = ReadingChain(self._reader, self._transforms, runtime)
        return twin_of(self.dataset, loader=_unchanged, transform=chain)

    def steps(self, why: str | None) -> list[Step]:
        own, *rest = super().steps(why)
        return [own, Step("decode", "pure", CACHED), *rest]


# A worker's stand-in for a long list is a subclass.
_SEQUENCES = ("list", "tuple", "_List")


def _unchanged(path: Any) -> Any:
    return path


def is_pillow_loader(loader: Any) -> bool:
    folder, package = sys.modules["torchvision.datasets.folder"], sys.modules["torchvision"]
    by_default = loader is folder.default_loader and package.get_image_backend() == "PIL"
    return (by_default or loader is folder.pil_loader) and not patch_in(folder)
