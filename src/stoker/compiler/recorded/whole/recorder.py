"""Runs one sample under the watcher, and decides whether it can be kept."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from stoker.cache.codec import Encoded
from stoker.compiler.collation.choice import PADDING, REGROUPING, UNKNOWN
from stoker.compiler.collation.padding import as_padded
from stoker.compiler.recorded.whole.calls import DRAWS, CallWatcher
from stoker.compiler.recorded.whole.reads import ROOT, Reads
from stoker.compiler.recorded.whole.watcher import Impure, refuse_shared_memory
from stoker.errors import Unsupported
from stoker.ops.records import Records
from stoker.order.generators import Generators

# The share of the watched Python's time that it would take as it is.
_PYTHON_SHARE = 0.1
# Shared steps are used for the next sample too, unless there are more than this.
_MOST_SHARED = 4000


class NotKept(Exception):
    def __init__(self, why: str, is_passing: bool = False, outcome: tuple[Any, ...] = ()) -> None:
        """`outcome` holds the sample, unless it was stopped before it had any effect."""
        self.why, self.is_passing, self.outcome = why, is_passing, outcome


class Recorder:
    def __init__(self, records: Records, collation: str, torch_rng: bool) -> None:
        self._watcher, self.collation = CallWatcher(records), collation
        self._watcher.are_generators_put_back = not torch_rng
        # What the samples are kept for, which decides which are, and how.
        self.purpose = collation + " with torch's draws" * torch_rng
        self._has_warned = self._is_reusable = False
        self.reads = Reads(None, refuse_shared_memory)
        self.is_unchecked = True  # other code may have run since the latest sample
        # Of the latest sample:
        self.may_have_written = False
        self.useful_seconds = 0.0  # about what it would have taken as it is
        self.rewriting_seconds = 0.0

    def __del__(self) -> None:
        self._watcher.close()

    def run(
        self, dataset: Any, index: Any, load: Callable[..., Any], generators: Generators
    ) -> tuple[Any, Encoded]:
        """`load(call, index)` gives the sample. It raises `NotKept`."""
        watcher, states, began = self._watcher, generators.states(), perf_counter()
        watcher.known_seconds = watcher.rewriting_seconds = 0.0
        watcher.has_ignored_draw = False
        watcher.begin(self._reads_for(dataset), may_stop=True)
        self.may_have_written = True
        outcome: tuple[Any, ...] = ()
        try:
            with watcher.warnings:
                # The sampler may go on to use an index that can be written to.
                watcher.reads.slots.setdefault(id(index), None)
                watcher.take("process", ROOT)
                outcome = (load(watcher.call, index),)
            watcher.may_stop = False
            # The global generators come first.
            count = len(generators.rng_ids) if watcher.has_ignored_draw else None
            encoded = self._encoded(outcome[0], generators.states()[:count] != states[:count])
        except Impure:
            pass
        finally:
            watcher.end()
            self.rewriting_seconds = watcher.rewriting_seconds
        if watcher.why:
            raise NotKept(watcher.why, watcher.is_passing, outcome)
        python = perf_counter() - began - watcher.known_seconds - watcher.rewriting_seconds
        self.useful_seconds = watcher.known_seconds + python * _PYTHON_SHARE
        self.may_have_written = self.is_unchecked = False
        self._is_reusable = True
        return outcome[0], encoded

    def _reads_for(self, dataset: Any) -> Reads:
        reads, is_reusable, self._is_reusable = self.reads, self._is_reusable, False
        is_reusable &= reads.values[ROOT] is dataset and not reads.has_choice
        is_reusable &= reads.size < _MOST_SHARED
        if is_reusable and (not self.is_unchecked or reads.is_current()):
            reads.begin_sample()
        else:
            reads = self.reads = Reads(dataset, refuse_shared_memory)
        return reads

    def _encoded(self, sample: Any, has_drawn: bool) -> Any:
        watcher = self._watcher
        if has_drawn:
            watcher.spoil(DRAWS)
        if warning := watcher.warnings.shown():
            watcher.spoil(f"it gives a warning ({warning})", is_passing=True)
        # A warning that is ignored or has been shown may be shown, or raised, under other filters.
        self._has_warned |= watcher.warnings.were_given
        if self._has_warned:
            watcher.take("filters", ROOT)
        if sample is None:
            watcher.spoil("it is None", is_passing=True)
        if watcher.why:
            return None
        try:
            encoded = Encoded(as_padded(sample) if self.collation == PADDING else sample)
        except Unsupported as reason:
            return watcher.spoil(f"of what it returns, {reason}")
        watcher.use(sample)
        is_shared = encoded.has_aliases() or any(map(watcher.is_outside, encoded.mutable))
        if is_shared and self.collation in (REGROUPING, UNKNOWN):
            watcher.spoil(
                "collate_fn is given the Dataset's own objects, or arrays that share memory"
            )
        return encoded
