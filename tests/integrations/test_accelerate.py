"""Accelerate's own functions keep a Stoker loader, and its samplers are read ahead."""

import copy
import inspect
from itertools import islice

import accelerate
import pytest
import torch
import transformers
from accelerate import Accelerator, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from scripts import TORCHRUN, python, write
from support import Samples, TorchLoader, assert_same, eager_workers, noisy
from torch.utils import data
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

import stoker
from stoker import DataLoader
from stoker.integrations import use_in_trainer
from stoker.order.stateful.budget import SavingBudget


@pytest.fixture
def accelerator():
    return Accelerator(cpu=True)


def doubled(batch):
    return 2 * batch


def test_prepare_keeps_stoker_and_its_arguments(accelerator):
    given = DataLoader(range(20), 4, True, seed=1, batch_transform=doubled, timeout=0, cache=False)
    loader = accelerator.prepare(given)
    assert_same([list(loader), list(loader)], [list(given), list(given)])
    assert (repr(loader.num_workers), loader.cache, loader.stats().epoch) == ("auto", False, 1)
    assert accelerator.prepare(loader) is loader
    assert type(accelerator.prepare(TorchLoader(range(4))).base_dataloader) is TorchLoader


@pytest.mark.parametrize("first", ["stoker.loader", "accelerate"])
def test_either_may_be_imported_first(first, tmp_path):
    source = f"""
        import {first}
        from accelerate import PartialState, skip_first_batches as skip
        from stoker import DataLoader

        PartialState(cpu=True)
        print(list(skip(DataLoader(range(6), 2, batch_transform=lambda x: x.tolist()), 1)))
    """
    write(tmp_path / "train.py", source)
    assert python(tmp_path, "train.py").stdout == "[[2, 3], [4, 5]]\n"


def test_accelerates_functions_keep_their_signatures():
    assert list(inspect.signature(skip_first_batches).parameters) == ["dataloader", "num_batches"]
    assert len(accelerate.skip_first_batches(dataloader=TorchLoader(range(4)), num_batches=1)) == 3


class Counting(data.IterableDataset):
    def __iter__(self):
        return iter(range(20))


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize(
    "arguments", [{"dataset": range(20), "shuffle": True}, {"dataset": Counting()}]
)
def test_skipping_gives_the_rest_of_the_same_epoch(prepared, arguments, accelerator):
    def make():
        loader = DataLoader(**arguments, batch_size=4, seed=3, batch_transform=doubled)
        loader = accelerator.prepare(loader) if prepared else loader
        loader.set_epoch(2)
        return loader

    assert_same(list(skip_first_batches(make(), 2)), list(make())[2:])


def test_shard_is_left_to_accelerate_and_a_loaded_state_is_refused(accelerator):
    with pytest.warns(RuntimeWarning, match="So it has no effect"):
        assert len(list(accelerator.prepare(DataLoader(range(8), 4, shard="even")))) == 2
    with pytest.raises(ValueError, match="under shard="):
        skip_first_batches(DataLoader(range(8), 4, shard="even"), 1)
    (loader := DataLoader(range(8), 4)).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="on the loader that prepare returns"):
        accelerator.prepare(loader)


