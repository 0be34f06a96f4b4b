"""`stoker.verify`: compares a loader's batches with those of `dataset[i]`, and with torch's."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice
from time import perf_counter
from typing import Any

from torch.utils import data

from stoker.adapters.accelerate import inner_loader
from stoker.adapters.torch import fetcher_for
from stoker.cache.scope import CacheScope, current
from stoker.compiler.steps import printable
from stoker.doctor.measure.copies import (
    base_copy,
    copied_samplers,
    has_one_shot_sampler,
    wait_for_kernels,
)
from stoker.kernels.intraop import OneThread
from stoker.loader import Auto, DataLoader
from stoker.order.generators import Generators, seed_opencv
from stoker.order.seeds import OPENCV
from stoker.state.compare import difference
from stoker.state.draws import rng_ids_in
from stoker.state.walk import walk

_END = object()
_OWN_ORDER = "With seed= the order is Stoker's own, so it was left out for the rest of the check. "
_THREADS = (
    ". They are equal when torch's loader is limited to one thread, as Stoker's samples are: sums "
    "of floats round differently on several. This is the one difference that Stoker allows"
)
_OWN_DRAWS = (
    "The samples are random, and Stoker uses other random numbers than torch's, so these are not "
    "torch's batches. With rng=\"torch\" they were compared too, and equal torch's bit for bit."
)


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if nothing differs."""

    batches: int
    difference: str | None  # the first one
    against_torch: str  # what could be compared with torch's loader
    stoker_seconds: float
    torch_seconds: float

    @property
    def ok(self) -> bool:
        return self.difference is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        ratio = self.torch_seconds / self.stoker_seconds
        found = f"OK: {self.batches:,} batches equal those of dataset[i], bit for bit. "
        found = f"DIFFERENT: {self.difference}." if self.difference else found + self.against_torch
        return (
            f"{printable(found)}\nStoker {self.stoker_seconds * 1e3:,.1f} ms, "
            f"torch {self.torch_seconds * 1e3:,.1f} ms ({ratio:.3g}x)"
        )

    __repr__ = __str__


def verify(loader: DataLoader[Any], *, batches: int | None = None) -> Verdict:
    """Compare the loader's next epoch, or its first `batches`, and time it beside torch's loader.

    The loader, its epoch count and all generators are left as they were. The Dataset is read
    several times, so one that keeps state between calls is reported as different. A loader that
    Accelerate has prepared is checked on this rank's share.
    """
    loader = inner_loader(loader)
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"verify takes a stoker.DataLoader, but got a {type(loader).__module__}."
            f"{type(loader).__qualname__}. Make the loader with `from stoker import DataLoader`."
        )
    if batches is not None and batches < 1:
        raise ValueError(f"batches should be at least 1, but got {batches}")
    wait_for_kernels(loader)
    if has_one_shot_sampler(loader):
        raise TypeError(
            "verify needs a sampler that can be read more than once, and this one is an iterator "
            "or holds one. Pass a list, or a Sampler that starts anew in __iter__."
        )
    comparer = _Comparer(loader)
    fast, plain, torchs = comparer.stoker(), comparer.stoker(plain=True), comparer.torch()
    try:
        compared, found = comparer.compare(fast, plain, batches, "dataset[i]")
        found = found or fast._resources.spot_check.failure
        against_torch = ""
        if (
            found
            and comparer.compare(comparer.stoker(True), comparer.stoker(True), batches, "itself")[1]
        ):
            found += "; but two passes of dataset[i] differ too, so the Dataset keeps state"
        if found is None:
            found, against_torch = comparer.compare_with_torch(batches)
        # torch's loader has no shard=, and would go on to the other ranks' batches.
        timed = batches or (max(compared, 1) if loader._extras.shard else None)
        seconds = [comparer.time(each, timed) for each in (fast, torchs)]
    finally:
        fast.close()
    return Verdict(compared, found, against_torch, *seconds)


