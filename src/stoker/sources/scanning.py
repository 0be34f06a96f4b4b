"""What the constructors of `VideoFrames` and `DicomVolumes` share: bad files, labels and progress.

Beside it, `folders.walk` lists a folder, `saved.IndexFolder` keeps indexes between runs, and
`pools.map_with_progress` is the pool with the progress bar.
"""

import os
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from functools import partial
from itertools import islice
from types import MappingProxyType
from typing import Any, ClassVar, Literal, TypeVar

from torch.utils.data import Dataset

from stoker.memory.limits import cores
from stoker.notices import warn
from stoker.sources.labels import Input, labels_of_kept
from stoker.sources.pools import map_with_progress

T = TypeVar("T")
OnError = Literal["raise", "skip"]

_NAMED_IN_WARNINGS = 5


class ScannedDataset(Dataset[Any]):
    """A Dataset of files or folders that its constructor scans. It has `labels` and `skipped`.

    A subclass sets `_NOUN`, defines `_kept_paths`, and calls `_scan` from its constructor:

        inputs = [Input.of(path) for path in arguments.given_paths(studies, "studies")]
        self._studies = self._scan(inputs, partial(scan, names=names), labels, on_error)
    """

    _NOUN: ClassVar[str]  # in the plural, for messages
    # These defaults serve Datasets that version 0.1.0 pickled.
    _inputs: tuple[Input, ...] = ()
    _skipped: tuple[tuple[str, str], ...] = ()

    labels: Any

    @property
    def skipped(self) -> Mapping[str, str]:
        """The paths that `on_error="skip"` left out, each with its cause."""
        own: Mapping[str, str] = vars(self).get("skipped", MappingProxyType(dict(self._skipped)))
        return own

    @skipped.setter
    def skipped(self, value: Any) -> None:
        # A subclass that was written for version 0.1.0 may use the name for its own ends.
        vars(self)["skipped"] = value

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass of the user's may set labels before it calls the constructor.
        if name == "labels" and value is not None and self._is_scanned():
            inputs = self._inputs or tuple(map(Input.of, self._kept_paths()))
            skipped = dict(self._skipped)
            kept = [each for each in inputs if each.path not in skipped]
            # A list may follow what was given, or what is left. Its length tells which.
            if not isinstance(value, Mapping) and isinstance(value, Sized):
                inputs = tuple(kept) if _length(value) == len(kept) else inputs
            value = labels_of_kept(value, inputs, _numbers_kept(inputs, skipped), self._NOUN)
        super().__setattr__(name, value)

    def _is_scanned(self) -> bool:
        try:
            return bool(self._kept_paths())
        except AttributeError:
            return False

    def _kept_paths(self) -> Sequence[str]:
        """The paths that give samples, in order."""
        raise NotImplementedError

    def _scan(
        self,
        inputs: Sequence[Input],
        scan: Callable[[str], T | None],
        labels: Any,
        on_error: OnError,
        *,
        scan_rest: Callable[[list[str]], Sequence[T | Exception]] | None = None,
        unreadable: Mapping[str, Exception] = MappingProxyType({}),
    ) -> tuple[T, ...]:
        """Scan on all cores, set `labels` and `skipped`, and return the good inputs' results.

        Args:
            scan: is called with an absolute path that exists. It calls the input bad by raising a
                `ValueError` or an `OSError` whose message names it. It saves its own index.
            scan_rest: is given the paths for which `scan` returned None, to share out their work
                in its own way. It returns the result or the error of each.
            unreadable: folders that could not be searched for inputs. They count as bad.
        """
        noun = self._NOUN
        if on_error not in ("raise", "skip"):
            raise ValueError(f'on_error should be "raise" or "skip", but got {on_error!r:.80}')
        # Wrong labels should not wait for a long scan. A dict need not cover what will be skipped.
        needed = range(len(inputs) * (on_error == "raise" or not isinstance(labels, Mapping)))
        checked = labels_of_kept(labels, inputs, needed, noun)
        labels = labels if isinstance(labels, Mapping) else checked

        paths = list(dict.fromkeys(each.path for each in inputs))
        attempt = partial(_attempt, scan)
        found = map_with_progress(attempt, paths, f"Indexing {noun}", threads=cores())
        results: dict[str, Any] = dict(zip(paths, found, strict=True))
        if scan_rest and (rest := [path for path in paths if results[path] is None]):
            results.update(zip(rest, scan_rest(rest), strict=True))

        bad = {**unreadable, **{p: e for p, e in results.items() if isinstance(e, Exception)}}
        kept = _numbers_kept(inputs, bad)
        if bad and (on_error == "raise" or not kept):
            raise error_for(bad, noun, may_skip=bool(kept))
        vars(self)["labels"] = labels_of_kept(labels, inputs, kept, noun)
        self._inputs = tuple(inputs)
        self._skipped = tuple((path, str(error)) for path, error in bad.items())
        if bad:
            warn(
                f"Left out {len(bad):,} of the {noun}, which cannot be read: {some_of(bad)}. "
                "dataset.skipped has each with its cause.",
                UserWarning,
            )
        return tuple(results[inputs[number].path] for number in kept)


def some_of(paths: Collection[str]) -> str:
    """The first few, for a warning."""
    more = len(paths) - _NAMED_IN_WARNINGS
    named = ", ".join(map(repr, islice(paths, _NAMED_IN_WARNINGS)))
    return f"{named} and {more:,} more" if more > 0 else named


def _attempt(function: Callable[[str], T], path: str) -> T | Exception:
    if not os.path.exists(path):
        cause = "is a link that leads nowhere" if os.path.islink(path) else "does not exist"
        return FileNotFoundError(f"{path!r} {cause}. Check the path.")
    try:
        return function(path)
    except (ValueError, OSError) as error:
        # Its frames would keep the file's contents alive.
        return error.with_traceback(None)


def _numbers_kept(inputs: Sequence[Input], bad: Collection[str]) -> list[int]:
    return [number for number, each in enumerate(inputs) if each.path not in bad]


def _length(labels: Any) -> int | None:
    return len(labels) if getattr(labels, "ndim", 1) else None


def error_for(bad: Mapping[str, Exception], noun: str, may_skip: bool) -> Exception:
    """One error that names them all."""
    lines = [str(e) if repr(path)[1:-1] in str(e) else f"{path!r}: {e}" for path, e in bad.items()]
    if len(bad) > 1:
        lines = [f"{len(bad):,} of the {noun} cannot be read:", *(f"- {line}" for line in lines)]
    if may_skip:
        lines.append(f'Pass on_error="skip" to leave out such {noun}.')
    kinds = (FileNotFoundError, PermissionError, OSError)
    shared = (kind for kind in kinds if all(isinstance(error, kind) for error in bad.values()))
    return next(shared, ValueError)("\n".join(lines))
