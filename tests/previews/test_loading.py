"""Training after a preview equals training without one."""

import random
import sqlite3
import warnings

import numpy as np
import pytest
import torch
from support import Samples, assert_same, global_states, seed_all, workers_of
from torch.utils import data

import stoker


class Noisy(data.Dataset):
    def __init__(self):
        self.own = np.random.default_rng(1)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        draws = [torch.rand(()).item(), np.random.rand(), random.random(), self.own.random()]
        return torch.tensor([index, *draws])


class NoisyRows(data.IterableDataset):
    def __init__(self):
        self.rows, self.epochs = Noisy(), 0

    def __iter__(self):
        self.epochs += 1
        return (self.rows[index] + self.epochs for index in range(12))


class Rotating(data.Sampler):
    def __init__(self):
        self.order = list(range(12))

    def __iter__(self):
        self.order.append(self.order.pop(0))
        return iter(self.order)


class Jitter:
    def __init__(self):
        self.own = torch.Generator().manual_seed(2)

    def __call__(self, batch):
        return batch + torch.rand(1, generator=self.own) + torch.rand(1)


class LateJitter:
    own = None

    def __call__(self, index):
        self.own = self.own or np.random.default_rng(4)
        return torch.tensor([self.own.random()])


class Jittering(data.DataLoader):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.jitter = Jitter()

    def __iter__(self):
        return map(self.jitter, super().__iter__())


class Wrapper:
    def __init__(self, loader):
        self.loader, self.jitter = loader, Jitter()

    def __iter__(self):
        return map(self.jitter, self.loader)


def prepared(loader):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(loader)


def own():
    return torch.Generator().manual_seed(3)


KEPT = {"num_workers": 1, "persistent_workers": True}
LOADERS = {
    "torch": lambda: data.DataLoader(Noisy(), 4, True),
    "torch, generator": lambda: data.DataLoader(Noisy(), 4, True, generator=own()),
    "torch, kept workers": lambda: data.DataLoader(Noisy(), 4, True, **KEPT),
    "torch, sampler": lambda: data.DataLoader(Noisy(), 4, sampler=Rotating()),
    "torch, iterable": lambda: data.DataLoader(NoisyRows(), 4),
    "torch, late generator": lambda: data.DataLoader(Samples(LateJitter(), 12), 4),
    "stoker": lambda: stoker.DataLoader(Noisy(), 4, True),
    "seed": lambda: stoker.DataLoader(Noisy(), 4, True, seed=5),
    "shard": lambda: stoker.DataLoader(Noisy(), 4, True, shard="even"),
    "rng": lambda: stoker.DataLoader(Noisy(), 4, True, generator=own(), rng="torch"),
    "kept workers": lambda: stoker.DataLoader(Noisy(), 4, True, **KEPT),
    "sampler": lambda: stoker.DataLoader(Noisy(), 4, sampler=Rotating()),
    "iterable": lambda: stoker.DataLoader(NoisyRows(), 4),
    "batch_transform": lambda: stoker.DataLoader(
        Noisy(), 4, device="cpu", batch_transform=Jitter()
    ),
    "subclass": lambda: Jittering(Noisy(), 4, True),
    "wrapper": lambda: Wrapper(stoker.DataLoader(Noisy(), 4, True)),
    "prepared": lambda: prepared(data.DataLoader(Noisy(), 4, True)),
    "prepared stoker": lambda: prepared(stoker.DataLoader(Noisy(), 4, True, seed=5)),
    "prepared, batch_transform": lambda: prepared(
        stoker.DataLoader(Noisy(), 4, batch_transform=Jitter())
    ),
}


def train(make, look):
    seed_all()
    loader, seen = make(), []
    for _ in range(2):
        look(loader)
        for number, batch in enumerate(loader):
            seen.append(batch)
            if number == 1:
                look(loader)
    return seen, global_states()


def row_text(row):
    return f"[{', '.join(f'{each:.4g}' for each in row.tolist())}]"


@pytest.mark.parametrize("name", LOADERS)
def test_training_is_unchanged_by_previews_before_and_during_epochs(name):
    want = train(LOADERS[name], lambda loader: None)
    assert_same(train(LOADERS[name], lambda loader: stoker.preview(loader, 6)), want)


@pytest.mark.parametrize("name", LOADERS)
def test_it_shows_the_samples_that_training_then_gets(name):
    loader = LOADERS[name]()
    page = stoker.preview(loader, 6).to_html()
    rows = torch.cat(list(loader))
    assert [row_text(row) in page for row in rows] == [True] * 6 + [False] * 6


