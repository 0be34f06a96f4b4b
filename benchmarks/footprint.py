"""Start-up time and peak memory, each measured in a new process.

`python -m benchmarks.footprint WORKLOAD CONTENDER` is that process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil


def family_memory(process):
    """The PSS of a process and its descendants; their RSS where the system has no PSS."""
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                memory = each.memory_full_info()
                total += getattr(memory, "pss", memory.rss)
    return total


def footprint(workload, name, empty_cache=False):
    """Seconds to the first batch, and the most memory that two epochs add to the Dataset's."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, **({"STOKER_CACHE_DIR": folder} if empty_cache else {})}
        command = [sys.executable, "-m", "benchmarks.footprint", workload, name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with psutil.Popen(command, env=environment, text=True, **pipes) as child:
            child.stdout.readline()
            before = peak = family_memory(child)
            print(file=child.stdin, flush=True)
            # Reading a process's memory map slows it, so that waits until the first batch is timed.
            first_batch = json.loads(child.stdout.readline())
            while child.poll() is None:
                peak = max(peak, family_memory(child))
                time.sleep(0.02)
    return {"first_batch_seconds": first_batch, "added_bytes": peak - before}


def main(workload, name):
    from benchmarks.catalogue import WORKLOADS

    built = WORKLOADS[workload]()
    make = next(each.make for each in built.contenders if each.name == name)
    print("ready", flush=True)
    input()
    began = time.perf_counter()
    loader = make()
    batches = iter(loader)
    next(batches)
    print(time.perf_counter() - began, flush=True)
    for epoch in (batches, loader):
        for _batch in epoch:
            pass
    time.sleep(0.2)


if __name__ == "__main__":
    main(*sys.argv[1:])
