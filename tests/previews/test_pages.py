"""What a preview shows, read back from its page and its text."""

import base64
import io
import os
import re
import shutil
import subprocess
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from support import Samples, pixels
from torch.utils import data
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

import stoker
from stoker.previews.pictures import class_colour

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Of the size at which it is drawn, so that the page must hold these very pixels.
PHOTO = pixels(120, 160, 3)
CHW = torch.from_numpy(PHOTO).permute(2, 0, 1)
LABELS = torch.from_numpy(pixels(120, 160) % 3).long()


def show(sample, batch_size=2, count=2, **arguments):
    dataset = Samples(sample if callable(sample) else lambda _: sample, count)
    return stoker.preview(data.DataLoader(dataset, batch_size, **arguments))


def pictures(preview):
    files = re.findall(r'base64,([^"]+)', preview.to_html())
    return [np.array(Image.open(io.BytesIO(base64.b64decode(f))).convert("RGB")) for f in files]


def rows(preview):
    """The printed table, by field."""
    lines = (re.split(r"  +", line) for line in str(preview).splitlines())
    return {cells[0]: cells[1:] for cells in lines if cells[0].startswith("batch") and cells[1:]}


def coloured(labels):
    return np.array([class_colour(label) for label in range(256)], np.uint8)[labels]


def zipped(samples):
    return tuple(zip(*samples, strict=True))


class Photos(data.Dataset):
    def __init__(self, transform, **unused):
        self.transform, self.unused = transform, unused

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.transform(Image.fromarray(PHOTO)), index


def normalising(mean=MEAN, std=STD):
    return transforms.Compose([transforms.ToTensor(), transforms.Normalize(mean, std)])


def with_albumentations():
    import albumentations

    steps = albumentations.Compose([albumentations.Normalize(MEAN, STD)])
    return data.DataLoader(Photos(lambda image: steps(image=np.array(image))), 2)


def with_timm(prefetches):
    from timm.data import create_loader

    options = {"crop_pct": 1.0, "device": torch.device("cpu"), "persistent_workers": False}
    size = (3, 120, 160)
    return create_loader(Photos(None), size, 2, use_prefetcher=prefetches, num_workers=0, **options)


def with_processor():
    from transformers import ViTImageProcessor

    processor = ViTImageProcessor(do_resize=False)
    return data.DataLoader(Photos(partial(processor, return_tensors="pt")), 2)


def with_batch_transform():
    normalise = v2.Normalize(MEAN, STD)
    return stoker.DataLoader([CHW] * 2, 2, batch_transform=lambda batch: normalise(batch / 255))


V2 = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
NORMALISED = {
    "v1": lambda: stoker.DataLoader(Photos(normalising()), 2),
    "v2": lambda: stoker.DataLoader(Photos(V2), 2),
    "one mean": lambda: data.DataLoader(Photos(normalising(0.5, 0.5)), 2),
    "wrapped": lambda: data.DataLoader(data.Subset(Photos(V2) + Photos(V2), [0, 3]), 2),
    "among others": lambda: data.DataLoader(Photos(V2, other=normalising(0.45, 0.22)), 2),
    "albumentations": with_albumentations,
    "timm": partial(with_timm, False),
    "timm's prefetcher": partial(with_timm, True),
    "image processor": with_processor,
    "batch_transform": with_batch_transform,
}


@pytest.mark.parametrize("name", NORMALISED)
def test_normalising_is_undone_exactly(name):
    preview = stoker.preview(NORMALISED[name]())
    assert "gives whole 8-bit pixels back" in preview.to_html()
    np.testing.assert_array_equal(pictures(preview), [PHOTO] * 2)


@pytest.mark.parametrize("other", [(MEAN, STD), (0.5, 0.5)])
@pytest.mark.parametrize("top", [1, 255])
def test_a_mean_that_is_held_but_not_used_is_not_undone(other, top):
    dataset = Photos(lambda _: CHW / 255 * top, other=normalising(*other))
    preview = stoker.preview(data.DataLoader(dataset, 2))
    assert "is undone" not in str(preview)
    np.testing.assert_array_equal(pictures(preview)[0], PHOTO)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounded_values_are_undone_closely(dtype):
    preview = stoker.preview(data.DataLoader(Photos(lambda image: V2(image).to(dtype)), 2))
    assert np.abs(pictures(preview)[0].astype(int) - PHOTO).max() <= 1
    assert rows(preview)["batch[0]"][1] == str(dtype).removeprefix("torch.")


