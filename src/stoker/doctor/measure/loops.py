"""Turns a watch's log into each loader's waits, steps and epoch time."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean, median

from torch.utils import data

from stoker.doctor.measure import gpu
from stoker.doctor.measure.watch import BATCH, OPEN, Watch, WatchedEpoch, WatchedLoader
from stoker.doctor.measurements import Loop, Tick
from stoker.loader import Auto, DataLoader

# A step this many times the median is a compilation, a checkpoint or a validation.
_OUTLIER = 20
_WARM_UP = 2
_MOST_NAMED = 3


@dataclass
class _Times:
    opening: float = 0.0
    closing: float = 0.0
    asked: list[float] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)  # the last batch may have none
    interrupted: set[int] = field(default_factory=set)  # the steps with a validation inside
    validated: int = 0  # how many batches had been validated when the latest step began
    left: float | None = None  # when the latest step began, on a clock that stops in loaders


def loops_of(watch: Watch) -> list[tuple[WatchedLoader, Loop]]:
    """The loaders that gave a batch: those that train first, and then by their loops' time."""
    epochs: dict[WatchedLoader, dict[WatchedEpoch, _Times]] = defaultdict(dict)
    for epoch, times in _times_of(watch).items():
        if times.waits:
            epochs[epoch.watched][epoch] = times
    loops = [(watched, _loop(watched, each)) for watched, each in epochs.items()]
    loops.sort(key=lambda pair: -sum(tick.wait + tick.step for tick in pair[1].timeline))
    return sorted(loops, key=lambda pair: not pair[1].trains)


def _times_of(watch: Watch) -> dict[WatchedEpoch, _Times]:
    on_device = iter(gpu.times_of([mark for call in watch.calls for mark in call[4:]]))
    found: dict[WatchedEpoch, _Times] = defaultdict(_Times)
    waited, validated = 0.0, 0
    for epoch, kind, began, ended, _, _ in watch.calls:
        # While the device still has work, the loop is not waiting for data.
        began = max(began, next(on_device))
        ended = max(ended, began, next(on_device))
        times = found[epoch]
        if times.left is not None:
            if validated > times.validated:
                times.interrupted.add(len(times.steps))
            times.steps.append(max(began - waited - times.left, 0))
        validated += kind == BATCH and epoch.watched.role == "validation"
        times.validated = validated
        waited += ended - began
        times.left = ended - waited if kind == BATCH else None
        if kind == BATCH:
            opening = 0.0 if times.waits else times.opening
            times.asked.append(began - opening - watch.calls[0][2])
            times.waits.append(ended - began + opening)
        elif kind == OPEN:
            times.opening = ended - began
        else:
            times.closing += ended - began
    return found


def _loop(watched: WatchedLoader, every: dict[WatchedEpoch, _Times]) -> Loop:
    epochs = {epoch: times for epoch, times in every.items() if not epoch.is_sprint}
    sprints = {epoch: times for epoch, times in every.items() if epoch.is_sprint}
    loader, each = watched.loader, list(epochs.values())
    first_waits = [times.waits[0] for times in each]
    # The very first start also pays for imports and cold files, which happens once.
    first_wait = median(first_waits[1:] or first_waits)
    warm = each[1:] if sum(len(times.waits) - 1 for times in each[1:]) >= 8 else each
    later_waits = [wait for times in warm for wait in times.waits[1:]]
    wait = fmean(later_waits) if later_waits else first_wait
    step = _usual(_own_steps(each))
    closing = median([t.closing for epoch, t in epochs.items() if epoch.complete] or [0.0])
    batches, epoch_batches = sum(len(times.waits) for times in each), _length(loader, epochs)
    span = epoch_batches or batches
    waiting = first_wait + (span - 1) * wait + closing
    sprinted = _own_steps(list(sprints.values()))
    if len(sprinted) < 3 * _WARM_UP:
        sprints, sprinted = epochs, []
    on_cores, elapsed = sum(e.on_cores for e in sprints), sum(e.elapsed for e in sprints)
    wrapper = watched.wrapper
    return Loop(
        library="stoker" if isinstance(loader, DataLoader) else "torch",
        dataset=_name(loader.dataset),
        place=watched.origin.place,
        batch_size=_batch_size(loader),
        num_workers=_workers(loader),
        trains=watched.trains,
        batches=batches,
        epoch_batches=epoch_batches,
        wait_seconds=wait,
        step_seconds=step,
        sprint_step_seconds=min(_usual(sprinted), step) if sprinted else step,
        step_cores=on_cores / elapsed if elapsed else 1.0,
        first_waits=first_waits,
        turnover_seconds=max(first_wait - wait, 0) + closing,
        epoch_seconds=waiting + span * step,
        wait_share=waiting / (waiting + span * step or 1),
        timeline=[
            Tick(number, *(round(seconds, 7) for seconds in tick))
            for number, times in enumerate(each)
            for tick in zip(times.asked, times.waits, [*times.steps, 0.0], strict=False)
        ],
        role=watched.role,
        loader_class=type(loader).__name__,
        wrapper=wrapper.name if wrapper else None,
        wrapper_seconds=min(median(wrapper.seconds), step) if wrapper and wrapper.seconds else 0.0,
    )


def _workers(loader: data.DataLoader[object]) -> int | str:
    return "auto" if isinstance(loader.num_workers, Auto) else int(loader.num_workers)


def _own_steps(epochs: list[_Times]) -> list[float]:
    """Without those that had a validation inside, unless all had."""
    own = [s for times in epochs for n, s in enumerate(times.steps) if n not in times.interrupted]
    return own or [step for times in epochs for step in times.steps]


def _usual(steps: Sequence[float]) -> float:
    """The mean time of a step, without the first few and without rare outliers."""
    steps = steps[_WARM_UP:] or steps[-1:]
    if not steps:
        return 0.0
    most = _OUTLIER * median(steps)
    # Long steps that keep coming, as with gradient accumulation, are part of the pace.
    rare = sum(step > most for step in steps) <= max(1, len(steps) // 100)
    return fmean(step for step in steps if step <= most or not rare)


def _length(loader: data.DataLoader[object], epochs: dict[WatchedEpoch, _Times]) -> int | None:
    epochs = {epoch: times for epoch, times in epochs.items() if epoch.from_start}
    counts = [len(times.waits) for times in epochs.values()]
    if whole := [count for epoch, count in zip(epochs, counts, strict=True) if epoch.complete]:
        return max(whole)
    # The loop leaves each epoch early, as with Lightning's limit_train_batches.
    if len(counts) > 2 and counts[-3] == counts[-2] >= max(counts[-1], 2):
        return counts[-2]
    # After `len`, torch warns of a Dataset that is longer than it said, so its note is put back.
    with suppress(TypeError, NotImplementedError):
        promised = loader._IterableDataset_len_called
        length = len(loader)
        loader._IterableDataset_len_called = promised
        return length
    return None


def _batch_size(loader: data.DataLoader[object]) -> int | None:
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return None if size is None else int(size)


def _name(dataset: object, layers: int = 4) -> str:
    """With the Datasets that it wraps, as in "Subset of ImageFolder"."""
    inside = []
    for name, value in getattr(dataset, "__dict__", {}).items() if layers else ():
        if name == "dataset" or isinstance(value, data.Dataset):
            inside.append(value)
        elif type(value) is list and value and isinstance(value[0], data.Dataset):
            inside += value[:_MOST_NAMED]
    names = " and ".join(
        dict.fromkeys(_name(each, layers - 1) for each in inside if each is not None)
    )
    return type(dataset).__name__ + (f" of {names}" if names else "")
