"""`stoker run`: torch's loaders run on Stoker, and nothing else about the script changes."""

import copy
import inspect
import json
import os
import pickle
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from PIL import Image
from scripts import ENVIRONMENT, TORCHRUN, python, write
from support import (
    Samples,
    TorchLoader,
    assert_same,
    eager_workers,
    epoch,
    eventually,
    noisy,
    seed_all,
    settle,
    with_pid,
    workers_of,
)
from torch.utils import data
from typer.testing import CliRunner

import stoker
from stoker.cli.launch import RunOptions
from stoker.cli.main import app
from stoker.cli.replace import install
from stoker.run.iterator import LoaderIterator

TABLE = data.TensorDataset(torch.arange(120.0).view(40, 3), torch.arange(40.0).view(40, 1))

FACTS = """
    import json, sys
    facts = [__name__, __file__, sys.argv, sys.path, __spec__ and __spec__.name]
    print(json.dumps([*facts, "torch" in sys.modules, sys.stdin.read(), sys.flags.optimize]))
    print("to standard error", file=sys.stderr)
    sys.exit(7)
"""


@pytest.fixture
def replaced():
    undo = install()
    yield undo
    undo()


@contextmanager
def running(**options):
    undo = install(RunOptions(**options))
    try:
        yield
    finally:
        undo()


def lines_in(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("stoker:")]


@pytest.mark.parametrize("target", [["app/train.py"], ["-m", "app.train"], ["-m", "app"], ["app"]])
def test_a_script_sees_and_gives_what_it_would_under_python(tmp_path, target):
    write(tmp_path / "app" / "train.py", FACTS)
    write(tmp_path / "app" / "__main__.py", FACTS)
    words = [*target, "--help", "-m", "two words", "--", "--quiet", ""]
    want = python(tmp_path, "-O", *words)
    got = python(tmp_path, "-O", "-m", "stoker", "run", *words)
    assert want.returncode == 7
    assert (got.returncode, got.stdout, got.stderr) == (7, want.stdout, want.stderr)

    watched = python(tmp_path, "-O", "-m", "stoker", "doctor", *words)
    assert (watched.returncode, json.loads(watched.stdout)) == (7, json.loads(want.stdout))


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_signals_reach_the_script(tmp_path):
    source = """
        import signal, time
        signal.signal(signal.SIGUSR1, lambda *_: print("caught", flush=True))
        print("ready", flush=True)
        for _ in range(3000):
            time.sleep(0.05)
    """
    write(tmp_path / "train.py", source)
    command = [sys.executable, "-m", "stoker", "run", tmp_path / "train.py"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "caught\n"
        process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    write(tmp_path / "site" / "sitecustomize.py", "mark = 'mine'")
    write(tmp_path / "train.py", "import sitecustomize; print(sitecustomize.mark)")
    path = os.pathsep.join([str(tmp_path / "site"), ENVIRONMENT["PYTHONPATH"]])
    assert python(tmp_path, "-m", "stoker", "run", "train.py", PYTHONPATH=path).stdout == "mine\n"


def test_processes_that_torchrun_starts_use_stoker(tmp_path):
    source = """
        import importlib.util, os, pathlib
        assert importlib.util.find_spec("torch")
        from torch.utils.data.dataloader import DataLoader as Loader
        from torch.utils.data import DistributedSampler

        rank = int(os.environ["RANK"])
        sampler = DistributedSampler(range(8), 2, rank, shuffle=False)
        batches = iter(Loader(range(8), 4, sampler=sampler))
        seen = f"{type(batches).__module__} {next(batches).tolist()}"
        pathlib.Path(f"{rank}.txt").write_text(seen)
    """
    write(tmp_path / "train.py", source)
    done = python(tmp_path, "-m", "stoker", "run", *TORCHRUN, "train.py")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "0.txt").read_text() == "stoker.run.iterator [0, 2, 4, 6]"
    assert (tmp_path / "1.txt").read_text() == "stoker.run.iterator [1, 3, 5, 7]"
    assert done.stderr.count("stoker: range of 8 samples at train.py:9: ran on Stoker") == 1


@pytest.mark.parametrize("command", ["run", "doctor"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a script"),
        (["missing.py"], "There is no file 'missing.py'"),
        (["python", "train.py"], "Leave out 'python'"),
        (["torchrun", "train.py"], "Put torchrun first"),
    ],
)
def test_a_missing_script_is_named(command, words, message):
    result = CliRunner().invoke(app, [command, *words])
    assert result.exit_code == 2
    assert message in result.output


