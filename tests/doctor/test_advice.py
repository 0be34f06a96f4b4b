"""The advice names what the user can change, in the words that their code or framework uses."""

import argparse
import json
import re
import runpy
import sys

import pytest
from scripts import python, write

from stoker.doctor.instructions import Instructor
from stoker.doctor.measure.trials import Change
from stoker.doctor.measure.watch import Watch
from stoker.doctor.origins.flags import CommandLine

TWO_WORKERS = Change("torch", {"num_workers": 2})
PERSISTENT = Change("torch", {"num_workers": 2, "persistent_workers": True})
AUTO = Change("stoker", {"num_workers": "auto"})
RUN = "In the command, change `python train.py` to `stoker run --workers auto train.py`."
START = "import argparse, stoker, torch; from torch.utils.data import DataLoader; rows = [0] * 8\n"
PARSER = "p = argparse.ArgumentParser(); p.add_argument('-j', '--jobs', type=int, default=0)\n"


@pytest.fixture
def advise(tmp_path, monkeypatch):
    """Runs a script that takes a batch, and gives the instructor of its last loader."""
    monkeypatch.chdir(tmp_path)
    # These put back what `watch_argparse` patches.
    for owner, name in (
        (argparse.ArgumentParser, "parse_known_args"),
        (argparse.Namespace, "__setattr__"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))

    def run(source, *words):
        (tmp_path / "train.py").write_text(START + source)
        monkeypatch.setattr(sys, "argv", ["train.py", *words])
        watch, command_line = Watch(100, 100), CommandLine()
        command_line.watch_argparse()
        watch.watch_all_loaders(command_line)
        try:
            if (loader := runpy.run_path(str(tmp_path / "train.py")).get("loader")) is not None:
                next(iter(loader))
        finally:
            watch.close()
        watched = list(watch.watched.values())[-1]
        return Instructor(watched.loader, watched.origin, "train.py").instruction

    return run


DIRECT = "In the call of `DataLoader` at train.py:{}, set `num_workers=2`."
WITH_FLAG = "args = p.parse_args()\nloader = DataLoader(rows, num_workers=args.jobs)"
MODULE = """
class Data:
    def __init__(self, size, jobs=0):
        self.size, self.count = size, jobs
    def make(self):
        return DataLoader(rows, num_workers=self.count)
"""


