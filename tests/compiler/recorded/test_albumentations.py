"""Albumentations: whole samples where nothing is random, and a shorter way through the rest."""

import copy
import pkgutil
from functools import partial

import albumentations as A
import cv2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recording import (
    assert_like_plain,
    dataset_of,
    is_kept_whole,
    loader_for,
    plain_epoch,
    why_not_whole,
)
from support import Samples, TorchLoader, assert_same, epoch, picture, settle

from stoker import Cache, cached
from stoker.cache import codec
from stoker.ops import compose

BODY = """
image = cv2.imread(self.paths[i])
if self.transform:
    image = self.transform(image=image)["image"]
return image
"""
WITH_MASK = """
image, mask = cv2.imread(self.paths[i]), cv2.imread(self.paths[i], 0)
return self.transform(image=image, mask=mask), self.transform.transforms[0].params
"""
RESIZES = {
    "Resize": lambda: A.Resize(40, 50, cv2.INTER_AREA),
    "LongestMaxSize": lambda: A.LongestMaxSize(51, interpolation=cv2.INTER_CUBIC),
    "SmallestMaxSize": lambda: A.SmallestMaxSize(max_size_hw=(33, 47)),
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(6):
        picture(300 + 7 * number, 420 - 31 * number, number).save(folder / f"{number}.png")
    settle()
    return sorted(map(str, folder.iterdir()))


def keeps_the_resize(loader):
    return any("resized" in step.name and step.how == "cached" for step in loader.explain().steps)


def fixed_steps():
    steps = [A.PadIfNeeded(60, 60), A.CenterCrop(48, 48), A.Crop(1, 2, 40, 41), A.Normalize()]
    return [*steps, A.ToFloat(2), A.ToTensorV2()]


@pytest.mark.parametrize("first", RESIZES)
def test_a_pipeline_with_nothing_random_is_kept_whole_until_it_changes(paths, first):
    transform = A.Compose([RESIZES[first](), *fixed_steps()])
    dataset = dataset_of(BODY, paths=paths, transform=transform)
    loader = assert_like_plain(dataset)
    assert is_kept_whole(loader)
    transform.transforms[3].x_min = 5
    assert_like_plain(dataset, loader)
    transform.transforms[4].mean_np[0] = 3
    assert is_kept_whole(assert_like_plain(dataset, loader))
    transform.transforms.insert(1, A.HorizontalFlip())
    assert not is_kept_whole(assert_like_plain(dataset, loader))


@pytest.mark.parametrize(
    "make",
    [
        lambda: A.Compose([A.Resize(9, 9)], p=0.5),
        lambda: A.Compose([A.Resize(9, 9, p=0.5)]),
        lambda: A.Compose([A.LongestMaxSize([20, 30, 40])]),
        lambda: A.Compose([A.PadIfNeeded(500, 500, position="random")]),
        lambda: A.Compose([A.CenterCrop(500, 500, True, "random")]),
        lambda: A.Compose([A.OneOf([A.Resize(9, 9), A.Resize(8, 8)], p=1)]),
    ],
)
def test_a_setting_that_draws(paths, make):
    loader = assert_like_plain(dataset_of(BODY, paths=paths, transform=make()))
    assert "draws random numbers" in why_not_whole(loader) and not keeps_the_resize(loader)


def test_with_torchs_draws_the_generator_moves_as_under_torch(paths):
    cache = Cache("200MB")
    dataset = dataset_of(BODY, paths=paths, transform=A.Compose([A.Resize(9, 9)]))
    assert is_kept_whole(assert_like_plain(dataset, loader_for(dataset, cache=cache)))
    twin = copy.deepcopy(dataset)
    loader = loader_for(dataset, rng="torch", cache=cache)
    for _ in range(3):
        assert_same(epoch(loader), epoch(TorchLoader(twin, 3, collate_fn=list)))
    assert dataset.transform.py_random.random() == twin.transform.py_random.random()


def test_a_draw_from_the_same_generator_comes_after_the_pipelines(paths):
    body = BODY.replace("return image", "return image, self.transform.py_random.random()")
    assert_like_plain(dataset_of(body, paths=paths, transform=A.Compose([A.Resize(9, 9)])))


@pytest.mark.parametrize("first", RESIZES)
def test_the_first_resize_of_a_random_pipeline_is_kept(paths, first):
    transform = A.Compose([RESIZES[first](), A.HorizontalFlip(), A.RandomCrop(20, 20)])
    dataset = dataset_of(WITH_MASK, paths=paths, transform=transform)
    loader = assert_like_plain(dataset)
    assert keeps_the_resize(loader)
    transform.transforms[0].mask_interpolation = cv2.INTER_LINEAR
    assert_like_plain(dataset, loader)


def test_an_image_and_a_mask_of_two_sizes_are_still_refused(paths):
    body = WITH_MASK.replace("self.paths[i], 0", "self.paths[i - 1], 0")
    dataset = dataset_of(body, paths=paths, transform=A.Compose([A.Resize(9, 9), A.Blur()]))
    with pytest.raises(ValueError, match="should be equal"):
        list(loader_for(dataset))


def halved(function, *args, **options):
    return function(*args, **options) // 2


@pytest.mark.parametrize("is_partial", [False, True])
@pytest.mark.parametrize("last", [A.Normalize, A.HorizontalFlip])
@pytest.mark.parametrize(
    "target",
    [
        "cv2.resize",
        "albumentations.augmentations.geometric.functional.resize",
        "albumentations.augmentations.crops.functional.crop",
        "albumentations.augmentations.pixel.transforms.normalize",
    ],
)
def test_a_patch_beneath_the_pipeline_shows(paths, monkeypatch, target, last, is_partial):
    transform = A.Compose([A.Resize(20, 20), A.CenterCrop(9, 9), last()])
    loader = assert_like_plain(dataset := dataset_of(BODY, paths=paths, transform=transform))
    patch = partial(halved, pkgutil.resolve_name(target))
    monkeypatch.setattr(target, patch if is_partial else lambda *a, **k: patch(*a, **k))
    assert not is_kept_whole(assert_like_plain(dataset, loader, epochs=2))


def test_a_cached_function_keeps_a_fixed_pipeline_and_no_random_one(paths):
    fixed = A.Compose([A.Resize(9, 9)])

    @cached
    def load(path, is_fixed):
        transform = fixed if is_fixed else A.Compose([A.Resize(9, 9), A.HorizontalFlip(1e-9)])
        return transform(image=cv2.imread(path))["image"]

    for is_fixed in (True, False):
        loader = loader_for(Samples(lambda i, is_fixed=is_fixed: load(paths[i], is_fixed), 6))
        assert_same(epoch(loader), epoch(loader))
        assert loader.stats().cache_hits == 6 * is_fixed


@pytest.mark.parametrize(
    ("call", "is_kept"),
    [
        ("np.random.default_rng(i).random() < 1e-9", True),
        ("np.random.default_rng(seed=None).random() < 1e-9", False),
        ("np.random.RandomState(None).rand() < 1e-9", False),
        ("np.random.Generator(np.random.PCG64()).random() < 1e-9", False),
        ("random.Random(None).random() < 1e-9", False),
        ("random.SystemRandom().random() < 1e-9", False),
        ("torch.Generator().seed() == 0", False),
        ("A.HorizontalFlip(p=1e-9)(image=np.eye(4, dtype='u1'))['image']", False),
        ("A.OneOf([A.HorizontalFlip()], p=1e-9)(image=np.eye(4, dtype='u1'))['image']", False),
    ],
)
def test_a_cached_call_whose_draw_rarely_shows_is_not_kept(call, is_kept):
    above = f"import stoker, albumentations as A\n@stoker.cached\ndef load(i):\n    return {call}"
    loader = assert_like_plain(dataset_of("return load(i)", above))
    assert loader.stats().cache_hits == 6 * is_kept


ENDINGS = {
    "normalised tensor": lambda: [A.Normalize(), A.ToTensorV2(transpose_mask=True)],
    "floats": lambda: [A.ToFloat()],
    "by its own mean": lambda: [A.Normalize(normalization="image"), A.ToTensorV2()],
    "sometimes": lambda: [A.Normalize(p=0.5), A.ToTensorV2()],
}
WITH_ALL = """
image = cv2.imread(self.paths[i])
marks = {"bboxes": [[20, 30, 200, 250], [0, 0, 9, 9]], "labels": [1, 2], "keypoints": [[150, 160]]}
result = self.transform(image=image, mask=image[..., 0].copy(), second=image[::-1], **marks)
return result, [step.params.get("shape") for step in self.transform.transforms]
"""


@pytest.mark.filterwarnings("ignore:.*in equal states")
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("rng", ["stoker", "torch"])
def test_the_last_conversions_are_fused_and_all_else_is_the_librarys(paths, ending, rng):
    def dataset():
        steps = [A.RandomResizedCrop((96, 96)), A.Affine(rotate=(-20, 20)), *ENDINGS[ending]()]
        boxes = A.BboxParams("pascal_voc", ["labels"], min_visibility=0.2)
        marks = (boxes, A.KeypointParams("xy"), {"second": "image"})
        return dataset_of(WITH_ALL, paths=paths, transform=A.Compose(steps, *marks, seed=1))

    loader, plain = loader_for(dataset(), rng=rng), loader_for(dataset(), rng=rng, compile=False)
    for seed in range(2):
        assert_same(epoch(loader, seed), epoch(plain, seed))
    is_fused = any(step.name.endswith("converted") for step in loader.explain().steps)
    assert is_fused == (ending in ("normalised tensor", "floats"))


FIRSTS = (
    "A.RandomResizedCrop((96, 90))",
    "A.RandomResizedCrop((280, 260), area_for_downscale='image', interpolation=cv2.INTER_CUBIC)",
    "A.RandomResizedCrop((70, 80), p=0.5)",
    "A.RandomSizedCrop((200, 200), (200, 200))",
    "A.SmallestMaxSize(90)",
    "A.NoOp()",
)
MIDDLES = (
    "A.HorizontalFlip()",
    "A.Affine(translate_px=(0, 1), fill=7.0, fill_mask=3, p=0.8)",
    "A.Affine(rotate=(-30, 30), fit_output=True, fill=(1, 2, 3), interpolation=0)",
    "A.Affine(shear=(-9, 9), border_mode=cv2.BORDER_REFLECT, p=1)",
    "A.ShiftScaleRotate()",
    "A.CoarseDropout((1, 3), fill=9, fill_mask=1, p=0.8)",
    "A.CoarseDropout(fill='random')",
    "A.RandomBrightnessContrast(brightness_by_max=False)",
    "A.OneOf([A.Blur(), A.ToGray(1)])",
    "A.Lambda(image=lambda image, **_: image[::-1])",
    "A.ToFloat()",
)
CALLS = (
    "image=image",
    "image=image[..., 0]",
    "image=image[::-1], mask=image[..., 1] // 99",
    "image=image, bboxes=[[20, 30, 200, 250]], labels=[1], keypoints=[[150, 160]]",
)
GENERATED = """
image = cv2.imread(self.paths[i])
try:
    result = self.transform({call})
except Exception as error:
    result = repr(error)
steps = self.transform.transforms
after = [step.py_random.random() for step in (self.transform, *steps)]
return result, after, type(result) is dict and [repr(getattr(e, "params", 0)) for e in steps]
"""


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=settings().max_examples // 2)
@given(
    st.sampled_from(FIRSTS),
    st.lists(st.sampled_from(MIDDLES), max_size=4),
    st.sampled_from(list(ENDINGS)),
    st.sampled_from(CALLS),
    st.booleans(),
)
def test_generated_pipelines_give_the_librarys_results_and_draws(
    paths, first, middle, ending, call, shares_generators
):
    marks = (A.BboxParams("pascal_voc", ["labels"]), A.KeypointParams("xy")) * ("bboxes" in call)
    transform = A.Compose([*map(eval, (first, *middle)), *ENDINGS[ending]()], *marks)
    if shares_generators:
        transform.set_random_state(transform.random_generator, transform.py_random)
    dataset = dataset_of(GENERATED.format(call=call), paths=paths, transform=transform)
    assert_like_plain(dataset, epochs=2)


@pytest.mark.parametrize("body", [BODY, "return cv2.flip(cv2.imread(self.paths[i]), n(-1, 1))"])
def test_opencv_reads_a_cached_image_where_it_lies(paths, monkeypatch, body):
    transform = A.Compose([A.RandomResizedCrop((64, 64))])
    dataset = dataset_of(body, "n = random.randint", paths=paths, transform=transform)
    loader = assert_like_plain(dataset)
    monkeypatch.setattr(codec, "_array", lambda *_: pytest.fail("the image was copied"))
    assert_like_plain(dataset, loader)
    assert loader.stats().cache_hits == 6


OWN_METHODS = {
    "apply": lambda image, **_: image // 2,
    "should_apply": lambda force_apply: False,
}


@pytest.mark.parametrize("name", [*OWN_METHODS, "image"])
def test_a_method_that_is_set_on_a_transform_counts_as_in_the_library(paths, name):
    steps = [A.RandomResizedCrop((96, 96)), A.Affine(rotate=9, p=1), A.Normalize()]
    for step in steps:
        owner = step._key2func if name == "image" else vars(step)
        owner[name] = OWN_METHODS.get(name, OWN_METHODS["apply"])
    assert_like_plain(dataset_of(BODY, paths=paths, transform=A.Compose(steps)))


@pytest.mark.spot_checked
def test_the_spot_check_catches_a_wrong_rule(paths, monkeypatch):
    monkeypatch.setitem(compose.RULES, "Affine", lambda _, image, __: image)
    dataset = dataset_of(BODY, paths=paths, transform=A.Compose([A.Affine(translate_px=9, p=1)]))
    with pytest.warns(RuntimeWarning, match="disagree"):
        assert_same(epoch(loader_for(dataset)), plain_epoch(dataset))
