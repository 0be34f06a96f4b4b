"""`stoker demo`: the same training run with each loader."""

from time import perf_counter
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import nn

from stoker.cli import demo_data
from stoker.kernels.native import kernels
from stoker.loader import DataLoader

_BATCH_SIZE = 500


class Training(NamedTuple):
    losses: list[float]
    seconds: float
    waiting: float


def run(epochs: int, generated: bool) -> bool:
    """Returns whether the losses were identical."""
    console = Console(markup=False, highlight=False)
    kernels.ready()
    found = None if generated else demo_data.fashion_mnist()
    if found is None and not generated:
        console.print("Fashion-MNIST needs torchvision, and a download or a system package.")
    dataset, origin = found or demo_data.generated()
    console.print(f"Data: {origin}. {len(dataset):,} samples, batches of {_BATCH_SIZE}.")
    if not kernels.loaded:
        with console.status("Compiling Stoker's own code, once for this machine"):
            kernels.wait()
    loaders = {
        "torch": torch.utils.data.DataLoader(dataset, _BATCH_SIZE, shuffle=True),
        "Stoker": DataLoader(dataset, _BATCH_SIZE, shuffle=True),
    }
    with Progress(console=console) as progress:
        theirs, ours = (_train(loader, epochs, progress, name) for name, loader in loaders.items())

    table = Table("Loader", "Waiting for data", "Whole epoch", "Last loss")
    for name, each in zip(loaders, (theirs, ours), strict=True):
        times = (f"{seconds / epochs * 1e3:,.0f} ms" for seconds in (each.waiting, each.seconds))
        table.add_row(name, *times, f"{each.losses[-1]:.6f}")
    console.print(table)
    console.print(
        f"With Stoker, loading was {theirs.waiting / ours.waiting:.0f}x as fast, "
        f"and training {theirs.seconds / ours.seconds:.1f}x."
    )
    identical = ours.losses == theirs.losses
    verdict = "are identical" if identical else "are NOT identical. Please report this"
    console.print(
        f"All {len(ours.losses)} losses {verdict}.", style="green" if identical else "red"
    )
    return identical


def _train(loader: Any, epochs: int, progress: Progress, name: str) -> Training:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(28 * 28, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10)
    )
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    bar = progress.add_task(f"{name}'s loader", total=epochs * len(loader))
    losses, stepping, began = [], 0.0, perf_counter()
    for _ in range(epochs):
        for images, labels in loader:
            step_began = perf_counter()
            loss = nn.functional.cross_entropy(model(images), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
            progress.advance(bar)
            stepping += perf_counter() - step_began
    seconds = perf_counter() - began
    return Training(losses, seconds, seconds - stepping)
