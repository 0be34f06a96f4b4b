"""What is particular to `executor="ray"`, on a real cluster."""

import collections
import importlib
import linecache
import os
import secrets
import sys
import time
from functools import wraps
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from ray_cluster import is_running, run_in_driver, started, with_fixture
from servers import Server, tar_of
from support import (
    Samples,
    assert_same,
    epoch,
    eventually,
    full_text,
    global_states,
    has,
    needs_shared_cache,
    noisy,
    photo_folder,
    picture,
    run_script,
    settle,
)

import stoker
from stoker import DataLoader
from stoker.order.tasks import Task
from stoker.run.executors.ray.connection import ClusterNode, library
from stoker.run.executors.ray.routing import actors_by_node, positions_by_node
from stoker.sources import Shards

SCALE = 1


def in_driver(body):
    @wraps(body)
    def test(driver, **arguments):
        run_in_driver(driver, body, arguments)

    return with_fixture(test, body, "driver")


def on_ray(dataset, batch_size=4, **arguments):
    return DataLoader(dataset, batch_size, executor="ray", **arguments)


def plain(dataset, batch_size=4, **arguments):
    return DataLoader(dataset, batch_size, compile=False, num_workers=0, **arguments)


def assert_like_plain(dataset, batch_size=4, actors="auto", **arguments):
    loader = on_ray(dataset, batch_size, num_workers=actors, **arguments)
    assert_same(epoch(loader), epoch(plain(dataset, batch_size, **arguments)))
    assert loader.stats().workers
    return loader


def place(index):
    import ray

    return index, os.getpid(), ray.get_runtime_context().get_node_id()


def augmented():
    from torchvision import transforms  # here, as each new actor imports this module

    crop, flip = transforms.RandomResizedCrop(64), transforms.RandomHorizontalFlip()
    return transforms.Compose([crop, flip, transforms.ToTensor()])


@in_driver
def test_it_joins_the_cluster_and_leaves_the_generators_alone():
    want = epoch(plain(Samples(noisy), shuffle=True)), global_states()
    loader = on_ray(Samples(noisy), shuffle=True)
    assert_same((epoch(loader), global_states()), want)
    assert len(library().nodes()) == 3
    assert (loader.explain().workers, loader.explain().executor) == (3, "actors")


@pytest.mark.skipif(not has("psutil>=6"), reason="needs psutil 6")
@in_driver
def test_the_cluster_stays_on_this_machine():
    list(on_ray(Samples(noisy)))
    addresses = set()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            assert not any(part.endswith("dashboard.py") for part in process.cmdline())
            sockets = process.net_connections()
        except psutil.NoSuchProcess:
            continue
        addresses.update(end.ip for each in sockets for end in (each.laddr, each.raddr) if end)
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}, addresses


@in_driver
def test_actors_follow_the_count_and_the_nodes_cpus():
    for count, by_node in ("auto", [1, 2]), (2, [1, 1]), (1, [1]):
        seen = set(map(tuple, on_ray(Samples(lambda i: place(i)[1:]), None, num_workers=count)))
        assert sorted(collections.Counter(node for _, node in seen).values()) == by_node, seen


@in_driver
def test_types_strides_and_collation():
    Pair = collections.namedtuple("Pair", "image rest")
    volume = np.arange(6 * 40 * 50 * 7, dtype=np.float32).reshape(6, 40, 50, 7).swapaxes(1, 3)
    shared = torch.arange(6.0).share_memory_()

    def sample(index):
        rest = {"name": str(index), "volume": volume[index], "half": shared[index].bfloat16()}
        return Pair(torch.rand(80, 60, 3).permute(2, 0, 1), rest)

    def collate(samples):
        return Pair(samples[::-1], torch.rand(2))

    dataset = Samples(sample, 6)
    assert_like_plain(dataset, shuffle=True)
    assert_like_plain(dataset, actors=2, collate_fn=collate)
    assert_like_plain(dataset, None)
    assert_like_plain(dataset, collate_fn=lambda samples: samples[0].image.T)
    assert_like_plain(Samples(lambda key: type(key) is Pair), sampler=[Pair(1, 2)] * 5)
    loose = on_ray(Samples(int), in_order=False)
    assert sorted(torch.cat(list(loose)).tolist()) == list(range(24))
    unbatched = on_ray(Samples(lambda index: [volume[index]], 1), None, collate_fn=list)
    assert next(iter(unbatched))[0].strides == volume[0].strides


