"""The choice between threads and processes for a compiled plan over files."""

import pytest
from support import assert_same, eager_workers, epoch, photo_folder, workers_of
from torchvision import transforms as v1

from stoker import DataLoader
from stoker.run.auto import epoch_tuner
from stoker.run.auto.worker_kind import WorkerKind


def kinds(on_threads, on_processes, step, load=12):
    """T or P for each epoch, on two cores. A kind's first epoch takes twice as long."""
    kind, used = WorkerKind(), ""
    for _ in range(6):
        used += "P" if kind.is_processes else "T"
        pace = on_processes if kind.is_processes else on_threads
        kind.saw_epoch(pace * (1 + (used.count(used[-1]) == 1)), step, load, 2)
    return used


@pytest.mark.parametrize(
    ("paces", "expected"),
    [
        ((31, 22, 20), "TTPPPP"),  # the step holds the GIL
        ((31, 30, 20), "TTPPTT"),  # something else is slow
        ((21, 21, 20), "TTTTTT"),  # the step lets go of it
        ((9, 7, 0), "TTTTTT"),  # there is no step
    ],
)
def test_processes_are_tried_once_and_kept_only_if_they_are_faster(paces, expected):
    assert kinds(*paces) == expected


def test_the_batches_are_the_same_across_a_change_of_kind(tmp_path, monkeypatch):
    transform = v1.Compose([v1.RandomResizedCrop(32), v1.ToTensor()])
    dataset = photo_folder(tmp_path, transform, count=24)
    loader, plain = DataLoader(dataset, 2, True), DataLoader(dataset, 2, True, compile=False)
    turns = iter([True, False, False])
    monkeypatch.setattr(epoch_tuner, "_TELLING_SECONDS", 0)
    monkeypatch.setattr(
        WorkerKind, "saw_epoch", lambda self, *_: setattr(self, "is_processes", next(turns))
    )
    forked = []
    with eager_workers():
        for seed in range(3):
            batches = epoch(loader, seed)
            forked.append(bool(workers_of()))
            plain.num_workers = 0
            assert_same(batches, epoch(plain, seed))
    assert forked == [False, True, False]
