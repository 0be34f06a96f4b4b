"""A Hugging Face `datasets.Dataset` of numbers, read in place from its Arrow buffers."""

import sys
import weakref
from collections.abc import Hashable, Sequence
from math import prod
from typing import Any

import numpy as np
import torch

from stoker.adapters.datasets import READING_METHODS, row_numbers, rows_test
from stoker.compiler.batch.context import SubBatch
from stoker.compiler.collation.trainer import LIST, is_own
from stoker.compiler.dataset_plan import Column, DatasetPlan, Indices, Traits
from stoker.errors import FallBack, Unsupported
from stoker.kernels.wrappers import Gather

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
_NUMBERS = {**{name: name for name in _INTEGERS}, "float": "float32", "double": "float64"}
# Any other feature decodes its values.
_PLAIN_FEATURES = ("Value", "ClassLabel")
_LIST_FEATURES = ("List", "LargeList", "Sequence")
_COMPOUND_FEATURES = ("Translation", "TranslationVariableLanguages", "Array2D", "Array3D")

# Arrow's tables never change, so what is found out about one holds for as long as it lives.
_known: dict[int, dict[Any, Any]] = {}


def has_plain_rows(value: Any) -> bool:
    """Whether it is a `datasets.Dataset` whose rows are read with no transform and no decoding."""
    cls = getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", None)
    return type(value) is cls and not _why_not_stock(value) and _is_plain(value.info.features)


def _why_not_stock(dataset: Any) -> str | None:
    module = sys.modules["datasets.arrow_dataset"]
    methods = (getattr(getattr(dataset, name, None), "__func__", None) for name in READING_METHODS)
    if type(dataset) is not module.Dataset or not is_own(module, *methods):
        return "it is a subclass, or is patched"
    options = dataset.format
    if options["type"] not in (None, "torch", "numpy") or options["format_kwargs"]:
        return "it has a transform, or a format with options"
    return None


def _is_plain(feature: Any) -> bool:
    if isinstance(feature, dict):
        return all(map(_is_plain, feature.values()))
    kind = type(feature).__name__
    if kind in _LIST_FEATURES:
        return _is_plain(feature.feature)
    return kind in _PLAIN_FEATURES or kind in _COMPOUND_FEATURES


class Arrow(DatasetPlan):
    """It gathers each column's rows by their addresses."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        if rows_test.failure:
            raise Unsupported(rows_test.failure)
        if why := _why_not_stock(dataset):
            raise Unsupported(why)
        options, rows = dataset.format, row_numbers(dataset)
        form, wanted = options["type"], options["columns"]
        if options["output_all_columns"]:
            raise Unsupported("output_all_columns is set")
        table, features = dataset.data, dataset.info.features
        names = tuple(n for n in table.column_names if n in wanted)
        if not (names and table.num_rows):
            raise Unsupported("it is empty")
        self._fields = [_field(table, name, features[name]) for name in names]
        self._rows = None if rows is None else _field(rows, 0, None)
        self._length, self._count = len(dataset), table.num_rows
        self.schema = {n: field.column(form) for n, field in zip(names, self._fields, strict=True)}
        self.traits = Traits(on_disk=bool(dataset.cache_files), expensive=True)

    def attributes(self) -> list[Any]:
        return [self.dataset]

    def signature(self) -> Hashable:
        return repr(self.schema), *(field.dtype.str for field in self._fields)

    def fill(self, batch: SubBatch, outs: Sequence[torch.Tensor], words: int) -> None:
        rows = batch.indices
        if rows.min() < 0 or rows.max() >= self._length:
            raise FallBack
        if self._rows:
            rows = self._rows.gather(rows).view(np.int64)
            if rows.min() < 0 or rows.max() >= self._count:
                raise FallBack
        for field, out in zip(self._fields, outs, strict=True):
            batch.put(out, torch.from_numpy(field.gather(rows)))


class _Field:
    """A column of numbers, or of lists that all have one length."""

    def __init__(self, chunks: Sequence[Any], is_list: bool, dtype: str) -> None:
        self.dtype = np.dtype(dtype)
        self._chunks = chunks = [chunk for chunk in chunks if len(chunk)]
        self._shape: tuple[int, ...] = (len(chunks[0][0].values or ()),) if is_list else ()
        self._size = self.dtype.itemsize * prod(self._shape)
        self._gather = Gather.by_address(self._size)
        self._starts = np.cumsum([0, *map(len, chunks[:-1])])
        self._addresses = np.array([self._address(chunk, is_list) for chunk in chunks], np.int64)

    def column(self, form: str | None) -> Column:
        is_integer = self.dtype.kind != "f"
        if form is None:
            origin = LIST if self._shape else "int" if is_integer else "float"
            return Column(origin, self._shape, torch.int64 if is_integer else torch.float64)
        if form == "numpy" and not self._shape and self.dtype not in (np.int64, np.float32):
            raise Unsupported(
                f"NumPy's format gives {self.dtype} another type in a batch than alone"
            )
        number = "int" if is_integer else "scalar"
        origin = "tensor" if form == "torch" else "array" if self._shape else number
        return Column(
            origin, self._shape, torch.int64 if is_integer else torch.float32, form == "numpy"
        )

    def gather(self, rows: Indices) -> Any:
        chunks = self._starts.searchsorted(rows, "right") - 1
        places = self._addresses[chunks] + (rows - self._starts[chunks]) * self._size
        out = np.empty((len(rows), *self._shape), self.dtype)
        if not self._gather.into(out, places):
            raise FallBack
        return out

    def _address(self, chunk: Any, is_list: bool) -> int:
        values = chunk.flatten() if is_list else chunk
        if chunk.null_count or values.null_count:
            raise Unsupported("has missing values")
        if is_list and hasattr(chunk, "offsets"):
            lengths = np.diff(chunk.offsets.to_numpy())
            if (lengths != self._shape[0]).any():
                raise Unsupported("has rows of different lengths")
        if not self._size:
            raise Unsupported("is empty")
        return int(values.buffers()[1].address + values.offset * self.dtype.itemsize)


def _field(table: Any, name: Any, feature: Any) -> _Field:
    """Without a feature, it is the column of row numbers that `shuffle` and `select` leave."""
    if id(table) not in _known:
        weakref.finalize(table, _known.pop, id(table)).atexit = False
    known = _known.setdefault(id(table), {})
    kind = type(feature).__name__
    is_list = kind in _LIST_FEATURES
    if feature is not None and type(feature.feature if is_list else feature).__name__ not in (
        _PLAIN_FEATURES
    ):
        raise Unsupported(f"its column {name!r} is not of numbers or flat lists of them")
    if name not in known:
        column = table.column(name)
        stored = str(column.type.value_type if is_list else column.type)
        dtype = stored if feature is None and stored == "uint64" else _NUMBERS.get(stored)
        try:
            if dtype is None:
                raise Unsupported(f"is of {stored}. Drop what the model does not use")
            known[name] = _Field(column.chunks, is_list, dtype)
        except Unsupported as reason:
            known[name] = f"its column {name!r} {reason}"
    if type(known[name]) is str:
        raise Unsupported(known[name])
    return known[name]  # type: ignore[no-any-return]