class _Comparer:
    """Runs copies of a loader, each from the same state of every generator."""

    def __init__(self, given: DataLoader[Any]) -> None:
        # What a subclass does to the batches afterwards is not Stoker's to check.
        loader = self._loader = base_copy(given)
        self._stream = isinstance(loader.dataset, data.IterableDataset)
        roots: dict[str, Any] = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        reach = walk(**roots)
        self._dataset_generators = reach.generators
        found = walk(**roots, sampler=loader._index_sampler, generator=loader.generator)
        self._generators = Generators(found.generators)
        self._uses_opencv = OPENCV in rng_ids_in(reach)

    def stoker(self, plain: bool = False, **changes: Any) -> DataLoader[Any]:
        twin = copy.copy(self._loader)
        vars(twin).update(batch_transform=None, overlap_epochs=False, in_order=True)
        if plain:
            twin.compile = twin.cache = False
            if twin.executor:
                vars(twin).update(executor=None, num_workers=twin.num_workers or Auto())
        vars(twin).update(changes, **copied_samplers(self._loader))
        return twin

    def torch(self, **changes: Any) -> data.DataLoader[Any]:
        twin: data.DataLoader[Any] = object.__new__(data.DataLoader)
        workers = self._loader.num_workers
        vars(twin).update(
            vars(self._loader),
            _iterator=None,
            in_order=True,
            **changes,
            **copied_samplers(self._loader),
        )
        vars(twin).update(num_workers=0 if self._loader.executor else int(workers))
        if not twin.num_workers:
            twin.timeout = 0
        return twin

    def compare(self, got: Any, want: Any, limit: int | None, name: str) -> tuple[int, str | None]:
        """Step through both, each with generators of its own, holding one batch of each."""
        with self._rewound(got), self._rewound(want):
            sides = [
                _IsolatedIterator(loader, self._generators, self._uses_opencv)
                for loader in (got, want)
            ]
            for number in count() if limit is None else range(limit):
                first, second = (side.next() for side in sides)
                if first is _END and second is _END:
                    return number, None
                if first is _END or second is _END:
                    return number, f"only one of Stoker and {name} has a batch {number}"
                if found := difference(first, second):
                    return number, f"in batch {number}, against {name}: {found}"
            return limit or 0, None

    def compare_with_torch(self, limit: int | None) -> tuple[str | None, str]:
        loader = self._loader
        if loader.shard:
            return None, "With shard=, the order is Stoker's own, so torch's loader was only timed."
        same: dict[str, Any] = {"persistent_workers": False, "device": None, "seed": None}
        if getattr(loader.cache, "on_device", False):
            same["cache"] = False
        own_order = "" if loader.seed is None else _OWN_ORDER
        if loader.on_error == "raise":
            found = self.compare(self.stoker(**same), self.torch(**same), limit, "torch")[1]
            if found is None:
                return None, f"{own_order}They equal torch's too."
            if self._stream or loader.rng == "torch" or not self._is_random(limit):
                with OneThread():
                    again = self.compare(self.stoker(**same), self.torch(**same), limit, "torch")
                return found + ("" if again[1] else _THREADS), ""
            as_torch = self.stoker(**same, rng="torch", executor=None)
            as_torch.num_workers = 0 if loader.executor else loader.num_workers
            name = 'torch, with rng="torch"'
            _, found = self.compare(as_torch, self.torch(**same), limit, name)
            return found, own_order + _OWN_DRAWS
        # torch's loader would stop at a bad sample, so both load only the indices.
        same.update(dataset=_Indices(), collate_fn=_unchanged, worker_init_fn=None)
        _, found = self.compare(self.stoker(**same), self.torch(**same), limit, "torch's order")
        return found, (
            f"{own_order}The order equals torch's. The values were not compared with it, as "
            "torch's loader cannot skip samples."
        )

    def time(self, loader: data.DataLoader[Any], limit: int | None) -> float:
        with self._rewound(loader), _uncached():
            began = perf_counter()
            batches = iter(loader)
            for _ in count() if limit is None else range(limit):
                try:
                    next(batches)
                except StopIteration:
                    break
                except Exception:
                    # torch's loader cannot skip one sample, so it is timed as skipping the batch.
                    if self._loader.on_error == "raise":
                        raise
            return perf_counter() - began

    def _is_random(self, limit: int | None) -> bool:
        """Whether loading draws from any generator."""
        loader, generators = self._loader, Generators(self._dataset_generators)
        if self._uses_opencv:
            return True
        with self._generators:
            order = list(islice(self.torch()._index_sampler, limit))
            fetcher = fetcher_for(loader.dataset, loader._auto_collation, loader.collate_fn, False)
            before = generators.states()
            for indices in order:
                fetcher.fetch(indices)
                if generators.states() != before:
                    return True
        return False

    @contextmanager
    def _rewound(self, loader: data.DataLoader[Any]) -> Iterator[None]:
        with self._generators:
            try:
                yield
            finally:
                if isinstance(loader, DataLoader):
                    loader._iterator = None
                    loader._schedule = copy.copy(self._loader._schedule)


@contextmanager
def _uncached() -> Iterator[None]:
    """Keeps torch's loader from gaining by the cache, which `cached` and the sources would use."""
    outer, current.scope = current.scope, CacheScope(None, {})
    try:
        yield
    finally:
        current.scope = outer


class _IsolatedIterator:
    """A loader that sees the generators as if it ran alone."""

    def __init__(self, loader: Iterable[Any], generators: Generators, uses_opencv: bool) -> None:
        self._generators, self._opencv_seeds = generators, count(1) if uses_opencv else None
        with generators:
            self._seed_opencv()
            self._batches = iter(loader)
            self._resume = generators.snapshot()

    def next(self) -> Any:
        with self._generators:
            self._resume()
            self._seed_opencv()
            batch = next(self._batches, _END)
            self._resume = self._generators.snapshot()
        return batch

    def _seed_opencv(self) -> None:
        """Its state cannot be saved, so both sides start each step from one seed."""
        if self._opencv_seeds:
            seed_opencv(next(self._opencv_seeds))


class _Indices:
    def __getitem__(self, index: Any) -> Any:
        return index


def _unchanged(indices: Any) -> Any:
    return indices
