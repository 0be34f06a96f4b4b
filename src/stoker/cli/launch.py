"""`stoker run`: this process becomes `python ARGS`, so signals and the exit code need no relay."""

import os
import signal
import subprocess
import sys

QUIET = "STOKER_RUN_QUIET"
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


def become_python(arguments: list[str], quiet: bool) -> int:
    """Returns only on Windows, which cannot replace a process."""
    paths = filter(None, (_BOOT, os.environ.get("PYTHONPATH")))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    if quiet:
        environment[QUIET] = "1"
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
