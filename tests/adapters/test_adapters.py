"""Each reliance on a library's internals is in `stoker.adapters`, and tests itself."""

import ast
import pkgutil
import random
import re
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import stoker
from stoker import DataLoader, adapters
from stoker.adapters import cpython
from stoker.adapters.pandas import blocks_test
from stoker.adapters.selftest import SELF_TESTS
from stoker.adapters.torch import modes_test
from stoker.kernels import libjpeg, store
from tests.support import assert_same, run_script

for each in pkgutil.iter_modules(adapters.__path__):
    import_module(f"stoker.adapters.{each.name}")

MODULES = {
    "Python": "random",
    "PIL": "PIL.Image",
    "torchvision": "torchvision.transforms.v2",
    "lightning": "lightning.pytorch",
}


def run_again(monkeypatch, self_test):
    monkeypatch.setattr(self_test, "has_run", False)
    monkeypatch.setattr(self_test, "_failure", None)


def global_states():
    return random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()


@pytest.mark.parametrize("self_test", SELF_TESTS, ids=lambda t: f"{t.library}: {t.subject}")
def test_every_self_test_passes_and_draws_nothing(self_test, monkeypatch):
    pytest.importorskip(MODULES.get(self_test.library, self_test.library))
    run_again(monkeypatch, self_test)
    before = global_states()
    assert self_test.failure is None
    assert_same(global_states(), before)


def test_a_failure_means_the_plain_path_and_is_explained(monkeypatch):
    dataset = TensorDataset(torch.rand(20, 3))
    assert "self-test" not in str(DataLoader(dataset, 5).explain())
    run_again(monkeypatch, modes_test)
    with monkeypatch.context() as patch:
        patch.delattr(torch._C, "_len_torch_dispatch_stack")
        loader = DataLoader(dataset, 5)
        explanation, batches = loader.explain(), list(loader)
    assert_same(batches, list(torch.utils.data.DataLoader(dataset, 5)))
    assert not any("compiled" in step.how for step in explanation.steps)
    assert f"torch {torch.__version__} failed Stoker's self-test" in explanation.notes[-1]
    assert "_len_torch_dispatch_stack" in explanation.notes[-1]


def test_the_public_way_gives_the_same_addresses(monkeypatch):
    entries = [object() for _ in range(9)]
    quick = cpython.entry_addresses(entries)
    run_again(monkeypatch, cpython.list_test)
    monkeypatch.setattr(cpython, "_entries_in_memory", lambda _: b"another layout")
    assert cpython.entry_addresses(entries) == quick
    assert "a wrong result" in cpython.list_test.failure


def test_without_another_way_the_error_names_the_library_and_the_fix(monkeypatch):
    pandas = pytest.importorskip("pandas")
    dataset = TensorDataset(torch.rand(20, 3))
    dataset.frame = pandas.DataFrame({"a": [1]})
    run_again(monkeypatch, blocks_test)
    monkeypatch.setattr(pandas.core.internals.BlockManager, "blklocs", None)
    with pytest.raises(RuntimeError, match=f"pandas {pandas.__version__} .*upgrade Stoker"):
        list(DataLoader(dataset, 5))


def test_adapters_import_no_optional_library(tmp_path):
    source = """
        import pkgutil, sys, importlib, stoker.adapters
        for each in pkgutil.iter_modules(stoker.adapters.__path__):
            importlib.import_module(f"stoker.adapters.{each.name}")
        print(*{name.partition(".")[0] for name in sys.modules})
    """
    optional = {"PIL", "datasets", "lightning", "pandas", "pydicom", "ray", "torchvision"}
    assert not optional.intersection(run_script(tmp_path, source).split())


