"""This process's share of the machine: cgroup limits, CPU affinity and the ranks beside it."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

# Set by torchrun, Open MPI, MPICH and Slurm, in that order.
_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
)


def ranks_on_host() -> int:
    for name in _RANK_COUNTS:
        if (count := os.environ.get(name, "")).isdecimal() and int(count):
            return int(count)
    return 1


def cores(root: Path = Path("/")) -> int:
    """How many cores this rank may keep busy."""
    total = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    quota = math.inf
    for group in _cgroups(root, "cpu"):
        numbers = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(numbers) == 2:
            quota = min(quota, numbers[0] / numbers[1])
    return max(1, round(min(allowed, quota) / ranks_on_host()))


def available_bytes(root: Path = Path("/")) -> int:
    """How much more memory this rank may use."""
    available = int(psutil.virtual_memory().available)
    for group in _cgroups(root, "memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limit:
            available = min(available, limit[0] - max(sum(used) - _reclaimable(group), 0))
    return max(available, 0) // ranks_on_host()


def free_bytes_on(device: Any) -> int | None:
    """How much more a torch device can hold; None if it does not say."""
    import torch

    if device.type == "cpu":
        return available_bytes()
    module: Any = getattr(torch, device.type, None)
    if not hasattr(module, "mem_get_info"):
        return None
    unused = module.memory_reserved(device) - module.memory_allocated(device)
    return int(module.mem_get_info(device)[0] + unused)


def spare_descriptors() -> int:
    """How many more files this process may open."""
    try:
        import resource
    except ImportError:
        return 512
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 16 if limit < 0 else int(limit - psutil.Process().num_fds())


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folder and those above it, for version 1 or 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / controllers
            parts = Path(path).parts[1:]
            yield from (top.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))


def _reclaimable(group: Path) -> int:
    fields = _text(group / "memory.stat").split()
    counts = dict(zip(fields[::2], fields[1::2], strict=False))
    return int(counts.get("total_inactive_file", counts.get("inactive_file", 0)))


def _numbers(path: Path) -> list[int]:
    """A file's numbers; none if it is missing or says that there is no limit ("max", -1)."""
    words = _text(path).split()
    return [int(word) for word in words] if all(map(str.isdecimal, words)) else []


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
