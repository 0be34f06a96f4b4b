"""The marker that tests and benchmarks put on unknown code does keep every fast path out."""

import pytest
import support
import torch
from support import TorchLoader, assert_same, epoch, runs_compiled

from benchmarks.workloads import unknown_code
from stoker import DataLoader

TABLE = torch.arange(48.0).view(12, 4)


def rows(on_getitem=lambda function: function, on_helper=lambda function: function):
    @on_helper
    def double(row):
        return row * 2

    class Rows:
        def __len__(self):
            return len(TABLE)

        @on_getitem
        def __getitem__(self, index):
            return double(TABLE[index])

    return Rows()


def test_without_the_marker_it_compiles():
    assert runs_compiled(DataLoader(rows(), 4, num_workers=0))


@pytest.mark.parametrize("place", ["on_getitem", "on_helper"])
@pytest.mark.parametrize("module", [support, unknown_code], ids=["tests", "benchmarks"])
def test_marked_code_runs_once_for_each_sample_of_each_epoch(module, place):
    dataset, calls = rows(**{place: module.opaque}), []
    loader = DataLoader(dataset, 4, num_workers=0)
    steps = loader.explain().steps
    assert ("opaque", "as it is, per sample") in [(step.kind, step.how) for step in steps]
    want = epoch(TorchLoader(dataset, 4))
    # Counted from outside, as a counter inside would itself keep the code from compiling.
    with support.on_each_call(lambda frame: calls.append(frame.f_code.co_name)):
        got = [epoch(loader) for _ in range(3)]
    assert_same(got, [want] * 3)
    assert calls.count("double") == 3 * len(dataset)
