"""Accelerate's own functions keep a Stoker loader, and its samplers are read ahead."""

import inspect
from itertools import islice

import accelerate
import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from scripts import python, write
from support import Samples, TorchLoader, assert_same, eager_workers, noisy
from torch.utils import data
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

import stoker
from stoker import DataLoader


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
