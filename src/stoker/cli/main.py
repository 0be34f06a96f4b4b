"""The command line. Each command imports torch itself, so that `--help` is quick."""

import os
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from stoker import __version__
from stoker.cli.script import NotAScript, Script

# Everything from the script's name on is the script's, --help included.
_PASSES_ON = {"allow_interspersed_args": False}
Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="SCRIPT [ARGS]...", help="What would follow `python`."),
]
IsModule = Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as in `python -m`.")]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class Rng(str, Enum):
    stoker = "stoker"
    torch = "torch"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"stoker {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Stoker: a drop-in PyTorch DataLoader that gives the same batches, faster."""


@app.command("run", context_settings=_PASSES_ON)
def run_script(
    words: Words = None,
    module: IsModule = False,
    workers: Annotated[
        str | None,
        typer.Option(metavar="N|auto", help="Use this in the place of the script's num_workers."),
    ] = None,
    cache: Annotated[
        str | None,
        typer.Option(metavar="SIZE|off", help="Memory for all loaders' cache, such as 8GB."),
    ] = None,
    rng: Annotated[
        Rng | None,
        typer.Option(help="torch: use the very random numbers that torch's loader would."),
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="At the end, print each loader's explain().")
    ] = False,
    quiet: Annotated[
        bool, typer.Option("--quiet", help="Leave out the line for each loader at the end.")
    ] = False,
) -> None:
    """Run a script, unedited, with Stoker doing the work of torch's DataLoader."""
    from stoker.cli.launch import RunOptions, become_python

    if sys.flags.ignore_environment or sys.flags.no_site:
        _refuse("stoker run works through PYTHONPATH and site. Start Python without -E, -I and -S.")
    if workers not in (None, "auto") and not str(workers).isdecimal():
        _refuse(f"--workers takes a number or auto, but got {workers!r}.")
    if cache not in (None, "off"):
        from stoker.cache.cache import Cache

        try:
            Cache(str(cache))
        except ValueError:
            _refuse(f"--cache takes a size such as 8GB, auto or off, but got {cache!r}.")
    count = int(workers) if workers and workers != "auto" else workers
    options = RunOptions(count, cache, explain, quiet)
    raise typer.Exit(become_python(_script(words, module).words, options, rng and rng.value))


@app.command(context_settings=_PASSES_ON)
def doctor(
    words: Words = None,
    module: IsModule = False,
    batches: Annotated[int, typer.Option(min=2, help="The most to watch of a loader.")] = 300,
    seconds: Annotated[float, typer.Option(min=0, help="The longest to watch.")] = 20.0,
    skip: Annotated[int, typer.Option(min=0, help="Batches to let pass before watching.")] = 0,
    trial_seconds: Annotated[
        float, typer.Option(min=0, help="About how long each pass of a setting runs. 0 tries none.")
    ] = 1.5,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Measure torch's loader over its settings, and Stoker.")
    ] = False,
    latency: Annotated[
        float, typer.Option(min=0, max=10, help="Seconds that the sweep adds to each sample.")
    ] = 0.0,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write JSON here.")] = None,
    html: Annotated[Path | None, typer.Option(dir_okay=False, help="Write a page here.")] = None,
    load: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Show saved JSON, in place of a script."),
    ] = None,
) -> None:
    """Watch a script's loaders, tell where the time goes, and measure what would help.

    The script really runs, so it overwrites the outputs of an earlier run.
    """
    from stoker.cli.doctor import DoctorOptions, diagnose, show
    from stoker.doctor.report import Profile

    # The script may change the working directory.
    json, html = (path and path.absolute() for path in (json, html))
    for path in filter(None, (json, html)):
        if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
            _refuse(f"Cannot write {str(path)!r}: its folder is missing or read-only.")
    if load:
        if words:
            _refuse("Give either --load or a script.")
        try:
            profile = Profile.from_json(load.read_bytes())
        except ValueError as error:
            _refuse(f"{str(load)!r}: {error}")
        return show(profile, json, html)
    if (latency and not sweep) or (sweep and not trial_seconds):
        _refuse("--latency needs --sweep, and --sweep needs --trial-seconds above 0.")
    options = DoctorOptions(batches, seconds, skip, trial_seconds, sweep, latency, json, html)
    try:
        raise typer.Exit(diagnose(_script(words, module), options))
    except NotAScript as error:
        _refuse(str(error))


@app.command()
def demo(
    epochs: Annotated[int, typer.Option(min=1, help="Epochs to train with each loader.")] = 2,
    generated: Annotated[
        bool, typer.Option("--generated", help="Use generated images, not Fashion-MNIST.")
    ] = False,
) -> None:
    """Train one small model with torch's loader and with Stoker's, and compare."""
    from stoker.cli.demo import run

    raise typer.Exit(0 if run(epochs, generated) else 1)


@app.command()
def cache(
    directory: Annotated[
        Path | None,
        typer.Argument(
            exists=True, file_okay=False, help="The default is every one that has been used."
        ),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove the entries.")] = False,
) -> None:
    """List or clear the samples that stoker.Cache(directory=...) has put on disk, and indexes."""
    from stoker.cli.cache import run

    run(directory, clear)


def _script(words: list[str] | None, is_module: bool) -> Script:
    try:
        return Script.parse(words or [], is_module)
    except NotAScript as error:
        _refuse(str(error))


def _refuse(message: str) -> NoReturn:
    print(f"stoker: {message}", file=sys.stderr)
    raise typer.Exit(2)
