"""Writes scripts, and runs them in a Python that can import the tests' modules."""

import os
import subprocess
import sys
import textwrap

ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def python(folder, *arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**ENVIRONMENT, **environment},
        input="typed",
        capture_output=True,
        text=True,
        timeout=150,
    )


def write(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))


# Two ranks, which meet on this machine alone.
TORCHRUN = (
    *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
)
