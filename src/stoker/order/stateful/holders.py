"""Calls the user's `state_dict` and `load_state_dict`."""

from dataclasses import dataclass
from typing import Any

import torch

from stoker.errors import add_note
from stoker.notices import warn
from stoker.order.plain_data import NotPlain, flatten, revive


@dataclass(frozen=True)
class Unsaved:
    """In place of a state that cannot be saved. Only someone who takes a checkpoint is told."""

    reason: str

    def warn(self) -> None:
        warn(
            f"{self.reason}, so the loader's checkpoint leaves that state out. Have it return "
            "only numbers, strings, lists, tuples, dicts, tensors and arrays."
        )


def is_stateful(value: object) -> bool:
    if getattr(type(value), "state_dict", None) is torch.nn.Module.state_dict:
        # Those are weights, and no place in the data.
        return False
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def save_states(holders: dict[str, Any]) -> dict[str, Any] | Unsaved:
    """A copy of each holder's state, under the holder's name."""
    states = {}
    for name, holder in holders.items():
        try:
            states[name] = flatten(holder.state_dict())
        except Exception as error:
            what = f"holds {error}" if isinstance(error, NotPlain) else f"raised {error!r:.200}"
            return Unsaved(f"{type(holder).__name__}.state_dict() {what}")
    return states


def load_state(holder: Any, state: Any) -> None:
    try:
        holder.load_state_dict(revive(state))
    except Exception as error:
        add_note(
            error,
            f"{type(holder).__name__} cannot load its state from the loader's checkpoint. Resume "
            "with the code that saved it, or load one that is not damaged.",
        )
        raise
