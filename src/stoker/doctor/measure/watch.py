"""Notes when a loop asks for each batch and when it gets it. All arithmetic is left for later."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import wraps
from itertools import repeat
from time import perf_counter, process_time
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from stoker.arguments import is_auto
from stoker.doctor.measure import gpu
from stoker.doctor.measure.machine import OtherPrograms, wait_for_idle_workers
from stoker.doctor.measure.sizes import bytes_in, touch_pages
from stoker.doctor.measure.wrappers import WrapperClock
from stoker.doctor.origins.flags import CommandLine
from stoker.doctor.origins.registry import Origins
from stoker.doctor.origins.trace import LoaderOrigin
from stoker.doctor.source_lines import SourceLine, place_of, users_frames
from stoker.memory.limits import available_bytes, ranks_on_host
from stoker.order.checkpoints import length_of

OPEN, BATCH, END = range(3)
# Reading the CPU clock is a system call, so only one step in this many is measured with it.
_CPU_EVERY = 8
# Fewer say nothing about the pace, however long they took.
_LEAST_BATCHES = 8
_SPRINT_BATCHES = 32
_MOST_IDLE_WAIT = 3.0
_BURST_BYTES = 128 << 20
# A script that validates before it trains is watched for up to this many times as long.
_PATIENCE = 3


@dataclass(eq=False)
class WatchedLoader:
    """A loader, or a series of them that one line makes anew for each epoch."""

    loader: Any
    origin: LoaderOrigin
    wrapper: WrapperClock | None = None
    batches: int = 0
    trains: bool = False  # an optimiser stepped right after one of its batches
    spans_steps: bool = False  # or at least between two of them
    has_gradients: bool = False  # they were enabled when the loop asked for a batch
    after_training: bool = False  # one of its epochs began once an optimiser had stepped
    parameter_tensors: int = 0  # of the largest optimiser that stepped
    sampler_epochs: list[Any] = field(default_factory=list)

    @property
    def role(self) -> str | None:
        if self.trains:
            return "training"
        evaluates = not self.has_gradients or (self.after_training and not self.spans_steps)
        return "validation" if evaluates else None


@dataclass(eq=False)
class WatchedEpoch:
    watched: WatchedLoader
    is_sprint: bool = False
    from_start: bool = True
    complete: bool = False
    on_cores: float = 0.0  # CPU seconds during some of the steps
    elapsed: float = 0.0  # wall seconds during the same steps


class Watch:
    """Logs each call to a loader, and calls `when_full` once it has seen enough batches.

    The last batches are a sprint: they are loaded beforehand, to time the step as it would run
    behind a fast loader. A short step takes far longer after a wait, or beside busy workers.
    A script may end before that, so the end of its first epoch is a sprint too.
    """

    def __init__(
        self, batches: int, seconds: float, skip: int = 0, when_full: Callable[[], object] = object
    ) -> None:
        # Each call to a loader: its epoch, its kind, when it began and ended, and CUDA's marks.
        self.calls: list[tuple[WatchedEpoch, int, float, float, Any, Any]] = []
        self.watched: dict[Any, WatchedLoader] = {}
        self.data_parallel: list[SourceLine | None] = []
        self.skip, self.when_full = skip, when_full
        self.sprinter: WatchedLoader | None = None
        self.sprint = 0  # how many batches of it are left
        self.latest: WatchedLoader | None = None
        self._longest_sprint = min(batches // 4, _SPRINT_BATCHES)
        self._limit = batches - self._longest_sprint
        self.full = self.closed = False
        self.busy = threading.local()  # set inside a loader, so that loaders in it are ignored
        self._seconds, self._process = seconds, os.getpid()
        self.optimiser_steps, self._has_optimiser = 0, False
        self.other_programs: OtherPrograms | None = None  # from the first batch on
        self._began: float | None = None  # when the batches that count towards the limits did
        self._passed_over = 0
        self._watches_script = False
        self._patches = ExitStack()

    def watch_model(self) -> None:
        self._patches.callback(register_optimizer_step_post_hook(self._saw_optimiser).remove)
        self._patch(torch.optim.Optimizer, "__init__", self._noting_optimiser)
        for name in ("__init__", "forward"):
            self._patch(torch.nn.DataParallel, name, self._noting_data_parallel)

    def watch_all_loaders(self, command_line: CommandLine | None = None) -> None:
        self._origins, self._watches_script = Origins(command_line or CommandLine()), True
        base: type = torch.utils.data.DataLoader
        patched = {base}

        def noting_place(init: Any) -> Any:
            def __init__(loader: Any, *args: Any, **kwargs: Any) -> None:
                init(loader, *args, **kwargs)
                if self.closed:
                    return
                self._origins.note(loader, kwargs)
                # The outermost `__iter__` is the one that the loop waits for.
                owner = next(cls for cls in type(loader).__mro__ if "__iter__" in vars(cls))
                if owner not in patched:
                    patched.add(owner)
                    self._patch(owner, "__iter__", self._watching)

            return __init__

        self._patch(base, "__iter__", self._watching)
        self._patch(base, "__init__", noting_place)

    def iterate(
        self, loader: Any, origin: LoaderOrigin, start: Callable[[], Any], stand_in: object = None
    ) -> Iterator[Any]:
        """`stand_in` is what a wrapper holds, if that is not the loader itself."""
        # One helper may make both the training and the validation loader, for different loops.
        loop, dataset = place_of(next(users_frames(), None)), loader.dataset
        key = (origin.place, loop, type(dataset), loader.batch_size, length_of(dataset))
        # Under a framework both may even share the loop's line, but not their kind of sampler.
        watched = self.watched.setdefault(
            (*key, type(loader.sampler)), WatchedLoader(loader, origin)
        )
        watched.loader = loader
        watched.wrapper = watched.wrapper or WrapperClock.around(
            loader if stand_in is None else stand_in
        )
        watched.after_training |= self.optimiser_steps > 0
        watched.sampler_epochs.append(getattr(loader.sampler, "epoch", None))
        self.other_programs = self.other_programs or OtherPrograms()
        return WatchedIterator(self, WatchedEpoch(watched), start, self._early_sprint(watched))

    def _early_sprint(self, watched: WatchedLoader) -> range:
        """Which batches of the epoch that is beginning."""
        is_stream = isinstance(watched.loader.dataset, torch.utils.data.IterableDataset)
        if not self._watches_script or watched.batches or is_stream:
            return range(0)
        length = length_of(watched.loader) or 0
        count = min(self._longest_sprint, length // 3)
        return range(length - count, length) if count >= _LEAST_BATCHES else range(0)

    def count(self, watched: WatchedLoader) -> None:
        if torch.is_grad_enabled():
            self.latest, watched.has_gradients = watched, True
        watched.batches += 1
        _, _, began, now, *_ = self.calls[-1]
        if self._waits_for_another(watched, now - self.calls[0][2]):
            return
        if self.sprinter:
            self.sprint = max(self.sprint - 1, 0)
            self.full = not self.sprint
            return
        self._began = self._began or began
        elapsed = now - self._began
        late = elapsed > self._seconds * 0.8 and watched.batches >= _LEAST_BATCHES
        if late or watched.batches >= self._limit:
            affordable = watched.batches * self._seconds * 0.2 / elapsed
            self.sprinter = max(self.watched.values(), key=lambda each: (each.trains, each.batches))
            self.sprint = int(min(self._longest_sprint, affordable))
            self.full = not self.sprint

    def _waits_for_another(self, watched: WatchedLoader, elapsed: float) -> bool:
        """Validation must not use up the watch before training has begun, or end its sprint."""
        if self.sprinter:
            waits = watched is not self.sprinter
        else:
            waits = self._has_optimiser and not self.optimiser_steps and not watched.has_gradients
        self._passed_over += waits
        is_patient = (
            elapsed < _PATIENCE * self._seconds and self._passed_over < _PATIENCE * self._limit
        )
        return waits and is_patient

    def close(self) -> None:
        self.closed = True
        for watched in self.watched.values():
            if watched.wrapper:
                watched.wrapper.cancel()
        self._patches.close()

    def _patch(self, owner: type, name: str, wrap: Callable[[Any], Any]) -> None:
        original = vars(owner)[name]
        setattr(owner, name, wraps(original)(wrap(original)))
        self._patches.callback(setattr, owner, name, original)

    def _watching(self, start: Any) -> Any:
        def __iter__(loader: Any) -> Any:
            inner = type(loader).__iter__ is not __iter__ or getattr(self.busy, "now", False)
            if inner or self.closed or os.getpid() != self._process:
                return start(loader)
            return self.iterate(loader, self._origins.of(loader), lambda: start(loader))

        return __iter__

    def _noting_optimiser(self, init: Any) -> Any:
        def __init__(*args: Any, **kwargs: Any) -> None:
            self._has_optimiser = True
            init(*args, **kwargs)

        return __init__

    def _noting_data_parallel(self, method: Any) -> Any:
        def noting(*args: Any, **kwargs: Any) -> Any:
            if not self.data_parallel:
                self.data_parallel.append(place_of(next(users_frames(), None)))
            return method(*args, **kwargs)

        return noting

    def _saw_optimiser(self, optimiser: torch.optim.Optimizer, *_: object) -> None:
        self.optimiser_steps += 1
        if self.latest:
            self.latest.trains = True
            tensors = sum(len(group["params"]) for group in optimiser.param_groups)
            self.latest.parameter_tensors = max(self.latest.parameter_tensors, tensors)


class WatchedIterator:
    def __init__(
        self, watch: Watch, epoch: WatchedEpoch, start: Callable[[], Iterator[Any]], sprint: range
    ) -> None:
        self._watch, self._epoch, self._sprint, self._taken = watch, epoch, sprint, 0
        # An evaluation inside the training loop must not be credited with the next step.
        self._enclosing = watch.latest
        self._left: tuple[float, float] | None = None
        self._steps = watch.optimiser_steps
        self._iterator: Any = self._timed(OPEN, start)
        self._next = self._iterator.__next__

    def __iter__(self) -> "WatchedIterator":
        return self

    def __next__(self) -> Any:
        watch, epoch = self._watch, self._epoch
        wrapper = epoch.watched.wrapper
        if wrapper:
            wrapper.cancel()
        epoch.watched.spans_steps |= watch.optimiser_steps > self._steps
        if self._left:
            epoch.on_cores += process_time() - self._left[0]
            epoch.elapsed += perf_counter() - self._left[1]
            self._left = None
        is_early = self._taken in self._sprint[:1] and epoch.watched.trains and not watch.skip
        is_last = watch.sprint and epoch.watched is watch.sprinter
        self._taken += 1
        if watch.full or ((is_early or is_last) and not epoch.is_sprint):
            # An empty call, which marks the end of the last step.
            self._timed(END, object)
            if watch.full:
                watch.when_full()
            else:
                epoch = self._epoch = WatchedEpoch(epoch.watched, is_sprint=True)
                count, workers = watch.sprint or len(self._sprint), epoch.watched.loader.num_workers
                has_workers = is_auto(workers) or workers > 0
                self._next = _in_bursts(self._iterator, count, has_workers).__next__
        batch = self._timed(BATCH, self._next)
        if watch.skip:
            watch.skip -= 1
            watch.calls.clear()
            epoch.from_start = False
        elif not watch.closed:
            watch.count(epoch.watched)
            if epoch.is_sprint or epoch.watched.batches % _CPU_EVERY == 3:
                self._left = (process_time(), perf_counter())
            elif wrapper and epoch.watched.batches % _CPU_EVERY == 5:
                wrapper.start()
        return batch

    def __len__(self) -> int:
        return len(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)

    def _timed(self, kind: int, call: Callable[[], Any]) -> Any:
        watch = self._watch
        if watch.closed:
            return call()
        before = gpu.mark() if gpu.in_use() else None
        watch.busy.now = True
        began = perf_counter()
        try:
            return call()
        except BaseException as error:
            kind = END
            self._epoch.complete = isinstance(error, StopIteration)
            watch.latest = self._enclosing
            raise
        finally:
            ended = perf_counter()
            watch.busy.now = False
            after = None if before is None else gpu.mark()
            watch.calls.append((self._epoch, kind, began, ended, before, after))


def _in_bursts(batches: Iterator[Any], count: int, has_workers: bool) -> Iterator[Any]:
    """Load several batches, and then hand them over without a pause."""
    burst: list[Any] = []
    # Workers' batches lie in /dev/shm, which may be small, and which all ranks share.
    shared = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else available_bytes()
    most = min(_BURST_BYTES, shared // 4 // ranks_on_host())
    while True:
        # The last batch is held for one more round, or the next step would pay for freeing it.
        _held, burst, size = burst[-1:], [], 0
        # Not `iter(batches)`, which some iterators take as a call to start over.
        for batch in map(next, repeat(batches, count)):
            burst.append(batch)
            touch_pages(batch)
            if (size := size + bytes_in(batch)) > most:
                break
        if not burst:
            return
        # If they are never idle, something else is running, and waiting again would not help.
        has_workers = has_workers and wait_for_idle_workers(_MOST_IDLE_WAIT)
        yield from burst
