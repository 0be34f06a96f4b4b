"""Small rows in memory, fetched one at a time."""

import torch
from torch.utils.data import DataLoader, TensorDataset
from training import arguments, train

if __name__ == "__main__":
    table = TensorDataset(torch.randn(100_000, 64), torch.randint(10, (100_000,)))
    loader = DataLoader(table, batch_size=1000, shuffle=True)
    train(loader, 64, arguments().epochs)
