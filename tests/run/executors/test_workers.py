"""Workers give the calling thread's bits, and take torch's arguments as torch does."""

import multiprocessing
import os
import platform
import random
import sys
import threading
import time
from collections import namedtuple
from random import random as unit

import numpy as np
import pytest
import torch
from support import (
    Samples,
    TorchLoader,
    assert_same,
    eager_workers,
    epoch,
    global_states,
    needs_fork,
    needs_posix,
    noisy,
    run_script,
    seed_all,
    vision,
    with_pid,
    workers_of,
)
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1

from stoker import DataLoader

METHODS = multiprocessing.get_all_start_methods()
FACTOR = 1
GENERATOR = np.random.default_rng(0)


def train(dataset, **arguments):
    """Two epochs of batches, with the dropout masks drawn between them."""
    seed_all()
    loader = DataLoader(dataset, 5, True, **arguments)
    masks = lambda: torch.nn.functional.dropout(torch.ones(9))  # noqa: E731
    return [(batch, masks()) for _ in range(2) for batch in loader], global_states()


def rich_sample(index):
    wide = torch.rand(300, 200)
    return {"noise": noisy(index), "wide": wide, "sum": wide.sum(), "name": f"n{index}"}


def noisy_collate(samples):
    return data.default_collate(samples), random.random(), torch.rand(1)


@pytest.mark.parametrize("collate_fn", [None, noisy_collate])
def test_the_same_bits_for_any_number_of_workers(collate_fn):
    dataset = Samples(rich_sample)
    with eager_workers(0):
        want = train(dataset, collate_fn=collate_fn)
    for workers in (1, 3):
        assert_same(train(dataset, collate_fn=collate_fn, num_workers=workers), want)
    with eager_workers(3):
        assert_same(train(dataset, collate_fn=collate_fn), want)
    light = Samples(noisy)
    assert_same(train(light, num_workers=0), train(light, num_workers=3))


def test_fused_steps_in_workers():
    chain = [v1.RandomCrop(12), v1.ColorJitter(0.5), v1.RandomHorizontalFlip(), v1.ToTensor()]
    dataset = vision(datasets.CIFAR10, v1.Compose(chain))
    assert_same(train(dataset, num_workers=2), train(dataset, num_workers=0, compile=False))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("workers", [2, "auto"])
def test_every_start_method_with_lambdas_local_classes_and_changed_globals(
    method, workers, monkeypatch
):
    monkeypatch.setitem(globals(), "FACTOR", 7)
    monkeypatch.setattr("stoker.run.window._SPLIT_SECONDS", 0)
    monkeypatch.setattr(v1.ToTensor, "__call__", lambda self, image: torch.tensor(image.size))
    Local = namedtuple("Local", "image scaled draws")
    images, private = vision(datasets.MNIST, v1.ToTensor()), torch.Generator()

    class Nested(Samples):
        def __getitem__(self, index):
            draws = (unit(), GENERATOR.random(), torch.rand(1, generator=private))
            return Local(index, scaled(index), draws), os.getpid()

    def split_off_pids(loader):
        batches = list(loader)
        return [[b[0], b[1][0]] for b in batches], {int(pid) for b in batches for pid in b[1][1]}

    dataset = data.StackDataset(images, Nested(lambda: None))
    want, _ = split_off_pids(DataLoader(dataset, 4, num_workers=0, seed=1))
    with eager_workers():
        loader = DataLoader(dataset, 4, num_workers=workers, multiprocessing_context=method, seed=1)
        got, pids = split_off_pids(loader)
    assert_same(got, want)
    assert pids - {os.getpid()}, loader.explain()


def scaled(index):
    return index * FACTOR


