"""A rank's shard of an epoch, and how the ranks agree on a seed."""

import os
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from stoker.adapters.torch import default_store
from stoker.notices import warn

# How many sharded loaders of each name have begun, which is how ranks tell them apart.
_begun: Counter[str] = Counter()
# Not the group's own timeout: the other ranks may be in a barrier, and waiting for rank 0.
_PATIENCE_SECONDS = 60
_STAY = "call torch.distributed.barrier() on every rank before it ends or destroys the group"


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
    The store usually lives in rank 0 and ends with it, so any call may find it gone.
    """

    def __init__(self, name: str) -> None:
        _begun[name] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"stoker/{attempt}/{name}/{_begun[name]}"
        self._rank, self._ranks = world()
        self._posted: set[str] = set()
        self._seeded: set[int] = set()  # the epochs whose seed went through the store
        self._completed = 0
        # torchrun keeps the store in a process of its own, until all ranks have ended.
        self._waits = self._rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._is_lost = self._has_warned = False

    def seed(self, epoch: int, drawn: int, decides_order: bool) -> int:
        """Rank 0's seed for the epoch of this number."""
        key = f"seed/{epoch}"
        self._seeded.add(epoch)
        try:
            seed = self._first(key, drawn) if self._rank == 0 else self._call("get", key)
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank 0 has not begun epoch {epoch} of this loader, so its seed is unknown. "
                "Iterate the loader on every rank and call loader.set_epoch(epoch), or pass seed=."
            ) from error
        if seed is not None:
            return int(seed)
        if decides_order:
            raise RuntimeError(
                f"The process group has ended before rank {self._rank} began epoch {epoch} of this "
                f"loader, so the other ranks' order is unknown. Pass seed=, or {_STAY}."
            )
        self._warn_unchecked()
        return drawn

    def require(self, topic: str, value: object) -> None:
        if (first := self._differing(topic, value)) is not None:
            raise ValueError(
                f"shard= needs the same loader on every rank, but rank {self._rank} has {value} "
                f"and another has {first}."
            )

    def compare_order(self, epoch: int, mark: str) -> None:
        if self._differing(f"order/{epoch}", mark) is not None:
            raise ValueError(
                "shard= needs the sampler to give the same order on every rank, but it does not. "
                "Seed any generator that it holds equally on all ranks."
            )

    def began(self, epoch: int) -> None:
        """This rank has all that it needs from the store for the epoch."""
        if epoch in self._seeded:
            self._call("set", f"began/{epoch}/{self._rank}", "1")

    def complete(self, epoch: int, decides_order: bool) -> None:
        self._completed += 1
        first = self._first(f"completed/{self._completed}", epoch)
        if first is None:
            if decides_order:
                self._warn_unchecked()
        elif first != str(epoch):
            warn(
                f"This rank has run epoch {epoch} of a sharded loader where another ran epoch "
                f"{first}, so their shares may overlap. One has called iter(loader) more often: "
                "call loader.set_epoch(epoch) before each epoch."
            )
        elif self._waits and epoch in self._seeded:
            self._wait_until_all_began(epoch)

    def _wait_until_all_began(self, epoch: int) -> None:
        """Now, as after the loop the program may destroy the group, and with it the seed."""
        keys = [f"{self._prefix}/began/{epoch}/{rank}" for rank in range(1, self._ranks)]
        try:
            default_store().wait(keys, timedelta(seconds=_PATIENCE_SECONDS))
        except RuntimeError:
            self._waits = False
            warn(
                f"Rank 0 has ended epoch {epoch} of a sharded loader, and has waited "
                f"{_PATIENCE_SECONDS} s for the other ranks to begin it and take its seed. It goes "
                "on without them. With seed=, no rank waits for another."
            )

    def _warn_unchecked(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"The process group has ended before rank {self._rank} has, so it cannot compare "
                "its sharded loader with the other ranks'. If they differ in length, seed or "
                f"epoch, their shares overlap. To have that checked, {_STAY}."
            )

    def _differing(self, topic: str, value: object) -> str | None:
        """What another rank has posted, if it is not this value."""
        if topic in self._posted:
            return None
        first = self._first(topic, value)
        if first is None:
            self._warn_unchecked()
        elif first != str(value):
            return first
        self._posted.add(topic)
        return None

    def _first(self, key: str, value: object) -> str | None:
        """Post the value unless another rank has, and return the first that was posted."""
        first = self._call("compare_set", key, "", str(value))
        return None if first is None else str(first.decode())

    def _call(self, method: str, key: str, *arguments: str) -> Any:
        """A method of the store. None if the store has gone, or this rank has left the group."""
        if self._is_lost or not torch.distributed.is_initialized():
            return None
        try:
            return getattr(default_store(), method)(f"{self._prefix}/{key}", *arguments)
        except torch.distributed.DistNetworkError:
            self._is_lost = True  # torch logs a stack trace at each failure
            return None
