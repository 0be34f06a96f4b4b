"""Storage that answers after 4 ms."""

import time

import torch
from torch.utils.data import DataLoader, Dataset
from training import arguments, train


class Remote(Dataset):
    def __len__(self):
        return 960

    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.full((64,), index / 960), index % 10


if __name__ == "__main__":
    loader = DataLoader(Remote(), batch_size=8, shuffle=True)
    train(loader, 64, arguments().epochs)
