"""Workers outlive an epoch with a library that Stoker does not know, while it is unchanged."""

import importlib
import os
import random
import sys

import albumentations as A
import numpy as np
import pytest
from support import Samples, eager_workers

from stoker import DataLoader

FILES = {
    "front/__init__.py": "from front import steps\n",
    "front/steps.py": """
import back
GAIN, TABLE = 0, {"add": [0]}

class Step:
    bias = 0

    def __call__(self):
        return GAIN + TABLE["add"][0] + self.bias + helper()

def helper():
    return back.SETTINGS.level

def by_name(name):
    return getattr(back, name)
""",
    "back.py": "class Settings: pass\nSETTINGS, OTHER = Settings(), 0\nSETTINGS.level = 0\n",
}
EDITS = {
    "a global": lambda steps: setattr(steps, "GAIN", 1),
    "a global's entry": lambda steps: steps.TABLE["add"].insert(0, 1),
    "a class's attribute": lambda steps: setattr(steps.Step, "bias", 1),
    "a function": lambda steps: setattr(steps, "helper", lambda: 1),
    "another library's object": lambda steps: setattr(steps.back.SETTINGS, "level", 1),
}


@pytest.fixture
def steps(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (path := tmp_path / "site-packages" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    yield importlib.import_module("front").steps
    for name in ("front", "front.steps", "back"):
        del sys.modules[name]


def loader_of(step, *args, **options):
    def sample(_):
        result = step(*args, **options)
        return result["image"].max() if options else result, os.getpid(), random.random()

    return DataLoader(Samples(sample, 24), 2)


def values_and_workers(loader):
    values, pids, _ = zip(*loader, strict=True)
    return [
        {int(each) for batch in column for each in batch} - {os.getpid()}
        for column in (values, pids)
    ]


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_to_what_its_code_names_shows_in_the_next_epoch(steps, edit):
    loader = loader_of(steps.Step())
    with eager_workers():
        list(loader)
        assert values_and_workers(loader) == (before := values_and_workers(loader)) and before[1]
        EDITS[edit](steps)
        assert values_and_workers(loader)[0] == {1}


def test_code_that_looks_globals_up_by_name_restarts_the_workers(steps):
    loader = loader_of(steps.by_name, "OTHER")
    with eager_workers():
        list(loader), list(loader)
        steps.back.OTHER = 1
        assert values_and_workers(loader)[0] == {1}


def test_native_code_restarts_the_workers():
    loader = loader_of(importlib.import_module("scipy.special").softmax, 1.0)
    with eager_workers():
        list(loader)
        assert values_and_workers(loader)[1].isdisjoint(values_and_workers(loader)[1])


def test_albumentations_keeps_its_workers_until_it_is_patched(monkeypatch):
    compose = A.Compose([A.RandomResizedCrop((8, 8)), A.Affine(), A.HorizontalFlip(p=1)])
    loader = loader_of(compose, image=np.zeros((20, 20, 3), np.uint8))
    with eager_workers():
        list(loader)
        assert values_and_workers(loader) == (before := values_and_workers(loader)) and before[1]
        monkeypatch.setattr("albucore.functions.hflip_cv2", lambda image: image + 1)
        assert values_and_workers(loader)[0] == {1}