@pytest.mark.parametrize(
    ("source", "words", "text"),
    [
        ("loader = DataLoader(rows)", [], DIRECT.format(2)),
        (PARSER + WITH_FLAG, [], "Add `--jobs 2` at the end of the command."),
        (PARSER + WITH_FLAG.replace("\n", "; vars(args).update(jobs=0)\n"), [], DIRECT.format(4)),
        (PARSER + WITH_FLAG, ["-j", "0"], "In the command, change `-j 0` to `-j 2`."),
        (PARSER + WITH_FLAG, ["--jobs=0"], "In the command, change `--jobs=0` to `--jobs=2`."),
        # Flags that would have no effect, or another one.
        (PARSER + WITH_FLAG.replace("\n", "; args.jobs = 0\n"), ["-j", "0"], DIRECT.format(4)),
        (PARSER + WITH_FLAG.replace("()", "([])"), [], DIRECT.format(4)),
        (PARSER + WITH_FLAG.replace(".jobs", ".jobs // 2"), [], DIRECT.format(4)),
        (PARSER + WITH_FLAG.replace("args.jobs", "0"), [], DIRECT.format(4)),
        (
            "def make(jobs):\n  return DataLoader(rows, 1, 0, None, None, jobs)\nloader = make(0)",
            [],
            "In the call of `make` at train.py:4, set `jobs=2`.",
        ),
        (
            "options = {'num_workers': 0}\nloader = DataLoader(rows, **options)",
            [],
            "In the dictionary at train.py:2, set `num_workers=2`.",
        ),
        (
            PARSER + "args = p.parse_args()\nshared = dict(num_workers=args.jobs)\n"
            "other = dict(num_workers=0)\noptions = {}\noptions.update(shared)\n"
            "loader = DataLoader(rows, **options)",
            [],
            "Add `--jobs 2` at the end of the command.",
        ),
        (
            "class Mine(DataLoader):\n  def __init__(self, *a, **k):\n"
            "    super().__init__(*a, **k)\n"
            "loader = Mine(rows)",
            [],
            "In the call of `Mine` at train.py:5, set `num_workers=2`.",
        ),
        (
            MODULE + "loader = Data(3).make()",
            [],
            "In the call of `Data` at train.py:8, set `jobs=2`.",
        ),
        (
            PARSER + MODULE + "args = p.parse_args()\nloader = Data(3, args.jobs).make()",
            [],
            "Add `--jobs 2` at the end of the command.",
        ),
        (
            "import types\nconfig = types.SimpleNamespace(n_jobs=0)\n"
            "loader = DataLoader(rows, num_workers=config.n_jobs)",
            ["data.n_jobs=0"],
            "In the command, change `data.n_jobs=0` to `data.n_jobs=2`.",
        ),
        (
            "import click\n@click.command()\n@click.option('--n-jobs', default=0)\n"
            "def main(n_jobs):\n  return DataLoader(rows, num_workers=n_jobs)\n"
            "loader = main(standalone_mode=False)",
            ["--n-jobs", "0"],
            "In the command, change `--n-jobs 0` to `--n-jobs 2`.",
        ),
    ],
)
def test_the_number_of_workers_is_followed_to_where_the_user_sets_it(advise, source, words, text):
    assert advise(source, *words)(TWO_WORKERS).text == text


def test_an_argument_without_a_flag_is_set_at_its_line(advise):
    how = advise(PARSER + WITH_FLAG)(PERSISTENT)
    assert how.text.startswith(
        "Add `--jobs 2` at the end of the command. "
        "In the call of `DataLoader` at train.py:4, set `persistent_workers=True`."
    )
    assert how.place.line == 4


def test_the_class_is_replaced_only_where_the_user_names_torchs(advise):
    how = advise("loader = torch.utils.data.DataLoader(rows)")(AUTO)
    assert (
        "replace `torch.utils.data.DataLoader` at train.py:2 with `stoker.DataLoader`" in how.text
    )
    assert advise("class Mine(DataLoader): pass\nloader = Mine(rows)")(AUTO).text == RUN
    own = (
        "class Mine(DataLoader):\n  def _get_iterator(self): return iter(rows)\nloader = Mine(rows)"
    )
    assert advise(own)(AUTO) is None


def test_auto_is_not_passed_through_a_flag(advise):
    source = PARSER + WITH_FLAG.replace("DataLoader", "stoker.DataLoader")
    text = 'In the call of `stoker.DataLoader` at train.py:4, set `num_workers="auto"`.'
    assert advise(source)(AUTO).text == text


def test_no_workers_are_not_advised_where_torch_would_refuse(advise):
    instruction = advise("loader = DataLoader(rows, num_workers=1, prefetch_factor=4)")
    assert instruction(Change("torch", {"num_workers": 0})) is None


def test_workers_are_removed_only_from_the_loader_that_is_made_not_persistent(advise):
    source = PARSER + WITH_FLAG.replace("args.jobs", "args.jobs, persistent_workers=True")
    how = advise(source, "-j", "1")(
        Change("torch", {"num_workers": 0, "persistent_workers": False})
    )
    assert how.text.endswith("at train.py:4, set `num_workers=0, persistent_workers=False`.")
    assert "command" not in how.text


def test_an_installed_librarys_line_is_never_named(advise, tmp_path, monkeypatch):
    source = (
        "import torch\ndef make(rows):\n  return torch.utils.data.DataLoader(rows, num_workers=0)"
    )
    write(tmp_path / "site" / "loading_library.py", source)
    (tmp_path / "site" / "loading_library-1.dist-info").mkdir()
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    instruction = advise("import loading_library\nloader = loading_library.make(rows)")
    assert instruction(TWO_WORKERS) is None
    assert instruction(AUTO).text == RUN


