"""Accelerate, the Trainer and `datasets`."""

from itertools import islice
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration
from support import (
    Samples,
    TorchLoader,
    assert_like_torch,
    assert_same,
    compiled_epoch,
    epoch,
    noisy,
)
from torch.utils import data
from transformers.trainer_utils import RemoveColumnsCollator

from stoker import DataLoader
from stoker.integrations import prepare, skip_first_batches, use_in_trainer
from stoker.plan.plain import PlainPath

TABLE = data.TensorDataset(torch.rand(40, 3), torch.rand(40, 1))
no_plain_path = mock.patch.object(PlainPath, "run", side_effect=AssertionError("the plain path"))


@pytest.mark.parametrize("seedable", [False, True])
@pytest.mark.parametrize("arguments", [{}, {"num_workers": 2, "prefetch_factor": 3}])
def test_accelerate_gives_torchs_losses_by_the_fast_path(seedable, arguments):
    def losses(cls):
        torch.manual_seed(0)
        configuration = DataLoaderConfiguration(use_seedable_sampler=seedable)
        accelerator = Accelerator(cpu=True, dataloader_config=configuration)
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1))
        optimizer, loader = (
            torch.optim.SGD(model.parameters(), 0.1),
            cls(TABLE, 8, True, **arguments),
        )
        model, optimizer, loader = prepare(accelerator, model, optimizer, loader)
        for _ in range(2):
            for x, y in loader:
                optimizer.zero_grad()
                accelerator.backward(loss := (model(x) - y).square().mean())
                optimizer.step()
                yield loss.item(), accelerator.gradient_state.end_of_dataloader

    with no_plain_path:
        assert list(losses(DataLoader)) == list(losses(TorchLoader))


def test_accelerate_keeps_stokers_arguments_and_its_checkpoints_resume(tmp_path):
    def start():
        accelerator = Accelerator(cpu=True)
        given = DataLoader(
            Samples(noisy), 4, True, seed=2, prefetch_factor=3, batch_transform=tuple
        )
        loader = prepare(accelerator, given)
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader, given

    accelerator, loader, given = start()
    want = [list(given) for _ in range(3)]
    assert_same(list(loader), want[0])
    batches = iter(loader)
    assert_same(list(islice(batches, 2)), want[1][:2])
    accelerator.save_state(tmp_path)
    accelerator, loader, _ = start()
    accelerator.load_state(tmp_path)
    assert_same([list(loader), list(loader)], [want[1][2:], want[2]])


def test_under_accelerate_epochs_that_break_off_still_differ():
    loader = prepare(Accelerator(cpu=True), DataLoader(range(99), 9, True, seed=0))
    firsts = [next(iter(loader)), next(iter(loader)), list(loader)[0], next(iter(loader))]  # noqa: RUF015
    assert len({str(batch) for batch in firsts}) == 4


def test_skipping_batches_keeps_the_fast_path():
    loader = prepare(Accelerator(cpu=True), DataLoader(TABLE, 8, persistent_workers=True))
    with no_plain_path:
        assert_same(list(skip_first_batches(loader, 2)), list(TorchLoader(TABLE, 8))[2:])


def test_accelerate_takes_streams_and_refuses_a_second_sharding():
    stream = datasets.Dataset.from_dict({"x": range(9)}).to_iterable_dataset()
    loader = prepare(Accelerator(cpu=True), DataLoader(stream, 4))
    assert [batch["x"].tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    with pytest.raises(ValueError, match="a second time"):
        prepare(Accelerator(cpu=True), DataLoader(TABLE, shard="even"))


class Encoded(data.Dataset):
    def __init__(self, labels):
        generator = np.random.default_rng(0)
        self.encodings = {"input_ids": generator.integers(0, 50, (24, 6)).tolist()}
        self.labels, self.names = labels, list("abcdefghijklmnopqrstuvwx")
        self.weights, self.sizes = generator.random(24).tolist(), generator.random((24, 2))

    def __len__(self):
        return 24

    def __getitem__(self, i):
        item = {name: torch.tensor(rows[i]) for name, rows in self.encodings.items()}
        item["name"], item["weight"], item["size"] = self.names[i], self.weights[i], self.sizes[i]
        item["label"] = self.labels[i]
        return item


@pytest.mark.spot_checked
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "labels", [[0, 1] * 12, [0.1, 0.7] * 12, np.arange(24), torch.arange(24), torch.rand(24)]
)
def test_the_default_collator_is_compiled(labels):
    default = transformers.default_data_collator
    fewer = RemoveColumnsCollator(transformers.DefaultDataCollator(), ["input_ids", "label"])
    for collate in (default, fewer):
        want = epoch(TorchLoader(Encoded(labels), 5, True, collate_fn=collate))
        assert_same(compiled_epoch(DataLoader(Encoded(labels), 5, True, collate_fn=collate)), want)


@pytest.mark.parametrize(
    "labels", [[True, False] * 12, [0, 0.5] * 12, np.ones((24, 2)), [None] * 24]
)
@pytest.mark.filterwarnings("ignore")
def test_other_labels_are_left_to_the_collator(labels):
    assert_like_torch(Encoded(labels), batch_size=5, collate_fn=transformers.default_data_collator)