@in_driver
def test_a_copy_does_not_clean_up_after_the_dataset(tmp_path):
    class Owner(Samples):
        def __del__(self):
            (tmp_path / "cleaned").touch()

    dataset = Owner(int)
    for _ in range(2):
        assert_like_plain(dataset)
    assert not (tmp_path / "cleaned").exists()


@in_driver
def test_batches_belong_to_the_user():
    dataset = Samples(lambda index: np.full(200_000, index, np.float32), 160)
    # More than the object store holds.
    kept = list(on_ray(dataset, collate_fn=np.stack))
    for batch in kept:
        batch += 1
    list(on_ray(dataset))
    assert_same(kept, [batch + 1 for batch in plain(dataset, collate_fn=np.stack)])


@needs_shared_cache
@in_driver
def test_samples_go_to_the_node_that_has_cached_them(tmp_path):
    dataset = photo_folder(tmp_path, augmented(), count=48)
    for extra in {}, {"collate_fn": lambda samples: [image for image, _ in samples]}:
        loader = on_ray(dataset, 8, shuffle=True, **extra)
        counts = []
        for seed in range(3):
            assert_same(epoch(loader, seed), epoch(plain(dataset, 8, shuffle=True, **extra), seed))
            counts.append((loader.stats().cache_hits, loader.stats().cache_misses))
        # On a slow machine an actor loads some as they are. One sent elsewhere would miss twice.
        assert sum(misses for _, misses in counts) <= 48 and counts[-1][0] >= 24, counts
    picture(70, 70, seed=99).save(dataset.samples[5][0])
    settle()
    dataset.transform.transforms[1].p = 1
    assert assert_like_plain(dataset, 8).stats().cache_misses == 1


@in_driver
def test_remote_shards_are_checked_in_each_epoch():
    def put(mark):
        return server.put("a.tar", tar_of((f"{n}.txt", mark * n) for n in range(12)))

    server = Server()
    loader = on_ray(Shards(put(b"a")), collate_fn=list)
    for mark in b"a", b"a", b"bb":
        put(mark)
        assert [each["txt"] for batch in loader for each in batch] == [mark * n for n in range(12)]
    assert loader.stats().workers
    server.close()


@needs_shared_cache
@in_driver
def test_a_cached_function_is_routed_too():
    @stoker.cached
    def costly(number):
        return np.full(5, number)

    loader = on_ray(Samples(lambda index: costly(index)), shuffle=True)
    for seed, hits in (0, 0), (1, 24):
        assert sorted(torch.cat(epoch(loader, seed))[:, 0].tolist()) == list(range(24))
        assert loader.stats().cache_hits == hits, loader.stats()


@needs_shared_cache
@in_driver
def test_a_class_from_a_notebook_is_read_and_cached(tmp_path):
    cell = """if True:
    import numpy as np, torch
    from PIL import Image

    class Pictures:
        def __len__(self):
            return len(paths)

        def __getitem__(self, index):
            pixels = np.array(Image.open(paths[index]).convert("RGB").resize((20, 20)))
            return {"image": torch.from_numpy(pixels), "noise": torch.rand(1)}
    """
    linecache.cache["<cell 1>"] = (len(cell), None, cell.splitlines(keepends=True), "<cell 1>")
    names = {"__name__": "__main__", "paths": [path for path, _ in photo_folder(tmp_path).samples]}
    exec(compile(cell, "<cell 1>", "exec"), names)
    dataset = names["Pictures"]()
    loader = assert_like_plain(dataset, shuffle=True)
    # Only the first epoch shows that samples should go to their home nodes.
    for seed in range(1, 6):
        assert_same(epoch(loader, seed), epoch(plain(dataset, shuffle=True), seed))
        stats = loader.stats()
        assert seed < 3 or (stats.cache_hits and not stats.cache_misses), stats


def scaled(index):
    return index * SCALE, os.environ.get("STOKER_TEST_FLAVOUR", "none")


@in_driver
def test_the_dataset_is_sent_once_for_each_change():
    global SCALE

    class Shifted(Samples):
        shift = 100

    values, ray = np.zeros(24), library()
    dataset = Shifted(lambda index: (scaled(index), values[index], getattr(Shifted, "shift", 0)))
    loader = on_ray(dataset)
    with mock.patch.object(ray, "put", wraps=ray.put) as put:

        def check(sendings):
            for _ in range(2):
                assert_same(epoch(loader), epoch(plain(dataset)))
            assert put.call_count == sendings, put.call_count

        check(1)
        values[3] = 7
        check(2)
        SCALE = 5
        check(3)
        del Shifted.shift
        check(4)
        with mock.patch.dict(os.environ, STOKER_TEST_FLAVOUR="mint"):
            check(5)
        with mock.patch.dict(globals(), scaled=lambda index: -index):
            check(6)
        check(7)


