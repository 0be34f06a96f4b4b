"""The loader's arguments that decide how an epoch runs, read afresh at each `iter()`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Options:
    workers: int | None  # None for "auto"
    threads: bool
    stream: bool
    drop_last: bool
    prefetch: int
    in_order: bool
    timeout: float
    persistent: bool
    overlap: bool
    init: Callable[[int], None] | None
    context: Any
    pin: bool
    batch_transform: Callable[[Any], Any] | None
    progress: bool
    overlap_files: bool = False  # overlap_epochs="auto"
    drafts: bool = False  # Stoker has chosen threads itself, to write a compiled plan's batches
    ray: bool = False
    torch_rng: bool = False

    def __post_init__(self) -> None:
        if self.ray and self.stream:
            raise ValueError(
                'executor="ray" needs a map-style Dataset: an IterableDataset has no indices to '
                "send to a node, or to load again when one is lost. Leave out the executor."
            )

    def for_drafts(self) -> "Options":
        return replace(self, threads=True, drafts=True, overlap=self.overlap or self.overlap_files)

    @property
    def auto(self) -> bool:
        return self.workers is None

    @property
    def has_torchs_workers(self) -> bool:
        """Whether each worker must have the very batches, and so the draws, of torch's."""
        return self.torch_rng and bool(self.workers) and not self.threads

    @property
    def draws_in_workers(self) -> bool:
        """Whether workers report their generators' states. A stream's state includes them."""
        return self.has_torchs_workers and not self.stream

    @property
    def keeps_streams(self) -> bool:
        """Whether a stream's workers take their generators from one epoch into the next."""
        return self.stream and self.persistent and bool(self.workers) and not self.threads

    @property
    def keeps_workers(self) -> bool:
        """The user has declared the data frozen."""
        return self.persistent or self.overlap

    @property
    def custom_init(self) -> bool:
        """Whether there is a `worker_init_fn` other than Lightning's, which only seeds."""
        function = getattr(self.init, "func", self.init)
        package = str(getattr(function, "__module__", "")).partition(".")[0]
        seeds_only = getattr(function, "__name__", "") == "pl_worker_init_function"
        return self.init is not None and not (seeds_only and "lightning" in package)