def test_a_guess_is_called_one():
    def dimmed(image):
        return V2(image) * 0.77

    assert "not confirmed" in str(stoker.preview(data.DataLoader(Photos(dimmed), 2)))
    two = Photos(dimmed, other=normalising(0.5, 0.25))
    assert "Several pairs" in str(stoker.preview(data.DataLoader(two, 2)))


def test_a_mean_for_the_wrong_range_is_pointed_out():
    normalise = v2.Normalize(MEAN, STD)
    preview = show(lambda _: normalise(CHW.float()))
    assert "but were applied to pixels from 0 to 255" in str(preview)
    np.testing.assert_array_equal(pictures(preview)[0], PHOTO)


def test_without_a_mean_each_picture_is_scaled_by_its_range():
    preview = show(lambda index: (CHW - 100.0) * 100**index)
    assert "No mean and std were found" in str(preview)
    assert "-100 to 155" in preview.to_html() and "-10000 to 15500" in preview.to_html()
    np.testing.assert_array_equal(pictures(preview), [PHOTO] * 2)


GREY = np.repeat(PHOTO[..., :1], 3, 2)
IMAGES = {
    "CHW": (CHW, PHOTO),
    "HWC": (PHOTO, PHOTO),
    "floats": (CHW / 255, PHOTO),
    "RGBA": (np.dstack([PHOTO, PHOTO[..., 0]]), PHOTO),
    "PIL": (Image.fromarray(PHOTO), PHOTO),
    "grey": (CHW[:1] / 255, GREY),
    "grey, no channel": (PHOTO[..., 0], GREY),
    "16 bits": (PHOTO[..., 0].astype(np.int16) * 9 - 1000, GREY),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images(name):
    image, want = IMAGES[name]
    np.testing.assert_array_equal(pictures(show(image, None)), [want] * 2)


ONE_HOT = torch.nn.functional.one_hot(LABELS)
MASKS = {
    "int64": (LABELS, LABELS),
    "ignore index": (LABELS.where(LABELS != 2, 255).byte(), LABELS.where(LABELS != 2, 255)),
    "bool": (LABELS == 1, (LABELS == 1).long()),
    "floats": (LABELS[None].float(), LABELS),
    "one-hot": (ONE_HOT.permute(2, 0, 1).float(), LABELS),
    "one-hot, last": (ONE_HOT, LABELS),
    "objects": (ONE_HOT.permute(2, 0, 1)[1:].byte(), LABELS),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_lie_beside_their_images(name):
    mask, labels = MASKS[name]
    preview = show((CHW, mask))
    np.testing.assert_array_equal(pictures(preview), [PHOTO, coloured(labels)] * 2)
    assert re.findall(r"</i>(\d+)", preview.to_html()) == list(map(str, labels.unique().tolist()))


def test_classes_have_colours_of_their_own():
    assert len({class_colour(label) for label in [-100, *range(151), 255]}) == 153


def test_a_target_that_is_an_image_is_drawn_as_one():
    np.testing.assert_array_equal(
        pictures(show({"x": CHW, "target": CHW.float(), "gt": CHW[0]}))[:3], [PHOTO, PHOTO, GREY]
    )


FRAMES = torch.from_numpy(pixels(8, 3, 72, 96))
STACKS = {
    "(frame, RGB, height, width)": (FRAMES, FRAMES),
    "(RGB, frame, height, width)": (FRAMES.transpose(0, 1), FRAMES),
    "(frame, height, width, RGB)": (FRAMES.permute(0, 2, 3, 1), FRAMES),
    "(slice, height, width)": (FRAMES[:, 0], FRAMES[:, [0, 0, 0]]),
    "(1, height, width, slice)": (FRAMES[:, :1].permute(1, 2, 3, 0), FRAMES[:, [0, 0, 0]]),
}


@pytest.mark.parametrize("axes", STACKS)
def test_clips_and_volumes_show_the_planes_that_they_name(axes):
    stack, want = STACKS[axes]
    preview = show(stack)
    assert axes in str(preview) and "s 1, 3, 5, 7 of 8" in preview.to_html()
    sheet = pictures(preview)[0]
    for column, number in enumerate([1, 3, 5, 7]):
        np.testing.assert_array_equal(
            sheet[:, 98 * column :][:, :96], want[number].permute(1, 2, 0)
        )


def test_monais_crops_of_volumes():
    import monai

    label = (torch.rand(2, 24, 24, 16) > 0.5).float()
    crop = monai.transforms.RandSpatialCropSamplesd(["image", "label"], (16, 16, 10), 3)
    dataset = monai.data.Dataset([{"label": label, "image": torch.randn(4, 24, 24, 16)}] * 2, crop)
    text = str(stoker.preview(monai.data.DataLoader(dataset, batch_size=2)))
    assert text.startswith("6 samples") and "The batch size is 2, but the batch has 6" in text
    assert "volume with axes (channel, height, width, slice)" in text
    assert "mask with axes (layer, height, width, slice)" in text


@pytest.mark.parametrize("time_first", [False, True])
def test_spectrograms_have_high_notes_on_top(time_first):
    power = torch.rand(80, 300) * 1e-3
    power[70:] = 50
    preview = show({"mel": power.T if time_first else power})
    assert "log scale" in str(preview)
    brightness = pictures(preview)[0].mean(2)
    assert brightness[:10].min() > brightness[20:].max() > brightness[20:].min()


def test_a_waveform_is_drawn_and_mixed_labels_are_not():
    wave = torch.sin(torch.arange(16000.0)) * (torch.arange(16000) >= 8000)
    first, _ = pictures(show((wave, torch.rand(1000))))
    heights = (first[..., 2] > first[..., 0]).sum(0)
    assert set(heights[:120]) == {1} and heights[140:].min() > 0.9 * len(first)


@pytest.mark.parametrize("form", ["XYXY", "XYWH", "CXCYWH", None])
def test_boxes_are_drawn_where_they_are(form):
    boxes = torch.tensor([[20.0, 30, 100, 90]])
    if form:
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(120, 160))
        boxes = v2.ConvertBoundingBoxFormat(form)(boxes)
    preview = show((CHW, {"boxes": boxes}), collate_fn=zipped)
    ys, xs = np.nonzero((pictures(preview)[0] != PHOTO).any(2))
    assert (xs.min(), ys.min(), xs.max(), ys.max()) == (20, 30, 100, 90)


def test_one_nan_in_a_large_image_is_counted_and_seen():
    image = torch.rand(3, 1500, 2100)
    image[1, 701, 1301], image[0, :2, 0] = torch.nan, torch.inf
    preview = show(image, 1, 1)
    assert rows(preview)["batch"][2].endswith("to 1, 1 NaN, 2 infinite")
    assert (pictures(preview)[0] == (255, 0, 255)).all(2).sum() == 2


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4, 9])
@pytest.mark.parametrize("collate", [zipped, list])
def test_lists_of_samples_are_not_taken_for_fields(collate, batch_size):
    def sample(index):
        return CHW[:, : 100 + index], {"boxes": torch.ones(index, 4), "id": index}

    preview = show(sample, batch_size, 7, collate_fn=collate)
    image, target = ("[0][i]", "[1][i]") if collate is zipped else ("[i][0]", "[i][1]")
    names = [f"batch{image}", f"batch{target}['boxes']", f"batch{target}['id']"]
    assert list(rows(preview)) == names
    assert rows(preview)[names[0]][0].endswith("each (3, 100..106, 160)")
    assert [len(each) for each in pictures(preview)] == list(range(100, 107))


