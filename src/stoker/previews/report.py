"""`stoker.preview`: a loader's first samples, as the model will get them."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from inspect import getattr_static
from numbers import Integral
from pathlib import Path
from typing import Any

from rich.cells import cell_len, set_cell_size
from torch.utils import data

from stoker.compiler.steps import printable
from stoker.previews.batches import Leaf, split_batch, split_sample
from stoker.previews.drawings import drawings_of
from stoker.previews.fields import BatchField, BatchFields, shortened
from stoker.previews.loading import LoaderReader
from stoker.previews.page import HEADERS, fragment, page, table_row
from stoker.previews.scales import normalisations_in

_MOST_SAMPLES = 256
_LABEL_NAME = re.compile(r"^(labels?|targets?|class|y|batch(\[i\])?\[1\](\[i\])?)$", re.IGNORECASE)
_AUDIO_PACKAGES = {"torchaudio", "librosa"}


@dataclass(frozen=True, repr=False)
class Preview:
    """Shows as pictures in a notebook, and prints as a table. It holds none of the batches."""

    _title: str
    _text: str
    _fragment: str

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One page that needs no other file. Returns it, and writes it to `path` if given."""
        text = page(self._title, self._fragment)
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._fragment


def preview(loader: data.DataLoader[Any], samples: int = 16) -> Preview:
    """Show the first `samples` of the loader's next epoch, with each field's shape and range.

    A copy of the loader is run, so the loader and all generators are left unchanged.
    """
    if isinstance(samples, bool) or not isinstance(samples, Integral):
        raise TypeError(f"samples should be an int, but got {samples!r:.60}")
    if not 1 <= samples <= _MOST_SAMPLES:
        raise ValueError(f"samples should be from 1 to {_MOST_SAMPLES}, but got {samples}")
    reader, found = LoaderReader(loader), BatchFields(samples)

    def take(batches: Iterator[Any]) -> None:
        for batch in batches:
            found.add(*_split(reader.loader, batch, found.batches))
            if found.samples == samples:
                break

    reader.read(take)
    fields, notes = list(found.by_name.values()), reader.notes
    uses_audio = bool(reader.reach.packages & _AUDIO_PACKAGES)
    drawings = drawings_of(fields, normalisations_in(reader.reach), uses_audio)
    if found.largest_batch > (size := _batch_size(reader.loader) or found.largest_batch):
        notes.append(
            f"The batch size is {size}, but the batch has {found.largest_batch} entries along its "
            "first axis. Each is shown as a sample."
        )
    if drawings and (labels := _name_classes(reader.loader.dataset, fields)):
        notes.append(f"The names beside {labels.name} are looked up in dataset.classes.")
    if found.left_out:
        notes.append(f"At least {len(found.left_out):,} more fields are left out.")
    title = _title(reader.loader, found)
    lines = [title, *_table(fields), *notes]
    lines += (f"{shortened(each.field.name, 80)}: {each.text}" for each in drawings)
    if drawings:
        lines.append('To see the pictures, call .to_html("preview.html") and open that file.')
    text = "\n".join(map(printable, lines))
    return Preview(title, text, fragment(title, fields, drawings, notes))


def _batch_size(loader: data.DataLoader[Any]) -> int | None:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    size = getattr(sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def _split(loader: data.DataLoader[Any], batch: Any, number: int) -> tuple[int, list[Leaf]]:
    if loader.batch_sampler is None and not isinstance(loader.sampler, data.BatchSampler):
        return split_sample(batch)
    is_changed = getattr(loader, "batch_transform", None) is not None
    is_stacked = loader.collate_fn is data.default_collate and not is_changed
    size = _batch_size(loader)
    if size and type(loader.batch_sampler) is data.BatchSampler:
        # The last batch may be short. Not every sampler has a length.
        with suppress(TypeError):
            size = max(min(size, len(loader.batch_sampler.sampler) - number * size), 1)  # type: ignore[arg-type]
    return split_batch(batch, size, is_stacked)


def _title(loader: data.DataLoader[Any], found: BatchFields) -> str:
    name = type(loader.dataset).__name__
    if not found.batches:
        drops = getattr(loader.batch_sampler, "drop_last", False)
        cause = ", or has too few for one batch, which drop_last=True then drops" * bool(drops)
        return f"The loader of {name} gave no batch: it has no samples{cause}."
    samples = f"{found.samples} sample{'s' * (found.samples > 1)}"
    batches = "batch" if found.batches == 1 else f"{found.batches} batches"
    return f"{samples} of {name}. Shapes and ranges are those of the first {batches}."


def _table(fields: list[BatchField]) -> list[str]:
    rows = [list(map(printable, row)) for row in (HEADERS, *map(table_row, fields))]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows] if fields else []


def _name_classes(dataset: Any, fields: list[BatchField]) -> BatchField | None:
    """Give the field of labels the names in `dataset.classes`, and return it."""
    while isinstance(dataset, data.Subset):
        dataset = dataset.dataset
    classes = getattr_static(dataset, "classes", None)
    if not isinstance(classes, (list, tuple)) or getattr_static(dataset, "target_transform", None):
        return None
    for each in fields:
        labels = each.arrays
        are_numbers = all(a.ndim == 0 and a.dtype.kind in "iu" for a in labels.values())
        are_indices = labels and are_numbers and 0 <= each.low <= each.high < len(classes)
        if are_indices and _LABEL_NAME.match(each.key):
            each.class_names = {n: shortened(str(classes[a]), 40) for n, a in labels.items()}
            return each
    return None
