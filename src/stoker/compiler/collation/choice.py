"""Chooses how samples are collated, and spot-checks what stands in for `collate_fn`."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from stoker.compiler.collation import padding
from stoker.compiler.collation.default import Collator, why_not_stock
from stoker.compiler.collation.kept import KeptCollator
from stoker.compiler.collation.wrapped import WrappedCollate, names_default_collate
from stoker.compiler.recorded.whole.memo import Kept
from stoker.compiler.spot_check import SpotCheck
from stoker.errors import FallBack
from stoker.memory.leases import Allocator
from stoker.state.compare import difference

# The first two neither draw, nor write to a sample, nor keep one.
STOCK, PADDING, UNKNOWN = "default_collate", "padding", "unknown"


def kind_of_collation(collate_fn: Any, batched: bool) -> str:
    if batched and not why_not_stock(collate_fn):
        return STOCK
    return PADDING if batched and padding.is_padding_collator(collate_fn) else UNKNOWN


class Collation:
    def __init__(self, collate_fn: Any, allocator: Allocator, spot_check: SpotCheck) -> None:
        self._collate_fn, self._spot_check = collate_fn, spot_check
        self._is_stock = not why_not_stock(collate_fn)
        self.pads = padding.is_padding_collator(collate_fn)
        self.wraps = not self._is_stock and names_default_collate(collate_fn)
        self._of_kept = KeptCollator(allocator)
        # What to call for any samples.
        self.function: Callable[[Any], Any] = collate_fn
        if self._is_stock or self.wraps:
            collator = Collator(allocator)
            self.function = collator if self._is_stock else WrappedCollate(collate_fn, collator)

    def of_samples(self, samples: Any) -> Any:
        """It raises `FallBack` unless the batch can be made without `collate_fn`."""
        if not self.pads or type(samples) is not list:
            raise FallBack
        began = perf_counter()
        return self._checked(padding.pad(self._collate_fn, samples), lambda: samples, began)

    def of_kept(self, kept: Sequence[Kept]) -> Any:
        """The same, for samples that are still in the cache."""
        began = perf_counter()
        try:
            if self._is_stock:
                batch = self._of_kept([each.node for each in kept], [each.data for each in kept])
            elif self.pads:
                batch = padding.pad(self._collate_fn, [each.row or _row(each) for each in kept])
            else:
                raise FallBack
        except Exception:
            # The plain path raises any error, with the samples' names.
            raise FallBack from None
        return self._checked(batch, lambda: [each.build() for each in kept], began)

    def _checked(self, batch: Any, samples: Callable[[], Any], began: float) -> Any:
        spot_check = self._spot_check
        if spot_check.failure:
            raise FallBack
        if spot_check.is_new(_SIGNATURE) or spot_check.is_due(perf_counter() - began):

            def compare() -> str | None:
                try:
                    return difference(batch, self._collate_fn(samples()))
                except Exception as error:
                    return f"the library raised {error!r}"

            if found := spot_check.check(_SIGNATURE, compare):
                spot_check.fail(found)
                raise FallBack
        return batch


def _row(kept: Kept) -> Any:
    kept.row = padding.row_of(kept.node, kept.data)
    kept.forget_node()
    return kept.row


# A number, as those are handed on to workers.
_SIGNATURE = 1