@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("collate", [None, lambda samples: data.default_collate(samples)])
def test_lists_of_crops_are_not_taken_for_samples(collate, batch_size):
    preview = show(([CHW, 255 - CHW], 7), batch_size, batch_size, collate_fn=collate)
    assert list(rows(preview)) == ["batch[0][0]", "batch[0][1]", "batch[1]"]
    np.testing.assert_array_equal(pictures(preview), [PHOTO, 255 - PHOTO] * batch_size)


def test_a_short_last_batch_of_an_iterable_dataset():
    class Boxes(data.IterableDataset):
        def __iter__(self):
            return ((CHW, {"boxes": torch.ones(3, 4), "id": index}) for index in range(5))

    preview = stoker.preview(data.DataLoader(Boxes(), 3, collate_fn=zipped))
    assert len(rows(preview)) == 3 and len(pictures(preview)) == 5


def test_containers():
    from tensordict import TensorDict
    from transformers import BatchEncoding

    @dataclass
    class Record:
        pair: tuple
        text: object
        more: object

    class Padded:
        def __init__(self):
            self.lengths = torch.tensor([3, 5])

    pair = namedtuple("Pair", "left right")(Padded(), None)
    text = BatchEncoding({"input_ids": torch.arange(10).view(2, 5)})
    record = Record(pair, text, TensorDict({"a": torch.ones(2)}, [2]))
    assert rows(show(0, collate_fn=lambda _: record)) == {
        "batch.pair.left.lengths": ["(2,)", "int64", "3 to 5"],
        "batch.pair.right": ["None"],
        "batch.text['input_ids']": ["(2, 5)", "int64", "0 to 9"],
        "batch.more['a']": ["(2,)", "float32", "1 to 1"],
    }


