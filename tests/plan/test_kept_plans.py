"""A plan lasts from epoch to epoch, and is not made or kept where it costs more than it saves."""

import io
import pickle
from itertools import islice
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from support import TorchLoader, assert_same, is_compiled, needs_fork, photo_folder, vision
from torch.utils.data import ConcatDataset, TensorDataset
from torchvision import datasets
from torchvision import transforms as v1

from stoker import DataLoader
from stoker.plan import budget, choice, race
from stoker.plan.budget import Budget


class Rows:
    def __init__(self, count=64):
        self.rows, self.scale = np.arange(count * 4, dtype=np.float32).reshape(count, 4), 1.0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.from_numpy(self.rows[index]) * self.scale


@pytest.fixture
def planning():
    with mock.patch.object(choice, "recognise", side_effect=choice.recognise) as recognise:
        yield recognise


def test_a_plan_is_made_once_for_whole_and_broken_epochs(planning):
    loader = DataLoader(Rows(), 4)
    for _ in range(3):
        list(loader), next(iter(loader))
    assert is_compiled(loader) and planning.call_count == 1


CHANGES = {
    "a parameter": lambda d, n: setattr(d.transform.transforms[0], "size", (4 + n, 4 + n)),
    "a step": lambda d, n: d.transform.transforms.__setitem__(0, v1.CenterCrop(4 + n)),
    "the chain": lambda d, n: setattr(d, "transform", cropping(4 + n)),
}


def cropping(side):
    return v1.Compose([v1.CenterCrop(side), v1.ToTensor()])


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("workers", [0, "auto"])
@pytest.mark.parametrize("files", [False, True])
def test_an_assignment_shows_in_the_next_batch(change, workers, files, tmp_path):
    def run(make, **arguments):
        dataset = photo_folder(tmp_path) if files else vision(datasets.CIFAR10, count=12)
        dataset.transform, batches = cropping(4), []
        loader = make(dataset, 3, **arguments)
        for _ in range(2):
            for batch in loader:
                batches.append(batch)
                CHANGES[change](dataset, len(batches))
        return batches

    assert_same(run(DataLoader, num_workers=workers), run(TorchLoader))


class Doubled(Rows):
    def __getitem__(self, index):
        return torch.from_numpy(self.rows[index]) * 2


class Centred(Rows):
    def __init__(self):
        super().__init__()
        self.mean = torch.ones(4)

    def __getitem__(self, index):
        return torch.from_numpy(self.rows[index]) - self.mean


@pytest.mark.parametrize("taken", [0, 1])
@pytest.mark.parametrize(
    ("make", "change"),
    [
        (Rows, lambda d: setattr(d, "__dict__", {**vars(d), "scale": 3.0})),
        (Rows, lambda d: setattr(d, "__class__", Doubled)),
        (lambda: TensorDataset(torch.ones(64, 2)), lambda d: d.tensors[0].requires_grad_()),
        (Centred, lambda d: d.mean.requires_grad_()),
        (
            lambda: vision(datasets.CIFAR10, cropping(40), count=12),
            lambda d: (
                setattr(d.transform.transforms[0], "__class__", v1.Resize)
                or vars(d.transform.transforms[0]).update(vars(v1.Resize((40, 40))))
            ),
        ),
    ],
)
def test_what_an_object_is_made_of_may_be_replaced(make, change, taken):
    loader = DataLoader(dataset := make(), 4, num_workers=0)
    assert is_compiled(loader) and list(loader)
    batches = iter(loader)
    list(islice(batches, taken))
    change(dataset)
    got, want = list(batches), list(TorchLoader(dataset, 4))[taken:]
    assert_same(got, want)


def test_a_closures_transform_may_be_rebound_in_mid_epoch(tmp_path):
    paths, transform = [path for path, _ in photo_folder(tmp_path).samples], cropping(4)

    class Guarded:
        def __len__(self):
            return len(paths)

        def __getitem__(self, index):
            try:
                return transform(Image.open(paths[index]).convert("RGB"))
            except OSError:
                return None

    for step, batch in enumerate(DataLoader(Guarded(), 2, num_workers=0)):
        assert batch.shape[-1] == 4 + step
        transform = cropping(5 + step)


@pytest.mark.budgeted
def test_a_dataset_that_changes_at_every_step_is_not_planned_at_every_step(planning, monkeypatch):
    monkeypatch.setattr(budget, "_SECONDS", 1e-6)
    monkeypatch.setattr(budget, "_SHARE", 0)
    dataset = type("Changing", (Rows,), {})()
    loader, want = DataLoader(dataset, 4), iter(TorchLoader(dataset, 4))
    for batch in loader:
        assert_same(batch, next(want))
        dataset.scale += 1
    assert planning.call_count == 2
    monkeypatch.setattr(Budget, "allows", lambda _: True)
    assert_same(list(loader), list(TorchLoader(dataset, 4)))
    assert planning.call_count == 3


