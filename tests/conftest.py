import gc
import multiprocessing
import os
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from ray_cluster import driver, ray_folder  # noqa: F401
from servers import bucket, s3_endpoint, server  # noqa: F401
from support import always, never, workers_of

from stoker import patches
from stoker.compiler.recorded.pacing import Allowance, SampleRace
from stoker.compiler.spot_check import SpotCheck
from stoker.kernels import store
from stoker.kernels.libjpeg import libjpeg_test
from stoker.kernels.native import kernels, photo_kernels
from stoker.plan.budget import Budget
from stoker.plan.race import Race

_MISSING_START_METHODS = {"fork", "forkserver"} - {*multiprocessing.get_all_start_methods()}

# Albumentations would ask the network for its latest version.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

# GitHub sets CI, but has no ../shared, so the tests that need it are skipped there.
if os.environ.get("GITHUB_ACTIONS"):
    os.environ.pop("CI", None)

# A shell ignores Ctrl-C in what it runs in the background, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# From Python 3.14, Linux too starts workers by a fork server. Tests that name no method were
# written for a fork. The scripts that tests run keep Python's own default.
if sys.platform == "linux" and sys.version_info >= (3, 14):
    multiprocessing.set_start_method("fork", force=True)

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("STOKER_TEST_EXAMPLES", 80)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def built_kernels():
    photo_kernels.ready()
    assert kernels.wait(), kernels.failure
    assert photo_kernels.wait(), photo_kernels.failure
    assert not libjpeg_test.failure


@pytest.fixture(autouse=True)
def spot_check_off(request, monkeypatch):
    """The guard would hide a wrong plan by falling back, so only its own tests have it on."""
    if "spot_checked" not in request.keywords:
        monkeypatch.setattr(SpotCheck, "is_new", lambda *_: False)
        monkeypatch.setattr(SpotCheck, "is_due", lambda *_: False)


@pytest.fixture(autouse=True)
def tensor_subclasses_forgotten():
    """MONAI's collate_fn adds its tensor to torch's table of types. Nothing is compiled then."""
    yield
    table = torch.utils.data._utils.collate.default_collate_fn_map
    for cls in set(table) & set(torch.Tensor.__subclasses__()):
        del table[cls]


@pytest.fixture(autouse=True)
def plan_at_any_cost(request, monkeypatch):
    """Tests plan far more often than programs do, and must not be given the plain path for it.

    Nor must they be for a small batch that happens to measure slower.
    """
    if "budgeted" not in request.keywords:
        limits = [(Race, "is_over"), (SampleRace, "saw_fast"), (Allowance, "account")]
        for owner, name in limits:
            monkeypatch.setattr(owner, name, never)
        monkeypatch.setattr(Budget, "allows", always)
        if not hasattr(os, "fork"):
            # Workers that are not forked are sent these.
            seen = patches.patches_seen
            monkeypatch.setattr(
                patches, "patches_seen", lambda: [*seen(), *limits, (Budget, "allows")]
            )


@pytest.fixture(autouse=True)
def quiet_forks(monkeypatch):
    """Python 3.12 warns of any fork beside threads, torch's too, and tests count warnings."""
    if sys.version_info >= (3, 12) and (fork := getattr(os, "fork", None)):

        def quiet_fork():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                return fork()

        monkeypatch.setattr(os, "fork", quiet_fork)


@pytest.fixture
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the files in ../shared/data")
    return folder


@pytest.fixture(autouse=True)
def workers_end_with_their_test():
    yield
    if workers_of():
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory, built_kernels):
    """The disk caches of tests must not be remembered in the real home."""
    home = tmp_path_factory.mktemp("home")
    (home / "kernels").symlink_to(store.folder().parent)
    os.environ["STOKER_CACHE_DIR"] = str(home)


def pytest_runtest_setup(item):
    method = item.callspec.params.get("method") if hasattr(item, "callspec") else None
    if type(method) is str and method in _MISSING_START_METHODS:
        pytest.skip(f"needs {method}")


def pytest_collection_finish():
    """The imports leave millions of objects, which every full collection would visit again."""
    gc.collect()
    gc.freeze()
