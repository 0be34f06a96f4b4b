"""`explain()` says what runs, and calls no step cached or compiled that is not."""

from xml.etree import ElementTree

import numpy as np
import pytest
from cells import written
from scipy.io import wavfile
from support import Samples, opaque, photo_folder, picture, settle
from torch.utils.data import IterableDataset
from torchvision import datasets
from torchvision import transforms as v1

from stoker import Cache, DataLoader

WHOLE, FUSED, AS_IS = "compiled, whole batch", "compiled, per sample", "as it is, per sample"


def resizing(side):
    return v1.Compose([v1.Resize((side, side)), v1.ToTensor()])


def hows(loader):
    return {step.name: step.how for step in loader.explain().steps}


@pytest.mark.parametrize("read_from_source", [False, True])
@pytest.mark.parametrize(("collate_fn", "uncached"), [(None, WHOLE), (list, FUSED)])
@pytest.mark.parametrize("side", [20, 200])
def test_a_resize_is_cached_only_if_it_shrinks(
    tmp_path, side, collate_fn, uncached, read_from_source
):
    class Own(datasets.ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(index)

    # Without a draw, the samples that `list` collates would be kept whole.
    steps = [*resizing(side).transforms, v1.RandomErasing()]
    dataset = photo_folder(tmp_path, v1.Compose(steps))
    dataset.__class__ = Own if read_from_source else datasets.ImageFolder
    loader = DataLoader(dataset, 4, num_workers=0, collate_fn=collate_fn, cache="50MB")
    list(loader)
    shrinks = side == 20
    assert hows(loader)["Resize"] == ("cached" if shrinks else uncached)
    # The cache holds 12 images at their own size, of at least 60 by 79, or at 20 by 20.
    assert (0 < loader.stats().cache_bytes < 12 * 3 * 60 * 79) == shrinks


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("on_disk", [False, True])
def test_nothing_is_called_cached_once_the_cache_has_kept_nothing(tmp_path, on_disk):
    cache = Cache(0, directory=tmp_path / "cache" if on_disk else None)
    loader = DataLoader(photo_folder(tmp_path / "photos", resizing(20)), 4, cache=cache)
    for _ in range(2):
        list(loader)
        assert hows(loader)["decode"] == ("cached" if on_disk else "every epoch")
    assert bool(loader.stats().cache_hits) == on_disk


def test_batches_that_a_compiled_plan_leaves_to_the_plain_path_are_counted(tmp_path):
    dataset = photo_folder(tmp_path, v1.ToTensor(), count=16)
    for number, (path, _) in enumerate(dataset.samples):
        picture(20, 40 if number in (1, 3) else 30).save(path)
    settle()
    loader = DataLoader(dataset, 1, num_workers=0)
    assert hows(loader)["ToTensor"] == WHOLE and "could not be" not in str(loader.explain())
    list(loader)
    assert "2 of the batches so far could not be compiled" in str(loader.explain())


def test_a_reader_whose_arguments_keep_it_from_the_cache_is_not_called_cached(tmp_path):
    path, cache = str(tmp_path / "sound.wav"), Cache("10MB")
    wavfile.write(path, 8000, np.arange(9, dtype=np.int16))
    settle()

    def cached_steps(arguments):
        body = f"random.random()\nreturn self.read(self.path{arguments})[1].copy()"
        dataset = written(body, read=wavfile.read, path=path)
        loader = DataLoader(dataset, 4, num_workers=0, cache=cache)
        list(loader)
        return [step.name for step in loader.explain().steps if step.how == "cached"]

    assert "wavfile.read" in cached_steps("")[0] and not cached_steps(", mmap=True")


def cells_of(html):
    """The parser is strict, so a tag that is left open fails too."""
    root = ElementTree.fromstring(html)
    assert {each.tag for each in root.iter()} <= {
        *("div", "table", "thead", "tbody", "tr", "th", "td", "p")
    }
    rows = [[cell.text or "" for cell in row] for row in root.iter("tr")]
    return rows, [line.text for line in root.iter("p")]


def test_the_fields_keep_their_values_and_are_printed_in_other_words():
    class Numbers(IterableDataset):
        def __iter__(self):
            return iter(range(5))

    explanation = DataLoader(Numbers(), num_workers=1).explain()
    step = explanation.steps[0]
    assert (step.kind, step.how) == ("opaque", "as it is")
    assert step.why == "a stream has no indices to plan for"
    rows, below = cells_of(explanation._repr_html_())
    assert rows[0] == ["Step", "Kind", "Runs", "Why it is not faster"]
    assert rows[1][:3] == ["iter(Numbers)", "unknown", "unchanged"]
    assert rows[1][3].startswith("an IterableDataset has no indices")
    assert below == ["Runs in 1 worker process: num_workers=1."]
    lines = [" ".join(line.split()) for line in str(explanation).splitlines()]
    assert lines == [*(" ".join(row).strip() for row in rows), "", *below]


def test_a_dataset_with_a_random_transform_is_not_printed_as_deterministic(tmp_path):
    dataset = photo_folder(tmp_path, v1.Compose([v1.RandomCrop(9), v1.ToTensor()]))
    loader = DataLoader(dataset, 4, num_workers=0, collate_fn=list, cache="10MB")
    list(loader)
    assert loader.explain().steps[0].kind == "pure"
    assert cells_of(loader.explain()._repr_html_())[0][1][:2] == ["ImageFolder[i]", "random"]


def test_the_users_text_stays_text_in_a_notebook(tmp_path):
    name = "<b>&amp;</td>"
    dataset = photo_folder(tmp_path / "photos", resizing(20))
    dataset.__class__ = type(f"{name}\n", (datasets.ImageFolder,), {})
    loader = DataLoader(dataset, 4, cache=Cache("10MB", directory=tmp_path / "a&amp;b"))
    rows, below = cells_of(loader.explain()._repr_html_())
    assert rows[1][0] == f"{name}\\n[i]" and "a&amp;b" in below[-1]


def test_stats_are_one_table_in_a_terminal_and_in_a_notebook():
    loader = DataLoader(Samples(opaque(lambda i: 1 / i)), 12, num_workers=0, on_error="skip")
    assert "0 batches, 0 samples" in str(loader.stats())
    with pytest.warns(RuntimeWarning, match="Skipped"):
        list(loader)
    rows, _ = cells_of(loader.stats()._repr_html_())
    assert dict(rows)["Loaded"] == "2 batches, 23 samples"
    assert dict(rows)["Skipped"] == "1 sample, listed in loader.skipped"
    assert "Workers that died" not in dict(rows)
    lines = [" ".join(line.split()) for line in str(loader.stats()).splitlines()]
    assert lines == [" ".join(row).strip() for row in rows]
