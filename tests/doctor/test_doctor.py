"""`stoker doctor` and `stoker.profile`. Each planted cost is over ten times all the others."""

import gc
import io
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from rich.console import Console
from scripts import python, write
from support import (
    Samples,
    TorchLoader,
    assert_same,
    global_states,
    needs_fork,
    picture,
    run_script,
    seed_all,
    workers_of,
)
from torch.utils import data
from torchvision import datasets, transforms
from typer.testing import CliRunner

import stoker
from stoker.cli.main import app
from stoker.doctor import Profile
from stoker.doctor.examine import TrialOptions, examine
from stoker.doctor.measure.loops import loops_of
from stoker.doctor.measure.machine import OtherPrograms
from stoker.doctor.measure.watch import Watch
from stoker.doctor.measurements import Finding
from stoker.doctor.source_lines import SourceLine
from stoker.doctor.verdict import judge

SAMPLE = Path(__file__).parents[1] / "formats" / "profile-1.json"
FULL_SAMPLE = SAMPLE.with_name("profile-1-trials.json")
TABLE = data.TensorDataset(torch.randn(48, 3), torch.randn(48, 1))
HOSTILE = "<img src=x onerror=alert(1)>[bold red]\x1b[2J[/nothing]:smile:\udcff.jpg"


def watch_only(loader, step=None, **arguments):
    return stoker.profile(loader, step, **{"trial_seconds": 0, "batches": 12, **arguments})


def burn(seconds):
    done = time.thread_time() + seconds
    while time.thread_time() < done:
        np.ones(20_000).sum()


def codes(report):
    return [finding.code for finding in report.findings]


class Remote(data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.01)
        return index


class Costly:
    def __call__(self, image):
        burn(0.005)
        return image


