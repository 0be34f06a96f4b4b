"""Every rule's examples, and generated chains of them, give the plain path's bits."""

import warnings
from importlib import import_module

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_examples import RECORDS
from support import (
    assert_like_plain,
    assert_same,
    assert_share,
    compiled_epoch,
    epoch,
    is_compiled,
    opaque,
    runs_compiled,
    vision,
)
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

from stoker import DataLoader
from stoker.kernels import layout
from stoker.kernels.native import kernels
from stoker.ops.image.pixels import pixels_kernel
from stoker.ops.image.program import ImageProgram
from stoker.ops.image.recipe import Recipe
from stoker.ops.image.rules import RuleKind, rule_for

SOURCES = [datasets.MNIST, datasets.CIFAR10, datasets.CIFAR100, datasets.SVHN]
RULES = {tuple(op.target.rsplit(".", 1)): op for op in RECORDS if op.image}
EXAMPLES = [(*key, eval(f"dict({text})")) for key, op in RULES.items() for text in op.examples]
CONVERTERS = ("ToTensor", "PILToTensor", "ToImage")
MOVERS = [
    each
    for each in EXAMPLES
    if RULES[each[:2]].image.stage not in (RuleKind.VALUES, RuleKind.ERASE)
]


def build(version, name, arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if name == "RandomApply":
            inner = [("ColorJitter", {"hue": 0.2}), ("RandomVerticalFlip", {}), ("Grayscale", {})]
            inner = [build(version, *each) for each in inner[: arguments.get("steps", 2)]]
            arguments = {"transforms": inner, "p": arguments.get("p", 0.5)}
        return getattr(import_module(version), name)(**arguments)


def outcome(dataset, **arguments):
    return outcome_of(DataLoader(dataset, 9, True, num_workers=0, **arguments))


def outcome_of(loader):
    try:
        return epoch(loader)
    except IndexError:  # torch's threads race to name the first bad index
        return IndexError
    except Exception as error:
        return type(error).__name__, str(error)


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_every_rule(example):
    transform, compiled = build(*example), 0
    chains = [[transform], [transform, v1.ToTensor()]]
    chains += [[before, transform] for before in (v1.ToTensor(), v1.PILToTensor(), v2.ToImage())]
    for source in SOURCES:
        for chain in chains:
            dataset = vision(source, v1.Compose(chain))
            want = outcome(dataset, compile=False)
            if is_compiled(loader := DataLoader(dataset, 9, True)):
                assert_same(compiled_epoch(loader), want)
                compiled += 1
            else:
                assert_same(outcome(dataset), want)
    assert compiled


@opaque
def report(value):
    """An unknown step that draws, and shows in its result all that it was given."""
    noise = float(torch.rand(()))
    if isinstance(value, torch.Tensor):
        seen = sum(value.stride()) + len(type(value).__name__) + value.storage_offset()
        return (value.double() + seen + noise).to(value.dtype)
    return value.point(lambda level: (level + int(noise * 50)) % 256)


PADDING = st.integers(-1, 5) | st.sampled_from([1, 2, 4]).flatmap(
    lambda n: st.tuples(*[st.integers(0, 6)] * n)
)
SIZE = st.integers(1, 20) | st.tuples(st.integers(1, 24), st.integers(1, 24))
BORDER = {
    "fill": st.sampled_from([0, 9, 255, 0.5, -1, 300, (1, 2, 3)]),
    "padding_mode": st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
}
FILTERS = {"interpolation": st.sampled_from([0, 2, 3, 1])}
VERSIONS = st.sampled_from([v1.__name__, v2.__name__])


def generated(name, required, optional=None):
    return st.tuples(VERSIONS, st.just(name), st.fixed_dictionaries(required, optional=optional))


MOVES = st.one_of(
    st.sampled_from(MOVERS),
    generated("Pad", {"padding": PADDING}, BORDER),
    generated("CenterCrop", {"size": SIZE}),
    generated(
        "RandomCrop", {"size": SIZE, "pad_if_needed": st.just(True)}, {"padding": PADDING, **BORDER}
    ),
    generated("RandomHorizontalFlip", {"p": st.floats(0, 1)}),
    generated("RandomApply", {"p": st.floats(0, 1), "steps": st.integers(1, 3)}),
    generated("Resize", {"size": SIZE | st.integers(30, 70)}, FILTERS),
    generated("RandomResizedCrop", {"size": SIZE | st.integers(30, 70)}, FILTERS),
)
LATER = st.one_of(
    MOVES,
    st.sampled_from([each for each in EXAMPLES if each[1] not in CONVERTERS[:2]]),
    generated(
        "Normalize", {"mean": st.tuples(st.floats(-2, 2)), "std": st.tuples(st.floats(0.01, 9))}
    ),
)
CHAINS = st.tuples(
    st.lists(MOVES, max_size=3),
    st.sampled_from([[each] for each in EXAMPLES if each[1] in CONVERTERS]),
    st.lists(LATER, max_size=3),
).map(lambda parts: [build(*each) for part in parts for each in part])
SHAPES = st.tuples(st.sampled_from(SOURCES), st.integers(1, 20), st.integers(1, 30))


def test_generated_chains():
    compiled = []

    @settings(max_examples=2 * settings().max_examples)
    @given(CHAINS, SHAPES, st.sampled_from([v1.Compose, v2.Compose]))
    def compare(chain, shape, compose):
        dataset = vision(shape[0], compose(chain), 12, *shape[1:])
        assert_same(outcome(dataset), outcome(dataset, compile=False))
        compiled.append(runs_compiled(DataLoader(dataset, 9, True, num_workers=0)))

    compare()
    assert_share(compiled, 0.45)


def test_generated_chains_with_an_unknown_step():
    fused = []

    @given(CHAINS, SHAPES, st.integers(0, 7), st.sampled_from([None, list]))
    def compare(chain, shape, place, collate_fn):
        chain.insert(place, report)
        dataset = vision(shape[0], v1.Compose(chain), 12, *shape[1:])
        want = outcome(dataset, compile=False, collate_fn=collate_fn)
        loader = DataLoader(dataset, 9, True, num_workers=0, collate_fn=collate_fn)
        assert_same(outcome_of(loader), want)
        steps = loader.explain().steps
        fused.append(type(want) is list and any("compiled" in step.how for step in steps[1:]))

    compare()
    assert_share(fused, 0.85)


def test_an_unknown_transform_is_one_opaque_step_and_runs_once_a_sample(monkeypatch):
    calls = []

    @opaque
    def count(image):
        calls.append(image.size)
        return image

    chain = [v1.RandomCrop(12), v1.Lambda(count), v1.ToTensor(), v1.Normalize(0.5, 0.2)]
    loader = DataLoader(vision(datasets.CIFAR10, v1.Compose(chain)), 8, num_workers=0)
    fused, as_is = "compiled, per sample", "as it is, per sample"
    real, written = ImageProgram.write, []
    monkeypatch.setattr(ImageProgram, "write", lambda *a: written.append(a) or real(*a))
    list(loader)
    assert calls == [(12, 12)] * 24
    assert len(written) == 24
    runs = {step.name: step.how for step in loader.explain().steps}
    assert [runs[type(each).__name__] for each in chain] == [fused, as_is, fused, fused]


@pytest.mark.skipif(not kernels.has_fma, reason="needs fused multiply-add")
@pytest.mark.parametrize(
    "convert", [[v1.ToTensor()], [v2.ToImage(), v2.ToDtype(torch.float32, True)]]
)
def test_the_usual_recipes_use_the_vector_formula(convert):
    recipe = Recipe.start(3, 8, 8)
    for transform in [*convert, v1.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]:
        recipe = rule_for(transform).apply(recipe, transform)
    header = np.frombuffer(pixels_kernel(recipe, 1, (0, 64, 8, 1), (64, 8, 1)).header, np.int64)
    assert header[layout.USE_FORMULA]


@pytest.mark.parametrize(
    "mean",
    [
        torch.tensor([0.1, 0.2, 0.3]),
        np.array([0.1, 0.2, 0.3]),
        torch.rand(3, 1, 1),
        torch.rand(3, 14, 18),
        float("nan"),
    ],
)
def test_a_mean_in_any_form(mean):
    transform = v1.Compose([v1.ToTensor(), v1.Normalize(mean, 0.3)])
    assert_like_plain(vision(datasets.CIFAR10, transform), batch_size=5)


def test_settings_that_change_what_transforms_do():
    transform = v2.Compose([v2.RandomHorizontalFlip(), v1.ToTensor(), v2.ToImage()])
    dataset = vision(datasets.CIFAR10, transform)
    with tv_tensors.set_return_type("TVTensor"):
        assert_like_plain(dataset, batch_size=5)
    with torch.inference_mode():
        assert_like_plain(dataset, batch_size=20)
    torch.set_default_dtype(torch.float64)
    try:
        assert_like_plain(dataset, batch_size=5)
    finally:
        torch.set_default_dtype(torch.float32)
