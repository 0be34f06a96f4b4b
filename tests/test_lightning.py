import lightning
import pytest
import torch
from support import Samples, TorchLoader
from torch.utils import data

from stoker import DataLoader


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1))
        self.losses = []

    def training_step(self, batch):
        loss = (self.net(batch[0]) - batch[1]).square().mean()
        self.losses.append(loss.item())
        return loss

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("arguments", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_lightning_trains_and_predicts_as_with_torchs_loader(arguments, monkeypatch):
    monkeypatch.setenv("PL_SEED_WORKERS", "1")
    table = data.TensorDataset(torch.rand(40, 3), torch.rand(40, 1))

    def run(loader_class, dataset):
        lightning.seed_everything(0, workers=True)
        model = Regressor()
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet)
        trainer.fit(model, loader_class(dataset, 8, True, **arguments))
        predictions = trainer.predict(model, loader_class(dataset, 8, **arguments))
        return model.losses, torch.cat(predictions).tolist()

    for dataset in (table, Samples(table.__getitem__, 40)):
        assert run(DataLoader, dataset) == run(TorchLoader, dataset)
