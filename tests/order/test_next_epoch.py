"""A checkpoint from before or between epochs repeats the next epoch, without `seed=`."""

import pickle
import random
from contextlib import nullcontext
from itertools import islice

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import assert_same, global_states, seed_all
from test_own_state import Resetting
from test_resume import CROPS, NOISY, ORDERS, Lines, stored
from torch.utils import data

from stoker import DataLoader

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class DrawingAsItGoes:
    def __iter__(self):
        for _ in range(23):
            yield (random.randrange(23) + np.random.randint(23) + int(torch.randint(23, ()))) % 23


SEEDLESS = {**ORDERS, "as it goes": lambda: {"batch_size": 4, "sampler": DrawingAsItGoes()}}


def saved_at(moment, loader):
    """A checkpoint, and the batches of the epoch that follows it."""
    if moment != "before any epoch":
        list(loader)
    batches = iter(loader) if moment == "after iter()" else loader
    return stored(loader.state_dict()), list(batches)


@pytest.mark.parametrize("moment", ["before any epoch", "between epochs", "after iter()"])
@pytest.mark.parametrize("order", SEEDLESS)
def test_the_next_epoch_is_repeated_and_the_global_generators_are_left_alone(order, moment):
    def make():
        return DataLoader(NOISY, num_workers=0, **SEEDLESS[order]())

    seed_all()
    state, want = saved_at(moment, make())
    seed_all(7)
    (loader := make()).load_state_dict(state)
    torch.nn.Linear(3, 3), np.random.rand(), random.random()  # a model is built afterwards
    before = global_states()
    assert_same(list(loader), want)
    assert_same(global_states(), before)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(CROPS, 4, True),
        lambda: DataLoader(NOISY, 4, True, num_workers=2),
        lambda: DataLoader(NOISY, 4, True, num_workers=2, persistent_workers=True),
        lambda: DataLoader(NOISY, 4, True, num_workers=2, overlap_epochs=True),
        lambda: DataLoader(Lines(), 4, num_workers=2),
        lambda: DataLoader(data.datapipes.iter.IterableWrapper(range(30)).shuffle(), 4, True),
    ],
)
@pytest.mark.parametrize("moment", ["before any epoch", "between epochs"])
def test_wherever_the_samples_load(make, moment):
    state, want = saved_at(moment, make())
    (loader := make()).load_state_dict(state)
    assert_same(list(loader), want)


def shuffled():
    return DataLoader(NOISY, 4, True, num_workers=0)


def test_it_holds_through_a_spare_iter_a_pickle_and_further_checkpoints():
    state, want = saved_at("between epochs", shuffled())
    (loader := shuffled()).load_state_dict(state)
    assert loader.state_dict() == state
    iter(loader)
    state = loader.state_dict()
    (loader := shuffled()).load_state_dict(state)
    iter(loader)
    first = list(islice(loader, 2))
    state = loader.state_dict()
    (loader := shuffled()).load_state_dict(state)
    assert_same(first + list(loader), want)

    state, want = saved_at("between epochs", DataLoader(range(30), 4, True))
    (loader := DataLoader(range(30), 4, True)).load_state_dict(state)
    assert_same(list(pickle.loads(pickle.dumps(loader))), want)


def test_the_epoch_after_that_has_a_new_order():
    state, want = saved_at("between epochs", loader := DataLoader(range(40), 40, True))
    third = list(loader)
    for _ in range(2):
        loader.load_state_dict(state)
        assert_same(list(loader), want)
        following = list(loader)
        assert not any(torch.equal(*following, *other) for other in (want, third))


@pytest.mark.parametrize("order", ["shuffled", "numpy", "buckets"])
@pytest.mark.parametrize("seed", [5, 7])
def test_a_program_that_reseeds_each_epoch_keeps_its_order(order, seed):
    def make():
        return DataLoader(NOISY, num_workers=0, **ORDERS[order]())

    list(first := make())
    state = first.state_dict()
    seed_all(seed)
    want = list(first), global_states()
    seed_all(7)
    torch.rand(1), np.random.rand(), random.random()
    (second := make()).load_state_dict(state)
    seed_all(seed)
    assert_same((list(second), global_states()), want)


def test_a_program_that_restores_the_generator_first_may_draw_before_the_epoch():
    list(first := shuffled())
    state, generator = first.state_dict(), torch.get_rng_state()
    want = torch.rand(3), list(first), list(first)
    torch.set_rng_state(generator)
    (second := shuffled()).load_state_dict(state)
    assert_same((torch.rand(3), list(second), list(second)), want)


@pytest.mark.parametrize("order", ["shuffled", "as it goes"])
@pytest.mark.parametrize("count", [3, 2_000])
@pytest.mark.parametrize("is_short", [False, True])
def test_a_program_that_restores_the_generators_afterwards_may_draw_too(order, count, is_short):
    def draw(count):
        return torch.rand(count), np.random.rand(count), random.getrandbits(32 * count)

    first, second = (DataLoader(NOISY, num_workers=0, **SEEDLESS[order]()) for _ in range(2))
    seed_all()
    list(first), draw(1 if is_short else 2_000_000)
    state, generators = first.state_dict(), global_states()
    want = draw(count), list(first), list(first)
    seed_all()
    second.load_state_dict(state)
    torch.set_rng_state(generators[0]), np.random.set_state(generators[1])
    random.setstate(generators[2])
    # After a short run, the same state could have been reached without restoring it.
    with pytest.warns(RuntimeWarning, match="if you have restored") if is_short else nullcontext():
        assert_same((draw(count), list(second), list(second)), want)


def test_a_program_may_save_the_generator_later_than_the_loader():
    list(first := shuffled())
    state = first.state_dict()
    list(data.DataLoader(range(4)))  # validation
    generator, want = torch.get_rng_state(), list(first)
    torch.set_rng_state(generator)
    (second := shuffled()).load_state_dict(state)
    with pytest.warns(RuntimeWarning, match="if you have restored"):
        assert_same(list(second), want)


@pytest.mark.parametrize(("number", "repeats"), [(1, True), (2, False)])
def test_set_epoch_keeps_the_order_only_for_the_checkpoints_epoch(number, repeats):
    state, want = saved_at("between epochs", loader := DataLoader(range(40), 40, True))
    loader.load_state_dict(state)
    loader.set_epoch(number)
    assert torch.equal(*loader, *want) == repeats


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": Resetting}])
@pytest.mark.parametrize("step", [4, 6], ids=["after an epoch's last batch", "in mid-epoch"])
def test_lightning_resumes_with_the_order_that_was_due(order, step, tmp_path):
    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.batches = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.batches.append(batch.tolist())
            return self.weight * batch.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(checkpoint=None, **arguments):
        quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
        made = {name: each() if callable(each) else each for name, each in order.items()}
        trainer = lightning.Trainer(max_epochs=2, **quiet, **arguments)
        trainer.fit(model := Recorder(), DataLoader(range(23), 6, **made), ckpt_path=checkpoint)
        return model.batches

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2)
    unbroken = fit(callbacks=saver)
    assert unbroken[:4] != unbroken[4:]
    assert fit(tmp_path / f"step={step}.ckpt", enable_checkpointing=False) == unbroken[step:]