class Pictures(data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return self.transform(Image.new("RGB", (8, 8)))


def test_per_sample_overhead_is_named_and_stoker_advised(request):
    # One full collection of the test run's objects takes longer than this whole epoch.
    gc.disable()
    request.addfinalizer(gc.enable)
    table = data.TensorDataset(torch.zeros(60_000, 4))
    loader = TorchLoader(table, 10_000)
    report = stoker.profile(loader, batches=8, trial_seconds=0.05)
    assert report.bottleneck == "per-sample overhead"
    best = report.advice[0]
    assert (best.trial.library, best.trial.arguments) == ("stoker", {"num_workers": "auto"})
    assert best.place.source == "loader = TorchLoader(table, 10_000)"
    assert (report.trials[0].library, report.trials[0].arguments) == ("torch", {})
    assert all(each.trial in report.trials for each in report.advice)
    assert [each.gain for each in report.advice] == sorted(
        (each.gain for each in report.advice), reverse=True
    )
    assert not workers_of()


def test_decoding_is_named_with_the_slowest_file(tmp_path):
    (tmp_path / "a").mkdir()
    picture(700, 700).save(tmp_path / "a" / "0.jpg", quality=95, progressive=True)
    picture(60, 60).save(tmp_path / "a" / "1.jpg")
    folder = datasets.ImageFolder(tmp_path, transforms.CenterCrop(4))
    report = watch_only(TorchLoader(data.Subset(folder, [1, 0] * 100), 2, collate_fn=len))
    assert report.bottleneck == "decoding"
    assert str(tmp_path / "a" / "0.jpg") in [each.file for each in report.breakdown.slowest]


def test_latency_is_named_with_its_line():
    report = watch_only(TorchLoader(data.ConcatDataset([Remote()] * 50), 2), batches=8)
    assert report.bottleneck == "I/O"
    assert report.breakdown.blocked_share > 0.8
    assert report.breakdown.stages[0].place.source == "time.sleep(0.01)"
    assert report.loop.epoch_batches == 400
    assert report.loop.epoch_seconds >= 800 * 0.01


@pytest.mark.parametrize("costly", [Costly(), transforms.Lambda(lambda image: Costly()(image))])
def test_the_slow_transform_is_named(costly):
    steps = transforms.Compose([transforms.RandomHorizontalFlip(), costly, transforms.ToTensor()])
    report = watch_only(TorchLoader(Pictures(steps), 2), batches=4)
    assert report.bottleneck == "transform"
    stages = [stage for stage in report.breakdown.stages if stage.kind == "transform"]
    slowest = max(stages, key=lambda stage: stage.seconds)
    assert re.match("Costly|lambda, line", slowest.name)
    assert slowest.name in report.verdict
    assert "ToTensor" in [stage.name for stage in stages]
    assert report.findings[0].place.file == __file__


def test_a_slow_batch_transform_is_named():
    report = watch_only(stoker.DataLoader(range(5000), 2, batch_transform=Costly()))
    assert "batch_transform alone" in report.verdict


@needs_fork
def test_a_slow_start_is_named_and_persistent_workers_advised():
    loader = TorchLoader(TABLE, 12, num_workers=1, worker_init_fn=lambda _: time.sleep(0.4))
    report = stoker.profile(loader, batches=10, trial_seconds=0.01)
    assert report.bottleneck == "epoch start"
    assert len(report.loop.first_waits) == 2
    assert min(report.loop.first_waits) > 0.4
    assert {"persistent_workers": True} in [each.trial.arguments for each in report.advice]
    # Without workers, worker_init_fn would not be called.
    assert not {0, "auto"} & {each.trial.arguments.get("num_workers") for each in report.advice}
    assert report.memory.worker_bytes > 0


@pytest.mark.parametrize("cls", [TorchLoader, stoker.DataLoader])
def test_a_slow_model_gets_no_advice(cls):
    report = stoker.profile(cls(TABLE, 1), lambda _: time.sleep(0.1), batches=6)
    assert report.bottleneck == "model"
    assert "No loader will" in report.verdict
    assert report.loop.step_seconds >= 0.1
    assert report.advice == []


def test_the_step_gets_the_loaders_batches_in_order_up_to_the_limit():
    seen = []
    report = watch_only(TorchLoader(range(50), 1), lambda b: seen.append(b.item()), batches=60)
    assert seen == [*range(50), *range(10)]
    assert (report.loop.batches, report.loop.epoch_batches) == (45, 50)


@pytest.mark.parametrize("cls", [TorchLoader, stoker.DataLoader])
def test_the_step_gets_a_subclasss_batches(cls):
    class Summing(cls):
        def __iter__(self):
            return (batch.sum().item() for batch in super().__iter__())

    seen = []
    watch_only(Summing(range(6), 2), seen.append, batches=3)
    assert seen == [1, 5, 9]


def test_the_sweep_has_torchs_settings_beside_stoker():
    loader = TorchLoader(data.Subset(TABLE, range(4)), 2)
    report = stoker.profile(loader, trial_seconds=0.001, sweep=True, latency=0.01)
    settings = [(each.library, *each.arguments.values()) for each in report.sweep]
    assert {("torch", 0, False, False), ("torch", 2, False, True)} < set(settings)
    assert settings[-1] == ("stoker", "auto", False, False)
    assert report.sweep[0].epoch_seconds >= 4 * 0.01


class Stateful(data.Dataset):
    def __init__(self):
        self.rng, self.calls, self.seen = np.random.default_rng(0), 0, []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.calls += 1
        self.seen.append(index)
        return torch.rand(()), np.random.rand(), self.rng.random(), self.calls


@pytest.mark.parametrize(
    "make",
    [
        lambda dataset: TorchLoader(dataset, 2, True, generator=torch.Generator().manual_seed(1)),
        lambda dataset: stoker.DataLoader(data.Subset(dataset, range(6)), 2, True, seed=3),
    ],
)
def test_profiling_changes_no_later_result(make):
    def run(profiled):
        seed_all()
        dataset = Stateful()
        loader = make(dataset)
        if profiled:
            stoker.profile(loader, lambda _: torch.rand(1), trial_seconds=0.001)
        return list(loader), global_states(), dataset.seen

    assert_same(run(profiled=True), run(profiled=False))


@pytest.mark.parametrize(
    ("arguments", "trains", "found"),
    [
        ({}, True, ["unshuffled"]),
        ({}, False, []),
        ({"shuffle": True}, True, []),
        ({"sampler": data.DistributedSampler(TABLE, 2, 0, shuffle=False)}, True, ["unshuffled"]),
        ({"sampler": data.DistributedSampler(TABLE, 2, 0)}, True, []),
    ],
)
def test_unshuffled_data_is_flagged_only_in_training(arguments, trains, found):
    optimiser = torch.optim.SGD([torch.zeros(1)])
    report = watch_only(TorchLoader(TABLE, 8, **arguments), lambda _: trains and optimiser.step())
    assert [code for code in codes(report) if "shuffle" in code] == found


def test_data_parallel_is_flagged():
    model, forward = torch.nn.DataParallel(torch.nn.Linear(3, 1)), torch.nn.DataParallel.forward
    assert "data-parallel" in codes(watch_only(TorchLoader(TABLE, 8), lambda b: model(b[0])))
    assert torch.nn.DataParallel.forward is forward


class Stream(data.IterableDataset):
    def __init__(self, splits=False, noise=0):
        self.splits, self.noise = splits, noise

    def __iter__(self):
        worker = data.get_worker_info() if self.splits else None
        numbers = range(worker.id, 24, worker.num_workers) if worker else range(24)
        return (number + self.noise * torch.rand(()) for number in numbers)


@pytest.mark.parametrize(
    ("stream", "words"),
    [(Stream(), "2 times"), (Stream(noise=1), "random seeds"), (Stream(splits=True), None)],
)
def test_a_duplicated_stream_is_flagged(stream, words):
    report = watch_only(TorchLoader(stream, 2, num_workers=2), batches=4)
    found = [each.text for each in report.findings if each.code == "stream-duplicated"]
    assert len(found) == (words is not None)
    assert all(words in text for text in found)
    assert report.loop.epoch_batches is None


def test_no_advice_would_duplicate_a_stream():
    report = stoker.profile(TorchLoader(Stream(), 2), trial_seconds=0.001, sweep=True)
    trials = [*report.sweep, *(each.trial for each in report.advice)]
    assert {trial.arguments["num_workers"] for trial in trials} == {0, 1, "auto"}
    assert report.loop.epoch_batches == 12


@needs_fork
def test_a_trial_that_fails_becomes_a_note():
    home = os.getpid()
    loader = TorchLoader(Samples(lambda index: 1 / (os.getpid() == home), 4), 2)
    report = stoker.profile(loader, trial_seconds=0.001)
    assert any("num_workers" in note and "ZeroDivisionError" in note for note in report.notes)


def test_each_loader_is_billed_its_own_wait():
    class Generating(TorchLoader):
        def __iter__(self):
            yield from super().__iter__()

    original, watch = TorchLoader.__iter__, Watch(batches=100, seconds=100)
    watch.watch_all_loaders()
    try:
        quick, slow = stoker.DataLoader(TABLE, 8), Generating(Remote(), 4)
        pairs = list(zip(quick, slow, strict=False))
    finally:
        watch.close()
    loops = {loop.dataset: loop for _, loop in loops_of(watch)}
    assert (len(pairs), loops["Remote"].batches, loops["TensorDataset"].batches) == (4, 4, 5)
    assert loops["Remote"].wait_seconds >= 0.04
    assert min(tick.step for tick in loops["TensorDataset"].timeline[:4]) < 0.04
    assert loops["Remote"].place.source.startswith("quick, slow =")
    assert TorchLoader.__iter__ is original


def test_a_slow_validation_loader_inside_the_loop_is_examined_and_not_taken_for_training():
    watch, optimiser = Watch(1000, 1000), torch.optim.SGD([torch.zeros(1)])
    watch.watch_all_loaders()
    watch.watch_model()
    try:
        for step, _ in enumerate(data.DataLoader(TABLE, 4, shuffle=True)):
            if step == 5:
                list(data.DataLoader(Remote(), 2))
            time.sleep(0.05)
            optimiser.step()
        report = examine(watch, "train.py", TrialOptions(0, False, 0))
    finally:
        watch.close()
    assert (report.loop.dataset, report.bottleneck) == ("Remote", "I/O")
    assert "unshuffled" not in codes(report)


def watched_script(script, batches):
    def stop():
        raise InterruptedError

    watch = Watch(batches, 1000, when_full=stop)
    watch.watch_all_loaders()
    watch.watch_model()
    try:
        with suppress(InterruptedError):
            script(torch.optim.SGD([torch.zeros(1)]))
    finally:
        watch.close()
    return [loop for _, loop in loops_of(watch)]


def test_a_long_validation_before_training_does_not_use_up_the_watch():
    def script(optimiser):
        with torch.no_grad():
            for _ in TorchLoader(range(30)):
                time.sleep(0.002)
        for _ in TorchLoader(TABLE):
            optimiser.step()

    loops = watched_script(script, batches=20)
    assert [(loop.dataset, loop.role) for loop in loops] == [
        ("TensorDataset", "training"),
        ("range", "validation"),
    ]


def test_validation_inside_the_loop_is_no_part_of_a_training_step():
    def script(optimiser):
        for step, _ in enumerate(TorchLoader(TABLE, 4)):
            optimiser.step()
            for _ in TorchLoader(range(2)) if step % 3 == 2 else ():
                time.sleep(0.05)

    training, validation = watched_script(script, batches=100)
    assert validation.role == "validation"
    assert training.step_seconds < max(tick.step for tick in training.timeline) / 6


def test_a_script_that_ends_early_still_has_its_step_timed_behind_a_fast_loader():
    loaded, ahead = [], []

    def script(optimiser):
        for step, _ in enumerate(TorchLoader(Samples(lambda i: loaded.append(i) or i, 30)), 1):
            optimiser.step()
            ahead.append(len(loaded) - step)

    (loop,) = watched_script(script, batches=300)
    assert ahead == [0] * 20 + list(range(9, -1, -1))
    assert (loop.batches, loop.epoch_batches) == (20, 30)


def test_workers_that_slow_the_step_are_not_blamed_on_the_model():
    report = Profile.from_json(SAMPLE.read_text())
    alone = replace(report.loop, wait_share=0.01, step_seconds=0.1, sprint_step_seconds=0.05)
    assert judge(alone, report.breakdown)[0] == "model"
    name, words = judge(replace(alone, num_workers=1000), report.breakdown)
    assert name == "decoding"
    assert "100 ms beside them, and 50 ms without" in words


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to choose a core")
def test_another_program_on_the_only_core_is_noticed(request):
    cores = os.sched_getaffinity(0)
    request.addfinalizer(lambda: os.sched_setaffinity(0, cores))
    os.sched_setaffinity(0, {min(cores)})
    # Its parent ends at once, so that it is no child of this process.
    source = (
        "import os, time\nend = time.time() + 1\nif not os.fork():\n while time.time() < end: 0"
    )
    subprocess.run([sys.executable, "-S", "-c", source], check=True)
    others = OtherPrograms()
    time.sleep(0.6)
    assert others.share() > 0.5


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, "Epochs after the first should then take about"),
        ({"busy_share": 0.6}, "measure again when it is quiet"),
        ({"advice": [], "bottleneck": "model"}, "Leave the loader alone"),
        ({"advice": [], "findings": []}, "No other setting was clearly faster. Store the data"),
        ({"advice": [], "trials": []}, "--trial-seconds"),
        ({"findings": [Finding("same-shuffle", "Set it.", None)]}, "Fix this first. Set it."),
    ],
)
def test_every_report_ends_with_a_next_step(change, words):
    report = replace(Profile.from_json(FULL_SAMPLE.read_text()), **{"busy_share": 0, **change})
    for shown in (" ".join(str(report).split()), report.to_html()):
        body, _, ending = shown.rpartition("Next step")
        assert words in ending
        assert ("The machine was busy" in body) == ("busy_share" in change)
        assert ("Your loader, unchanged" in body) == ("trials" not in change)


