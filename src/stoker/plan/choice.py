"""Chooses how a Dataset's batches are made: whole, by kernels, or else a sample at a time."""

from math import prod
from typing import Any

import torch
from torch.utils.data import default_convert

from stoker.adapters.torch import dispatch_modes, function_modes, modes_test, module_test
from stoker.compiler.collation.default import added_types, why_not_stock
from stoker.compiler.collation.trainer import converter_for, why_not_stacked
from stoker.compiler.dataset_plan import DatasetPlan, columns_of
from stoker.compiler.datasets.recognise import recognise
from stoker.compiler.spot_check import SpotCheck
from stoker.kernels.layout import MAX_WORDS
from stoker.kernels.native import kernels, photo_kernels
from stoker.memory.leases import Allocator
from stoker.order.seeds import TORCH
from stoker.plan.batches import BatchWriter
from stoker.plan.plain import Workload
from stoker.state.dataset import DatasetState
from stoker.state.draws import EVERY_GLOBAL

# A batch for a device that takes this much is worth writing while the step before it runs.
_AHEAD_BYTES = 4 << 20
_NOT_YET = "it changes so often, or is so short, that planning would cost more than it saves"


class Choice:
    """The result of planning once. `Plan` makes another when anything that it rests on changes."""

    def __init__(
        self,
        work: Workload,
        state: DatasetState,
        spot_check: SpotCheck,
        allocator: Allocator,
        sent_rows: int,
        put_off: bool,
    ) -> None:
        """With `put_off` the Dataset is not looked into, to save the time that this takes."""
        self._work, self._state, self._sent_rows = work, state, sent_rows
        self._recording = spot_check.recording
        self.generators = dict(state.reach.generators)
        self.ambient = _ambient_change()
        # Why nothing at all is compiled or fused.
        self.veto = (spot_check.failure if work.compile else "compile is off") or self.ambient
        self.veto = self.veto or modes_test.failure or module_test.failure
        self.is_put_off = put_off and not self.veto
        if self.veto or work.as_it_is or put_off:
            why = self.veto or (_NOT_YET if put_off else "no step of it can be compiled")
            root = DatasetPlan(work.dataset, why)
        else:
            root = recognise(work.dataset, work.index_type)
        self.root, self.traits = root, root.traits
        self.uses_photo_kernels = root.traits.renders or root.traits.caches
        self.collate_why = why_not_stock(work.collate_fn) if work.batched else "batch_size is None"
        self.convert = converter_for(work.collate_fn, root.schema) if work.batched else None
        self.why = self._why_not_whole() or spot_check.why_dropped(root.signature)
        self.writer: BatchWriter | None = None
        if not self.why:
            tables = root.tables() if sent_rows else ()
            self.writer = BatchWriter(root, work, allocator, tables, self.convert)

    def _why_not_whole(self) -> str | None:
        if self.root.why:
            return self.root.why
        if not self.convert and (why := self.collate_why or why_not_stacked(self.root.schema)):
            return why
        if self.traits.random and self._work.torch_rng:
            return 'with rng="torch", samples draw one after another'
        return "a sample draws too many numbers" if self.traits.random_words > MAX_WORDS else None

    @property
    def build_failure(self) -> str | None:
        failure = kernels.failure or (photo_kernels.failure if self.uses_photo_kernels else None)
        return failure and f"the kernels could not be built ({failure})"

    @property
    def compiled(self) -> bool:
        """Whether whole batches are written by kernels, now or once those are built."""
        return self.writer is not None and not self.build_failure

    @property
    def ready(self) -> bool:
        """Whether the kernels are built. Asking starts the build."""
        return kernels.ready() & (not self.uses_photo_kernels or photo_kernels.ready())

    def wait_until_compiled(self) -> str | None:
        """Why whole batches cannot be written; None once they can."""
        if self.writer and not self.ready and kernels.wait() and self.uses_photo_kernels:
            photo_kernels.wait()
        return self.why or self.build_failure

    @property
    def wants_threads(self) -> bool:
        """Whether Stoker's own threads are to write its batches: of files, or large and sent."""
        # At first the user's own calls download, and each worker has its own client for that.
        is_first = self.traits.downloads and not self._recording.knows_downloads
        if not self.compiled or self.traits.gil_bound or is_first:
            return False
        row_bytes = sum(prod(c.shape) * c.dtype.itemsize for c in columns_of(self.root.schema))
        return (self.traits.caches or self._sent_rows * row_bytes >= _AHEAD_BYTES) and self.ready

    @property
    def unknown(self) -> bool:
        """Whether it runs code that Stoker knows nothing of."""
        return self.traits.unknown or not (self.collates_plainly or self.convert)

    @property
    def collates_plainly(self) -> bool:
        """Whether collation runs only torch's own code."""
        if not self._work.batched:
            return self._work.collate_fn is default_convert
        return self.collate_why is None and not (added_types() and self.writer is None)

    @property
    def rng_ids(self) -> frozenset[int]:
        """The global generators that a sample can draw from."""
        if not (self.traits.unknown or self.traits.traced):
            return frozenset({TORCH} if self.traits.random else ())
        return self._state.sample_rng_ids | (frozenset() if self._work.compile else EVERY_GLOBAL)

    @property
    def held(self) -> dict[str, Any]:
        """The other generators that a sample can draw from."""
        paths = self._state.sample_generators if self.traits.unknown or self.traits.traced else ()
        return {path: self.generators[path] for path in paths if path in self.generators}


def _ambient_change() -> str | None:
    """A setting of this thread that changes what torch's functions do."""
    if function_modes() or dispatch_modes():
        return "a default device or another torch mode is active"
    return "CPU autocast is on" if torch.is_autocast_enabled("cpu") else None
