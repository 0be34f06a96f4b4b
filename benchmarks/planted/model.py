"""A model that takes far longer than its data."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from training import arguments, train

if __name__ == "__main__":
    table = TensorDataset(torch.randn(1280, 64), torch.randint(10, (1280,)))
    loader = DataLoader(table, batch_size=32, shuffle=True)
    layers = nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10)
    train(loader, 64, arguments().epochs, nn.Sequential(*layers))
