"""`python -m benchmarks.shard_index`: the time and memory to index up to a million members."""

import json
import multiprocessing
import os
import subprocess
import sys
import tarfile
import zipfile

from benchmarks.harness import scratch

COUNTS = (100_000, 1_000_000)
# Ten times the members may take this many times as much.
MOST_GROWTH = 13
MEASURE = """
import json, resource, sys, time
import psutil
from stoker.sources import Shards

before, began = psutil.Process().memory_info().rss, time.perf_counter()
Shards(sys.argv[1])
first, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
Shards(sys.argv[1])
print(json.dumps([first - began, peak - before, time.perf_counter() - first]))
"""


def write(path, count):
    names = (f"{number // 2:09}.{('jpg', 'cls')[number % 2]}" for number in range(count))
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name in names:
                archive.writestr(name, b"1")
        return
    with open(path, "wb") as file:
        for name in names:
            info, info.size = tarfile.TarInfo(name), 1
            file.write(info.tobuf(tarfile.GNU_FORMAT) + b"1".ljust(tarfile.BLOCKSIZE, b"\0"))
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def measure(kind, count):
    """In a new process: the seconds, the most bytes added, and the seconds with a saved index."""
    home, path = scratch() / f"{kind}-{count}", scratch() / f"{count}.{kind}"
    # In a process of its own too, as a child's peak memory begins at its parent's.
    (writer := multiprocessing.Process(target=write, args=(path, count))).start()
    writer.join()
    environment = {**os.environ, "STOKER_CACHE_DIR": str(home)}
    command = [sys.executable, "-c", MEASURE, path]
    done = subprocess.run(command, env=environment, capture_output=True, check=True)
    seconds, peak, again = json.loads(done.stdout)
    size = sum(each.stat().st_size for each in home.rglob("*.npz"))
    print(
        f"{kind}, {count:9,} members: {seconds:5.1f} s, {peak / 1e6:4.0f} MB at the peak; "
        f"an index of {size / 1e6:4.1f} MB, which opens in {again * 1e3:.0f} ms"
    )
    path.unlink()
    return seconds, peak


if __name__ == "__main__":
    growths = []
    for kind in ("tar", "zip"):
        small, large = (measure(kind, count) for count in COUNTS)
        growths += [after / before for before, after in zip(small, large, strict=True)]
    sys.exit(max(growths) > MOST_GROWTH)
