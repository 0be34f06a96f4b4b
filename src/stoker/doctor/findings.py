"""Mistakes that cost accuracy or time, and that a faster loader would not cure."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, Literal

from torch.utils import data

from stoker.doctor.measure.copies import as_torch, is_stream, iterating
from stoker.doctor.measure.watch import WatchedLoader
from stoker.doctor.measurements import Finding, Loop
from stoker.doctor.source_lines import SourceLine
from stoker.order.generators import Generators
from stoker.state.compare import difference
from stoker.units import duration

Repeats = Literal["no", "yes", "but for randomness"]

_COMPARED_BATCHES = 3


def stream_repeats(loader: data.DataLoader[Any]) -> Repeats:
    """Whether two real workers give the same batches."""
    if not is_stream(loader):
        return "no"
    if _workers_agree(loader, loader.worker_init_fn):
        return "yes"
    alike = partial(_seed_alike, loader.worker_init_fn)
    return "but for randomness" if _workers_agree(loader, alike) else "no"


def _workers_agree(loader: data.DataLoader[Any], init: Any) -> bool:
    settings = {"persistent_workers": False, "pin_memory": False, "in_order": True}
    twin = as_torch(loader, num_workers=2, worker_init_fn=init, **settings)
    with iterating(twin) as stream:
        batches = list(islice(stream, 2 * _COMPARED_BATCHES))
    pairs = list(zip(batches[::2], batches[1::2], strict=False))
    return bool(pairs) and not any(difference(*pair) for pair in pairs)


def _seed_alike(init: Any, worker: int) -> None:
    if init is not None:
        init(worker)
    Generators({}).seed([0, 0, 0])


def about_stream(loop: Loop, repeats: Repeats, waits: bool) -> Iterator[Finding]:
    workers = loop.num_workers
    fix = "In its __iter__, use torch.utils.data.get_worker_info() to give each worker its part."
    if repeats == "no":
        return
    if workers in (0, 1, "auto"):
        if waits:
            text = f"Every worker would read all of {loop.dataset}, so it can use only one. {fix}"
            yield Finding("stream-not-split", text, loop.place)
    elif repeats == "yes":
        text = f"Each of the {workers} workers reads all of {loop.dataset}, so every sample comes "
        yield Finding("stream-duplicated", f"{text}{workers} times an epoch. {fix}", loop.place)
    else:
        text = (
            f"The {workers} workers' copies of {loop.dataset} differ only by their random seeds. "
            f"If it reads stored data, every sample comes {workers} times an epoch. {fix}"
        )
        yield Finding("stream-duplicated", text, loop.place)


def about_order(watched: WatchedLoader, loop: Loop) -> Iterator[Finding]:
    loader = watched.loader
    if not loop.trains or is_stream(loader):
        return
    sampler = loader._index_sampler
    # The user's own wrapper may shuffle, so only Accelerate's and torch's are looked through.
    while type(sampler) is data.BatchSampler or type(sampler).__name__ == "BatchSamplerShard":
        sampler = sampler.sampler if type(sampler) is data.BatchSampler else sampler.batch_sampler
    distributed = isinstance(sampler, data.DistributedSampler)
    if type(sampler) is data.SequentialSampler or (distributed and not sampler.shuffle):
        text = (
            f"The model trains on {loop.dataset} in the same order every epoch, which usually "
            f"costs accuracy. Pass shuffle=True{' to the sampler' if distributed else ''}, unless "
            "the order matters."
        )
        yield Finding("unshuffled", text, loop.place)
    elif distributed and len(loop.first_waits) > 1 and set(watched.sampler_epochs) == {0}:
        text = (
            "The DistributedSampler gives the same order every epoch. Call "
            "sampler.set_epoch(epoch) before each."
        )
        yield Finding("same-shuffle", text, loop.place)


def about_wrapper(loop: Loop) -> Iterator[Finding]:
    if loop.wrapper and loop.wrapper_seconds > (loop.step_seconds + loop.wait_seconds) / 4:
        text = (
            f"{loop.wrapper} works on each batch for {duration(loop.wrapper_seconds)}, which is "
            "counted as part of the step, and which no worker can take over. Move that work to the "
            "GPU, or into the Dataset or collate_fn."
        )
        yield Finding("costly-wrapper", text, loop.place)


def about_data_parallel(places: list[SourceLine | None]) -> Iterator[Finding]:
    text = (
        "DataParallel drives all GPUs from one process and copies the model to each at every step. "
        "Use DistributedDataParallel under torchrun, which also gives each GPU its own loader."
    )
    for place in places:
        yield Finding("data-parallel", text, place)