def test_the_place_the_statistics_and_the_workers_stay():
    loader = stoker.DataLoader(Noisy(), 4, True, seed=1, **KEPT)
    batches = iter(loader)
    next(batches)
    before = loader.state_dict(), loader.stats().batches, workers_of()
    stoker.preview(loader)
    assert (loader.state_dict(), loader.stats().batches, workers_of()) == before


def test_a_loaded_checkpoint_is_shown_and_still_resumes():
    first, second = (stoker.DataLoader(Noisy(), 4, True, seed=1) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    rest = list(batches)
    assert row_text(rest[0][0]) in stoker.preview(second, 1).to_html()
    assert_same(list(second), rest)


def opencv_draw(_=None):
    import cv2

    return cv2.randu(np.zeros(2), 0, 1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("cls", [data.DataLoader, stoker.DataLoader])
def test_opencvs_generator_stays(cls, workers):
    import cv2

    cv2.setRNGSeed(1)
    want = opencv_draw()
    cv2.setRNGSeed(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        # This frame names torch's generator, which must not count as another thread's drawing.
        rows = Samples(lambda _: torch.rand(2) + torch.from_numpy(opencv_draw()))
        stoker.preview(cls(rows, 4, num_workers=workers))
    assert_same(opencv_draw(), want)
    assert not workers_of()


def test_a_connection_stays_on_its_thread_and_the_page_says_what_that_costs():
    connection = sqlite3.connect(":memory:")
    rows = Samples(lambda _: opencv_draw() + connection.execute("select 1").fetchone()[0])
    assert "OpenCV's generator, the preview has moved" in str(stoker.preview(data.DataLoader(rows)))
    connection.close()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpus_generator_stays():
    loader = stoker.DataLoader(Noisy(), 4, device="cuda", batch_transform=torch.rand_like)
    before = torch.cuda.get_rng_state()
    assert "float32 on cuda:0" in str(stoker.preview(loader))
    assert_same(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("cls", [data.DataLoader, stoker.DataLoader])
def test_an_error_comes_through_and_leaves_nothing_behind(cls):
    before = global_states()
    with pytest.raises(ZeroDivisionError):
        stoker.preview(cls(Samples(lambda index: 1 / 0), 2, True, num_workers=1))
    assert_same(global_states(), before)
    assert not workers_of()


def test_it_reads_no_more_batches_than_it_needs():
    class Endless(data.IterableDataset):
        def __iter__(self):
            yield from range(12)
            raise AssertionError("read too far")

    assert "first 3 batches" in str(stoker.preview(data.DataLoader(Endless(), 4), 12))


def test_a_class_that_keeps_an_iterator_is_not_advanced():
    class Repeating(data.DataLoader):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.iterator = super().__iter__()

        def __iter__(self):
            return self.iterator

    loader = Repeating(range(8), 4)
    assert "its own __iter__ was not run" in str(stoker.preview(loader))
    assert len(list(loader)) == 2


def test_what_can_be_read_only_once_is_refused_and_left_whole():
    class Once(data.IterableDataset):
        def __init__(self):
            self.rows = (index for index in range(8))

        def __iter__(self):
            return self.rows

    for loader, message in [
        (data.DataLoader(Once()), "dataset.rows, an iterator"),
        (data.DataLoader(range(8), sampler=iter(range(8))), "use up the loader's sampler"),
        (data.DataLoader(data.datapipes.iter.IterableWrapper(range(8))), "cannot copy a DataPipe"),
    ]:
        with pytest.raises(TypeError, match=message):
            stoker.preview(loader)
        assert len(list(loader)) == 8


def test_an_iterator_that_each_epoch_makes_anew_is_fine():
    class Anew(data.IterableDataset):
        def __iter__(self):
            self.rows = iter(range(8))
            return self.rows

    loader = data.DataLoader(Anew(), 4)
    list(loader)
    assert "8 samples" in str(stoker.preview(loader))


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"got a Noisy.*stoker.DataLoader\(dataset\)"):
        stoker.preview(Noisy())
    for samples, error in [(0, ValueError), (257, ValueError), (2.0, TypeError), (True, TypeError)]:
        with pytest.raises(error, match="samples should be"):
            stoker.preview(data.DataLoader(Noisy()), samples)
