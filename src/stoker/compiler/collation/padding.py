"""transformers' collators that pad, with each field's numbers packed once for the whole batch."""

import sys
from array import array
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.cache.codec import build, numbers_in
from stoker.compiler.collation.trainer import is_own, without_remover
from stoker.errors import FallBack

_COLLATORS = "transformers.data.data_collator"
_BASE = "transformers.tokenization_utils_base"
_SETTINGS = {"tokenizer", "padding", "max_length", "pad_to_multiple_of", "return_tensors"}
# The attributes that each has besides. With any other, it may do what is not followed here.
_OWN_SETTINGS = {
    "DataCollatorWithPadding": set(),
    "DataCollatorForTokenClassification": {"label_pad_token_id"},
    "DataCollatorForSeq2Seq": {"label_pad_token_id", "model"},
}


class Layout(NamedTuple):
    is_dict: bool  # the Trainer removes columns only from a plain dict
    names: tuple[str, ...]
    packed: frozenset[str] = frozenset()  # these fields are buffers of int32s


# A sample's layout, and then its fields.
Row = tuple[Any, ...]


def is_padding_collator(collate_fn: Any) -> bool:
    collate_fn, module = without_remover(collate_fn)[0], sys.modules.get(_COLLATORS)
    name = type(collate_fn).__name__
    if name not in _OWN_SETTINGS or type(collate_fn) is not getattr(module, name, None):
        return False
    if vars(collate_fn).keys() != _SETTINGS | _OWN_SETTINGS[name]:
        return False
    own = (
        getattr(type(collate_fn), n, type(collate_fn).__call__) for n in ("__call__", "torch_call")
    )
    methods = (getattr(collate_fn.tokenizer, each, None) for each in ("pad", "_pad"))
    functions = (getattr(each, "__func__", None) for each in methods)
    return is_own(module, *own) and is_own(sys.modules[_BASE], *functions)


def as_padded(sample: Any) -> Any:
    """All of a sample that these collators look at. Offsets and words are left out."""
    encoding = sys.modules[_BASE].BatchEncoding
    return encoding(sample.data) if type(sample) is encoding else sample


def row_of(sample: Any) -> Row:
    if type(sample) not in (dict, sys.modules[_BASE].BatchEncoding):
        raise FallBack
    fields = sample if type(sample) is dict else sample.data
    # Only a view of the cache is known to hold int32s.
    if memoryview in map(type, fields.values()):
        raise FallBack
    return _layout(fields is sample, tuple(fields)), *fields.values()


def kept_row(node: Any, data: memoryview) -> Row:
    """Its lists of ints are views of the cache."""
    is_encoding = node[0] == "object" and node[1] == f"{_BASE}:BatchEncoding"
    tag, *parts = node[2][1] if is_encoding else node
    if tag != "dict":
        raise FallBack
    fields = dict(zip(parts[::2], parts[1::2], strict=True))
    packed = {n for n, each in fields.items() if type(each) is list and each[:2] == _INTS}
    values = (
        numbers_in(data, *each[1:]) if name in packed else build(each, data)
        for name, each in fields.items()
    )
    return _layout(not is_encoding, tuple(fields), frozenset(packed)), *values


_INTS = ["numbers", "i"]
# Equal layouts are one object, which is quick to compare.
_layout = lru_cache(maxsize=256)(Layout)


def pad(collate_fn: Any, rows: Sequence[Row]) -> Any:
    """What the collator gives. It raises `FallBack` for a batch or a setting that is unusual."""
    collator, wanted = without_remover(collate_fn)
    columns, packed = _columns(rows, wanted)
    tokenizer = collator.tokenizer
    inputs, side, pad_id = tokenizer.model_input_names, tokenizer.padding_side, _pad_id(tokenizer)
    label = None
    if hasattr(collator, "label_pad_token_id"):
        label = "label" if "label" in columns else "labels"
    is_usual = collator.return_tensors == "pt" and side in ("left", "right")
    has_fields = inputs[0] in columns and (label is None or label in columns)
    if not (is_usual and has_fields and "attention_mask" in inputs):
        raise FallBack
    fills = {inputs[0]: pad_id, "attention_mask": 0, "special_tokens_mask": 1}
    fills["token_type_ids"] = tokenizer.pad_token_type_id
    for name in {*fills, label}.intersection(columns) - packed:
        columns[name] = list(map(_packed, columns[name]))
    labels = columns.pop(label) if label else ()
    lengths = list(map(len, columns[inputs[0]]))
    padding, batch = _Padding(lengths, _width(collator, lengths), side), {}
    for name, column in columns.items():
        batch[name] = padding.apply(column, fills[name]) if name in fills else _unpadded(column)
    if "attention_mask" not in batch:
        ones = _filler(1, padding.width)
        batch["attention_mask"] = padding.apply([ones[:length] for length in lengths], 0)
    if label:
        _add_labels(collator, batch, label, labels, padding)
    for name in () if label else ("label", "label_ids"):
        if name in batch:
            batch["labels"] = batch.pop(name)
    return sys.modules[_BASE].BatchEncoding(batch)