@pytest.mark.filterwarnings("ignore")
def test_the_trainer_gives_torchs_losses_by_the_fast_path_and_resumes(tmp_path):
    def train(with_stoker, checkpoint=None):
        transformers.set_seed(0)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        configuration = transformers.BertConfig(vocab_size=50, intermediate_size=8, **sizes)
        arguments = transformers.TrainingArguments(
            tmp_path / str(with_stoker),
            per_device_train_batch_size=8,
            num_train_epochs=2,
            logging_steps=1,
            save_steps=4,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        dataset = Encoded([0, 1] * 12)
        model = transformers.BertForSequenceClassification(configuration)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=dataset, eval_dataset=dataset
        )
        (use_in_trainer(trainer) if with_stoker else trainer).train(checkpoint)
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return losses, trainer.evaluate()["eval_loss"]

    want = train(False)
    assert len(want[0]) == 6
    with no_plain_path:
        assert train(True) == want
        assert train(True, str(tmp_path / "True" / "checkpoint-4")) == want


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}])
def test_a_dataset_of_the_datasets_library_gives_torchs_batches(form, workers, tmp_path):
    columns = {
        "ids": np.arange(120).reshape(30, 4),
        "score": np.linspace(0, 1, 30),
        "text": ["é"] * 30,
    }
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path)
    dataset = datasets.load_from_disk(tmp_path).shuffle(seed=1).with_format(form)
    if form == "numpy":
        dataset = dataset.remove_columns("text")
    assert_like_torch(dataset, batch_size=7, shuffle=True, **workers)


def numbers(path):
    generator, value = np.random.default_rng(0), datasets.Value
    features = {
        "ids": datasets.Sequence(value("int32")),
        "mask": datasets.Sequence(value("uint8"), 2),
        "vector": datasets.Sequence(value("float64")),
        "score": value("float32"),
        "count": value("uint32"),
        "label": datasets.ClassLabel(num_classes=3),
    }
    columns = {
        "ids": generator.integers(-99, 99, (30, 4)),
        "mask": generator.integers(0, 256, (30, 2)),
        "vector": generator.normal(size=(30, 3)),
        "score": [*generator.normal(size=29), float("inf")],
        "count": generator.integers(0, 1 << 32, 30),
        "label": generator.integers(0, 3, 30),
    }
    whole = datasets.Dataset.from_dict(columns, datasets.Features(features))
    whole.save_to_disk(path, num_shards=3)
    return datasets.load_from_disk(path)


VIEWS = {
    "whole": lambda dataset: dataset,
    "shuffled": lambda dataset: dataset.shuffle(seed=1),
    "sliced": lambda dataset: dataset.select(range(7, 26)),
    "some columns": lambda dataset: dataset.with_format(dataset.format["type"], ["score", "ids"]),
    "in torch's wrappers": lambda dataset: data.ConcatDataset(
        [data.Subset(dataset, [9, 2]), dataset]
    ),
}


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
@pytest.mark.parametrize("view", VIEWS)
def test_columns_of_numbers_are_read_in_place(form, view, tmp_path):
    dataset = numbers(tmp_path).with_format(form)
    if form == "numpy":
        assert_like_torch(VIEWS[view](dataset), batch_size=7)
        dataset = dataset.remove_columns("count")
    dataset = VIEWS[view](dataset)
    collate = {"collate_fn": transformers.default_data_collator} if form is None else {}
    want = epoch(TorchLoader(dataset, 7, True, **collate))
    assert_same(compiled_epoch(DataLoader(dataset, 7, True, **collate)), want)
    assert_like_torch(dataset, batch_size=7)


@pytest.mark.parametrize(
    ("values", "why"),
    [
        ([[1], [2], [3, 4], [5, 6]], "different lengths"),
        ([1.0, 2.0, None, 4.0], "missing values"),
        ([True, False, True, True], "is of bool"),
        ([[[1]], [[2]], [[3]], [[4]]], "not of numbers or flat lists"),
    ],
)
def test_other_columns_are_left_to_the_library(values, why):
    dataset = datasets.Dataset.from_dict({"x": values}).with_format("torch")
    assert why in str(DataLoader(dataset, 2).explain())
    assert_like_torch(dataset, batch_size=2)


def test_a_change_of_format_shows():
    dataset = datasets.Dataset.from_dict({"x": [0.1, 0.2], "y": [1, 2]})
    loader = DataLoader(dataset, 2)
    for change in (
        lambda: dataset.set_format("torch", ["x"]),
        lambda: dataset.set_format("torch", dtype=torch.float16),
        lambda: dataset.set_transform(lambda batch: {"z": batch["y"]}),
        dataset.reset_format,
    ):
        change()
        assert_same(list(loader), list(TorchLoader(dataset, 2)))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_of_the_datasets_library_resumes_by_its_own_state(workers):
    def make():
        stream = datasets.Dataset.from_dict({"x": range(40)}).to_iterable_dataset(num_shards=4)
        return DataLoader(stream, 4, num_workers=workers)

    want, first, second = list(make()), make(), make()
    list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert_same([list(second), list(second)], [want[3:], want])
    third = make()
    third.load_state_dict(second.state_dict())
    assert_same(list(third), want)


def test_a_stream_with_a_shuffle_buffer_is_replayed():
    def make():
        stream = datasets.Dataset.from_dict({"x": range(60)}).to_iterable_dataset(num_shards=4)
        return DataLoader(stream.shuffle(seed=0, buffer_size=20).map(dict), 4)

    list(islice(first := make(), 3))
    (second := make()).load_state_dict(first.state_dict())
    with pytest.warns(RuntimeWarning, match="3 batches again"):
        assert_same(list(second), list(make())[3:])
