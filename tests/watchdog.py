"""Ends a run that pytest-timeout cannot: its signal needs a main thread that is running Python,
and it stops watching once a test has failed, and before the interpreter ends.

faulthandler's own thread needs no GIL. It prints every thread's stack and exits.
"""

import faulthandler
import os
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest

_GRACE = pytest.StashKey[float]()
_ERRORS = pytest.StashKey[int]()


def pytest_configure(config):
    # Now, as tests run with it captured.
    config.stash[_ERRORS] = os.dup(sys.__stderr__.fileno())


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_newgateway(gateway):
    pid = gateway.remote_exec("import os; channel.send(os.getpid())").receive()
    threading.Thread(target=_end_orphans, args=(psutil.Process(pid),), daemon=True).start()


def _end_orphans(runner):
    """xdist does not notice that a runner has died while a fork of it holds its pipe open."""
    family = []
    with suppress(psutil.NoSuchProcess):
        while True:
            latest = runner.children(recursive=True)
            if runner.status() == psutil.STATUS_ZOMBIE:
                break
            family = latest
            time.sleep(0.5)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _exit_after(config, seconds):
    if seconds and not config.getoption("usepdb"):
        faulthandler.dump_traceback_later(seconds, exit=True, file=config.stash[_ERRORS])


@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_timeout_set_timer(item, settings):
    """Returns None, so that pytest-timeout sets its own timer too, and has the first try."""
    grace = item.config.stash[_GRACE] = settings.timeout / 3
    _exit_after(item.config, settings.timeout + grace)


@pytest.hookimpl(trylast=True)
def pytest_exception_interact(node):
    """pytest has just cancelled both timers, and the test's teardown is still to come."""
    _exit_after(node.config, node.config.stash.get(_GRACE, 0))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    """A thread that never ends would keep the interpreter from ending."""
    _exit_after(config, config.stash.get(_GRACE, 0))
