import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from models import Regressor
from support import Samples, TorchLoader, is_compiled
from torch.utils import data

from stoker import DataLoader

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("arguments", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_lightning_trains_and_predicts_as_with_torchs_loader(arguments, monkeypatch):
    monkeypatch.setenv("PL_SEED_WORKERS", "1")
    table = data.TensorDataset(torch.rand(40, 3), torch.rand(40, 1))

    def run(loader_class, dataset):
        lightning.seed_everything(0, workers=True)
        model = Regressor()
        trainer = lightning.Trainer(max_epochs=2, enable_checkpointing=False, **QUIET)
        trainer.fit(model, loader_class(dataset, 8, True, **arguments))
        if loader_class is DataLoader:
            assert is_compiled(trainer.train_dataloader) == (dataset is table)
        predictions = trainer.predict(model, loader_class(dataset, 8, **arguments))
        return model.losses, torch.cat(predictions).tolist()

    for dataset in (table, Samples(table.__getitem__, 40)):
        assert run(DataLoader, dataset) == run(TorchLoader, dataset)


class Recorder(lightning.LightningModule):
    def __init__(self, make):
        super().__init__()
        self.weight, self.batches, self.make = torch.nn.Parameter(torch.ones(())), [], make

    def train_dataloader(self):
        return self.make()

    def val_dataloader(self):
        return DataLoader(range(2))

    def training_step(self, batch):
        self.batches.append(batch.tolist())
        return self.weight * batch.sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Numbers(data.IterableDataset):
    def __iter__(self):
        return iter(range(12))


def shuffled():
    return DataLoader(Samples(lambda index: index + torch.rand(()), 12), 3, True, seed=4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "saving", "arguments"),
    [
        (shuffled, {"every_n_train_steps": 1}, {"max_epochs": 3, "limit_val_batches": 0}),
        (shuffled, {}, {"max_epochs": 3}),
        (shuffled, {}, {"max_epochs": 3, "limit_train_batches": 2}),
        (shuffled, {}, {"max_steps": 12}),
        (shuffled, {}, {"max_epochs": 3, "val_check_interval": 2}),
        (shuffled, {}, {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}),
        (
            lambda: DataLoader(Numbers(), 3),
            {"every_n_train_steps": 3},
            {"max_steps": 11, "limit_val_batches": 0},
        ),
    ],
)
def test_lightning_resumes_from_each_checkpoint_with_the_batches_that_were_left(
    make, saving, arguments, tmp_path
):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
    unbroken = Recorder(make)
    lightning.Trainer(callbacks=saver, **QUIET, **arguments).fit(unbroken)
    assert make is not shuffled or len({str(b) for b in unbroken.batches}) == len(unbroken.batches)
    checkpoints = sorted(tmp_path.iterdir())
    assert len(checkpoints) >= 3
    for path in checkpoints:
        step, resumed = torch.load(path, weights_only=True)["global_step"], Recorder(make)
        trainer = lightning.Trainer(enable_checkpointing=False, **QUIET, **arguments)
        trainer.fit(resumed, ckpt_path=path)
        assert resumed.batches == unbroken.batches[step:], path.name
