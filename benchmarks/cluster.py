"""The `latency` workload on 1, 2 and 4 local Ray nodes: `python -m benchmarks.cluster`.

The nodes share this machine's cores. Each has one actor, which mostly sleeps as on slow storage,
so the figure shows what Stoker's routing and hand-over lose, and nothing of a network.
"""

import argparse
import os
import secrets
import statistics
import sys

import ray
from ray.cluster_utils import Cluster
from xxhash import xxh3_128_hexdigest

import stoker
from benchmarks.harness import Unavailable, drain, scratch
from benchmarks.workloads.unknown_code import SlowFrames, frame_files
from stoker.run.executors.ray.connection import on_loopback
from stoker.state.compare import difference

NODES = (1, 2, 4)
TARGET = 0.8
BATCH_SIZE = 32
# A node takes no TPUs, so that Ray does not ask the cloud about them.
NODE = {"object_store_memory": 600 << 20, "resources": {"TPU": 0}}


def summary(loader):
    """An epoch's bits, without keeping its gigabyte."""
    return [
        (batch.dtype, batch.shape, batch.stride(), xxh3_128_hexdigest(batch.contiguous().numpy()))
        for batch in loader
    ]


def measure(dataset, actors, least_seconds, want):
    """Samples a second after a first epoch, and how that one differs from `want`."""
    loader = stoker.DataLoader(
        dataset, BATCH_SIZE, shuffle=True, seed=0, executor="ray", num_workers=actors
    )
    found, seconds = difference(summary(loader), want), [drain(loader)]
    while sum(seconds) < least_seconds:
        seconds.append(drain(loader))
    loader.close()
    return len(dataset) / statistics.median(seconds), found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=12, help="time whole epochs this long")
    parser.add_argument("--samples", type=int, help="use only this many frames")
    arguments = parser.parse_args()
    try:
        dataset = SlowFrames(frame_files()[: arguments.samples])
    except Unavailable as reason:
        sys.exit(f"The benchmark {reason}.")
    want = summary(
        stoker.DataLoader(dataset, BATCH_SIZE, True, seed=0, compile=False, num_workers=0)
    )

    # The token keeps Ray from writing one to the home folder.
    os.environ.update(RAY_TMPDIR=str(scratch()), RAY_AUTH_TOKEN=secrets.token_hex())
    rates, passed = {}, True
    with on_loopback():
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=0, include_dashboard=False, **NODE)
            ray.init(cluster.address, logging_level="warning")
            print("Nodes  Samples/s  Of linear  Batches")
            for nodes in NODES:
                while len(cluster.worker_nodes) < nodes:
                    cluster.add_node(num_cpus=1, **NODE)
                rates[nodes], found = measure(dataset, nodes, arguments.seconds, want)
                share = rates[nodes] / (nodes * rates[1])
                verdict = found or "equal those of one process"
                print(f"{nodes:5}  {rates[nodes]:9.0f}  {share:9.0%}  {verdict}", flush=True)
                passed &= share >= TARGET and not found
        finally:
            ray.shutdown()
            cluster.shutdown()
    print(f"Target, equal batches at {TARGET:.0%} of linear: {'met' if passed else 'MISSED'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
