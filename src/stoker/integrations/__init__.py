"""Keeps Stoker's loader in use under frameworks that would build torch's in its place."""

from stoker.integrations.accelerate import prepare, skip_first_batches
from stoker.integrations.trainer import use_in_trainer

__all__ = ["prepare", "skip_first_batches", "use_in_trainer"]
