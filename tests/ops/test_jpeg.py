"""An opened JPEG is decoded by the kernel, as far as it is needed, and no code can tell."""

import io
import random

import pytest
from PIL import Image, ImageFile
from recording import assert_like_plain, dataset_of, loader_for, plain_epoch
from support import assert_same, epoch, picture, settle

from stoker.adapters.pillow import lazy_image_test, pixels_behind
from stoker.kernels.libjpeg import binding
from stoker.ops import jpeg
from stoker.ops.image.program import ImageProgram

pytestmark = pytest.mark.skipif(
    bool(lazy_image_test.failure) or not binding(), reason="needs Pillow 11, with libjpeg-turbo"
)

BODY = """
n = random.randint
with open(self.paths[i], "rb") as file:
    opened = Image.open(file)
    {before}
    try:
        image = opened.convert("RGB")
    except OSError as error:
        return repr(error)
    position = file.tell()
views = [image.crop((n(0, 60), n(0, 60), n(70, 130), n(70, 130))) for _ in range(n(1, 2))]
return [view.resize((50, 40)).tobytes() for view in views], position, opened.fp, repr(image.info)
"""


def encoded(image, **options):
    image.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def saved(folder, contents):
    for number, content in enumerate(contents):
        (folder / f"{number}.jpg").write_bytes(content)
    settle()
    return [str(folder / f"{number}.jpg") for number in range(len(contents))]


def crops_of(paths, before=""):
    return dataset_of(BODY.format(before=before), size=len(paths), paths=paths)


@pytest.fixture
def by_kernel(monkeypatch):
    """For each image that was offered to the kernel, whether it was taken."""
    taken, real = [], jpeg.load_later

    def load_later(image):
        taken.append((program := real(image)) is not None)
        return program

    monkeypatch.setattr(jpeg, "load_later", load_later)
    return taken


@pytest.mark.parametrize("cache", [False, "50MB"])
def test_files_as_people_save_them(tmp_path, by_kernel, cache):
    image, noise = picture(150, 171), random.Random(0).randbytes(3 * 300 * 300)
    long = encoded(Image.frombytes("RGB", (300, 300), noise), quality=98)
    taken = [encoded(image, subsampling=each, dpi=(9, 9)) for each in (0, 1, 2)]
    taken += [encoded(image, restart_marker_rows=1), encoded(image, keep_rgb=True), long]
    left = [encoded(image, progressive=True), encoded(image.convert("L")), taken[0] + b"\0"]
    paths = saved(tmp_path, [*taken, *left, taken[0] + long, encoded(image.convert("CMYK"))])
    assert_like_plain(crops_of(paths), cache=cache, epochs=1)
    assert by_kernel[:6] == [True] * 6 and not any(by_kernel[6:])


def test_an_image_that_the_dataset_holds_is_an_ordinary_one_after_its_sample(tmp_path):
    held = Image.open(saved(tmp_path, [encoded(picture(150, 171))])[0])
    body = "return self.held.resize((random.randint(70, 90), 80)).tobytes()"
    epoch(loader_for(dataset_of(body, size=1, held=held), cache=False))
    assert held.fp is None and not pixels_behind(held)


def test_a_draft_is_left_to_pillow(tmp_path, by_kernel):
    paths = saved(tmp_path, [encoded(picture(300, 300))])
    assert_like_plain(crops_of(paths, "opened.draft('RGB', (150, 150))"), cache=False)
    assert by_kernel and not any(by_kernel)


@pytest.mark.parametrize("loads_truncated", [False, True])
def test_damage_gives_pillows_pixels_or_its_error_at_the_same_line(
    tmp_path, monkeypatch, by_kernel, loads_truncated
):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", loads_truncated)
    clean, draws, contents = encoded(picture(150, 171)), random.Random(0), []
    scan = clean.index(b"\xff\xda") + 14
    for _ in range(20):
        at = draws.randrange(scan, len(clean) - 9)
        contents += [clean[:at], clean[:at] + b"\xff\xd9", clean[:at] + clean[at + 7 :]]
        contents += [clean[:at] + bytes([0xFF, draws.randrange(256)]) + clean[at:]]
    table = clean.index(b"\xff\xc4") + 5
    contents += [clean[:table] + b"\x09" + clean[table + 1 :]]
    repairs, real = [], jpeg.JpegFile.by_pillow
    monkeypatch.setattr(jpeg.JpegFile, "by_pillow", lambda *a: repairs.append(1) or real(*a))
    assert_like_plain(crops_of(saved(tmp_path, contents)), cache=False, epochs=2)
    assert repairs and set(by_kernel) == {False, True}


@pytest.mark.spot_checked
def test_the_spot_check_compares_the_decoder_with_pillows(tmp_path, monkeypatch):
    other, real = encoded(picture(150, 171, seed=1)), ImageProgram.decode
    monkeypatch.setattr(ImageProgram, "decode", lambda self, _: real(self, other))
    body = "return Image.open(self.path).convert('RGB').tobytes(), random.random()"
    dataset = dataset_of(body, path=saved(tmp_path, [encoded(picture(150, 171))])[0])
    with pytest.warns(RuntimeWarning, match="disagree"):
        assert_same(epoch(loader_for(dataset, cache=False)), plain_epoch(dataset))
