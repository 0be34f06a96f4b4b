"""What the fused operations of one runtime share: whether they may run, their checks and report."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

from stoker.adapters.pillow import lazy_image_test
from stoker.compiler.spot_check import SpotCheck
from stoker.compiler.steps import FUSED, Kind, Step
from stoker.kernels.native import all_ready
from stoker.ops.image.rules import library_change
from stoker.ops.records import Records
from stoker.state.compare import difference

# About what the kernels take, of which the spot check gets its share.
_SECONDS_A_PIXEL = 2e-9


class Gains:
    def __init__(self, records: Records, spot_check: SpotCheck) -> None:
        self._records, self._spot_check = records, spot_check
        self.count = 0  # operations that have been fused
        self.has_downloads = False
        self._reported: set[str] = set()

    def ask_again(self) -> None:
        """The two answers below stand until this is called."""
        for name in ("may_fuse", "may_fuse_images"):
            vars(self).pop(name, None)

    @cached_property
    def may_fuse(self) -> bool:
        """Asking starts the build of the kernels."""
        return not self._spot_check.failure and all_ready()

    @cached_property
    def may_fuse_images(self) -> bool:
        is_stock = self.may_fuse and not self._records.objection_to(library_change)
        return is_stock and not lazy_image_test.failure

    def add(self, name: str, kind: Kind = "pure") -> None:
        self.count += 1
        if name and name not in self._reported:
            self._reported.add(name)
            self._spot_check.recording.add(Step(name, kind, FUSED))

    def count_download(self) -> None:
        """Like a fused operation, it gains in every sample, whatever the cache has room for."""
        self.count, self.has_downloads = self.count + 1, True

    def check(
        self,
        name: str,
        pixels: int,
        both: Callable[[], tuple[Any, Any]],
        signature: Hashable = None,
    ) -> bool:
        """Count a fused operation. Now and then, compare its result with the library's.

        `both` gives the two. `explain()` shows the name, unless there is a `signature`.
        """
        spot_check, key = self._spot_check, signature or name
        self.add(name if signature is None else "")
        if not (spot_check.is_new(key) or spot_check.is_due(pixels * _SECONDS_A_PIXEL)):
            return True

        def compare() -> str | None:
            try:
                return difference(*both(), f"the result of {name}")
            except Exception as error:
                return f"{name} raised {error!r}"

        if found := spot_check.check(key, compare):
            spot_check.fail(found)
            self.ask_again()
        return not found
