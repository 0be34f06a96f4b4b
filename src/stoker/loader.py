"""`stoker.DataLoader`: arguments in, the parts wired together."""

import copy
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data

from stoker.adapters import accelerate
from stoker.arguments import Auto as Auto
from stoker.arguments import Extras, is_auto, is_pipe, makes_threads, rng_for
from stoker.cache.cache import Cache
from stoker.compiler.datasets.rows import expected_index_type
from stoker.compiler.steps import Explanation
from stoker.imports import after_import
from stoker.notices import warn
from stoker.order import checkpoints, damage
from stoker.order.lightning import FitLoop
from stoker.order.progress import Progress
from stoker.order.ranks import shard_for, world
from stoker.order.samplers import Sampling
from stoker.order.schedule import Schedule
from stoker.order.seeds import OPENCV
from stoker.order.stateful.datasets import loaded_on_trial
from stoker.order.stateful.loaded import for_this_rank
from stoker.order.torch_draws import warn_inexact
from stoker.plan.errors import Skipped
from stoker.plan.plain import Workload
from stoker.run import disabled
from stoker.run.batches import Batches
from stoker.run.device.devices import can_pin, device_for, with_index
from stoker.run.explain import explain
from stoker.run.iterator import BatchSource, EpochRun, LoaderIterator
from stoker.run.options import Options
from stoker.run.resources import LoaderResources
from stoker.run.stats import Stats
from stoker.run.streams import DataPipeSource, InlineStream
from stoker.run.workers import EpochWorkers
from stoker.state.dataset import DatasetState

T_co = TypeVar("T_co", covariant=True)

after_import(accelerate.MODULE, accelerate.intercept_rebuilding)