class Renamed(TorchLoader):
    def __init__(self, dataset, seed, **arguments):
        self.seed, self.cache = seed, "not Stoker's"
        TorchLoader.__init__(self, dataset, **arguments)


class Doubling(TorchLoader):
    def __iter__(self):
        return ([2 * part for part in batch] for batch in super().__iter__())


@pytest.mark.parametrize(
    "make",
    [
        lambda: TorchLoader(TABLE, 8, True),
        lambda: TorchLoader(Samples(TABLE.__getitem__), 8, True, None, None, 1),
        lambda: Renamed(TABLE, "seed", batch_size=7, shuffle=True, drop_last=True),
        lambda: Doubling(TABLE, batch_size=None),
    ],
)
def test_batches_and_generators_are_torchs(make, capsys):
    want = epoch(make()), torch.get_rng_state()
    undo = install()
    try:
        assert_same((epoch(make()), torch.get_rng_state()), want)
    finally:
        undo()
    assert "ran on Stoker" in capsys.readouterr().err
    assert not isinstance(iter(make()), LoaderIterator)


def test_the_class_looks_as_it_did(replaced):
    loader = data.DataLoader(TABLE, 8)
    assert type(loader) is TorchLoader
    assert isinstance(iter(loader), LoaderIterator)
    assert list(inspect.signature(TorchLoader).parameters)[:2] == ["dataset", "batch_size"]
    assert "seed" not in inspect.signature(TorchLoader).parameters
    for twin in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)):
        assert_same(list(twin), list(loader))


def test_only_an_omitted_worker_count_becomes_auto(replaced):
    def workers_of_twin(*arguments, **options):
        loader = TorchLoader(TABLE, *arguments, **options)
        iter(loader)._shutdown_workers()
        assert type(loader.num_workers) is int
        return repr(loader._stoker_twin.num_workers)

    assert workers_of_twin() == "auto"
    assert workers_of_twin(num_workers=0) == workers_of_twin(1, False, None, None, 0) == "0"


def test_settings_are_read_at_each_epoch(replaced):
    loader = TorchLoader(TABLE, 8)
    list(loader)
    loader.collate_fn = len
    assert list(loader) == [8] * 5


def test_persistent_workers_persist_until_they_are_let_go(replaced):
    loader = TorchLoader(Samples(with_pid), 24, num_workers=1, persistent_workers=True)
    pids = [epoch(loader)[0][1][0].item() for _ in range(2)]
    assert pids[0] == pids[1] != os.getpid()
    loader._iterator = None
    assert eventually(lambda: not workers_of(), 20)
    assert epoch(loader)[0][1][0].item() != pids[0]


def test_what_has_taken_over_torchs_internals_stays_torchs(replaced, capsys):
    class Own(TorchLoader):
        def _get_iterator(self):
            return iter(["own"])

    class Extending(TorchLoader):
        def _get_iterator(self):
            return super()._get_iterator()

    class Uninitialised(TorchLoader):
        def __init__(self, other):
            vars(self).update({k: v for k, v in vars(other).items() if "stoker" not in k})

        def __iter__(self):
            return data.dataloader._SingleProcessDataLoaderIter(self)

    assert list(Own(TABLE)) == ["own"]
    assert not isinstance(iter(Extending(TABLE)), LoaderIterator)
    assert len(list(Uninitialised(TorchLoader(TABLE, 8)))) == 5
    pipe = data.datapipes.iter.IterableWrapper(range(4))
    assert [batch.tolist() for batch in TorchLoader(pipe, 2)] == [[0, 1], [2, 3]]
    assert [batch.tolist() for batch in stoker.DataLoader(pipe, 2)] == [[0, 1], [2, 3]]
    replaced()
    assert sorted(line.partition("stayed torch's, as ")[2] for line in lines_in(capsys)) == [
        "Extending has its own _get_iterator.",
        "Uninitialised makes its iterator itself.",
        "it was never used, or Own loads without torch's iterator.",
        "its Dataset is a DataPipe.",
    ]


def test_verify_still_compares_with_torch(replaced, capsys):
    assert stoker.verify(stoker.DataLoader(TABLE, 8, shuffle=True))
    replaced()
    assert lines_in(capsys) == []


