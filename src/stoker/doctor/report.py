"""The public `Profile`: a diagnosis as text, as HTML and in its JSON format."""

import json
import os
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from stoker.doctor.display.page import fragment, page
from stoker.doctor.display.summary import plain_text, summary
from stoker.doctor.measurements import Diagnosis

FORMAT = 1


@dataclass(frozen=True, repr=False)
class Profile(Diagnosis):
    """Where a training loop's time goes, and what to do about it."""

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Returns the text, and writes it to `path` if one is given."""
        return _written(json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n", path)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One page that needs no other file. Returns it, and writes it to `path` if given."""
        return _written(page(self), path)

    @staticmethod
    def from_json(text: str | bytes) -> "Profile":
        try:
            content = json.loads(text)
        except ValueError as error:
            raise ValueError(f"not a Stoker profile, because it is not JSON: {error}") from None
        version = content.get("format") if isinstance(content, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError('not a Stoker profile: it has no "format" number')
        if version > FORMAT:
            raise ValueError(
                f"this profile has format {version}, and this Stoker reads only up to {FORMAT}. "
                "Upgrade Stoker to read it."
            )
        return _read(Profile, content, "profile")  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return plain_text(self)

    __repr__ = __str__

    def __rich__(self) -> Any:
        return summary(self)

    def _repr_html_(self) -> str:
        return fragment(self)


def _written(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        Path(path).write_text(text, encoding="utf-8")
    return text


def _read(kind: Any, value: object, path: str) -> Any:
    """Build the annotated type from parsed JSON. Keys that it does not know are ignored."""
    if isinstance(kind, UnionType):
        kind = next((each for each in get_args(kind) if type(value) is each), get_args(kind)[0])
    if is_dataclass(kind) and isinstance(value, dict):
        # A key that has a default came later, and earlier profiles lack it.
        names = [
            each.name
            for each in fields(kind)
            if each.name in value or each.default is each.default_factory is MISSING
        ]
        hints = get_type_hints(kind)
        parts = {name: _read(hints[name], value.get(name), f"{path}.{name}") for name in names}
        return kind(**parts)  # type: ignore[operator]
    if get_origin(kind) is list and isinstance(value, list):
        return [_read(get_args(kind)[0], each, f"{path}[{n}]") for n, each in enumerate(value)]
    if type(value) is (get_origin(kind) or kind) or (kind is float and type(value) is int):
        return value
    raise ValueError(f"a damaged profile: {path} should be a {kind.__name__}, not {value!r:.40}")
