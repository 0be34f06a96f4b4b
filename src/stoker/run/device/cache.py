"""Keeps a loader's data on the device for as long as nothing is assigned to the Dataset."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stoker.cache.cache import Cache
from stoker.compiler.wording import reworded
from stoker.errors import FallBack, Unsupported
from stoker.notices import warn
from stoker.order.tasks import Task
from stoker.plan.plan import Plan
from stoker.run.device.resident import ResidentData
from stoker.state.snapshot import ENTRIES_AN_EPOCH, Snapshot
from stoker.units import spell_bytes


class DeviceCache:
    """Decides when the data is copied to the device again, and checks the first batch from it."""

    def __init__(self) -> None:
        self.note = ""  # for `explain()`
        self.resident: ResidentData | None = None
        self._built_for: Any = None
        self._changes: list[Callable[[], str | None]] = []
        self._checked = False

    def runner(
        self, plan: Plan, cache: Cache, device: torch.device, threads: int
    ) -> Callable[[Task], Any] | None:
        why = plan.choice.wait_until_compiled()
        if plan.work.skip_errors:
            why = why or 'on_error="skip" needs each sample to be tried'
        dataset = plan.work.dataset
        wanted = (id(dataset), cache, device, why or (len(dataset), plan.choice.root.signature()))
        if wanted != self._built_for or any(change() for change in self._changes):
            # The old copy goes first, to make room.
            self.resident = self._built_for = None
            with plan.reads.in_scope(None):
                self._build(plan, cache, device, threads, why)
            self._built_for = wanted
        return partial(self._run, plan) if self.resident else None

    def _build(
        self, plan: Plan, cache: Cache, device: torch.device, threads: int, why: str | None
    ) -> None:
        self._changes, self._checked = [], False
        if why is None:
            assert plan.choice.writer
            snapshot = Snapshot(plan.reach).read_contents(ENTRIES_AN_EPOCH)
            self._changes = [snapshot.change, snapshot.content_change]
            work = plan.work if cache.directory else replace(plan.work, cache_client=None)
            try:
                self.resident = ResidentData(plan.choice.writer, work, device, cache.limit, threads)
            except Unsupported as reason:
                why = str(reason)
            else:
                self.note = f"{spell_bytes(self.resident.bytes)} of data is kept on {device}."
                return
        self._decline(why)

    def _run(self, plan: Plan, task: Task) -> Any:
        if self.resident is None:
            return plan.run(task)
        try:
            batch = self.resident.run(task)
        except (FallBack, Unsupported):
            return plan.run(task)
        # Later ones may rightly differ from a Dataset that was declared frozen and then written to.
        if not self._checked:
            self._checked = True
            if found := plan.reference.compare(task, batch):
                self._decline(f"a batch made there differs from the Dataset's ({found})")
                return plan.run(task)
        return batch

    def _decline(self, why: str) -> None:
        self.resident = None
        self.note = (
            f"The data is not kept on the device: {reworded(why)}. Each batch is copied there."
        )
        warn(self.note)