def test_profiling_leaves_a_sampler_a_collator_and_a_batch_transform_as_they_were():
    class Buckets:
        def __init__(self):
            self.buckets = [[0, 1, 2], [3, 4, 5]]

        def __iter__(self):
            for bucket in self.buckets:
                bucket.append(bucket.pop(0))
                yield bucket

    class Counting:
        calls = 0

        def __call__(self, samples):
            self.calls += 1
            return self.calls, samples

    def make():
        generator = torch.Generator()
        options = {"batch_sampler": Buckets(), "collate_fn": Counting(), "num_workers": 0}
        return stoker.DataLoader(
            range(6),
            batch_transform=lambda b: (b, torch.rand(1, generator=generator).item()),
            **options,
        )

    watch_only(loader := make(), batches=3)
    assert list(loader) == list(make())


def test_loaders_made_for_each_epoch_are_one_and_skipping_shortens_no_epoch():
    watch = Watch(batches=1000, seconds=1000, skip=5)
    watch.watch_all_loaders()
    try:
        for length in (10, 4, 4):
            list(TorchLoader(list(range(length))))
    finally:
        watch.close()
    seen = {(loop.epoch_batches, loop.batches) for _, loop in loops_of(watch)}
    assert seen == {(10, 5), (4, 8)}


@pytest.mark.parametrize(
    ("loader", "arguments", "error", "words"),
    [
        ([1, 2], {}, TypeError, "but got a list"),
        (TorchLoader(TABLE), {"step": 3}, TypeError, "takes a batch"),
        (TorchLoader(TABLE), {"batches": 0}, ValueError, "at least 2"),
        (TorchLoader(TABLE), {"latency": 0.1}, ValueError, "only in the sweep"),
        (TorchLoader(TABLE, sampler=iter([0])), {}, TypeError, "more than once"),
        (TorchLoader([]), {}, ValueError, "gave no batch"),
    ],
)
def test_bad_arguments_are_named(loader, arguments, error, words):
    with pytest.raises(error, match=words):
        stoker.profile(loader, **arguments)


