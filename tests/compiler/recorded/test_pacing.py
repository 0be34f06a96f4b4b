"""The race between warm samples and plain ones, mostly on made-up times."""

import numpy as np
import pytest
from recording import assert_like_plain, dataset_of
from support import photo_folder
from torchvision import transforms

from stoker import DataLoader
from stoker.compiler.recorded import pacing
from stoker.compiler.recorded.pacing import SampleRace

pytestmark = pytest.mark.budgeted


def race_of(fast, plain, saved=0.0, seed=0):
    """Times vary by half, and the host stalls now and then. Returns it, and its plain samples."""
    race, rng, rounds = SampleRace(), np.random.default_rng(seed), 0
    while not race.is_over:
        noise = rng.lognormal(0, 0.5) * (20 if rng.random() < 0.01 else 1)
        if race.wants_plain:
            race.saw_plain(plain * noise)
            rounds += 1
        else:
            race.saw_fast(fast * noise, saved)
    return race, rounds


@pytest.mark.parametrize("plain", [1e-4, 1e-3, 8e-3])
@pytest.mark.parametrize("share", [0.6, 1.5])
def test_the_slower_path_loses(plain, share):
    lost = [race_of(plain * share, plain, seed=seed)[0].is_lost for seed in range(20)]
    assert lost.count(share > 1) >= 19


def test_a_clear_gain_needs_no_plain_sample():
    race, rounds = race_of(1e-3, 1e-2, saved=9e-3)
    assert (race.is_lost, rounds) == (False, 0)


def test_long_samples_have_a_short_race():
    assert race_of(1.0, 1.0)[1] <= 6


def test_an_empty_batch_is_left_out(monkeypatch):
    monkeypatch.setattr(pacing, "_RACE_AFTER", 0)
    monkeypatch.setattr(pacing, "_CLEARLY", 1e9)
    dataset = dataset_of("return json.loads(str(i))")
    assert_like_plain(dataset, batch_size=1, batch_sampler=[[0, 1], [], [2], [], [3, 4], []])


def test_samples_that_fill_the_cache_are_not_raced_as_warm_ones(tmp_path, monkeypatch):
    raced = []
    monkeypatch.setattr(SampleRace, "saw_fast", lambda _, *times: raced.append(times))
    transform = transforms.Compose([transforms.RandomResizedCrop(96), transforms.ToTensor()])
    dataset = photo_folder(tmp_path, transform)
    loader = DataLoader(dataset, 4, num_workers=0, rng="torch", cache="64MB")
    list(loader)
    assert loader.stats().cache_misses == len(dataset) and not raced
    list(loader)
    assert raced
