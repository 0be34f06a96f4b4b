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