@pytest.mark.spot_checked
@pytest.mark.budgeted
@pytest.mark.parametrize(("compiled", "plain"), [(1.0, 1e-9), (1.0, 2.0), (1e-10, 1e-9)])
def test_a_plan_is_dropped_if_the_plain_path_measures_faster(compiled, plain, monkeypatch):
    """The times are for samples that were just loaded. In the last case, only that is quick."""

    def seconds_a_sample(run, task):
        run(task)
        return plain if isinstance(getattr(run, "__self__", None), race.PlainPath) else compiled

    monkeypatch.setattr(race, "_seconds_a_sample", seconds_a_sample)
    monkeypatch.setattr(Budget, "allows", lambda _: True)
    monkeypatch.setattr(race, "_CLOSE_SECONDS", (0, 1))
    loader = DataLoader(Rows(), 4, num_workers=0)
    for _ in range(2):
        assert_same(list(loader), list(TorchLoader(loader.dataset, 4)))
    assert is_compiled(loader) == (compiled < plain)
    assert ("measured slower" in str(loader.explain())) == (plain < compiled)


@pytest.mark.spot_checked
@pytest.mark.budgeted
def test_a_dropped_plan_of_many_parts_is_no_longer_guarded(planning, monkeypatch):
    """Changes still show in the next batch, and new random code is seeded."""
    monkeypatch.setattr(race.Race, "plain_wins", lambda *_: True)
    monkeypatch.setattr(Budget, "allows", lambda _: True)

    def run(**options):
        parts = [Rows(2) for _ in range(60)] + [Rows(3000)]
        loader = DataLoader(ConcatDataset(parts), 4, num_workers=0, seed=0, **options)
        batches = list(islice(source := iter(loader), 40))
        explanation = str(loader.explain())
        planning.reset_mock()
        for scale in (2.0, RandomScale()):
            parts[-1].scale = scale
            batches.append(next(source))
        return batches, explanation

    want, _ = run(compile=False)
    with pytest.warns(RuntimeWarning, match="its batch is loaded a second time"):
        got, explanation = run()
    assert_same(got, want)
    assert "measured slower" in explanation
    assert planning.call_count == 0


class RandomScale:
    def __rmul__(self, other):
        return other * np.random.rand()


@pytest.mark.budgeted
def test_a_slow_first_try_does_not_win_a_race_for_the_plan(monkeypatch):
    plain_times, compiled_times = iter([5.2e-6, 2e-6, 2e-6]), iter([6.4e-6, *[5.5e-6] * 3])
    monkeypatch.setattr(race, "_seconds_a_sample", lambda run, _: next(run))
    task = SimpleNamespace(positions=range(1), part=lambda *_: None)
    contest = race.Race()
    for _ in range(8):
        contest.is_over(task, 1e-5)
    assert contest.plain_wins(compiled_times, SimpleNamespace(run=plain_times), task)


def test_one_stall_does_not_lose_a_race(monkeypatch):
    compiled_times = iter([1e-3, 2e-6, 2e-6, 2e-6])
    plain = SimpleNamespace(run=lambda _: 1e-5)
    monkeypatch.setattr(race, "_seconds_a_sample", lambda run, task: run(task))
    task, stalled = SimpleNamespace(positions=[0], part=lambda *_: None), race.Race()
    stalled._times = [1e-4] * 8
    assert not stalled.plain_wins(lambda _: next(compiled_times), plain, task)
    assert stalled.plain_wins(lambda _: 1e-3, plain, task)


@pytest.mark.spot_checked
@pytest.mark.budgeted
@needs_fork
def test_a_race_in_a_worker_adds_nothing_to_the_size_of_a_batch(monkeypatch, tmp_path):
    def plain_wins(self, compiled, plain, task):
        compiled(task)
        (tmp_path / "raced").touch()
        return False

    monkeypatch.setattr(race.Race, "plain_wins", plain_wins)
    monkeypatch.setattr(Budget, "allows", lambda _: True)
    dataset = Rows()
    dataset.rows = np.ones((64, 1 << 14), np.float32)
    forked = {"multiprocessing_context": "fork", "worker_init_fn": lambda _: None}
    loader = DataLoader(dataset, 4, num_workers=1, **forked)
    assert_same(list(loader), list(TorchLoader(dataset, 4)))
    assert (tmp_path / "raced").exists()
    assert loader._resources.tuner.estimates.batch_bytes == dataset.rows[:4].nbytes


def test_saving_autos_number_of_workers_warns_but_saving_the_loader_does_not(recwarn):
    loader = DataLoader(range(4))
    assert repr(pickle.loads(pickle.dumps(loader)).num_workers) == "auto" and not recwarn
    with pytest.warns(RuntimeWarning, match=r"int\(loader\.num_workers\)"):
        torch.save({"workers": loader.num_workers}, file := io.BytesIO())
    file.seek(0)
    assert torch.load(file) == {"workers": 0}
