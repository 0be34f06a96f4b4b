"""`num_workers="auto"` gives what torch's default gives, and uses workers only where it may."""

import collections
import functools
import multiprocessing
import os
import select
import sqlite3
import sys
import threading
import time
import types
import weakref

import albumentations
import cv2
import h5py
import lmdb
import numpy as np
import pandas as pd
import pytest
import torch
from recording import dataset_of, need_plain_builtins
from support import (
    Samples,
    TorchLoader,
    assert_same,
    eager_workers,
    epoch,
    needs_fork,
    photo_folder,
    picture,
    pixels,
    with_pid,
    workers_of,
)
from torchvision import datasets
from torchvision import transforms as v1

from stoker import DataLoader
from stoker.memory import limits
from stoker.run.auto.tuner import Conditions, Tuner
from stoker.run.timing import Cost

HANDLE = None


def used_workers(loader):
    with eager_workers():
        return any(int(pid) != os.getpid() for batch in loader for pid in batch[-1])


def video(folder):
    writer = cv2.VideoWriter(str(folder / "v.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 5, (16, 16))
    writer.write(pixels(16, 16, 3))
    writer.release()
    return cv2.VideoCapture(str(folder / "v.avi"))


def held_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock


HANDLES = {
    "BufferedReader": lambda folder: open(__file__, "rb"),  # noqa: SIM115
    "VideoCapture": video,
    "h5py": lambda folder: h5py.File(folder / "data.h5", "w"),
    "Connection": lambda folder: sqlite3.connect(folder / "data.db"),
    "Environment": lambda folder: lmdb.open(str(folder / "data.lmdb")),
    "lock": lambda folder: held_lock(),
    "generator": lambda folder: (number for number in range(9)),
    "tensor on meta": lambda folder: torch.empty(3, device="meta"),
}


class Holding(Samples):
    def __init__(self, held):
        super().__init__(with_pid)
        self.held = held


def test_searching_long_containers_counts_as_a_cost_of_starting_workers():
    def waiting(index):
        time.sleep(0.02)
        return index, os.getpid()

    dataset = Samples(waiting, 48)
    dataset.rows = [[number] for number in range(400_000)]
    loader = DataLoader(dataset, 2)
    assert used_workers(loader)
    tuner = loader._resources.tuner
    assert tuner.scan_seconds > 0
    tuner.scan_seconds = 1000
    assert {int(pid) for batch in loader for pid in batch[-1]} == {os.getpid()}
    assert "long lists and dicts" in str(loader.explain())
    dataset.rows = []
    assert used_workers(loader)


@pytest.mark.parametrize("kind", HANDLES)
def test_a_handle_keeps_the_work_in_the_calling_thread(kind, tmp_path, monkeypatch):
    handle = HANDLES[kind](tmp_path)
    monkeypatch.setitem(globals(), "HANDLE", handle)
    holder = Holding(handle)
    holders = {
        "dataset.held": Holding(handle),
        "dataset.held['deep'][0]": Holding({"deep": [types.SimpleNamespace(it=handle)]}),
        "an entry of dataset.held": Holding([*[(1, None)] * 999, (1, [handle])]),
        "an entry of dataset.held is": Holding([*[None] * 999, weakref.ref(holder)]),
        "HANDLE": Samples(lambda i: (HANDLE is None, os.getpid())),
        "handle": Samples(lambda i: (handle is None, os.getpid())),
    }
    for path, dataset in holders.items():
        loader = DataLoader(dataset, 2)
        assert not used_workers(loader)
        assert loader.explain().reason.startswith(path)
        assert kind in loader.explain().reason


@pytest.mark.parametrize("kind", ["BufferedReader", "VideoCapture"])
@needs_fork
def test_given_workers_warn_of_a_shared_offset(kind, tmp_path):
    with pytest.warns(RuntimeWarning, match=r"dataset\.held is an open .* file offset"):
        list(DataLoader(Holding(HANDLES[kind](tmp_path)), 8, num_workers=2))


class Tabular:
    def __init__(self):
        self.frame = pd.DataFrame({"name": list("abcdefgh" * 3), "value": np.arange(24.0)})
        self.names, self.draw = self.frame["name"].values, np.random.randint
        self.frame["count"] = self.frame["value"].astype("Int64")
        self.frame["kind"] = self.frame["name"].astype("category")
        self.rows, self.records = np.ones((24, 9000)), [{"n": n, "box": [n]} for n in range(999)]

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        row, record = self.frame.iloc[index], self.records[index]
        return self.names[index], row.value, self.rows[index], record["box"], os.getpid()


def test_usual_datasets_get_workers():
    assert used_workers(DataLoader(Tabular(), 2))
    for _ in range(2):
        dataset = Tabular()
        loader = DataLoader(dataset, 2)
        with eager_workers():
            assert_same([b[:-1] for b in loader], [b[:-1] for b in TorchLoader(dataset, 2)])
        assert loader.explain().workers == 2, loader.explain()


def test_photos_get_workers_and_the_same_pixels(shared_data):
    transform = v1.Compose([v1.RandomResizedCrop(64), v1.RandAugment(), v1.ToTensor()])
    dataset = datasets.ImageFolder(shared_data / "photos", transform)
    loader = DataLoader(dataset, 16, True)
    with eager_workers():
        assert_same(epoch(loader), epoch(DataLoader(dataset, 16, True, num_workers=0)))
    assert loader.stats().workers == 2


def test_albumentations_gets_workers_and_never_repeats():
    augment, image = albumentations.Compose([albumentations.GaussNoise(p=1)]), pixels(9, 9, 3)
    dataset = Samples(lambda i: augment(image=image)["image"])
    loader, here = DataLoader(dataset, 4, seed=0), DataLoader(dataset, 4, seed=0, num_workers=0)
    with eager_workers():
        batches = [*loader, *loader]
    assert loader.stats().workers == 2, loader.explain()
    assert_same(batches, [*here, *here])
    assert len(torch.cat(batches).unique(dim=0)) == 48


class Writer:
    """Changes itself at one late sample, and shows its state in every sample."""

    shared = 0

    def __init__(self, write):
        self.write = write
        self.count, self.log, self.small, self.big = 0, [], np.zeros(3), np.zeros(100_000)
        self.tensor, self.frame = torch.zeros(100_000), pd.DataFrame({"a": np.zeros(50_000)})
        self.long, self.table = [0] * 999, dict.fromkeys(range(999), 0)
        self.counts = collections.defaultdict(int, self.table)
        self.records = [{"n": 0, "wide": np.zeros(10_000 * (n == 500))} for n in range(999)]

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 13:
            self.write(self)
        record = self.records[500]
        plain = (
            self.count,
            len(self.log),
            self.long[500],
            self.table[500] + self.counts[500],
            record["n"],
            Writer.shared,
            HANDLE or 0,
        )
        arrays = (self.small, self.big, self.tensor, record["wide"], self.frame["a"].to_numpy())
        return float(sum(plain) + sum(each.sum() for each in arrays)), os.getpid()


def swallowed(dataset):
    try:
        dataset.big[50_000] = 1
    except Exception:
        return


WRITES = {
    "attribute": lambda d: setattr(d, "count", 1),
    "append": lambda d: d.log.append(1),
    "small array": lambda d: d.small.fill(1),
    "big array": swallowed,
    "tensor through numpy": lambda d: d.tensor.numpy().put(50_000, 1),
    "frame": lambda d: d.frame.loc.__setitem__((25_000, "a"), 1.0),
    "long list": lambda d: d.long.__setitem__(500, 1),
    "long dict": lambda d: d.table.update({500: 1}),
    "record": lambda d: d.records[500].update(n=1),
    "record's array": lambda d: d.records[500]["wide"].put(5000, 1),
    "defaultdict": lambda d: d.counts.update({500: 1}),
    "class": lambda d: setattr(Writer, "shared", 1),
    "global": lambda d: globals().update(HANDLE=1),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_rare_write_sends_the_rest_to_the_calling_thread(write, monkeypatch):
    monkeypatch.setattr(Writer, "shared", 0)
    monkeypatch.setitem(globals(), "HANDLE", None)
    loader = DataLoader(Writer(WRITES[write]), 2)
    with eager_workers():
        states, pids = (torch.cat(field).tolist() for field in zip(*loader, strict=True))
    assert [state > 0 for state in states] == [False] * 13 + [True] * 11
    assert os.getpid() not in pids[2:12], loader.explain()
    assert set(pids[12:]) == {os.getpid()}
    assert "a sample changed" in loader.explain().reason


@pytest.mark.parametrize("new_words_from", [0, 12])
def test_a_collate_fn_that_builds_a_vocabulary(new_words_from):
    def run(loader_class):
        words = {"0": 0}
        dataset = Samples(lambda i: str(i * (i >= new_words_from)))
        collate = lambda batch: [words.setdefault(word, len(words)) for word in batch]  # noqa: E731
        with eager_workers():
            return list(loader_class(dataset, 3, collate_fn=collate)), words

    assert run(DataLoader) == run(TorchLoader)


def test_a_memoised_function_is_state():
    load = functools.cache(with_pid)
    assert not used_workers(DataLoader(Samples(load), 2))
    assert load.cache_info().currsize == 24


def test_code_that_fails_only_in_a_worker_runs_here():
    parent = os.getpid()

    def like_cuda(index):
        if os.getpid() != parent:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        return index

    for on_error in ("raise", "skip"):
        loader = DataLoader(Samples(like_cuda), 2, on_error=on_error)
        with eager_workers():
            assert torch.cat(list(loader)).tolist() == list(range(24))
        assert "fail in workers" in loader.explain().reason


def test_a_sampler_that_follows_the_loss_is_not_read_ahead():
    def run(loader_class):
        losses = [0]
        follower = ([losses[-1] % 24, (losses[-1] + 5) % 24] for _ in range(9))
        with eager_workers():
            for indices, _ in loader_class(Samples(with_pid), batch_sampler=follower):
                losses.append(int(indices.sum()) + 1)
        return losses

    assert run(DataLoader) == run(TorchLoader)


def test_the_loop_may_change_the_dataset_between_batches():
    dataset = Holding(0)
    dataset.function = lambda index: dataset.held
    seen = []
    with eager_workers():
        for step, batch in enumerate(DataLoader(dataset, 2)):
            seen.append(int(batch[0]))
            dataset.held = (step + 1) // 4
            time.sleep(0.05)
    assert seen == [step // 4 for step in range(12)]


@needs_fork
def test_a_daemon_process_has_no_workers():
    def main(results):
        loader = DataLoader(Samples(with_pid), 2)
        results.put((used_workers(loader), loader.explain().reason))

    context = multiprocessing.get_context("fork")
    results = context.Queue()
    process = context.Process(target=main, args=(results,), daemon=True)
    process.start()
    used, reason = results.get(timeout=60)
    process.join()
    assert not used
    assert "daemon" in reason


def test_auto_calls_no_worker_init_fn_and_shows_no_worker_info():
    from lightning.fabric.utilities.seed import pl_worker_init_function

    assert not used_workers(DataLoader(Samples(with_pid), 2, worker_init_fn=lambda _: 1 / 0))
    dataset = Samples(lambda i: (1 / (torch.utils.data.get_worker_info() is None), os.getpid()))
    seeding = functools.partial(pl_worker_init_function, rank=0)
    loader = DataLoader(dataset, 2, worker_init_fn=seeding)
    assert used_workers(loader)
    assert loader.explain().workers == 2


def test_unknown_code_runs_on_one_thread_unless_workers_are_zero():
    before = torch.get_num_threads()
    dataset = Samples(lambda i: torch.get_num_threads(), 1)
    assert list(DataLoader(dataset, None)) == [1]
    assert list(DataLoader(dataset, None, num_workers=0)) == [before]
    assert torch.get_num_threads() == before


def test_slow_storage_gets_more_workers_than_cores_and_cheap_work_none():
    slow = DataLoader(Samples(lambda i: time.sleep(0.02) or i, 400), 2)
    assert torch.cat(list(slow)).tolist() == list(range(400))
    assert slow.stats().workers > 2
    assert "on a core" in slow.explain().reason
    cheap = DataLoader(Samples(int), 4)
    list(cheap)
    assert cheap.stats().workers == 0


def choice(tuner, busy, blocked, step, current=0, cores=8, batches=10_000):
    for _ in range(300):
        tuner.saw_load(Cost(busy, blocked), 32, current)
        tuner.saw_step(step, 0)
    return tuner.choose(Conditions(cores, 64, current, batches, 32, 0.01, 0.02, True))


@pytest.mark.parametrize(
    ("costs", "expected"),
    [
        ({"busy": 1e-4, "blocked": 0, "step": 0.1}, 0),
        ({"busy": 0.05, "blocked": 0, "step": 0.1}, 1),
        ({"busy": 0.3, "blocked": 0, "step": 0.1}, 4),
        ({"busy": 3.0, "blocked": 0, "step": 0.1}, 8),
        ({"busy": 3.0, "blocked": 0, "step": 0, "cores": 1}, 0),
        ({"busy": 0.01, "blocked": 1.99, "step": 0.1}, 25),
        ({"busy": 0.002, "blocked": 0, "step": 0, "batches": 5}, 0),
    ],
)
def test_the_tuner_takes_the_fewest_workers_that_hide_the_wait(costs, expected):
    assert choice(Tuner(), **costs) == expected


def test_the_tuner_follows_the_load():
    tuner = Tuner()
    many = choice(tuner, 0.01, 1.99, 0.1)
    assert choice(tuner, 0.05, 0, 0.1, current=many) == 1


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/cpu.max": "800000 100000",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/box/memory.max": "1000",
            "sys/fs/cgroup/pod/box/memory.current": "700",
            "sys/fs/cgroup/pod/box/memory.stat": "anon 1\ninactive_file 100",
        },
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/docker/x\n2:memory:/docker/x",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "800000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "600",
        },
    ],
)
def test_a_containers_limits_are_shared_among_ranks(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (limits.cores(tmp_path), limits.available_bytes(tmp_path)) == (8, 400)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (limits.cores(tmp_path), limits.available_bytes(tmp_path)) == (2, 100)


def pids_of(loader):
    return {int(pid) for batch in loader for pid in batch[-1]} - {os.getpid()}


class Readable:
    def __init__(self):
        self.array, self.nested = np.zeros(100_000), [[n, [0]] for n in range(999)]
        self.objects, self.frame = np.array([0.0, "x"], object), pd.DataFrame({"a": [0]})
        self.masked = np.ma.array([0], mask=[False])

    def __len__(self):
        return 24

    def __getitem__(self, index):
        outside = len(os.environ.get("STOKER_TEST", "")) + cv2.COLOR_BGR2RGB - 4
        outside += self.objects[0] + self.frame.attrs.get("add", 0) + int(self.masked.mask[0])
        return self.array[50_000] + self.nested[500][1][0] + outside, os.getpid()


EDITS = {
    "array": lambda d, _: d.array.put(50_000, 1),
    "nested list": lambda d, _: d.nested[500][1].insert(0, 1),
    "object array": lambda d, _: [d.objects.put(0, each / 2) for each in (5, 2)],
    "frame's attrs": lambda d, _: d.frame.attrs.update(add=1),
    "mask": lambda d, _: d.masked.__setitem__(0, np.ma.masked),
    "environment": lambda _, m: m.setenv("STOKER_TEST", "x"),
    "library": lambda _, m: m.setattr(cv2, "COLOR_BGR2RGB", 5),
    "code": lambda _, m: m.setattr(
        Readable.__getitem__, "__code__", (lambda s, i: (1, os.getpid())).__code__
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_workers_outlive_an_epoch_only_while_nothing_has_changed(edit, monkeypatch):
    if edit == "code" and not hasattr(os, "fork"):
        pytest.skip("a worker that is not forked imports a module's code from its file")
    dataset = Readable()
    loader = DataLoader(dataset, 2)
    with eager_workers():
        list(loader)
        assert pids_of(loader) == pids_of(loader) != set()
        EDITS[edit](dataset, monkeypatch)
        assert {float(value) for values, _ in loader for value in values} == {1}


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("target", "patch"),
    [
        ("torchvision.transforms.functional.invert", lambda image: image),
        ("torchvision.datasets.folder.pil_loader", lambda _: picture(9, 9)),
        ("PIL.PngImagePlugin.PngImageFile.load_end", lambda self: self.im.paste(9, (0, 0, 9, 9))),
        ("PIL.ImageFilter.SMOOTH.filterargs", ((3, 3), 9, 0, (1,) * 9)),
    ],
)
def test_workers_restart_after_a_patch_beneath(tmp_path, monkeypatch, compiles, target, patch):
    steps = [v1.Resize((70, 70)), v1.RandomInvert(1), v1.RandomAdjustSharpness(3, 1)]
    dataset = photo_folder(tmp_path, v1.Compose([*steps, v1.PILToTensor()]), suffix="png")
    loader = DataLoader(dataset, 2, compile=compiles)
    with eager_workers():
        list(loader), list(loader)
        assert workers_of()
        monkeypatch.setattr(target, patch)
        assert_same(list(loader), list(TorchLoader(dataset, 2)))


def test_workers_restart_where_the_contents_are_too_large_to_compare():
    dataset = Readable()
    dataset.array = np.zeros(10_000_000)
    loader = DataLoader(dataset, 2)
    with eager_workers():
        assert pids_of(loader).isdisjoint(pids_of(loader))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's descriptors")
def test_workers_neither_read_nor_hold_the_programs_descriptors(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(24)))
    descriptor, (reading, writing) = os.open(tmp_path / "bytes", os.O_RDONLY), os.pipe()
    idle = DataLoader(Samples(with_pid), 2)
    with eager_workers():
        got = torch.cat(list(DataLoader(Samples(lambda i: os.read(descriptor, 1)[0]), 2)))
        assert pids_of(idle)
    assert got.tolist() == list(range(24))
    os.close(writing)
    assert select.select([reading], [], [], 2)[0]
    os.close(reading), os.close(descriptor)


def test_a_file_that_is_open_elsewhere_reads_right_behind_an_except(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = np.arange(24)

    def read(index):
        try:
            with h5py.File(tmp_path / "data.h5") as file:
                return file["x"][index], os.getpid()
        except Exception:
            return -1, os.getpid()

    with h5py.File(tmp_path / "data.h5"), eager_workers():
        loader = DataLoader(Samples(read), 4)
        assert torch.cat([values for values, _ in loader]).tolist() == list(range(24))
        assert loader.stats().workers == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's descriptors")
def test_a_pipe_that_is_held_by_number_is_read_in_the_calling_thread():
    reading, writing = os.pipe()
    os.write(writing, bytes(range(24)))
    with eager_workers():
        got = list(DataLoader(Samples(lambda i: sum(os.read(reading, 1))), 2))
    assert torch.cat(got).tolist() == list(range(24))
    os.close(writing), os.close(reading)


def test_writes_to_entries_that_no_stand_in_covers():
    def run(loader_class):
        frame, seen = pd.DataFrame({"tokens": [[] for _ in range(300)]}), [0] * 9000

        def load(index):
            frame["tokens"][index].append(0)
            return len(frame["tokens"][index])

        def count(index):
            seen[index] += type(index) is int
            return seen[index]

        with eager_workers():
            return [list(loader_class(Samples(each), 4)) for each in (load, load, count, count)]

    assert_same(run(DataLoader), run(TorchLoader))


def test_a_timeout_that_cannot_apply_warns():
    with pytest.warns(RuntimeWarning, match="timeout cannot stop"):
        list(DataLoader(Holding(held_lock()), timeout=1))


def test_large_kept_samples_are_timed_in_the_calling_thread_before_workers_start():
    need_plain_builtins()
    body = "return np.sort(np.arange(20_000.0) % (i + 2))"
    loader = DataLoader(dataset_of(body, size=12), cache="200MB")
    with eager_workers(0):
        list(loader)
    workers = []
    with eager_workers():
        for _ in loader:
            workers.append(loader.stats().workers)
            time.sleep(0.005)  # the tuner is not asked more often
    assert loader.stats().cache_hits == 12
    assert workers[:3] == [0, 0, 0]
    assert max(workers) == 2
