"""What a profile holds. Times are in seconds and shares are from 0 to 1."""

from dataclasses import dataclass, field
from typing import Any

from stoker.doctor.source_lines import SourceLine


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
    place: SourceLine | None
    batch_size: int | None
    num_workers: int | str
    trains: bool  # an optimiser stepped on its batches
    batches: int  # that were watched
    epoch_batches: int | None  # None where neither `len` nor a whole epoch has told
    wait_seconds: float  # for each batch, leaving out an epoch's first
    step_seconds: float
    sprint_step_seconds: float  # when batches come without a pause; see `Watch`
    step_cores: float  # how many the step keeps busy
    first_waits: list[float]  # at the start of each epoch, `iter()` included
    turnover_seconds: float  # what starting and ending an epoch add to it
    epoch_seconds: float  # of `epoch_batches`, or else of `batches`
    wait_share: float  # of an epoch
    timeline: list[Tick]
    role: str | None = None  # "training" or "validation", where the loop has shown which
    loader_class: str = "DataLoader"
    wrapper: str | None = None  # the class that stands between the loader and the loop
    wrapper_seconds: float = 0.0  # its part of `step_seconds`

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
    place: SourceLine | None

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
    """A loader that was really run, against a simulated step."""

    library: str
    arguments: dict[str, Any]  # that differ from the user's
    first_epoch_seconds: float
    epoch_seconds: float  # of later ones
    worker_bytes: int


@dataclass(frozen=True)
class Advice:
    text: str
    place: SourceLine | None
    gain: float  # the watched epoch time over the trial's
    trial: Trial


@dataclass(frozen=True)
class Finding:
    code: str
    text: str
    place: SourceLine | None


@dataclass(frozen=True)
class MemoryUse:
    process_bytes: int
    worker_bytes: int | None  # what they do not share with it
    available_bytes: int


@dataclass(frozen=True)
class Gpu:
    name: str
    busy_share: float | None
    peak_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Diagnosis:
    """The fields of a `Profile`, apart from the methods that show and store them."""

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
    memory: MemoryUse
    gpu: Gpu | None
    notes: list[str]
    trials: list[Trial] = field(default_factory=list)  # the loader as the script has it comes first
    busy_share: float | None = None  # of the cores, that other programs took meanwhile
