"""Keeps the Dataset and the workers' copies of it from differing unnoticed."""

from collections.abc import Callable
from time import perf_counter

import torch

from stoker.memory.pages import extent
from stoker.order.generators import Generators
from stoker.plan.plan import Plan
from stoker.run.device.devices import allocating
from stoker.state.bulk import hazard_in_bulk
from stoker.state.reach import Hazard, Reach
from stoker.state.settings import library_namespaces, process_settings, sees_everything
from stoker.state.snapshot import ENTRIES_AN_EPOCH, Snapshot, private_large_arrays, same_objects

# A check that takes less than this is made before every batch. A slower one gets a time share.
_QUICK_SECONDS, _TIME_SHARE = 3e-4, 0.02
# With more than this to read, forking new workers is cheaper than proving the old ones current.
_MAX_KEPT_BYTES = 32 << 20


class PacedCheck:
    """Runs a check as often as its cost allows."""

    def __init__(self, check: Callable[[], str | None], seconds: float) -> None:
        self._check, self.is_quick = check, seconds < _QUICK_SECONDS
        self._due = perf_counter() + seconds / _TIME_SHARE

    def __call__(self, now_or_never: bool = False) -> str | None:
        if self.is_quick or now_or_never:
            return self._check()
        if (began := perf_counter()) < self._due:
            return None
        found = self._check()
        self._due = began + (perf_counter() - began) / _TIME_SHARE
        return found


class WorkersCopy:
    """The Dataset as it was when the workers took their copy."""

    def __init__(self, reach: Reach, frozen: bool) -> None:
        """With `frozen`, the user has declared that large arrays are not written to."""
        self._reach, self._frozen = reach, frozen
        snapshot = Snapshot(reach).read_contents(ENTRIES_AN_EPOCH, large=not frozen)
        self._checks = [
            PacedCheck(snapshot.change, snapshot.seconds),
            PacedCheck(snapshot.content_change, snapshot.content_seconds),
        ]
        size = sum(extent(array)[1] for _, array in private_large_arrays(reach))
        is_provable = snapshot.is_complete and size <= _MAX_KEPT_BYTES and sees_everything(reach)
        # Workers that the user did not ask to keep outlive an epoch only on proof.
        self.can_be_proved = is_provable and not frozen
        if self.can_be_proved:
            self._settings, self._libraries = process_settings(), library_namespaces(reach)

    def change(self, last: bool = False) -> tuple[str, bool] | None:
        """What has changed, and whether a batch may have been handed over since it did."""
        for check in self._checks:
            if path := check(last):
                return path, not check.is_quick
        return None

    def is_current(self) -> bool:
        """At the start of an epoch."""
        if self.change(last=True):
            return False
        return self._frozen or (
            self.can_be_proved
            and process_settings() == self._settings
            and same_objects(library_namespaces(self._reach), self._libraries)
        )


class SideEffectProbe:
    """Sees whether samples that run in the calling thread do what a worker could not."""

    def __init__(self, plan: Plan, may_set_up: bool) -> None:
        """With `may_set_up`, a change may be a file or a table that is opened on first use."""
        self._plan, self._may_set_up = plan, may_set_up
        plan.state.refresh()
        self._snapshot = Snapshot(plan.reach).read_contents(ENTRIES_AN_EPOCH)
        self._draws = draw_check(plan) if plan.work.torch_rng else lambda: False
        self._transfers_ended, self._device_use = allocating.ended, _device_use()
        self.saw_set_up = False  # so another batch must show that the change does not go on

    def objection(self) -> str | None:
        # The count is the whole process's, so it says nothing beside another loader's transfer.
        if _device_use() != self._device_use and allocating.begun == self._transfers_ended:
            return "the first samples used CUDA, which forked workers cannot"
        if self._draws():
            return TORCH_DRAWS_HERE
        if not (path := self._snapshot.change() or self._snapshot.content_change()):
            return None
        if not self._may_set_up or self._plan.has_new_generators():
            return f"the first samples changed {path}, and workers would change only their own copy"
        self.saw_set_up = True
        return objection_to_workers(self._plan, scan_bulk=False)


TORCH_DRAWS_HERE = (
    'the samples are random, and with rng="torch", num_workers="auto" gives the random numbers of '
    "num_workers=0. For workers, give num_workers a number"
)


def objection_to_workers(plan: Plan, scan_bulk: bool) -> str | None:
    """Just before "auto" starts them, as the Dataset may have changed since the epoch began."""
    if plan.has_new_generators():
        return "the Dataset has a new random generator, which is seeded from the next epoch on"
    hazard = plan.reach.hazard() or (hazard_in_bulk(plan.reach) if scan_bulk else None)
    return None if hazard is None else objection_from(hazard)


def objection_from(hazard: Hazard) -> str:
    return f"{hazard}. If each worker can use its own copy of it, give num_workers a number"


def draw_check(plan: Plan) -> Callable[[], bool]:
    """Tells whether any generator has moved since now."""
    generators = Generators(plan.reach.generators)
    before = generators.states()
    return lambda: generators.states() != before


def _device_use() -> int | None:
    if not torch.cuda.is_initialized():
        return None
    try:
        return int(torch.cuda.memory_stats().get("allocation.all.allocated", 0))
    except RuntimeError:
        # RMM's allocator keeps no count. A sample that uses CUDA then shows by failing in a worker.
        return 0
