"""Compares rows of a compiled batch with what the library's own code gives."""

from dataclasses import replace
from time import perf_counter
from typing import Any

import torch

from stoker.compiler.collation.default import Collator
from stoker.compiler.recorded.lazy.deferrer import WithDownloads
from stoker.memory.leases import Buffers
from stoker.ops.image.lookup import EncodedTensor
from stoker.order.tasks import Task
from stoker.plan.choice import Choice
from stoker.plan.plain import PlainPath, Workload
from stoker.plan.reads import EpochReads
from stoker.plan.seeding import Seeding
from stoker.state.compare import difference

FIRST_ROWS, LATER_ROWS, EVERY_ROW = 8, 1, -1
# A check that has taken this long stops at the rows that it has.
_CHECK_SECONDS = 0.05


class Reference(PlainPath):
    """The plain path with nothing fused or skipped, and nothing cached but downloads."""

    def __init__(self, work: Workload, choice: Choice, reads: EpochReads) -> None:
        self._reads = reads if choice.traits.fetches else None
        collate = None if choice.convert else Collator(Buffers())
        work = replace(work, skip_errors=False, cache_client=None)
        super().__init__(work, collate, Seeding(choice.rng_ids))
        if choice.traits.downloads:
            self.dataset = WithDownloads(work.dataset)

    def load(self, task: Task) -> tuple[Any, Any]:
        self._scope = self._scope._replace(reads=self._reads.of(task) if self._reads else None)
        return super().load(task)

    def compare(self, task: Task, batch: Any, count: int = FIRST_ROWS, turn: int = 0) -> str | None:
        """The first difference in `count` rows. Each `turn` takes other rows."""
        size = len(task.positions)
        spread = {(turn * 37 + n * (size - 1) // max(count - 1, 1)) % size for n in range(count)}
        rows = sorted(range(size) if count == EVERY_ROW else spread)
        samples, deadline = [], perf_counter() + _CHECK_SECONDS
        try:
            for row in rows:
                samples.append(self.load(task.part(row, row + 1))[0][0])
                if count != EVERY_ROW and perf_counter() > deadline:
                    break
            rows = rows[: len(samples)]
            want = self.collate(task, samples, rows)
        except Exception as error:
            return f"the library raised {error!r}"
        return difference(rows_of(batch, rows), want)


def rows_of(batch: Any, rows: list[int]) -> Any:
    if isinstance(batch, torch.Tensor):
        return torch.stack([batch[row] for row in rows]).cpu()
    if type(batch) is EncodedTensor:
        return batch.table.apply(rows_of(batch.codes, rows))
    if isinstance(batch, dict):
        return {name: rows_of(part, rows) for name, part in batch.items()}
    if isinstance(batch[0], str):
        return type(batch)(batch[row] for row in rows)
    return [rows_of(part, rows) for part in batch]