def test_lists_of_tokens_are_one_field():
    preview = show(lambda index: {"ids": list(range(index, index + 100)), "label": index})
    assert rows(preview)["batch['ids'][j]"] == ["list of 100, each (2,)", "int64", "0 to 100"]
    assert "shape (100,): 1, 2, 3" in preview.to_html()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_graphs_are_taken_apart():
    geometric = pytest.importorskip("torch_geometric")
    graphs = [
        geometric.data.Data(torch.ones(nodes, 16), torch.zeros(2, nodes * 2).long())
        for nodes in (10, 11)
    ]
    preview = stoker.preview(geometric.loader.DataLoader(graphs, 2))
    assert rows(preview)["batch.edge_index"] == ["(2, 42)", "int64", "0 to 10"]
    assert "shape (2, 22)" in preview.to_html() and not pictures(preview)


def test_batches_that_the_dataset_makes():
    preview = show((torch.stack([CHW] * 5), torch.arange(5)), None)
    np.testing.assert_array_equal(pictures(preview), [PHOTO] * 10)


def test_more_images_than_labels():
    preview = show(0, collate_fn=lambda _: (torch.stack([CHW] * 6), torch.arange(2)))
    assert len(pictures(preview)) == 6 and "not the batch size" in preview.to_html()


def test_a_buffer_that_the_dataset_fills_again():
    buffer = torch.zeros(1)
    page = show(lambda index: buffer.fill_(index + 7), None).to_html()
    assert "[7]" in page and "[8]" in page


def test_classes_are_named():
    dataset = Photos(V2)
    dataset.classes = ["cat", "dog"]
    assert "1 (dog)" in stoker.preview(data.DataLoader(data.Subset(dataset, [1]))).to_html()
    dataset.target_transform = lambda label: 1 - label
    assert "(dog)" not in stoker.preview(data.DataLoader(dataset)).to_html()


def looped():
    value = {"a": 1}
    value["self"] = [value, None]
    return value