def _columns(rows: Sequence[Row], wanted: Any) -> tuple[dict[Any, Any], frozenset[str]]:
    """The samples' fields by name, and the names of those that are packed in all of them."""
    try:
        layouts, *columns = zip(*rows, strict=True)
    except ValueError:
        raise FallBack from None
    is_dict, names, packed = layouts[0]
    if layouts.count(layouts[0]) != len(layouts):
        if any(each[:2] != (is_dict, names) for each in layouts):
            raise FallBack
        packed = frozenset()
    pairs = zip(names, columns, strict=True)
    return {
        n: column for n, column in pairs if not is_dict or wanted is None or n in wanted
    }, packed


def _pad_id(tokenizer: Any) -> Any:
    if (pad_id := tokenizer.pad_token_id) is None or pad_id < 0:
        raise FallBack
    return pad_id


def _add_labels(collator: Any, batch: Any, name: str, labels: Any, inputs: "_Padding") -> None:
    lengths, is_seq2seq = list(map(len, labels)), hasattr(collator, "model")
    if hasattr(getattr(collator, "model", None), "prepare_decoder_input_ids_from_labels"):
        raise FallBack
    width = _width(collator, lengths) if is_seq2seq else inputs.width
    padded = _Padding(lengths, width, inputs.side).apply(labels, collator.label_pad_token_id)
    batch["labels" if is_seq2seq else name] = padded


def _width(collator: Any, lengths: list[int]) -> int:
    longest, multiple = collator.max_length, collator.pad_to_multiple_of
    multiple = 1 if multiple is None else multiple
    if type(multiple) is not int or multiple < 1:
        raise FallBack
    if collator.padding in (True, "longest") and (longest is None or collator.padding is not True):
        longest = max(lengths)
    elif collator.padding != "max_length" or longest is None:
        raise FallBack
    return int(-(-longest // multiple) * multiple)


class _Padding:
    """Brings buffers of int32s, of these lengths, to one width."""

    def __init__(self, lengths: list[int], width: int, side: str) -> None:
        if not 0 < min(lengths) <= max(lengths) <= width:
            raise FallBack
        self._lengths, self.width, self.side = lengths, width, side
        self._pieces: dict[int, list[Any]] = {}

    def apply(self, column: Sequence[Any], fill: Any) -> torch.Tensor:
        if type(fill) is not int or list(map(len, column)) != self._lengths:
            raise FallBack
        first = int(self.side == "left")
        if (pieces := self._pieces.get(fill)) is None:
            pieces = self._pieces[fill] = [None] * (2 * len(column))
            filler = _filler(fill, self.width)
            pieces[1 - first :: 2] = [filler[length:] for length in self._lengths]
        pieces[first::2] = column
        joined = np.ndarray((len(column), self.width), np.int32, b"".join(pieces))
        return torch.from_numpy(joined.astype(np.int64))


def _filler(fill: int, width: int) -> memoryview:
    return memoryview(_packed([fill]) * width)


def _packed(numbers: Any) -> Any:
    if type(numbers) is memoryview:
        return numbers
    if type(numbers) is not list or set(map(type, numbers)) != {int}:
        raise FallBack
    try:
        return array("i", numbers)
    except OverflowError:
        raise FallBack from None


def _unpadded(values: Sequence[Any]) -> torch.Tensor:
    """A label, or a list of the same length in each sample."""
    kinds = set(map(type, values))
    try:
        if kinds == {int}:
            return torch.from_numpy(np.array(values, np.int64))
        if kinds <= {list, memoryview}:
            values = list(map(list, values))
            kinds = set(map(type, chain.from_iterable(values)))
        if not kinds or not kinds <= {int, float, bool}:
            raise FallBack
        return torch.tensor(values)
    except (ValueError, RuntimeError, OverflowError):
        raise FallBack from None
