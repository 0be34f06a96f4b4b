"""Pillow's calls become image programs, and no code can tell the images from Pillow's own."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from recording import assert_like_plain, dataset_of, loader_for, plain_epoch
from support import assert_same, assert_share, epoch, picture, pixels, settle
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from stoker import Cache
from stoker.adapters.pillow import lazy_image_test
from stoker.ops.image.program import ImageProgram

pytestmark = pytest.mark.skipif(bool(lazy_image_test.failure), reason="needs Pillow 11 or later")

ABOVE = """
import pickle
from PIL import ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps, ImageStat
from torchvision import transforms as v1
from torchvision.transforms import functional as F, v2
from torchvision.transforms.v2 import functional as F2
n, u = random.randint, random.uniform

def facts(image):
    pixels = image.tobytes()
    palettes = (image.palette and image.palette.tobytes(), image.getpalette())
    return type(image).__name__, image.mode, image.size, repr(image.info), pixels, palettes

# It has no source, so it is not rewritten.
exec("def unseen(text, image): return eval(text)")
"""
# Each may be given an image of any mode. Pillow refuses some, and that must be the same too.
MOVES = (
    "image.copy()",
    "image.crop((n(-9, 20), u(-9, 20), n(30, 120), u(30, 120)))",
    "image.crop([5, 5, n(0, 60), 60])",
    "image.transpose(n(0, 7))",
    "image.resize((n(40, 130), n(40, 130)), n(0, 5))",
    "image.resize((n(40, 130), 70), Image.NEAREST)",
    "image.resize((80, 70), n(0, 5), (u(0, 5), 2, 20, u(20, 40)))",
    "image.resize([30, 30], reducing_gap=random.choice([None, 1.0]))",
    "image.rotate(u(-180, 180), random.choice([0, 2, 3]), n(0, 1), fillcolor=n(0, 255))",
    "image.rotate(90 * n(0, 4), expand=True)",
    "image.transform(image.size, Image.AFFINE, (1, u(-0.3, 0.3), 0, 0, 1, n(-9, 9)), n(0, 3))",
    "image.transform((70, 90), Image.EXTENT, (1, 2.5, n(30, 99), 50), n(0, 3), fillcolor='red')",
    "image.transform((80, 80), Image.PERSPECTIVE, [1, 0, 3, 0.1, 1, 0, u(0, 2e-3), 1e-3], n(0, 3))",
    "ImageOps.expand(image, (n(-3, 9), 2, 0, n(0, 9)), fill=random.choice([7, (1, 2, 3)]))",
    "ImageOps.fit(ImageOps.mirror(image), (n(50, 90), 64))",
    "F.pad(F.hflip(image), [n(0, 5), 3], fill=9)",
    "F.resized_crop(image, n(0, 9), 3, 40, 50, [66, 77])",
    "F2.affine(image, u(-30, 30), [n(-5, 5), 0], 1.1, [3.0, 0.0])",
)
COLOURS = (
    "image.convert(random.choice(['L', 'RGB', 'RGB', 'P']))",
    "image.point([min(255, v + n(0, 1)) for v in range(256)] * len(image.getbands()))",
    "image.point(lambda v: v // n(1, 2))",
    "ImageOps.autocontrast(ImageOps.invert(image), n(0, 3))",
    "ImageOps.equalize(ImageOps.posterize(image, n(3, 8)))",
    "ImageOps.solarize(image, n(0, 256))",
    *(
        f"ImageEnhance.{name}(image).enhance(random.choice([0, 1, u(-0.5, 2.5), u(0, 1)]))"
        for name in ("Brightness", "Contrast", "Color", "Sharpness")
    ),
    "F.adjust_hue(F.adjust_contrast(image, u(0, 2)), u(-0.55, 0.55))",
    "F2.adjust_saturation(F2.adjust_hue(image, u(-0.5, 0.5)), u(0, 2))",
    "image.filter(ImageFilter.GaussianBlur(random.choice([0, 1, u(0, 3), (u(0, 2), 0)])))",
    "image.filter(random.choice([ImageFilter.EMBOSS, ImageFilter.BoxBlur(1.5), ImageFilter.BLUR]))",
    "Image.blend(image, image.transpose(0), 0.3)",
)
# These write to the image, or look at it.
STATEMENTS = (
    "image.paste(n(0, 255), (n(-9, 30), 4, n(20, 200), 40))",
    "image.paste(image.crop((0, 0, 30, 20)), (n(-9, 70), n(-9, 70)))",
    "image.thumbnail((70, 70))",
    "ImageDraw.Draw(image).line((0, 0, 50, n(0, 50)), fill=9)",
    "image.load()[3, 3] = 5",
    "image.info['seen'] = [n(0, 9)]",
    "seen.append(image)",
    "seen.append(image.histogram()[:9])",
    "seen.append(image.im.getpixel((2, 2)))",
    "seen.append(pickle.loads(pickle.dumps(image)))",
    "seen.append(np.array(image))",
    "seen.append(type(image) is Image.Image)",
)
OPENINGS = (
    "Image.open(self.paths[i]).convert('RGB')",
    "Image.open(self.paths[i])",
    "Image.open(self.paths[i]).resize((99, 77))",
    "Image.fromarray(np.array(Image.open(self.paths[i])))",
)
EXPRESSIONS = st.sampled_from(MOVES + COLOURS)
LINES = st.one_of(
    EXPRESSIONS.map("image = {}".format),
    EXPRESSIONS.map("image = {}".format),
    EXPRESSIONS.map("image = unseen({!r}, image)".format),
    EXPRESSIONS.map("seen.append({})".format),
    st.sampled_from(STATEMENTS),
)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, image = tmp_path_factory.mktemp("images"), picture(83, 101)
    files = {
        "colour.jpg": (image, {"dpi": (72, 72)}),
        "grey.png": (image.convert("L"), {}),
        "see-through.png": (image, {"transparency": (1, 2, 3)}),
        "palette.png": (image.quantize(20), {}),
        "palette-with-hole.png": (image.quantize(200), {"transparency": 3}),
        "deep.png": (Image.fromarray(pixels(83, 101).astype(np.uint16) * 200), {}),
        "floats.tiff": (image.convert("F"), {}),
        "photo.webp": (image, {}),
    }
    for name, (content, options) in files.items():
        content.save(folder / name, **options)
    settle()
    return [str(folder / name) for name in files]


def chain(paths, opening, lines):
    steps = "".join(
        f"try:\n    {line}\nexcept Exception as error:\n    seen.append(repr(error))\n"
        for line in lines
    )
    last = "[facts(e) if isinstance(e, Image.Image) else e for e in (image, *seen)]"
    body = f"image, seen = {opening}, [random.random()]\n{steps}return {last}"
    return dataset_of(body, ABOVE, size=len(paths), paths=paths)


def fused_calls(loader):
    steps = loader.explain().steps
    return {step.name.rpartition(".")[2] for step in steps if step.how == "compiled, per sample"}


@pytest.mark.filterwarnings("ignore")
def test_generated_chains_of_calls_on_every_mode(paths):
    fused = []

    @settings(max_examples=settings().max_examples // 2)
    @given(st.sampled_from(OPENINGS), st.lists(LINES, min_size=2, max_size=7), st.booleans())
    def compare(opening, lines, is_cached):
        options = {"cache": is_cached and "50MB", "batch_size": len(paths)}
        loader = assert_like_plain(chain(paths, opening, lines), epochs=2, **options)
        fused.append(bool(fused_calls(loader) - {"convert", "tobytes"}))

    compare()
    assert_share(fused, 0.7)


@pytest.mark.spot_checked
@pytest.mark.filterwarnings("ignore", "error:.*disagree")
def test_each_call_has_a_rule_that_is_used_and_checked(paths):
    lines = [f"seen.append({each})" for each in MOVES + COLOURS] + list(STATEMENTS[:2])
    lines = [line for each in lines for line in ("image = first.copy()", each)]
    loader = assert_like_plain(chain(paths, OPENINGS[2], ["first = image", *lines]))
    wanted = "copy crop transpose resize transform expand convert point histogram filter paste"
    assert fused_calls(loader) >= {*wanted.split(), "adjust_hue", "Contrast", "Sharpness"}


@pytest.mark.parametrize("path", [3, 5])
def test_masks_with_a_palette_or_sixteen_bits_are_cached_and_fused(paths, path):
    body = "return facts(Image.open(self.path).resize((n(70, 90), 80), 0).crop((1, 1, 60, 60)))"
    loader = assert_like_plain(dataset_of(body, ABOVE, path=paths[path]))
    assert loader.stats().cache_hits == 6
    assert path == 3 or {"resize", "crop"} <= fused_calls(loader)


ODD_CALLS = {
    "a colour of 16 bits": (
        5,
        "image = image.crop((1, 1, 70, 70))",
        "image.paste(1000, (0, 0, 9, 9))",
    ),
    "a box that is an array": (
        0,
        "image = image.convert('RGB')",
        "image.paste(9, np.r_[3, 4, 30, 40])",
    ),
    "a grey image that its enhancer shares": (
        *(1, "image = image.convert('L')", "enhancer = ImageEnhance.Color(image)"),
        *("image.paste(0, (0, 0, 40, 40))", "seen.append(enhancer.enhance(0.5))"),
    ),
    "a padded transparent colour": (2, "image = v1.RandomCrop(64, 4)(image.convert('RGB'))"),
    "a padded image that is read-only": (
        *(1, "image = v1.Pad(2, 0, 'reflect')(image.rotate(u(1, 9), 2))", "image.load()[0, 0] = 1"),
    ),
    "a flip that leaves a file unloaded": (
        *(0, "image = v1.RandomHorizontalFlip(0)(image)", "image.thumbnail((20, 20))"),
    ),
    "a branch that leaves it unloaded": (
        0,
        "image = v1.RandomApply([v1.RandomCrop(70), v1.Grayscale()], 0)(image)",
        "image.thumbnail((20, 20))",
    ),
    "a crop that gives back its image": (
        *(0, "image = image.rotate(9, 2)"),
        "seen.append(v2.Compose([v2.RandomCrop((83, 101))])(image) is image)",
    ),
    "info that loading adds": (7, "image = image.rotate(u(3, 9), Image.BILINEAR)"),
}


@pytest.mark.parametrize("call", ODD_CALLS)
def test_calls_that_pillow_treats_in_its_own_way(paths, call):
    number, *lines = ODD_CALLS[call]
    assert_like_plain(chain([paths[number]] * 2, OPENINGS[1], lines))


@pytest.mark.parametrize("order", [1, -1])
def test_whether_a_file_is_loaded_does_not_depend_on_what_other_datasets_did(paths, order):
    body = "image = Image.open(self.path)\n{}\nreturn facts(image), random.random()"
    crop, draft = (
        "facts(image.crop((0, 0, 80, 80)))",
        "image.draft(image.format and 'RGB', (20, 20))",
    )
    cache = Cache("50MB")
    for lines in [[crop], [crop, draft], [draft]][::order]:
        dataset = dataset_of(body.format("\n".join(lines)), ABOVE, path=paths[0])
        assert_like_plain(dataset, loader_for(dataset, cache=cache))


ENHANCERS = {
    "the image is written to": "image.paste(9, (0, 0, 40, 40))",
    "it is drawn on": "ImageDraw.Draw(image).line((0, 0, 50, 50), fill=9)",
    "its info changes": "image.info['new'] = 1",
    "the other image is read": "image.info['mean'] = enhancer.degenerate.getpixel((0, 0))",
    "it gets another image": "enhancer.image = image.transpose(0)",
}


@pytest.mark.parametrize("change", ENHANCERS)
@pytest.mark.parametrize("name", ["Contrast", "Color"])
def test_an_enhancer_remembers_what_pillows_would(paths, change, name):
    lines = [f"enhancer = ImageEnhance.{name}(image)", ENHANCERS[change]]
    lines += ["seen.append(enhancer.enhance(0.4))", "seen.append(enhancer.image is image)"]
    assert_like_plain(chain(paths[:2], OPENINGS[0] + ".crop((n(0, 5), 0, 80, 80))", lines))


def test_an_image_that_outlives_its_sample_is_an_ordinary_one(paths):
    body = "return Image.open(self.path).convert('RGB').rotate(u(1, 9))"
    loader = assert_like_plain(dataset := dataset_of(body, ABOVE, path=paths[0]))
    ours, theirs = (vars(batches[0][0]) for batches in (epoch(loader), plain_epoch(dataset)))
    assert {n: type(v) for n, v in ours.items()} == {n: type(v) for n, v in theirs.items()}


def test_a_function_that_a_sample_defines_does_not_keep_its_image(paths):
    body = """
    image = Image.open(self.path).convert("RGB").rotate(u(1, 9))
    self.made.append(self.ref(image))
    return (lambda: np.array(image))()
    """
    dataset = dataset_of(body, ABOVE, path=paths[0], ref=weakref.ref, made=[])
    epoch(loader := loader_for(dataset))
    gc.collect()
    assert "transform" in fused_calls(loader) and not any(each() for each in dataset.made)


def test_a_sample_of_many_images_does_not_hold_them_all(paths):
    body = """
    first, made = Image.open(self.path).convert("RGB"), []
    for _ in range(200):
        made.append(self.ref(first.rotate(u(1, 9))))
    return sum(each() is not None for each in made)
    """
    gc.disable()
    try:
        batches = epoch(loader_for(dataset_of(body, ABOVE, path=paths[0], ref=weakref.ref)))
    finally:
        gc.enable()
    assert 0 < max(map(max, batches)) <= 50


def test_only_the_pixels_that_survive_a_crop_are_computed(paths, monkeypatch):
    body = """
    image = Image.open(self.path).convert("RGB").resize((60_000, n(1000, 1200)), Image.BILINEAR)
    return np.array(ImageOps.invert(ImageOps.mirror(image)).crop((500, 50, 580, 120)))
    """
    sizes, real = [], ImageProgram.add

    def add(self, kernel, *fields, **options):
        if kernel == "write":
            at = self.fields.index(60_000)
            sizes.append(self.fields[at : at + 12])
        return real(self, kernel, *fields, **options)

    monkeypatch.setattr(ImageProgram, "add", add)
    epoch(loader_for(dataset_of(body, ABOVE, size=2, path=paths[0])))
    assert len(sizes) == 2 and all({60_000 - 580, 50, 70, 80} <= set(each) for each in sizes)


def timm_recipe(policy):
    from timm.data import create_transform

    return create_transform(72, True, auto_augment=policy, re_prob=0.5, interpolation="random")


def torchvision_recipe(t, policy):
    tensor = [t.ToTensor()] if t is v1 else [t.ToImage(), t.ToDtype(torch.float32, True)]
    steps = [t.RandomResizedCrop(72), policy, *tensor, t.Normalize([0.4] * 3, [0.3] * 3)]
    return t.Compose([*steps, t.RandomErasing()])


RECIPES = {
    **{
        f"timm {p}": lambda p=p: timm_recipe(p)
        for p in ("rand-m9-n4-inc1", "original", "augmix-m5")
    },
    **{
        f"{t.__name__} {name}": lambda t=t, name=name: torchvision_recipe(t, getattr(t, name)())
        for t in (v1, v2)
        for name in ("RandAugment", "TrivialAugmentWide", "AutoAugment")
    },
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("options", [{"cache": False}, {"rng": "torch"}], ids=str)
def test_automatic_augmentation_of_real_photos(shared_data, recipe, options):
    dataset = datasets.ImageFolder(shared_data / "photos", RECIPES[recipe]())
    dataset.samples = dataset.samples[::4]
    loader = assert_like_plain(dataset, epochs=2, collate_fn=None, batch_size=8, **options)
    assert {"transform", "point", "Normalize"} <= fused_calls(loader)


@pytest.mark.spot_checked
def test_the_spot_check_catches_a_wrong_rule(paths, monkeypatch):
    monkeypatch.setattr(ImageProgram, "mirror", lambda self, _: self)
    body = (
        "return facts(Image.open(self.path).convert('RGB').crop((n(0, 9), 0, 80, 80)).transpose(0))"
    )
    dataset = dataset_of(body, ABOVE, path=paths[0])
    with pytest.warns(RuntimeWarning, match="disagree"):
        assert_same(epoch(loader_for(dataset)), plain_epoch(dataset))