def test_the_command_stops_an_endless_script_and_reports(tmp_path):
    source = """
        import torch
        from torch.utils.data import DataLoader, DistributedSampler

        model = torch.nn.DataParallel(torch.nn.Linear(3, 1))
        optimiser = torch.optim.SGD(model.parameters())
        rows = torch.rand(16, 3)
        loader = DataLoader(rows, 4, sampler=DistributedSampler(rows, 1, 0))
        try:
            while True:
                try:
                    for batch in loader:
                        model(batch).sum().backward()
                        optimiser.step()
                except Exception:
                    pass
        finally:
            print("cleaned up")
    """
    write(tmp_path / "[b]train.py", source)
    options = ["--batches=10", "--skip=4", "--trial-seconds=0", "--json=p.json", "--html=p.html"]
    done = python(tmp_path, "-m", "stoker", "doctor", *options, "[b]train.py")
    assert done.returncode == 0, done.stderr
    assert "get overwritten" in done.stderr.splitlines()[0]
    assert "[b]train.py:8" in done.stdout
    assert done.stdout.endswith("cleaned up\n")
    report = Profile.from_json((tmp_path / "p.json").read_text())
    assert (report.loop.batches, report.loop.epoch_batches, report.loop.trains) == (8, 4, True)
    lines = {each.code: each.place.line for each in report.findings if each.place}
    assert (lines["data-parallel"], lines["same-shuffle"]) == (5, 8)
    assert f"Bottleneck: {report.bottleneck}" in (tmp_path / "p.html").read_text()


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        ("print('hello')", 1, ["took no batch from a DataLoader"]),
        ("1 / 0", 1, ["line 1, in <module>", "raised ZeroDivisionError after 0 batches"]),
        ("def", 1, ["raised SyntaxError"]),
        ("raise SystemExit('no data')", 1, ["no data", "exited early"]),
    ],
)
def test_a_script_that_fails_or_has_no_loader_is_told(tmp_path, source, code, words):
    write(tmp_path / "train.py", source)
    done = python(tmp_path, "-m", "stoker", "doctor", "train.py")
    assert done.returncode == code
    assert all(each in done.stderr for each in words)
    assert os.path.join("stoker", "cli") not in done.stderr


