"""Every workload, by name."""

import warnings

from benchmarks import in_memory, scale, unknown_code

warnings.filterwarnings("ignore", "This DataLoader will create")

WORKLOADS = {**in_memory.WORKLOADS, **unknown_code.WORKLOADS, **scale.WORKLOADS}
