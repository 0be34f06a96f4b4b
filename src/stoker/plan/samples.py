"""The path that takes one sample at a time: the plain path, with whatever fuses or caches."""

import threading
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from stoker.compiler.collate import Collator
from stoker.compiler.dataset_plan import Runtime
from stoker.compiler.spot_check import SpotCheck
from stoker.memory.leases import Allocator
from stoker.plan.choice import Choice
from stoker.plan.plain import PlainPath, Workload
from stoker.plan.reseeding import shared_with_threads
from stoker.plan.seeding import Seeding, warn_of_repeat
from stoker.state.dataset import DatasetState
from stoker.state.draws import EVERY_GLOBAL

# A check of the Dataset's state that takes less than this is made before every batch.
_QUICK_SECONDS = 2e-5


class SamplePath(PlainPath):
    """The plain path, made faster: it calls a stand-in, and seeds only generators in use."""

    def __init__(
        self,
        work: Workload,
        choice: Choice,
        state: DatasetState,
        spot_check: SpotCheck,
        allocator: Allocator,
        twins: Mapping[str, str],
    ) -> None:
        self._choice, self._state, self._notices = choice, state, spot_check.notices
        self._threads_seen = 1
        if work.seeded and not choice.veto and (choice.writer is None or choice.traits.caches):
            stand_in = choice.root.stand_in(Runtime(spot_check, work.cache_client))
            work = replace(work, dataset=stand_in)
        collate = None if choice.veto or choice.collate_why else Collator(allocator)
        samples = batches = None
        if work.seeded and not work.torch_rng:
            held_by = state.generators_of_sample
            samples = Seeding(
                choice.rng_ids, choice.held, twins, self._notices, held_by, work.compile
            )
            samples.on_stray_draw = partial(warn_of_repeat, state, self._notices)
            if not choice.collates_plainly:
                batches = Seeding(state.rng_ids | EVERY_GLOBAL, choice.generators, twins)
        super().__init__(work, collate, samples, batches)

    def follow_draws(self, planned_version: Any) -> None:
        """A change to the Dataset may bring code that draws, and another thread may draw too."""
        if (seeding := self.seeding) is None:
            return
        state = self._state
        is_watched = seeding.unseeded and self._choice.unknown
        is_watched = is_watched and state.snapshot.seconds < _QUICK_SECONDS
        if is_watched and (state.version != planned_version or state.snapshot.rebound()):
            seeding.widen()
        if (count := threading.active_count()) != self._threads_seen:
            self._threads_seen = count
            seedings = [seeding, *filter(None, [self.for_collate])]
            rng_ids = frozenset().union(*(each.rng_ids for each in seedings))
            shared = shared_with_threads(rng_ids, self._notices)
            for each in seedings:
                each.share(*shared)

    def warn_if_unseeded(self) -> None:
        """For a loader that has moved to another thread."""
        if self._choice.unknown or self._choice.traits.random:
            warnings.warn(
                "This DataLoader is loading on another thread than the one that made it, so its "
                "samples draw from the global generators unseeded, as in torch. For repeatable "
                "samples, give it workers, or make it on the thread that iterates it.",
                RuntimeWarning,
                stacklevel=1,
            )