ODD = {
    "all NaN": (lambda: torch.full((2, 3, 9, 9), torch.nan), "486 NaN"),
    "NaN in a wave": (lambda: torch.randn(2, 2000).log().neg(), "NaN"),
    "constant": (lambda: torch.full((2, 9, 9), -3.5), "-3.5 to -3.5"),
    "huge": (lambda: np.linspace(-1, 1, 162).reshape(2, 9, 9) * 1.7e308, "1.7e+308"),
    "large integers": (lambda: torch.full((2, 9, 9), 2**62), str(2**62)),
    "complex": (lambda: torch.full((2, 9, 20), 3 + 4j), "5 to 5 in magnitude"),
    "sparse": (lambda: torch.eye(2).to_sparse(), "sparse float32"),
    "nested": (
        lambda: torch.nested.as_nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        "(2..3,)",
    ),
    "meta": (lambda: torch.ones(2, 3, 9, 9, device="meta"), "on meta"),
    "gradient": (lambda: torch.ones(2, 3, requires_grad=True), "1 to 1"),
    "float8": (lambda: torch.ones(2, 9, 9).to(torch.float8_e4m3fn), "float8_e4m3fn"),
    "no values": (lambda: torch.ones(2, 0, 9, 9), "(2, 0, 9, 9)"),
    "no rows": (lambda: torch.ones(0, 3, 9, 9), "(0, 3, 9, 9)"),
    "many axes": (lambda: torch.rand(2, 2, 2, 2, 9, 9), "(2, 2, 2, 2, 9, 9)"),
    "strings": (lambda: np.array(["a", "b"]), "NumPy str"),
    "big-endian": (lambda: pixels(2, 20, 20).astype(">u2"), "NumPy uint16"),
    "bytes": (lambda: [b"\0" * 10**6] * 2, "length 1000000"),
    "None": (lambda: None, "None"),
    "empty": (dict, "dict"),
    "loop": (looped, "batch['a']"),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("batch_size", [2, None])
@pytest.mark.parametrize("name", ODD)
def test_odd_batches(name, batch_size):
    make, said = ODD[name]
    preview = show(0, batch_size, 1, collate_fn=lambda _: make())
    assert said in str(preview)


def test_an_empty_loader_says_why():
    assert str(show(0, count=0)).endswith("gave no batch: it has no samples.")
    assert "drop_last=True" in show(0, 4, drop_last=True).to_html()


def test_the_page_has_a_bound():
    noise = torch.from_numpy(pixels(3, 200, 200))
    sample = {f"crop {n}": noise for n in range(14)} | dict.fromkeys(range(100), "text " * 10000)
    preview = stoker.preview(data.DataLoader([sample] * 24, None), 24)
    assert len(preview.to_html()) < 12e6 and "50 more fields are left out" in str(preview)


MARKUP = "<script>alert(1)</script><img src=x>\"'$x$\x1b[31m\u202e\ud800"


@pytest.fixture
def marked_up():
    sample = {MARKUP: CHW, "label": 0, "text": MARKUP, "<b>": "<i>"}
    cls = type("<script>", (Samples,), {"classes": [MARKUP]})
    return stoker.preview(data.DataLoader(cls(lambda _: sample, 2), 2))


def test_text_stays_text(marked_up, tmp_path):
    assert all(line.isprintable() for line in str(marked_up).splitlines())
    page = marked_up.to_html(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text("utf-8") == page
    assert marked_up._repr_html_() in page
    tags = set(re.findall(r"<(\w+)", marked_up._repr_html_()))
    assert tags == {"style", "div", "p", "b", "br", "span", "table", "tr", "th", "td", "img"}
    assert page.count("<img") == 2 and r"$x$\x1b[31m\u202e\ud800" in page


def test_every_style_is_under_the_previews_class(marked_up):
    style = re.search(r"<style>(.*)</style>", marked_up._repr_html_(), re.DOTALL)[1]
    selectors = re.findall(r"([^{}]+)\{", style.replace(":is(td,th)", "td"))
    assert selectors
    assert all(re.fullmatch(r"(div)?\.stoker-preview[^,]*", each.strip()) for each in selectors)


def test_the_page_shows_in_a_browser(marked_up, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("needs chromium on PATH")
    marked_up.to_html(tmp_path / "page.html")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
    flags += ["disable-background-networking", "disable-component-update", "window-size=900,900"]
    flags += [f"user-data-dir={tmp_path / 'browser'}", f"screenshot={tmp_path / 'page.png'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    command = [browser, *(f"--{flag}" for flag in flags), (tmp_path / "page.html").as_uri()]
    subprocess.run(command, capture_output=True, check=True, timeout=150)
    screen = Image.open(tmp_path / "page.png").convert("RGB").tobytes()
    assert screen.count(PHOTO[60].tobytes()) == 2


def test_the_function_is_not_hidden_by_its_modules():
    assert callable(stoker.preview) and "preview" in stoker.__all__
