"""All that a sampler draws from, as it was when an epoch's order was drawn."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from stoker.adapters.samplers import WRAPPING, is_one_of
from stoker.order.generators import GENERATOR_TYPES, GLOBALS, assign, save, state_of
from stoker.order.plain_data import flatten, revive

GLOBAL_NAMES = ("torch", "numpy", "random")


def chain_of(sampler: Any) -> list[Any]:
    """A sampler, and those that it wraps."""
    chain: list[Any] = []
    while sampler is not None and len(chain) < 4:
        chain.append(sampler)
        attributes = getattr(sampler, "__dict__", {})
        sampler = attributes.get("batch_sampler", attributes.get("sampler"))
    return chain


def told_epochs(sampler: Any) -> list[tuple[Any, int]]:
    """The samplers that the user gives an epoch's number, each with its number."""
    told = (each for each in chain_of(sampler) if hasattr(each, "set_epoch"))
    return [(each, each.epoch) for each in told if type(getattr(each, "epoch", None)) is int]


def epochs_of(sampler: Any) -> list[int]:
    return [epoch for _, epoch in told_epochs(sampler)]


class SamplerSources:
    """The state that a sampler's order comes from: its generators and its epoch number.

    `shared` says how many of the global generators count. For a sampler's own `state_dict`, see
    `stateful.samplers`.
    """

    def __init__(self, sampler: Any, shared: int = 0, generator: Any = None) -> None:
        self.globals = dict(zip(GLOBAL_NAMES[:shared], GLOBALS, strict=False))
        self._chain = chain_of(sampler)
        self._held = {} if generator is None else {"generator": generator}
        for depth, each in enumerate(self._chain):
            for name, value in getattr(each, "__dict__", {}).items():
                value = value.bit_generator if isinstance(value, np.random.Generator) else value
                if isinstance(value, GENERATOR_TYPES) and value is not generator:
                    is_global = any(value is own for own in GLOBALS)
                    (self.globals if is_global else self._held)[f"{depth}.{name}"] = value

    @property
    def generators(self) -> dict[str, Any]:
        return {**self.globals, **self._held}

    def capture(self, with_globals: bool = True) -> dict[str, Any]:
        state = {}
        for name, generator in (self.generators if with_globals else self._held).items():
            with suppress(NotImplementedError):  # random.SystemRandom has no state
                value = state_of(generator)
                # Not as a tensor, so that a checkpoint can be written as JSON.
                as_words = generator is torch.default_generator
                state[name] = value.view(torch.int64).tolist() if as_words else flatten(value)
        for depth, each in enumerate(self._chain):
            if type(getattr(each, "__dict__", {}).get("epoch")) is int:
                state[f"{depth}:epoch"] = each.epoch
        return state

    def restore(self, state: dict[str, Any], told_epochs: bool = True) -> None:
        for name, generator in self.generators.items():
            if name in state:
                assign(generator, revive(state[name]))
        for depth, each in enumerate(self._chain):
            if f"{depth}:epoch" in state and (told_epochs or not hasattr(each, "set_epoch")):
                each.epoch = state[f"{depth}:epoch"]

    @contextmanager
    def globals_kept(self) -> Iterator[None]:
        restores = [save(generator) for generator in self.globals.values()]
        try:
            yield
        finally:
            for restore in restores:
                restore()


class SamplerSnapshot:
    """Their state just before the order was drawn, so that a resume can draw it again."""

    def __init__(self, sources: SamplerSources, state: dict[str, Any] | None = None) -> None:
        self.state = state  # None until the order has been drawn
        self.open: Callable[[Any], Iterator[Any]] = iter
        self._sources, self._replays = sources, state is not None

    def note(self) -> None:
        if not self._replays:
            self.state = self._sources.capture()

    def follow(self, sampler: Any) -> Iterator[Any]:
        """`iter(sampler)`, noting the state just before the sampler's first draw."""
        is_lazy = inspect.isgeneratorfunction(getattr(type(sampler), "__iter__", None))
        if is_lazy or is_one_of(sampler, WRAPPING):
            return self._lazily(sampler)
        self.note()
        return self.open(sampler)

    def _lazily(self, sampler: Any) -> Iterator[Any]:
        self.note()
        yield from self.open(sampler)

    def rewind(self) -> None:
        self._sources.restore(self.state or {})

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Draw as the epoch did. The global generators are then put back."""
        with self._sources.globals_kept():
            self.rewind()
            yield