@pytest.mark.parametrize("method", [method for method in METHODS if method != "fork"])
def test_a_script_without_a_main_guard_runs_once(method, tmp_path):
    source = f"""
        import collections, functools, multiprocessing, os, threading, torch, stoker
        multiprocessing.set_start_method({method!r})
        print("top")
        Row = collections.namedtuple("Row", "value pid")
        offset, calls = 10, multiprocessing.Value("i", 0)

        lock = threading.Lock()

        @functools.lru_cache
        def memoised(i): return i

        def collate(samples):
            with lock:
                return Row(*(torch.tensor(list(map(memoised, each))) for each in zip(*samples)))

        class Rows:
            def __len__(self): return 8
            def __getitem__(self, i): return Row(i + offset, os.getpid())

        def count(worker): calls.value = 1

        given = dict(num_workers=1, worker_init_fn=count, collate_fn=collate)
        for options in (given, {{"timeout": 100}}):
            for batch in stoker.DataLoader(Rows(), 8, **options):
                here = os.getpid() in batch.pid
                print(type(batch) is Row, int(batch.value.sum()), here, calls.value)
    """
    assert run_script(tmp_path, source).splitlines() == ["top", *["True 108 False 1"] * 2]


def test_threads_give_the_same_bits_and_run_side_by_side():
    dataset = Samples(lambda i: (torch.full((200, 200), i / 7).sum(), i))
    with eager_workers(0):
        want = train(dataset)
    assert_same(train(dataset, executor="threads", num_workers=3), want)
    with eager_workers(3):
        assert_same(train(dataset, executor="threads"), want)
    meeting = threading.Barrier(3, timeout=10)
    loader = DataLoader(Samples(lambda i: meeting.wait(), 3), 3, executor="threads", num_workers=3)
    assert sorted(next(iter(loader)).tolist()) == [0, 1, 2]


def test_threads_refuse_transforms_known_to_draw():
    dataset = vision(datasets.MNIST, v1.Compose([v1.RandomCrop(9), v1.ToTensor(), torch.neg]))
    loader = DataLoader(dataset, 4, executor="threads", num_workers=2)
    assert "this Dataset draws random numbers" in loader.explain().reason
    assert_same(epoch(loader), epoch(DataLoader(dataset, 4, num_workers=0)))


class Personal:
    tag = -1

    def __len__(self):
        return 12

    def __getitem__(self, index):
        info = data.get_worker_info()
        return info.id, info.num_workers, info.seed, info.dataset is self, self.tag


def tag_worker(number):
    data.get_worker_info().dataset.tag = (number, torch.rand(1), np.random.rand(), random.random())


@pytest.mark.parametrize("persistent", [False, True])
def test_worker_info_and_init_are_torchs(persistent):
    def run(loader_class):
        seed_all()
        loader = loader_class(
            Personal(), 2, num_workers=3, worker_init_fn=tag_worker, persistent_workers=persistent
        )
        return list(loader), list(loader)

    assert_same(run(DataLoader), run(TorchLoader))


def test_an_init_may_change_a_compiled_dataset():
    def double(_):
        dataset = data.get_worker_info().dataset
        dataset.tensors = (dataset.tensors[0] * 2,)

    loader = DataLoader(data.TensorDataset(torch.ones(4)), 4, num_workers=1, worker_init_fn=double)
    assert next(iter(loader))[0].tolist() == [2] * 4


def test_an_error_in_init_is_raised():
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(Samples(int), num_workers=1, worker_init_fn=lambda _: 1 / 0))


class Stream(data.IterableDataset):
    def __init__(self, splits):
        self.splits = splits

    def __iter__(self):
        info = data.get_worker_info()
        numbers = range(3 + 7 * info.id) if self.splits and info else range(9)
        return ((number, torch.rand(9000), np.random.rand(), random.random()) for number in numbers)


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": 2},
        {"batch_size": None},
        {"batch_size": 4, "drop_last": True, "persistent_workers": True},
    ],
)
def test_streams_with_workers_are_torchs(splits, arguments):
    def run(loader_class):
        seed_all()
        loader = loader_class(Stream(splits), num_workers=3, **arguments)
        return list(loader), list(loader)

    assert_same(run(DataLoader), run(TorchLoader))


