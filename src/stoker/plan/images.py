"""torchvision's Datasets that keep uint8 images in memory and hand them to transforms as PIL."""

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby
from typing import Any

import torch

from stoker.kernels.layout import MAX_WORDS
from stoker.kernels.native import address_of, kernels
from stoker.plan.guard import Guard
from stoker.plan.nodes import Column, Fill, Node, twin_of
from stoker.plan.program import program
from stoker.plan.recipe import Recipe
from stoker.plan.rows import Rows, View
from stoker.plan.segments import Chain, fusable, is_known
from stoker.plan.steps import AS_IS, COMPILED, FUSED, Step, Unsupported
from stoker.plan.transforms import flatten, library_change, rule_for


class Images(Node):
    dear = True

    def __init__(self, dataset: Any, axes: str, labels: Callable[[], Rows]) -> None:
        """`axes` names those of `dataset.data` after the first: "hw", "hwc" or "chw"."""
        super().__init__(dataset)
        if reason := library_change():
            raise Unsupported(reason)
        view = self._view = View(dataset.data)
        sizes = dict(zip(axes, view.shape[1:], strict=False))
        if view.dtype != torch.uint8 or len(view.shape) != len(axes) + 1 or sizes.get("c", 3) != 3:
            raise Unsupported("its images are not uint8, grey or RGB")
        steps = dict(zip(axes, view.steps[1:], strict=True))
        self._steps = (view.steps[0], steps.get("c", 0), steps["h"], steps["w"])
        self._recipe = self._start = Recipe.start(sizes.get("c", 1), sizes["h"], sizes["w"])
        self._transforms = flatten(dataset.transform)
        known = [transform for transform in self._transforms if is_known(transform)]
        self.unknown = len(known) < len(self._transforms) or dataset.target_transform is not None
        self.random = any(rule_for(transform).random for transform in known)
        self._source: tuple[int, ...] = ()
        try:
            self._plan_batches(labels)
        except Unsupported as reason:
            self.why = str(reason)

    def _plan_batches(self, labels: Callable[[], Rows]) -> None:
        recipe = self._start
        for transform in self._transforms:
            try:
                recipe = rule_for(transform).apply(recipe, transform)
            except Unsupported as reason:
                raise Unsupported(f"{_name(transform)}: {reason}") from None
        if self.dataset.target_transform is not None:
            raise Unsupported("target_transform needs each sample")
        if not recipe.is_tensor:
            raise Unsupported("the samples are PIL images")
        if len(recipe.moduli) > MAX_WORDS:
            raise Unsupported("a sample draws too many numbers")
        self._labels = labels()
        self._recipe, self.words = recipe, len(recipe.moduli)
        shape = (recipe.channels, recipe.height, recipe.width)
        self.outline = [Column("tensor", shape, recipe.table.dtype), self._labels.outline]

    def attributes(self) -> list[dict[str, Any]]:
        return [vars(self.dataset)]

    def signature(self) -> Hashable:
        recipe = self._recipe
        return self._steps, recipe.table_key, recipe.moves, self._labels.signature()

    def fill(self, fill: Fill, outs: Sequence[torch.Tensor], words: int) -> None:
        self._view.check()
        source = self._source or self._lay_out()
        where = (fill.indices_at, fill.rows_at, words, fill.size, outs[0].data_ptr())
        fill.calls += (kernels.addresses["pixels"], fill.count, *source, *where)
        self._labels.fill(fill, outs, 0)

    def _lay_out(self) -> tuple[int, ...]:
        recipe = self._recipe
        out_steps = (recipe.height * recipe.width, recipe.width, 1)
        self._program = program(recipe, self._view.shape[0], self._steps, out_steps)
        self._source = (*map(address_of, self._program), self._view.address)
        return self._source

    def stand_in(self, guard: Guard) -> Any:
        if not any(map(is_known, self._transforms)):
            return self.dataset
        return twin_of(self.dataset, transform=Chain(self._transforms, guard))

    def steps(self, why: str | None) -> list[Step]:
        name = f"{type(self.dataset).__name__}[i]"
        if why is None:
            known = [_known_step(transform, COMPILED, "") for transform in self._transforms]
            return [Step(name, "pure", COMPILED), *known]
        why = self.why or why
        steps = [Step(name, "pure", AS_IS, why)]
        recipe, only_if = self._start, ""
        for known_run, group in groupby(self._transforms, is_known):
            transforms = list(group)
            if known_run:
                count = 0
                if not recipe.is_tensor:
                    recipe, count, _ = fusable(transforms, recipe)
                steps += [_known_step(t, FUSED, only_if) for t in transforms[:count]]
                steps += [_known_step(t, AS_IS, _NOT_FUSED) for t in transforms[count:]]
            else:
                steps += map(_unknown_step, transforms)
                only_if = "fused only if the step before gives a PIL image"
        if self.dataset.target_transform is not None:
            steps.append(Step("target_transform", "opaque", AS_IS, "no rule covers it"))
        return steps


_NOT_FUSED = "one sample at a time, only steps that start from a PIL image are fused"


def _name(transform: Any) -> str:
    return str(getattr(transform, "__name__", type(transform).__name__))


def _known_step(transform: Any, how: str, why: str) -> Step:
    return Step(_name(transform), "random" if rule_for(transform).random else "pure", how, why)


def _unknown_step(transform: Any) -> Step:
    why = ""
    try:
        rule_for(transform)
    except Unsupported as reason:
        why = str(reason)
    return Step(_name(transform), "opaque", AS_IS, why)
