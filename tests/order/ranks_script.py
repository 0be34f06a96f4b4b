"""What each rank runs for `test_ranks.py`. It writes what it sees to a file."""

import json
import os
import signal
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from support import Samples, photo_folder
from torchvision import datasets
from torchvision import transforms as v1

from stoker import DataLoader

folder, job = Path(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo")
rank, seen = dist.get_rank(), {}


def report():
    (folder / f"{job}-{rank}.json").write_text(json.dumps(seen))
    dist.barrier()


def train(kill_at=None, resume=False, workers=0):
    torch.manual_seed(0)
    rows = torch.randn(45, 4)
    dataset = Samples(lambda index: rows[index] + torch.randn(4), 45)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    loader = DataLoader(dataset, 4, True, num_workers=workers, shard="even", seed=1)
    parts, start, steps = {"model": model, "optimizer": optimizer, "loader": loader}, 0, 0
    if resume:
        saved = torch.load(folder / "checkpoint.pt", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        start = saved["loader"]["epoch"]
    for _ in range(start, 3):
        for batch in loader:
            optimizer.zero_grad()
            (model(batch[:, :3]) - batch[:, 3:]).square().mean().backward()
            optimizer.step()
            steps += 1
            if steps == kill_at:
                if rank == 0:
                    states = {name: part.state_dict() for name, part in parts.items()}
                    torch.save(states, folder / "checkpoint.pt")
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    seen["steps after the kill" if resume else "steps"] = steps
    return [weights.tolist() for weights in model.parameters()]


def complaint(action):
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        try:
            action()
        except (ValueError, RuntimeWarning) as error:
            return str(error)
    return ""


def indices(loader):
    return torch.cat(list(loader)).tolist()


def disagreements():
    class Own:
        def __iter__(self):
            return iter(range(rank, 20 + rank))

    seen["seeds"] = complaint(lambda: iter(DataLoader(range(8), shard="even", seed=rank)))
    seen["samplers"] = complaint(lambda: iter(DataLoader(range(30), sampler=Own(), shard="even")))
    loader = DataLoader(range(8), shuffle=True, shard="even", seed=0)
    if rank == 0:
        next(iter(loader))
    seen["peeked"] = complaint(lambda: list(loader))


def cache():
    if rank == 0:
        photo_folder(folder / "photos")
    dist.barrier()
    transform = v1.Compose([v1.Resize((8, 8)), v1.ToTensor()])
    dataset = datasets.ImageFolder(folder / "photos", transform)
    loader = DataLoader(dataset, 2, True, shard="even", seed=0, overlap_epochs=False)
    seen["cache"] = []
    for _ in range(3):
        list(loader)
        seen["cache"].append([loader.stats().cache_hits, loader.stats().cache_misses])
        dist.barrier()


def frameworks():
    import lightning
    from accelerate import Accelerator

    from stoker.integrations import prepare

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.indices = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.indices += batch.tolist()
            return self.weight * batch.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(shard, **arguments):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet, **arguments
        )
        trainer.fit(model := Recorder(), DataLoader(torch.arange(24), 4, True, shard=shard))
        return model.indices

    accelerator = Accelerator(cpu=True)
    for name, cls in (
        ("accelerate", DataLoader),
        ("accelerate with torch", torch.utils.data.DataLoader),
    ):
        torch.manual_seed(rank)
        seen[name] = indices(prepare(accelerator, cls(torch.arange(24), 4, True)))
    seen["lightning"] = fit(None)
    seen["lightning with shard"] = fit("even", use_distributed_sampler=False)
    seen["lightning twice"] = complaint(lambda: fit("even"))


if job == "first":
    torch.manual_seed(rank)
    loader = DataLoader(torch.arange(21), 4, True, shard="exact")
    seen["exact"] = [indices(loader) for _ in range(3)]
    disagreements()
    cache()
    seen["unbroken"] = train()
    report()
    train(kill_at=8, workers=2)
else:
    seen["resumed"] = train(resume=True, workers="auto")
    frameworks()
    report()
    # The frameworks still hold the group, whose threads may abort a process while Python ends.
    os._exit(0)
