"""A warning points at the user's line, and a loader does not repeat it."""

import gc
import inspect
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import Samples, noisy
from torch.utils import data

import stoker
from stoker import DataLoader
from stoker.notices import warn


def skipping():
    return DataLoader(Samples(lambda i: 1 / i), 4, num_workers=0, on_error="skip")


def next_line():
    return __file__, inspect.currentframe().f_back.f_lineno + 1


def places(caught):
    return [(each.filename, each.lineno) for each in caught]


def test_it_points_past_an_installed_library():
    class Batches(data.IterableDataset):
        __iter__ = staticmethod(skipping().__iter__)

    with pytest.warns(RuntimeWarning, match="Skipped") as caught:
        place = next_line()
        list(data.DataLoader(Batches()))
    assert places(caught) == [place]


def test_a_loader_on_a_librarys_thread_warns_once_at_the_main_threads_line():
    loader = DataLoader(Samples(noisy), 4, num_workers=0)
    with pytest.warns(RuntimeWarning, match="another thread") as caught, ThreadPoolExecutor(1) as t:
        for _ in range(3):
            place = next_line()
            t.submit(list, loader).result()
    assert places(caught) == [place]


def test_pythons_filters_apply():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            warn("Something")
        assert len(caught) == 1
        warnings.filterwarnings("error", module=__name__)
        with pytest.raises(RuntimeWarning, match="Something"):
            warn("Something")


def test_it_keeps_no_caller_alive():
    def caller():
        local = Samples(int)
        warn("Something")
        return weakref.ref(local)

    gc.disable()
    try:
        with pytest.warns(RuntimeWarning, match="Something"):
            assert caller()() is None
    finally:
        gc.enable()


def test_all_warnings_go_through_notices():
    source = Path(stoker.__file__).parent
    own = [path for path in source.rglob("*.py") if "warnings.warn" in path.read_text()]
    assert sorted(str(path.relative_to(source)) for path in own) == ["notices.py"]
