"""A test that hangs, however it does, ends the run as a failure."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

HANGS = {
    "joining a thread": "with ThreadPoolExecutor() as pool: pool.submit(forever).result()",
    "in C with the GIL": "for _ in range(2): ctypes.PyDLL(None).pthread_mutex_lock(mutex)",
    "in a teardown": "request.addfinalizer(forever); assert False",
    "beside a fork": "os.fork(); signal.signal(signal.SIGALRM, signal.SIG_IGN); forever()",
    "at exit": "threading.Thread(target=forever, daemon=False).start()",
}
SOURCE = """
import ctypes, os, signal, threading
from concurrent.futures import ThreadPoolExecutor

mutex = ctypes.create_string_buffer(64)
def forever(): threading.Event().wait()
def test_hang(request):
    {}
"""
XDIST = ["-p", "xdist", "--numprocesses=1", "--dist=loadfile", "--max-worker-restart=0"]


@pytest.mark.skipif(sys.platform != "linux", reason="hangs in glibc's way")
@pytest.mark.parametrize("hang", HANGS)
def test_a_hang_fails_the_run_with_its_stack(hang, tmp_path):
    (tmp_path / "test_hang.py").write_text(SOURCE.format(HANGS[hang]))
    plugins = ["-p", "pytest_timeout", "-p", "watchdog", *(XDIST if hang != "at exit" else [])]
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(Path(__file__).parent)}
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "--timeout=2", *plugins],
        cwd=tmp_path,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as run:
        try:
            output = run.communicate(timeout=90)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    assert run.returncode == 1
    assert "most recent call first" in output
    assert 'test_hang.py", line' in output
