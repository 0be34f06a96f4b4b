"""Short epochs, and workers that take long to set up for each."""

import time

import torch
from torch.utils.data import DataLoader, TensorDataset
from training import arguments, train


def connect(worker):
    time.sleep(0.8)


if __name__ == "__main__":
    table = TensorDataset(torch.randn(1600, 64), torch.randint(10, (1600,)))
    loader = DataLoader(table, batch_size=32, shuffle=True, num_workers=1, worker_init_fn=connect)
    train(loader, 64, arguments().epochs)
