"""`stoker run`: this process becomes `python ARGS`, so signals and the exit code need no relay."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass

_OPTIONS = "STOKER_RUN_OPTIONS"
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


@dataclass(frozen=True)
class RunOptions:
    """They reach the script's process, and those that it starts, through the environment."""

    workers: int | str | None = None
    cache: str | None = None
    explain: bool = False
    quiet: bool = False

    @classmethod
    def inherited(cls) -> "RunOptions":
        return cls(**json.loads(os.environ.get(_OPTIONS, "{}")))


def become_python(arguments: list[str], options: RunOptions, rng: str | None) -> int:
    """Returns only on Windows, which cannot replace a process."""
    paths = filter(None, (_BOOT, os.environ.get("PYTHONPATH")))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    environment[_OPTIONS] = json.dumps(asdict(options))
    if rng:
        environment["STOKER_RNG"] = rng
    command = [sys.executable, *_interpreter_options(), *arguments]
    if os.name != "nt":
        os.execve(sys.executable, command, environment)
    with subprocess.Popen(command, env=environment) as child:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    return child.returncode


def _interpreter_options() -> list[str]:
    """Python's own options, such as the -u in `python -u -m stoker`, as torchrun starts it."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and options[-1].startswith("-") and options[-1][-1] in "mc":
        options[-1] = options[-1][:-1]
    return [option for option in options if option != "-"]
