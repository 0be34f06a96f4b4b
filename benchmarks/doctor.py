"""`python -m benchmarks.doctor [NAME...]`: the doctor on scripts with one planted bottleneck each.

The first advice is followed by editing the line that it names and running the script again.
"""

import ast
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from PIL import Image
from rich.console import Console
from rich.table import Table

from stoker.doctor import Profile
from stoker.doctor.display.words import duration
from stoker.doctor.measure.watch import Watch

PLANTED = Path(__file__).with_name("planted")
BOTTLENECKS = {
    "overhead": "per-sample overhead",
    "decoding": "decoding",
    "latency": "I/O",
    "transform": "transform",
    "epoch_start": "epoch start",
    "model": "model",
}
MOST_ERROR, MOST_COST = 0.25, 0.03


def write_photos(folder, count=240):
    generator = np.random.default_rng(0)
    for number in range(count):
        coarse = Image.fromarray(generator.integers(0, 256, (96, 128, 3), dtype=np.uint8))
        (folder / str(number % 10)).mkdir(parents=True, exist_ok=True)
        coarse.resize((1024, 768)).save(folder / str(number % 10) / f"{number}.jpg", quality=90)


def python(*arguments):
    paths = filter(None, (str(PLANTED), os.environ.get("PYTHONPATH")))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def followed(script, advice):
    """The script's source with the advice taken."""
    tree = ast.parse(script.read_text())
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    call = next(node for node in calls if node.lineno == advice.place.line)
    changes = advice.trial.arguments
    call.keywords = [keyword for keyword in call.keywords if keyword.arg not in changes]
    call.keywords += [ast.keyword(name, ast.Constant(value)) for name, value in changes.items()]
    if advice.trial.library == "stoker":
        call.func = ast.parse("stoker.DataLoader", mode="eval").body
    return f"import stoker\n{ast.unparse(tree)}"


def later_epoch_seconds(script, photos, predicted):
    # Short epochs are noisy, so they are run more often.
    epochs = min(max(round(3 / predicted), 4), 30)
    lines = python(script, photos, "--epochs", epochs).splitlines()
    return statistics.median(float(line.removeprefix("epoch: ")) for line in lines[1:])


def seconds_of_watching_a_batch(batches=20_000):
    """On batches that cost nothing: it is far less than two runs of a real script differ by."""

    class Free(torch.utils.data.DataLoader):
        def __iter__(self):
            return iter(range(batches))

    def timed(watched):
        watch = Watch(2 * batches, float("inf"))
        if watched:
            watch.watch_all_loaders()
            watch.watch_model()
        optimiser = torch.optim.SGD([torch.zeros(1)])
        loader, began = Free([0]), perf_counter()
        for _ in loader:
            optimiser.step()
        seconds = perf_counter() - began
        watch.close()
        return seconds / batches

    return min(timed(True) for _ in range(3)) - min(timed(False) for _ in range(3))


def main(names):
    if unknown := set(names) - set(BOTTLENECKS):
        sys.exit(f"There is no script {unknown.pop()!r}. Choose from {', '.join(BOTTLENECKS)}.")
    watching, met = seconds_of_watching_a_batch(), True
    headers = ("Script", "Named", "First advice", "Epoch", "Predicted", "Followed", "Error")
    table = Table(*headers, "Watching", "Met")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        photos, report = folder / "photos", folder / "profile.json"
        write_photos(photos)
        for name in names or BOTTLENECKS:
            script = PLANTED / f"{name}.py"
            python("-m", "stoker", "doctor", "--seconds", 5, "--json", report, script, photos)
            profile = Profile.from_json(report.read_text())
            loop, advice, predicted = profile.loop, "none", profile.loop.epoch_seconds
            if profile.advice:
                best = profile.advice[0]
                advice, predicted = best.text, best.trial.epoch_seconds
                source, script = followed(script, best), folder / "followed.py"
                script.write_text(source)
            real = later_epoch_seconds(script, photos, predicted)
            error, cost = predicted / real - 1, watching * loop.span / loop.epoch_seconds
            right = profile.bottleneck == BOTTLENECKS[name]
            fine = right and abs(error) <= MOST_ERROR and cost < MOST_COST
            met &= fine
            times = map(duration, (loop.epoch_seconds, predicted, real))
            shares = (f"{error:+.0%}", f"{cost:.3%}")
            table.add_row(
                name, profile.bottleneck, advice, *times, *shares, "yes" if fine else "NO"
            )
    console = Console(markup=False, width=None if sys.stdout.isatty() else 160)
    console.print(table)
    console.print(f"Watching takes {duration(watching)} a batch.")
    return met


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