def test_timm_gets_its_own_call_and_keeps_its_workers_by_itself(advise):
    pytest.importorskip("timm")
    instruction = advise(
        "import timm.data, torchvision\nimages = torchvision.datasets.FakeData(4, (3, 8, 8))\n"
        "loader = timm.data.create_loader(images, 8, 2, num_workers=0, device=torch.device('cpu'))"
    )
    how = instruction(TWO_WORKERS)
    assert (
        how.text == "In the call of `timm.data.create_loader` at train.py:4, set `num_workers=2`."
    )
    assert how.trial == PERSISTENT
    assert instruction(AUTO).text == RUN


def test_stoker_run_gets_auto_past_a_librarys_worker_init_fn(advise):
    pytest.importorskip("timm")
    instruction = advise(
        "import timm.data, torchvision\nimages = torchvision.datasets.FakeData(4, (3, 8, 8))\n"
        "make = timm.data.create_loader\n"
        "loader = make(images, 8, 2, num_workers=1, use_prefetcher=False)"
    )
    how = instruction(AUTO)
    assert how.text == f"{RUN} In the call of `make` at train.py:5, set `num_workers=0`."
    assert how.trial.without_init


def test_a_loader_that_accelerate_rebuilds_keeps_its_line(advise):
    pytest.importorskip("accelerate")
    instruction = advise(
        "loader = DataLoader(rows)\nimport accelerate\n"
        "loader = accelerate.data_loader.prepare_data_loader(loader, None, 1, 0)"
    )
    assert instruction(TWO_WORKERS).text == DIRECT.format(2)
    assert "replace `DataLoader` at train.py:2" in instruction(AUTO).text


def test_lightning_gets_the_data_modules_argument(advise):
    pytest.importorskip("lightning")
    instruction = advise("""import lightning as L
class Data(L.LightningDataModule):
    def __init__(self, jobs=0):
        super().__init__()
        self.save_hyperparameters()
    def train_dataloader(self):
        return DataLoader(rows, num_workers=self.hparams.jobs)
class Model(L.LightningModule):
    def training_step(self, batch): pass
    def configure_optimizers(self): pass
import warnings
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    L.Trainer(max_epochs=1, barebones=True, accelerator="cpu").fit(Model(), Data())
""")
    assert instruction(TWO_WORKERS).text == "In the call of `Data` at train.py:15, set `jobs=2`."
    assert "replace `DataLoader` at train.py:8" in instruction(AUTO).text


def test_the_trainers_advice_is_in_its_own_names(tmp_path):
    pytest.importorskip("transformers")
    source = """\
        import time, torch, transformers
        class Remote(torch.utils.data.Dataset):
            def __len__(self): return 400
            def __getitem__(self, index):
                time.sleep(0.02)
                return {"x": torch.ones(1)}
        class Model(torch.nn.Linear):
            def forward(self, x): return {"loss": super().forward(x).sum()}
        options = transformers.TrainingArguments("out", report_to=[], use_cpu=True)
        coach = transformers.Trainer(Model(1, 1), options, train_dataset=Remote())
        coach.train()
    """
    write(tmp_path / "train.py", source)
    options = ["--batches=8", "--trial-seconds=0.1", "--json=p.json"]
    done = python(tmp_path, "-m", "stoker", "doctor", *options, "train.py")
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "p.json").read_text())
    forms = (
        r"In the call of `transformers.TrainingArguments` at train.py:9, set `dataloader_num_w.*",
        r"Add .*`stoker.integrations.use_in_trainer\(coach, .*\)` on a line before train.py:11\.",
    )
    assert report["advice"]
    assert all(re.fullmatch("|".join(forms), each["text"]) for each in report["advice"])
    assert (report["loop"]["role"], report["loop"]["wrapper"]) == ("training", "DataLoaderShard")
