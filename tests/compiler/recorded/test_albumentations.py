"""Albumentations: whole samples where nothing is random, and the first resize elsewhere."""

import copy
import pkgutil
from functools import partial

import albumentations as A
import cv2
import pytest
from recording import assert_like_plain, dataset_of, is_kept_whole, loader_for, why_not_whole
from support import Samples, TorchLoader, assert_same, epoch, picture, settle

from stoker import Cache, cached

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