@in_driver
def test_kept_workers_and_loaders_side_by_side():
    arguments = {"shuffle": True, "seed": 3}
    kept = on_ray(Samples(noisy), num_workers=3, overlap_epochs=True, **arguments)
    other, want = on_ray(Samples(int)), plain(Samples(noisy), **arguments)
    for _ in range(3):
        got = list(zip(kept, other, strict=True))
        assert_same(got, list(zip(want, plain(Samples(int)), strict=True)))
    assert kept.stats().batches_ahead


@in_driver
def test_worker_init_fn_runs_on_each_actors_copy():
    def init(number):
        torch.utils.data.get_worker_info().dataset.function = lambda _: number

    got = on_ray(Samples(None), None, num_workers=3, worker_init_fn=init)
    assert set(got) == {0, 1, 2}
    with pytest.raises(ZeroDivisionError):
        list(on_ray(Samples(int), num_workers=1, worker_init_fn=lambda number: 1 / number))


@in_driver
def test_break_and_close_stop_the_work(tmp_path):
    def slow(index):
        (tmp_path / str(index)).touch()
        time.sleep(0.3 * (index >= 30))
        return index

    actors = {int(pid) for _, pid, _ in on_ray(Samples(place), None)}
    loader = on_ray(Samples(slow, 600), 30, num_workers=3)
    batches = iter(loader)
    next(batches)
    loader.close()
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)
    for _ in on_ray(Samples(noisy)):
        break
    assert {int(pid) for _, pid, _ in on_ray(Samples(place), None)} == actors
    assert len(list(tmp_path.iterdir())) < 30 * 4


@in_driver
def test_errors_keep_their_type_and_samples_can_be_skipped():
    class Broken(KeyError):
        def __init__(self, index, why):
            super().__init__(f"{index} is {why}")

    def sample(index):
        if index in (1, 2, 8, 9, 10, 11):
            raise Broken(index, "broken")
        return noisy(index)

    batches = iter(on_ray(Samples(sample)))
    with pytest.raises(Broken, match="1 is broken") as caught:
        next(batches)
    assert "raised by sample 1" in full_text(caught.value)
    assert "loads in this process" not in full_text(caught.value)
    assert next(batches)[0].tolist() == [4, 5, 6, 7]
    for extra in {}, {"collate_fn": list}:
        with pytest.warns(RuntimeWarning, match="Skipped"):
            loader = assert_like_plain(Samples(sample), on_error="skip", **extra)
        assert [each.index for each in loader.skipped] == [1, 2, 8, 9, 10, 11]
    with pytest.raises(RuntimeError, match=r"in sample 0 but .* in sample 1"):
        list(on_ray(Samples(torch.zeros)))


@in_driver
def test_a_file_that_only_this_machine_has(tmp_path):
    here = os.getpid()
    (tmp_path / "7").write_text("seven")

    def sample(index):
        folder = tmp_path if os.getpid() == here else tmp_path / "unmounted"
        return (folder / "7").read_text() if index == 7 else "other"

    with pytest.raises(FileNotFoundError) as caught:
        list(on_ray(Samples(sample)))
    assert "every node has the Dataset's files" in full_text(caught.value)
    with pytest.warns(RuntimeWarning, match="every node has the Dataset's files"):
        assert not assert_like_plain(Samples(sample), on_error="skip").skipped


@in_driver
def test_a_dataset_that_changes_itself():
    seen, counts = [], np.zeros(100_000)

    def count(index):
        counts[50_000] += 1
        return index

    for function in seen.append, count:
        dataset = Samples(lambda index, function=function: function(index) or 0)
        with pytest.raises(RuntimeError, match=r"A sample changed .* give num_workers a number"):
            list(on_ray(dataset))
        with pytest.warns(RuntimeWarning, match="each actor has its own copy"):
            assert len(list(on_ray(dataset, num_workers=3))) == 6


@in_driver
def test_a_handle_that_cannot_be_sent():
    dataset = Samples(int)
    dataset.handle = (number for number in range(9))
    loader = on_ray(dataset)
    with pytest.warns(RuntimeWarning, match="the loader runs without workers"):
        assert_same(epoch(loader), epoch(plain(dataset)))
    assert "dataset.handle" in loader.explain().reason
    with pytest.raises(TypeError) as caught:
        list(on_ray(dataset, num_workers=2))
    assert "dataset.handle is a generator" in full_text(caught.value)


