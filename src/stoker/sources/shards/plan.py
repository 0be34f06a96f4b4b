"""The whole-batch plan for `Shards`: its transform is traced, on the members of one sample."""

from typing import Any

from stoker.compiler.batch.context import SubBatch
from stoker.compiler.datasets.traced import TracedDataset
from stoker.compiler.frontend.calls import Calls
from stoker.compiler.frontend.trace import Trace, trace
from stoker.compiler.frontend.tracer import CannotTrace, Value
from stoker.errors import FallBack
from stoker.sources.shards.archives import READ, Archives
from stoker.sources.shards.index import Sample


class ShardsPlan(TracedDataset):
    def _first_trace(self) -> Trace:
        if self.dataset.transform is None:
            raise CannotTrace("its samples are bytes, which are collated one by one")
        return trace(self.dataset, self._index_type, _follow)


def _follow(tracer: Calls, dataset: Any) -> Value:
    archives, transform = (tracer.lookups.attribute(dataset, n) for n in ("_archives", "transform"))
    return tracer.call(transform, (tracer.fetch(READ, _ReadSamples(archives)),), {})


class _ReadSamples:
    def __init__(self, archives: Archives) -> None:
        self._archives = archives

    def __call__(self, index: Any) -> Sample:
        return self._archives.read(range(len(self._archives))[index])

    def of_batch(self, batch: SubBatch) -> list[Sample]:
        numbers = batch.indices.tolist()
        if not 0 <= min(numbers) <= max(numbers) < len(self._archives):
            raise FallBack
        return self._archives.read_all(
            numbers, batch.context.fetched.setdefault(self._archives, {})
        )
