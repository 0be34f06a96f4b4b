"""The command line. Each command imports torch itself, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Stoker: a drop-in PyTorch DataLoader that gives the same batches, faster."""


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
    """List or clear the samples that stoker.Cache(directory=...) has put on disk."""
    from stoker.cli.cache import run

    run(directory, clear)
