"""What both runtimes know of the Dataset, and of the room that is left for its samples."""

import operator
from collections.abc import Callable
from itertools import islice
from math import inf
from typing import Any

from torch.utils.data import Subset

from stoker.cache.cache import CacheClient
from stoker.compiler.recorded.pacing import GAINED, SEEN, Allowance, Marks
from stoker.compiler.recorded.whole.memo import name_of_dataset
from stoker.order.generators import Generators
from stoker.patches import patch_on

_MOST_GENERATORS = 32


class Samples:
    """Its indices are those of the `leaf`, which is the Dataset inside any `Subset`s."""

    def __init__(self, dataset: Any, client: CacheClient | None, batched: bool) -> None:
        self.dataset, self.client, self._batched = dataset, client, batched
        self.leaf: Any = None
        self._marks: Marks | None = None

    def begin_epoch(self, held: dict[str, Any]) -> None:
        """`held` are the Dataset's own generators."""
        self.generators = Generators(dict(islice(held.items(), _MOST_GENERATORS)))
        self.subsets = []
        leaf = self.dataset
        while type(leaf) is Subset and not patch_on(leaf, Subset):
            self.subsets.append(leaf)
            leaf = leaf.dataset
        if leaf is not self.leaf:
            self.leaf, self._marks = leaf, None
        self.allowance = Allowance.of(type(leaf))
        self.come_in_batches = self._batched and bool(getattr(leaf, "__getitems__", None))
        self.is_cache_full = False

    def begin_batch(self) -> None:
        if self._marks:
            self._marks.look_again()

    def is_current(self) -> bool:
        """Whether each `Subset` still holds the Dataset that it did."""
        inner = [*self.subsets[1:], self.leaf]
        return all(each.dataset is held for each, held in zip(self.subsets, inner, strict=False))

    @property
    def count(self) -> int:
        """How many the loader takes, or 0 if that is not known."""
        return len_or_zero(self.dataset)

    def inner(self, index: Any) -> Any:
        """The leaf's index for one of the Dataset's."""
        for subset in self.subsets:
            index = subset.indices[index]
        return index

    def load(self, call: Callable[..., Any], index: Any) -> Any:
        """`call` is a runtime's, or `call_as_it_is`."""
        if self.come_in_batches:
            return call(self.leaf.__getitems__, [index])[0]
        return call(operator.getitem, self.leaf, index)

    def mark(self, index: Any, mark: int) -> int:
        """Add a mark to the sample, and return its earlier ones."""
        assert self.client
        if self._marks is None:
            self._marks = Marks(self.client, name_of_dataset(self.leaf), len_or_zero(self.leaf))
        return self._marks.swap(index, mark)

    def is_affordable(self, index: Any) -> bool:
        """Whether to spend time on keeping it. With a directory, this run prepares the next."""
        if self.allowance.seconds > 0 or not self.client or self.client.disk:
            return True
        return bool(self.mark(index, SEEN) & (SEEN | GAINED))

    def room(self) -> float:
        """The bytes that the cache has for all of them."""
        client = self.client
        return client.store.budget() if client and client.store and not client.disk else inf


def call_as_it_is(function: Any, *args: Any) -> Any:
    return function(*args)


def len_or_zero(dataset: Any) -> int:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError, OverflowError):
        return 0
