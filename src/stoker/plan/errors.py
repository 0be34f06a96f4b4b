"""Adds to an error what torch leaves out: which sample, which file, which field."""

import os
import reprlib
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stoker.errors import add_note


@dataclass(frozen=True)
class Skipped:
    """A sample that `on_error="skip"` dropped."""

    index: Any
    error: str
    file: str | None = None
    position: int = field(default=-1, repr=False)
    crashed: bool = field(default=False, repr=False)

    def __str__(self) -> str:
        return f"{sample_name(self.index, self.file)}: {self.error!r}"


def sample_name(index: Any, file: str | None = None) -> str:
    return f"sample {reprlib.repr(index)}" + (f" (file {file!r})" if file else "")


def name_sample(error: Exception, index: Any, batched: bool) -> None:
    add_note(error, f"Stoker: raised by {sample_name(index, file_behind(error))}.")
    if not batched and isinstance(index, list):
        add_note(
            error,
            "With batch_size=None the Dataset is given each of the sampler's lists as one index. "
            "If it takes one index at a time, pass the sampler as batch_sampler= instead.",
        )


def skipped(error: Exception, index: Any, position: int) -> Skipped:
    return Skipped(index, f"{type(error).__name__}: {error}", file_behind(error), position)


def file_behind(error: BaseException) -> str | None:
    """The file that the failing code was working on, going by its innermost variables."""
    if isinstance(error, OSError) and isinstance(error.filename, (str, os.PathLike)):
        return str(error.filename)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        for value in list(frame.f_locals.values()):
            # The error may have left a path object half made.
            with suppress(Exception):
                if isinstance(value, (str, os.PathLike)) and os.path.isfile(value):
                    return str(value)
    return None


def collation_error(error: Exception, samples: Sequence[Any], indices: Sequence[Any]) -> Exception:
    """The same kind of error, naming the samples and the field that do not stack."""
    try:
        message = _why_no_batch(samples, indices)
    except Exception:
        # Some samples cannot be looked into: a nested tensor has no shape.
        return error
    return _reworded(error, message) if message else error


def _why_no_batch(samples: Sequence[Any], indices: Sequence[Any]) -> str | None:
    for sample, index in zip(samples, indices, strict=False):
        if (place := _find_none(sample, "sample")) is not None:
            fix = 'Return a value, or raise and pass on_error="skip" to drop the sample.'
            return f"{place} is None in {sample_name(index)}. {fix}"
    for sample, index in zip(samples, indices, strict=False):
        if (found := _mismatch(samples[0], sample, "sample")) is not None:
            place, first, other = found
            return (
                f"{place} is {first} in {sample_name(indices[0])} but {other} in "
                f"{sample_name(index)}. Make them alike (resize, crop or pad), or pass a "
                "collate_fn that takes both."
            )
    return None


def _reworded(error: Exception, message: str) -> Exception:
    if type(error) in (RuntimeError, TypeError, ValueError, KeyError, AttributeError):
        return type(error)(f"{message} ({error})")
    add_note(error, message)
    return error


def _fields(sample: Any, place: str) -> dict[str, Any] | None:
    if isinstance(sample, Mapping):
        return {f"{place}[{key!r}]": value for key, value in sample.items()}
    if isinstance(sample, (tuple, list)):
        return {f"{place}[{number}]": value for number, value in enumerate(sample)}
    return None


def _find_none(sample: Any, place: str) -> str | None:
    if sample is None:
        return "The result" if place == "sample" else place
    found = (_find_none(value, name) for name, value in (_fields(sample, place) or {}).items())
    return next(filter(None, found), None)


def _mismatch(first: Any, other: Any, place: str) -> tuple[str, str, str] | None:
    if _description(first) != _description(other):
        return place, _description(first), _description(other)
    others = _fields(other, place) or {}
    found = (_mismatch(v, others[n], n) for n, v in (_fields(first, place) or {}).items())
    return next(filter(None, found), None)


def _description(value: Any) -> str:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return f"a {type(value).__name__} of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a mapping with the keys {sorted(map(repr, value))}".replace('"', "")
    if isinstance(value, (tuple, list)):
        return f"a sequence of {len(value)} items"
    return "a number" if isinstance(value, (int, float, np.number)) else f"a {type(value).__name__}"
