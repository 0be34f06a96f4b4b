"""The numbers that transforms draw: from torch's own functions, or replayed from raw words."""

import math
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from stoker.errors import Unsupported

_pack, _unpack = struct.Struct("f").pack, struct.Struct("f").unpack
# `torch.rand` makes a float32 from a word's low 24 bits.
UNIFORM_STEPS = 1 << 24
# torch's float32 `exp` is within two parts in ten million of the true value.
_DOUBT = 1e-6


class Unsure(Exception):
    """The replay cannot vouch for this sample, so torch must draw for it."""


@lru_cache(maxsize=256)
def float32(value: float) -> float:
    return _unpack(_pack(value))[0]  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def _ends(low: float, high: float) -> tuple[float, float, float]:
    return float32(low), float32(high), float32(float32(high) - float32(low))


def check_chance(chance: Any) -> None:
    if type(chance) not in (int, float) or not 0 <= chance <= 1:
        raise Unsupported("p is not a number from 0 to 1")


class Draws:
    """The calls that torchvision's come down to. One object serves one thread."""

    def __init__(self, generator: torch.Generator | None = None) -> None:
        self._generator = generator
        # A new tensor for each draw would take longer than the draw.
        with torch.inference_mode(False):
            self._float = torch.empty(1, dtype=torch.float32, device="cpu")
            self._int = torch.empty((), dtype=torch.int64, device="cpu")

    def happens(self, chance: float, or_equal: bool = False) -> bool:
        drawn = self.uniform(0, 1)
        return drawn <= float32(chance) if or_equal else drawn < float32(chance)

    def below(self, count: int) -> int:
        return int(self._int.random_(0, count, generator=self._generator).item())

    def uniform(self, low: float, high: float) -> float:
        return self._float.uniform_(low, high, generator=self._generator).item()

    def order(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._generator).tolist()

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape).normal_(generator=self._generator)

    def sides(self, area: int, scale: Sequence[float], logs: Sequence[float]) -> tuple[int, int]:
        """A box with a random share of `area`: its two sides, in a ratio whose log is random."""
        part = area * self.uniform(*scale)
        ratio = self._float.uniform_(*logs, generator=self._generator).exp_().item()
        return round(math.sqrt(part * ratio)), round(math.sqrt(part / ratio))


class Replay(Draws):
    """Works the same numbers out from a generator's words, ten times as fast as torch draws."""

    fused: bool | None = None  # whether this build of torch rounds `x * span + low` once

    def __init__(self, words: Sequence[int]) -> None:
        self._next = iter(words).__next__

    def happens(self, chance: float, or_equal: bool = False) -> bool:
        drawn = self._next() % UNIFORM_STEPS / UNIFORM_STEPS
        return drawn <= float32(chance) if or_equal else drawn < float32(chance)

    def below(self, count: int) -> int:
        return self._next() % count

    def uniform(self, low: float, high: float) -> float:
        low, high, span = _ends(low, high)
        part = self._next() % UNIFORM_STEPS / UNIFORM_STEPS * span
        if not self.fused:
            (part,) = _unpack(_pack(part))
        exact = part + low
        value: float = _unpack(_pack(exact))[0]
        if self.fused is None or exact - low != part or exact - part != low or value == high != low:
            raise Unsure
        return value

    def order(self, count: int) -> list[int]:
        order = list(range(count))
        for place in range(count - 1):
            other = place + self._next() % (count - place)
            order[place], order[other] = order[other], order[place]
        return order

    def normal(self, *shape: int) -> torch.Tensor:
        raise Unsure

    def sides(self, area: int, scale: Sequence[float], logs: Sequence[float]) -> tuple[int, int]:
        part, ratio = area * self.uniform(*scale), math.exp(self.uniform(*logs))
        first, second = math.sqrt(part * ratio), math.sqrt(part / ratio)
        if abs(first % 1 - 0.5) <= first * _DOUBT or abs(second % 1 - 0.5) <= second * _DOUBT:
            raise Unsure
        return round(first), round(second)


class DryRun(Draws):
    """Finds sizes and bad parameters while planning. Every chance comes true, or none does."""

    def __init__(self, lucky: bool) -> None:
        self._lucky = lucky

    def happens(self, chance: float, or_equal: bool = False) -> bool:
        check_chance(chance)
        return self._lucky

    def below(self, count: int) -> int:
        return 0

    def uniform(self, low: float, high: float) -> float:
        return low

    def order(self, count: int) -> list[int]:
        return list(range(count))

    def normal(self, *shape: int) -> Any:
        return None

    def sides(self, area: int, scale: Sequence[float], logs: Sequence[float]) -> tuple[int, int]:
        return 1, 1


@cache
def calibrate() -> None:
    """Find which way of rounding gives torch's numbers. If neither does, none is replayed."""
    words = np.random.RandomState(1).randint(1 << 32, size=256, dtype=np.uint32).tolist()

    def numbers(draws: Draws) -> list[Any]:
        return [(draws.uniform(0.08, 1), draws.order(4), draws.below(77)) for _ in range(48)]

    want = numbers(Draws(torch.Generator().manual_seed(1)))
    for Replay.fused in (True, False):
        if numbers(Replay(words)) == want:
            return
    Replay.fused = None