LENGTHS = [(7 * number) % 11 + 1 for number in range(43)]
SAMPLERS = {
    "shuffled": lambda: {"batch_size": 4, "shuffle": True},
    "dropped": lambda: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "own generator": lambda: {
        "batch_size": 4,
        "shuffle": True,
        "generator": torch.Generator().manual_seed(1),
    },
    "by length": lambda: {"batch_size": 4, "sampler": LengthGroupedSampler(4, lengths=LENGTHS)},
}
WAYS = [
    {"num_processes": 1, "use_seedable_sampler": True},
    {"num_processes": 2},
    {"num_processes": 2, "split_batches": True},
    {"num_processes": 3, "process_index": 2, "even_batches": False, "use_seedable_sampler": True},
]


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("way", WAYS)
def test_auto_reads_ahead_and_the_order_stays_torchs(sampler, way, accelerator):
    def run(cls):
        torch.manual_seed(0)
        given = cls(range(43), **SAMPLERS[sampler]())
        loader = prepare_data_loader(given, **{"process_index": 0, **way})
        seen, generator = [], getattr(loader.get_sampler(), "generator", None)
        # An epoch that breaks off must not have run the sampler to its end.
        for count in (None, 1, len(loader) - 2, len(loader) - 1, None):
            for batch in islice(loader, count):
                if cls is DataLoader and count is None and not seen:
                    run = next(iter(loader._resources.runs))
                    assert len(run.source._cursor.upcoming(10**6)) == max(len(loader) - 3, 0)
                elif cls is DataLoader:
                    for run in loader._resources.runs:
                        run.source._cursor.upcoming(10**6)
                seen.append((batch, torch.rand(()), generator and generator.get_state()))
        return seen, list(skip_first_batches(loader, 1))

    assert_same(run(DataLoader), run(TorchLoader))


def test_workers_are_kept_busy_under_the_trainers_samplers(accelerator):
    rebalanced = BatchRebalanceSampler(
        lengths=LENGTHS, effective_batch_size=4, dp_size=1, grad_accum=1
    )
    for arguments in (SAMPLERS["by length"](), {"batch_sampler": rebalanced}):
        loader = accelerator.prepare(DataLoader(Samples(noisy, 43), seed=0, **arguments))
        rest = skip_first_batches(loader, 1)
        with eager_workers(2):
            batches = iter(rest)
            list(islice(batches, 3))
            (run,) = rest._resources.runs
            assert len(run.source._workers.window.jobs) > 1
        assert not any("sampler" in note for note in rest.explain().notes)


def test_a_subclass_of_their_samplers_is_not_read_ahead():
    class Curriculum(LengthGroupedSampler):
        pass

    loader = DataLoader(range(43), 4, sampler=Curriculum(4, lengths=LENGTHS))
    assert any("sampler" in note for note in loader.explain().notes)


@pytest.mark.parametrize("way", WAYS)
def test_verify_takes_a_prepared_loader_and_leaves_it_as_it_was(way, accelerator):
    def make():
        torch.manual_seed(0)
        given = DataLoader(Samples(noisy), 4, True)
        return prepare_data_loader(given, **{"process_index": 0, **way})

    want, loader = list(make()), make()
    verdict = stoker.verify(loader)
    assert verdict and verdict.batches == len(want)
    assert_same(list(loader), want)
    with pytest.raises(TypeError, match="from stoker import DataLoader"):
        stoker.verify(accelerator.prepare(TorchLoader(range(4))))


def test_set_epoch_holds_before_prepare_after_a_break_and_in_a_copy(accelerator):
    def make(epoch):
        (loader := DataLoader(range(40), 8, True, seed=0)).set_epoch(epoch)
        return loader

    loader = accelerator.prepare(make(3))
    assert_same(next(iter(loader)), next(iter(make(3))))
    for each in (loader, loader, copy.deepcopy(loader)):
        each.set_epoch(0)
        assert_same(next(iter(each)), next(iter(make(0))))
    loader.set_epoch(5)
    assert loader.state_dict()["epoch"] == 5
    assert next(iter(skip_first_batches(loader, 9)), None) is None


@pytest.mark.parametrize("steps", [2, None])
@pytest.mark.parametrize(
    "arguments",
    [
        {"dataset": Samples(noisy)},
        {"dataset": Samples(noisy), "rng": "torch", "num_workers": 2},
        {"dataset": range(24), "rng": "torch"},
    ],
)
def test_a_run_whose_steps_draw_resumes_exactly(arguments, steps, tmp_path):
    def start():
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(DataLoader(**arguments, batch_size=4, shuffle=True))
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    def train(batches):
        return [(batch, torch.rand(())) for batch in batches]

    accelerator, loader = start()
    train(islice(batches := iter(loader), steps))
    accelerator.save_state(tmp_path)
    want = train(batches) + train(loader)
    accelerator, loader = start()
    accelerator.load_state(tmp_path)
    assert_same((train(loader) if steps else []) + train(loader), want)


