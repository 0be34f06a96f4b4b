"""Every workload, by name."""

import warnings

from benchmarks.workloads import (
    dicom,
    gpu,
    in_memory,
    overheads,
    own_classes,
    photos,
    recipes,
    recorded,
    remote,
    scale,
    stacks,
    unknown_code,
    video,
)

warnings.filterwarnings("ignore", "This DataLoader will create")

GROUPS = (
    in_memory,
    unknown_code,
    photos,
    own_classes,
    recipes,
    recorded,
    video,
    dicom,
    remote,
    scale,
    stacks,
    overheads,
    gpu,
)
NAMED = {name: make for group in GROUPS for name, make in group.WORKLOADS.items()}
WORKLOADS = {**NAMED, **own_classes.EXHIBITS}
