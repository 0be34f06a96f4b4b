"""What a profile holds, and its JSON format. Times are in seconds and shares are from 0 to 1."""

import json
import os
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from stoker.doctor.places import Place

FORMAT = 1


@dataclass(frozen=True)
class Tick:
    """One batch on the timeline."""

    epoch: int
    at: float  # since the watch began
    wait: float
    step: float


@dataclass(frozen=True)
class Loop:
    """One loader, as the training loop saw it."""

    library: str  # "torch" or "stoker"
    dataset: str
    place: Place | None
    batch_size: int | None
    num_workers: int | str
    trains: bool  # an optimiser stepped on its batches
    batches: int  # that were watched
    epoch_batches: int | None  # None where neither `len` nor a whole epoch has told
    wait_seconds: float  # a batch, but for an epoch's first
    step_seconds: float
    sprint_step_seconds: float  # when batches come without a pause
    step_cores: float  # how many the step keeps busy
    first_waits: list[float]  # at the start of each epoch, `iter()` included
    turnover_seconds: float  # what starting and ending an epoch add to it
    epoch_seconds: float  # of `epoch_batches`, or else of `batches`
    wait_share: float  # of an epoch
    timeline: list[Tick]

    @property
    def span(self) -> int:
        """The number of batches that epoch times are for."""
        return self.epoch_batches or self.batches


@dataclass(frozen=True)
class Stage:
    name: str
    kind: str  # "reading", "decoding", "transform", "dataset", "collating" or "transfer"
    cpu_seconds: float  # a batch
    blocked_seconds: float
    place: Place | None

    @property
    def seconds(self) -> float:
        return self.cpu_seconds + self.blocked_seconds


@dataclass(frozen=True)
class SlowSample:
    index: str
    file: str | None
    seconds: float


@dataclass(frozen=True)
class Breakdown:
    """One batch, loaded by the Dataset's own code on one thread."""

    stages: list[Stage]
    samples: int  # that were timed
    batch_samples: float
    median_sample_seconds: float
    slowest: list[SlowSample]
    batch_bytes: int

    @property
    def loading(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.kind != "transfer"]

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.loading)

    @property
    def blocked_share(self) -> float:
        return sum(stage.blocked_seconds for stage in self.loading) / (self.seconds or 1)


@dataclass(frozen=True)
class Trial:
    """A loader that was really run, against a stand-in for the step."""

    library: str
    arguments: dict[str, Any]  # that differ from the user's
    first_epoch_seconds: float
    epoch_seconds: float  # of later ones
    worker_bytes: int


@dataclass(frozen=True)
class Advice:
    text: str
    place: Place | None
    gain: float  # the watched epoch time over the trial's
    trial: Trial


@dataclass(frozen=True)
class Finding:
    code: str
    text: str
    place: Place | None


@dataclass(frozen=True)
class Memory:
    process_bytes: int
    worker_bytes: int | None  # what they do not share with it
    available_bytes: int


@dataclass(frozen=True)
class Gpu:
    name: str
    busy_share: float | None
    peak_bytes: int
    total_bytes: int


@dataclass(frozen=True, repr=False)
class Profile:
    """Where a training loop's time goes, and what to do about it."""

    subject: str
    versions: dict[str, str]
    cores: int
    bottleneck: str
    verdict: str
    loop: Loop
    other_loops: list[Loop]
    breakdown: Breakdown | None
    advice: list[Advice]
    findings: list[Finding]
    sweep: list[Trial]
    sweep_latency_seconds: float
    memory: Memory
    gpu: Gpu | None
    notes: list[str]

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Returns the text, and writes it to `path` if one is given."""
        return _written(json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n", path)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One page that needs no other file. Returns it, and writes it to `path` if given."""
        from stoker.doctor.page import page

        return _written(page(self), path)

    @staticmethod
    def from_json(text: str | bytes) -> "Profile":
        try:
            content = json.loads(text)
        except ValueError as error:
            raise ValueError(f"not a Stoker profile, as it is not JSON: {error}") from None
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
        from stoker.doctor.summary import plain_text

        return plain_text(self)

    __repr__ = __str__

    def __rich__(self) -> Any:
        from stoker.doctor.summary import summary

        return summary(self)

    def _repr_html_(self) -> str:
        from stoker.doctor.page import fragment

        return fragment(self)


def _written(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        Path(path).write_text(text, encoding="utf-8")
    return text


def _read(kind: Any, value: Any, path: str) -> Any:
    """Build the annotated type from parsed JSON. Keys that it does not know are ignored."""
    if isinstance(kind, UnionType):
        kind = next((each for each in get_args(kind) if type(value) is each), get_args(kind)[0])
    if is_dataclass(kind) and isinstance(value, dict):
        hints, names = get_type_hints(kind), [each.name for each in fields(kind)]
        parts = (_read(hints[name], value.get(name), f"{path}.{name}") for name in names)
        return kind(*parts)  # type: ignore[operator]
    if get_origin(kind) is list and isinstance(value, list):
        return [_read(get_args(kind)[0], each, f"{path}[{n}]") for n, each in enumerate(value)]
    if type(value) is (get_origin(kind) or kind) or (kind is float and type(value) is int):
        return value
    raise ValueError(f"a damaged profile: {path} should be a {kind.__name__}, not {value!r:.40}")