def test_auto_never_repeats_a_stream_and_a_seed_fixes_one_in_workers():
    with eager_workers():
        assert [sample[0] for sample in DataLoader(Stream(False), None)] == list(range(9))
    kept = DataLoader(Stream(True), 2, num_workers=2, persistent_workers=True, seed=4)
    fresh = DataLoader(Stream(True), 2, num_workers=2, seed=4)
    list(kept), fresh.set_epoch(1)
    assert_same(list(kept), list(fresh))


def test_a_stream_out_of_order_loses_nothing():
    numbers = [
        sample[0] for sample in DataLoader(Stream(True), None, num_workers=3, in_order=False)
    ]
    assert sorted(numbers) == sorted([*range(3), *range(10), *range(17)])


def test_collation_happens_in_a_worker():
    loader = DataLoader(Samples(int), 4, num_workers=2, collate_fn=lambda _: os.getpid())
    assert os.getpid() not in list(loader)


def test_the_first_batch_is_split_over_all_workers():
    _, pids = next(iter(DataLoader(Samples(with_pid), 6, num_workers=3)))
    assert len(pids.unique()) == 3


def test_samples_that_cannot_be_sent_are_collated_where_they_were_loaded():
    loader = DataLoader(
        Samples(lambda i: (i, threading.Lock())),
        6,
        num_workers=3,
        collate_fn=lambda s: [i for i, _ in s],
    )
    assert [index for batch in loader for index in batch] == list(range(24))
    with pytest.raises(RuntimeError, match="cannot be sent between processes"):
        list(DataLoader(loader.dataset, 6, num_workers=1, collate_fn=list))


@pytest.mark.parametrize("executor", [None, "threads"])
def test_prefetch_factor_bounds_the_work_ahead(executor, monkeypatch):
    # On a busy machine the first batch can be overdue, which lets the window stretch.
    monkeypatch.setattr("stoker.run.window._STRETCH", 1)
    loaded = torch.zeros(100).share_memory_()
    dataset = Samples(lambda i: loaded[i].fill_(1).item(), 100)
    batches = iter(DataLoader(dataset, num_workers=2, prefetch_factor=3, executor=executor))
    next(batches)
    time.sleep(0.5)
    assert loaded.sum() == 1 + 2 * 3


def gated(opens_at, held):
    """Sample `held` does not return until sample `opens_at` has been loaded."""
    gate = multiprocessing.Event()

    def load(index):
        if index == opens_at:
            gate.set()
        assert index != held or gate.wait(20)
        return index

    return Samples(load, 40)


def test_one_slow_sample_does_not_idle_the_other_workers():
    assert list(DataLoader(gated(opens_at=24, held=4), None, num_workers=2)) == list(range(40))


def test_out_of_order_gives_what_is_ready():
    got = list(DataLoader(gated(opens_at=39, held=0), None, num_workers=2, in_order=False))
    assert got[0] != 0
    assert sorted(got) == list(range(40))


def test_memory_in_flight_is_bounded_in_bytes(monkeypatch):
    batch_bytes = 8 * 2**20
    monkeypatch.setattr(
        "stoker.run.executors.pool.available_bytes", lambda: 4 * int(2.5 * batch_bytes)
    )
    dataset = Samples(lambda i: torch.full((2**20,), float(i)), 40)
    loader = DataLoader(dataset, 2, num_workers=4, prefetch_factor=8)
    assert [batch[1, -1].item() for batch in loader] == list(range(1, 40, 2))
    assert batch_bytes <= loader.stats().peak_bytes_in_flight <= 2.5 * batch_bytes


