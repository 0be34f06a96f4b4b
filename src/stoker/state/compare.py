"""Finds the first difference between two batches: bits, dtypes, shapes, strides and containers."""

import dataclasses
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stoker.state.kinds import Kind, kind_of, slot_names


def difference(got: Any, want: Any, field: str = "batch") -> str | None:
    """Describe where `got` departs from `want`; None if it does not."""
    if type(got) is not type(want):
        return f"{field} is a {type(got).__name__}, not a {type(want).__name__}"
    if isinstance(got, torch.Tensor):
        return _tensor_difference(got, want, field)
    if isinstance(got, np.ndarray) and got.dtype.hasobject:
        return difference(got.tolist(), want.tolist(), field)
    if isinstance(got, (np.ndarray, np.generic)):
        found = _first_of(got, want, field, ("dtype", "shape"))
        return found or (None if got.tobytes() == want.tobytes() else f"{field} has other values")
    if isinstance(got, float):
        is_same = struct.pack("d", got) == struct.pack("d", want)
        return None if is_same else f"{field} is {got!r}, not {want!r}"
    if isinstance(got, Mapping):
        if list(got) != list(want):
            return f"{field} has the keys {list(got)}, not {list(want)}"
        return _first(difference(got[key], want[key], f"{field}[{key!r}]") for key in got)
    if isinstance(got, Sequence) and not isinstance(got, (str, bytes)):
        if len(got) != len(want):
            return f"{field} has {len(got)} items, not {len(want)}"
        return _first(difference(got[i], want[i], f"{field}[{i}]") for i in range(len(got)))
    if dataclasses.is_dataclass(got):
        return _first_of(got, want, field, [each.name for each in dataclasses.fields(got)])
    state = [*slot_names(type(got)), *getattr(got, "__dict__", ())]
    by_identity = type(got).__eq__ is vars(object)["__eq__"]
    by_state = state and (by_identity or kind_of(type(got)) is Kind.PYTHON)
    if by_state and got is not want and not hasattr(got, "tobytes"):
        return _first_of(got, want, field, state)
    return None if got == want else f"{field} is {got!r:.80}, not {want!r:.80}"


def _first(differences: Iterable[str | None]) -> str | None:
    return next(filter(None, differences), None)


def _first_of(got: object, want: object, field: str, names: Iterable[str]) -> str | None:
    return _first(
        difference(getattr(got, n, None), getattr(want, n, None), f"{field}.{n}") for n in names
    )


def _tensor_difference(got: torch.Tensor, want: torch.Tensor, field: str) -> str | None:
    if got.is_nested and want.is_nested:
        return difference(got.unbind(), want.unbind(), field)
    for name in ("dtype", "shape", "device", "layout", "requires_grad"):
        if getattr(got, name) != getattr(want, name):
            return f"{field} has {name} {getattr(got, name)}, not {getattr(want, name)}"
    if got.layout != torch.strided:
        return _tensor_difference(got.to_dense(), want.to_dense(), field)
    if got.stride() != want.stride():
        return f"{field} has strides {got.stride()}, not {want.stride()}"
    unequal = _bytes_of(got) != _bytes_of(want)
    if not unequal.any():
        return None
    flat = int(unequal.to(torch.uint8).argmax()) // got.element_size()
    place = tuple(int(i) for i in np.unravel_index(flat, got.shape))
    return f"{field}{list(place)} is {got[place].item()!r}, not {want[place].item()!r}"


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.int_repr() if tensor.is_quantized else tensor.detach()
    flat = torch.empty(values.numel(), dtype=values.dtype, device=values.device)
    return flat.copy_(values.reshape(-1)).view(torch.uint8)
