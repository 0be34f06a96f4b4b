import os
import time

import pytest
from support import assert_same, epoch, photo_folder
from torchvision import transforms

from stoker import Cache, DataLoader

# An entry of `photos` takes one block.
BLOCK = 4096


def photos(folder, count=12):
    return photo_folder(
        folder, transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()]), count
    )


def loader_for(dataset, directory, blocks):
    cache = Cache(0, directory, disk="auto" if blocks is None else blocks * BLOCK)
    return DataLoader(dataset, 4, num_workers=0, cache=cache)


def entries(directory):
    return sorted(directory.glob("*/*/??/*"))


def hits_of(loader):
    assert_same(epoch(loader), epoch(DataLoader(loader.dataset, 4, compile=False)))
    return loader.stats().cache_hits


def test_loaders_that_share_a_directory_share_its_limit_and_keep_what_they_use(tmp_path):
    first, second = (loader_for(photos(tmp_path / name), tmp_path / "c", 16) for name in "ab")
    assert [hits_of(each) for each in (first, second) * 3] == [0, 0, 12, 4, 12, 4]
    assert len(entries(tmp_path / "c")) == 16 and "full at 65.5 kB" in str(first.explain())


def test_what_a_run_has_not_used_gives_way_after_an_epoch(tmp_path):
    hits_of(loader_for(photos(tmp_path / "a"), tmp_path / "c", 12))
    loader = loader_for(photos(tmp_path / "b"), tmp_path / "c", 12)
    assert [hits_of(loader) for _ in range(3)] == [0, 0, 12]


def test_what_no_run_has_used_for_a_week_gives_way_at_once(tmp_path):
    hits_of(loader_for(photos(tmp_path / "a"), tmp_path / "c", 12))
    for path in entries(tmp_path / "c")[:5]:
        os.utime(path, (0, time.time() - 8 * 24 * 3600))
    loader = loader_for(photos(tmp_path / "b"), tmp_path / "c", 12)
    assert [hits_of(loader) for _ in range(2)] == [0, 5]


def test_a_directory_over_its_new_limit_is_cut_down_and_other_files_stay(tmp_path):
    dataset = photos(tmp_path / "a")
    hits_of(loader_for(dataset, tmp_path, None))
    assert hits_of(loader_for(dataset, tmp_path, 5)) == len(entries(tmp_path)) == 5


def test_the_loaders_of_one_cache_count_as_one_run(tmp_path):
    hits_of(loader_for(photos(tmp_path / "old"), tmp_path / "c", 16))
    cache, first, second = (
        Cache(0, tmp_path / "c", disk=16 * BLOCK),
        *(photos(tmp_path / n) for n in "ab"),
    )
    loaders = (
        DataLoader(each, 4, num_workers=0, cache=cache)
        for each in (first, first, second, second, first)
    )
    assert list(map(hits_of, loaders)) == [0, 4, 0, 4, 12]


@pytest.mark.parametrize("options", [{"disk": "1GB"}, {"disk": "much", "directory": "c"}])
def test_a_bad_limit_is_refused(options):
    with pytest.raises(ValueError, match="size"):
        Cache(**options)
