"""Samplers of Accelerate and transformers whose code has been read, so that they may be read ahead.

Each makes its whole order in its first step, and changes nothing more until it runs out.
"""

from typing import Any

_ACCELERATE, _TRAINER = "accelerate.data_loader", "transformers.trainer_pt_utils"

SKIPPING = ((_ACCELERATE, "SkipBatchSampler"),)
# These pass on some of the batches of their `batch_sampler`.
WRAPPING = (*SKIPPING, (_ACCELERATE, "BatchSamplerShard"))
# This one is torch's RandomSampler, with a generator that it seeds for each epoch.
SEEDABLE = ((_ACCELERATE, "SeedableRandomSampler"),)
ORDERING = (
    (_TRAINER, "BatchRebalanceSampler"),
    (_TRAINER, "DistributedLengthGroupedSampler"),
    (_TRAINER, "DistributedSamplerWithLoop"),
    (_TRAINER, "LengthGroupedSampler"),
    (_TRAINER, "ShardSampler"),
)


def is_one_of(sampler: Any, classes: tuple[tuple[str, str], ...]) -> bool:
    """Subclasses do not count, nor a class whose `__iter__` has been replaced."""
    cls: Any = type(sampler)
    return (cls.__module__, cls.__name__) in classes and cls.__iter__.__module__ == cls.__module__


def unwrapped(sampler: Any, wrappers: tuple[tuple[str, str], ...]) -> Any:
    while is_one_of(sampler, wrappers):
        sampler = sampler.batch_sampler
    return sampler
