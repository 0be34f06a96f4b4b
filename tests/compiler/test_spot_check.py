"""The guard, the kernels' cache, and `stoker.verify`."""

import ctypes
import itertools
import types
import warnings

import numpy as np
import pytest
import torch
from support import (
    Samples,
    TorchLoader,
    assert_same,
    epoch,
    global_states,
    is_compiled,
    noisy,
    run_script,
    seed_all,
    vision,
)
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1

import stoker
from stoker import DataLoader
from stoker.kernels import store
from stoker.kernels.native import kernels
from stoker.state.compare import difference


def cifar(*more):
    return vision(datasets.CIFAR10, v1.Compose([v1.RandomCrop(9), v1.ToTensor(), *more]))


def break_kernel(monkeypatch, name, after=0):
    """Make a kernel flip one bit of its output."""
    real, calls = getattr(kernels, name), []

    def wrong(*arguments):
        status = real(*arguments)
        calls.append(name)
        if len(calls) > after:
            ctypes.c_uint8.from_address(arguments[-3]).value ^= 1
        return status

    callback = type(real)(wrong)
    monkeypatch.setattr(kernels, name, callback)
    monkeypatch.setitem(kernels.addresses, name, ctypes.cast(callback, ctypes.c_void_p).value)


@pytest.mark.spot_checked
@pytest.mark.parametrize("name", ["pixels", "gather", "draws"])
def test_a_wrong_kernel_is_caught_before_the_first_batch(name, monkeypatch):
    dataset = cifar()
    # Labels in an array are gathered by a kernel.
    dataset.targets = torch.tensor(dataset.targets)
    want = epoch(DataLoader(dataset, 4, compile=False))
    break_kernel(monkeypatch, name)
    loader = DataLoader(dataset, 4, num_workers=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(epoch(loader), want)
        assert_same(epoch(loader), want)
    assert ["disagree" in str(each.message) for each in caught] == [True]
    assert "gave another result than the library's own" in str(loader.explain())


@pytest.mark.spot_checked
def test_a_kernel_that_goes_wrong_later_is_caught(monkeypatch):
    loader = DataLoader(torch.rand(5000, 3), 1)
    break_kernel(monkeypatch, "gather", after=100)
    with pytest.warns(RuntimeWarning, match="disagree"):
        for _ in range(50):
            if is_compiled(loader):
                list(loader)


@pytest.mark.spot_checked
def test_checks_leave_the_generators_alone_and_do_not_rerun_unknown_steps():
    calls = []
    for dataset in (cifar(), cifar(lambda image: calls.append(1) or image)):
        loader = DataLoader(dataset, 4, num_workers=0, seed=0)
        before = global_states()
        list(loader)
        assert loader._resources.spot_check.checks
        assert_same(global_states(), before)
    assert len(calls) == 24


COLD_START = """
    import torch, stoker, sys
    from stoker.kernels.native import kernels
    rows = torch.rand(50, 3)
    loader = stoker.DataLoader(rows, 10)
    assert torch.equal(torch.cat(list(loader)), rows)
    print(kernels.loaded, "compiling" in str(loader.explain()))
    print(kernels.wait(), "numba" in sys.modules)
    assert torch.equal(torch.cat(list(loader)), rows)
"""


def test_the_plain_path_serves_while_kernels_compile_and_damage_is_repaired(tmp_path):
    def run():
        return run_script(tmp_path, COLD_START, STOKER_CACHE_DIR=str(tmp_path)).split()

    assert run() == ["False", "True", "True", "False"]
    assert run() == ["True", "False", "True", "False"]
    kernel = next(tmp_path.rglob("gather.gather.kernel"))
    kernel.write_bytes(kernel.read_bytes()[:-9])
    assert run() == ["False", "True", "True", "False"]


def test_a_kernel_file_of_another_version_is_not_loaded(tmp_path):
    store.write(tmp_path, "gather", b"code")
    assert store.read(tmp_path, "gather") == b"code"
    file = tmp_path / "gather.kernel"
    file.write_bytes(file.read_bytes().replace(b"kernel 1", b"kernel 2"))
    assert store.read(tmp_path, "gather") is None


def test_a_compiler_that_fails_means_the_plain_path(tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "numba.py").write_text("raise ImportError('no numba today')")
    source = f"import sys; sys.path.insert(1, {str(tmp_path / 'broken')!r})\n"
    source += COLD_START.replace("\n    ", "\n") + "print(loader.explain())"
    assert "no numba today" in run_script(tmp_path, source, STOKER_CACHE_DIR="/proc/nowhere")


@pytest.mark.parametrize(
    ("dataset", "arguments", "said"),
    [
        (torch.rand(24, 3), {"generator": torch.Generator()}, "equal torch's too"),
        (Samples(float), {"num_workers": 2, "persistent_workers": True}, "equal torch's too"),
        (Samples(float), {"executor": "threads", "num_workers": 2}, "equal torch's too"),
        (cifar(), {}, 'With rng="torch" they were compared too'),
        (Samples(noisy), {"seed": 3}, "With seed= the order is Stoker's own"),
    ],
)
def test_verify_passes_and_leaves_no_trace(dataset, arguments, said):
    loader = DataLoader(dataset, 5, True, **arguments)
    seed_all()
    before = [*global_states(), loader.generator and loader.generator.get_state()]
    verdict = stoker.verify(loader)
    assert (bool(verdict), verdict.batches) == (True, 5)
    assert said in str(verdict)
    assert verdict.stoker_seconds > 0 < verdict.torch_seconds
    assert_same([*global_states(), loader.generator and loader.generator.get_state()], before)
    assert loader._schedule.next_epoch == 0


def test_verify_names_the_first_difference(monkeypatch):
    break_kernel(monkeypatch, "gather", after=2)
    verdict = stoker.verify(DataLoader(data.TensorDataset(torch.arange(20)), 4))
    assert not verdict
    assert verdict.difference == "in batch 2, against dataset[i]: batch[0][0] is 9, not 8"


def test_verify_can_stop_early_and_refuses_other_loaders():
    assert stoker.verify(DataLoader(range(100), 2), batches=3).batches == 3
    with pytest.raises(TypeError, match=r"stoker\.DataLoader"):
        stoker.verify(TorchLoader(range(3)))


@pytest.mark.parametrize(
    ("got", "want", "said"),
    [
        (torch.tensor([0.0]), torch.tensor([-0.0]), "batch[0] is 0.0, not -0.0"),
        (torch.ones(2, 3), torch.ones(3, 2).t(), "strides"),
        (torch.ones(1), torch.ones(1).double(), "dtype"),
        ([1], (1,), "is a list, not a tuple"),
        ({"a": 1, "b": 1}, {"b": 1, "a": 1}, "keys"),
        ([np.zeros(2)], [np.ones(2)], "batch[0] has other values"),
        ([1, "x"], [1, "y"], "batch[1] is 'x'"),
        ([1], [1, 2], "1 items, not 2"),
        (0.0, -0.0, "not -0.0"),
    ],
)
def test_the_comparison_sees_every_kind_of_difference(got, want, said):
    assert said in difference(got, want)
    assert difference(got, got) is None


def test_verify_with_a_sampler_that_counts_and_batches_that_are_objects():
    class Counting:
        epoch = 0

        def __iter__(self):
            self.epoch += 1
            return iter(range(self.epoch, 9))

    class Slotted:
        __slots__ = ("inner",)

        def __init__(self, samples):
            self.inner = types.SimpleNamespace(values=torch.tensor(samples))

    loader = DataLoader(Samples(int), 4, sampler=Counting(), collate_fn=Slotted)
    assert stoker.verify(loader)
    assert loader.sampler.epoch == 0
    calls = itertools.count()
    assert "keeps state" in stoker.verify(DataLoader(Samples(lambda i: next(calls)))).difference


@pytest.mark.spot_checked
def test_its_range_in_torchs_profiler_has_the_documented_name():
    loader = DataLoader(torch.utils.data.TensorDataset(torch.rand(8, 2)), 4, num_workers=0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        list(loader)
    assert "stoker.guard" in {event.name for event in profile.events()}
