"""Notes when a loop asks for each batch and when it gets it. All arithmetic is left for later."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import wraps
from time import perf_counter, process_time
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from stoker.doctor import gpu
from stoker.doctor.places import Place, maker_of_loader, place_of, users_frames

OPEN, BATCH, END = range(3)
# Reading the CPU clock is a system call, so only one step in this many is measured with it.
_CPU_EVERY = 8
# Fewer say nothing about the pace, however long they took.
_LEAST_BATCHES = 8


@dataclass(eq=False)
class Watched:
    """A loader, or a series of them that one line makes for one Dataset."""

    loader: Any
    place: Place | None
    batches: int = 0
    trains: bool = False
    sampler_epochs: list[Any] = field(default_factory=list)
    step_cpu: list[tuple[float, float]] = field(default_factory=list)  # on cores, and elapsed


@dataclass(eq=False)
class Epoch:
    watched: Watched
    complete: bool = False


class Watch:
    """Calls `when_full` as the loop asks for a batch beyond the limits."""

    def __init__(
        self, batches: int, seconds: float, skip: int = 0, when_full: Callable[[], object] = object
    ) -> None:
        # Each call to a loader: its epoch, its kind, when it began and ended, and CUDA's marks.
        self.calls: list[tuple[Epoch, int, float, float, Any, Any]] = []
        self.watched: dict[Any, Watched] = {}
        self.data_parallel: list[Place | None] = []
        self.latest: Watched | None = None
        self.limit, self.skip, self.when_full = batches, skip, when_full
        self.full = self.closed = False
        self.busy = threading.local()  # inside a loader, whose own use of loaders is part of it
        self._seconds, self._process = seconds, os.getpid()
        self._places: dict[int, Place | None] = {}  # by the id of a loader or of its Dataset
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

    def iterate(self, loader: Any, place: Place | None, start: Callable[[], Any]) -> Iterator[Any]:
        key = (place, id(loader.dataset))
        watched = self.watched.setdefault(key, Watched(loader, place))
        watched.loader = loader
        watched.sampler_epochs.append(getattr(loader.sampler, "epoch", None))
        return WatchedIterator(self, Epoch(watched), start)

    def is_late(self) -> bool:
        return self.calls[-1][3] - self.calls[0][2] > self._seconds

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
    def __init__(self, watch: Watch, epoch: Epoch, start: Callable[[], Iterator[Any]]) -> None:
        self._watch, self._epoch = watch, epoch
        self._left: tuple[float, float] | None = None
        self._iterator: Any = self._timed(OPEN, start)

    def __iter__(self) -> "WatchedIterator":
        return self

    def __next__(self) -> Any:
        watch, watched = self._watch, self._epoch.watched
        if self._left:
            watched.step_cpu.append(
                (process_time() - self._left[0], perf_counter() - self._left[1])
            )
            self._left = None
        if watch.full:
            # An empty call, which marks the end of the last step.
            self._timed(END, object)
            watch.when_full()
        batch = self._timed(BATCH, self._iterator.__next__)
        if watch.skip:
            watch.skip -= 1
            watch.calls.clear()
        elif not watch.closed:
            watch.latest = watched
            count = watched.batches = watched.batches + 1
            if count % _CPU_EVERY == 3:
                self._left = (process_time(), perf_counter())
            watch.full = count >= watch.limit or (count >= _LEAST_BATCHES and watch.is_late())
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
            raise
        finally:
            ended = perf_counter()
            watch.busy.now = False
            after = None if before is None else gpu.mark()
            watch.calls.append((self._epoch, kind, began, ended, before, after))
