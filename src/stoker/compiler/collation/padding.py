"""transformers' collators that pad, with each field's numbers packed once for the whole batch."""

import sys
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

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
_FORMAT = attrgetter("format")
Row = Mapping[str, Any]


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


def row_of(node: Any, data: memoryview) -> Any:
    """A kept sample, whose lists of numbers are views of the cache."""
    is_encoding = node[0] == "object" and node[1] == f"{_BASE}:BatchEncoding"
    fields = node[2][1] if is_encoding else node
    if fields[0] != "dict":
        raise FallBack
    row = _EncodingRow() if is_encoding else {}
    for name, field in zip(fields[1::2], fields[2::2], strict=True):
        if type(field) is list:
            field = numbers_in(data, *field[1:]) if field[0] == "numbers" else build(field, data)
        row[name] = field
    return row


class _EncodingRow(dict[str, Any]):
    """The Trainer removes columns only from a plain dict."""


def pad(collate_fn: Any, rows: Sequence[Row]) -> Any:
    """What the collator gives. It raises `FallBack` for a batch or a setting that is unusual."""
    collator, columns = without_remover(collate_fn)
    kind, tokenizer, encoding = (
        type(collator).__name__,
        collator.tokenizer,
        sys.modules[_BASE].BatchEncoding,
    )
    kinds = set(map(type, rows))
    if len(kinds) > 1 or not kinds <= {dict, _EncodingRow, encoding}:
        raise FallBack
    rows = [row.data for row in rows] if encoding in kinds else rows  # type: ignore[attr-defined]
    names = list(rows[0])
    if set(map(tuple, rows)) != {tuple(names)} or collator.return_tensors != "pt":
        raise FallBack
    names = [n for n in names if columns is None or dict not in kinds or n in columns]
    main, inputs = tokenizer.model_input_names[0], tokenizer.model_input_names
    label = None if kind == "DataCollatorWithPadding" else "label" if "label" in names else "labels"
    if main not in names or "attention_mask" not in inputs or (label and label not in names):
        raise FallBack
    fills = {main: tokenizer.pad_token_id, "attention_mask": 0, "special_tokens_mask": 1}
    fills["token_type_ids"] = tokenizer.pad_token_type_id
    side, lengths = tokenizer.padding_side, _lengths(rows, main)
    if fills[main] is None or fills[main] < 0 or side not in ("left", "right"):
        raise FallBack
    filled, batch = _places(lengths, _width(collator, lengths), side), {}
    for name in (name for name in names if name != label):
        if name not in fills:
            batch[name] = _unpadded([row[name] for row in rows])
        elif _lengths(rows, name) == lengths:
            batch[name] = _padded(rows, name, filled, fills[name])
        else:
            raise FallBack
    batch.setdefault("attention_mask", torch.from_numpy(filled.astype(np.int64)))
    if label:
        _add_labels(collator, batch, rows, label, filled.shape[1], side)
    else:
        for name in ("label", "label_ids"):
            if name in batch:
                batch["labels"] = batch.pop(name)
    return encoding(batch)


def _add_labels(collator: Any, batch: Any, rows: Any, name: str, width: int, side: str) -> None:
    lengths, is_seq2seq = _lengths(rows, name), hasattr(collator, "model")
    if hasattr(getattr(collator, "model", None), "prepare_decoder_input_ids_from_labels"):
        raise FallBack
    filled = _places(lengths, _width(collator, lengths) if is_seq2seq else width, side)
    batch["labels" if is_seq2seq else name] = _padded(
        rows, name, filled, collator.label_pad_token_id
    )


def _lengths(rows: Sequence[Row], name: str) -> list[int]:
    values = list(map(itemgetter(name), rows))
    if not {list, memoryview}.issuperset(map(type, values)):
        raise FallBack
    return list(map(len, values))


def _width(collator: Any, lengths: list[int]) -> int:
    longest, multiple = collator.max_length, collator.pad_to_multiple_of or 1
    if collator.padding in (True, "longest") and (longest is None or collator.padding is not True):
        longest = max(lengths)
    elif collator.padding != "max_length" or longest is None:
        raise FallBack
    return int(-(-longest // multiple) * multiple)


def _places(lengths: list[int], width: int, side: str) -> Any:
    """Which places of the batch are not padding."""
    if not 0 < min(lengths) <= max(lengths) <= width:
        raise FallBack
    filled = np.arange(width) < np.array(lengths)[:, None]
    return filled if side == "right" else filled[:, ::-1].copy()


def _padded(rows: Sequence[Row], name: str, filled: Any, fill: Any) -> torch.Tensor:
    values = list(map(itemgetter(name), rows))
    if type(fill) is not int:
        raise FallBack
    if set(map(type, values)) == {memoryview} and set(map(_FORMAT, values)) == {"i"}:
        flat = np.frombuffer(b"".join(values), np.int32)
    elif set(map(type, numbers := list(chain.from_iterable(values)))) == {int}:
        try:
            flat = np.array(numbers, np.int64)
        except OverflowError:
            raise FallBack from None
    else:
        raise FallBack
    out = np.full(filled.shape, fill, np.int64)
    out[filled] = flat
    return torch.from_numpy(out)


def _unpadded(values: list[Any]) -> torch.Tensor:
    """A label, or a list of the same length in each sample."""
    values = [each.tolist() if type(each) is memoryview else each for each in values]
    numbers = chain.from_iterable(values) if set(map(type, values)) == {list} else values
    if not (kinds := set(map(type, numbers))) or not kinds <= {int, float, bool}:
        raise FallBack
    try:
        return torch.tensor(values)
    except (ValueError, RuntimeError, OverflowError):
        raise FallBack from None
