"""A rank's shard of an epoch, and how the ranks agree on a seed."""

import os
import warnings
from collections import Counter
from dataclasses import dataclass

import torch

from stoker.adapters.torch import default_store

# How many sharded loaders of each name have begun, which is how ranks tell them apart.
_begun: Counter[str] = Counter()


@dataclass(frozen=True)
class Shard:
    """Of each global batch's positions, rank `r` takes every `ranks`-th, from the `r`-th."""

    rank: int = 0
    ranks: int = 1
    exact: bool = False

    def end(self, start: int, count: int, batch_size: int, drop_last: bool) -> int:
        """Where an epoch of `count` samples ends, if it is sharded from `start`."""
        if start >= count:
            return start
        if drop_last:
            return count - (count - start) % (batch_size * self.ranks)
        return count if self.exact else count + (start - count) % self.ranks

    def batches(self, count: int, batch_size: int, drop_last: bool) -> int:
        own = range(self.rank, self.end(0, count, batch_size, drop_last), self.ranks)
        return -(-len(own) // batch_size)


ALL = Shard()


def world() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def shard_for(mode: str) -> Shard:
    rank, ranks = world()
    launched = os.environ.get("WORLD_SIZE", "1")
    if ranks == 1 and launched.isdecimal() and int(launched) > 1:
        raise RuntimeError(
            f"shard={mode!r} cannot tell this rank's share: WORLD_SIZE is {launched}, but there is "
            "no process group. Call torch.distributed.init_process_group() before using the loader."
        )
    return Shard(rank, ranks, mode == "exact")


class SeedAgreement:
    """Shares one loader's seeds and settings through the process group's key-value store.

    A collective would hang if only rank 0 looked at a batch, and would need each rank's device.
    """

    def __init__(self, name: str) -> None:
        _begun[name] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"stoker/{attempt}/{name}/{_begun[name]}"
        self._posted: set[str] = set()
        self._completed = 0

    def seed(self, epoch: int, drawn: int) -> int:
        """Rank 0's seed for the epoch of this number."""
        key = f"seed/{epoch}"
        if world()[0] == 0:
            return int(self._first(key, drawn))
        try:
            return int(default_store().get(f"{self._prefix}/{key}"))
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank 0 has not begun epoch {epoch} of this loader, so its seed is unknown. "
                "Iterate the loader on every rank and call loader.set_epoch(epoch), or pass seed=."
            ) from error

    def require(self, topic: str, value: object) -> None:
        if topic not in self._posted and (first := self._first(topic, value)) != str(value):
            raise ValueError(
                f"shard= needs the same loader on every rank, but rank {world()[0]} has {value} "
                f"and another has {first}."
            )
        self._posted.add(topic)

    def compare_order(self, epoch: int, mark: str) -> None:
        topic = f"order/{epoch}"
        if topic not in self._posted and self._first(topic, mark) != mark:
            raise ValueError(
                "shard= needs the sampler to give the same order on every rank, but it does not. "
                "Seed any generator that it holds equally on all ranks."
            )
        self._posted.add(topic)

    def complete(self, epoch: int) -> None:
        self._completed += 1
        if (first := self._first(f"completed/{self._completed}", epoch)) != str(epoch):
            warnings.warn(
                f"This rank has run epoch {epoch} of a sharded loader where another ran epoch "
                f"{first}, so their shares may overlap. One has called iter(loader) more often: "
                "call loader.set_epoch(epoch) before each epoch.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _first(self, key: str, value: object) -> str:
        """Post the value unless another rank has, and return the first that was posted."""
        return str(default_store().compare_set(f"{self._prefix}/{key}", "", str(value)).decode())
