"""Runs the epochs of a torch loader on a twin of Stoker's, with the options of `stoker run`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils import data

from stoker.arguments import Auto, is_pipe, makes_threads
from stoker.cache.cache import Cache
from stoker.cli.launch import RunOptions
from stoker.cli.run_report import RunReport
from stoker.doctor.measure.copies import settings_of
from stoker.doctor.source_lines import maker_of_loader
from stoker.loader import DataLoader
from stoker.memory.finalizers import Finalizer
from stoker.run.disabled import is_disabled

# A subclass that overrides one of these has taken over torch's internals.
_INTERNALS = ("_get_iterator", "_index_sampler", "_auto_collation")


class Takeover:
    """One for each process. What it knows of a loader is kept on it, so that copies have it too."""

    def __init__(self, options: RunOptions) -> None:
        self._workers, self.report = options.workers, RunReport(options)
        # A size is for all loaders together, as "auto" is.
        self._cache = False if options.cache == "off" else options.cache and Cache(options.cache)

    def note_made(self, loader: Any, omits_workers: bool) -> None:
        if not isinstance(loader, DataLoader):
            place = maker_of_loader()
            # `num_workers` stays torch's 0: scripts print it, and save it in checkpoints.
            vars(loader).update(_stoker_place=place, _stoker_auto=omits_workers, _stoker_twin=None)
            has_own = type(loader).__iter__ is not data.DataLoader.__iter__ or _own_internal(loader)
            self.report.note_made(loader, may_bypass=bool(has_own))

    def note_rebuilt(self, old: Any, new: Any) -> None:
        if "_stoker_twin" in vars(old) and "_stoker_twin" in vars(new):
            vars(new).update(_stoker_place=old._stoker_place, _stoker_auto=old._stoker_auto)
            self.report.note_made(old, may_bypass=False)

    def note_torchs_iterator(self, loader: Any) -> None:
        """However it came to be made, Stoker is not running this loader."""
        is_plain = type(loader) is data.DataLoader or "_stoker_place" in vars(loader)
        # `verify` and `profile` make copies that have no twin, so that they stay torch's.
        if isinstance(loader, DataLoader) or (is_plain and "_stoker_twin" not in vars(loader)):
            return
        why = _why_not(loader) or f"{type(loader).__name__} makes its iterator itself"
        self.report.line_for(loader).why_not = why

    def iterator(self, loader: Any) -> Any:
        """None if the loader stays torch's, whose iterator then comes to `note_torchs_iterator`."""
        if "_stoker_twin" not in vars(loader) or _why_not(loader):
            return None
        twin = loader._stoker_twin
        # Persistent workers belong to one iterator, and a subclass may ask for a second.
        if twin is None or twin._iterator is not None:
            twin = vars(loader)["_stoker_twin"] = DataLoader(loader.dataset)
        if loader.persistent_workers and loader.num_workers:
            return _PersistentIterator(loader, twin, self._begin_epoch)
        batches = self._begin_epoch(loader, twin)
        # Loaders that keep one iterator look for this before they call `_shutdown_workers`.
        batches._workers = ()
        return batches

    def _begin_epoch(self, loader: Any, twin: DataLoader[Any]) -> Any:
        line = self.report.line_for(loader)
        vars(twin).update(settings_of(loader), cache="auto" if self._cache is None else self._cache)
        line.remark = self._choose_workers(twin, loader._stoker_auto)
        return line.follow(twin)

    def _choose_workers(self, twin: DataLoader[Any], is_omitted: bool) -> str:
        """Returns a remark, if `--workers` could not be followed."""
        own, wanted = twin.num_workers, self._workers
        if wanted is None:
            wanted = "auto" if is_omitted and not own else own
        elif isinstance(twin.dataset, data.IterableDataset) and wanted != own:
            return "--workers was not applied, as it would change an IterableDataset's samples."
        if wanted != "auto":
            twin.num_workers, twin.timeout = int(wanted), twin.timeout if wanted else 0
            if own and not wanted and twin.worker_init_fn:
                return "With --workers 0, worker_init_fn was not called."
        elif own and twin._options(quiet=True).custom_init:
            return "--workers auto was not applied, as it would skip worker_init_fn. Give a number."
        else:
            # Without workers, torch's loader does not call worker_init_fn either.
            twin.num_workers, twin.worker_init_fn = Auto(), twin.worker_init_fn if own else None
        return ""


class _PersistentIterator:
    """Its workers end with it, as Lightning expects when it sets `loader._iterator` to None."""

    _workers = ()

    def __init__(self, loader: Any, twin: Any, begin_epoch: Callable[[Any, Any], Any]) -> None:
        self._twin, self._begin_epoch = twin, begin_epoch
        self._end: Finalizer | None = None
        self._reset(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._end = self._end or Finalizer(self, partial(setattr, self._twin, "_iterator", None))
        self._batches = self._begin_epoch(loader, self._twin)

    def _shutdown_workers(self) -> None:
        end, self._end = self._end, None
        if end:
            end()

    def __iter__(self) -> "_PersistentIterator":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._batches)


def _own_internal(loader: Any) -> str | None:
    own = (n for n in _INTERNALS if getattr(type(loader), n) is not getattr(data.DataLoader, n))
    return next(own, None)


def _why_not(loader: Any) -> str | None:
    if is_disabled():
        return "STOKER_DISABLE is set"
    if own := _own_internal(loader):
        return f"{type(loader).__name__} has its own {own}"
    if makes_threads(getattr(loader, "multiprocessing_context", None)):
        return "its workers are threads"
    return "its Dataset is a DataPipe" if is_pipe(loader.dataset) else None