class DataLoader(data.DataLoader[T_co]):
    """torch's `DataLoader`, with the same batches, faster. It takes all of torch's arguments, and:

    Args:
        num_workers: `"auto"` times the samples and starts as many workers as help. A number starts
            that many, unless Stoker has compiled the whole Dataset and needs no processes. With 0,
            samples load in the thread that iterates.
        device: moves each batch to this device, while the step before it runs.
        seed: makes the order and the samples' random numbers depend only on this seed and the
            epoch's number.
        compile: `False` turns off compiling and caching, so that Stoker calls `dataset[i]` for
            each sample. `STOKER_COMPILE=0` does so for every loader.
        cache: keeps decoded files in memory. Pass `False` to turn it off, a size such as `"8GB"`,
            or a `stoker.Cache`.
        overlap_epochs: whether to begin loading the next epoch before this one ends. `"auto"` does
            for compiled Datasets that read files, and checks that the files have not changed.
            `True` does for any Dataset. Those batches may then miss a write to its files or large
            arrays, so pass it only if the data does not change while you train.
        batch_transform: is called on each batch, after the move to the device.
        on_error: `"skip"` drops a sample that raises, warns, and lists it in `skipped`.
        shard: gives each rank its share, in place of a `DistributedSampler`. `"even"` gives every
            rank as many batches, and for that repeats samples unless `drop_last` is set. `"exact"`
            gives each sample once, for evaluation.
        executor: `"threads"` uses threads as workers. Pass it only if your code is thread-safe and
            draws no random numbers. `"ray"` uses the actors of a Ray cluster.
        progress: draws a progress bar on standard error.
        rng: `"stoker"` seeds the random generators for each sample, so that batches do not depend
            on the workers. `"torch"` gives the same random numbers as torch's loader. The default
            is `STOKER_RNG`, or else `"stoker"`.
    """

    device: torch.device | str | int | None
    seed: int | None
    compile: bool
    cache: Cache | str | int | bool
    overlap_epochs: bool | Literal["auto"]
    batch_transform: Callable[[Any], Any] | None
    on_error: Literal["raise", "skip"]
    shard: Literal["even", "exact"] | None
    executor: Literal["threads", "ray"] | None
    progress: bool
    rng: Literal["stoker", "torch"]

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
        device: torch.device | str | int | None = None,
        seed: int | None = None,
        compile: bool = True,
        cache: Cache | str | int | bool = "auto",
        overlap_epochs: bool | Literal["auto"] = "auto",
        batch_transform: Callable[[Any], Any] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        shard: Literal["even", "exact"] | None = None,
        executor: Literal["threads", "ray"] | None = None,
        progress: bool = False,
        rng: Literal["stoker", "torch"] | None = None,
    ) -> None:
        self._schedule, self._resources = Schedule(), LoaderResources()
        self._persistent: LoaderIterator | None = None
        self._fit_loop: FitLoop | None = None
        auto = is_auto(num_workers)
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
        self._given = Extras(
            device,
            seed,
            compile,
            cache,
            overlap_epochs,
            batch_transform,
            on_error,
            shard,
            executor,
            progress,
            rng_for(rng, seed, executor),
        )
        for name, value in self._given._asdict().items():
            if not hasattr(self, name):
                setattr(self, name, value)
        self._check_extras()

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        return self._get_iterator()

    def __len__(self) -> int:
        if self._extras.shard is None:
            return super().__len__()
        return self._sampling(self._options(quiet=True)).sharded_length()

    def _get_iterator(self) -> LoaderIterator:  # type: ignore[override]
        self._check_extras()
        if disabled.is_disabled():
            return self._torch_iterator()  # type: ignore[no-any-return]
        options, resources = self._options(), self._resources
        if options.workers == 0 and options.timeout:
            raise AssertionError(
                'timeout needs workers: pass num_workers="auto" or a number above 0'
            )
        if makes_threads(options.context):
            raise ValueError(
                "This multiprocessing_context makes threads, and Stoker's workers are processes. "
                'Leave it out, and pass executor="threads" to load on threads.'
            )
        if options.workers != 0 and options.prefetch <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        if self._persistent is not None:
            self._persistent.close()
        self._follow_lightning()
        self._set_delivery(options)
        resources.begin_epoch(self._schedule.next_epoch)
        length, sampling = None, self._sampling(options)
        if not options.stream and (options.progress or sampling.is_known):
            # Accelerate's sampler has a negative length if it skips more batches than there are.
            with suppress(TypeError, OverflowError, ValueError):
                length = len(self)
        promised = None if self._is_pipe else self._IterableDataset_len_called
        open_source = partial(self._open, options, sampling, length)
        run = EpochRun(
            resources, self._schedule, options, open_source, length, promised, self.dataset
        )
        if self._persistent is not None:
            # As in torch, a loader with persistent workers has one iterator, which starts over.
            self._persistent.follow(run)
            return self._persistent
        sharded = sampling.shard and sampling.sharded_length
        iterator = LoaderIterator(run, sharded or partial(len, self._index_sampler))
        if options.persistent:
            self._persistent = iterator
        return iterator

    def set_epoch(self, epoch: int) -> None:
        """Give the next epoch this number, and pass it to a sampler that has `set_epoch`."""
        self._schedule.set_epoch(operator.index(epoch))
        samplers = (self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None))
        for sampler in {id(sampler): sampler for sampler in samplers}.values():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)  # type: ignore[union-attr]

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint: after the last batch that you have received, or before the next epoch.

        It includes the sampler's and the Dataset's own `state_dict()`, if they have one.
        """
        holds_one = bool(self._fit_loop and self._fit_loop.holds_a_batch)
        options = self._options(quiet=True)
        under_lightning = self._fit_loop is not None
        state = self._schedule.state(self._sampling(options), holds_one, under_lightning)
        if disabled.is_disabled():
            disabled.warn_ignored("state_dict() does not hold the loader's place")
        draws = self._draws_at(state["place"], options, holds_one) if options.torch_rng else None
        return damage.with_checksum({**state, "draws": draws})

    def _draws_at(self, place: Any, options: Options, holds_one: bool) -> dict[str, Any]:
        found = DatasetState.of(self.dataset, self.collate_fn)
        lost = ["OpenCV's generator, whose state cannot be read"] * (OPENCV in found.rng_ids)
        if place and options.draws_in_workers and not options.in_order:
            lost.append("the workers' generators under in_order=False")
        if place and holds_one and not options.draws_in_workers:
            lost.append("the draws of the batch that Lightning has taken early")
        return self._schedule.draws.state(found.reach.generators, place, options.persistent, lost)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop over the loader go on from where `state_dict()` was taken.

        Raises a ValueError if the checkpoint is damaged, or is from another Dataset or seed.
        """
        state = checkpoints.read(state)
        loop = FitLoop.calling()
        sampling = self._sampling(options := self._options(quiet=True))
        state, moves_on = for_this_rank(state, bool(sampling.shard)), loop and not loop.is_mid_epoch
        if loop and moves_on:
            # Lightning saves before the iterator has run out, and then resumes with a new epoch.
            state = checkpoints.at_the_start_of(loop.epoch, state, self.dataset)
        is_same_class = state["dataset"]["class"] == type(self.dataset).__name__
        with loaded_on_trial(self.dataset, state["own"]["dataset"] if is_same_class else None):
            if not moves_on:
                checkpoints.check_origin(state, self.dataset, sampling.seed)
            held = self._held_generators() if options.torch_rng else {}
            checkpoints.check_generators(state, sampling.sampler, sampling.generator, held)
        # Only now is the loader changed, so that a checkpoint that is refused leaves no trace.
        for run in list(self._resources.runs):
            run.close()
        if options.keeps_streams or state["own"]["dataset"]:
            self._resources.keep(None)
        self._schedule.load(state, sampling)
        self._load_draws(state)
        if disabled.is_disabled():
            disabled.warn_ignored("the next epoch begins anew, and not at the checkpoint")

    def _load_draws(self, state: Mapping[str, Any]) -> None:
        draws, is_torch = state.get("draws"), self._extras.rng == "torch"
        self._schedule.draws.forget_loaded()
        if is_torch != (draws is not None):
            warn(
                f'This checkpoint was saved with rng="{"torch" if draws else "stoker"}", but the '
                f'loader has rng="{self._extras.rng}". The order goes on, but samples draw '
                "other random numbers. To keep them, give the loader the checkpoint's rng."
            )
        elif draws and state["rank"] != world()[0]:
            warn_inexact(f"this rank's generators from rank {state['rank']}'s checkpoint")
        elif draws:
            self._resources.keep(None)
            self._schedule.draws.load(draws, self._held_generators(), bool(state["place"]))

    def _held_generators(self) -> dict[str, Any]:
        return DatasetState.of(self.dataset, self.collate_fn).reach.generators

    def _torch_iterator(self) -> Any:
        extras = self._extras
        if extras.shard:
            raise ValueError(
                "STOKER_DISABLE=1 is set, and torch's iterator has no shard=: every rank would get "
                "all of the data. Use a DistributedSampler, or unset it."
            )
        if extras.seed is not None:
            disabled.warn_ignored(
                "seed= has no effect: order and draws are those of torch's loader"
            )
        if extras.on_error == "skip":
            disabled.warn_ignored('on_error="skip" has no effect: a sample that fails will raise')
        batches = disabled.torch_iterator(self)
        if extras.device is None and extras.batch_transform is None:
            return batches
        device = None if extras.device is None else with_index(device_for(extras.device))
        return disabled.TorchIteratorWrapper(batches, device, extras.batch_transform)

    def explain(self) -> Explanation:
        """How each step of loading runs, and what holds it back. It loads no sample."""
        if disabled.is_disabled():
            where = "processes" if self.num_workers else "calling thread"
            return Explanation((), int(self.num_workers), where, disabled.REASON)
        sampling = self._sampling(options := self._options(quiet=True))
        ordered = sampling.inner is not None or (sampling.is_known and not options.overlap)
        self._set_delivery(self._options(quiet=not self._resources.delivery))
        return explain(self._resources, self._work(), options, ordered, self.stats())

    def stats(self) -> Stats:
        """The waiting time, speed, workers and cache use of the current or last epoch."""
        stats, cache_client = copy.copy(self._resources.stats), self._resources.cache_client
        if cache_client:
            stats.cache_hits, stats.cache_misses = cache_client.hits, cache_client.misses
            stats.cache_bytes = cache_client.bytes_used
        return stats

    @property
    def skipped(self) -> list[Skipped]:
        """The samples that `on_error="skip"` dropped in the current or last epoch."""
        return vars(self).get("skipped", list(self._resources.skip_log.entries))  # type: ignore[no-any-return]

    @skipped.setter
    def skipped(self, value: Any) -> None:
        vars(self)["skipped"] = value

    def close(self) -> None:
        """End all iterators and workers, and free spare memory. The loader can be used again."""
        self._iterator = None
        self._resources.close()

    def check_worker_number_rationality(self) -> None:
        """More workers than cores is right for slow storage, so it draws no warning."""

    def _stoker_rebuild(self, given: Any, build: Callable[[Any], Any]) -> Any:
        """Called when Accelerate is about to build torch's loader in the place of this one."""
        from stoker.integrations.accelerate import rebuild

        return rebuild(given, build)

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
        self._resources.keep(None)

    def __getstate__(self) -> dict[str, Any]:
        schedule = copy.copy(self._schedule)
        dropped = dict.fromkeys(("_resources", "_persistent", "_fit_loop"))
        # Pickling `Auto` would warn, so it goes as text.
        workers = {"num_workers": "auto"} if is_auto(self.num_workers) else {}
        return {**vars(self), "_schedule": schedule, **dropped, **workers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _resources=LoaderResources())
        vars(self).pop("_engine", None)  # the name that version 0.1.0 pickled
        vars(self).setdefault("rng", self._given.rng)
        if is_auto(self.num_workers):
            self.num_workers = Auto()

    @property
    def _extras(self) -> Extras:
        """Read from the attributes, except in a subclass, which may use their names otherwise."""
        if type(self) is not DataLoader:
            return self._given
        extras = Extras(*map(vars(self).get, Extras._fields))  # type: ignore[arg-type]
        # A program may keep a generator of its own under this name.
        return extras if type(extras.rng) is str else extras._replace(rng=self._given.rng)

    @property
    def _is_pipe(self) -> bool:
        return is_pipe(self.dataset)

    def _follow_lightning(self) -> None:
        if loop := FitLoop.calling():
            self._schedule.begin_no_earlier_than(loop.epoch, first=self._fit_loop is None)
        self._fit_loop = loop or self._fit_loop

    def _set_delivery(self, options: Options) -> None:
        name = self._extras.device
        device = None if name is None else with_index(device_for(name))
        size = getattr(self.batch_sampler, "batch_size", None)
        self._resources.deliver_to(device, options.pin, size if type(size) is int else 1)

    def _open(
        self, options: Options, sampling: Sampling, length: int | None
    ) -> tuple[BatchSource, Progress]:
        source: BatchSource
        if self._is_pipe:
            # DataPipes shard and seed themselves through torch's iterators.
            drawing, progress = self._schedule.drawing(), self._schedule.begin_elsewhere(sampling)
            with drawing:
                source = DataPipeSource(super()._get_iterator, progress)
        else:
            draws = self._schedule.draws
            if options.torch_rng and draws.is_loaded and not options.stream:
                draws.begin_epoch(self._held_generators(), self._schedule.resumes)
            epoch, work = self._schedule.begin(sampling), self._work()
            progress, guess_next = epoch.progress, partial(self._schedule.guess_next, sampling)
            if options.stream and (options.threads or not options.workers):
                delivery = self._resources.delivery
                source = InlineStream(
                    work, options, progress, delivery.pinned if delivery else None
                )
            else:
                workers = EpochWorkers(self._resources, work, options, epoch, length, guess_next)
                source = Batches(workers, self._resources.skip_log)
            if options.torch_rng and draws.is_loaded and options.stream:
                # Only now, as a stream may have drawn to find its place again.
                draws.begin_epoch(self._held_generators(), self._schedule.resumes)
        progress.keeps_last_place = self._fit_loop is not None and length is None
        return source, progress

    def _sampling_basis(self) -> tuple[Any, bool]:
        return self._index_sampler, self._auto_collation

    def _sampling(self, options: Options) -> Sampling:
        extras = self._extras
        seed = None if extras.seed is None else int(extras.seed)
        prefetch = (options.workers or 0) * options.prefetch
        readers = 0
        if options.stream or self._is_pipe:
            readers = 1 if options.threads else options.workers or 1
        shard = extras.shard and shard_for(extras.shard)
        basis = (self.dataset, *self._sampling_basis(), self.generator)
        # With rng="torch", "auto" draws as torch does without workers.
        persistent = options.persistent and not (options.torch_rng and options.auto)
        return Sampling(
            *basis,
            seed,
            persistent,
            prefetch,
            readers,
            shard or None,
            options.torch_rng,
            options.workers if options.draws_in_workers else 0,
        )

    def _work(self) -> Workload:
        extras = self._extras
        compiles = bool(extras.compile) and os.environ.get("STOKER_COMPILE") != "0"
        skips = extras.on_error == "skip"
        cache_client = self._resources.cache_client_for(compiles and extras.cache, self.dataset)
        index_type, delivery = expected_index_type(self.sampler), self._resources.delivery
        basis = (self.dataset, self.collate_fn, self._auto_collation)
        return Workload(
            *basis,
            compiles,
            skips,
            cache_client=cache_client,
            index_type=index_type,
            torch_rng=extras.rng == "torch",
            is_sent=bool(delivery and delivery.is_remote and extras.executor != "ray"),
        )

    def _options(self, quiet: bool = False) -> Options:
        extras = self._extras
        workers = None if is_auto(self.num_workers) else self.num_workers
        torch_rng = extras.rng == "torch"
        return Options(
            workers=workers,
            torch_rng=torch_rng,
            threads=extras.executor == "threads",
            stream=isinstance(self.dataset, data.IterableDataset),
            drop_last=self.drop_last,
            prefetch=2 if self.prefetch_factor is None else self.prefetch_factor,
            in_order=self.in_order,
            timeout=self.timeout,
            persistent=self.persistent_workers and workers != 0,
            # Work that is begun ahead would move torch's workers' generators.
            overlap=extras.overlap_epochs is True and not (torch_rng and workers),
            init=self.worker_init_fn,
            context=self.multiprocessing_context,
            pin=self.pin_memory and not (quiet or self._is_pipe) and can_pin(),
            batch_transform=extras.batch_transform,
            progress=extras.progress,
            overlap_files=extras.overlap_epochs == "auto",
            ray=extras.executor == "ray",
        )

    def _check_extras(self) -> None:
        extras = self._extras
        extras.check(self.dataset, self._index_sampler, self.drop_last)
        if extras.executor == "threads" and self._options(quiet=True).custom_init:
            raise ValueError('worker_init_fn is for processes; leave out executor="threads"')