def test_a_resume_says_so_if_torchs_random_numbers_were_drawn_early(accelerator):
    first, second = (accelerator.prepare(DataLoader(Samples(noisy), 4, rng="torch")) for _ in "ab")
    next(batches := iter(first))
    state, want = first.state_dict(), list(batches)
    with pytest.warns(RuntimeWarning, match="Accelerate had read the next batch"):
        second.load_state_dict(state)
    assert_same(list(second), want)


class Weighty(data.Dataset):
    """Its state takes long to save."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index

    def state_dict(self):
        return {"sum": sum(range(1_000_000))}

    def load_state_dict(self, state):
        pass


def test_a_costly_state_is_saved_at_every_step_only_once_it_is_wanted(accelerator, monkeypatch):
    monkeypatch.setattr(SavingBudget, "allows", lambda _: False)
    first, second = (accelerator.prepare(DataLoader(Weighty(), 4)) for _ in "ab")
    list(islice(batches := iter(first), 3))
    with pytest.warns(RuntimeWarning, match="repeats the last 2 steps"):
        first.state_dict()
    next(batches)
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(batches))


def test_two_ranks_resume_where_they_were(tmp_path):
    source = """
        import torch
        from accelerate import Accelerator
        from accelerate.utils import DataLoaderConfiguration
        from stoker import DataLoader

        def start(dispatches):
            configuration = DataLoaderConfiguration(dispatch_batches=dispatches)
            accelerator = Accelerator(cpu=True, dataloader_config=configuration)
            generator = torch.Generator().manual_seed(1)
            loader = accelerator.prepare(DataLoader(range(38), 2, True, generator=generator))
            accelerator.register_for_checkpointing(loader)
            return accelerator, loader

        for dispatches in (False, True):
            accelerator, loader = start(dispatches)
            batches = iter(loader)
            next(batches), next(batches)
            accelerator.save_state("saved")
            accelerator.wait_for_everyone()
            want = torch.cat([*batches, *loader])
            accelerator, loader = start(dispatches)
            accelerator.load_state("saved")
            assert torch.equal(torch.cat([*loader, *loader]), want)
            accelerator.wait_for_everyone()
        accelerator.end_training()
    """
    write(tmp_path / "train.py", source)
    done = python(tmp_path, *TORCHRUN, "train.py")
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("error")
def test_a_disabled_loader_is_prepared_without_a_warning(accelerator, monkeypatch):
    monkeypatch.setenv("STOKER_DISABLE", "1")
    loader = accelerator.prepare(DataLoader(range(4), 4, batch_transform=doubled))
    assert [batch.tolist() for batch in loader] == [[0, 2, 4, 6]]


class OwnLoader(TorchLoader):
    pass


@pytest.mark.parametrize("prepares", [False, True])
@pytest.mark.parametrize("cls", [TorchLoader, DataLoader, OwnLoader])
def test_a_trainer_that_makes_its_own_loader_gets_the_options_or_a_warning(cls, prepares, tmp_path):
    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            loader = cls(range(4), 4)
            return self.accelerator.prepare(loader) if prepares else loader

    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    trainer = use_in_trainer(Own(torch.nn.Linear(1, 1), arguments), batch_transform=doubled)
    if cls is OwnLoader and not prepares:
        with pytest.warns(RuntimeWarning, match="no effect on the OwnLoader"):
            trainer.get_train_dataloader()
    else:
        assert [batch.tolist() for batch in trainer.get_train_dataloader()] == [[0, 2, 4, 6]]
