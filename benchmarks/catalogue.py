"""Every workload, by name."""

import warnings

from benchmarks import in_memory, photos, scale, unknown_code

warnings.filterwarnings("ignore", "This DataLoader will create")

WORKLOADS = {**in_memory.WORKLOADS, **unknown_code.WORKLOADS, **photos.WORKLOADS, **scale.WORKLOADS}
