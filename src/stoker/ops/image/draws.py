"""The numbers that transforms draw: from torch's own functions, or replayed from raw words."""

import math
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch

_FLOAT = struct.Struct("f")
_STEPS = 1 << 24
# torch's float32 `exp` is within two parts in ten million of the true value.
_DOUBT = 1e-6


class Unsure(Exception):
    """The replay cannot vouch for this sample, so torch must draw for it."""


def single(value: float) -> float:
    """Round to float32."""
    return _FLOAT.unpack(_FLOAT.pack(value))[0]  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def _ends(low: float, high: float) -> tuple[float, float, float]:
    return single(low), single(high), single(single(high) - single(low))


class Draws:
    """The same calls that torchvision makes."""

    def __init__(self, generator: torch.Generator | None = None) -> None:
        self._generator = generator

    def fraction(self) -> float:
        return torch.rand(1, generator=self._generator).item()

    def below(self, count: int) -> int:
        return int(torch.randint(count, (), generator=self._generator).item())

    def uniform(self, low: float, high: float) -> float:
        return torch.empty(1).uniform_(low, high, generator=self._generator).item()

    def order(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._generator).tolist()

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape).normal_(generator=self._generator)

    def sides(self, area: int, scale: Sequence[float], logs: Sequence[float]) -> tuple[int, int]:
        """A box with a random share of `area`: its two sides, in a ratio whose log is random."""
        part = area * self.uniform(*scale)
        ratio = torch.empty(1).uniform_(*logs, generator=self._generator).exp().item()
        return round(math.sqrt(part * ratio)), round(math.sqrt(part / ratio))


class Replay(Draws):
    """Touches no generator and never lets go of the GIL, at a tenth of the cost."""

    fused: bool | None = None  # whether this build of torch rounds `x * span + low` once

    def __init__(self, words: Sequence[int]) -> None:
        self._next = iter(words).__next__

    def fraction(self) -> float:
        return self._next() % _STEPS / _STEPS

    def below(self, count: int) -> int:
        return self._next() % count

    def uniform(self, low: float, high: float) -> float:
        low, high, span = _ends(low, high)
        part = self._next() % _STEPS / _STEPS * span
        if not self.fused:
            part = single(part)
        exact = part + low
        value = single(exact)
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
    """For finding out sizes and bad parameters. Every chance comes true, or none does."""

    def __init__(self, lucky: bool) -> None:
        self._lucky = lucky

    def fraction(self) -> float:
        return -1.0 if self._lucky else 2.0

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
    import numpy as np

    words = np.random.RandomState(1).randint(1 << 32, size=256, dtype=np.uint32).tolist()

    def numbers(draws: Draws) -> list[Any]:
        return [(draws.uniform(0.08, 1), draws.order(4), draws.below(77)) for _ in range(48)]

    want = numbers(Draws(torch.Generator().manual_seed(1)))
    for Replay.fused in (True, False):
        if numbers(Replay(words)) == want:
            return
    Replay.fused = None