def test_batches_that_grow_and_long_lists_of_indices():
    growing = DataLoader(Samples(lambda i: torch.full((4**i,), i), 12), None, num_workers=2)
    assert [(len(each), each[-1].item()) for each in growing] == [(4**i, i) for i in range(12)]
    names = DataLoader(Samples(str, 400_000), 50_000, num_workers=2)
    assert [name for batch in names for name in batch] == list(map(str, range(400_000)))


def test_persistent_workers_stay_until_the_dataset_is_assigned_to():
    dataset = Samples(with_pid)
    loader = DataLoader(dataset, 4, num_workers=2, persistent_workers=True)

    def pids():
        return {int(pid) for _, batch in loader for pid in batch}

    first = pids()
    next(iter(loader))
    assert pids() == first
    dataset.function = lambda index: (-1, os.getpid())
    assert next(iter(loader))[0].tolist() == [-1] * 4
    assert not pids() & first
    loader._iterator = None
    assert not workers_of()


def test_the_work_of_an_abandoned_epoch_is_broken_off():
    loaded = torch.zeros(600).share_memory_()

    def load(index):
        time.sleep(0.02 * (100 <= index < 500))
        return loaded[index].fill_(1).item()

    loader = DataLoader(Samples(load, 600), 100, num_workers=1, persistent_workers=True)
    next(iter(loader)), next(iter(loader))
    assert loaded[100:300].sum() < 150
    loader.close()


class Overlapping:
    """Epochs of a loader that works ahead, and of one that does not."""

    def __init__(self, **arguments):
        self.dataset = Samples(noisy)
        self.loaders = [
            DataLoader(self.dataset, 4, num_workers=2, overlap_epochs=overlap, **arguments)
            for overlap in (True, False)
        ]

    def batches_ahead(self, between):
        def run(loader):
            seed_all()
            self.dataset.function = noisy
            loader.set_epoch(0)
            first = list(loader)
            between(loader)
            return first, list(loader), global_states()

        assert_same(*map(run, self.loaders))
        self.loaders[0].close()
        return self.loaders[0].stats().batches_ahead