def test_format_1_is_read_and_written_as_it_was():
    report = Profile.from_json(SAMPLE.read_text())
    assert report.advice[0].trial.arguments == {"num_workers": "auto"}
    written, old = json.loads(report.to_json()), json.loads(SAMPLE.read_text())
    written["loop"] = {key: written["loop"][key] for key in old["loop"]}
    assert {key: written[key] for key in old} == old
    full = FULL_SAMPLE.read_text()
    assert json.loads(Profile.from_json(full).to_json()) == json.loads(full)
    result = CliRunner().invoke(app, ["doctor", "--load", str(SAMPLE)])
    assert result.exit_code == 0
    assert "Advice, by measured gain" in result.output


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 2}, "format 2, and this Stoker reads only up to 1. Upgrade"),
        ({"format": None}, "not a Stoker profile"),
        ({"loop": None}, "profile.loop should be a Loop"),
        ({"notes": [1]}, "profile.notes[0] should be a str"),
    ],
)
def test_other_json_is_refused(tmp_path, change, words):
    (tmp_path / "p.json").write_text(json.dumps({**json.loads(SAMPLE.read_text()), **change}))
    result = CliRunner().invoke(app, ["doctor", "--load", str(tmp_path / "p.json")])
    assert result.exit_code == 2
    assert words in result.output


