"""Lets the ranks of a job on one host, or the actors on one node, open the same nameless memory."""

import os
import sys
import tempfile
from contextlib import suppress

from xxhash import xxh3_64_hexdigest

from stoker.memory.arena import SharedMapping, nameless_file
from stoker.memory.ranks import is_spawned_rank, ranks_on_host

# What tells one job from another under torchrun, Lightning, Slurm and MPI.
_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "PMIX_NAMESPACE")

_group: list[str] = []


def share_within(group: str) -> None:
    """From now on, share with the processes on this host that name this group, not with ranks."""
    _group[:] = [group]


def job_mapping(size: int, purpose: str) -> SharedMapping | None:
    """The mapping that another rank has for `purpose`, or a new one that they will find.

    None if this process is the only rank, or the ranks cannot find each other.
    """
    # mp.spawn's first rank may be here before the others have started.
    named = [*_group] or ([f"spawned by {os.getppid()}"] if is_spawned_rank() else [])
    job = named or [os.environ.get(name, "") for name in _JOB]
    if sys.platform != "linux" or not (named or ranks_on_host() > 1) or not any(job):
        return None
    import fcntl

    label = f"stoker-{xxh3_64_hexdigest(ascii((os.getuid(), job, size, purpose)).encode())}"
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    path = os.path.join(tempfile.gettempdir(), label)
    # The file lists the descriptors by which ranks hold the memory, so that others can open it.
    with suppress(OSError), open(os.open(path, flags, 0o600), "r+") as registry:
        if os.fstat(registry.fileno()).st_uid != os.getuid():
            return None
        fcntl.flock(registry, fcntl.LOCK_EX)
        holders = [each for each in registry.read().split() if _holds(each, label)]
        descriptor = os.open(holders[0], os.O_RDWR) if holders else nameless_file(label)
        os.ftruncate(descriptor, size)
        registry.seek(0)
        registry.truncate()
        print(*holders, f"/proc/{os.getpid()}/fd/{descriptor}", file=registry, flush=True)
        return SharedMapping(size, descriptor)
    return None


def _holds(link: str, label: str) -> bool:
    try:
        return os.readlink(link).startswith(f"/memfd:{label} ")
    except OSError:
        return False
