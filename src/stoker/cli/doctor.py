"""`stoker doctor`: runs a script until enough is watched, examines its loader, and ends it."""

import os
import shlex
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from rich.console import Console

from stoker.cli.script import NotAScript, Script
from stoker.compiler.steps import printable
from stoker.doctor.origins.flags import CommandLine
from stoker.doctor.report import Profile
from stoker.imports import after_import

if TYPE_CHECKING:
    from stoker.doctor.measure.watch import Watch

_NO_LOADER = (
    "took no batch from a DataLoader, so there is nothing to report. Only this process is "
    "watched: if the script starts others, use `torchrun OPTIONS -m stoker doctor`, or call "
    "stoker.profile(loader, step) in one of them."
)
_ALL_SKIPPED = "ended within the batches that --skip leaves out. Give --skip a smaller number."


@dataclass(frozen=True)
class DoctorOptions:
    batches: int
    seconds: float
    skip: int
    trial_seconds: float
    sweep: bool
    latency: float
    json: Path | None
    html: Path | None


class _WatchedEnough(SystemExit):
    """Ends the script, even through an `except Exception`."""


def diagnose(script: Script, options: DoctorOptions) -> int:
    """Returns the exit code."""
    run = _DoctorRun(script, options)
    run.warn()
    after_import("torch", run.begin)
    try:
        script.run_here()
    except NotAScript:
        raise
    except KeyboardInterrupt:
        if run.examining:
            raise
        if not run.batches:
            say("Interrupted before the first batch, so there is no report.")
            return 130
        say("Interrupted. Reporting on what was watched; press Ctrl-C again to leave.")
    except SystemExit as exit:
        if exit.code and run.code is not None and not isinstance(exit, _WatchedEnough):
            return exit.code if isinstance(exit.code, int) else 1
        if exit.code and not run.examining:
            if not isinstance(exit.code, int):
                print(exit.code, file=sys.stderr)
            return run.failed(exit.code if isinstance(exit.code, int) else 1, "exited early")
    except BaseException as error:
        _print_scripts_part(error)
        if run.code is None:
            return run.failed(1, f"raised {type(error).__name__}")
        return 1
    return run.finish()


def show(profile: Profile, json: Path | None, html: Path | None) -> None:
    Console().print(profile)
    for path, write in ((json, profile.to_json), (html, profile.to_html)):
        if path:
            write(path)
            say(f"Wrote {path}.")


def say(message: str) -> None:
    print(printable(f"stoker doctor: {message}"), file=sys.stderr, flush=True)


class _DoctorRun:
    def __init__(self, script: Script, options: DoctorOptions) -> None:
        self._script, self._options, self._process = script, options, os.getpid()
        self._watch: Watch | None = None
        # Read now, as Lightning sets these itself for processes that are not watched.
        self._rank, self._ranks = (int(os.environ.get(n) or 0) for n in ("RANK", "WORLD_SIZE"))
        self._target = shlex.join(script.words[: len(script.words) - len(script.arguments)])
        # A script may parse its arguments before it imports torch.
        self._command_line = CommandLine()
        self._command_line.watch_argparse()
        self.examining = False
        self.code: int | None = None

    def warn(self) -> None:
        if not self._rank:
            say(
                f"This runs {self._script.target} for real, and stops it early. Checkpoints, logs "
                "and other outputs of an earlier run get overwritten, as in any run. To keep "
                "them, press Ctrl-C now and give the script another output folder."
            )

    def begin(self) -> None:
        from stoker.doctor.measure.watch import Watch

        options = self._options
        # Ranks must stop at the same batch, or one would wait for another's gradients.
        seconds = float("inf") if self._ranks > 1 else options.seconds
        self._watch = Watch(options.batches, seconds, options.skip, self._stop)
        self._watch.watch_all_loaders(self._command_line)
        self._watch.watch_model()

    def finish(self) -> int:
        if self.code is None and not self.examining:
            self.examining = True
            self.code = 0 if self._rank or os.getpid() != self._process else self._report()
        return 1 if self.code is None else self.code

    @property
    def batches(self) -> int:
        return sum(each.batches for each in self._watch.watched.values()) if self._watch else 0

    def failed(self, code: int, how: str) -> int:
        if self._watch:
            self._watch.close()
        say(
            f"{self._script.target} {how} after {self.batches:,} batches, so there is no report. "
            f"Check that `python {' '.join(self._script.words)}` runs by itself."
        )
        return code

    def _stop(self) -> NoReturn:
        # Before the script unwinds, while its files and its process group still exist.
        code = self.finish()
        if threading.current_thread() is not threading.main_thread():
            # An exception would end only this thread, and leave the loop waiting for it.
            sys.stdout.flush()
            os._exit(code)
        raise _WatchedEnough(code)

    def _report(self) -> int:
        options, profile = self._options, None
        if self._watch:
            from stoker.doctor.examine import TrialOptions, examine

            trials = TrialOptions(
                options.trial_seconds,
                options.sweep,
                options.latency,
                _announce,
                self._target,
                self._ranks,
            )
            profile = examine(self._watch, self._script.target, trials)
        if profile is None:
            skipped = self._watch and self._watch.skip < options.skip
            why = _ALL_SKIPPED if skipped else _NO_LOADER
            say(f"{self._script.target} {why}")
            return 1
        show(profile, options.json, options.html)
        return 0


def _announce(activity: str) -> None:
    say(f"{activity[0].upper()}{activity[1:]} ...")


def _print_scripts_part(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, Script.__module__):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