@pytest.mark.filterwarnings("ignore")
def test_lightning_rebuilds_a_subclass_and_trains_alike(capsys):
    lightning = pytest.importorskip("lightning")
    from models import Regressor

    def run():
        torch.manual_seed(0)
        model = Regressor()
        model.predict_dataloader = lambda: Renamed(TABLE, "seed", batch_size=8)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
        trainer.fit(model, TorchLoader(TABLE, 20, shuffle=True))
        return model.losses, torch.cat(trainer.predict(model))

    want, undo = run(), install()
    try:
        assert_same(run(), want)
    finally:
        undo()
    assert capsys.readouterr().err.count("ran on Stoker") >= 2


def test_accelerates_shards_are_the_same(capsys):
    accelerate = pytest.importorskip("accelerate")

    def shards():
        torch.manual_seed(0)
        return [
            epoch(
                accelerate.data_loader.prepare_data_loader(
                    TorchLoader(TABLE, 6, shuffle=True), num_processes=2, process_index=rank
                )
            )
            for rank in range(2)
        ]

    accelerate.PartialState(cpu=True)
    want, undo = shards(), install()
    try:
        assert_same(shards(), want)
    finally:
        undo()
    assert "ran on Stoker" in capsys.readouterr().err


def test_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"stoker {stoker.__version__}\n"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--workers=-1", "--workers takes a number or auto"),
        ("--workers=many", "--workers takes a number or auto"),
        ("--cache=lots", "--cache takes a size such as 8GB"),
        ("--rng=numpy", "'numpy' is not one of"),
    ],
)
def test_a_bad_option_is_refused(option, message):
    result = CliRunner().invoke(app, ["run", option, __file__])
    assert result.exit_code == 2
    assert message in result.output


def test_the_options_reach_the_script_and_it_ends_with_a_report(tmp_path):
    source = """
        import torch

        class Noise(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, i):
                return torch.rand(())

        def main(workers):
            torch.manual_seed(0)
            print(list(torch.utils.data.DataLoader(Noise(), 4, num_workers=workers)))
            raise SystemExit(3)

        main(int(__import__("sys").argv[1]))
    """
    write(tmp_path / "train.py", source)
    options = ["--workers=0", "--rng=torch", "--cache=off", "--explain"]
    got = python(tmp_path, "-m", "stoker", "run", *options, "train.py", "2")
    torch.manual_seed(0)
    want = list(TorchLoader(Samples(lambda _: torch.rand(()), 8), 4))
    assert (got.returncode, got.stdout) == (3, f"{want}\n")
    line = (
        "Noise of 8 samples at train.py:13: ran on Stoker, not compiled, without workers; cache off"
    )
    assert line in got.stderr
    assert "default_collate" in got.stderr


def pids_in(loader):
    return {pid for batch in loader for pid in batch[1].tolist()} - {os.getpid()}


@pytest.mark.parametrize(("own", "option"), [(0, 2), (1, 2), (2, 0), (0, "auto"), (1, "auto")])
def test_workers_replaces_the_scripts_number(own, option):
    with running(workers=option), eager_workers(2):
        loader = TorchLoader(Samples(with_pid), 4, num_workers=own, timeout=60 * own)
        assert len(pids_in(loader)) == (2 if option else 0)
        assert loader.num_workers == own


def mark_ready(folder, number):
    (folder / str(number)).touch()


@pytest.mark.parametrize("own", [0, 1])
def test_auto_calls_worker_init_fn_where_torch_would(own, tmp_path, capsys):
    with running(workers="auto"), eager_workers(2):
        init = partial(mark_ready, tmp_path)
        assert len(
            pids_in(TorchLoader(Samples(with_pid), 4, num_workers=own, worker_init_fn=init))
        ) == (own or 2)
    assert len(list(tmp_path.iterdir())) == own
    assert ("--workers auto was not applied" in lines_in(capsys)[0]) == bool(own)


class Counting(data.IterableDataset):
    def __iter__(self):
        return iter(range(4))


def test_workers_does_not_repeat_an_iterable_dataset(capsys):
    with running(workers=2):
        assert [batch.tolist() for batch in TorchLoader(Counting(), 4)] == [[0, 1, 2, 3]]
    assert "--workers was not applied" in lines_in(capsys)[0]


