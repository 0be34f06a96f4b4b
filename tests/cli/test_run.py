"""`stoker run`: torch's loaders run on Stoker, and nothing else about the script changes."""

import copy
import inspect
import json
import os
import pickle
import signal
import subprocess
import sys

import pytest
import torch
from scripts import ENVIRONMENT, python, write
from support import Samples, TorchLoader, assert_same, epoch, eventually, with_pid, workers_of
from torch.utils import data
from typer.testing import CliRunner

import stoker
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
    yield
    undo()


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
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = python(tmp_path, "-m", "stoker", "run", *torchrun, *meeting, "train.py")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "0.txt").read_text() == "stoker.run.iterator [0, 2, 4, 6]"
    assert (tmp_path / "1.txt").read_text() == "stoker.run.iterator [1, 3, 5, 7]"
    assert done.stderr.count("the loader of range at train.py:9 runs on Stoker") == 1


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
    assert "runs on Stoker" in capsys.readouterr().err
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

    assert list(Own(TABLE)) == ["own"]
    assert "stays torch's, as its class has its own _get_iterator" in capsys.readouterr().err
    pipe = data.datapipes.iter.IterableWrapper(range(4))
    assert [batch.tolist() for batch in TorchLoader(pipe, 2)] == [[0, 1], [2, 3]]
    assert [batch.tolist() for batch in stoker.DataLoader(pipe, 2)] == [[0, 1], [2, 3]]


def test_verify_still_compares_with_torch(replaced, capsys):
    assert stoker.verify(stoker.DataLoader(TABLE, 8, shuffle=True))
    assert "runs on Stoker" not in capsys.readouterr().err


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
    assert capsys.readouterr().err.count("runs on Stoker") >= 2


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
    assert "runs on Stoker" in capsys.readouterr().err
