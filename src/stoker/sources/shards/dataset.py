"""`stoker.sources.Shards`. A recorded run follows this file, as it does the user's own code."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import Dataset

from stoker.cache.locations.upcoming import Location
from stoker.compiler.datasets.recognise import register
from stoker.sources.arguments import Path
from stoker.sources.shards.archives import Archives
from stoker.sources.shards.plan import ShardsPlan


class Shards(Dataset[Any]):
    """The samples in tar files of WebDataset's layout, or in zip files, local or remote.

    A sample is a dict of `"__key__"` and the bytes of each of its members, by their suffixes.

    Args:
        paths: a path, a URL, a folder, a glob or a brace pattern, or a list of them.
        transform: called on each sample's dict, to decode it.
    """

    def __init__(
        self,
        paths: Path | Iterable[Path],
        *,
        transform: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform should be a function, but got {transform!r:.80}")
        self.transform, self._archives = transform, Archives(paths)
        self._length = len(self._archives)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        number, length = operator.index(index), self._length
        if not -length <= number < length:
            raise IndexError(f"index {number} is out of range for {length:,} samples")
        sample = self._archives.read(number % length)
        return sample if self.transform is None else self.transform(sample)

    def _stoker_locations(self, index: Any) -> list[Location] | None:
        """What this sample reads, for the loader to read ahead. None if that is not known."""
        if type(self).__getitem__ is not Shards.__getitem__:
            return None
        is_valid = hasattr(type(index), "__index__") and 0 <= index < self._length
        return [self._archives.location(operator.index(index))] if is_valid else []


register(Shards, ShardsPlan)
