"""Chooses how samples are collated, and spot-checks what stands in for `collate_fn`."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import default_collate

from stoker.compiler.collation import padding
from stoker.compiler.collation.default import Collator, why_not_stock
from stoker.compiler.collation.kept import KeptCollator
from stoker.compiler.collation.regrouping import only_regroups
from stoker.compiler.collation.rows import BatchRows
from stoker.compiler.collation.sequences import FEWEST_SEQUENCES, pad_sequences
from stoker.compiler.collation.wrapped import WrappedCollate, wrapped_by
from stoker.compiler.recorded.whole.memo import Kept
from stoker.compiler.spot_check import SpotCheck
from stoker.errors import FallBack
from stoker.memory.leases import Allocator, Buffers
from stoker.patches import patch_in
from stoker.state.compare import difference

# The kinds of `collate_fn`. Only an unknown one may draw, write to a sample or keep one.
STOCK, PADDING, REGROUPING, UNKNOWN = "default_collate", "padding", "regrouping", "unknown"
# The spot check's names for the two comparisons. Workers are told only of names that are numbers.
_BATCHES, _SEQUENCES = 1, 3


def kind_of_collation(collate_fn: Any, batched: bool) -> str:
    if not batched:
        return UNKNOWN
    if not why_not_stock(collate_fn):
        return STOCK
    if padding.is_padding_collator(collate_fn):
        return PADDING
    return REGROUPING if only_regroups(collate_fn) else UNKNOWN


class Collation:
    def __init__(
        self, collate_fn: Any, allocator: Allocator, spot_check: SpotCheck, rows: BatchRows
    ) -> None:
        self._collate_fn, self._spot_check = collate_fn, spot_check
        self.kind = kind_of_collation(collate_fn, batched=True)
        self._of_kept = KeptCollator(allocator)
        # What to call for any samples.
        self.function: Callable[[Any], Any] = collate_fn
        self.rows = rows if self.kind == STOCK else None
        if self.kind == STOCK:
            self.function = Collator(allocator, self.rows)
        elif wrapped := wrapped_by(collate_fn):
            fewest = 0 if default_collate.__name__ in wrapped else FEWEST_SEQUENCES
            self.function = WrappedCollate(collate_fn, self._faster_functions(allocator), fewest)

    def _faster_functions(self, allocator: Allocator) -> dict[Any, Any]:
        # The user's function may keep what it is given.
        collator = Collator(allocator if allocator.outlives_batch else Buffers())

        def collate(*args: Any, **options: Any) -> Any:
            is_usual = len(args) == 1 and not (options or why_not_stock(default_collate))
            return collator(*args) if is_usual else default_collate(*args, **options)

        faster, rnn = {default_collate: collate}, torch.nn.utils.rnn
        if not patch_in(rnn):
            faster[rnn.pad_sequence] = partial(self._pad_sequence, rnn.pad_sequence)
        return faster

    def _pad_sequence(self, own: Any, /, *args: Any, **options: Any) -> Any:
        began = perf_counter()
        try:
            padded = pad_sequences(*args, **options)
            return self._checked(padded, partial(own, *args, **options), began, _SEQUENCES)
        except (FallBack, TypeError):
            pass
        return own(*args, **options)

    def of_samples(self, samples: Any) -> Any:
        """It raises `FallBack` unless the batch can be made without `collate_fn`."""
        if self.kind != PADDING or type(samples) is not list:
            raise FallBack
        began = perf_counter()
        batch = padding.pad(self._collate_fn, list(map(padding.row_of, samples)))
        return self._checked(batch, partial(self._collate_fn, samples), began)

    def of_kept(self, kept: Sequence[Kept]) -> Any:
        """The same, for samples that are still in the cache."""
        began = perf_counter()

        def by_collate_fn() -> Any:
            return self._collate_fn([each.build() for each in kept])

        try:
            if self.kind == STOCK:
                batch = self._of_kept([each.node for each in kept], [each.data for each in kept])
            elif self.kind == PADDING:
                batch = padding.pad(self._collate_fn, [each.row or _row(each) for each in kept])
            elif self.kind == REGROUPING:
                return by_collate_fn()
            else:
                raise FallBack
        except Exception:
            # The plain path raises any error, with the samples' names.
            raise FallBack from None
        return self._checked(batch, by_collate_fn, began)

    def _checked(
        self, batch: Any, by_library: Callable[[], Any], began: float, signature: int = _BATCHES
    ) -> Any:
        spot_check = self._spot_check
        if spot_check.failure:
            raise FallBack
        if spot_check.is_new(signature) or spot_check.is_due(perf_counter() - began):

            def compare() -> str | None:
                try:
                    return difference(batch, by_library())
                except Exception as error:
                    return f"the library raised {error!r}"

            if found := spot_check.check(signature, compare):
                spot_check.fail(found)
                raise FallBack
        return batch


def _row(kept: Kept) -> Any:
    kept.row = padding.kept_row(kept.node, kept.data)
    kept.forget_node()
    return kept.row
