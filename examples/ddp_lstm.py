"""Train an LSTM on long windows of a wide series, one process a GPU, and resume if it is killed.

    torchrun --nproc-per-node 2 examples/ddp_lstm.py checkpoint.pt

Without GPUs it runs on the CPU. Run it again, with any number of ranks, to go on.
"""

import argparse
import gc
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # If DDP imports it later, it holds the process group for ever.
from torch import nn

import stoker


class Windows(torch.utils.data.Dataset):
    """A window of the series, and the first feature at the step after it."""

    def __init__(self, series, length):
        self.series, self.length = series, length

    def __len__(self):
        return len(self.series) - self.length

    def __getitem__(self, start):
        stop = start + self.length
        return self.series[start:stop], self.series[stop, 0]


class Forecaster(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.lstm, self.head = nn.LSTM(features, 32, batch_first=True), nn.Linear(32, 1)

    def forward(self, windows):
        return self.head(self.lstm(windows)[0][:, -1]).squeeze(1)


def waves(steps, features):
    generator = torch.Generator().manual_seed(0)
    periods = 10 + 40 * torch.rand(features, generator=generator)
    noise = 0.1 * torch.randn(steps, features, generator=generator)
    return torch.sin(torch.arange(steps)[:, None] * 2 * torch.pi / periods) + noise


def save(path, parts):
    if dist.get_rank() == 0:
        # Under another name first, so that a kill cannot leave half a checkpoint.
        torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.new")
        os.replace(f"{path}.new", path)


def mean_error(model, loader, device):
    """Ranks may have different batch counts here, so the one collective comes after the loop."""
    totals = torch.zeros(2, device=device)
    with torch.no_grad():
        for windows, targets in loader:
            totals[0] += (model(windows) - targets).square().sum()
            totals[1] += len(targets)
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()


def train(options, device):
    series, split = waves(options.steps, options.features), options.steps * 4 // 5
    shared = {"device": device, "cache": stoker.Cache(on_device=options.on_device)}
    training = Windows(series[:split], options.window)
    held_out = Windows(series[split - options.window :], options.window)
    loader = stoker.DataLoader(training, 28, shuffle=True, seed=0, shard="even", **shared)
    evaluation = stoker.DataLoader(held_out, 28, shard="exact", **shared)

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Forecaster(options.features).to(device))
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    parts, first = {"model": model, "optimiser": optimiser, "loader": loader}, 0
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint, device, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        first = saved["loader"]["epoch"]

    for epoch in range(first, options.epochs):
        for step, (windows, targets) in enumerate(loader, 1):
            optimiser.zero_grad()
            nn.functional.mse_loss(model(windows), targets).backward()
            optimiser.step()
            if step % 20 == 0:
                save(options.checkpoint, parts)
        save(options.checkpoint, parts)
        error = mean_error(model.module, evaluation, device)
        if dist.get_rank() == 0:
            waiting = loader.stats().wait_share
            print(f"Epoch {epoch}: held-out error {error:.3f}, waiting for data {waiting:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=4000, help="the length of the series")
    parser.add_argument("--features", type=int, default=256)
    parser.add_argument("--window", type=int, default=360)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--on-device", action="store_true", help="keep the series on the device")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun --nproc-per-node N")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(options, device)
    # gloo's threads can abort the process if they still run while Python ends. They stop only
    # when nothing holds the group, and the model holds it until it is collected.
    gc.collect()
    dist.destroy_process_group()
