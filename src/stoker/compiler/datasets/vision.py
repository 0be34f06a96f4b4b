"""torchvision's Datasets, which hand a PIL image to their transforms and pair it with a label."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from stoker.compiler.batch.context import SubBatch
from stoker.compiler.batch.image_files import FileImages, Reader, sampled_indices
from stoker.compiler.batch.images import ImageArray, ImageColumn, array_images
from stoker.compiler.dataset_plan import Column, DatasetPlan, Indices, InPlace, Traits
from stoker.compiler.datasets.rows import Numbers, Rows
from stoker.compiler.steps import CACHED, Step
from stoker.errors import Unsupported
from stoker.ops.image.lookup import LookupTable
from stoker.ops.image.rules import chains_in, flatten, is_known, library_change, rule_for
from stoker.patches import patch_in

# A worker's stand-in for a long list is a subclass.
_SEQUENCES = ("list", "tuple", "_List")


class WithTransform(DatasetPlan):
    """A Dataset that puts each image through its `transform` attribute."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._transforms = flatten(dataset.transform)
        rules = [rule_for(transform) for transform in self._transforms if is_known(transform)]
        unknown, random = len(rules) < len(self._transforms), any(rule.random for rule in rules)
        self.traits = Traits(unknown=unknown, random=random, expensive=True)

    def attributes(self) -> list[Any]:
        return [self.dataset, *chains_in(self.dataset.transform)]

    def depends_on(self) -> list[Any]:
        return self._transforms if self.schema else []


class _Labelled(WithTransform):
    """Each sample is a pair of an image and its label."""

    def __init__(self, dataset: Any, label: Column) -> None:
        if reason := library_change():
            raise Unsupported(reason)
        super().__init__(dataset)
        self.traits |= Traits(unknown=dataset.target_transform is not None)
        try:
            self._images = self._plan_images()
            if dataset.target_transform is not None:
                raise Unsupported("target_transform needs each sample")
        except Unsupported as reason:
            self.why = str(reason)
        else:
            self.traits |= self._images.traits
            self.schema = [self._images.schema, label]

    def _plan_images(self) -> ImageColumn:
        raise NotImplementedError

    def tables(self) -> list[LookupTable | None]:
        return [*self._images.tables(), None]

    def steps(self, why: str | None) -> list[Step]:
        if why:
            return [self._own_step(why)]
        decoding = [Step("decode", "pure", CACHED)] * self.traits.caches
        return [self._own_step(why), *decoding, *self._images.steps(None)]


class InMemory(_Labelled):
    """MNIST, CIFAR and their like."""

    def __init__(self, dataset: Any, axes: str, labels: Rows | Numbers) -> None:
        self._array, self._labels = ImageArray(dataset.data, axes), labels
        super().__init__(dataset, labels.schema)

    def _plan_images(self) -> ImageColumn:
        return array_images(self._array, self._transforms)

    def signature(self) -> Hashable:
        return self._images.signature(), self._labels.signature()

    def fill(self, batch: SubBatch, outs: Sequence[torch.Tensor], words: int) -> None:
        self._images.fill(batch, outs, words)
        self._labels.fill(batch, outs, 0)

    def in_place(self, indices: Indices) -> list[InPlace | None]:
        return [*self._images.in_place(indices), None]


class Folder(_Labelled):
    """`DatasetFolder`, and so `ImageFolder` and `ImageNet`, with Pillow as its loader."""

    _images: FileImages

    def __init__(self, dataset: Any) -> None:
        samples = dataset.samples
        if not isinstance(samples, (list, tuple)) or type(samples).__name__ not in _SEQUENCES:
            raise Unsupported("its samples are not in a list")
        self._reader = Reader(dataset.loader, 3, converts=True)
        super().__init__(dataset, Column("int", (), torch.int64))
        self.traits |= Traits(caches=True)

    def _plan_images(self) -> FileImages:
        some_paths, _ = self._samples(sampled_indices(len(self.dataset.samples)))
        return FileImages(some_paths, self._reader, self._transforms)

    def signature(self) -> Hashable:
        return self._images.signature()

    def fill(self, batch: SubBatch, outs: Sequence[torch.Tensor], words: int) -> None:
        paths, labels = self._samples(batch.indices.tolist())
        batch.put(outs[1], labels)
        self._images.write(paths, batch, outs[0])

    def _samples(self, indices: list[int]) -> tuple[list[Any], torch.Tensor]:
        """Their paths and labels, which are read afresh for each batch."""
        try:
            pairs = list(map(self.dataset.samples.__getitem__, indices))
            if {tuple, list}.issuperset(map(type, pairs)):
                paths, labels = zip(*pairs, strict=True)
                if set(map(type, labels)) == {int}:
                    return list(paths), torch.from_numpy(np.array(labels, np.int64))
        except (IndexError, ValueError, OverflowError):
            pass
        raise Unsupported("its samples are not pairs of a path and a plain integer")


def is_pillow_loader(loader: Any) -> bool:
    folder, package = sys.modules["torchvision.datasets.folder"], sys.modules["torchvision"]
    by_default = loader is folder.default_loader and package.get_image_backend() == "PIL"
    return (by_default or loader is folder.pil_loader) and not patch_in(folder)
