import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import workers_of

from stoker.kernels.native import kernels
from stoker.plan.guard import Guard

# Albumentations would ask the network for its latest version.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("STOKER_TEST_EXAMPLES", 150)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def built_kernels():
    assert kernels.wait(), kernels.failure


@pytest.fixture(autouse=True)
def guard_off(request, monkeypatch):
    """The guard would hide a wrong plan by falling back, so only its own tests have it on."""
    if "guarded" not in request.keywords:
        monkeypatch.setattr(Guard, "is_new", lambda *_: False)
        monkeypatch.setattr(Guard, "is_due", lambda *_: False)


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
