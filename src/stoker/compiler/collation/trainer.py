"""What the Trainer's default collator makes of samples, given torch's collation of them."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from stoker.compiler.dataset_plan import TEXT, Column, Schema, columns_of

# The origin of a column of Python lists, which only this collator stacks: torch's transposes them.
LIST = "list"
# A field's name in the sample, and the dtype to convert it to, by its name in the batch.
Fields = dict[str, tuple[str, torch.dtype | None]]
# A collator with any other attribute may have a setting that is not followed here.
_REMOVER_ATTRIBUTES = frozenset(
    ("data_collator", "signature_columns", "logger", "model_name", "description", "message_logged")
)


def converter_for(collate_fn: Any, schema: Schema | None) -> Callable[[Any], Any] | None:
    """Turns a whole batch into what `collate_fn` gives for its samples. None if that is unsure."""
    module = sys.modules.get("transformers.data.data_collator")
    if module is None or type(schema) is not dict:
        return None
    collate_fn, columns = without_remover(collate_fn)
    schema = {name: part for name, part in schema.items() if columns is None or name in columns}
    if type(collate_fn) is module.DefaultDataCollator and is_own(module, type(collate_fn).__call__):
        is_usual = vars(collate_fn) == {"return_tensors": "pt"}
        collate_fn = module.default_data_collator if is_usual else None
    functions = (module.default_data_collator, getattr(module, "torch_default_data_collator", None))
    if collate_fn is not functions[0] or not is_own(module, *functions):
        return None
    fields = _fields(schema, _takes_numpy_labels(module.default_data_collator))
    return fields and partial(_convert, fields)  # type: ignore[return-value]


def without_remover(collate_fn: Any) -> tuple[Any, Any]:
    """The collator inside the Trainer's wrapper, and the columns that it is given; None for all."""
    utilities, cls = sys.modules.get("transformers.trainer_utils"), type(collate_fn)
    if cls is not getattr(utilities, "RemoveColumnsCollator", None):
        return collate_fn, None
    is_stock = is_own(utilities, *map(vars(cls).get, ("__call__", "_remove_columns")))
    if not (is_stock and _REMOVER_ATTRIBUTES.issuperset(vars(collate_fn))):
        return collate_fn, None
    return collate_fn.data_collator, collate_fn.signature_columns


def why_not_stacked(schema: Schema | None) -> str | None:
    if any(column.origin == LIST for column in columns_of(schema)):
        return 'its samples hold lists. Call with_format("torch")'
    return None


def is_own(module: Any, *functions: Any) -> bool:
    """Whether they are all defined in the module's file, and so have not been patched."""
    codes = (getattr(function, "__code__", None) for function in functions)
    return all(code and code.co_filename == module.__file__ for code in codes)


@cache
def _takes_numpy_labels(collate_fn: Any) -> bool:
    """Older versions make floats of NumPy's integers."""
    return bool(collate_fn([{"label": np.int64(1)}])["labels"].dtype == torch.int64)


def _fields(schema: dict[Any, Any], numpy_labels: bool) -> Fields | None:
    if "label_ids" in schema or not all(type(part) is Column for part in schema.values()):
        return None
    fields: Fields = {}
    if label := schema.get("label"):
        is_number = (
            label.origin in ("int", "int64", "float", "tensor", "Tensor") and not label.shape
        )
        if not is_number or label.dtype not in (torch.int64, torch.float32, torch.float64):
            return None
        of_numpy = label.origin == "int64" or (label.origin == "int" and label.of_numpy)
        is_float = label.dtype.is_floating_point or (of_numpy and not numpy_labels)
        fields["labels"] = ("label", torch.float32 if is_float else None)
    for name, column in schema.items():
        if name == "label" or column is TEXT:
            continue
        if column.origin == "float" or (column.origin == LIST and column.dtype.is_floating_point):
            fields[name] = (name, torch.get_default_dtype())
        elif column.origin in ("tensor", "Tensor", "int", "int64", "bool", LIST) or (
            # NumPy's stack keeps the order of the axes in memory.
            column.origin in ("array", "ndarray") and len(column.shape) == 1
        ):
            fields[name] = (name, None)
        else:
            return None
    return fields or None


def _convert(fields: Fields, batch: dict[str, Any]) -> dict[str, Any]:
    return {
        name: batch[source] if dtype is None else batch[source].to(dtype)
        for name, (source, dtype) in fields.items()
    }