@pytest.mark.parametrize(
    ("arguments", "between", "hits"),
    [
        ({"seed": 1, "shuffle": True}, lambda _: (torch.rand(1), list(DataLoader(range(3)))), True),
        ({"shuffle": True}, lambda _: None, True),
        ({"shuffle": True}, lambda _: torch.rand(1), False),
        ({"seed": 1, "shuffle": True}, lambda loader: loader.set_epoch(7), False),
        ({"seed": 1}, lambda loader: setattr(loader.dataset, "function", float), False),
        (
            {"seed": 1, "sampler": data.DistributedSampler(range(24), 1, 0)},
            lambda each: each.set_epoch(1),
            True,
        ),
        ({"seed": 1, "sampler": list(range(24))}, lambda _: None, False),
    ],
)
def test_work_done_ahead_is_used_only_if_nothing_differs(arguments, between, hits):
    assert Overlapping(**arguments).batches_ahead(between) == (4 if hits else 0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_list_of_paths_is_not_copied_into_each_worker(tmp_path):
    source = """
        import psutil, stoker

        class Paths:
            def __init__(self):
                self.samples = [(f"/data/images/{i:040}.jpg", i % 7) for i in range(600_000)]
                self.names = [f"é{i:060}" for i in range(600_000)]
            def __len__(self): return len(self.names)
            def __getitem__(self, i):
                path, label = self.samples[i]
                assert (int(path[13:-4]), label, int(self.names[i][1:])) == (i, i % 7, i)
                return 0

        batches = iter(stoker.DataLoader(Paths(), 500, True, num_workers=2))
        for _ in range(300):
            next(batches)
        print(max(child.memory_full_info().uss for child in psutil.Process().children()) >> 20)
    """
    # The two lists take 170 MB, and 150,000 shuffled reads touch all of their pages.
    assert int(run_script(tmp_path, source)) < 50


@needs_fork
def test_thread_pools_that_ran_before_the_fork(tmp_path):
    source = """
        import cv2, numpy as np, threadpoolctl, tokenizers, torch, stoker
        image = np.zeros((2000, 2000, 3), np.uint8)
        tokenizer = tokenizers.Tokenizer.from_str(
            '{"version": "1.0",'
            '"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}'
        )
        encode = getattr(tokenizer, "compile", lambda: tokenizer)().encode_batch

        def work():
            cv2.GaussianBlur(image, (5, 5), 0), torch.rand(999, 999).exp().sum()
            np.ones((300, 300)) @ np.ones((300, 300)), encode(["a"] * 9999)
            pools = [each["num_threads"] for each in threadpoolctl.threadpool_info()]
            return max(cv2.getNumThreads(), torch.get_num_threads(), *pools)

        class Busy:
            def __len__(self): return 4
            def __getitem__(self, i): return work()

        before = work()
        print(max(stoker.DataLoader(Busy(), None, num_workers=2, timeout=30)), work() == before)
    """
    assert run_script(tmp_path, source).split() == ["1", "True"]


MANY_KEPT = """
    import resource, torch, stoker
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    class Blocks:
        def __len__(self): return 3000
        def __getitem__(self, i): return torch.full((20_000,), i, dtype=torch.int32)

    for collate_fn in (None, lambda samples: torch.utils.data.default_collate(samples)):
        kept = list(stoker.DataLoader(Blocks(), num_workers=3, collate_fn=collate_fn))
        print([int(batch[0, -1]) for batch in kept] == list(range(3000)))
"""


@needs_posix
def test_thousands_of_kept_batches_with_few_descriptors(tmp_path):
    assert run_script(tmp_path, MANY_KEPT).split() == ["True"] * 2


def test_a_small_dev_shm(tmp_path):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    private = ("unshare", "--mount", "sh", "-c", mount, "sh")
    if sys.platform != "linux" or os.spawnvp(os.P_WAIT, "unshare", [*private, "true"]):
        pytest.skip("needs the right to make a mount namespace")
    assert run_script(tmp_path, MANY_KEPT, *private).split() == ["True"] * 2


def test_a_collate_fn_sees_the_very_objects_even_in_a_split_batch():
    marker = object()
    dataset = Samples(lambda i: marker if i % 4 == 0 else i, 16)
    count = lambda samples: sum(each is marker for each in samples)  # noqa: E731
    assert list(DataLoader(dataset, 8, num_workers=2, collate_fn=count)) == [2, 2]
    views = Samples(lambda i: ((whole := np.zeros(4)), whole[:2]), 16)
    shared = lambda samples: all(np.shares_memory(*each) for each in samples)  # noqa: E731
    assert list(DataLoader(views, 8, num_workers=2, collate_fn=shared)) == [True, True]


def test_keeping_a_small_field_does_not_hold_its_batchs_memory():
    loader = DataLoader(
        Samples(lambda i: (torch.ones(2**18), torch.full((9000,), i))), 2, num_workers=2
    )
    assert len([small for _, small in loader]) == 12
    assert not loader._resources.arena().leased


def test_persistent_workers_notice_an_assignment_in_a_long_list():
    labels = [0] * 400
    loader = DataLoader(Samples(lambda i: labels[i]), 24, num_workers=1, persistent_workers=True)
    list(loader)
    labels[3] = 1
    assert next(iter(loader)).sum() == 1


@pytest.mark.skipif(
    sys.platform != "linux" or platform.libc_ver()[0] != "glibc", reason="needs glibc"
)
def test_a_worker_reuses_the_memory_that_samples_free(monkeypatch):
    import resource

    def page_faults(_):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        buffers = [bytearray(b"a") * (20 << 20) for _ in range(5)]
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, len(buffers)

    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_"))]:
        monkeypatch.delenv(name)
    faults = [int(each[0]) for each in DataLoader(Samples(page_faults, 6), num_workers=1)]
    assert min(faults) < 1000, faults
