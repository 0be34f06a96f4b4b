"""What Accelerate's wrapper does differently when the loader inside it is Stoker's."""

import sys
import weakref
from time import thread_time
from typing import Any

from stoker.adapters.accelerate import MODULE, batches_a_step
from stoker.notices import warn
from stoker.order import damage
from stoker.order.plain_data import digest, flatten
from stoker.order.snapshots import chain_of
from stoker.order.stateful.budget import SavingBudget
from stoker.order.stateful.datasets import dataset_state, for_checkpoint, has_map_state
from stoker.order.stateful.holders import is_stateful
from stoker.order.stateful.writes import as_precaution
from stoker.order.torch_draws import capture
from stoker.run.disabled import is_disabled
from stoker.state.dataset import DatasetState

# A state that is copied faster than this is always copied.
_COSTLY_SECONDS = 2e-3
_READ_EARLY = "the generators after the last step, as Accelerate had read the next batch before it"


class WrapperMethods:
    """Takes the place of three of a wrapper's methods. It holds the wrapper weakly."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = weakref.ref(wrapper)
        self._budget = SavingBudget()
        self._is_costly = self._was_asked = False
        self.batches_behind = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return WrapperMethods, (self._wrapper(),)

    def install(self) -> None:
        for name in ("set_epoch", "state_dict", "_update_state_dict"):
            vars(self._wrapper())[name] = getattr(self, name)

    def set_epoch(self, epoch: int) -> None:
        """Accelerate's tells only the samplers."""
        wrapper: Any = self._wrapper()
        loader = wrapper.base_dataloader
        # A copy of the loader has lost its link to the wrapper.
        loader._wrapper = self._wrapper
        type(wrapper).set_epoch(wrapper, epoch)
        # The wrapper also calls this itself before each epoch, and does not count one that was
        # broken off.
        caller = sys._getframe(1)
        if (caller.f_globals.get("__name__"), caller.f_code.co_name) != (MODULE, "__iter__"):
            loader._schedule.set_epoch(epoch)
            loader._iteration = epoch

    def state_dict(self) -> Any:
        wrapper: Any = self._wrapper()
        self._was_asked, loader = True, wrapper.base_dataloader
        progress = loader._schedule.progress
        if is_disabled() or progress is None or (progress.complete and wrapper.end_of_dataloader):
            # The loader is not ahead of the loop, which may have drawn random numbers since.
            return loader.state_dict()
        if self.batches_behind:
            warn(
                f"A resume from this checkpoint repeats the last {self.batches_behind:,} steps. "
                "The state_dict() of the loader's sampler or Dataset is large, so it was not saved "
                "at each step. From now on it is. To have that from the start, call the prepared "
                "loader's state_dict() once before the loop."
            )
        # It was saved before the next batch was read, and the step has run since.
        fields = damage.without_checksum(wrapper.dl_state_dict)
        if fields["draws"]:
            fields["draws"] = _with_present_generators(fields["draws"], loader)
        if fields["place"] and not self.batches_behind:
            fields["own"] = self._with_the_steps_changes(fields["own"], fields["place"], loader)
        return damage.with_checksum(fields)

    def _with_the_steps_changes(self, before: Any, place: Any, loader: Any) -> dict[str, Any]:
        own: dict[str, Any] = dict(before)
        if (saved := own["sampler"]) and saved["place"]:
            now = loader._schedule.progress.sampler(place["done"])
            own["sampler"] = now if now and now["place"] else saved
        if own["dataset"] and loader.state_after_reading:
            now = for_checkpoint(dataset_state(loader.dataset))
            if digest(own["dataset"]) == loader.state_after_reading:
                own["dataset"] = now
            elif digest(now) != loader.state_after_reading:
                warn(
                    "Both loading and your loop change the Dataset's state, and Accelerate has "
                    "read the next batch early. So this checkpoint lacks what the last step has "
                    "changed. Save that yourself, and set it after load_state_dict."
                )
        return own

    def _update_state_dict(self) -> None:
        """The wrapper reads one step ahead, and so saves the state before each read."""
        wrapper: Any = self._wrapper()
        loader, is_end = wrapper.base_dataloader, wrapper.end_of_dataloader
        if is_disabled() or (
            not is_end and loader._resources.stats.batches % batches_a_step(wrapper)
        ):
            return
        is_needed = is_end or self._was_asked or wrapper.use_stateful_dataloader
        if self._is_costly and not (is_needed or self._budget.allows()):
            self.batches_behind += 1
            loader.state_after_reading = None
            return
        began = thread_time()
        with self._budget, as_precaution():
            type(wrapper)._update_state_dict(wrapper)
        self._is_costly = thread_time() - began > _COSTLY_SECONDS and _has_own_state(loader)
        self.batches_behind, loader.state_after_reading = 0, ""


def _has_own_state(loader: Any) -> bool:
    return has_map_state(loader.dataset) or any(map(is_stateful, chain_of(loader._index_sampler)))


def _with_present_generators(draws: dict[str, Any], loader: Any) -> dict[str, Any]:
    """Under rng="torch" a resume sets the generators, and the step may have drawn from them."""
    found = DatasetState.of(loader.dataset, loader.collate_fn)
    if loader.num_workers or not (found.rng_ids or found.reach.generators):
        return {**draws, "generators": flatten(capture(found.reach.generators))}
    return {**draws, "lost": [*draws["lost"], _READ_EARLY]}