@pytest.fixture
def hostile():
    """The sample, with markup and escapes in every text."""

    def spoil(value, key=""):
        if isinstance(value, dict):
            return {name: spoil(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return [spoil(each) for each in value]
        return HOSTILE if isinstance(value, str) and key != "kind" else value

    report = Profile.from_json(json.dumps(spoil(json.loads(FULL_SAMPLE.read_text()))))
    return replace(
        report, notes=[HOSTILE], loop=replace(report.loop, place=SourceLine(HOSTILE, 1, ""))
    )


def test_names_stay_text_in_the_terminal(hostile):
    console = Console(file=io.StringIO(), width=400, force_terminal=True)
    console.print(hostile)
    printed = console.file.getvalue()
    assert r"[bold red]\x1b[2J[/nothing]:smile:\udcff.jpg" in printed
    assert "\x1b[2J" not in printed
    assert "\x1b" not in repr(hostile)
    assert Profile.from_json(hostile.to_json().encode()) == hostile


def test_the_page_shows_in_a_browser_with_names_as_text(hostile, tmp_path):
    assert "<img" not in hostile._repr_html_()
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("needs chromium on PATH")
    hostile.to_html(tmp_path / "page.html")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync", "dump-dom"]
    flags += ["disable-background-networking", "disable-component-update"]
    flags += [f"user-data-dir={tmp_path / 'browser'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    command = [browser, *(f"--{flag}" for flag in flags), (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=150).stdout
    assert not re.search(r"<(img|script|link|iframe)|url\(", dom)
    assert "&lt;img src=x onerror=alert(1)&gt;" in dom
    assert dom.count("<rect") == 2 * len(hostile.loop.timeline)
    for heading in ("Trials", "Timeline", "What one batch costs", "Sweep"):
        assert f"</span>{heading}" in dom


def test_the_command_leaves_the_import_of_torch_to_the_script(tmp_path):
    # A script may first set variables that torch reads only once.
    source = "import sys, stoker.cli.doctor; print('torch' in sys.modules)"
    assert run_script(tmp_path, source) == "False\n"
