"""Notes when a loop asks for each batch and when it gets it. All arithmetic is left for later."""

import os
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

from stoker.doctor.measure import gpu
from stoker.doctor.measure.sizes import bytes_in
from stoker.doctor.source_lines import SourceLine, maker_of_loader, place_of, users_frames
from stoker.order.checkpoints import length_of

OPEN, BATCH, END = range(3)
# Reading the CPU clock is a system call, so only one step in this many is measured with it.
_CPU_EVERY = 8
# Fewer say nothing about the pace, however long they took.
_LEAST_BATCHES = 8
_SPRINT_BATCHES = 32
# Workers' batches lie in /dev/shm, which may be small.
_BURST_BYTES = 16 << 20


@dataclass(eq=False)
class WatchedLoader:
    """A loader, or a series of them that one line makes anew for each epoch."""

    loader: Any
    place: SourceLine | None
    batches: int = 0
    trains: bool = False
    sampler_epochs: list[Any] = field(default_factory=list)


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
        self._places: dict[int, SourceLine | None] = {}  # by the id of a loader or of its Dataset
        self._patches = ExitStack()

    def watch_model(self) -> None:
        self._patches.callback(register_optimizer_step_post_hook(self._saw_optimiser).remove)
        for name in ("__init__", "forward"):
            self._patch(torch.nn.DataParallel, name, self._noting_data_parallel)

    def watch_all_loaders(self) -> None:
        base: type = torch.utils.data.DataLoader
        patched = {base}

        def noting_place(init: Any) -> Any:
            def __init__(loader: Any, *args: Any, **kwargs: Any) -> None:
                init(loader, *args, **kwargs)
                if self.closed:
                    return
                self._note_place(loader)
                # The outermost `__iter__` is the one that the loop waits for.
                owner = next(cls for cls in type(loader).__mro__ if "__iter__" in vars(cls))
                if owner not in patched:
                    patched.add(owner)
                    self._patch(owner, "__iter__", self._watching)

            return __init__

        self._patch(base, "__iter__", self._watching)
        self._patch(base, "__init__", noting_place)

    def iterate(
        self, loader: Any, place: SourceLine | None, start: Callable[[], Any]
    ) -> Iterator[Any]:
        # One helper may make both the training and the validation loader, for different loops.
        loop = place_of(next(users_frames(), None))
        key = (place, loop, type(loader.dataset), loader.batch_size, length_of(loader.dataset))
        watched = self.watched.setdefault(key, WatchedLoader(loader, place))
        watched.loader = loader
        watched.sampler_epochs.append(getattr(loader.sampler, "epoch", None))
        return WatchedIterator(self, WatchedEpoch(watched), start)

    def count(self, watched: WatchedLoader) -> None:
        self.latest = watched if torch.is_grad_enabled() else self.latest
        watched.batches += 1
        if self.sprinter:
            self.sprint = max(self.sprint - 1, 0)
            self.full = not self.sprint
            return
        elapsed = self.calls[-1][3] - self.calls[0][2]
        late = elapsed > self._seconds * 0.8 and watched.batches >= _LEAST_BATCHES
        if late or watched.batches >= self._limit:
            affordable = watched.batches * self._seconds * 0.2 / elapsed
            self.sprinter = max(self.watched.values(), key=lambda each: each.batches)
            self.sprint = int(min(self._longest_sprint, affordable))
            self.full = not self.sprint

    def close(self) -> None:
        self.closed = True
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
            return self.iterate(loader, self._places.get(id(loader)), lambda: start(loader))

        return __iter__

    def _note_place(self, loader: Any) -> None:
        place = maker_of_loader()
        # Lightning and Accelerate rebuild loaders, but the line to change is the first one's.
        if place is None or "loader(" not in place.source.lower():
            place = self._places.get(id(loader.dataset)) or place
        self._places[id(loader)] = self._places[id(loader.dataset)] = place

    def _noting_data_parallel(self, method: Any) -> Any:
        def noting(*args: Any, **kwargs: Any) -> Any:
            if not self.data_parallel:
                self.data_parallel.append(place_of(next(users_frames(), None)))
            return method(*args, **kwargs)

        return noting

    def _saw_optimiser(self, *_: object) -> None:
        if self.latest:
            self.latest.trains = True


class WatchedIterator:
    def __init__(
        self, watch: Watch, epoch: WatchedEpoch, start: Callable[[], Iterator[Any]]
    ) -> None:
        self._watch, self._epoch = watch, epoch
        # An evaluation inside the training loop must not be credited with the next step.
        self._enclosing = watch.latest
        self._left: tuple[float, float] | None = None
        self._iterator: Any = self._timed(OPEN, start)
        self._next = self._iterator.__next__

    def __iter__(self) -> "WatchedIterator":
        return self

    def __next__(self) -> Any:
        watch, epoch = self._watch, self._epoch
        if self._left:
            epoch.on_cores += process_time() - self._left[0]
            epoch.elapsed += perf_counter() - self._left[1]
            self._left = None
        if watch.full or (watch.sprint and not epoch.is_sprint):
            # An empty call, which marks the end of the last step.
            self._timed(END, object)
            if watch.full:
                watch.when_full()
            elif epoch.watched is watch.sprinter:
                epoch = self._epoch = WatchedEpoch(epoch.watched, is_sprint=True)
                self._next = _in_bursts(self._iterator, watch.sprint).__next__
        batch = self._timed(BATCH, self._next)
        if watch.skip:
            watch.skip -= 1
            watch.calls.clear()
            epoch.from_start = False
        elif not watch.closed:
            watch.count(epoch.watched)
            if epoch.is_sprint or epoch.watched.batches % _CPU_EVERY == 3:
                self._left = (process_time(), perf_counter())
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


def _in_bursts(batches: Iterator[Any], count: int) -> Iterator[Any]:
    """Load several batches, and then hand them over without a pause."""
    while True:
        burst, size = [], 0
        # Not `iter(batches)`, which some iterators take as a call to start over.
        for batch in map(next, repeat(batches, count)):
            burst.append(batch)
            if (size := size + bytes_in(batch)) > _BURST_BYTES:
                break
        if not burst:
            return
        yield from burst