JPEG_EPOCHS = """
    import sys, torch, stoker
    from PIL import Image
    from torchvision import datasets, transforms
    from stoker.kernels import libjpeg

    sys.path.insert(1, {site!r})
    dataset = datasets.ImageFolder({photos!r}, transforms.ToTensor())
    loader = stoker.DataLoader(dataset, 4, cache=False)
    expected = next(iter(torch.utils.data.DataLoader(dataset, 4)))[0]
    libjpeg.photo_kernels.wait()
    assert torch.equal(next(iter(loader))[0], expected)
    binding = libjpeg.binding()
    print("known" if binding.ready() or binding.failure else "pending")
    open({site!r} + "/go", "w").close()
    binding.wait()
    assert torch.equal(next(iter(loader))[0], expected)
    print("native" if libjpeg.decoder_calls() else "Pillow", loader.explain().notes)
"""
# The builder starts only after the first batch, which therefore cannot have waited for it.
HELD_BACK = """
import os, time
open(os.path.dirname(__file__) + "/started", "a").write("x")
while not os.path.exists(os.path.dirname(__file__) + "/go"):
    time.sleep(0.01)
"""
# A function that returns a number in place of a struct's address, as under another ABI.
ANOTHER_ABI = """
from stoker.kernels import layout
layout.JPEG_CALLS = ("getpagesize", *layout.JPEG_CALLS[1:])
"""


@pytest.mark.parametrize(("fault", "said"), [("", "native"), (ANOTHER_ABI, "died of SIGSEGV")])
def test_libjpeg_is_tried_in_another_process_once(tmp_path, fault, said):
    from PIL import Image

    if not libjpeg.binding():
        pytest.skip("Pillow does all decoding on this system")
    site, photos, home = (tmp_path / name for name in ("site", "photos", "home"))
    (photos / "class").mkdir(parents=True)
    for number in range(4):
        Image.new("RGB", (40, 30), (number, 99, 200)).save(photos / "class" / f"{number}.jpg")
    site.mkdir()
    (site / "sitecustomize.py").write_text(HELD_BACK + fault)
    kernels = home / "kernels" / store.folder().name
    shutil.copytree(store.folder(), kernels, ignore=shutil.ignore_patterns("libjpeg-*"))
    source = JPEG_EPOCHS.format(site=str(site), photos=str(photos))
    for verdict in ("pending", "known"):
        output = run_script(tmp_path, source, STOKER_CACHE_DIR=str(home))
        assert output.split()[:2] == [verdict, "Pillow" if fault else "native"]
        assert said in output
    assert (site / "started").read_text() == "x"


# Python documents these, in spite of their underscores.
DOCUMENTED = {"_asdict", "_current_frames", "_exit", "_fields", "_getframe", "_name", "_replace"}
DOCUMENTED |= {"_make", "_value_"}
# Stoker's loader is a subclass of torch's, and stands in for its iterator.
OF_THE_BASE_CLASS = {"_auto_collation", "_dataset_kind", "_get_iterator", "_index_sampler"}
OF_THE_BASE_CLASS |= {"_IterableDataset_len_called", "_iterator", "_reset", "_shutdown_workers"}


def test_no_other_module_uses_a_private_name_of_another_library():
    """A private attribute that Stoker never defines must be somebody else's."""
    root = Path(stoker.__file__).parent
    files = (path for path in root.rglob("*.py") if path.parent.name != "adapters")
    own, used = set(), []
    for path in files:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef):
                own.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                own.add(node.id)
            elif isinstance(node, ast.Attribute):
                if getattr(node.value, "id", None) == "self" or node.attr.startswith("_stoker"):
                    own.add(node.attr)
                used.append((path, node.attr))
            elif isinstance(node, ast.Import):
                used += [(path, each.name) for each in node.names]
            elif isinstance(node, ast.ImportFrom):
                used += [(path, f"{node.module}.{each.name}") for each in node.names]
    allowed = own | DOCUMENTED | OF_THE_BASE_CLASS
    assert not {
        f"{path.relative_to(root)}: {name}"
        for path, name in used
        if re.search(r"(^|\.)_[A-Za-z]", name) and name not in allowed
    }
