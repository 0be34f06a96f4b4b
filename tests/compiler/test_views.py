"""A view behaves as in the user's own code: its strides decide last bits, and writes reach it."""

import tracemalloc

import cv2
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from cells import SIZE, written
from support import assert_same, epoch, picture, runs_compiled, settle

import stoker
from stoker import DataLoader
from stoker.cache.codec import pack, unpack
from stoker.memory.strides import strides_of

VALUES = np.random.default_rng(1).normal(size=(SIZE, 200, 37)).astype(np.float32)


def dataset_for(body, folder):
    dataset = written(
        body,
        paths=[str(folder / f"{number}.npy") for number in range(SIZE)],
        table=pd.DataFrame(VALUES[:, 0].copy()),
        cubes=torch.tensor(VALUES),
        weights=torch.arange(1.0, 9.0),
        zeros=np.eye(SIZE, 1, dtype=np.float32),
    )
    dataset.zeros[1:] = -0.0
    type(dataset).__getitem__.__globals__.update(cv2=cv2, soundfile=soundfile)
    return dataset


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("views")
    for number, values in enumerate(VALUES):
        np.save(folder / f"{number}.npy", values)
        picture(40, 50, number).save(folder / f"{number}.npy.png")
        soundfile.write(folder / f"{number}.npy.wav", values[:, 0] / 9, 8000)
    settle()
    return folder


def assert_like_torch(body, folder, change=lambda _: None):
    dataset = dataset_for(body, folder)
    loader = DataLoader(dataset, 4, num_workers=0)
    for number in range(3):
        if number == 2:
            change(dataset)
        assert_same(list(loader), list(torch.utils.data.DataLoader(dataset, 4)))
    return loader


@pytest.mark.parametrize(
    "body",
    [
        "x = torch.from_numpy(np.load(self.paths[i])[:, :2])\nreturn (x - x.mean()) / x.std()",
        "return torch.sigmoid(torch.from_numpy(np.load(self.paths[i]))[:, 3])",
        "return torch.as_tensor(self.table.iloc[i].values).sum()",
        "return torch.sigmoid(torch.from_numpy(self.table.values[i]))",
        "return np.log1p(np.abs(self.table.iloc[i, ::-1].values)).sum()",
        "x = self.cubes[i].clone()[:, :7]\nx -= 1\nreturn x.mean()",
        "x = np.load(self.paths[i])[:, :3]\nx -= i\nreturn torch.from_numpy(x).mean()",
        "return np.clip(self.zeros[i], np.zeros(1, 'f4'), 1)",
        "x = np.load(self.paths[i])\nreturn x.mean(), x.std()",
    ],
)
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_last_bits_are_those_of_the_users_own_strides(body, folder):
    assert runs_compiled(assert_like_torch(body, folder))


@pytest.mark.parametrize("pick", ["max(a, b)", "max([a, b])", "[a, b][i % 2]"])
@pytest.mark.parametrize("target", ["a", "b", "m"])
def test_a_write_reaches_the_value_that_was_picked(pick, target, folder):
    body = f"a, b = self.cubes[i, 0, 0] * 1, self.cubes[i, 0, 1] * 1\nm = {pick}\n{target} += 1"
    assert_like_torch(f"{body}\nreturn a, b, m", folder)


def test_the_largest_element_is_looked_for_again(folder):
    body = "return self.cubes[i] / max(self.weights)"
    assert_like_torch(body, folder, lambda dataset: dataset.weights[:1].fill_(100))


@pytest.mark.parametrize("use", ["np.roll(x, i)", "np.roll(x, i), len(whole)"])
def test_a_batch_of_thin_slices_does_not_take_the_room_of_their_files(use, tmp_path):
    for number in range(SIZE):
        np.save(tmp_path / f"{number}.npy", np.full((500, 500), number, np.float32))
    settle()
    body = f"whole = np.load(self.paths[i])\nx = whole[:, 5]\nreturn {use}"
    loader = DataLoader(dataset_for(body, tmp_path), SIZE, num_workers=0)
    want = list(loader)
    tracemalloc.start()
    try:
        got, (_, peak) = list(loader), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_same(got, want)
    assert loader.stats().cache_hits == SIZE and peak < 4_000_000  # of 1 MB a file


@pytest.mark.parametrize(
    "view", ["np.load(self.paths[i])[:9, 8::-1]", "self.table.iloc[i, ::-1].values"]
)
def test_a_view_that_torch_refuses_is_refused_from_a_cache_or_a_frame_too(view, folder):
    loader = DataLoader(dataset_for(f"return {view}", folder), 4)
    for _ in range(3):
        with pytest.raises(ValueError, match="negative"):
            list(loader)


def test_opencvs_setting_is_followed(folder):
    body = "return cv2.resize(cv2.imread(self.paths[i] + '.png'), (37, 33), interpolation=2)"
    try:
        assert_like_torch(body, folder, lambda _: cv2.setUseOptimized(False))
    finally:
        cv2.setUseOptimized(True)


def test_random_crops_of_a_sound_do_not_fill_the_cache(folder):
    body = "return soundfile.read(self.paths[i] + '.wav', start=random.randrange(99), frames=9)[0]"
    loader = DataLoader(dataset_for(body, folder), 4, num_workers=0)
    assert len(epoch(loader)) == 3 and not loader.stats().cache_misses
    assert "cached" not in [step.how for step in loader.explain().steps]


@pytest.mark.parametrize("key", [np.s_[:, 3], np.s_[5:9, :4], np.s_[::9, None, :2]])
@pytest.mark.parametrize("make", [np.asarray, np.flip, np.transpose, torch.tensor])
def test_a_small_view_is_stored_small_and_comes_back_with_its_strides(key, make):
    view = make(VALUES[0])[key]
    entry = pack(view)
    assert entry.size <= view.nbytes + 64
    assert strides_of(unpack(entry)) == strides_of(view)
    assert unpack(entry).tolist() == view.tolist()


@stoker.cached
def column(number):
    return torch.from_numpy(VALUES[number])[:, 3]


def test_a_cached_function_gives_the_same_bits_with_the_cache_off():
    dataset = written("return torch.sigmoid(self.column(i))", column=column)
    assert_same(list(DataLoader(dataset, 4, cache=False)), list(DataLoader(dataset, 4)))