@pytest.mark.parametrize("size", [None, "64MB", "off"])
@pytest.mark.parametrize("arguments", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_the_line_adds_up_all_epochs(size, arguments, tmp_path, capsys):
    from torchvision import datasets, transforms

    (tmp_path / "cats").mkdir()
    for number in range(8):
        Image.new("RGB", (32, 32), (number, 0, 0)).save(tmp_path / "cats" / f"{number}.png")
    settle()
    dataset = datasets.ImageFolder(tmp_path, transforms.ToTensor())
    with running(cache=size):
        loader, hits, lookups = TorchLoader(dataset, 4, **arguments), 0, 0
        for _ in range(3):
            batches = iter(loader)
            # As Lightning does, it stops short of the end, and holds the iterator.
            next(batches), next(batches)
            stats = loader._stoker_twin.stats()
            hits, lookups = hits + stats.cache_hits, lookups + stats.cache_hits + stats.cache_misses
    (line,) = lines_in(capsys)
    assert "ran on Stoker, compiled" in line and "for 6 batches" in line
    assert ("; cache off;" if size == "off" else f" {hits / lookups:.0%} hits") in line
    assert size != "64MB" or loader._stoker_twin.cache.limit == 64_000_000


def test_each_loader_has_a_line_and_one_that_is_made_again_shares_it(capsys):
    def make():
        return TorchLoader(TABLE, 8)

    with running():
        make()
        for loader in (make(), make()):
            list(loader)
        for _ in range(3):
            next(iter(make()))
    first, second = lines_in(capsys)
    assert "made" not in first and "for 5 batches" in first
    assert "made 4 times" in second and "for 8 batches" in second
    with running(quiet=True):
        list(make())
    assert lines_in(capsys) == []


class Endless(TorchLoader):
    """Keeps one iterator over a sampler that repeats, and asks torch's private method for it."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.iterator = self._get_iterator()

    def __iter__(self):
        return (next(self.iterator) for _ in range(len(self.batch_sampler.sampler)))

    def restart(self):
        if hasattr(self.iterator, "_workers"):
            self.iterator._shutdown_workers()
        self.iterator = self._get_iterator()


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_a_loader_that_calls_get_iterator_is_taken_over(arguments, monkeypatch, capsys):
    def epochs():
        seed_all()
        loader = Endless(Samples(noisy), 5, True, **arguments)
        before = [list(loader), list(loader)]
        loader.restart()
        return before, list(loader), torch.get_rng_state()

    monkeypatch.setenv("STOKER_RNG", "torch")
    want = epochs()
    with running():
        assert_same(epochs(), want)
    (line,) = lines_in(capsys)
    assert "ran on Stoker" in line
    assert eventually(lambda: not workers_of(), 20)


def test_an_omitted_worker_count_stays_auto_through_accelerate(capsys):
    accelerate = pytest.importorskip("accelerate")
    prepare = accelerate.Accelerator(cpu=True).prepare
    with running(), eager_workers(2):
        loader = prepare(TorchLoader(Samples(with_pid), 4))
        assert pids_in(loader) and pids_in(accelerate.skip_first_batches(loader, 1))
        assert not pids_in(prepare(TorchLoader(Samples(with_pid), 4, num_workers=0)))
    first, second = lines_in(capsys)
    assert "test_run.py" in first and "with 2 workers" in first and "without workers" in second


def test_workers_that_are_threads_stay_torchs(capsys):
    from monai.data import ThreadDataLoader

    with running():
        loader = ThreadDataLoader(range(8), batch_size=4, num_workers=1, use_thread_workers=True)
        assert len(list(loader)) == 2
    assert "as its workers are threads" in lines_in(capsys)[0]
    context = loader.multiprocessing_context
    with pytest.raises(ValueError, match='executor="threads"'):
        iter(stoker.DataLoader(range(8), num_workers=1, multiprocessing_context=context))


def test_a_rank_that_multiprocessing_spawns_has_workers_for_the_scripts_dataset(tmp_path):
    source = """
        import collections, functools, torch

        Pair, OFFSET = collections.namedtuple("Pair", "x y"), [0]

        @functools.lru_cache
        def square(i):
            return i * i

        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, i):
                return Pair(i, square(i) + OFFSET[0])

        def main(rank):
            OFFSET[0] = 10
            (batch,) = torch.utils.data.DataLoader(Squares(), 4, num_workers=1)
            print(type(batch) is Pair, batch.y.tolist())

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main)
    """
    write(tmp_path / "train.py", source)
    done = python(tmp_path, "-m", "stoker", "run", "train.py")
    assert done.stdout == "True [10, 11, 14, 19]\n", done.stderr
    assert "ran on Stoker, not compiled, with 1 worker;" in done.stderr
