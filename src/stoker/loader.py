"""`stoker.DataLoader`: arguments in, the parts wired together."""

import copy
import operator
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch.utils import data

from stoker.memory.cache import Cache
from stoker.order.samplers import stock_inner
from stoker.order.schedule import Sampling, Schedule
from stoker.plan.errors import Skipped
from stoker.plan.plain import Work
from stoker.plan.rows import expected_index_type
from stoker.plan.steps import Explanation
from stoker.run.batches import Batches
from stoker.run.engine import Engine
from stoker.run.explain import explain
from stoker.run.iterator import LoaderIterator, Run, Source, StreamHere, TorchSource
from stoker.run.options import Options
from stoker.run.stats import Stats

T_co = TypeVar("T_co", covariant=True)


class Auto(int):
    """`num_workers="auto"`. It is the int 0 to frameworks that read the attribute."""

    def __repr__(self) -> str:
        return "auto"


class _Extras(NamedTuple):
    seed: int | None
    compile: bool
    cache: Any
    overlap_epochs: bool | str
    batch_transform: Callable[[Any], Any] | None
    on_error: str
    executor: str | None
    progress: bool


class DataLoader(data.DataLoader[T_co]):
    """torch's `DataLoader`, with the same batches, faster. It takes all of torch's arguments, and:

    Args:
        num_workers: `"auto"` measures the work and starts as many workers as help. A number is
            that many for code that is not compiled; 0 is the calling thread.
        seed: makes order and samples depend on `(seed, epoch)` alone.
        compile: `False` takes the plain path only, as does `STOKER_COMPILE=0`.
        cache: keeps decoded files in memory. `False`, a size such as `"8GB"`, or a `stoker.Cache`.
        overlap_epochs: `True` starts on the next epoch early, and declares the data frozen.
            `"auto"` does so only for compiled plans over files, whose work it can check.
        batch_transform: called on each batch, in the calling thread.
        on_error: `"skip"` drops a sample that raises, warns, and lists it in `skipped`.
        executor: `"threads"` declares the code thread-safe and not random, and runs it on threads.
            `"ray"` runs it on the actors of a Ray cluster.
        progress: draws a progress bar on standard error.
    """

    seed: int | None
    compile: bool
    cache: Cache | str | int | bool
    overlap_epochs: bool | Literal["auto"]
    batch_transform: Callable[[Any], Any] | None
    on_error: Literal["raise", "skip"]
    executor: Literal["threads", "ray"] | None
    progress: bool

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | Literal["auto"] = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        compile: bool = True,
        cache: Cache | str | int | bool = "auto",
        overlap_epochs: bool | Literal["auto"] = "auto",
        batch_transform: Callable[[Any], Any] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        executor: Literal["threads", "ray"] | None = None,
        progress: bool = False,
    ) -> None:
        self._schedule, self._engine = Schedule(), Engine()
        self._persistent: LoaderIterator | None = None
        auto = _is_auto(num_workers)
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            # "auto" may start workers, so it takes the arguments that torch allows only with them.
            1 if auto else num_workers,  # type: ignore[arg-type]
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if auto:
            self.num_workers, self.prefetch_factor = Auto(), prefetch_factor
        self._given = _Extras(
            seed, compile, cache, overlap_epochs, batch_transform, on_error, executor, progress
        )
        for name, value in self._given._asdict().items():
            if not hasattr(self, name):
                setattr(self, name, value)
        self._check_extras()

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        return self._get_iterator()

    def _get_iterator(self) -> LoaderIterator:  # type: ignore[override]
        self._check_extras()
        options, engine = self._options(), self._engine
        if options.workers == 0 and options.timeout:
            raise AssertionError(
                'timeout needs workers: pass num_workers="auto" or a number above 0'
            )
        if options.workers != 0 and options.prefetch <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        if self._persistent is not None:
            self._persistent.close()
        engine.stats, engine.skipped = Stats(epoch=self._schedule.next_epoch), []
        if engine.shelf:
            engine.shelf.begin_epoch()
        length = None
        if not options.stream and (
            self._extras.progress or stock_inner(*self._sampling_basis()) is not None
        ):
            with suppress(TypeError):
                length = len(self)
        promised = None if self._is_pipe else self._IterableDataset_len_called
        run = Run(engine, options, partial(self._open, options, length), length, promised)
        if self._persistent is not None:
            # As in torch, a loader with persistent workers has one iterator, which starts over.
            self._persistent.follow(run)
            return self._persistent
        iterator = LoaderIterator(run, self._index_sampler)
        if options.persistent:
            self._persistent = iterator
        return iterator

    def set_epoch(self, epoch: int) -> None:
        """Give the next epoch this number, and pass it to a sampler that has `set_epoch`."""
        self._schedule.next_epoch = operator.index(epoch)
        samplers = (self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None))
        for sampler in {id(sampler): sampler for sampler in samplers}.values():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)  # type: ignore[union-attr]

    def explain(self) -> Explanation:
        """Each step, how it runs, and why not faster. It runs none of the Dataset's code."""
        ordered = stock_inner(*self._sampling_basis()) is not None
        return explain(self._engine, self._work(), self._options(quiet=True), ordered)

    def stats(self) -> Stats:
        """Waits, rates and workers of the current or last epoch."""
        stats, shelf = copy.copy(self._engine.stats), self._engine.shelf
        if shelf:
            stats.cache_hits, stats.cache_misses = shelf.hits, shelf.misses
            stats.cache_bytes = shelf.bytes_used
        return stats

    @property
    def skipped(self) -> list[Skipped]:
        """The samples that `on_error="skip"` dropped in the current or last epoch."""
        return vars(self)["skipped"] if "skipped" in vars(self) else list(self._engine.skipped)

    @skipped.setter
    def skipped(self, value: Any) -> None:
        vars(self)["skipped"] = value

    def close(self) -> None:
        """End all iterators and workers, and free spare memory. The loader can be used again."""
        self._iterator = None
        self._engine.close()

    def check_worker_number_rationality(self) -> None:
        """More workers than cores is right for slow storage, so it draws no warning."""

    @property  # type: ignore[override]
    def _iterator(self) -> Any:
        return self._persistent if self._assigned_iterator is None else self._assigned_iterator

    @_iterator.setter
    def _iterator(self, iterator: Any) -> None:
        """Lightning ends persistent workers by setting this to None."""
        self._assigned_iterator = iterator
        if iterator is not None:
            return
        if self._persistent is not None:
            self._persistent.close()
        self._persistent = self._schedule.persistent_seed = None
        self._engine.keep(None)

    def __getstate__(self) -> dict[str, Any]:
        schedule = copy.copy(self._schedule)
        return {**vars(self), "_schedule": schedule, "_engine": None, "_persistent": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _engine=Engine())

    @property
    def _extras(self) -> _Extras:
        """A subclass written for torch's loader may have attributes of these names."""
        if type(self) is not DataLoader:
            return self._given
        return _Extras(*map(vars(self).get, _Extras._fields))  # type: ignore[arg-type]

    @property
    def _is_pipe(self) -> bool:
        return isinstance(self.dataset, (data.IterDataPipe, data.MapDataPipe))

    def _open(self, options: Options, length: int | None) -> Source:
        if self._is_pipe:
            # DataPipes shard and seed themselves through torch's iterators.
            self._schedule.next_epoch += 1
            return TorchSource(super()._get_iterator())
        sampling = self._sampling(options)
        epoch, work = self._schedule.begin(sampling), self._work()
        if options.stream and (options.threads or not options.workers):
            return StreamHere(self._engine, work, options, epoch)
        guess_next = partial(self._schedule.guess_next, sampling)
        return Batches(self._engine, work, options, epoch, length, guess_next)

    def _sampling_basis(self) -> tuple[Any, bool]:
        return self._index_sampler, self._auto_collation

    def _sampling(self, options: Options) -> Sampling:
        seed = None if self._extras.seed is None else int(self._extras.seed)
        prefetch = (options.workers or 0) * options.prefetch
        basis = self._sampling_basis()
        return Sampling(*basis, self.generator, seed, options.persistent, prefetch, options.stream)

    def _work(self) -> Work:
        compiles = bool(self._extras.compile) and os.environ.get("STOKER_COMPILE") != "0"
        skips = self._extras.on_error == "skip"
        shelf = self._engine.shelf_for(compiles and self._extras.cache, self.dataset)
        index_type = expected_index_type(self.sampler)
        basis = (self.dataset, self.collate_fn, self._auto_collation)
        return Work(*basis, compiles, skips, shelf=shelf, index_type=index_type)

    def _options(self, quiet: bool = False) -> Options:
        workers = None if _is_auto(self.num_workers) else self.num_workers
        return Options(
            workers=workers,
            threads=self._extras.executor == "threads",
            stream=isinstance(self.dataset, data.IterableDataset),
            drop_last=self.drop_last,
            prefetch=2 if self.prefetch_factor is None else self.prefetch_factor,
            in_order=self.in_order,
            timeout=self.timeout,
            persistent=self.persistent_workers and workers != 0,
            overlap=self._extras.overlap_epochs is True,
            init=self.worker_init_fn,
            context=self.multiprocessing_context,
            pin=self.pin_memory and not (quiet or self._is_pipe) and _can_pin(),
            batch_transform=self._extras.batch_transform,
            progress=self._extras.progress,
            overlap_files=self._extras.overlap_epochs == "auto",
            ray=self._extras.executor == "ray",
        )

    def _check_extras(self) -> None:
        if self._extras.seed is not None and (
            isinstance(self._extras.seed, bool) or not hasattr(self._extras.seed, "__index__")
        ):
            raise TypeError(f"seed should be an int or None, but got {self._extras.seed!r}")
        if self._extras.batch_transform is not None and not callable(self._extras.batch_transform):
            raise TypeError(
                f"batch_transform should be callable, but got {self._extras.batch_transform!r}"
            )
        if not isinstance(self._extras.cache, (Cache, bool)):
            Cache(self._extras.cache)
        for name, choices in _CHOICES.items():
            if (value := getattr(self._extras, name)) not in choices:
                raise ValueError(f"{name} should be one of {choices}, but got {value!r}")
        if self._extras.on_error == "skip" and (
            self._is_pipe or isinstance(self.dataset, data.IterableDataset)
        ):
            raise ValueError(
                'on_error="skip" needs a map-style Dataset: a stream cannot go on after it raises. '
                "Catch the error inside its __iter__."
            )
        if self._extras.executor == "threads" and self._options(quiet=True).custom_init:
            raise ValueError('worker_init_fn is for processes; leave out executor="threads"')


_CHOICES = {
    "on_error": ("raise", "skip"),
    "executor": (None, "threads", "ray"),
    "overlap_epochs": ("auto", True, False),
}


def _is_auto(num_workers: Any) -> bool:
    if isinstance(num_workers, str) and num_workers != "auto":
        raise TypeError(f'num_workers should be an int or "auto", but got {num_workers!r}')
    return isinstance(num_workers, (str, Auto))


def _can_pin() -> bool:
    if not torch.accelerator.is_available():
        problem = "no accelerator is found"
    elif getattr(torch.accelerator.current_accelerator(), "type", None) == "mps":
        problem = "not supported on MPS"
    else:
        return True
    message = f"'pin_memory' argument is set as true but {problem}, so memory won't be pinned."
    warnings.warn(message, stacklevel=4)
    return False