@in_driver
def test_a_node_with_another_version_of_a_library():
    with (
        mock.patch.object(np, "__version__", "1.25.0"),
        pytest.raises(RuntimeError, match=r"node .* has numpy .* this process has numpy 1.25.0"),
    ):
        list(on_ray(Samples(int)))


@in_driver
def test_a_module_that_is_edited_and_reloaded(tmp_path):
    sys.path.append(str(tmp_path))
    file = tmp_path / "edited.py"
    file.write_text("def sample(index): return 1")
    module = importlib.import_module("edited")
    assert_like_plain(Samples(module.sample), actors=1)
    file.write_text("def sample(index): return 22")
    importlib.reload(module)
    file.write_text("def sample(index): return 333")
    with pytest.raises(RuntimeError, match=r"imports another version of edited\.sample"):
        list(on_ray(Samples(module.sample), num_workers=1))
    assert set(on_ray(Samples(importlib.reload(module).sample), None, num_workers=1)) == {333}


@in_driver
def test_timeout_names_the_sample():
    def sample(index):
        time.sleep(1000 * (index == 5))
        return index

    with pytest.raises(RuntimeError, match=r"(?s)timed out.* is in sample 5.*time.sleep"):
        list(on_ray(Samples(sample), num_workers=1, timeout=3))


@in_driver
def test_a_node_is_removed_in_mid_epoch(tmp_path):
    class Gated(torch.utils.data.Dataset):
        """The node is sure to have work when it goes."""

        def __len__(self):
            return len(photos)

        def __getitem__(self, index):
            while index >= 16 and not (tmp_path / "go").exists():
                time.sleep(0.01)
            return photos[index], noisy(index)

    photos = photo_folder(tmp_path / "photos", augmented(), count=96)
    loaders = [on_ray(Gated(), 8, seed=0), on_ray(photos, 8, seed=0, shuffle=True)]
    iterators = list(map(iter, loaders))
    got = [[next(each), next(each)] for each in iterators[::-1]][::-1]
    started["cluster"].remove_node(started["small node"], allow_graceful=False)
    (tmp_path / "go").touch()
    assert_same([*got[0], *iterators[0]], list(plain(Gated(), 8, seed=0)))
    assert_same([*got[1], *iterators[1]], list(plain(photos, 8, seed=0, shuffle=True)))
    assert loaders[0].stats().restarts


def test_a_script_starts_a_local_cluster_and_leaves_nothing(tmp_path, ray_folder):
    source = """
        import psutil, torch, stoker
        from stoker.state.compare import difference

        OFFSET = 3

        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 10

            def __getitem__(self, index):
                return {"x": torch.rand(2) + OFFSET, "name": f"row {index}"}

        got = list(stoker.DataLoader(Rows(), 4, seed=0, executor="ray", num_workers=1))
        assert difference(got, list(stoker.DataLoader(Rows(), 4, seed=0, num_workers=0))) is None
        import ray
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        unfinished = iter(stoker.DataLoader(Rows(), executor="ray", num_workers=1))
        print(*(child.pid for child in psutil.Process().children(recursive=True)))
    """
    small = {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(100 << 20)}
    own = {"RAY_TMPDIR": ray_folder, "RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_ADDRESS": ""}
    pids = list(map(int, run_script(tmp_path, source, **own, **small).splitlines()[-1].split()))
    assert pids

    def left():
        return [each for each in psutil.process_iter() if each.pid in pids and is_running(each)]

    assert eventually(lambda: not left(), 20), left()


def test_a_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"stoker\[ray\]"):
        list(on_ray(Samples(int)))


def test_a_stream_is_refused():
    with pytest.raises(ValueError, match="needs a map-style Dataset"):
        iter(on_ray(torch.utils.data.ChainDataset([])))


def test_samples_are_shared_by_weight_and_stay_when_a_node_goes():
    nodes = [
        ClusterNode(name, "host", cpus, 0) for name, cpus in zip("abcd", (4, 2, 2, 0), strict=True)
    ]
    weights = actors_by_node(nodes, 4)
    assert list(weights.values()) == [2, 1, 1]
    for indices in list(range(8000)), [f"key {number}" for number in range(8000)]:
        task = Task(indices, range(5, 24005, 3), 0)
        before = positions_by_node(task, weights)
        assert [len(rows) for rows in before.values()] == pytest.approx([4000, 2000, 2000], 0.07)
        after = positions_by_node(task, {node: weights[node] for node in nodes[:2]})
        assert all(set(before[node]) < set(after[node]) for node in nodes[:2])
