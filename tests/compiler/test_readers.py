"""Readers that answer from the cache behave as the real ones do."""

import copy
import pickle
import shutil

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin
from support import assert_same, epoch, full_text, photo_folder, picture, settle
from torchvision import io as vision_io
from torchvision import transforms

from stoker import DataLoader

REAL = (cv2.imread, Image.open)
SEEN = []


class Files:
    def __init__(self, paths, use):
        self.paths, self.use = paths, use

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        try:
            return self.use(self.paths[index])
        except Exception as error:
            return repr(error)[:12]


@pytest.fixture
def paths(tmp_path):
    image, exif, notes = picture(64, 80), Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    notes.add_text("note", "text")
    files = {
        "plain.jpg": (image, {}),
        "turned.jpg": (image, {"exif": exif}),
        "grey.jpg": (image.convert("L"), {}),
        "cmyk.jpg": (image.convert("CMYK"), {}),
        "noted.png": (image, {"pnginfo": notes, "transparency": (1, 2, 3)}),
        "alpha.png": (image.convert("RGBA"), {}),
        "palette.png": (image.convert("P"), {"transparency": 2}),
        "moving.png": (image, {"save_all": True, "append_images": [image.rotate(9)]}),
        "bits.png": (image.convert("1"), {}),
        "other.bmp": (image, {}),
    }
    for name, (content, options) in files.items():
        content.save(tmp_path / name, **options)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "plain.jpg").read_bytes()[:-400])
    settle()
    return [str(tmp_path / name) for name in (*files, "cut.jpg", "missing.jpg")]


def facts(image):
    pixels = np.array(image)
    return (
        pixels,
        type(image).__name__,
        image.mode,
        image.format,
        repr(image.info),
        image.getpalette(),
    )


def thumbnail(path):
    image = Image.open(path)
    image.thumbnail((16, 16))
    return facts(image)


def drawn_on(path):
    image = Image.open(path)
    before = facts(image)
    image.paste(0, (0, 0, 9, 9))
    return before, facts(image), getattr(image, "text", None), image.fp is None


def last_frame(path):
    with Image.open(path) as image:
        first = facts(image)
        image.seek(getattr(image, "n_frames", 1) - 1)
        return first, facts(image)


def closed_too_early(path):
    with open(path, "rb") as file:
        image = Image.open(file)
    return facts(image)


def written_to(path):
    import cv2 as local

    image = local.imread(path, local.IMREAD_UNCHANGED)
    image += 1
    return image, image.flags.writeable, image.flags.owndata, image.strides


USES = {
    "as it is": lambda path: facts(Image.open(path)),
    "upright": lambda path: facts(ImageOps.exif_transpose(Image.open(path)).convert("RGBA")),
    "copied": lambda path: facts(pickle.loads(pickle.dumps(copy.copy(Image.open(path))))),
    "flags": lambda path: (cv2.imread(path), cv2.imread(path, 0), cv2.imread(path, flags=-1)),
    "torchvision": lambda path: (image := vision_io.decode_image(path, "RGB"), image.add_(1)),
    **{
        use.__name__: use for use in (thumbnail, drawn_on, last_frame, closed_too_early, written_to)
    },
}


def assert_cached_and_exact(dataset, **arguments):
    loader = DataLoader(dataset, 3, collate_fn=list, num_workers=0, cache="90MB", **arguments)
    want = epoch(DataLoader(dataset, 3, collate_fn=list, num_workers=0, compile=False))
    for _ in range(3):
        assert_same(epoch(loader), want)
    assert loader.stats().cache_hits, str(loader.explain())
    return loader


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("use", USES)
def test_any_use_of_an_image(paths, use):
    assert_cached_and_exact(Files(paths, USES[use]))


def test_a_rewritten_file(paths):
    dataset = Files(paths, lambda path: (np.array(Image.open(path)), cv2.imread(path)))
    loader = assert_cached_and_exact(dataset)
    picture(64, 80, 5).save(paths[0])
    assert_same(next(iter(loader))[0], dataset[0])


def onlooker():
    SEEN.append((globals()["cv2"].imread, globals()["Image"].open))


def test_other_code_sees_the_real_readers(paths):
    assert_cached_and_exact(Files(paths, lambda path: (cv2.imread(path), onlooker())))
    assert set(SEEN) == {REAL}


class Counting(Files):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return self.read(index), isinstance(self.use, transforms.Compose), len(self.use.transforms)

    def read(self, index):
        self.last = index
        return self.use(Image.open(self.paths[index]).convert("RGB"))


def test_writes_to_self_reach_the_dataset(paths):
    chain = transforms.Compose([transforms.RandomResizedCrop(9), transforms.ToTensor()])
    assert_cached_and_exact(dataset := Counting(paths[:4], chain))
    assert (dataset.calls, dataset.last) == (16, 3)


class Straight(Files):
    def __getitem__(self, index):
        return self.use(cv2.resize(cv2.imread(self.paths[index]), (8, 8)))


@pytest.mark.parametrize("use", [lambda image: image / 255, np.sort])
def test_a_file_that_cannot_be_read_is_named(paths, use):
    with pytest.raises(cv2.error) as caught:
        list(DataLoader(Straight([paths[0], paths[-1]], use), 2))
    assert "sample 1" in full_text(caught.value)


def dicom_uses(pydicom):
    def tags_too(path):
        file = pydicom.dcmread(path)
        pixels = file.pixel_array
        pixels += 1
        return (
            file.Rows,
            "Columns" in file,
            len(file),
            file.__class__.__name__,
            np.shares_memory(file.pixel_array, pixels),
            pixels,
        )

    def changed(path):
        file = pydicom.dcmread(path)
        file.PixelData = bytes(len(file.PixelData))
        return file.pixel_array

    return [lambda path: pydicom.dcmread(path).pixel_array, tags_too, changed]


@pytest.mark.parametrize("use", range(3))
def test_dicom(shared_data, tmp_path, use):
    import pydicom

    found = [
        *sorted((shared_data / "dicom/series/fruit").iterdir())[:2],
        *shared_data.glob("dicom/syntaxes/*/*"),
    ]
    copies = [shutil.copy(path, tmp_path / f"{n}.dcm") for n, path in enumerate(found)]
    settle()
    assert_cached_and_exact(Files([*copies, shared_data / "README.md"], dicom_uses(pydicom)[use]))


class WeakAndStrong(torch.utils.data.Dataset):
    def __init__(self, folder, *chains):
        self.folder, self.chains = folder, chains

    def __len__(self):
        return len(self.folder)

    def __getitem__(self, index):
        views = []
        for chain in self.chains:
            self.folder.transform = chain
            views.append(self.folder[index])
        return views


def test_a_wrapper_that_sets_the_inner_datasets_transform(tmp_path):
    sizes = [transforms.Compose([transforms.Resize((n, n)), transforms.ToTensor()]) for n in (5, 7)]
    assert_cached_and_exact(WeakAndStrong(photo_folder(tmp_path), *sizes))


def counted(path):
    counted.calls += 1
    return cv2.imread(path)


def test_what_could_tell_a_rewritten_function_apart(paths):
    counted.calls, options = 0, [cv2.imread]
    assert_cached_and_exact(Files(paths, lambda path: counted(path)))
    assert counted.calls == 4 * len(paths)
    assert_cached_and_exact(Files(paths, lambda p: (cv2.imread(p), options[0] is cv2.imread)))
    dropped = Files(paths[:3], lambda path: (Image.open(path).load()[1, 1], cv2.imread(path)))
    assert_cached_and_exact(dropped)
